"""The checked graphs of this process, and questions about all of them."""

from __future__ import annotations

from typing import Any, cast, Protocol

import torch

from ._errors import CUDAGraphInputError
from ._findings import Finding, GraphInfo
from ._graph_text import format_graphs
from ._native import native, parse_kind
from ._reporter import report_text
from ._tracker import Tracker
from ._weak import WeakTable


class Graph(Protocol):
    _tracker: Tracker | None


# It has every graph that has begun a capture.
_offers: WeakTable[Graph, list[Tracker]] = WeakTable()
_own: WeakTable[object, None] = WeakTable()
_labels: WeakTable[Graph, str] = WeakTable()
_ignored: WeakTable[Graph, frozenset[str]] = WeakTable()


def offer_tracker(graph: Graph, tracker: Tracker | None) -> None:
    """For a capture that is about to begin. If that is refused, the old one stays."""
    if tracker is not None:
        tracker.reporter.label = _labels.get(graph) or ""
        tracker.reporter.ignored = _ignored.get(graph) or frozenset()
    # From 2.13 on, torch drops the old one even if it then refuses the call.
    _offers[graph] = [it for it in (tracker, graph._tracker) if it is not None]


def adopt_tracker(graph: Graph) -> None:
    """Takes the one that the graph's checker reports to. It can be called again."""
    if offered := _offers.get(graph):
        checker, graph._tracker = native().checker_of(graph), None
        for tracker in offered:
            if checker is not None and checker.has_handler(tracker.handler):
                tracker.checker, graph._tracker = checker, tracker
        offered.clear()


def new_own_graph(**options: Any) -> torch.cuda.CUDAGraph:
    """A graph for a layer's own use, which gets no tracker and is not counted."""
    graph = torch.cuda.CUDAGraph(**options)
    _own[graph] = None
    return graph


def is_own_capture(graph: object) -> bool:
    return graph in _own


def tracker_of(graph: Graph) -> Tracker:
    if graph._tracker is None:
        raise RuntimeError(
            "This graph has no checked capture. Capture it with "
            "check_input_liveness=True, or set TORCH_CUDA_GRAPH_LIVENESS=1."
        )
    return graph._tracker


def captured_graphs() -> list[tuple[Graph, Tracker]]:
    graphs = ((graph, graph._tracker) for graph in _offers.alive())
    captured = [(g, it) for g, it in graphs if it and it.checker.is_captured()]
    return sorted(captured, key=lambda pair: pair[1].checker.number())


def _unwrap(graph: object) -> Graph:
    """An object that delegates to a graph gives out that graph's methods."""
    inner = getattr(getattr(graph, "check_inputs", None), "__self__", None)
    if not hasattr(inner, "_tracker"):
        raise TypeError(f"Expected a CUDAGraph, but got {type(graph).__name__}.")
    return cast(Graph, inner)


def set_label(graph: torch.cuda.CUDAGraph, label: str) -> None:
    r"""Name a graph in reports. Call it before or after the capture, checked or not."""
    if not isinstance(label, str):
        raise TypeError(f"A label is a str, but got {type(label).__name__}.")
    inner = _unwrap(graph)
    _labels[inner] = label
    if tracker := inner._tracker:
        tracker.reporter.label = label


def ignore(graph: torch.cuda.CUDAGraph, *kinds: str) -> None:
    r"""Excuse these kinds of finding in one graph, such as ``"changed-training-flag"``.

    Call it before or after the capture, checked or not. It adds to earlier calls.
    """
    inner = _unwrap(graph)
    if not kinds or not all(isinstance(kind, str) for kind in kinds):
        raise TypeError("ignore() takes a graph and one or more kinds, each as a str.")
    ignored = frozenset(map(parse_kind, kinds)).union(_ignored.get(inner) or ())
    _ignored[inner] = ignored
    if tracker := inner._tracker:
        tracker.reporter.ignored = ignored


def graph_info(graph: torch.cuda.CUDAGraph) -> GraphInfo:
    r"""Return a checked graph's number, label, place of capture and coverage gaps."""
    return tracker_of(_unwrap(graph)).info()


def check_all() -> None:
    r"""Call ``check_inputs()`` on every checked graph that is alive.

    It raises one :class:`CUDAGraphInputError` with the findings of all. If there is
    none, but a graph could not be checked, it raises a RuntimeError.
    """
    findings: list[Finding] = []
    unchecked: dict[GraphInfo, str] = {}
    for tracker in [tracker for _, tracker in captured_graphs()]:
        try:
            tracker.check(())
        except CUDAGraphInputError as error:
            findings += error.findings
        except RuntimeError as error:
            unchecked[tracker.info()] = str(error)
    notes = []
    if unchecked:
        graphs, reason = format_graphs([*unchecked]), next(iter(unchecked.values()))
        notes.append(f"There is no answer for {graphs}. {reason}")
    if findings:
        raise CUDAGraphInputError("\n".join([report_text(findings), *notes]), findings)
    if notes:
        raise RuntimeError(*notes)
