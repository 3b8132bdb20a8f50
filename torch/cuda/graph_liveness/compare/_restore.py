"""Puts back what a step rebinds or adds, so that running it leaves no tensor behind."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TypeGuard

import torch

from .._native import native
from ._holders import attributes_of, Holder, is_container, take_apart


_Test = Callable[[torch.Tensor], bool]


def _is_tensor(thing: object) -> TypeGuard[torch.Tensor]:
    return issubclass(type(thing), torch.Tensor)


def _is_leaf(tensor: torch.Tensor) -> bool:
    """Asking a view of a tensor that needs gradients rebuilds its node, or raises."""
    base = tensor._base
    try:
        return (base is None or not base.requires_grad) and tensor.is_leaf
    except RuntimeError:  # Its base was frozen after the view was taken.
        return False


def _walk(
    roots: Iterable[object], known: Container[int] = ()
) -> Iterator[tuple[object, object, list[Holder]]]:
    """Yields each object once, with the one that led to it and its holders."""
    pending: list[tuple[object, object]] = [(root, None) for root in roots]
    seen = set()
    for thing, parent in pending:
        if id(thing) not in seen and id(thing) not in known:
            seen.add(id(thing))
            holders, parts = take_apart(thing)
            pending += zip(parts, itertools.repeat(thing))
            yield thing, parent, holders


def all_tensors() -> list[torch.Tensor]:
    """Those that Python has an object for, unless gc.freeze() has hidden it."""
    return [*native().all_tensors()]


def tensors_behind(
    roots: Iterable[object], known: Container[int] = ()
) -> Iterator[torch.Tensor]:
    return (it for it, _, _ in _walk(roots, known) if _is_tensor(it))


class ProgramState:
    """A shallow copy of all that the roots lead to, and of every tensor's `.grad`.

    It keeps those objects alive, so a step that rebinds a tensor frees nothing.
    """

    def __init__(self, *roots: object, searches_heap: bool = True) -> None:
        # By id: each object, the one that led to it, and its holders.
        self._objects = {id(it[0]): it for it in _walk(roots)}
        self.reached = [it for it, _, _ in self._objects.values() if _is_tensor(it)]
        # The search misses what gc.freeze() hides, and the walk what only C++ holds.
        found = all_tensors() if searches_heap else []
        tensors = {id(it): it for it in found + self.reached}
        self.tensors: list[torch.Tensor] = [*tensors.values()]
        with torch._C.DisableTorchFunction():
            self.gradients = [(it, it.grad) for it in self.tensors if _is_leaf(it)]
            self._data = [
                (it, it.data, address)
                for it in self.reached
                if (address := native().data_address(it))
                or (type(it) in (torch.Tensor, torch.nn.Parameter) and not it.numel())
            ]

    def restore(self, is_new: _Test, is_old: _Test) -> None:
        """Puts back each holder that gained a tensor of the one kind or lost one of the
        other, each optimizer's state and each `.grad`.

        Other changes stay, since they may be counters or another thread's work.
        """
        with torch._C.DisableTorchFunction():
            chosen = {
                id(it): it
                for thing, _, holders in self._objects.values()
                for holder in holders
                if self._must_go_back(thing, holder, is_new, is_old)
                for it in (holder, *self._holders_around(thing))
            }
            for holder in chosen.values():
                holder.put_back()
            for tensor, data, address in self._data:
                if native().data_address(tensor) != address and (
                    is_new(tensor) or is_old(data)
                ):
                    tensor.data = data
                    if not address and is_new(tensor):
                        tensor.untyped_storage().resize_(0)
            for leaf, gradient in self.gradients:
                if _is_leaf(leaf) and leaf.grad is not gradient:
                    leaf.grad = gradient

    def _must_go_back(
        self, thing: object, holder: Holder, is_new: _Test, is_old: _Test
    ) -> bool:
        then, (keys, now) = holder.values, holder.read()
        if len(then) == len(now) and all(map(operator.is_, then, now)):
            return False
        if self._is_optimizer_state(thing):
            return True
        before = dict(zip(map(id, holder.keys) if keys else itertools.count(), then))
        after = dict(zip(map(id, keys) if keys else itertools.count(), now))
        lost = [it for key, it in before.items() if after.get(key) is not it]
        gains = any(map(is_new, tensors_behind(now, self._objects)))
        return gains or self._loses(thing, lost, is_old)

    def _loses(self, thing: object, items: list[object], is_old: _Test) -> bool:
        """An item that only refers back to its owners does not hold their tensors."""
        owners = set()
        while thing is not None:
            owners.add(id(thing))
            thing = self._objects[id(thing)][1]
        return any(map(is_old, tensors_behind(items, owners)))

    def _parents(self, thing: object) -> Iterator[object]:
        """The containers above a container, and then the object that has them."""
        while is_container(thing):
            if (thing := self._objects[id(thing)][1]) is not None:
                yield thing

    def _is_optimizer_state(self, thing: object) -> bool:
        *containers, owner = thing, *self._parents(thing)
        if not issubclass(type(owner), torch.optim.Optimizer):
            return False
        state = vars(owner).get("state")
        return any(it is state for it in containers)

    def _holders_around(self, thing: object) -> Iterator[Holder]:
        """An object's other attributes go with its tensors, like a cache's length."""
        *_, owner = thing, *self._parents(thing)
        if id(attributes := attributes_of(owner)) in self._objects:
            yield from self._objects[id(attributes)][2]
