"""Says which graphs a report is about, and what the checker could not see in them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ._findings import CoverageGap, GraphInfo
from ._frames import format_place
from ._text import format_list, printable


_MAX_GAPS = 3


def name_graph(graph: GraphInfo) -> str:
    label = f' "{graph.label}"' if graph.label else ""
    return printable(f"{graph.number}{label}")


def format_graphs(graphs: Sequence[GraphInfo]) -> str:
    """Such as `graph 3 "decode", captured at a.py:7`."""
    names = format_list([name_graph(graph) for graph in graphs])
    text = f"graph {names}" if len(graphs) == 1 else f"{len(graphs)} graphs ({names})"
    places = dict.fromkeys(format_place(graph.stacks.python) for graph in graphs)
    where = format_list([place for place in places if place])
    return f"{text}, captured at {where}" if where else text


def format_gap(gap: CoverageGap) -> str:
    place = format_place(gap.stacks.python)
    text = printable(f"[{gap.cause}] It cannot see {gap.what.rstrip('.')}")
    return f"{text}, at {place}." if place else f"{text}."


def format_gaps(gaps: Iterable[CoverageGap], verbose: bool = False) -> list[str]:
    lines = list(dict.fromkeys(map(format_gap, gaps)))
    shown = lines if verbose else lines[:_MAX_GAPS]
    if hidden := len(lines) - len(shown):
        shown.append(f"... and {hidden} more, which coverage_gaps() lists.")
    heading = f"The checker has {len(lines)} coverage gap(s) here:"
    return [heading, *(f"  {line}" for line in shown)] if lines else []
