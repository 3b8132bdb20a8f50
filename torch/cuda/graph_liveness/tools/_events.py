"""Tells the program what the checker has done in this process."""

from __future__ import annotations

from collections import defaultdict, OrderedDict
from collections.abc import Callable, Mapping
from typing import NamedTuple, TYPE_CHECKING

from .._findings import Finding
from .._reporter import Key
from .._warn import log


if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

_graphs = {"checked": 0, "unchecked": 0, "with_gaps": 0}
_findings: defaultdict[str, int] = defaultdict(int)
_callbacks: OrderedDict[int, Callable[[Finding], object]] = OrderedDict()
# These hear of a finding again each time that it is raised.
on_every_report: list[Callable[[Mapping[Key, Finding]], object]] = []


class Stats(NamedTuple):
    """Counts since the process began.

    A capture is ``checked`` or ``unchecked``, and either may be one ``with_gaps``.
    ``findings`` counts by kind, once for each graph and input.
    """

    checked: int
    unchecked: int
    with_gaps: int
    findings: dict[str, int]


def stats() -> Stats:
    r"""Return how many graphs were checked, and how many findings they had."""
    return Stats(**_graphs, findings=dict(_findings))


def on_finding(callback: Callable[[Finding], object]) -> RemovableHandle:
    r"""Call ``callback(finding)`` for each new finding that no rule suppresses.

    It runs on the thread that made the finding, before the error or warning, with no
    lock held. An exception from it is logged. Call ``remove()`` on the result to stop.
    """
    # torch.cuda loads this package before torch.utils can be imported.
    from torch.utils.hooks import RemovableHandle

    if not callable(callback):
        raise TypeError(f"Expected a function, but got {type(callback).__name__}.")
    handle = RemovableHandle(_callbacks)
    _callbacks[handle.id] = callback
    return handle


def count_graph(group: str) -> None:
    _graphs[group] += 1


class GraphEvents:
    """Counts one graph, and each of its findings, once."""

    def __init__(self) -> None:
        self._announced: dict[Key, object] = {}
        self._has_gaps = False

    def count_capture(self, is_blind: bool) -> None:
        count_graph("unchecked" if is_blind else "checked")
        if is_blind:
            self.count_gaps()

    def count_gaps(self) -> None:
        if not self._has_gaps:
            self._has_gaps = True
            count_graph("with_gaps")

    def announce(self, findings: dict[Key, Finding]) -> str:
        for listener in on_every_report:
            listener(findings)
        # In one step, since two threads may replay at once.
        mine, claim = object(), self._announced.setdefault
        new = [findings[key] for key in findings if claim(key, mine) is mine]
        for finding in new:
            _findings[finding.kind] += 1
        for callback in list(_callbacks.values()):
            for finding in new:
                try:
                    callback(finding)
                except Exception:
                    log.exception("A callback of on_finding() failed.")
        return ""
