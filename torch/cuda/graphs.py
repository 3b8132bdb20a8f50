"""What the python-api patch adds to the classes of PyTorch's file of this name.

The add-on lays these classes over the stock ones. Each method is then passed the one
that it replaces as `stock`, where the patch calls `super()` or has the method's body.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .graph_liveness import _hooks as _liveness


if TYPE_CHECKING:
    _Stock = Callable[..., None]


# The patch also decorates this class with `with_graph_methods`.
class CUDAGraph:
    _tracker: _liveness.Tracker | None = None

    def capture_begin(
        self,
        stock: _Stock,
        pool: object = None,
        capture_error_mode: str = "global",
        check_input_liveness: bool | str = False,
        **options: object,
    ) -> None:
        with _liveness.beginning_capture(self, check_input_liveness):
            stock(self, pool, capture_error_mode, **options)

    def capture_end(self, stock: _Stock) -> None:
        with _liveness.ending_capture(self):
            stock(self)

    def reset(self, stock: _Stock) -> None:
        self._tracker = None
        stock(self)


class graph:
    check_input_liveness: bool | str = False

    def __init__(
        self,
        stock: _Stock,
        *args: object,
        check_input_liveness: bool | str = False,
        **options: object,
    ) -> None:
        stock(self, *args, **options)
        self.check_input_liveness = check_input_liveness or self.check_input_liveness

    @_liveness.entering
    def __enter__(self, stock: _Stock) -> None:
        stock(self)

    @_liveness.exiting
    def __exit__(self, stock: _Stock, *args: object) -> None:
        return stock(self, *args)


decorate_make_graphed_callables = _liveness.with_keyword
