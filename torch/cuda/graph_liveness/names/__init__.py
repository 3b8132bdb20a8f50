"""The layer that names a graph's inputs after the modules and optimizers it ran."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import cast

import torch

from .._graphs import captured_graphs
from .._native import native
from .._tracker import followers, Tracker
from .._warn import warn_once
from ._tables import name_tensors, Names, Owner, plain_tensors, registered_owners


__all__ = ["graphs_using", "name_tensors"]


def _alive(references: dict[int, weakref.ref[Owner]]) -> list[Owner]:
    owners = (reference() for reference in [*references.values()])
    return [it for it in owners if it is not None]


def named_owners(tracker: Tracker) -> list[Owner]:
    """Those that name_tensors() had been given when the capture began."""
    return _alive(tracker.notes["names"][0])


def owners_of(tracker: Tracker) -> list[Owner]:
    """Also the optimizers and outermost modules whose calls used an input."""
    named, called = tracker.notes["names"]
    return _alive(named | called)


@functools.cache
def _prepare() -> None:
    native().set_owner_classes(torch.nn.Module, torch.optim.Optimizer)


def _note_names(names: Names, tracker: Tracker) -> None:
    try:
        names.note_capture(owners_of(tracker), tracker.checker)
    except Exception as error:  # It runs code of the program's own classes.
        warn_once(f"A CUDA graph's inputs could not be named: {error!r}")


@followers.append
def _follow(tracker: Tracker) -> Callable[[Tracker], None]:
    _prepare()
    called: dict[int, weakref.ref[Owner]] = {}
    native().note_owners_in(called, tracker.handler)
    named = {id(it): weakref.ref(it) for it in registered_owners()}
    tracker.notes["names"] = named, called
    tracker.reporter.names = names = Names()
    return functools.partial(_note_names, names)


def graphs_using(tensor: torch.Tensor) -> list[torch.cuda.CUDAGraph]:
    r"""Return the checked graphs that need this tensor's memory, oldest first.

    Any view of the memory will do. A graph does not need what lies in its own pool.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"Expected a Tensor, but got {type(tensor).__name__}.")
    parts = [part for part, _ in plain_tensors(tensor, "")]
    graphs = [g for g, it in captured_graphs() if any(map(it.checker.needs, parts))]
    return cast("list[torch.cuda.CUDAGraph]", graphs)
