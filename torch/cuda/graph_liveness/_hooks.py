"""What `torch.cuda.graphs` calls. `at::cuda::CUDAGraph` itself drives the checker."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast, TypeVar

import torch

from . import _layers
from ._findings import CoverageGap
from ._graphs import adopt_tracker, Graph, is_own_capture, offer_tracker, tracker_of
from ._layers import graph_method
from ._mode import mode_for, Request, request_of
from ._native import native, why_missing
from ._table import ExternalInputs
from ._tracker import Tracker as Tracker


_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T", bound=type)

KEYWORD = "check_input_liveness"
_thread = threading.local()


def _request_with(keyword: object) -> Request:
    """The keywords of the calls under way, which a subclass's method may not take."""
    return getattr(_thread, "request", ()) + request_of(keyword)


def _call_under(request: Request, function: Callable[[], object]) -> object:
    # Ctrl-C could skip the end of a context manager, but not this.
    outer = _request_with(False)
    try:
        _thread.request = request
        return function()
    finally:
        _thread.request = outer


def show_keyword(wrapper: Callable[..., object]) -> None:
    signature = inspect.signature(wrapper)
    if KEYWORD not in signature.parameters:
        kind = inspect.Parameter.KEYWORD_ONLY
        added = inspect.Parameter(KEYWORD, kind, default=False, annotation="bool | str")
        parameters = sorted([*signature.parameters.values(), added], key=_kind_of)
        vars(wrapper)["__signature__"] = signature.replace(parameters=parameters)


def _kind_of(parameter: inspect.Parameter) -> int:
    return parameter.kind


def with_keyword(function: _F) -> _F:
    """Adds `check_input_liveness`, for all the graphs that the function captures."""

    @functools.wraps(function)
    def wrapper(*args: object, **options: object) -> object:
        mode_for(request := _request_with(options.pop(KEYWORD, False)))
        return _call_under(request, lambda: function(*args, **options))

    show_keyword(wrapper)
    return cast(_F, wrapper)


def entering(method: _F) -> _F:
    """For `graph.__enter__`. An error of the checker's leaves the stream as it was."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: object) -> object:
        request = _request_with(self.check_input_liveness)
        before = mode_for(request) != "off" and torch.cuda.current_stream()
        try:
            return _call_under(request, lambda: method(self, *args))
        except BaseException:
            if before and before != torch.cuda.current_stream():
                self.stream_ctx.__exit__(None, None, None)
            raise

    return cast(_F, wrapper)


def exiting(method: _F) -> _F:
    """The same for `graph.__exit__`."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: object) -> object:
        try:
            return method(self, *args)
        except BaseException:
            tracker = getattr(self.cuda_graph, "_tracker", None)
            if tracker and tracker.checker.is_captured():
                self.stream_ctx.__exit__(None, None, None)
            raise

    return cast(_F, wrapper)


@contextmanager
def beginning_capture(graph: Graph, keyword: object) -> Iterator[None]:
    request = _request_with(keyword)
    mode = "off" if is_own_capture(graph) else mode_for(request)
    tracker = None if mode == "off" else Tracker(mode)
    offer_tracker(graph, tracker)
    try:
        if tracker is not None:
            native().set_thread_request(request, tracker.handler)
        elif not is_own_capture(graph):
            _drop_request()
        yield
    finally:
        _drop_request()
        adopt_tracker(graph)


def _drop_request() -> None:
    """A capture that was refused or interrupted has not taken its own."""
    if not why_missing():
        native().set_thread_request((), None)


@contextmanager
def ending_capture(graph: Graph) -> Iterator[None]:
    # Ctrl-C may have cut the beginning short.
    adopt_tracker(graph)
    tracker = graph._tracker
    if tracker is None:
        yield
        for listener in () if is_own_capture(graph) else _layers.on_unchecked_capture:
            listener()
        return
    try:
        yield
    finally:
        # A call can be refused and leave the capture open, or raise after it ended.
        if tracker.checker.is_captured():
            tracker.capture_ended()
        elif tracker.checker.has_failed():
            graph._tracker = None


def _noting_raw_handle(method: _F) -> _F:
    @functools.wraps(method)
    def wrapper(self: Graph) -> object:
        handle, caller = method(self), sys._getframe(1).f_globals.get("__name__")
        if self._tracker is not None and not str(caller).startswith("torch."):
            self._tracker.checker.add_gap(
                "raw-handle",
                "a launch or a change through the graph's raw handle, so call "
                "check_inputs() before each such launch",
            )
        return handle

    return cast(_F, wrapper)


def with_graph_methods(cls: _T) -> _T:
    """For `CUDAGraph`, which gains the methods of the checker and of its layers."""
    for name, function in _layers.graph_methods.items():
        setattr(cls, name, function)
    for name in "raw_cuda_graph", "raw_cuda_graph_exec":
        if hasattr(cls, name):
            setattr(cls, name, _noting_raw_handle(getattr(cls, name)))
    return cls


@graph_method
def external_inputs(self: Graph, *owners: object) -> ExternalInputs:
    r"""Return the allocations that this graph needs alive. The list prints as a table.

    Arguments:
        owners (Module or Optimizer): name the inputs, here and in later errors.
    """
    return tracker_of(self).inputs(owners)


@graph_method
def check_inputs(self: Graph, *owners: object) -> None:
    r"""Raise :class:`~torch.cuda.CUDAGraphInputError` if a replay would be unsafe.

    If the graph could not be checked at all, it raises a RuntimeError.

    Arguments:
        owners (Module or Optimizer): name the inputs, here and in later errors.
    """
    tracker_of(self).check(owners)


@graph_method
def coverage_gaps(self: Graph) -> list[CoverageGap]:
    r"""Return what the checker could not see in this graph, with causes and places."""
    return list(tracker_of(self).info().gaps)
