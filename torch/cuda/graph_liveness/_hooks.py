"""What `torch.cuda.graphs` calls. `at::cuda::CUDAGraph` itself drives the checker."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch

from ._events import count_graph
from ._findings import CoverageGap
from ._graphs import Graph, is_own_capture, track, tracker_of
from ._layers import graph_method
from ._layers import with_graph_methods as with_graph_methods
from ._mode import Request, is_capture_checked
from ._names import Owner
from ._native import native
from ._table import ExternalInputs
from ._tracker import Tracker as Tracker

_F = TypeVar("_F", bound=Callable[..., Any])

KEYWORD = "check_input_liveness"
_thread = threading.local()


@contextmanager
def _requesting(keyword: object) -> Iterator[Request]:
    """Stands in for the keyword, which a subclass's `capture_begin` may not take."""
    outer = getattr(_thread, "request", Request.NONE)
    _thread.request = max(outer, Request.of(keyword))
    try:
        yield _thread.request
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
        with _requesting(options.pop(KEYWORD, False)) as request:
            is_capture_checked(request)
            return function(*args, **options)

    show_keyword(wrapper)
    return cast(_F, wrapper)


def entering(method: _F) -> _F:
    """For `graph.__enter__`. An error of the checker's leaves the stream as it was."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: object) -> object:
        with _requesting(self.check_input_liveness) as request:
            before = is_capture_checked(request) and torch.cuda.current_stream()
            try:
                return method(self, *args)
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
    with _requesting(keyword) as request:
        if is_own_capture(graph) or not is_capture_checked(request):
            yield
            graph._tracker = None
            return
        native().set_thread_request(request)
        try:
            yield
        finally:
            native().set_thread_request(Request.NONE)
    graph._tracker = None
    if checker := native().checker_of(graph):
        track(graph, checker)


@contextmanager
def ending_capture(graph: Graph) -> Iterator[None]:
    tracker = graph._tracker
    if tracker is None:
        yield
        if not is_own_capture(graph):
            count_graph("unchecked")
        return
    try:
        yield
    finally:
        # A call can be refused and leave the capture open, or raise after it ended.
        if tracker.checker.is_captured():
            tracker.capture_ended()
        elif tracker.checker.has_failed():
            graph._tracker = None


@graph_method
def external_inputs(self: Graph, *owners: Owner) -> ExternalInputs:
    r"""Return the allocations that this graph needs alive. The list prints as a table.

    Arguments:
        owners (Module or Optimizer): name the inputs, here and in later errors.
    """
    return tracker_of(self).inputs(owners)


@graph_method
def check_inputs(self: Graph, *owners: Owner) -> None:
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
