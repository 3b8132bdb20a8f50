"""The layer of report files, suppressions, callbacks and counts."""

from __future__ import annotations

from collections.abc import Callable

from .. import _layers
from .._findings import Finding
from .._tracker import followers, Tracker
from ._events import count_graph, GraphEvents, on_finding, Stats, stats
from ._filing import Filer
from ._origin import stamp
from ._report_file import read_report_file
from ._settings import (
    load_rules,
    set_report_file,
    set_suppression_file,
    suppressions,
    unused_suppressions,
)
from ._suppressions import Suppression


__all__ = [
    "Stats",
    "Suppression",
    "on_finding",
    "read_report_file",
    "set_report_file",
    "set_suppression_file",
    "stats",
    "unused_suppressions",
]


def _review(finding: Finding) -> Finding | None:
    return None if suppressions().suppress(finding) else stamp(finding)


@followers.append
def _follow(tracker: Tracker) -> Callable[[Tracker], None]:
    reporter, events = tracker.reporter, GraphEvents()
    reporter.reviews.append(_review)
    reporter.listeners += [Filer().file, events.announce]
    reporter.gap_listeners.append(events.count_gaps)
    return lambda ended: events.count_capture(ended.checker.is_blind())


_layers.before_checked_capture.append(load_rules)
_layers.on_unchecked_capture.append(lambda: count_graph("unchecked"))
