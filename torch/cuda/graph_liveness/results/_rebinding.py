"""Says what the reference has rebound, and what the program calls its tensors."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._native import native
from ..compare._holders import attributes_of, Holder
from ..compare._restore import ProgramState, tensors_behind
from ._nesting import children


_Test = Callable[[torch.Tensor], bool]
_Pair = tuple[torch.Tensor, torch.Tensor]
_REGISTRIES = ("_parameters", "_buffers", "_modules")


def _pairs(then: object, now: object, seen: set[int]) -> Iterator[_Pair]:
    if isinstance(then, torch.Tensor) and isinstance(now, torch.Tensor):
        if then is not now:
            yield then, now
    elif then is not now and type(then) is type(now) and id(then) not in seen:
        seen.add(id(then))
        new = children(now)
        for step, old in children(then).items():
            yield from _pairs(old, new.get(step), seen)


def _kept_places(holder: Holder, now: list[object]) -> bool:
    """Whether a sequence has only grown or had items replaced, and was not shifted."""
    if issubclass(type(holder.target), set) or len(now) < len(holder.values):
        return False
    present = {*map(id, now)}
    pairs = zip(holder.values, now)
    moved = [old for old, new in pairs if old is not new and id(old) in present]
    return next(tensors_behind(moved), None) is None


class Variables(ProgramState):
    """Unlike a capture, the reference really runs, so most of what it does may stay."""

    def _changed(self) -> Iterator[tuple[object, Holder, list[object], list[object]]]:
        for thing, _, holders in self._objects.values():
            for holder in holders:
                keys, now = holder.read()
                then = holder.values
                if len(then) != len(now) or not all(map(operator.is_, then, now)):
                    yield thing, holder, keys, now

    def reaches(self, thing: object) -> bool:
        return id(thing) in self._objects

    def optimizers(self) -> list[torch.optim.Optimizer]:
        things = (it for it, _, _ in self._objects.values())
        return [it for it in things if issubclass(type(it), torch.optim.Optimizer)]  # type: ignore[misc]

    def rebound(self) -> list[_Pair]:
        """Each tensor that has lost its place, with the one that is there now."""
        pairs: list[tuple[Any, Any]]
        pairs = [(old, leaf.grad) for leaf, old in self.gradients if old is not None]
        address_of = native().data_address
        pairs += [(old, it) for it, old, at in self._data if address_of(it) != at]
        for _, holder, keys, now in self._changed():
            if keys:
                by_key = dict(zip(map(id, keys), now))
                now = [by_key.get(id(key)) for key in holder.keys]
            elif len(now) != len(holder.values) and not _kept_places(holder, now):
                continue
            for old, new in zip(holder.values, now):
                pairs += _pairs(old, new, set())
        return [(old, new) for old, new in pairs if new is not None and new is not old]

    def put_back(self, is_old: _Test) -> None:
        """Only the places that held such a tensor. A counter beside one goes on."""
        for thing, holder, keys, now in self._changed():
            if self._is_optimizer_state(thing):
                continue
            if keys:
                kept = {id(key): (key, it) for key, it in zip(keys, now)}
                for key, old in zip(holder.keys, holder.values):
                    is_lost = id(key) not in kept or kept[id(key)][1] is not old
                    if is_lost and self._loses(thing, [old], is_old):
                        kept[id(key)] = key, old
                holder.keys = [key for key, _ in kept.values()]
                holder.values = [it for _, it in kept.values()]
            elif not holder.keys and _kept_places(holder, now):
                for i, old in enumerate(holder.values):
                    if old is not now[i] and self._loses(thing, [old], is_old):
                        now[i] = old
                holder.values = now
        self.restore(lambda _: False, is_old)

    def name_of(self, thing: object) -> str:
        """Such as `self.layers[0].cache`. Empty if no variable leads to it."""
        path, steps = "", []
        while id(thing) in self._objects:
            steps.append((thing, thing := self._objects[id(thing)][1]))
        for (child, parent), (_, above) in zip(steps, [*steps[1:], (None, None)]):
            if variable := self._variable(child, parent):
                return variable + path
            if isinstance(parent, types.MethodType) and child is parent.__self__:
                return "self" + path
            if parent is None:
                is_code = isinstance(child, (types.FunctionType, types.MethodType))
                return "" if is_code or not path else type(child).__name__ + path
            path = self._step(child, parent, above) + path
        return ""

    def _variable(self, child: object, parent: object) -> str:
        """The name of a global, or of a variable of an enclosing function."""
        if isinstance(parent, types.FunctionType):
            named = parent.__code__.co_names
            return next((it for it in named if parent.__globals__.get(it) is child), "")
        if isinstance(parent, types.CellType):
            cells = self._objects[id(parent)][1]
            function = self._objects[id(cells)][1] if cells is not None else None
            if isinstance(function, types.FunctionType):
                pairs = zip(function.__code__.co_freevars, function.__closure__ or ())
                return next(name for name, cell in pairs if cell is parent)
        return ""

    def _step(self, child: object, parent: object, above: object) -> str:
        if isinstance(parent, dict):
            key = next((key for key, it in dict.items(parent) if it is child), "?")
            owner = attributes_of(above) or {}
            outer = above if isinstance(above, dict) else owner
            if owner is parent or any(outer.get(it) is parent for it in _REGISTRIES):
                return "" if str(key) in _REGISTRIES else f".{key}"
            return "[...]" if isinstance(key, torch.Tensor) else f"[{key!r}]"
        step = next((at for at, it in children(parent).items() if it is child), "")
        return "" if step[1:] in _REGISTRIES else step
