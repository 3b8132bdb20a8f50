"""The add-on's twin of the graphs.py patch: wraps a stock torch's `CUDAGraph` and `graph` in place.

In place, so that classes which were imported or subclassed earlier are checked too. A stock `at::cuda::CUDAGraph`
calls no hook, so these wrappers also start and end the C++ tracker.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import graph_liveness
from .graph_liveness._graph_methods import check_inputs, external_inputs
from .graph_liveness._native import native
from .graph_liveness._settings import mode_for_capture
from .graph_liveness._tracker import Tracker

_KEYWORD = "check_input_liveness"
_Method = Callable[..., Any]


class _AddonTracker(Tracker):
    # With it, the C method in addon/module.cpp replays a sound strict graph by itself.
    screen: object = None

    def captured(self, further_pools: Iterable[tuple[int, int]] = ()) -> None:
        super().captured(further_pools)
        if self._rebinding is not None:
            self.screen = native().make_screen(self.checker, self._rebinding.watcher)

    # Torch 2.13 and later call these two on `_tracker`. The wrappers below have already done their work.
    def stop(self) -> None:
        pass

    def check_alive(self, pools: object) -> None:
        pass


def _capture_begin(stock: _Method) -> _Method:
    def capture_begin(
        self: Any,
        pool: Any = None,
        capture_error_mode: str = "global",
        check_input_liveness: bool = False,
        **options: Any,
    ) -> None:
        mode = mode_for_capture(check_input_liveness or self._liveness_requested)
        previous = self._tracker
        try:
            # Without the keyword, so that torch starts no tracker of its own.
            stock(self, pool, capture_error_mode, **options)
        except BaseException:
            self._tracker = previous
            raise
        # Later releases also take a MemPool.
        pool_id = getattr(pool, "id", pool) or (0, 0)
        self._tracker = None if mode == "off" else _AddonTracker(native().start_tracker(mode, pool_id))

    return capture_begin


def _capture_end(stock: _Method) -> _Method:
    def capture_end(self: Any) -> None:
        tracker = self._tracker
        if tracker is None or not tracker.capturing:
            stock(self)
            return
        try:
            tracker.checker.stop_observing()
            stock(self)
            tracker.checker.finish(self.pool())
        except BaseException:
            # The traceback would keep it alive.
            self._tracker = tracker = None
            raise
        _move_replay_to_cpp()
        tracker.captured(self.pools() if hasattr(self, "pools") else ())

    return capture_end


def _replay(stock: _Method) -> _Method:
    def replay(self: Any) -> None:
        tracker = self._tracker
        if tracker is None or not tracker.attention[0]:
            stock(self)
        else:
            tracker.before_replay()
            stock(self)
            tracker.checker.launched()

    return replay


@functools.cache
def _move_replay_to_cpp() -> None:
    """Not at import, which would then have to load the extension."""
    wrapper = torch.cuda.CUDAGraph.replay
    # Someone else may have wrapped it since.
    if getattr(getattr(wrapper, "__code__", None), "co_filename", "") != _replay.__code__.co_filename:
        return
    stock = wrapper.__wrapped__  # type: ignore[attr-defined]
    if getattr(getattr(stock, "__code__", None), "co_names", ()) == ("super", "replay"):
        stock = torch._C._CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = native().make_replay_method(torch.cuda.CUDAGraph, stock, wrapper)  # type: ignore[method-assign]


def _reset(stock: _Method) -> _Method:
    def reset(self: Any) -> None:
        self._tracker = None
        stock(self)

    return reset


def _context_init(stock: _Method) -> _Method:
    def __init__(self: Any, *args: Any, check_input_liveness: bool = False, **options: Any) -> None:
        stock(self, *args, **options)
        self.check_input_liveness = check_input_liveness

    return __init__


def _context_enter(stock: _Method) -> _Method:
    def __enter__(self: Any) -> Any:
        requested = getattr(self, _KEYWORD, False)
        # A wrong setting must raise before the current stream is switched.
        mode_for_capture(requested)
        # Before 2.13 the context passes no keyword on, and a subclass's capture_begin may not take one.
        self.cuda_graph._liveness_requested = requested
        try:
            return stock(self)
        finally:
            self.cuda_graph._liveness_requested = False

    return __enter__


def _context_exit(stock: _Method) -> _Method:
    def __exit__(self: Any, *exception: Any) -> Any:
        if exception and exception[0] is not None:
            self.cuda_graph._tracker = None
        return stock(self, *exception)

    return __exit__


def _wrap(owner: type, name: str, make: Callable[[_Method], _Method], keyword: inspect.Parameter | None = None) -> None:
    stock = getattr(owner, name)
    wrapper: Any = functools.wraps(stock)(make(stock))
    if keyword is not None and _KEYWORD not in (signature := inspect.signature(stock)).parameters:
        wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values(), keyword])
    setattr(owner, name, wrapper)


def patch(graph_class: Any, context_class: Any) -> None:
    graph_class._tracker = None
    graph_class._liveness_requested = False
    graph_class.external_inputs = external_inputs
    graph_class.check_inputs = check_inputs
    keyword = inspect.Parameter(_KEYWORD, inspect.Parameter.KEYWORD_ONLY, default=False, annotation="bool")
    _wrap(graph_class, "capture_begin", _capture_begin, keyword)
    # From 2.14 on, capture_end calls this step, which ends the stream's capture, and so may a user.
    _wrap(graph_class, "capture_end_pre" if hasattr(graph_class, "capture_end_pre") else "capture_end", _capture_end)
    _wrap(graph_class, "replay", _replay)
    _wrap(graph_class, "reset", _reset)
    if _KEYWORD not in inspect.signature(context_class.__init__).parameters:
        _wrap(context_class, "__init__", _context_init, keyword)
    _wrap(context_class, "__enter__", _context_enter)
    _wrap(context_class, "__exit__", _context_exit)


def install() -> None:
    patch(torch.cuda.CUDAGraph, torch.cuda.graph)
    sys.modules["torch.cuda.graph_liveness"] = graph_liveness
    vars(torch.cuda).update(graph_liveness=graph_liveness, CUDAGraphInputError=graph_liveness.CUDAGraphInputError)
