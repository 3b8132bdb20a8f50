"""The memory that a graph touches, and the tensors that the program sees in it."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from .._findings import ExternalInput, is_memory
from .._graphs import captured_graphs, tracker_of
from .._native import native
from ..names._tables import plain_tensors
from ._memory import merged, Span
from ._rebinding import Variables
from ._subject import is_dense, is_inexact, plain
from ._tolerance import Role


# Memory that no tensor owns may be gone, or be another process's.
_UNOWNED = ("raw", "pageable")
_GAPS_OF_MEMORY = ("unowned-memory", "pageable-memory", "import-dropped", "host-node")


def can_read_outputs() -> bool:
    """Under cudaMallocAsync, what a capture allocates has no pages until a replay."""
    return torch.cuda.get_allocator_backend() != "cudaMallocAsync"


def _is_scratch(found: ExternalInput) -> bool:
    is_workspace = all(use.evidence == "library-workspace" for use in found.uses)
    return is_workspace or found.memory == "pool-segment"


def _span(address: int, size: int, device: str) -> Span:
    return Span(address, size, torch.device(device))


def _parts(tensor: object) -> list[torch.Tensor]:
    """Those that have memory of their own."""
    if not isinstance(tensor, torch.Tensor):
        return []
    return [it for it, _ in plain_tensors(tensor, "") if native().data_address(it)]


class Index:
    """Finds the one of some sorted, disjoint spans that holds an address."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans, self._starts = spans, [it.address for it in spans]

    def find(self, address: int) -> Span | None:
        at = bisect.bisect(self._starts, address) - 1
        return self._spans[at] if at >= 0 and address < self._spans[at].end else None


