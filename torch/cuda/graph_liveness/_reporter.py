"""Passes a graph's findings through the layers, and raises or warns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

import torch

from ._errors import CUDAGraphInputError, CUDAGraphInputWarning
from ._findings import CoverageGap, ExternalInput, Finding, GraphInfo
from ._frames import format_place
from ._inductor import InductorGraph
from ._mode import NO
from ._report import format_report, VERBOSE_VARIABLE
from ._warn import warn_caller, warn_once


# A finding's kind, and the key of its input.
Key = tuple[str, int]


def is_verbose() -> bool:
    return os.environ.get(VERBOSE_VARIABLE, "").strip().lower() not in ("", *NO)


def report_text(findings: list[Finding]) -> str:
    return format_report(findings, verbose=is_verbose())


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


class Names:
    """A layer can put one in its place that knows the names of a graph's inputs."""

    def learn(self, owners: Iterable[object], inputs: dict[int, ExternalInput]) -> None:
        pass

    def apply(self, key: int, found: ExternalInput) -> ExternalInput:
        return found


class Reporter:
    """The C++ handler calls it. It must not refer to its graph's checker."""

    def __init__(self) -> None:
        self.label, self.names = "", Names()
        self.ignored: frozenset[str] = frozenset()
        # Each may change a finding, or excuse it by returning None.
        self.reviews: list[Callable[[Finding], Finding | None]] = []
        # Each hears of the rest. It returns what went wrong, and is then called again.
        self.listeners: list[Callable[[dict[Key, Finding]], str]] = []
        self.gap_listeners: list[Callable[[], object]] = []
        self._warned: set[Key] = set()
        if inductor := InductorGraph.being_captured():
            self.reviews.append(inductor.review)

    def report(
        self, found: list[tuple[int, Finding]], graph: GraphInfo, raises: bool
    ) -> bool:
        """Each finding comes with the key of its input.

        Returns whether later replays may skip them.
        """
        graph, findings = graph._replace(label=self.label), {}
        for key, each in found:
            reviewed = None if each.kind in self.ignored else each
            for review in self.reviews:
                reviewed = reviewed and review(reviewed)
            if reviewed:
                named = self.names.apply(key, each.input)
                findings[each.kind, key] = reviewed._replace(
                    input=named, graph=graph, pid=os.getpid(), rank=_rank()
                )
        problem = "".join([listener(findings) for listener in self.listeners])
        if shown := [findings[k] for k in findings if raises or k not in self._warned]:
            text = report_text(shown) + problem
            if raises:
                raise CUDAGraphInputError(text, shown)
            warn_caller(CUDAGraphInputWarning(text, shown))
            self._warned.update(findings)
        return not problem

    def warn(self, gap: CoverageGap) -> None:
        for listener in self.gap_listeners:
            listener()
        place = format_place(gap.stacks.python)
        warn_once(
            f"The CUDA graph liveness check cannot see {gap.what.rstrip('.')}. "
            f"That is a coverage gap ({gap.cause}){f' at {place}' * bool(place)}."
        )
