"""Drives the checker from Python, as a patched `at::cuda::CUDAGraph` does in C++.

With addon/module.cpp, this is the twin of the cudagraph-hooks patch.
"""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from . import _overlay


if TYPE_CHECKING:
    from .graph_liveness._bindings import GraphChecker

    _Stock = Callable[..., None]


# From 2.14 on, Python's replay() runs hooks, which may free or restore an input.
_HAS_REPLAY_HOOKS = hasattr(torch.cuda.CUDAGraph, "register_replay_start_hook")
_loading = threading.RLock()


def extension() -> ModuleType:
    """Not imported with torch, which it would slow down."""
    # Two threads may begin their first captures together, and must not both hook them.
    with _loading:
        return _load()


@functools.cache
def _load() -> ModuleType:
    module, base = importlib.import_module("._C", __package__), torch._C._CUDAGraph
    # From 2.14 on this step ends the stream's capture, and a user may call it.
    end = "capture_end_pre" if hasattr(base, "capture_end_pre") else "capture_end"
    module.hook_captures(base, end)
    if _HAS_REPLAY_HOOKS:
        base.replay = module.make_replay_method(base, base.replay)  # type: ignore[method-assign]
    else:
        _move_replay_to_cpp(module)
    return module


class CUDAGraph:
    _liveness_checker: GraphChecker | None = None

    if not _HAS_REPLAY_HOOKS:

        def replay(self, stock: _Stock) -> None:
            checker = self._liveness_checker
            if checker is None:
                return stock(self)
            extension().replay(self, checker, stock)

    def reset(self, stock: _Stock) -> None:
        self._liveness_checker = None
        stock(self)


class TrackerForUpstream:
    """From 2.13 on, torch calls these on a graph's `_tracker`."""

    def stop(self) -> None:
        pass

    def check_alive(self, pools: object) -> None:
        pass


def _move_replay_to_cpp(module: ModuleType) -> None:
    wrapper = vars(torch.cuda.CUDAGraph)["replay"]
    # Someone else may have wrapped it since.
    if getattr(wrapper, "__globals__", None) is not vars(_overlay):
        return
    stock = wrapper.__wrapped__
    # Up to 2.12, the Python method only passes the call on.
    if getattr(getattr(stock, "__code__", None), "co_names", ()) == ("super", "replay"):
        stock = torch._C._CUDAGraph.replay
    method = module.make_replay_method(torch.cuda.CUDAGraph, stock)
    torch.cuda.CUDAGraph.replay = method  # type: ignore[method-assign]
