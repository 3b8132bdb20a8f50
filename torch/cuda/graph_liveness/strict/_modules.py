"""Guards on the modules that a strict capture called, or whose tensors it used."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module, ModuleDict, ModuleList, Sequential

from . import _kinds as kinds
from ._guard import Failure, Guard, native

# Where the wrappers of torch.compile() and of checkpointing keep their module.
_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module"
_BASE_ATTRIBUTES = frozenset(vars(Module()))
_SETTINGS = bool, int, float, str, tuple, type(None)


def parts_of(value: Any, *path: str) -> list[tuple[tuple[str, ...], torch.Tensor]]:
    """The tensors that hold its memory, as a subclass's inner ones do, with paths."""
    if native().data_address(value):
        return [(path, value)]
    if not isinstance(value, torch.Tensor) or len(path) > 4:
        return []
    flatten = getattr(value, "__tensor_flatten__", lambda: [[*vars(value)]])
    return [it for k in flatten()[0] for it in parts_of(getattr(value, k), *path, k)]


class _Flag(Guard):
    def failures(self, owner: Module, now: Any) -> Iterator[Failure]:
        if bool(now) != self.then:
            yield self.changed(kinds.TRAINING_FLAG, bool(now))


class _Tensor(Guard):
    # The path to the whole tensor, and where its part begins and is used.
    place: tuple[tuple[str, ...], int, int]
    # A buffer that changes shape has grown, and its owner may keep the old one.
    shape: object = None
    # While one of them still has a tied tensor, the graph may be that module's.
    ties: list[_Tensor] | None = None

    def has_moved(self) -> bool:
        now = native().look_up(self.owner(), self.place[0])
        addresses = [native().data_address(it) for _, it in parts_of(now)]
        moved = bool(addresses) and self.place[1] not in addresses
        return moved and self.shape in (None, _shape_of(now))

    def failures(self, owner: Module, now: Any) -> Iterator[Failure]:
        if self.is_excusable and self.has_moved():
            yield self.changed(kinds.REBOUND_ATTRIBUTE, now, self.place[2])
        elif self.ties is not None and all(map(_Tensor.has_moved, (self, *self.ties))):
            yield kinds.REBOUND_PARAMETER, self.name, "", self.place[2]


def _shape_of(tensor: torch.Tensor) -> object:
    return () if tensor.is_nested else tensor.shape


def _keys_in(value: object) -> set[str]:
    keys = value if isinstance(value, (list, tuple)) else [value]
    return {*keys} if all(isinstance(it, str) for it in keys) else set()


class _Selection(Guard):
    """An attribute that names the entries of a ModuleDict that ran, as in PEFT."""

    choices: str

    def failures(self, owner: Module, now: Any) -> Iterator[Failure]:
        entries = native().look_up(owner, ("_modules", self.choices, "_modules")) or {}
        old, new = _keys_in(self.then), _keys_in(now)
        if new and new & entries.keys() != old:
            texts = (", ".join(map(repr, sorted(it))) for it in (old, new))
            yield (
                kinds.SELECTED_SUBMODULE,
                self.name,
                "was " + " and is ".join(texts),
                0,
            )


class _Submodule(Guard):
    # The class, what else `_likeness` gave, and for a list the guards on its layers.
    was: tuple[str, object, list[_Submodule]]

    def is_like(self, now: Any) -> bool:
        while now is not self.then() and isinstance(now, Module):
            inner = [*map(vars(now)["_modules"].__getitem__, _wrapped_in(now))]
            if not inner:
                break
            now = inner[0]
        if not isinstance(now, Module) or now is self.then():
            return now is not None and now is self.then()
        _, likeness, layers = self.was
        return (likeness is not None and _likeness(now) == likeness) and all(
            it.is_like(native().look_up(now, it.path)) for it in layers
        )

    def failures(self, owner: Module, now: Any) -> Iterator[Failure]:
        if not self.is_like(now := native().look_up(owner, self.path)):
            old, new = self.was[0], type(now).__name__
            text = "gone" if now is None else f"a{'nother' * (new == old)} {new}"
            yield kinds.REPLACED_SUBMODULE, self.name, f"was a {old} and is {text}", 0


