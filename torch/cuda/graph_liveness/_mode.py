"""Which captures are checked, and what a finding does."""

from __future__ import annotations

import os

from . import _layers
from ._native import native, why_missing
from ._warn import warn_once


YES = ("1", "on", "true", "yes")
NO = ("0", "off", "false", "no")
_VARIABLE = "TORCH_CUDA_GRAPH_LIVENESS"
_mode_without_checker: str | None = None

# The keywords that ask for one capture to be checked, each spelled as a mode.
Request = tuple[str, ...]


def request_of(keyword: object) -> Request:
    return (keyword if isinstance(keyword, str) else "1",) if keyword else ()


def _parse(text: str, source: str) -> str:
    """For a build with no checker. It follows c10/cuda/liveness/Mode.cpp."""
    parts = "".join(text.lower().split()).split(",")
    words = sorted(_layers.mode_words.intersection(parts))
    for word in words:
        parts.remove(word)
    rest = ",".join(parts) if parts else "raise"
    if rest in ("warn", "raise", *YES):
        return ",".join(words + ["warn"] * (rest == "warn")) or "raise"
    if not words and rest in ("", "default", *NO):
        return "off" if rest in NO else "default"
    more = "".join(f"{it}, '{it},warn', " for it in sorted(_layers.mode_words)[::-1])
    raise ValueError(
        f"{source} is '{text}'. The valid values are 0, 1, warn, {more}and default."
    )


def set_mode(mode: str | bool | None) -> None:
    r"""Choose how later captures are checked, as ``TORCH_CUDA_GRAPH_LIVENESS`` does.

    Args:
        mode: ``"default"`` checks the graphs that ask, ``"off"`` (or ``False``) none,
            ``"raise"`` (or ``True``) all, and ``"warn"`` all without raising.
            The word of a further check can stand alone, or before ``",warn"``.
            ``None`` returns to the environment variable.
    """
    global _mode_without_checker
    if why_missing():
        _mode_without_checker = None if mode is None else _parse(str(mode), "The mode")
    else:
        native().set_mode(None if mode is None else str(mode))


def get_mode() -> str:
    r"""Return the mode, under the first name that :func:`set_mode` gives it."""
    if why_missing():
        return _mode_without_checker or _parse(os.environ.get(_VARIABLE, ""), _VARIABLE)
    return native().get_mode()


def mode_for(request: Request) -> str:
    """Raises if a setting is wrong, so call it before the capture starts."""
    if not why_missing():
        mode = native().mode_for(request)
        for prepare in () if mode == "off" else _layers.before_checked_capture:
            prepare()
        return mode
    mode = get_mode()
    if request and mode != "off" and "warn" not in mode:
        raise RuntimeError(why_missing())
    if mode not in ("default", "off"):
        warn_once(f"CUDA graphs are not being checked. {why_missing()}")
    return "off"
