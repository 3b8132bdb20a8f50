"""What a guard is, and how a graph's guards are asked. GuardCheck.cpp asks them."""

import functools
import reprlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .._native import native
from .._text import printable
from .._weak import WeakTable
from ._kinds import Diagnosis


# A name, what completes it, and an input without which it no longer matters, or 0.
Failure = tuple[Diagnosis, str, str, int]


class Guard:
    """It is asked only if the frozen value at `path` differs from `then`."""

    # Whether another graph that was captured with the present value excuses it.
    is_excusable = True

    def __init__(self, owner: object, name: str, path: tuple[Any, ...], then: Any):
        self.owner, self.name = weakref.ref(owner), name
        self.path, self.then = path, then

    def failures(self, owner: Any, now: Any) -> Iterator[Failure]:
        raise NotImplementedError

    def changed(self, what: Diagnosis, now: object, address: int = 0) -> Failure:
        problem = f"was {describe(self.then)} and is {describe(now)}"
        return what, self.name, problem, address

    def key(self, value: object) -> object:
        text = id(value) if isinstance(value, weakref.ref) else repr(value)
        return id(self.owner), self.path, text


class Guards:
    # The last question and its answer, which stands while the same values differ.
    last: tuple[object, object] = None, None

    def __init__(self, guards: list[Guard]) -> None:
        self.all = guards
        _of_all_graphs[self] = None

    def failures(self, changes: list[tuple[int, Any]], generation: int) -> list[object]:
        found: list[object] = []
        for position, now in changes:
            guard = self.all[position]
            if (owner := guard.owner()) is None:
                continue
            if not guard.is_excusable or guard.key(now) not in _captured(generation):
                for what, name, text, at in guard.failures(owner, now):
                    found += [(what, id(owner), printable(name), printable(text), at)]
        # A new list of the same layers could still change within.
        if not any(isinstance(now, weakref.ref) for _, now in changes):
            self.last = (changes, generation), found
        return found


_of_all_graphs: WeakTable[Guards, None] = WeakTable()


@functools.lru_cache(maxsize=1)
def _captured(generation: int) -> set[object]:
    """A program may keep a graph for each mode or rate, and choose among them."""
    guards = (guard for it in _of_all_graphs.alive() for guard in it.all)
    return {it.key(it.then) for it in guards if it.is_excusable}


def parts_of(value: Any, *path: str) -> list[tuple[tuple[str, ...], torch.Tensor]]:
    """The tensors that hold its memory, as a subclass's inner ones do, with paths."""
    if native().data_address(value):
        return [(path, value)]
    if not isinstance(value, torch.Tensor) or len(path) > 4:
        return []
    flatten = getattr(value, "__tensor_flatten__", lambda: [[*vars(value)]])
    return [it for k in flatten()[0] for it in parts_of(getattr(value, k), *path, k)]


def address_in(frozen: object) -> int:
    return int.from_bytes(frozen, "little") if isinstance(frozen, bytes) else 0


def describe(frozen: object) -> str:
    if isinstance(frozen, bytes):
        return f"the tensor at {address_in(frozen):#x}"
    if isinstance(frozen, tuple):
        return f"({', '.join(map(describe, frozen))})"
    return f"{frozen:.12g}" if isinstance(frozen, float) else reprlib.repr(frozen)
