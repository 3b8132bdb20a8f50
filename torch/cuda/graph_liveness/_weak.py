"""A table by the identity of objects, which does not keep them alive."""

from __future__ import annotations

import functools
import weakref
from typing import Generic, TypeVar


K = TypeVar("K")
V = TypeVar("V")


class WeakTable(Generic[K, V]):
    """Unlike `WeakIdKeyDictionary`, it runs no Python when a key dies.

    A Ctrl-C that strikes in such code is lost.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def __setitem__(self, key: K, value: V) -> None:
        forget = functools.partial(self._entries.pop, id(key))
        self._entries[id(key)] = weakref.ref(key, forget), value

    def __contains__(self, key: K) -> bool:
        return id(key) in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def alive(self) -> list[K]:
        keys = (reference() for reference, _ in self._entries.copy().values())
        return [key for key in keys if key is not None]
