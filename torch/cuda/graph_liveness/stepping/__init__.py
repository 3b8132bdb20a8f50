"""The layer that runs a replay one op at a time.

Its modules need all of torch, so each call imports them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .._findings import Stacks
from .._graphs import Graph
from .._layers import graph_method, mode_words
from .._native import native
from .._report import Wording, wordings
from .._tracker import followers, Tracker


__all__ = ["Step"]

_WORDS = {"step", "nan"}
mode_words.update(_WORDS)
wordings["cuda-fault"] = Wording(
    "CUDA graph replay faulted.", "Replay", has_details=True, may_be_meant=False
)
wordings["first-nan"] = Wording(
    "CUDA graph replay wrote a NaN.", "Replay", has_details=True
)


class Step(NamedTuple):
    """One op of a replay, or one kernel outside any op, which has just run.

    ``outputs`` lie over the graph's own memory, and are valid until the next step.
    For a kernel outside any op, they are all the tensors that it was given.
    """

    name: str
    kernels: tuple[str, ...]
    stacks: Stacks
    outputs: tuple[torch.Tensor, ...]


@graph_method
def steps(self: Graph) -> Iterator[Step]:
    r"""Replay the graph, and yield a :class:`~torch.cuda.graph_liveness.Step` after
    each op. If the loop is left early, the rest of the replay still runs.

    The graph must have been captured with ``check_input_liveness="step"``.
    """
    tracker = self._tracker
    if tracker is None or _WORDS.isdisjoint(tracker.mode):
        raise RuntimeError(
            "This graph cannot be stepped. Capture it with "
            'check_input_liveness="step", or set TORCH_CUDA_GRAPH_LIVENESS=step.'
        )
    if not tracker.checker.is_captured() or torch.cuda.is_current_stream_capturing():
        raise RuntimeError("steps() cannot be called during a capture.")
    if "stepping" not in tracker.notes:
        gaps = " and ".join(it.what for it in tracker.info().gaps)
        raise RuntimeError(f"This graph cannot be stepped. We cannot see {gaps}.")
    from ._driver import Steps

    return Steps(tracker.notes["stepping"].steps(self))


@followers.append
def _follow(tracker: Tracker) -> Callable[[Tracker], None] | None:
    if _WORDS.isdisjoint(tracker.mode):
        return None
    spotter = native().LaunchSpotter(tracker.handler)
    # One that is still there belongs to a capture which was refused.
    if isinstance(sys.getprofile(), (type(None), type(spotter))):
        spotter()
    return functools.partial(_end, spotter)


def _end(spotter: object, tracker: Tracker) -> None:
    if sys.getprofile() is spotter:
        sys.setprofile(None)
    if stepper := tracker.checker.stepper():
        from ._driver import Driver
        from ._inspector import Inspector

        stepper.set_driver(driver := Driver(tracker))
        tracker.notes["stepping"] = driver
        tracker.notes["inspector"] = functools.partial(Inspector, driver)