def _wrapped_in(module: Module) -> list[str]:
    return [it for it in _WRAPPED if it in module._modules]


def _likeness(module: Module) -> object:
    """For a list of layers, and a layer that is only its settings, such as a ReLU."""
    kind, get = type(module), vars(module).get
    if kind is ModuleList or kind is Sequential:
        return kind, kind is Sequential and len(get("_modules", ()))
    if get("_parameters") or get("_modules") or get("_buffers"):
        return None
    own = sorted((key, get(key)) for key in vars(module).keys() - _BASE_ATTRIBUTES)
    is_plain = all(type(value) in _SETTINGS for _, value in own)
    return (weakref.ref(kind), repr(own)) if is_plain else None


def guard_modules(
    log: Any, named: list[Any], add_gap: Callable[[str, str], None]
) -> Iterator[Guard]:
    called = {key: it for key, ref in log.modules.items() if (it := ref()) is not None}
    edges, holdings = log.search([*called.values(), *named])
    names: dict[int, str] = {}
    parents: dict[int, set[int]] = {}

    def name_of(module: Module, key: str) -> str:
        return f"{names.get(id(module)) or type(module).__name__}.{key}"

    for parent, _, key, child in reversed(edges):
        names[id(child)] = name_of(parent, key)
        parents.setdefault(id(child), set()).add(id(parent))
    assigned, used, first_holders = log.assigned, {*called}, {}
    for flag in (True, False):
        for module in (it for key, it in called.items() if (key, flag) in log.flags):
            is_set_later = (id(module), "training") in assigned
            if is_set_later or getattr(module, "training", None) == flag:
                yield _Flag(module, name_of(module, "training"), ("training",), flag)

    # An idle module may merely share a tensor with one that was called.
    held_by_called = set()
    data_address, first_use = native().data_address, log.first_use
    for module, where, key, value in sorted(
        holdings, key=lambda it: id(it[0]) not in called
    ):
        head = (key,) if where == "__dict__" else (where, key)
        if not (parts := parts_of(value)) and value.is_cuda and id(module) in called:
            add_gap("opaque-tensor", f"whether {name_of(module, key)} is rebound")
        for path, part in parts:
            address, use = data_address(part), first_use(part)
            if not use or (id(module) not in called and address in held_by_called):
                continue
            used.add(id(module))
            if id(module) in called:
                held_by_called.add(address)
            if (id(module), key) in assigned:
                continue
            guard = _Tensor(
                module, name_of(module, key), head + path, native().freeze(part)
            )
            guard.place, guard.is_excusable = (head, address, use), where == "__dict__"
            if where != "_parameters":
                guard.shape = _shape_of(value)
            if where != "__dict__":
                first = first_holders.setdefault(address, guard)
                first.ties = [] if first is guard else first.ties
                if first is not guard:
                    first.ties.append(guard)
            yield guard

    # Children come first. One that many layers share makes none of them matter.
    for parent, _, _, child in edges:
        if id(child) in used and len(parents[id(child)]) == 1:
            used.add(id(parent))
    layers: dict[int, list[_Submodule]] = {}
    for parent, where, key, child in edges:
        if id(child) not in used or id(parent) not in used:
            continue
        layer = _Submodule(
            parent, name_of(parent, key), (where, key), weakref.ref(child)
        )
        layer.was = type(child).__name__, _likeness(child), layers.get(id(child), [])
        layers.setdefault(id(parent), []).append(layer)
        if (id(parent), key) not in assigned:
            yield layer
        if isinstance(child, ModuleDict) and (
            ran := {it.path[1] for it in layer.was[2]}
        ):
            for name in vars(parent).keys() - _BASE_ATTRIBUTES:
                value = vars(parent)[name]
                if _keys_in(value) == ran and (id(parent), name) not in assigned:
                    selection = _Selection(
                        parent, name_of(parent, name), (name,), native().freeze(value)
                    )
                    selection.choices = key
                    yield selection
