"""Reads and writes the places in which a Python program can keep a tensor."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import types
from collections import deque, OrderedDict
from collections.abc import Iterator
from typing import Any

import torch


# Stands for a variable or a slot that has no value.
_UNSET = object()
_ATOMS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device}
# Their variables cannot be written, and they lead to every module of the process.
_OPAQUE = (
    types.CodeType,
    types.CoroutineType,
    types.FrameType,
    types.GeneratorType,
    types.ModuleType,
    types.TracebackType,
)
_SEQUENCES = (list, deque, set)


class Holder:
    """What one object held at one moment. It runs none of the program's methods."""

    __slots__ = ("keys", "target", "values")

    def __init__(self, target: Any) -> None:
        self.target = target
        self.keys, self.values = self.read()

    def read(self) -> tuple[list[Any], list[Any]]:
        raise NotImplementedError

    def put_back(self) -> None:
        raise NotImplementedError


class _Items(Holder):
    __slots__ = ()

    def _base(self) -> Any:
        return OrderedDict if issubclass(type(self.target), OrderedDict) else dict

    def read(self) -> tuple[list[Any], list[Any]]:
        return [*dict.keys(self.target)], [*dict.values(self.target)]

    def put_back(self) -> None:
        base, keys = self._base(), self.read()[0]
        # An entry that stays in its place is never absent, as other threads may look.
        same = 0
        while same < min(len(keys), len(self.keys)) and keys[same] is self.keys[same]:
            same += 1
        for key in keys[same:]:
            base.__delitem__(self.target, key)
        for key, value in zip(self.keys, self.values, strict=True):
            base.__setitem__(self.target, key, value)


class _Elements(Holder):
    __slots__ = ()

    def _base(self) -> Any:
        return next(it for it in _SEQUENCES if issubclass(type(self.target), it))

    def read(self) -> tuple[list[Any], list[Any]]:
        return [], [*self._base().__iter__(self.target)]

    def put_back(self) -> None:
        base = self._base()
        base.clear(self.target)
        (set.update if base is set else base.extend)(self.target, self.values)


class _Slots(Holder):
    """Also a cell, whose contents are a slot in all but name."""

    __slots__ = ()

    def read(self) -> tuple[list[Any], list[Any]]:
        slots, values = slots_of(type(self.target)), []
        for slot in slots:
            try:
                values.append(slot.__get__(self.target))
            except (AttributeError, ValueError):
                values.append(_UNSET)
        return slots, values

    def put_back(self) -> None:
        for slot, value in zip(self.keys, self.values, strict=True):
            if value is not _UNSET:
                slot.__set__(self.target, value)
            else:
                with contextlib.suppress(AttributeError, ValueError):
                    slot.__delete__(self.target)


class _Global(Holder):
    """The target is a module's dict and one name."""

    __slots__ = ()

    def read(self) -> tuple[list[Any], list[Any]]:
        variables, name = self.target
        return [], [variables.get(name, _UNSET)]

    def put_back(self) -> None:
        (variables, name), (value,) = self.target, self.values
        if value is _UNSET:
            variables.pop(name, None)
        else:
            variables[name] = value


class _ClassAttributes(Holder):
    __slots__ = ()

    def read(self) -> tuple[list[Any], list[Any]]:
        attributes = {**vars(self.target)}
        return [*attributes], [*attributes.values()]

    def put_back(self) -> None:
        then, now = dict(zip(self.keys, self.values, strict=True)), vars(self.target)
        for name in now.keys() - then.keys():
            type.__delattr__(self.target, name)
        for name, value in then.items():
            if now.get(name, _UNSET) is not value:
                type.__setattr__(self.target, name, value)


def slots_of(cls: type) -> list[Any]:
    if cls is types.CellType:
        return [vars(cls)["cell_contents"]]
    return [
        it
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for it in vars(base).values()
        if type(it) is types.MemberDescriptorType
    ]


def _is_the_programs(module: object) -> bool:
    """Python's and PyTorch's own globals and classes keep no result of a step."""
    top = str(module).partition(".")[0]
    ours = "torch", str(__package__).partition(".")[0]
    return top not in sys.stdlib_module_names and top not in ours


def _names_in(code: types.CodeType) -> set[str]:
    inner = (it for it in code.co_consts if isinstance(it, types.CodeType))
    return {*code.co_names}.union(*map(_names_in, inner))


def _globals_named(names: set[str], variables: dict[str, Any]) -> Iterator[Holder]:
    """Also those of the modules that these names lead to."""
    modules = [variables]
    for each in modules:
        for name in names if _is_the_programs(each.get("__name__")) else ():
            yield (holder := _Global((each, name)))
            if type(module := holder.values[0]) is types.ModuleType and all(
                it is not vars(module) for it in modules
            ):
                modules.append(vars(module))


def attributes_of(thing: object) -> dict[str, Any] | None:
    if issubclass(type(thing), threading.local):
        return vars(thing)
    try:
        attributes = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return None
    return attributes if type(attributes) is dict else None


def is_container(thing: object) -> bool:
    return issubclass(type(thing), (dict, tuple, *_SEQUENCES))


def take_apart(thing: Any) -> tuple[list[Holder], list[object]]:
    """Returns the places in an object that can change, and all that it refers to."""
    cls = type(thing)
    holders: list[Holder] = []
    others: list[Any] = []
    if issubclass(cls, _OPAQUE):
        return [], []
    if issubclass(cls, type):
        if not _is_the_programs(vars(thing).get("__module__", "builtins")):
            return [], []
        holders, others = [_ClassAttributes(thing)], [*thing.__bases__]
    elif cls is types.FunctionType:
        holders += _globals_named(_names_in(thing.__code__), thing.__globals__)
        others = [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
    elif issubclass(cls, dict):
        holders.append(_Items(thing))
    elif issubclass(cls, _SEQUENCES):
        holders.append(_Elements(thing))
    else:
        if slots_of(cls):
            holders.append(_Slots(thing))
        others = gc.get_referents(thing)
    if cls not in (dict, list, tuple, OrderedDict) and not issubclass(cls, type):
        others += [cls, attributes_of(thing)]
    for holder in holders:
        others += holder.values
    return holders, [it for it in others if type(it) not in _ATOMS]
