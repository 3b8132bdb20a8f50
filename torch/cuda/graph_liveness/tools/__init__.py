"""The layer of report files, suppressions, callbacks and counts."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import torch

from .. import _layers
from .._findings import Finding
from .._graphs import captured_graphs
from .._tracker import followers, Tracker
from ._events import count_graph, GraphEvents, on_finding, Stats, stats
from ._filing import Filer
from ._job_log import note_capture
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
    "graphs",
    "on_finding",
    "read_report_file",
    "set_report_file",
    "set_suppression_file",
    "stats",
    "unused_suppressions",
]


def graphs() -> list[torch.cuda.CUDAGraph]:
    r"""Return the checked graphs that are alive, oldest first."""
    return cast("list[torch.cuda.CUDAGraph]", [it for it, _ in captured_graphs()])


def _review(finding: Finding) -> Finding | None:
    return None if suppressions().suppress(finding) else stamp(finding)


@followers.append
def _follow(tracker: Tracker) -> Callable[[Tracker], None]:
    reporter, events = tracker.reporter, GraphEvents()
    reporter.reviews.append(_review)
    reporter.listeners += [Filer().file, events.announce]
    reporter.gap_listeners.append(events.count_gaps)

    def count(ended: Tracker) -> None:
        events.count_capture(ended.checker.is_blind())
        note_capture()

    return count


_layers.before_checked_capture.append(load_rules)
_layers.on_unchecked_capture.append(lambda: count_graph("unchecked"))
