"""Guards on the modules that ran in a strict capture."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from . import _guard_kinds as kinds
from ._forward_code import (
    assigns,
    lines_that_need,
    mentions,
    methods_assign,
    overrides_flag,
    reads_training,
)
from ._guard import Captured, Failure, Guard, Hindsight, address_of, describe
from ._guard_kinds import Diagnosis
from ._native import native
from ._step_code import StepCode

Module = torch.nn.Module
# They are never called, and what they hold may be newer than the index of modules.
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)
_SEQUENCES = (torch.nn.Sequential, torch.nn.ModuleList)
# Where the wrappers of torch.compile() and of checkpointing keep their module.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
# A graph that uses less than one entry in so many is a piece of that list.
_LONG = 8
_SETTINGS = (bool, int, float, str, tuple)


class ModuleGuard(Guard):
    __slots__ = ("owner_name",)

    def __init__(self, module: Module, name: str, *path: str) -> None:
        super().__init__(weakref.ref(module), *path)
        self.owner_name = name

    def is_set_by(self, step: StepCode, owner: Module) -> bool:
        key = str(self.path[-1])
        return key in step.attributes or methods_assign(owner, step.methods, key)

    def value_in(self, owner: Module) -> Any:
        value: Any = vars(owner)
        for key in self.path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def failure(
        self, owner: Module, what: Diagnosis, then: str, now: str, address: int = 0
    ) -> Failure:
        name = f"{self.owner_name}.{self.path[-1]}"
        return Failure(what, id(owner), name, f"was {then} and is {now}", address)


class _TrainingFlag(ModuleGuard):
    __slots__ = ("then", "told_an_op")

    def __init__(self, module: Module, name: str, told: bool | None) -> None:
        super().__init__(module, name, "training")
        self.then = bool(self.value_in(module))
        self.told_an_op = told == self.then

    def is_set_by(self, step: StepCode, owner: Module) -> bool:
        return self.then in step.modes

    def is_as_captured(self, owner: Module) -> bool:
        return bool(self.value_in(owner)) == self.then

    def failures(self, owner: Module, hindsight: Hindsight) -> Iterator[Failure]:
        if not self.is_as_captured(owner) and (
            (self.told_an_op and not overrides_flag(owner, self.then))
            or not hindsight.launching_lines().isdisjoint(
                lines_that_need(owner, self.then)
            )
        ):
            then, now = str(self.then), str(not self.then)
            yield self.failure(owner, kinds.TRAINING_FLAG, then, now)


class _TensorAttribute(ModuleGuard):
    __slots__ = ("address", "shape")

    def __init__(self, module: Module, name: str, key: str) -> None:
        super().__init__(module, name, key)
        tensor = self.value_in(module)
        self.address, self.shape = address_of(tensor), _shape_of(tensor)

    def is_as_captured(self, owner: Module) -> bool:
        return address_of(self.value_in(owner)) == self.address

    def failures(self, owner: Module, hindsight: Hindsight) -> Iterator[Failure]:
        now = self.value_in(owner)
        # One that changes shape is a cache that grew, and its owner may keep the old
        # one on purpose. One that forward() assigns is a result, and not a setting.
        if (
            address_of(now) not in (0, self.address)
            and _shape_of(now) == self.shape
            and not assigns(owner, str(self.path[0]))
            and _may_be_read(str(self.path[0]), hindsight)
        ):
            what, then = kinds.REBOUND_ATTRIBUTE, f"the tensor at {self.address:#x}"
            yield self.failure(owner, what, then, describe(now), self.address)


def _may_be_read(attribute: str, hindsight: Hindsight) -> bool:
    """If not, it only remembers a tensor that reached the graph in another way."""
    return (
        mentions(hindsight.modules_that_ran(), attribute)
        or attribute in hindsight.whole_step.reads
    )


def _shape_of(tensor: torch.Tensor) -> object:
    return None if tensor.is_nested else tensor.shape


def _keys_in(value: object) -> tuple[str, ...]:
    keys: Sequence[Any] = value if isinstance(value, (list, tuple)) else [value]
    return tuple(keys) if all(isinstance(key, str) for key in keys) else ()


class _Selection(ModuleGuard):
    """An attribute that names the entries of a ModuleDict that ran, as in PEFT."""

    __slots__ = ("choices", "then")

    def __init__(self, module: Module, name: str, key: str, choices: str) -> None:
        super().__init__(module, name, key)
        self.then, self.choices = _keys_in(self.value_in(module)), choices

    def is_as_captured(self, owner: Module) -> bool:
        return _keys_in(self.value_in(owner)) == self.then

    def failures(self, owner: Module, hindsight: Hindsight) -> Iterator[Failure]:
        entries = _children(_children(owner).get(self.choices))
        now = _keys_in(self.value_in(owner))
        # One that forward() assigns only tells what ran last.
        if (
            now
            and entries.keys() & now != {*self.then}
            and not assigns(owner, str(self.path[0]))
        ):
            then, text = (", ".join(map(repr, keys)) for keys in (self.then, now))
            yield self.failure(owner, kinds.SELECTED_SUBMODULE, then, text)


class _Submodule(ModuleGuard):
    __slots__ = ("layers", "likeness", "then", "type_name")

    def __init__(
        self, module: Module, name: str, key: str, child: Module, walk: _Walk
    ) -> None:
        super().__init__(module, name, "_modules", key)
        self.then, self.type_name = weakref.ref(child), type(child).__name__
        self.likeness = _likeness(child)
        self.layers: Sequence[weakref.ref[Module] | None] = (self.then,)
        if _is_transparent(child):
            layers = _layers_of(child, walk.children_of)
            self.layers = [None if it is None else weakref.ref(it) for it in layers]

    def is_set_by(self, step: StepCode, owner: Module) -> bool:
        return self.path[-1] in step.items or super().is_set_by(step, owner)

    def is_as_captured(self, owner: Module) -> bool:
        now = self.value_in(owner)
        return now is not None and now is self.then()

    def failures(self, owner: Module, hindsight: Hindsight) -> Iterator[Failure]:
        now = self.value_in(owner)
        if self.is_as_captured(owner) or self._is_like(now):
            return
        kind = type(now).__name__
        other = "another" if kind == self.type_name else "a"
        text = "gone" if now is None else f"{other} {kind}"
        what = kinds.REPLACED_SUBMODULE
        yield self.failure(owner, what, f"a {self.type_name}", text)

    def _is_like(self, now: object) -> bool:
        if not isinstance(now, Module):
            return False
        if self._has_the_layers(now):
            return True
        return self.likeness is not None and _likeness(now) == self.likeness

    def _has_the_layers(self, now: Module) -> bool:
        then = [id(it()) for it in self.layers if it is not None]
        layers = map(id, _layers_of(now))
        if len(then) == len(self.layers):
            return then == [*layers]
        # A piece needs only its own, in order. Each search goes on from the last.
        return all(it in layers for it in then)


def _is_transparent(module: Module) -> bool:
    """Whether it is a container or a wrapper that computes nothing itself."""
    if type(module) not in _SEQUENCES:
        children = _children(module)
        if len(children) != 1 or next(iter(children)) not in _WRAPPED:
            return False
    return not _has_hooks(module)


def _children(module: object) -> dict[str, Any]:
    return _entries(module, "_modules")


def _layers_of(
    module: Module,
    children_of: Callable[[Module], dict[str, Any]] = _children,
    above: tuple[int, ...] = (),
) -> list[Module | None]:
    """Looks through those. None stands for the children that were left out."""
    if id(module) in above or not _is_transparent(module):
        return [module]
    children, above = children_of(module), (*above, id(module))
    inner = (it for it in children.values() if it is not None)
    layers = [layer for it in inner for layer in _layers_of(it, children_of, above)]
    return [*layers, None] if len(children) < len(_children(module)) else layers


def _has_hooks(module: Module) -> bool:
    return any(_entries(module, it) for it in ("_forward_pre_hooks", "_forward_hooks"))


def _entries(module: object, registry: str) -> dict[str, Any]:
    """A ScriptModule keeps its entries elsewhere."""
    entries = getattr(module, "__dict__", {}).get(registry)
    return entries if isinstance(entries, dict) else {}


@functools.cache
def _base_attributes() -> frozenset[str]:
    return frozenset(vars(Module()))


def _own_attributes(module: Module) -> dict[str, object]:
    attributes = vars(module)
    return {key: attributes[key] for key in attributes.keys() - _base_attributes()}


def _likeness(module: Module) -> object:
    """For a module that is nothing but its class and settings, such as a ReLU."""
    get = vars(module).get
    if get("_parameters") or get("_modules") or get("_buffers"):
        return None
    own = _own_attributes(module)
    if not all(it is None or type(it) in _SETTINGS for it in own.values()):
        return None
    return (
        weakref.ref(type(module)),
        repr(sorted(own.items())),
        reads_training(module) and module.training,
    )


def _tensors_of(module: Module) -> Iterable[object]:
    yield from _entries(module, "_parameters").values()
    yield from _entries(module, "_buffers").values()


class _Walk:
    def __init__(self, captured: Captured) -> None:
        self.captured = captured
        self.guards: list[Guard] = []
        self.matters: dict[int, bool] = {}
        self._tensor_attributes = native().tensor_attributes_of
        self._pieces: dict[int, dict[str, Any]] = {}

    def children_of(self, module: Module) -> dict[str, Any]:
        """Of very many it leaves out the idle ones, and runs no Python for them."""
        children = _children(module)
        if len(children) <= _LONG:
            return children
        if id(module) not in self._pieces:
            busy = native().children_among(module, self.captured.involved, _CONTAINERS)
            is_piece = len(busy) * _LONG < len(children)
            self._pieces[id(module)] = busy if is_piece else children
        return self._pieces[id(module)]

    def visit(self, module: Module, name: str) -> bool:
        """Returns whether the graph has any work of this module's."""
        identity, matters, guards = id(module), self.matters, self.guards
        if identity in matters:
            return matters[identity]
        first = len(guards)
        ran = matters[identity] = identity in self.captured.modules
        if children := self.children_of(module):
            self._visit_children(module, name, children)
        for key, value in self._tensor_attributes(module).items():
            if self._is_source(value, ran):
                guards.append(_TensorAttribute(module, name, key))
        if ran and reads_training(module):
            told = self.captured.training_flags.get(identity)
            guards.append(_TrainingFlag(module, name, told))
        # Its parent, or compiled code, may use its tensors without calling it.
        if not ran:
            matters[identity] = len(guards) > first or any(
                self._is_source(it, ran) for it in _tensors_of(module)
            )
        return matters[identity]

    def _visit_children(
        self, module: Module, name: str, children: dict[str, Any]
    ) -> None:
        involved, guards = self.captured.involved, self.guards
        selections: dict[str, str] = {}
        for key, child in children.items():
            if (id(child) in involved or type(child) in _CONTAINERS) and self.visit(
                child, f"{name}.{key}"
            ):
                guards.append(_Submodule(module, name, key, child, self))
                if isinstance(child, torch.nn.ModuleDict):
                    selections.update(
                        (it, key) for it in self._selectors(module, child)
                    )
        for attribute, choices in selections.items():
            guards.append(_Selection(module, name, attribute, choices))

    def _is_source(self, tensor: object, its_module_ran: bool) -> bool:
        """An idle module may merely share a tensor with one that ran."""
        return self.captured.uses(tensor) and (
            its_module_ran or address_of(tensor) not in self._held_by_those_that_ran
        )

    @functools.cached_property
    def _held_by_those_that_ran(self) -> set[int]:
        modules = (reference() for reference in self.captured.modules.values())
        return {
            address_of(value)
            for module in modules
            if module is not None
            for value in (
                *_tensors_of(module),
                *self._tensor_attributes(module).values(),
            )
        }

    def _selectors(self, module: Module, choices: Module) -> list[str]:
        entries = self.children_of(choices).items()
        ran = {it for it, entry in entries if self.matters.get(id(entry))}
        attributes = _own_attributes(module).items()
        return [key for key, value in attributes if ran and ran == {*_keys_in(value)}]


def guard_modules(captured: Captured) -> list[Guard]:
    walk = _Walk(captured)
    for key, reference in captured.modules.items():
        if key not in walk.matters and (module := reference()) is not None:
            walk.visit(module, type(module).__name__)
    return walk.guards