class Footprint:
    def __init__(
        self, graph: Any, variables: Variables, results: Iterable[torch.Tensor]
    ) -> None:
        self._tracker, self._variables = tracker_of(graph), variables
        checker = self._tracker.checker
        inputs = [*filter(is_memory, self._tracker.inputs(()))]
        self.inputs = [it for it in inputs if it.alive]
        self.has_dead_input = len(self.inputs) < len(inputs)
        lasting = [it for it in self.inputs if not _is_scratch(it)]
        owned = [it for it in lasting if it.memory not in _UNOWNED]
        self._inputs = {it.address: it for it in owned}
        spans = [_span(it.address, it.size, it.device) for it in owned]
        self._input_index = Index(merged(spans))

        # What an earlier graph left in a shared pool is no input, but it may be read.
        pool, number = graph.pool(), checker.number()
        others: list[Any] = captured_graphs()
        sharers = [it.checker for g, it in others if g.pool() == pool]
        earlier = [it for it in sharers if it.number() < number]
        self._later = [it for it in sharers if it.number() > number]
        spans += [_span(*block) for it in (*earlier, checker) for block in it.outputs()]

        self.roles: dict[Hashable, Role] = {}
        read = [*filter(None, map(_parts, results)), *self._note_roles()]
        extra = [Span.of(it) for parts in read for it in parts]
        self._index = Index(merged(spans + extra))

        self.unsaved = []
        causes = {gap.cause for gap in self._tracker.info().gaps}
        if len(owned) < len(lasting) or not causes.isdisjoint(_GAPS_OF_MEMORY):
            self.unsaved.append("memory that no tensor owns")
        # A replay may use up what it is given in a shared pool.
        self.is_repeatable = not (self.unsaved or earlier)
        if not can_read_outputs():
            self.unsaved.append("results and gradients under cudaMallocAsync")
            spans = [it for it in spans if self._is_input(it)]
            extra = [it for it in extra if it.device.type == "cpu"]
        self.spans = merged(spans + extra)
        devices = {self._tracker.stream.device, *(it.device for it in self.spans)}
        self.devices = [it for it in devices if it.type == "cuda"]

    def _is_input(self, span: Span) -> bool:
        return self._input_index.find(span.address) is not None

    def _note_roles(self) -> Iterator[list[torch.Tensor]]:
        """Yields the gradients of the weights that the graph reads."""
        states = {
            id(weight): state
            for owner in self._variables.optimizers()
            for weight, state in owner.state.items()
        }
        for leaf, gradient in self._variables.gradients:
            weights = _parts(leaf) if leaf.requires_grad else []
            if any(self._is_input(Span.of(it)) for it in weights):
                family = {**states.get(id(leaf), {}), "grad": gradient, "weight": leaf}
                for name, tensor in family.items():
                    for part, weight in zip(_parts(tensor), weights):
                        if part.shape == weight.shape and part.dim():
                            key = part.data_ptr(), part.shape
                            self.roles[key] = Role(name, weight.data_ptr())
                yield _parts(gradient)

    def holds(self, tensor: torch.Tensor) -> bool:
        is_saved = any(self._index.find(it.data_ptr()) for it in _parts(tensor))
        return is_saved or self._tracker.checker.made(tensor)

    def is_own(self, tensor: torch.Tensor) -> bool:
        """Whether this graph uses it, and not only another in its pool."""
        if self._tracker.checker.needs(tensor):
            return True
        made = self._tracker.checker.made(tensor)
        return made and not any(it.made(tensor) for it in self._later)

    def freed(self) -> set[Span]:
        """The spans that the reference has freed, as by resizing a storage."""
        now, index = self._tracker.checker.inputs().values(), Index(self.spans)
        alive = {it.address for it in now if it.alive}
        gone = (index.find(it) for it in self._inputs if it not in alive)
        return {it for it in gone if it}

    def input_at(self, address: int) -> ExternalInput | None:
        span = self._input_index.find(address)
        return self._inputs.get(span.address) if span else None

    def tensors_in(self, spans: list[Span]) -> dict[Span, list[torch.Tensor]]:
        """The program's own objects, which give the bytes a type and a name."""
        found: dict[Span, list[torch.Tensor]] = defaultdict(list)
        index, address_of = Index(spans), native().data_address
        for tensor in self._variables.tensors:
            if (span := index.find(address_of(tensor))) and tensor.numel():
                views = tensor, tensor._base
                found[span] += [
                    it for it in views if it is not None and span.holds(Span.of(it))
                ]
        return found

    def cover(self, span: Span, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Dense tensors that do not overlap, and together make up the span."""

        def rank(it: torch.Tensor) -> tuple[object, ...]:
            has_role = (it.data_ptr(), it.shape) in self.roles
            return has_role, it.nbytes, self._variables.reaches(it), it._base is None

        views = [plain(it) for it in sorted(tensors, key=rank, reverse=True)]
        # A cache is often made as bytes, and then viewed as what it holds.
        views = [it for it in views if it.itemsize > 1 or is_inexact(it.dtype)] or views
        found, free = [], [span]
        dtype = views[0].dtype if views else self._dtype_in_capture(span)
        # A part of it that is viewed as another type holds that type.
        most = views[0].nbytes if views else 0
        views.sort(key=lambda it: it.dtype == dtype or it.nbytes >= most)
        for view in filter(is_dense, views):
            its = Span.of(view)
            if room := next((it for it in free if it.holds(its)), None):
                free.remove(room)
                free.append(room._replace(size=its.address - room.address))
                free.append(its._replace(address=its.end, size=room.end - its.end))
                found.append(view)
        for rest in (it for it in free if it.size):
            fits = rest.address % dtype.itemsize == rest.size % dtype.itemsize == 0
            found.append(plain(rest.bytes().view(dtype if fits else torch.uint8)))
        return found

    def _dtype_in_capture(self, span: Span) -> torch.dtype:
        found = self.input_at(span.address)
        names = [use.dtype for use in found.uses if use.dtype] if found else []
        dtype: torch.dtype = getattr(torch, names[0]) if names else torch.uint8
        return dtype
