"""Suppression files. A rule is `[kind]`, `field:pattern` or both."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import NamedTuple

from .._findings import Finding, Frame, Use
from .._frames import acting_frame, path_in_package
from .._native import native, parse_kind, why_missing
from .._text import printable


_FIELDS = ("kernel", "op", "source")
_NEXT = "Put the next on a line of its own"
# Rules that could never match, as `field:pattern`, and the cause.
_SLIPS = {
    r"^\w+:.*[\s,;](kernel|op|source)\s*:(?!:)": f"a line holds one rule. {_NEXT}",
    r"^op:.*,": f"'op:' takes one name. {_NEXT}",
    # Not with a dot: files of version 1 may hold such a rule.
    r"^op:[\w:*]+#": "a comment needs a space before its '#'",
    r"^source:.*:\s*\d+\s*[-,]\s*\d+$": "'source:' takes FILE or FILE:LINE",
    r"^source:.*,\s*line \d": "'source:' takes FILE or FILE:LINE",
    r"^source:.*[/\\]$": "'source:' needs a file. For a whole folder, end it with *",
}
# An op's repr() or its schema, in place of its name.
_OP_IN_TEXT = re.compile(r"<\w+\(op='([\w.]+)'[^>]*>|(\w+::[\w.]+)\(.*\) -> [^:]*")

# Rules that hold beside those of any file.
_temporary: list[Suppression] = []


def _matches(text: str, pattern: str) -> bool:
    """Only `*` is special: kernel names and paths are full of brackets."""
    escaped = re.sub(r"[\[?]", r"[\g<0>]", pattern.casefold())
    return fnmatchcase(text.casefold(), escaped)


@functools.lru_cache(maxsize=4096)
def _op_patterns(pattern: str) -> tuple[str, ...]:
    """`aten::add` is also printed as `aten.add` and as `torch.ops.aten.add.Tensor`.

    A use has no overload. `a.b` is a namespace and a name, or a name and an overload.
    """
    dotted = re.sub(r"^torch\.(_?ops\.)?", "", pattern, flags=re.IGNORECASE)
    first, *rest = re.split(r"::|\.", dotted)
    patterns = [pattern, f"aten::{pattern}"]
    if 1 <= len(rest) <= 2:
        patterns.append(f"{first}::{rest[0]}")
    if len(rest) <= 1 and "::" not in dotted and "*" not in first:
        patterns.append(f"aten::{first}")
    return tuple(patterns)


def _split_source(pattern: str) -> tuple[str, int | None]:
    path, colon, line = pattern.replace("\\", "/").rpartition(":")
    if colon and re.fullmatch(r"\s*[0-9]{1,9}", line):
        return path.rstrip().removeprefix("./"), int(line)
    return (path + colon + line).removeprefix("./"), None


class Suppression(NamedTuple):
    """One rule, from line ``line`` of its file.

    An empty ``kind`` or ``field`` matches everything.
    """

    line: int
    kind: str
    field: str
    pattern: str

    def __str__(self) -> str:
        kind = f" [{self.kind}]" if self.kind else ""
        pattern = f" {self.field}:{self.pattern}" if self.field else ""
        return f"line {self.line}:{kind}{pattern}"


def _names_frame(rule: Suppression, frames: Iterable[Frame]) -> bool:
    path, line = _split_source(rule.pattern)
    files = {at.file.replace("\\", "/") for at in frames if line in (None, at.line)}
    return any(_matches(file, path) or _matches(file, "*/" + path) for file in files)


def _covers(rule: Suppression, finding: Finding, use: Use) -> bool:
    if rule.kind not in ("", finding.kind):
        return False
    if rule.field == "kernel":
        return bool(use.kernel) and _matches(use.kernel, f"*{rule.pattern}*")
    if rule.field == "op":
        patterns = _op_patterns(rule.pattern)
        return bool(use.op) and any(_matches(use.op, each) for each in patterns)
    frames = use.stacks.python + finding.event.python
    return not rule.field or _names_frame(rule, frames)


def _parse_rule(number: int, text: str) -> Suppression:
    kind = ""
    if text.startswith("["):
        kind, bracket, text = text[1:].partition("]")
        if not bracket:
            raise ValueError("'[' has no ']'")
        kind, text = parse_kind(kind), text.strip()
        if not text:
            return Suppression(number, kind, "", "")
    field, colon, pattern = text.partition(":")
    field, pattern = field.strip().lower(), pattern.strip()
    if not colon or field not in _FIELDS:
        raise ValueError(
            f"'{text[:80]}' does not start with kernel:, op:, source: or a [kind]"
        )
    if len(pattern) > 1 and pattern[0] == pattern[-1] and pattern[0] in "'\"":
        pattern = pattern[1:-1].strip()
    if not pattern or (field == "source" and not _split_source(pattern)[0]):
        what = "file" if field == "source" else "name"
        raise ValueError(f"'{field}:' needs a {what} after it")
    if field == "op" and (printed := _OP_IN_TEXT.fullmatch(pattern)):
        pattern = printed[1] or printed[2]
    for slip, cause in _SLIPS.items():
        if re.search(slip, f"{field}:{pattern}", re.IGNORECASE):
            raise ValueError(cause)
    return Suppression(number, kind, field, pattern)


def _rule_for_place(frames: tuple[Frame, ...]) -> str:
    frame = acting_frame(frames)
    if frame is None:
        return ""
    # The end of the path, so that the rule holds on another machine.
    path = path_in_package(frame.file) or "/".join(re.split(r"[/\\]", frame.file)[-2:])
    return f"source:{_as_pattern(path)}:{frame.line}"


def _as_pattern(text: str) -> str:
    """A wildcard stands for whatever could end a rule or be read as a slip."""
    return re.sub(r"(?:[^\w./<>:+-]|(?<!:):(?!:))+", "*", text) or "*"


def suggest_rules(finding: Finding) -> list[str]:
    """Narrow rules that together excuse this finding."""
    if rule := _rule_for_place(finding.event.python):
        rules = [rule]
    else:
        rules = [
            _rule_for_place(use.stacks.python)
            or (use.op and f"op:{_as_pattern(use.op)}")
            or (use.kernel and f"kernel:{_as_pattern(use.kernel)}")
            for use in finding.input.uses
        ]
    kind = printable(f"[{finding.kind}]")
    return [f"{kind} {rule}" for rule in dict.fromkeys(rules)] if all(rules) else [kind]


def rules_changed() -> None:
    """Replays skip a suppressed finding until this call, or a new variable."""
    if not why_missing():
        native().rules_changed()


@contextmanager
def ignoring(kinds: Iterable[str]) -> Iterator[None]:
    """Excuses these kinds on every thread. An empty kind stands for all."""
    before = _temporary.copy()
    _temporary.extend(Suppression(0, kind, "", "") for kind in kinds)
    try:
        yield
    finally:
        if _temporary != before:
            _temporary[:] = before
            rules_changed()


class Suppressions:
    def __init__(self, lines: Iterable[tuple[int, str]] = (), path: str = "") -> None:
        self.rules: list[Suppression] = []
        self._used: set[Suppression] = set()
        problems = []
        for number, line in lines:
            # Demangled lambdas hold a '#', but with no space before it.
            if text := re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip():
                try:
                    self.rules.append(_parse_rule(number, text))
                except ValueError as error:
                    problems.append(printable(f"{path}, line {number}: {error}."))
        if problems:
            heading = "The CUDA graph suppression file has errors:"
            raise ValueError("\n".join([heading, *problems[:20]]))

    def suppress(self, finding: Finding) -> bool:
        """Every use must match, so that excusing one kernel excuses no other."""
        rules = self.rules + _temporary
        matched = [
            [rule for rule in rules if _covers(rule, finding, use)]
            for use in finding.input.uses
        ]
        self._used.update(*matched)
        return all(matched)

    def unused(self) -> list[Suppression]:
        return [rule for rule in self.rules if rule not in self._used]
