"""The layer that compares a replay's results with those of the eager path.

Its modules need all of torch, so each call imports them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._graphs import Graph
from .._layers import events_by_kind, graph_method
from .._report import Wording, wordings


__all__ = ["assert_graph_safe"]

KIND = "different-result"
events_by_kind[KIND] = "Change"
wordings[KIND] = Wording(
    "CUDA graph replay differs from the reference in {} tensor(s).",
    "Comparison",
    has_details=True,
    # Excusing the kind would hide every later difference. The call takes `ignore`.
    may_be_meant=False,
)


@graph_method
def check_results(
    self: Graph,
    reference: Callable[[], object],
    results: object,
    *,
    ignore: object = (),
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    r"""Replay the graph, and raise :class:`~torch.cuda.CUDAGraphInputError` if
    ``reference()`` gives other results from the same state, or leaves another state.

    The call takes the place of one replay, even if it raises that error.

    Arguments:
        reference (callable): the program's eager path for the current batch. It returns
            what ``results`` should hold.
        results: the tensors that the program reads after a replay, in any nesting, or a
            function that returns them.
        ignore: views of memory that the two may leave different.
        rtol, atol (float, optional): as for :func:`torch.isclose`. By default, they
            follow the precision of the graph and the size of each tensor's change.
    """
    from . import _results

    _results.check_results(self, reference, results, ignore, rtol, atol)


def assert_graph_safe(
    function: Callable[..., object],
    /,
    *args: Any,
    refill: Callable[..., object] | None = None,
    **kwargs: Any,
) -> None:
    r"""Raise :class:`~torch.cuda.CUDAGraphInputError` unless a graph of
    ``function(*args, **kwargs)`` does what the call itself does.

    It captures the call in strict mode, and then runs ``check_results`` and
    ``check_against`` a few times, each with new values in the tensor arguments.
    Afterwards the arguments are as they were.

    Arguments:
        function (callable): launches the kernels under test.
        refill (callable, optional): is called as ``refill(*args, **kwargs)`` before
            each replay, and writes valid values into the tensors in place. By default
            floats shrink at random, and the rows of integers change places.
    """
    from . import _graph_safe

    _graph_safe.assert_graph_safe(function, args, kwargs, refill)
