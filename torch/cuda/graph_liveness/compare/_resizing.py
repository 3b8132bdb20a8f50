"""Keeps a step from resizing a tensor, whose values no launch would then carry over."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from .._findings import ExternalInput, Finding, Frame, Holder, Stacks, Use
from .._native import native


if TYPE_CHECKING:
    from .._tracker import Tracker

_PROBLEM = "resizes a CUDA tensor that holds values, which a replay cannot do"
_HINT = (
    "check_against() has stopped the step there, since the tensor would have lost its "
    "values. Give it its largest size before the capture, and capture the graph again."
)


@contextlib.contextmanager
def sizes_locked(tensors: list[torch.Tensor]) -> Iterator[None]:
    lock = native().SizeLock(tensors)
    try:
        yield
    finally:
        lock.release()


def is_refused_resize(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "not resizable" in str(error)


def report_resize(tracker: Tracker, error: BaseException) -> None:
    call, step = (
        tuple(Frame(it.filename, it.lineno or 0, it.name) for it in frames)
        for frames in (
            traceback.extract_stack(),
            traceback.extract_tb(error.__traceback__),
        )
    )
    use = Use(0, "", "", "op-argument", "", (), Stacks(call + step), True)
    found = ExternalInput(0, 0, "cuda", "none", True, "The step", (use,))
    facts = _PROBLEM, _HINT, found, Stacks(), Holder(), Stacks(call), 0, None
    finding = Finding("different-graph", "memory", *facts)
    tracker.reporter.report([(0, finding)], tracker.checker.info(), raises=True)
