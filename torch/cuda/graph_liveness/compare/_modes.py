"""Runs a step with the grad mode and the autocast that its capture had."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._tracker import followers, Tracker


_COMPILER = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "")


class _Modes(NamedTuple):
    grad: bool
    inference: bool
    # The name of autocast's dtype, or empty while it is off.
    cast: str
    caches_casts: bool


def _current() -> _Modes:
    dtype = str(torch.get_autocast_dtype("cuda")).removeprefix("torch.")
    return _Modes(
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        dtype if torch.is_autocast_enabled("cuda") else "",
        torch.is_autocast_cache_enabled(),
    )


@followers.append
def _note_beginning(tracker: Tracker) -> None:
    tracker.notes["modes at the beginning"] = _current()


def _ran_compiled_code(tracker: Tracker) -> bool:
    if "ran compiled code" not in tracker.notes:
        uses = (use for it in tracker.checker.inputs().values() for use in it.uses)
        files = {frame.file for use in uses for frame in use.stacks.python}
        tracker.notes["ran compiled code"] = any(f.startswith(_COMPILER) for f in files)
    return bool(tracker.notes["ran compiled code"])


def _of_capture(tracker: Tracker) -> _Modes:
    """A mode can also be entered inside the capture, as in `with graph(g), no_grad():`.

    Then all the ops ran in it, or the step enters it anyway and it makes no difference.
    """
    began: _Modes = tracker.notes["modes at the beginning"]
    caller, of_ops = _current(), tracker.checker.modes()
    grads, inferences, casts = map(set, zip(*of_ops)) if of_ops else ((), (), ())
    shared = began._replace(
        grad=began.grad and True in grads,
        inference=began.inference or False not in inferences,
        cast=began.cast or (next(iter(casts)) if len(casts) == 1 else ""),
    )
    if of_ops and (shared == began or not _ran_compiled_code(tracker)):
        return shared
    # Compiled code runs its ops in modes of its own, so the caller knows best.
    return _Modes(
        began.grad and caller.grad,
        began.inference or caller.inference,
        began.cast or caller.cast,
        began.caches_casts and caller.caches_casts,
    )


@contextlib.contextmanager
def modes_of_capture(tracker: Tracker) -> Iterator[None]:
    wanted, now = _of_capture(tracker), _current()
    with contextlib.ExitStack() as stack:
        if wanted.inference != now.inference:
            stack.enter_context(torch.inference_mode(wanted.inference))
        stack.enter_context(torch.set_grad_enabled(wanted.grad))
        if wanted.cast != now.cast:
            dtype = getattr(torch, wanted.cast) if wanted.cast else None
            stack.enter_context(
                torch.autocast("cuda", dtype, bool(dtype), wanted.caches_casts)
            )
        yield
