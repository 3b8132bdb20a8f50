"""The checked graphs of this process, and questions about all of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, cast

import torch

from ._errors import CUDAGraphInputError
from ._findings import Finding, GraphInfo
from ._graph_text import format_graphs
from ._names import plain_tensors
from ._reporter import report_text
from ._suppressions import parse_kind
from ._tracker import Tracker
from ._weak import WeakTable

if TYPE_CHECKING:
    from ._bindings import GraphChecker


class Graph(Protocol):
    _tracker: Tracker | None


_checked: WeakTable[Graph, None] = WeakTable()
_own: WeakTable[object, None] = WeakTable()
_labels: WeakTable[Graph, str] = WeakTable()
_ignored: WeakTable[Graph, frozenset[str]] = WeakTable()


def track(graph: Graph, checker: GraphChecker) -> None:
    graph._tracker = Tracker(checker, _labels.get(graph) or "")
    graph._tracker.reporter.ignored = _ignored.get(graph) or frozenset()
    _checked[graph] = None


def new_own_graph() -> torch.cuda.CUDAGraph:
    """A graph for a layer's own use, which gets no tracker and is not counted."""
    graph = torch.cuda.CUDAGraph()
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


def _captured() -> list[tuple[Graph, Tracker]]:
    graphs = ((graph, graph._tracker) for graph in _checked.alive())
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


def graphs_using(tensor: torch.Tensor) -> list[torch.cuda.CUDAGraph]:
    r"""Return the checked graphs that need this tensor's memory, oldest first.

    Any view of the memory will do. A graph does not need what lies in its own pool.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"Expected a Tensor, but got {type(tensor).__name__}.")
    parts = [part for part, _ in plain_tensors(tensor, "")]
    graphs = [g for g, it in _captured() if any(map(it.checker.needs, parts))]
    return cast("list[torch.cuda.CUDAGraph]", graphs)


def check_all() -> None:
    r"""Call ``check_inputs()`` on every checked graph that is alive.

    It raises one :class:`CUDAGraphInputError` with the findings of all. If there is
    none, but a graph could not be checked, it raises a RuntimeError.
    """
    findings: list[Finding] = []
    unchecked: dict[GraphInfo, str] = {}
    for tracker in [tracker for _, tracker in _captured()]:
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
