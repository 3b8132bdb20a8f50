"""Captures a graph's step again, for `check_against`, and leaves no trace of that."""

from __future__ import annotations

import contextlib
import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from .._graphs import Graph, new_own_graph, tracker_of
from .._layers import graph_method
from .._native import native
from .._text import format_size
from .._warn import warn_caller

if TYPE_CHECKING:
    from .._bindings import GraphChecker
    from .._tracker import Tracker

_CAST = "aten::copy_"


@graph_method
def check_against(self: Graph, step: Callable[[], object]) -> None:
    r"""Raise :class:`~torch.cuda.CUDAGraphInputError` if capturing ``step()`` now would
    give a different graph.

    The step's Python runs once more, but nothing is launched.

    Arguments:
        step (callable): runs the code that was captured.
    """
    tracker = tracker_of(self)
    if not callable(step):
        raise TypeError(f"The step is a callable, but got {type(step).__name__}.")
    if not tracker.checker.is_captured() or torch.cuda.is_current_stream_capturing():
        raise RuntimeError("check_against() cannot be called during a capture.")
    stream = _stream_like(tracker.stream)
    with torch.cuda.stream(stream), torch.random.fork_rng(devices=[]):
        # A capture begins by writing to its generators, which a replay may be reading.
        torch.cuda.synchronize()
        again, pool = new_own_graph(), torch.cuda.graph_pool_handle()
        has_returned, leaves = False, _leaves(tracker)
        autocast = _AutocastCache(tracker, leaves)
        try:
            with _gradients_kept(tracker, leaves), autocast.protected(again, pool):
                _capture(again, pool, tracker, step)
            has_returned = True
            checker = native().checker_of(again)
            assert checker is not None
            autocast.refuse_if_it_mattered(checker)
            tracker.checker.compare_with(checker)
        finally:
            native().release_with_own_workspaces(pool, again.reset)
            # An error's traceback holds the step's variables.
            if has_returned:
                _warn_of_leftovers(pool)
            torch.cuda.empty_cache()


def _stream_like(first: torch.cuda.Stream) -> torch.cuda.Stream:
    """Autograd may be bound to the first one, but an external one may be gone."""
    is_external = first.stream_id == first.cuda_stream
    if is_external and first != torch.cuda.current_stream(first.device):
        return torch.cuda.Stream(first.device)
    return first


def _capture(
    graph: torch.cuda.CUDAGraph, pool: Any, tracker: Tracker, step: Callable[[], object]
) -> None:
    _begin(graph, pool, tracker, compared=True)
    try:
        with _noting_launches(graph):
            step()
    except BaseException as error:
        if sys.version_info >= (3, 11) and _is_about_default_stream(error):
            error.add_note(
                "A result of an eager forward, such as a loss, may still hold its "
                "autograd graph. Delete or detach it before check_against()."
            )
        # The step's own error says more.
        with contextlib.suppress(RuntimeError):
            _end(graph, pool, tracker)
        raise
    _end(graph, pool, tracker)


def _is_about_default_stream(error: BaseException) -> bool:
    """CUDA's words for that error, and its name."""
    signs = "legacy stream", "STREAM_CAPTURE_IMPLICIT"
    return isinstance(error, RuntimeError) and any(it in str(error) for it in signs)


def _begin(
    graph: torch.cuda.CUDAGraph, pool: Any, tracker: Tracker, compared: bool
) -> None:
    for generator in tracker.checker.generators():
        graph.register_generator_state(generator)
    native().expect_recapture_of(tracker.checker if compared else None)
    try:
        graph.capture_begin(pool, capture_error_mode="relaxed")
    finally:
        native().expect_recapture_of(None)


def _end(graph: torch.cuda.CUDAGraph, pool: Any, tracker: Tracker) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError:
            _recover(pool, tracker)
            raise


def _recover(pool: Any, tracker: Tracker) -> None:
    """A capture that failed leaves the allocator and the generators in mid-capture."""
    device = torch.cuda.current_device()
    # Its name in 2.6. Newer releases have ended the pool's use themselves.
    old_name = "_cuda_endAllocateCurrentStreamToPool"
    end = getattr(torch._C, "_cuda_endAllocateToPool", None) or getattr(
        torch._C, old_name
    )
    with contextlib.suppress(RuntimeError):
        end(device, pool)
        torch._C._cuda_releasePool(device, pool)
    empty, its_pool = new_own_graph(), torch.cuda.graph_pool_handle()
    _begin(empty, its_pool, tracker, compared=False)
    empty.capture_end()
    native().release_with_own_workspaces(its_pool, empty.reset)


