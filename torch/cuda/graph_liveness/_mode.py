"""Which captures are checked, and what a finding does."""

from __future__ import annotations

import enum
import os

from ._native import native, why_missing
from ._settings import NO, YES, load_rules
from ._warn import warn_once

_VARIABLE = "TORCH_CUDA_GRAPH_LIVENESS"
# For a build with no checker. It follows c10/cuda/liveness/Mode.cpp.
_SPELLINGS = {
    "default": ("",),
    "off": NO,
    "raise": YES,
    "warn": (),
    "strict": ("strict,raise", "raise,strict"),
    "strict,warn": ("warn,strict",),
}
_mode_without_checker: str | None = None


class Request(enum.IntEnum):
    """What the program has asked for one capture. The values are those of C++."""

    NONE = 0
    CHECK = 1
    STRICT = 2

    @staticmethod
    def of(keyword: object) -> Request:
        if isinstance(keyword, str) and keyword.strip().lower() == "strict":
            return Request.STRICT
        return Request.CHECK if keyword else Request.NONE


def _parse(text: str, source: str) -> str:
    word = "".join(text.lower().split())
    for mode, spellings in _SPELLINGS.items():
        if word == mode or word in spellings:
            return mode
    valid = ", ".join(map(repr, _SPELLINGS))
    raise ValueError(f"{source} is '{text}'. The valid values are 0, 1, {valid}.")


def set_mode(mode: str | bool | None) -> None:
    r"""Choose how later captures are checked, as ``TORCH_CUDA_GRAPH_LIVENESS`` does.

    Args:
        mode: ``"default"`` checks the graphs that ask, ``"off"`` (or ``False``) none,
            ``"raise"`` (or ``True``) all, and ``"warn"`` all without raising.
            ``"strict"`` and ``"strict,warn"`` add the extra checks to the last two.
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


def is_capture_checked(request: Request) -> bool:
    """Raises if a setting is wrong, so call it before the capture starts."""
    if not why_missing():
        if checked := native().is_capture_checked(request):
            load_rules()
        return checked
    mode = get_mode()
    if request and mode != "off" and "warn" not in mode:
        raise RuntimeError(why_missing())
    if mode not in ("default", "off"):
        warn_once(f"CUDA graphs are not being checked. {why_missing()}")
    return False
