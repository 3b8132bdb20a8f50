"""Runs a step with the grad mode and the autocast that its capture had."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._native import native
from .._tracker import followers, Tracker
from ._autocast import is_in_autocast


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
    # The step itself enters the autocasts that only some of its ops are in.
    least = min((depth for *_, depth in of_ops), default=0)
    outermost = [_Modes(*modes) for *modes, depth in of_ops if depth == least]
    casts = {it.cast for it in outermost}
    shared = _Modes(
        began.grad and any(grad for grad, *_ in of_ops),
        began.inference or all(inference for _, inference, *_ in of_ops),
        began.cast or (casts.pop() if len(casts) == 1 else ""),
        began.caches_casts and all(it.caches_casts for it in outermost),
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
def _as_deep_as_capture(tracker: Tracker) -> Iterator[None]:
    """Our own autocast does not count, until the step shows how many it enters."""
    depth = next((depth for *_, depth in tracker.checker.modes()), 0)
    try:
        torch.autocast_decrement_nesting()
        native().reach_autocast_depth(depth)
        yield
    finally:
        native().reach_autocast_depth(0)
        # Back to a depth of one, from wherever the step has left it.
        while torch.autocast_decrement_nesting() > 0:
            pass
        while torch.autocast_increment_nesting() < 1:
            pass


@contextlib.contextmanager
def modes_of_capture(tracker: Tracker) -> Iterator[None]:
    wanted, now = _of_capture(tracker), _current()
    with contextlib.ExitStack() as stack:
        if wanted.inference != now.inference:
            stack.enter_context(torch.inference_mode(wanted.inference))
        stack.enter_context(torch.set_grad_enabled(wanted.grad))
        is_outermost = not is_in_autocast()
        if is_outermost or wanted.cast != now.cast:
            dtype = getattr(torch, wanted.cast) if wanted.cast else None
            stack.enter_context(
                torch.autocast("cuda", dtype, bool(dtype), wanted.caches_casts)
            )
        if is_outermost:
            stack.enter_context(_as_deep_as_capture(tracker))
        yield
