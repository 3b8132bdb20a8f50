"""A checked graph's `_tracker`. See Note [CUDA graph input liveness]."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TYPE_CHECKING

import torch

from ._findings import ExternalInput, GraphInfo
from ._native import native
from ._reporter import Reporter
from ._table import ExternalInputs


if TYPE_CHECKING:
    from ._bindings import GraphChecker

# Layers append to it. Each is called just before a checked capture begins, and may
# return a function to call when that capture has ended.
followers: list[Callable[[Tracker], Callable[[Tracker], None] | None]] = []


class Tracker:
    # It is set once the capture has begun.
    checker: GraphChecker

    def __init__(self, mode: str) -> None:
        self.mode, self.reporter = mode.split(","), Reporter()
        self.handler = native().Handler(self.reporter)
        self.stream = torch.cuda.current_stream()
        # What each layer keeps of this capture, by the layer's name.
        self.notes: dict[str, Any] = {}
        self._at_end = [it for follow in followers if (it := follow(self))]

    def capture_ended(self) -> None:
        while self._at_end:
            try:
                self._at_end.pop(0)(self)
            except Exception as error:  # It may run code of the program's own classes.
                self.checker.add_gap("checker-error", f"what a layer checks: {error!r}")
        self.checker.raise_if_request_failed()

    def info(self) -> GraphInfo:
        return self.checker.info()._replace(label=self.reporter.label)

    def check(self, owners: Iterable[object]) -> None:
        if owners:
            self.reporter.names.learn(owners, self.checker.inputs())
        self.checker.check_now()

    def inputs(self, owners: Iterable[object]) -> ExternalInputs:
        inputs, names = self.checker.inputs(), self.reporter.names
        names.learn(owners, inputs)
        table = ExternalInputs(names.apply(*each) for each in inputs.items())
        table.gaps = self.info().gaps
        return table

    @property
    def _external_inputs(self) -> dict[int, ExternalInput]:
        return {use.address: found for found in self.inputs(()) for use in found.uses}
