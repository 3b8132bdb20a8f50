"""Picks the frames of a stack that a reader needs."""

from __future__ import annotations

import contextlib
import enum
import functools
import linecache
import os
import re
import sysconfig
from collections.abc import Callable, Sequence

import torch

from ._findings import Frame
from ._text import printable, short_symbol


_MAX_WIDTH = 112
_PACKAGE = os.path.dirname(__file__)
_TORCH = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, _PACKAGE))
# A report file can come from a machine whose Python and torch lie elsewhere.
_INSTALLED = re.compile(r"(?:^|.*/)(?:site|dist)-packages/(.*)", re.DOTALL)
_STANDARD = re.compile(r"/lib(64)?/python3\.\d+t?/")
_PLUMBING = (
    "liveness",
    "unwind",
    "RecordFunction",
    "c10::",
    "redispatch",
    "std::",
    "_ZN",
)


class _Origin(enum.IntEnum):
    TORCH = 0
    PYTHON = 1
    # Such as the line that starts a spawned worker, or code that a library generates.
    STRING = 2
    LIBRARY = 3
    USER = 4


def path_in_package(file: str) -> str:
    """Such as `vllm/worker.py`. Empty for a file that is not installed."""
    match = _INSTALLED.match(file.replace("\\", "/"))
    return match[1] if match else ""


@functools.lru_cache(maxsize=4096)
def _origin(file: str) -> _Origin:
    if file.startswith(_TORCH) or "torchinductor_" in file:
        return _Origin.TORCH
    if path := path_in_package(file):
        is_torch = path.startswith(("torch/", "torch_graph_liveness/"))
        return _Origin.TORCH if is_torch else _Origin.LIBRARY
    standard = "<frozen ", sysconfig.get_path("stdlib") + os.sep
    if file.startswith(standard) or _STANDARD.search(file):
        return _Origin.PYTHON
    return _Origin.STRING if file == "<string>" else _Origin.USER


def is_in_torch(file: str) -> bool:
    return _origin(file) == _Origin.TORCH


def positions_to_show(frames: Sequence[Frame], limit: int) -> list[int]:
    """The user's innermost frames, and the library's frame that they led to."""
    origins = [_origin(frame.file) for frame in frames]
    best = max(origins, default=_Origin.TORCH)
    positions = [i for i, origin in enumerate(origins) if origin == best][-limit:]
    libraries = [i for i, origin in enumerate(origins) if origin == _Origin.LIBRARY]
    deeper = [i for i in libraries if i > positions[-1]]
    return (positions + deeper[-1:])[-limit:]


def own_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the code that is most the user's own."""
    return max(reversed(frames), key=lambda frame: _origin(frame.file), default=None)


def acting_frame(frames: Sequence[Frame]) -> Frame | None:
    """The line that did it, be it the user's or a library's."""
    for frame in reversed(frames):
        if _origin(frame.file) >= _Origin.LIBRARY:
            return frame
    return own_frame(frames)


def format_place(frames: Sequence[Frame]) -> str:
    """The user's line, and the library's that it led to. Empty if there is no frame."""
    own, acting = own_frame(frames), acting_frame(frames)
    if own is None or acting is None:
        return ""
    place = f"{own.file}:{own.line}"
    if acting != own:
        place += f" (in {path_in_package(acting.file)}:{acting.line})"
    return printable(place)


def source_line(frame: Frame) -> str:
    # compile() takes file names that no file can have.
    with contextlib.suppress(ValueError):
        text = printable(linecache.getline(frame.file, frame.line).strip())
        return text if len(text) <= _MAX_WIDTH else text[: _MAX_WIDTH - 3] + "..."
    return ""


def format_python(
    frames: Sequence[Frame],
    verbose: bool,
    limit: int = 2,
    source_of: Callable[[Frame], str] = source_line,
) -> tuple[list[str], int]:
    """Returns the lines, and the number of frames left out."""
    shown = range(len(frames)) if verbose else positions_to_show(frames, limit)
    lines = []
    for frame in (frames[position] for position in shown):
        file, line, function = frame
        lines.append(printable(f'File "{file}", line {line}, in {function}'))
        if source := source_of(frame):
            lines.append("  " + source)
    return lines, len(frames) - len(shown)


def format_cpp(frames: Sequence[Frame], verbose: bool) -> tuple[list[str], int]:
    lines = []
    for file, _, function in frames:
        name = function if verbose else short_symbol(function)
        if verbose or ("::" in name and not any(part in name for part in _PLUMBING)):
            lines.append(printable(f"{name or '?'} ({os.path.basename(file)})"))
    shown = lines if verbose else lines[-2:]
    return shown, len(frames) - len(shown)
