"""Folds the findings of a whole job into its distinct bugs, in bounded memory."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from .._findings import Finding, Frame, is_memory, Stacks
from .._frames import format_cpp, format_place, format_python, source_line
from .._graph_text import format_gaps, name_graph
from .._grouping import bug_key
from .._report import (
    describe_input,
    describe_problem,
    describe_use,
    format_hint,
    indent,
    may_be_meant,
    name_event,
    name_last_step,
    section,
)
from .._text import format_list, MAX_LISTED, printable
from ._origin import utc_time
from ._suppressions import suggest_rules


_T = TypeVar("_T", bound=Hashable)


class _Distinct(Generic[_T]):
    """The first values that differ, in their order."""

    def __init__(self, limit: int = 1000) -> None:
        self.values: dict[_T, None] = {}
        self.has_more = False
        self._limit = limit

    def add(self, value: _T) -> None:
        if len(self.values) < self._limit:
            self.values[value] = None
        elif value not in self.values:
            self.has_more = True

    def count(self) -> str:
        return "over " * self.has_more + str(len(self.values))


def _listed(distinct: _Distinct[str]) -> str:
    values = list(distinct.values)
    text = printable(format_list(values))
    return f"{text} ({distinct.count()} in all)" if len(values) > MAX_LISTED else text


def _ranges(numbers: Iterable[int]) -> str:
    """Such as `0-3, 7`."""
    pairs = itertools.groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])
    runs = ([number for _, number in run] for _, run in pairs)
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


class Bug:
    """Findings with one cause. `first` is the earliest."""

    def __init__(self, first: Finding) -> None:
        self.first, self.count = first, 0
        self._ranks = _Distinct[int](limit=1 << 20)
        self._hosts, self._runs = _Distinct[str](), _Distinct[str]()
        self._names, self._places = _Distinct[str](), _Distinct[str]()
        self._graphs = _Distinct[str]()
        self._rules = _Distinct[str](limit=10)

    def add(self, finding: Finding) -> None:
        self.count += 1
        if finding.time and not "" < self.first.time <= finding.time:
            self.first = finding
        if finding.rank is not None:
            self._ranks.add(finding.rank)
        graph = finding.graph
        for distinct, value in (
            (self._hosts, finding.host),
            (self._runs, finding.run),
            (self._names, finding.input.name),
            (self._graphs, f"#{name_graph(graph)}" if graph.number else ""),
            (self._places, format_place(graph.stacks.python)),
        ):
            if value:
                distinct.add(value)
        # Findings that share the place of their event share their rule.
        if self.count == 1 or not finding.event.python:
            for rule in suggest_rules(finding):
                self._rules.add(rule)

    def title(self) -> str:
        found = self.first.input
        what = (
            describe_input(found) if is_memory(found) else describe_problem(self.first)
        )
        return printable(f"[{self.first.kind}] ") + what

    def description(self) -> list[str]:
        found = self.first.input
        problem = describe_problem(self.first) if is_memory(found) else ""
        return [*filter(None, [problem, describe_use(found.uses[0], found)])]

    def facts(self) -> list[tuple[str, str]]:
        facts = [
            ("Findings", str(self.count)),
            ("First time", printable(self.first.time)),
            ("Ranks", _ranges(self._ranks.values) + ", ..." * self._ranks.has_more),
            ("Hosts", _listed(self._hosts)),
            ("Runs", _listed(self._runs)),
            ("Graphs", _listed(self._graphs)),
            ("Captured at", _listed(self._places)),
            (
                "Inputs" if is_memory(self.first.input) else "About",
                _listed(self._names),
            ),
        ]
        return [(name, value) for name, value in facts if value]

    def steps(self) -> list[tuple[str, Stacks]]:
        first = self.first
        steps = [
            ("Capture", first.input.uses[0].stacks),
            (name_event(first), first.event),
            (name_last_step(first), first.replay),
        ]
        return [(name, stacks) for name, stacks in steps if name]

    def rules(self) -> list[str]:
        whole_kind = [printable(f"[{self.first.kind}]")]
        return whole_kind if self._rules.has_more else list(self._rules.values)

    def source_line(self, frame: Frame) -> str:
        """Empty if this machine lacks the file, or has changed it since the finding."""
        if not os.path.isfile(frame.file):
            return ""
        is_unchanged = utc_time(os.path.getmtime(frame.file)) <= self.first.time
        return source_line(frame) if is_unchanged else ""


class Summary:
    def __init__(self) -> None:
        self._bugs: dict[Hashable, Bug] = {}
        # Why some of the files' findings may be missing.
        self.problems: list[str] = []

    def add(self, finding: Finding) -> None:
        key = bug_key(finding)
        if key not in self._bugs:
            self._bugs[key] = Bug(finding)
        self._bugs[key].add(finding)

    def bugs(self) -> list[Bug]:
        """The earliest first, since it may have led to the others."""
        return sorted(self._bugs.values(), key=lambda bug: bug.first.time)

    def headline(self) -> str:
        if not self._bugs:
            return "No finding could be read." if self.problems else "No findings."
        count = sum(bug.count for bug in self._bugs.values())
        return f"{len(self._bugs)} distinct bug(s) in {count} finding(s)."


def _format_bug(number: int, bug: Bug) -> list[str]:
    body = bug.description()
    body += [f"{name + ':':<13}{value}" for name, value in bug.facts()]
    for name, (python, cpp) in bug.steps():
        stack = format_python(python, False, source_of=bug.source_line)
        body += section(name, stack if python else format_cpp(cpp, False))
    body += format_gaps(bug.first.graph.gaps) + format_hint(bug.first)
    if may_be_meant(bug.first):
        body += ["If it is harmless, add to the suppression file:"]
        body += indent(bug.rules())
    return [f"Bug {number}: {bug.title()}", *indent(body)]


def format_summary(summary: Summary) -> str:
    lines = [summary.headline()]
    for number, bug in enumerate(summary.bugs(), 1):
        lines += ["", *_format_bug(number, bug)]
    return "\n".join(lines)