@contextlib.contextmanager
def _noting_launches(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Finds the line of a launch outside any op, which is otherwise seen too late."""
    checker = native().checker_of(graph)
    if checker is None or sys.getprofile() is not None:
        yield
        return
    sys.setprofile(checker.note_launches)
    try:
        yield
    finally:
        sys.setprofile(None)


def _leaves(tracker: Tracker) -> list[torch.Tensor]:
    # The search misses what gc.freeze() has hidden.
    tensors = native().find_instances(torch.Tensor)
    for owner in tracker.owners():
        if isinstance(owner, torch.nn.Module):
            tensors += owner.parameters()
        else:
            tensors += [it for group in owner.param_groups for it in group["params"]]
    with torch._C.DisableTorchFunction():
        return [
            it
            for it in tensors
            if _is_leaf(it) and (it.requires_grad or it.grad is not None)
        ]


def _is_leaf(tensor: torch.Tensor) -> bool:
    """Asking a view of a tensor that needs gradients rebuilds its node, or raises."""
    base = tensor._base
    try:
        return (base is None or not base.requires_grad) and tensor.is_leaf
    except RuntimeError:  # Its base was frozen after the view was taken.
        return False


class _AutocastCache:
    """Keeps casts that were never computed out of an enclosing autocast's cache.

    That cache can only be cleared as a whole, which frees casts that graphs may read.
    """

    def __init__(self, tracker: Tracker, leaves: list[torch.Tensor]) -> None:
        self._first = tracker.checker
        torch.autocast_increment_nesting()
        # Otherwise the step's own autocast clears the cache as it exits.
        is_enclosed = torch.autocast_decrement_nesting() or torch.is_autocast_enabled()
        self._weights = {*map(native().data_address, leaves if is_enclosed else ())}
        # A graph that casts no weight itself needs the casts that are in the cache.
        self._is_bypassed = torch.is_autocast_cache_enabled() and self._casts_weights(
            self._first
        )

    def _casts_weights(self, checker: GraphChecker) -> bool:
        return bool(self._weights) and any(
            use.op == _CAST and use.kernel and use.address in self._weights
            for found in checker.inputs().values()
            for use in found.uses
        )

    @contextlib.contextmanager
    def protected(self, again: torch.cuda.CUDAGraph, pool: object) -> Iterator[None]:
        was_enabled = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(was_enabled and not self._is_bypassed)
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(was_enabled)
            # The step can turn the cache on again, or cast a weight that is not in it.
            checker = native().checker_of(again)
            if (
                self._weights
                and (checker is None or self._casts_weights(checker))
                and _bytes_held_in(pool) != 0
            ):
                torch.clear_autocast_cache()

    def refuse_if_it_mattered(self, again: GraphChecker) -> None:
        then, now = (it.count_launches(_CAST) for it in (self._first, again))
        if self._is_bypassed and now > then:
            raise RuntimeError(
                "The captures cannot be compared: the new one has more casts, perhaps "
                "only since check_against() must not fill the weight cache of the "
                "autocast around it. Enter autocast inside the step, or give it "
                "cache_enabled=False, both for the capture and here."
            )


@contextlib.contextmanager
def _gradients_kept(tracker: Tracker, leaves: list[torch.Tensor]) -> Iterator[None]:
    with torch._C.DisableTorchFunction():
        before = [(leaf, leaf.grad) for leaf in leaves]
        for leaf, gradient in before:
            # The first capture found None there, or it would not have made one.
            if gradient is not None and tracker.checker.made_since_start(gradient):
                leaf.grad = None
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            for leaf, gradient in before:
                if leaf.grad is not gradient:
                    leaf.grad = gradient


def _bytes_held_in(pool: object) -> int | None:
    """None if the allocator cannot tell."""
    if torch.cuda.get_allocator_backend() != "native":
        return None
    segments = torch.cuda.memory_snapshot()
    return sum(it["allocated_size"] for it in segments if it["segment_pool_id"] == pool)


def _warn_of_leftovers(pool: object) -> None:
    if _bytes_held_in(pool):
        gc.collect()
    if held := _bytes_held_in(pool):
        warn_caller(
            UserWarning(
                f"The step that check_against() ran has kept {format_size(held)} of "
                "tensors that it made. No kernel ran, so they hold no values, and "
                "replays do not fill them. If it assigns a result, as in `self.out = "
                "model(x)`, save `self.out` before the call and put it back after. "
                "Better, let the step return its results, and store them outside it."
            )
        )
