"""Guards the modules that a strict capture called, or whose tensors it used."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch.nn import Module, ModuleDict

from .._native import native
from .._tracker import Tracker
from ..names import named_owners
from . import _modules as guards
from ._guard import Guard, parts_of


class ModuleLog:
    def __init__(self, log: Any, tracker: Tracker) -> None:
        self.log, self.assigned, self.checker = log, log.assigned, tracker.checker
        self.called = {key: reference() for key, reference in log.modules.items()}
        self.in_graph = {*self.called}
        parts = log.find_parts([*self.called.values(), *named_owners(tracker)])
        self.children = [it for it in parts if it[1] == "_modules"]
        self.tensors = [it for it in parts if it[1] != "_modules"]
        self.names: dict[int, str] = {}
        self.parents: dict[int, set[int]] = {}
        for parent, _, key, child in reversed(self.children):
            self.names[id(child)] = self.name_of(parent, key)
            self.parents.setdefault(id(child), set()).add(id(parent))

    def name_of(self, module: Module, key: str) -> str:
        return f"{self.names.get(id(module)) or type(module).__name__}.{key}"

    def guard_flags(self) -> Iterator[Guard]:
        for key, flag in self.log.flags:
            module, is_set = self.called[key], (key, "training") in self.assigned
            # An op that was handed the other value did not follow this module.
            is_its_own = getattr(module, "training", None) == flag
            if module is not None and (is_its_own or is_set):
                name = self.name_of(module, "training")
                yield guards.Flag(module, name, ("training",), flag)

    def guard_tensors(self) -> Iterator[Guard]:
        freeze, data_address = native().freeze, native().data_address
        held_by_called = set()
        first_holders: dict[int, list[guards.HeldTensor]] = {}
        self.tensors.sort(key=lambda it: id(it[0]) not in self.called)
        for module, where, key, value in self.tensors:
            name, was_called = self.name_of(module, key), id(module) in self.called
            head = (key,) if where == "__dict__" else (where, key)
            if not (parts := parts_of(value)) and value.is_cuda:
                self.checker.add_gap("opaque-tensor", f"whether {name} is rebound")
            for path, part in parts:
                address, use = data_address(part), self.log.first_use(part)
                # An idle module may merely share a tensor with one that was called.
                if not use or (not was_called and address in held_by_called):
                    continue
                self.in_graph.add(id(module))
                held_by_called.add(address * was_called)
                if (id(module), key) in self.assigned:
                    continue
                guard = guards.HeldTensor(module, name, head + path, freeze(part))
                guard.place, guard.is_excusable = (head, address, use), len(head) == 1
                guard.size = None if where == "_parameters" else value.numel()
                if len(head) > 1 and address in first_holders:
                    first_holders[address].append(guard)
                elif len(head) > 1:
                    guard.ties = first_holders[address] = []
                yield guard

    def guard_children(self) -> Iterator[Guard]:
        """Call it last. A child that layers share puts none of them in the graph."""
        for parent, _, _, child in self.children:
            if id(child) in self.in_graph and len(self.parents[id(child)]) == 1:
                self.in_graph.add(id(parent))
        layers: dict[int, list[guards.Submodule]] = {}
        flagged = {key for key, _ in self.log.flags}
        for parent, where, key, child in self.children:
            if id(child) not in self.in_graph or id(parent) not in self.in_graph:
                continue
            name, own = self.name_of(parent, key), layers.get(id(child), [])
            layer = guards.Submodule(parent, name, (where, key), weakref.ref(child))
            likeness = None if id(child) in flagged else guards.likeness_of(child)
            layer.was = type(child).__name__, likeness, own
            layers.setdefault(id(parent), []).append(layer)
            if (id(parent), key) not in self.assigned:
                yield layer
            if own and isinstance(child, ModuleDict):
                yield from self.guard_choice(parent, key, {it.path[1] for it in own})

    def guard_choice(self, module: Module, key: str, ran: set[str]) -> Iterator[Guard]:
        for name, value in guards.own_attributes(module):
            if guards.keys_in(value) == ran and (id(module), name) not in self.assigned:
                text, then = self.name_of(module, name), native().freeze(value)
                guard = guards.Selection(module, text, (name,), then)
                guard.choices = key
                yield guard
