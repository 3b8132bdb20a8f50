"""The guards on modules. `_module_log.py` decides which ones a graph gets."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch.nn import Module, ModuleList, Sequential

from .._native import native
from . import _kinds as kinds
from ._guard import Failure, Guard, parts_of


# Where the wrappers of torch.compile() and of checkpointing keep their module.
_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module"
_BASE_ATTRIBUTES = frozenset(vars(Module()))
_SETTINGS = bool, int, float, str, tuple, type(None)


class Flag(Guard):
    def failures(self, owner: Module, now: Any) -> Iterator[Failure]:
        yield self.changed(kinds.TRAINING_FLAG, now)


class HeldTensor(Guard):
    # The path to the whole tensor, and where this part of it begins and is used.
    place: tuple[tuple[str, ...], int, int]
    # A buffer that changes size has grown, and its owner may keep the old one.
    size: int | None
    # The first holder of a tied tensor speaks for all, once none of them has it.
    ties: list[HeldTensor] | None = None

    def has_moved(self) -> bool:
        now = native().look_up(self.owner(), self.place[0])
        addresses = [native().data_address(it) for _, it in parts_of(now)]
        moved = bool(addresses) and self.place[1] not in addresses
        return moved and self.size in (None, now.numel())

    def failures(self, owner: Module, now: Any) -> Iterator[Failure]:
        if self.is_excusable and self.has_moved():
            yield self.changed(kinds.REBOUND_ATTRIBUTE, now, self.place[2])
        elif self.ties is not None and all(it.has_moved() for it in (self, *self.ties)):
            yield kinds.REBOUND_PARAMETER, self.name, kinds.OLD_VALUE, self.place[2]


class Selection(Guard):
    """An attribute that names the entries of a ModuleDict that ran, as in PEFT."""

    choices: str

    def failures(self, owner: Module, now: Any) -> Iterator[Failure]:
        entries = native().look_up(owner, ("_modules", self.choices, "_modules")) or {}
        old, new = keys_in(self.then), keys_in(now)
        if new and new & entries.keys() != old:
            was, text = (", ".join(map(repr, sorted(it))) for it in (old, new))
            yield kinds.SELECTED_SUBMODULE, self.name, f"was {was} and is {text}", 0


class Submodule(Guard):
    # The name of its class, its likeness, and the guards on its own children.
    was: tuple[str, object, list[Submodule]]

    def is_like(self, now: Any) -> bool:
        if not isinstance(now, Module) or now is self.then():
            return isinstance(now, Module)
        if inner := [now._modules[it] for it in _WRAPPED if it in now._modules]:
            return self.is_like(inner[0])
        _, likeness, layers = self.was
        are_alike = (it.is_like(native().look_up(now, it.path)) for it in layers)
        return likeness is not None and likeness_of(now) == likeness and all(are_alike)

    def failures(self, owner: Module, now: Any) -> Iterator[Failure]:
        if not self.is_like(now := native().look_up(owner, self.path)):
            old, new = self.was[0], type(now).__name__
            text = "gone" if now is None else f"a{'nother' * (new == old)} {new}"
            yield kinds.REPLACED_SUBMODULE, self.name, f"was a {old} and is {text}", 0


def keys_in(value: object) -> set[str]:
    keys = value if isinstance(value, (list, tuple)) else [value]
    return {*keys} if all(isinstance(it, str) for it in keys) else set()


def own_attributes(module: Module) -> list[tuple[str, object]]:
    return [it for it in [*vars(module).items()] if it[0] not in _BASE_ATTRIBUTES]


def likeness_of(module: Module) -> object:
    """For a list of layers, and a layer that is only its settings, such as a ReLU."""
    kind, get = type(module), vars(module).get
    if kind is ModuleList or kind is Sequential:
        return kind, kind is Sequential and len(get("_modules", ()))
    if get("_parameters") or get("_modules") or get("_buffers"):
        return None
    own = own_attributes(module)
    is_plain = all(type(value) in _SETTINGS for _, value in own)
    return (weakref.ref(kind), repr(sorted(own))) if is_plain else None
