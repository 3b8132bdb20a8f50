"""Applies suppressions to a graph's findings, files the rest, and raises or warns."""

from __future__ import annotations

from . import _events, _settings
from ._errors import CUDAGraphInputError, CUDAGraphInputWarning
from ._filing import Filer
from ._findings import CoverageGap, Finding, GraphInfo
from ._frames import format_place
from ._inductor import InductorGraph
from ._names import Names
from ._origin import stamp
from ._report import VERBOSE_VARIABLE, format_report
from ._warn import warn_caller, warn_once

# A finding's kind, and the key of its input.
_Key = tuple[str, int]


def report_text(findings: list[Finding]) -> str:
    return format_report(findings, _settings.is_set(VERBOSE_VARIABLE))


class Reporter:
    """The C++ handler calls it."""

    def __init__(self, names: Names, label: str) -> None:
        self.label = label
        self.ignored: frozenset[str] = frozenset()
        self._names = names
        self._inductor = InductorGraph.being_captured()
        self._announced: dict[_Key, object] = {}
        self._warned: set[_Key] = set()
        self._filer = Filer()
        self._has_gaps = False

    def report(
        self, found: list[tuple[int, Finding]], graph: GraphInfo, raises: bool
    ) -> bool:
        """Each finding comes with the key of its input.

        Returns whether later replays may skip them.
        """
        rules, findings = _settings.suppressions(), {}
        graph = graph._replace(label=self.label)
        for key, each in self._inductor.review(found) if self._inductor else found:
            if each.kind not in self.ignored and not rules.suppress(each):
                named = self._names.apply(key, each.input)
                findings[each.kind, key] = stamp(each, input=named, graph=graph)
        problem = self._filer.file(findings)
        # In one step, since two threads may replay at once.
        mine, claim = object(), self._announced.setdefault
        _events.announce([findings[k] for k in findings if claim(k, mine) is mine])
        if shown := [findings[k] for k in findings if raises or k not in self._warned]:
            text = report_text(shown) + problem
            if raises:
                raise CUDAGraphInputError(text, shown)
            warn_caller(CUDAGraphInputWarning(text, shown))
            self._warned.update(findings)
        return not problem

    def warn(self, gap: CoverageGap) -> None:
        self.count_gaps()
        place = format_place(gap.stacks.python)
        warn_once(
            f"The CUDA graph liveness check cannot see {gap.what.rstrip('.')}. "
            f"That is a coverage gap ({gap.cause}){f' at {place}' * bool(place)}."
        )

    def count_gaps(self) -> None:
        if not self._has_gaps:
            self._has_gaps = True
            _events.count_graph("with_gaps")
