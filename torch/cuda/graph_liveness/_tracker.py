"""A checked graph's `_tracker`. See Note [CUDA graph input liveness]."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

import torch

from ._events import count_graph
from ._findings import ExternalInput, GraphInfo
from ._names import Names, Owner, registered_owners
from ._native import native
from ._reporter import Reporter
from ._table import ExternalInputs
from ._warn import warn_once

if TYPE_CHECKING:
    from . import _bindings

_T = TypeVar("_T")

# Layers append to it. Each is called when a checked capture begins, and may return a
# function to call when that capture has ended.
followers: list[Callable[[Tracker], Callable[[Tracker], None] | None]] = []


class Tracker:
    def __init__(self, checker: _bindings.GraphChecker, label: str) -> None:
        self.checker = checker
        self._names = Names()
        self.reporter = Reporter(self._names, label)
        self.handler = native().Handler(self.reporter)
        self._named = [*map(weakref.ref, registered_owners())]
        self._has_ended = False
        self.stream = torch.cuda.current_stream()
        self._at_end = [it for follow in followers if (it := self._attempt(follow))]
        checker.set_handler(self.handler)

    def _attempt(self, work: Callable[[Tracker], _T]) -> _T | None:
        try:
            return work(self)
        except Exception as error:  # It may run code of the program's own classes.
            self.checker.add_gap("checker-error", f"what a layer checks: {error!r}")
            return None

    def capture_ended(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        while self._at_end:
            self._attempt(self._at_end.pop())
        count_graph("unchecked" if self.checker.is_blind() else "checked")
        if self.checker.is_blind():
            self.reporter.count_gaps()
        self.checker.raise_if_request_failed()
        try:
            self._names.note_capture(self.owners(), self.checker)
        except Exception as error:  # It runs code of the program's own classes.
            warn_once(f"A CUDA graph's inputs could not be named: {error!r}")

    def owners(self) -> list[Owner]:
        """Those that were named, and those whose calls used an input."""
        owners = (*self.named_owners(), *self.handler.owners())
        return [*{id(it): it for it in owners}.values()]

    def named_owners(self) -> list[Owner]:
        owners = (reference() for reference in self._named)
        return [it for it in owners if it is not None]

    def info(self) -> GraphInfo:
        return self.checker.info()._replace(label=self.reporter.label)

    def check(self, owners: Iterable[Owner]) -> None:
        if owners:
            self._names.learn(owners, self.checker.inputs())
        self.checker.check_now()

    def inputs(self, owners: Iterable[Owner]) -> ExternalInputs:
        inputs = self.checker.inputs()
        self._names.learn(owners, inputs)
        table = ExternalInputs(self._names.apply(*each) for each in inputs.items())
        table.gaps = self.info().gaps
        return table

    @property
    def _external_inputs(self) -> dict[int, ExternalInput]:
        return {use.address: found for found in self.inputs(()) for use in found.uses}
