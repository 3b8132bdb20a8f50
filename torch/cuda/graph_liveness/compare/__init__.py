"""The layer that compares a graph with what the program would do now."""

from .._layers import events_by_kind
from .._report import Wording, wordings
from . import _recapture, _results  # noqa: F401
from ._difference import KIND as _DIFFERENT_RESULT
from ._graph_safe import assert_graph_safe

__all__ = ["assert_graph_safe"]

events_by_kind[_DIFFERENT_RESULT] = "Change"
wordings["different-graph"] = Wording(
    "CUDA graph has {} difference(s) from a new capture.", "Comparison"
)
wordings[_DIFFERENT_RESULT] = Wording(
    "CUDA graph replay differs from the reference in {} tensor(s).",
    "Comparison",
    has_details=True,
)
