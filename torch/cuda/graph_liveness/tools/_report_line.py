"""One line of a report file: a finding as JSON."""

from __future__ import annotations

import functools
import json
import operator
from typing import Any

from .._findings import (
    CoverageGap,
    ExternalInput,
    Finding,
    Frame,
    GraphInfo,
    Holder,
    Stacks,
    Use,
)
from ._origin import utc_time


FORMAT_VERSION = 1
MAX_LINE_LENGTH = 256 << 20

_TEXT_ATTRIBUTES = ("time", "host", "run")
# The other fields hold text. Those that hold tuples are checked as they are built.
_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("address", "size", "line", "number", "pid"), int),
    **dict.fromkeys(("alive", "exact"), bool),
    "rank": (int, type(None)),
}
_frame_fields = operator.itemgetter(*Frame._fields)


class OtherVersionError(ValueError):
    """Not damage: skipping such lines would make a full file look empty."""


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {key: _plain(item) for key, item in value._asdict().items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def to_line(finding: Finding) -> bytes:
    record = {"version": FORMAT_VERSION, "time": finding.time or utc_time()}
    origin = {"host": finding.host, "run": finding.run, "graph": _plain(finding.graph)}
    fields = _plain(finding)
    line = json.dumps(record | fields | origin)
    if len(line) > MAX_LINE_LENGTH:  # No reader would take it.
        for use in fields["input"]["uses"][1:]:
            use["stacks"] = _plain(Stacks())
        line = json.dumps(record | fields | origin)
    return f"{line}\n".encode()


def _checked(name: str, value: Any) -> Any:
    if not isinstance(value, _TYPES.get(name, str)):
        raise ValueError(f"its field {name!r} has the wrong type")
    return value


def _build(kind: Any, record: dict[str, Any], **built: Any) -> Any:
    return kind._make(
        [built[n] if n in built else _checked(n, record[n]) for n in kind._fields]
    )


@functools.lru_cache(maxsize=4096)
def _frame(*fields: object) -> Any:
    """Most of a file is the same few frames."""
    return _build(Frame, dict(zip(Frame._fields, fields)))


def _stacks(record: dict[str, Any]) -> Stacks:
    python = [_frame(*_frame_fields(frame)) for frame in record["python"]]
    cpp = [_frame(*_frame_fields(frame)) for frame in record["cpp"]]
    return Stacks(tuple(python), tuple(cpp))


def _with_stacks(kind: Any, record: dict[str, Any], **built: Any) -> Any:
    return _build(kind, record, stacks=_stacks(record["stacks"]), **built)


def _input(record: dict[str, Any]) -> Any:
    uses = tuple(
        _with_stacks(Use, use, shape=tuple(map(operator.index, use["shape"])))
        for use in record["uses"]
    )
    if not uses:
        raise ValueError("its input has no use")
    return _build(ExternalInput, record, uses=uses)


def from_line(line: str) -> Finding:
    """Damage raises a ValueError, KeyError, TypeError or RecursionError."""
    record = json.loads(line)
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    if record["version"] != FORMAT_VERSION:
        raise OtherVersionError(
            f"its format version is {record['version']!r}, "
            f"and this release reads {FORMAT_VERSION}"
        )
    finding: Finding = _build(
        Finding,
        record,
        input=_input(record["input"]),
        holder=_with_stacks(Holder, record["holder"]),
        event=_stacks(record["event"]),
        replay=_stacks(record["replay"]),
    )
    # The first release wrote no host, run or graph.
    for name in _TEXT_ATTRIBUTES:
        setattr(finding, name, _checked(name, record.get(name, "")))
    if graph := record.get("graph"):
        gaps = tuple(_with_stacks(CoverageGap, gap) for gap in graph["gaps"])
        finding.graph = _with_stacks(GraphInfo, graph, gaps=gaps)
    return finding
