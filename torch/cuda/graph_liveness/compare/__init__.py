"""The layer that compares a graph with a new capture of its step."""

from .._report import Wording, wordings
from . import _recapture  # noqa: F401


__all__: list[str] = []

wordings["different-graph"] = Wording(
    "CUDA graph has {} difference(s) from a new capture.", "Comparison"
)
