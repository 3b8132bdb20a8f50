"""Finds the tensors in nested results, and pairs them with those of the reference."""

from __future__ import annotations

import collections
import numbers
import types
from collections.abc import Iterator, Mapping, ValuesView

import torch

from .._text import format_list
from ..compare._holders import attributes_of, slots_of
from ..names._tables import plain_tensors


_SEQUENCES = (list, tuple, collections.deque, ValuesView)
_CODE = (type, types.FunctionType, types.ModuleType)


class _Named(str):
    """A path with a key or an attribute in it, and not only positions."""


def children(thing: object) -> dict[str, object]:
    """By the text that leads to each, such as `[0]` or `.logits`."""
    if isinstance(thing, Mapping):
        return {f"[{key!r}]": it for key, it in thing.items()}
    if isinstance(thing, _SEQUENCES):
        return {f"[{i}]": it for i, it in enumerate(thing)}
    if isinstance(thing, _CODE):
        return {}
    # Those of a base class come first, as among a dataclass's fields.
    slots = sorted(slots_of(type(thing)), key=lambda it: len(it.__objclass__.__mro__))
    attributes = {it.__name__: getattr(thing, it.__name__, None) for it in slots}
    attributes |= attributes_of(thing) or {}
    # An object's numbers are its settings and counters, and no results.
    return {
        f".{name}": it
        for name, it in attributes.items()
        if not isinstance(it, numbers.Number)
    }


def leaves(thing: object, are_results: bool = True) -> dict[str, torch.Tensor]:
    """Strings, None and the like are left out.

    For results, a number becomes a tensor, and an iterator is used up.
    """
    return dict(_walk(thing, "", frozenset(), are_results))


def _walk(
    thing: object, path: str, above: frozenset[int], is_result: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(thing, torch.Tensor):
        for part, name in plain_tensors(thing, path):
            yield path if name == path else _Named(name), part
    elif isinstance(thing, numbers.Number) or hasattr(thing, "__array_interface__"):
        if is_result:
            dtype = torch.float64 if isinstance(thing, float) else None
            yield path, torch.as_tensor(thing, dtype=dtype, device="cpu")
    elif id(thing) not in above:
        if is_result and isinstance(thing, Iterator):
            thing = list(thing)
        is_result &= isinstance(thing, (Mapping, *_SEQUENCES))
        kind = type(path) if isinstance(thing, _SEQUENCES) else _Named
        for step, child in children(thing).items():
            yield from _walk(child, kind(path + step), above | {id(thing)}, is_result)


def paired(
    results: dict[str, torch.Tensor], returned: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The reference's tensors, under the paths of the results."""
    if results.keys() == returned.keys():
        return {path: returned[path] for path in results}
    # Where names are on both sides, their order means nothing.
    is_named = all(any(type(it) is _Named for it in x) for x in (results, returned))
    if len(results) == len(returned) and not is_named:
        return dict(zip(results, returned.values()))

    def listed(paths: Mapping[str, object]) -> str:
        names = format_list([path for path in paths if path])
        return f"{len(paths)} tensor(s)" + f" ({names})" * bool(names)

    raise ValueError(
        f"The reference must return what `results` should hold, but it returned "
        f"{listed(returned)}, and `results` has {listed(results)}."
    )
