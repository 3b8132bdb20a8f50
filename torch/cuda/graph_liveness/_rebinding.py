"""Strict mode's check for a parameter or buffer that was replaced while its old memory stays allocated."""

from __future__ import annotations

import bisect
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ._names import Names
from ._native import native

_DIAGNOSIS = SimpleNamespace(
    kind="rebound-parameter",
    cause="rebound",
    problem="holds the old value of a parameter or buffer that now lives elsewhere",
    hint="The graph still reads the old value. Update it in place with copy_(), load state without assign=True, "
    "or capture the graph again.",
)


class _Slot(NamedTuple):
    module: weakref.ref[torch.nn.Module]
    registry: str
    key: str
    address: int
    shape: torch.Size
    input: Any

    def holds_new_value(self) -> bool:
        """A buffer that changed shape is scratch space that grew, and its owner may keep the old one on purpose."""
        tensor = getattr(self.module(), self.registry, {}).get(self.key)
        return tensor is not None and (self.registry == "_parameters" or tensor.shape == self.shape)


def _module_tensors(roots: Sequence[torch.nn.Module]) -> Iterator[tuple[torch.nn.Module, str, str, torch.Tensor]]:
    # The search misses what gc.freeze() has hidden, as serving engines do around their captures.
    modules = [*native().find_instances(torch.nn.Module), *(module for root in roots for module in root.modules())]
    for module in {id(module): module for module in modules}.values():
        for registry in ("_parameters", "_buffers"):
            tensors = vars(module).get(registry)
            if isinstance(tensors, dict):
                yield from ((module, registry, key, tensor) for key, tensor in list(tensors.items()))


class RebindingCheck:
    def __init__(self, inputs: Sequence[Any], names: Names, roots: Sequence[torch.nn.Module]) -> None:
        self._names = names
        self.watcher = native().SlotWatcher()
        self._slots: list[_Slot] = []
        used = {use.address: found for found in inputs if found.alive for use in found.uses}
        addresses = sorted(used)
        for module, registry, key, tensor in _module_tensors(roots) if used else ():
            if start := native().data_address(tensor):
                # Parameters can be views of one flat buffer, of which the graph reads only some.
                position = bisect.bisect_left(addresses, start)
                if position < len(addresses) and addresses[position] < start + tensor.nbytes:
                    self.watcher.add(module, registry, key, start)
                    found = used[addresses[position]]
                    self._slots.append(_Slot(weakref.ref(module), registry, key, start, tensor.shape, found))
        self._sharers = Counter(slot.address for slot in self._slots)

    def findings(self) -> list[Any]:
        """In the shape of the C++ checker's findings."""
        positions = self.watcher.moved()
        if not positions:
            return []
        moved = [self._slots[position] for position in positions if self._slots[position].holds_new_value()]
        departures = Counter(slot.address for slot in moved)
        # While one of the modules that shared a tensor still has it, the graph may be that module's.
        stale = {slot.input.id: slot for slot in moved if departures[slot.address] == self._sharers[slot.address]}
        for slot in stale.values():
            self._names.assign(slot.input, f"{type(slot.module()).__name__}.{slot.key}")
        return [SimpleNamespace(diagnosis=_DIAGNOSIS, input=s.input, event=None, holder=None) for s in stale.values()]
