"""Writes a summary as one page, which has no script and loads nothing."""

from __future__ import annotations

import os
from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, tostring

from .._findings import Frame, Stacks
from .._frames import acting_frame, format_cpp, format_python, positions_to_show
from .._graph_text import format_gap
from .._report import may_be_meant
from .._text import printable
from ._summary import Bug, Summary


_TITLE = "CUDA graph liveness"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --line: #8885; --tint: #8881; --mark: #d9480f; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 90rem; margin: 0 auto;
  padding: 1rem 1.5rem 3rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; } h3 { font-size: 1rem; margin: 0; }
section { border-top: 1px solid var(--line); margin-top: 2rem; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem; }
dt, .path, .none { opacity: .75; } dd { margin: 0; }
.steps { display: grid; gap: 1rem; align-items: start;
  grid-template-columns: repeat(auto-fit, minmax(min(17rem, 100%), 1fr)); }
.step { border: 1px solid var(--line); border-radius: 6px; padding: .75rem; }
.frame { margin: .6rem 0; padding-left: .6rem; border-left: 3px solid var(--line); }
.acting { border-color: var(--mark); } .path { font-size: .8rem; }
.problem { border-left: 3px solid var(--mark); padding-left: .6rem; }
pre { font: 12.5px/1.4 ui-monospace, monospace; white-space: pre-wrap;
  background: var(--tint); margin: .25rem 0; padding: .4rem .5rem; }
summary { cursor: pointer; font-size: .9rem; }
"""


def _add(parent: Element, tag: str, text: str = "", style: str = "") -> Element:
    """The serializer escapes the text."""
    element = SubElement(parent, tag, {"class": style} if style else {})
    element.text = text
    return element


def _add_folded(parent: Element, title: str, lines: Iterable[str]) -> None:
    details = _add(parent, "details")
    _add(details, "summary", title)
    _add(details, "pre", "\n".join(lines))


def _add_frame(parent: Element, frame: Frame, source: str, is_acting: bool) -> None:
    box = _add(parent, "div", style="frame acting" if is_acting else "frame")
    folder, name = os.path.split(frame.file)
    _add(box, "div", printable(f"{name}:{frame.line}, in {frame.function}"))
    _add(box, "div", printable(folder), "path")
    if source:
        _add(box, "pre", source)


def _add_step(parent: Element, name: str, stacks: Stacks, bug: Bug) -> None:
    step, (python, cpp) = _add(parent, "div", style="step"), stacks
    _add(step, "h3", name)
    if not python and not cpp:
        _add(step, "p", "No stack was recorded.", "none")
    acting = acting_frame(python)
    for frame in (python[at] for at in positions_to_show(python, limit=3)):
        _add_frame(step, frame, bug.source_line(frame), frame is acting)
    if python:
        lines, _ = format_python(python, True, source_of=bug.source_line)
        _add_folded(step, f"{len(python)} Python frame(s)", lines)
    if cpp:
        _add_folded(step, f"{len(cpp)} C++ frame(s)", format_cpp(cpp, True)[0])


def _add_bug(parent: Element, number: int, bug: Bug) -> None:
    section = SubElement(parent, "section", id=f"bug-{number}")
    _add(section, "h2", f"Bug {number}: {bug.title()}")
    _add(section, "p", " ".join(bug.description()))
    facts = _add(section, "dl")
    for name, value in bug.facts():
        _add(facts, "dt", name)
        _add(facts, "dd", value)
    steps = _add(section, "div", style="steps")
    for name, stacks in bug.steps():
        _add_step(steps, name, stacks, bug)
    _add(section, "p", printable(f"Hint: {bug.first.hint}"))
    if gaps := dict.fromkeys(map(format_gap, bug.first.graph.gaps)):
        _add_folded(section, f"The checker has {len(gaps)} coverage gap(s) here", gaps)
    if may_be_meant(bug.first):
        _add(section, "p", "If it is harmless, add to the suppression file:")
        _add(section, "pre", "\n".join(bug.rules()))


def format_page(summary: Summary) -> str:
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    for meta in (
        {"charset": "utf-8"},
        {"http-equiv": "Content-Security-Policy", "content": _POLICY},
        {"name": "viewport", "content": "width=device-width, initial-scale=1"},
    ):
        SubElement(head, "meta", meta)
    _add(head, "title", _TITLE)
    _add(head, "style", _STYLE)

    _add(body, "h1", _TITLE)
    _add(body, "p", summary.headline())
    for problem in summary.problems:
        _add(body, "p", problem, "problem")
    contents = _add(body, "ol")
    for number, bug in enumerate(summary.bugs(), 1):
        link = SubElement(_add(contents, "li"), "a", href=f"#bug-{number}")
        link.text, link.tail = bug.title(), f" \N{EN DASH} {bug.count} finding(s)"
        _add_bug(body, number, bug)
    return f"<!DOCTYPE html>\n{tostring(page, 'unicode', method='html')}\n"
