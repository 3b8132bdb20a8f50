"""The files in use. Each call overrides an environment variable, until given None."""

from __future__ import annotations

import contextlib
import functools
import os

from .._mode import NO, YES
from .._native import native
from ._files import read_lines
from ._suppressions import rules_changed, Suppression, Suppressions


_REPORT_VARIABLE = "TORCH_CUDA_GRAPH_LIVENESS_REPORT"
_SUPPRESSIONS_VARIABLE = "TORCH_CUDA_GRAPH_LIVENESS_SUPPRESSIONS"
_DEFAULT_FILES = {
    _REPORT_VARIABLE: "cuda_graph_liveness.jsonl",
    _SUPPRESSIONS_VARIABLE: "cuda_graph_liveness.supp",
}

_paths: dict[str, str | None] = {}
_loaded: dict[str, Suppressions] = {"": Suppressions()}


def _absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path)) if path else ""


@functools.cache
def _from_environment(value: str, default: str) -> str:
    """Resolved once, so that a relative path does not follow a later chdir."""
    if value.lower() in NO:
        return ""
    return _absolute(default if value.lower() in YES else value)


def _path(variable: str) -> str:
    if (chosen := _paths.get(variable)) is not None:
        return chosen
    value = os.environ.get(variable, "").strip()
    return _from_environment(value, _DEFAULT_FILES[variable])


# The program is still in the folder where it was started, unless that is gone.
with contextlib.suppress(OSError):
    _path(_REPORT_VARIABLE)
    _path(_SUPPRESSIONS_VARIABLE)


def set_report_file(path: str | os.PathLike[str] | None) -> None:
    r"""Append findings to this file, as ``TORCH_CUDA_GRAPH_LIVENESS_REPORT`` does."""
    _paths[_REPORT_VARIABLE] = None if path is None else _absolute(path)


def report_file() -> str:
    return _path(_REPORT_VARIABLE)


def _load(path: str) -> Suppressions:
    try:
        return Suppressions(read_lines(path), path)
    except OSError as error:
        raise ValueError(
            f"Cannot read the CUDA graph suppression file {path}: {error.strerror}."
        ) from None


def set_suppression_file(path: str | os.PathLike[str] | None) -> None:
    r"""Read the rules in this file, as ``TORCH_CUDA_GRAPH_LIVENESS_SUPPRESSIONS`` does.

    A wrong file raises a ValueError, and leaves the rules as they were.
    """
    if path:
        _loaded[_absolute(path)] = _load(_absolute(path))
    _paths[_SUPPRESSIONS_VARIABLE] = None if path is None else _absolute(path)
    rules_changed()


def load_rules() -> None:
    """Raises if the file is wrong, so call it before a checked capture starts."""
    native().watch_rules_variable(_SUPPRESSIONS_VARIABLE)
    suppressions()


def suppressions() -> Suppressions:
    path = _path(_SUPPRESSIONS_VARIABLE)
    if path not in _loaded:
        _loaded[path] = _load(path)
    return _loaded[path]


def unused_suppressions() -> list[Suppression]:
    r"""Return the rules that have matched no finding in this process."""
    return suppressions().unused()
