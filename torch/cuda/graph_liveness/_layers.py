"""Where a layer registers itself. Each public subpackage of this one is a layer."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, TypeVar


_F = TypeVar("_F", bound=Callable[..., Any])

graph_methods: dict[str, Callable[..., Any]] = {}
# The kinds of finding that Python makes, each with what reports call its event.
events_by_kind: dict[str, str] = {}
# The words of a mode, for a build whose C++ has no checker to tell them.
mode_words: set[str] = set()
# These may refuse a checked capture by raising, before it begins.
before_checked_capture: list[Callable[[], object]] = []
on_unchecked_capture: list[Callable[[], object]] = []


def graph_method(function: _F) -> _F:
    """Makes the function a method of `torch.cuda.CUDAGraph`."""
    graph_methods[function.__name__] = function
    return function


def load(path: Iterable[str]) -> list[ModuleType]:
    """torch.cuda calls this before torch.nn exists, so a layer imports that late."""
    return [
        importlib.import_module(f".{found.name}", __package__)
        for found in pkgutil.iter_modules(path)
        if found.ispkg and not found.name.startswith("_")
    ]
