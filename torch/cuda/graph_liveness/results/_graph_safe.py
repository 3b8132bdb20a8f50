"""`assert_graph_safe`: all the checks on one function, for the tests of a kernel."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from .._errors import CUDAGraphInputError
from .._graphs import ignore, tracker_of
from .._native import native
from ..compare._recapture import _recover
from ..compare._restore import ProgramState
from ._memory import Generators, merged, save, Span, wait_for
from ._nesting import leaves
from ._new_values import give_new_values
from ._subject import plain


_WARM_UPS = 2
_REPLAYS = 3


def assert_graph_safe(
    function: Callable[..., object],
    args: Any,
    kwargs: Any,
    refill: Callable[..., object] | None,
) -> None:
    for name, it in {"function": function, "refill": refill or function}.items():
        if not callable(it):
            raise TypeError(f"`{name}` is a callable, but got {type(it).__name__}.")
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("assert_graph_safe() cannot be called during a capture.")
    found = leaves((args, kwargs), are_results=False).values()
    given = [*{id(it): it for it in found if native().data_address(it)}.values()]
    # What an object holds, such as a plan, may be valid only as it is.
    direct = {id(it) for it in torch.utils._pytree.tree_leaves((args, kwargs))}
    on_cuda = [it.device for it in given if it.is_cuda]
    devices = on_cuda or [torch.device("cuda", torch.cuda.current_device())]

    def step() -> object:
        return function(*args, **kwargs)

    def renew(turn: int) -> None:
        # Otherwise an output would change in step with the input that it came from.
        rewind()
        if refill:
            with torch.no_grad():
                refill(*args, **kwargs)
        else:
            give_new_values([_in_place(it) for it in given if id(it) in direct], turn)

    kept = _kept(ProgramState(args, kwargs, searches_heap=False), given, {*devices})
    with kept as rewind, torch.cuda.stream(_stream(devices[0])):
        _check(step, {"args": args, "kwargs": kwargs}, renew)


def _in_place(tensor: torch.Tensor) -> torch.Tensor:
    """Resolving a conjugate or a negative view would give a copy."""
    tensor = tensor.detach().conj() if tensor.is_conj() else tensor.detach()
    return plain(tensor._neg_view() if tensor.is_neg() else tensor)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all calls, since cuBLAS keeps a workspace for each stream for good."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _kept(
    state: ProgramState, tensors: list[torch.Tensor], devices: set[torch.device]
) -> Iterator[Callable[[], None]]:
    """Yields a function that puts their values back before the end."""
    address_of = native().data_address
    gradients = [it.grad for it in tensors if it.is_leaf and it.grad is not None]
    # An alias keeps the memory, if the function gives the tensor other memory.
    aliases = [(it, it.detach()) for it in (*tensors, *gradients) if address_of(it)]
    spans = [Span.of(it) for _, it in aliases]
    sizes = [it.untyped_storage().nbytes() for _, it in aliases]
    wait_for(devices)
    saved, generators = save(merged(spans)), Generators(devices)

    def rewind() -> None:
        wait_for(devices)
        live = merged(Span.of(it) for _, it in aliases if address_of(it))
        for it in saved:
            if it.span in live:
                it.put_back()
        wait_for(devices)

    def undo_resizes() -> None:
        for (tensor, alias), span, size in zip(aliases, spans, sizes):
            if alias.untyped_storage().nbytes() < size:
                alias.untyped_storage().resize_(size)
            if span.size and address_of(alias) != span.address:
                copy = next(it for it in saved if it.span.holds(span))
                start = span.address - copy.span.address
                Span.of(alias).bytes().copy_(copy.read(start, start + span.size))
            now, then = ((address_of(t), t.shape, t.stride()) for t in (tensor, alias))
            if now != then:
                tensor.data = alias
        wait_for(devices)

    try:
        wait_for(devices)
        yield rewind
    finally:
        state.restore(lambda _: True, lambda _: True)
        rewind()
        undo_resizes()
        generators.put_back()


def _check(
    step: Callable[[], object],
    arguments: dict[str, object],
    renew: Callable[[int], None],
) -> None:
    for _ in range(_WARM_UPS):
        step()
        torch.cuda.synchronize()
    graph: Any = torch.cuda.CUDAGraph()
    try:
        returned = _capture(graph, step)
        graph.check_inputs()
        for turn in range(1, _REPLAYS + 1):
            renew(turn)
            # An argument that only a missing kernel writes is no input of the graph.
            graph.check_results(
                lambda: SimpleNamespace(returned=step(), **arguments),
                SimpleNamespace(returned=returned, **arguments),
            )
            graph.check_against(step)
        # Both comparisons keep alive what the step lets go of. A plain call does not.
        ignore(graph, "dropped-gradient")
        step()
        if not all(it.alive for it in graph.external_inputs()):
            graph.check_inputs()
    finally:
        torch.cuda.synchronize()
        graph.reset()


def _capture(graph: Any, step: Callable[[], object]) -> object:
    pool = torch.cuda.graph_pool_handle()
    graph.capture_begin(pool, check_input_liveness="strict")
    tracker, failure = graph._tracker, None
    try:
        with _refusing_waits():
            returned = step()
    except BaseException as error:
        failure = error
    with warnings.catch_warnings():
        # The error that follows says more.
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError as error:
            failure = failure or error
            if tracker:
                _recover(graph, pool, tracker)
    if isinstance(failure, RuntimeError):
        raise CUDAGraphInputError(
            "The function runs eagerly, but cannot be captured. It may read a value on "
            "the host, as item() does, wait for the device, call cudaMalloc or "
            f"cudaFree, or use another stream. Its error was: {failure}"
        ) from failure
    if failure:
        raise failure
    tracker_of(graph)
    return returned


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """PyTorch then raises before CUDA does, which would spoil the capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
