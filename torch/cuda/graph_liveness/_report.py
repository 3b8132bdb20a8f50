"""Writes findings as text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from ._findings import ExternalInput, Finding, Holder, is_memory, Use
from ._frames import format_cpp, format_python, own_frame
from ._graph_text import format_gaps, format_graphs
from ._grouping import bug_key, graphs_of, group_by, once_per_input
from ._native import events_by_kind
from ._text import (
    format_list,
    format_size,
    format_tensor,
    format_user,
    is_view,
    printable,
)


VERBOSE_VARIABLE = "TORCH_CUDA_GRAPH_LIVENESS_VERBOSE"
_MAX_GROUPS = 5
_MAX_VALUES = 20
_MAX_DETAILED = 3

_EVIDENCE = {
    "copy-source": "the source of a copy",
    "destination": "memory that it writes",
    "kernel-parameter": "a kernel parameter",
    "parameter-field": "a field of a kernel parameter",
    "op-argument": "an argument of the op",
    "library-workspace": "the library's workspace",
    "pointer-table": "an entry in a table of pointers",
    "allocation": "memory that it allocated in that pool",
}
_HOLDERS = {
    "cached": "free memory in the allocator's cache, which a new tensor can take",
    "returned": "nothing; the memory went back to the driver",
}


class Wording(NamedTuple):
    """How the report speaks of a kind that a call other than a replay finds."""

    # Its `{}` takes the number of findings.
    headline: str
    last_step: str
    # Whether a finding's problem has further sentences, each for a line of its own.
    has_details: bool = False
    may_be_meant: bool = True


# A layer adds its kinds.
wordings: dict[str, Wording] = {}
_REPLAY = Wording("", "Replay")


def indent(lines: list[str]) -> list[str]:
    return ["  " + line for line in lines]


def section(heading: str, stack: tuple[list[str], int], note: str = "") -> list[str]:
    lines, folded = stack
    notes = [note] if note else []
    if folded:
        notes.append(f"{folded} frame{'s' * (folded != 1)} folded")
    elif not lines:
        notes = ["not recorded"]
    suffix = f" [{'; '.join(notes)}]" if notes else ""
    return [f"{heading}:{suffix}", *indent(lines)]


def _describe_holder(holder: Holder) -> str:
    if holder.state != "allocated":
        return _HOLDERS.get(holder.state, "")
    frame, size = own_frame(holder.stacks.python), format_size(holder.size)
    where = printable(f", made at {frame.file}:{frame.line}") if frame else ""
    return f"another allocation of {size} at {holder.address:#x}{where}"


def describe_input(found: ExternalInput) -> str:
    size, tensor = format_size(found.size) if found.size else "", format_tensor(found)
    facts = [tensor, f"a view of {size}"] if is_view(found) else [size, tensor]
    known = ", ".join(filter(None, facts)) or "size unknown"
    return printable(f"{found.name or 'Tensor'} ({known}) on {found.device}")


def describe_problem(finding: Finding) -> str:
    found = finding.input
    subject = f"The memory at {found.address:#x}" if is_memory(found) else found.name
    return printable(f"{subject} {finding.problem}.".lstrip())


def _problem_lines(finding: Finding) -> list[str]:
    text = describe_problem(finding)
    if wordings.get(finding.kind, _REPLAY).has_details:
        return re.split(r"(?<=\.) (?=[A-Z])", text)
    return [text]


def describe_use(use: Use, found: ExternalInput, verbose: bool = False) -> str:
    """Empty if there is nothing to say."""
    user = format_user(use, verbose)
    if not is_memory(found):
        return printable(f"Used by {user}.") if use.op or use.kernel else ""
    offset = use.address - found.address
    evidence = _EVIDENCE.get(use.evidence, use.evidence)
    return printable(f"Used at offset {offset} by {user}, as {evidence}.")


def name_last_step(finding: Finding) -> str:
    return wordings.get(finding.kind, _REPLAY).last_step


def may_be_meant(finding: Finding) -> bool:
    return wordings.get(finding.kind, _REPLAY).may_be_meant


def format_hint(finding: Finding) -> list[str]:
    hint = printable(f"Hint: {finding.hint}")
    return textwrap.wrap(hint, width=110, subsequent_indent="  ")


def name_event(finding: Finding) -> str:
    """Empty for a changed value, whose change has no stack."""
    if not (any(finding.event) or is_memory(finding.input)):
        return ""
    fallback = "Change" if finding.input.alive else "Deletion"
    return events_by_kind().get(finding.kind) or fallback


def _event_sections(finding: Finding, verbose: bool) -> list[str]:
    python, cpp = finding.event
    if not (event := name_event(finding)):
        return []
    lines = section(f"{event} Traceback (Python)", format_python(python, verbose))
    if cpp and (verbose or not python):
        lines += section(f"{event} Traceback (C++)", format_cpp(cpp, verbose))
    return lines


def _describe_memory(group: Sequence[Finding], verbose: bool) -> list[str]:
    """The first line is the headline."""
    finding = group[0]
    found, use = finding.input, finding.input.uses[0]
    lines = [describe_input(found)]
    if len(group) > 1:
        names = [each.input.name for each in group if each.input.name]
        listed = printable(f": {format_list(names, len(group))}") if names else ""
        total = format_size(sum(each.input.size for each in group))
        headline = f"{len(group)} tensors, {total} in all{listed}"
        lines = [headline, f"The first is {lines[0]}."]

    lines.append(describe_problem(finding))
    uses = found.uses if verbose else [use]
    lines += [describe_use(each, found, verbose) for each in uses]
    if holder := _describe_holder(finding.holder):
        lines.append(f"Now there: {holder}.")
    near = "" if use.exact else "near the launch"
    creation = format_python(use.stacks.python, verbose, limit=3)
    lines += section("Creation Traceback (Python)", creation, near)
    lines += section("Creation Traceback (C++)", format_cpp(use.stacks.cpp, verbose))
    return lines


def _list_values(group: Sequence[Finding]) -> list[str]:
    """One change to the same attribute of many objects, as by eval(), is one entry."""
    alike = group_by(lambda f: (f.input.name.rpartition(".")[2], f.problem), group)
    lines = []
    for position, (first, *rest) in enumerate(alike[:_MAX_VALUES]):
        problem, *details = _problem_lines(first)
        lines += [problem, *indent(details if position < _MAX_DETAILED else [])]
        # Modules that the step calls one by one are named after their class.
        if others := [
            it.input.name for it in rest if it.input.name != first.input.name
        ]:
            names = printable(format_list([*dict.fromkeys(others)]))
            lines.append(f"  Likewise {len(rest)} more: {names}")
        elif rest:
            lines.append(f"  Likewise {len(rest)} more of the same name.")
    if hidden := sum(map(len, alike[_MAX_VALUES:])):
        lines.append(f"... and {hidden} more.")
    return lines


def _describe_values(group: Sequence[Finding], verbose: bool) -> list[str]:
    """For findings about no memory. The first line is the headline."""
    found, use = group[0].input, group[0].input.uses[0]
    if len(group) > 1:
        lines = [f"{len(group)} findings of this kind:", *_list_values(group)]
    else:
        lines = [*_problem_lines(group[0]), describe_use(use, found, verbose)]
    capture = format_python(use.stacks.python, verbose, limit=3)
    return [*filter(None, lines), *section("Capture Traceback (Python)", capture)]


def _format_group(
    group: Sequence[Finding], verbose: bool, names_graphs: bool
) -> list[str]:
    finding = group[0]
    describe = _describe_memory if is_memory(finding.input) else _describe_values
    headline, *body = describe(once_per_input(group), verbose)
    if names_graphs and (graphs := graphs_of(group)):
        body.insert(0, f"In {format_graphs(graphs)}.")
    body += _event_sections(finding, verbose) + format_hint(finding)
    return [printable(f"[{finding.kind}] ") + headline, *indent(body)]


def _first_lines(findings: Sequence[Finding]) -> list[str]:
    distinct = once_per_input(findings)
    others = [finding.kind for finding in distinct if finding.input.alive]
    kinds = printable(", ".join(dict.fromkeys(others)))
    if dead := len(distinct) - len(others):
        lines = [f"CUDA graph replay detected {dead} dead tensor(s)."]
        also = f"It also detected {len(others)} other problem(s): {kinds}."
        return lines + [also] * bool(others)
    if kinds in wordings:
        return [wordings[kinds].headline.format(len(others))]
    return [f"CUDA graph replay detected {len(others)} problem(s): {kinds}."]


def _groups_to_show(findings: Sequence[Finding]) -> list[list[Finding]]:
    """The first few, and the first of each further cause."""
    shown: list[list[Finding]] = []
    causes = set()
    for group in group_by(bug_key, findings):
        cause = group[0].kind, group[0].cause
        if len(shown) < _MAX_GROUPS or cause not in causes:
            shown.append(group)
        causes.add(cause)
    return shown


def format_report(findings: Sequence[Finding], verbose: bool = False) -> str:
    """`findings` are those of one call, such as a replay, and of one or more graphs."""
    first, graphs = findings[0], graphs_of(findings)
    lines, several = _first_lines(findings), len(graphs) > 1
    if graphs:
        which = f"{len(graphs)} graphs" if several else format_graphs(graphs)
        lines.append(f"In {which}.")
    if first.rank is not None:
        lines.append(f"On rank {first.rank}, process {first.pid}.")
    shown = [[each] for each in findings] if verbose else _groups_to_show(findings)
    for group in shown:
        lines += ["", *_format_group(group, verbose, several)]
    if hidden := len(findings) - sum(map(len, shown)):
        lines += ["", f"... and {hidden} more, from other lines."]
    replay = format_python(first.replay.python, verbose)
    lines += ["", *section(f"{name_last_step(first)} Traceback (Python)", replay)]
    lines += format_gaps((gap for graph in graphs for gap in graph.gaps), verbose)
    kinds = ", ".join(dict.fromkeys(f'"{finding.kind}"' for finding in findings))
    last = printable(f"If it is meant, call graph_liveness.ignore(graph, {kinds}).")
    last *= may_be_meant(first)
    if not verbose:
        ways = f"set {VERBOSE_VARIABLE}=1 or call the error's full_report()"
        last += f" To see everything, {ways}."
    return "\n".join([*lines, last.strip()])
