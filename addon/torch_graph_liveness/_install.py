"""Decides which parts of the add-on this torch needs and can use, and loads them."""

from __future__ import annotations

import ctypes
import logging
import os
import sys
import warnings
from types import ModuleType

import torch

from . import _built_for


_REBUILD = "To rebuild it, run in its source folder: pip install --force-reinstall --no-deps --no-cache-dir ."
_installed = False


def _mismatch() -> str:
    if (str(torch.__version__), torch.version.git_version) == (
        _built_for.TORCH_VERSION,
        _built_for.TORCH_COMMIT,
    ):
        return ""
    built, running = _built_for.TORCH_VERSION, str(torch.__version__)
    if built == running:
        built, running = (
            f"{built} ({_built_for.TORCH_COMMIT})",
            f"{running} ({torch.version.git_version})",
        )
    return f"torch-graph-liveness was built for torch {built}, but this is torch {running}, so it is off. {_REBUILD}"


def _load_bindings() -> ModuleType:
    if mismatch := _mismatch():
        raise RuntimeError(mismatch)
    if not _built_for.CUDA:
        raise RuntimeError(
            f"Checking CUDA graph inputs needs a CUDA build of PyTorch, not {torch.__version__}."
        )
    try:
        from ._stock_graph import extension

        return extension()
    except ImportError as error:
        raise RuntimeError(
            f"torch-graph-liveness cannot load its extension: {error}. {_REBUILD}"
        ) from error


def _install_checker() -> None:
    from . import _stock_graph, graph_liveness, graphs
    from ._overlay import overlay
    from .graph_liveness import _hooks, _native, _tracker

    _native.load = _load_bindings
    overlay(_tracker.Tracker, _stock_graph.TrackerForUpstream)
    overlay(torch.cuda.CUDAGraph, _stock_graph.CUDAGraph)
    overlay(torch.cuda.CUDAGraph, graphs.CUDAGraph)
    _hooks.with_graph_methods(torch.cuda.CUDAGraph)
    overlay(torch.cuda.graph, graphs.graph)
    make_graphed_callables = graphs.decorate_make_graphed_callables(
        torch.cuda.make_graphed_callables
    )
    vars(torch.cuda.graphs).update(make_graphed_callables=make_graphed_callables)
    # Or an import by the public path would load a second copy of a module.
    for name, module in [*sys.modules.items()]:
        if name.startswith(graph_liveness.__name__):
            sys.modules["torch.cuda" + name.removeprefix(__package__)] = module
    vars(torch.cuda).update(
        graph_liveness=graph_liveness,
        make_graphed_callables=make_graphed_callables,
        CUDAGraphInputError=graph_liveness.CUDAGraphInputError,
    )


def _install_copy_guard() -> None:
    ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libzero_tensor_copy.so"))


def install_once() -> None:
    global _installed
    if _installed:
        return
    _installed = True
    # A patched torch has one or both already.
    needs_checker = not hasattr(torch.cuda, "graph_liveness")
    needs_copy_guard = "ZeroTensorCopy" not in torch._C._dispatch_dump("aten::copy_")
    problem = _mismatch() if needs_checker or needs_copy_guard else ""
    try:
        # Even on the wrong torch, so that asking for a check raises.
        if needs_checker:
            _install_checker()
        if needs_copy_guard and not problem:
            _install_copy_guard()
    except Exception as error:  # It would make `import torch` fail.
        problem = (
            problem or f"torch-graph-liveness could not be loaded: {error}. {_REBUILD}"
        )
    if problem:
        try:
            warnings.warn(problem, stacklevel=2)
        except UserWarning:  # Under -W error, that too.
            logging.getLogger(__package__).warning("%s", problem)
