"""Captures a graph's step again, for `check_against`, and leaves no trace of that."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TYPE_CHECKING

import torch

from .._errors import CUDAGraphInputError
from .._graphs import Graph, new_own_graph, tracker_of
from .._layers import graph_method
from .._native import native
from ..names import owners_of
from ._autocast import AutocastCache, is_in_autocast
from ._leftovers import describe_leftovers
from ._modes import modes_of_capture
from ._restore import ProgramState


if TYPE_CHECKING:
    from .._bindings import GraphChecker
    from .._tracker import Tracker

_DEFAULT_RNG_STATES = 8


@graph_method
def check_against(self: Graph, step: Callable[[], object]) -> None:
    r"""Raise :class:`~torch.cuda.CUDAGraphInputError` if capturing ``step()`` now would
    give a different graph.

    The step's Python runs once more, with the grad mode and autocast of the capture,
    but nothing is launched. Tensors that it rebinds or stores are put back.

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
        again = _Recapture(self)
        try:
            with modes_of_capture(tracker):
                again.run(step)
            tracker.checker.compare_with(again.checker)
        except BaseException as error:
            if leftovers := again.release(has_raised=not again.has_returned):
                _add_to(error, leftovers)
            raise
        if leftovers := again.release(has_raised=False):
            raise RuntimeError(leftovers)


def _add_to(error: BaseException, text: str) -> None:
    if isinstance(error, CUDAGraphInputError):
        error.args = (f"{error}\n\n{text}",)
    else:
        vars(error).setdefault("__notes__", []).append(text)


def _allocates_in_graph() -> bool:
    """Torch 2.6 does too, but has no way to reach a graph's nodes."""
    is_async = torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    return is_async and hasattr(torch.cuda.CUDAGraph, "raw_cuda_graph")


def _options_of(first: Any) -> dict[str, int]:
    options: dict[str, int] = {"keep_graph": True} if _allocates_in_graph() else {}
    # From 2.16 on, a graph has room for a fixed number of generator states.
    if hasattr(first, "_get_rng_state_buffers"):
        used = len(first._get_rng_state_buffers())
        options["num_rng_states"] = _DEFAULT_RNG_STATES + used
    return options


def _stream_like(first: torch.cuda.Stream) -> torch.cuda.Stream:
    """Autograd may be bound to the first one, but an external one may be gone."""
    is_external = first.stream_id == first.cuda_stream
    if is_external and first != torch.cuda.current_stream(first.device):
        return torch.cuda.Stream(first.device)
    return first


class _Recapture:
    checker: GraphChecker

    def __init__(self, first: Graph) -> None:
        self._first, self.has_returned = tracker_of(first), False
        self._graph = new_own_graph(**_options_of(first))
        self._pool = torch.cuda.graph_pool_handle()
        self._is_in_autocast = is_in_autocast()

    def run(self, step: Callable[[], object]) -> None:
        first = self._first.checker
        state = ProgramState(
            step, *owners_of(self._first), searches_heap=first.has_backward()
        )
        leaves = [leaf for leaf, _ in state.gradients]
        autocast = AutocastCache(first, leaves, self._is_in_autocast)
        _begin(self._graph, self._pool, self._first)
        checker = native().checker_of(self._graph)
        assert checker is not None
        self.checker = checker
        try:
            with torch._C.DisableTorchFunction():
                for leaf, gradient in state.gradients:
                    # The first capture found None there, or it would not have made one.
                    if gradient is not None and first.made_since_start(gradient):
                        leaf.grad = None
            with autocast.bypassed(), _sizes_locked(state):
                self._capture(step)
            self.has_returned = True
        finally:
            state.restore(checker.made, lambda it: first.needs(it) or first.made(it))
            autocast.drop_casts_of(checker)
        autocast.refuse_if_it_mattered(checker)

    def _capture(self, step: Callable[[], object]) -> None:
        try:
            with _noting_launches(self.checker):
                step()
        except BaseException as error:
            if _is_about_default_stream(error):
                _add_to(
                    error,
                    "A result of an eager forward, such as a loss, may still hold its "
                    "autograd graph. Delete or detach it before check_against().",
                )
            # The step's own error says more.
            with contextlib.suppress(RuntimeError):
                _end(self._graph, self._pool, self._first)
            raise
        _end(self._graph, self._pool, self._first)

    def release(self, has_raised: bool) -> str:
        """Returns what the user must be told of tensors that were left behind."""
        native().release_with_own_workspaces(self._pool, self._graph.reset)
        text = ""
        if hasattr(self, "checker"):
            text = describe_leftovers(self.checker, has_raised)
            del self.checker
        torch.cuda.empty_cache()
        # Otherwise the pinned allocator keeps 47 KB for each pool that there has been.
        torch._C._host_emptyCache()
        return text


@contextlib.contextmanager
def _sizes_locked(state: ProgramState) -> Iterator[None]:
    """A resize frees the old memory at once, and its copy would never be launched."""
    gradients = [it for _, it in state.gradients if it is not None]
    lock = native().SizeLock(state.reached + gradients)
    try:
        yield
    except RuntimeError as error:
        if "not resizable" in str(error):
            _add_to(
                error,
                "check_against() lets no CUDA tensor that holds values be resized, "
                "since it would lose them. If the step needs a larger one than at the "
                "capture, capture the graph again.",
            )
        raise
    finally:
        lock.release()


def _is_about_default_stream(error: BaseException) -> bool:
    """CUDA's words for that error, and its name."""
    signs = "legacy stream", "STREAM_CAPTURE_IMPLICIT"
    return isinstance(error, RuntimeError) and any(it in str(error) for it in signs)


def _begin(graph: torch.cuda.CUDAGraph, pool: Any, tracker: Tracker) -> None:
    for generator in tracker.checker.generators():
        graph.register_generator_state(generator)
    try:
        native().request_private_capture()
        graph.capture_begin(pool, capture_error_mode="relaxed")
    finally:
        native().set_thread_request((), None)


def _end(graph: torch.cuda.CUDAGraph, pool: Any, tracker: Tracker) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError:
            _recover(graph, pool, tracker)
            raise
    if _allocates_in_graph():
        native().launch_allocations(graph.raw_cuda_graph())


def _reset_releases_pool(graph: torch.cuda.CUDAGraph) -> bool:
    """Before 2.14, it does so only if the capture got far enough to have a pool()."""
    with contextlib.suppress(RuntimeError):
        graph.pool()
        return True
    return hasattr(graph, "capture_end_pre")


def _recover(graph: torch.cuda.CUDAGraph, pool: Any, tracker: Tracker) -> None:
    """A capture that failed leaves the allocator and the generators in mid-capture."""
    device = torch.cuda.current_device()
    # Its name in 2.6. Newer releases have ended the pool's use themselves.
    old_name = "_cuda_endAllocateCurrentStreamToPool"
    end = getattr(torch._C, "_cuda_endAllocateToPool", None) or getattr(
        torch._C, old_name
    )
    with contextlib.suppress(RuntimeError):
        end(device, pool)
    if not _reset_releases_pool(graph):
        torch._C._cuda_releasePool(device, pool)
    empty, its_pool = new_own_graph(), torch.cuda.graph_pool_handle()
    _begin(empty, its_pool, tracker)
    empty.capture_end()
    native().release_with_own_workspaces(its_pool, empty.reset)


@contextlib.contextmanager
def _noting_launches(checker: GraphChecker) -> Iterator[None]:
    """Finds the line of a launch outside any op, which is otherwise seen too late."""
    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(checker.note_launches)
    try:
        yield
    finally:
        sys.setprofile(None)
