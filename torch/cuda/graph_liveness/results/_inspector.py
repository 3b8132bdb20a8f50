"""Where another layer can look inside the two runs of `check_results`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from ._memory import Span


class Inspector:
    """A layer puts a factory for its own under "inspector" in a graph's notes."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph

    def watching_reference(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def replay(self, results: Sequence[Span]) -> None:
        """It may change what unwritten memory holds."""
        self._graph.replay()

    def explain(
        self, elements: Sequence[Span], rewind: Callable[[], None] | None
    ) -> dict[Span, list[str]]:
        """Sentences on each differing element. After `rewind` it must replay once."""
        return {}
