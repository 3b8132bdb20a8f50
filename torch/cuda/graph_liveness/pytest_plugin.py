"""Adds ``--cuda-graph-liveness`` to pytest.

Load it with ``pytest -p torch.cuda.graph_liveness.pytest_plugin``. The add-on loads it
into every run, so it must import nothing of torch until the flag is given.
"""

from __future__ import annotations

import functools
import importlib
import os

import pytest


__all__ = ["pytest_addoption", "pytest_configure"]

_VARIABLE = "TORCH_CUDA_GRAPH_LIVENESS"
_MARKER = (
    "cuda_graph_liveness(expect=..., ignore=...): under --cuda-graph-liveness, require "
    "or suppress findings. Each takes True, a kind or a list of kinds."
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("cuda-graph-liveness", "CUDA graph input liveness")
    if group.options:  # Both the add-on and -p have loaded this file.
        return
    # Two flags, since one with an optional value would swallow a path that follows it.
    for suffix, mode, text in (
        ("", "raise", "Check every CUDA graph, and fail a test that has a finding."),
        ("=strict", "strict", "The same, with the checks of strict mode."),
    ):
        group.addoption(
            f"--cuda-graph-liveness{suffix}",
            action="store_const",
            const=mode,
            dest="cuda_graph_liveness",
            help=text,
        )
    group.addoption(
        "--cuda-graph-liveness-fail-on",
        action="append",
        choices=("no-graphs", "gaps"),
        help="Also fail a run that checked no graph, or a graph with coverage gaps. "
        "It may be repeated, and turns checking on.",
    )


def _set_mode(mode: str | None) -> None:
    if mode is None:
        os.environ.pop(_VARIABLE, None)
    else:
        os.environ[_VARIABLE] = mode


def pytest_configure(config: pytest.Config) -> None:
    if _MARKER in config.getini("markers"):  # Loaded twice, as above.
        return
    # Even without the flag, or --strict-markers would refuse the suite.
    config.addinivalue_line("markers", _MARKER)
    fail_on = config.getoption("cuda_graph_liveness_fail_on") or ()
    if not (mode := config.getoption("cuda_graph_liveness") or (fail_on and "raise")):
        return
    # The variable and not set_mode(), so that the tests' child processes are checked.
    config.add_cleanup(functools.partial(_set_mode, os.environ.get(_VARIABLE)))
    given = "".join(os.environ.get(_VARIABLE, "").lower().split()).split(",")
    _set_mode(mode)
    try:
        package = importlib.import_module("torch.cuda.graph_liveness")
    except ImportError as error:
        raise pytest.UsageError(
            f"--cuda-graph-liveness needs a torch that has the checker: {error}"
        ) from None
    # The flag cannot ask for these itself.
    words = package._layers.mode_words.intersection(given) - {"strict"}
    _set_mode(",".join([mode, *sorted(words)]))
    plugin = importlib.import_module(".tools._pytest_run", package.__name__)
    run = plugin.Run(mode, fail_on)
    config.add_cleanup(run.close)
    config.pluginmanager.register(run)
