"""What `torch.compile(mode="reduce-overhead")` checks for itself before it replays."""

from __future__ import annotations

import bisect
import sys
from types import FrameType

from ._findings import Finding


# Its module, and its node's list of the addresses that it checks before each replay.
INDUCTOR_GRAPH = "torch._inductor.cudagraph_trees", "static_input_data_ptrs"
_HINT = (
    'torch.compile(mode="reduce-overhead") captured this graph, and does not know of '
    "this tensor. Pass it to the op that reads it as an argument, or update it in "
    "place, or call torch.compiler.reset() after replacing it."
)


class InductorGraph:
    """Inductor replays only when it is passed tensors at its static inputs' addresses.

    A new tensor that has taken a dead one's place is then the one the caller means.
    """

    def __init__(self, static_inputs: list[int | None]) -> None:
        self._verified = sorted(filter(None, static_inputs))

    @staticmethod
    def being_captured() -> InductorGraph | None:
        module, attribute = INDUCTOR_GRAPH
        frame: FrameType | None = sys._getframe() if module in sys.modules else None
        while frame is not None:
            is_there = frame.f_globals.get("__name__") == module
            if is_there and hasattr(node := frame.f_locals.get("self"), attribute):
                return InductorGraph(getattr(node, attribute))
            frame = frame.f_back
        return None

    def review(self, finding: Finding) -> Finding | None:
        start, size = finding.input.address, finding.input.size
        first = bisect.bisect_left(self._verified, start)
        if first != bisect.bisect_left(self._verified, start + size):
            return None
        is_plain = (finding.kind, finding.cause) == ("dead-input", "deleted")
        return finding._replace(hint=_HINT) if is_plain else finding
