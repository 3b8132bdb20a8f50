"""Says who still holds a tensor that was made in a capture which never ran."""

from __future__ import annotations

import gc
import reprlib
import sys
import types
from typing import TYPE_CHECKING

import torch

from .._text import format_list, printable
from ._holders import attributes_of, is_container
from ._restore import all_tensors


if TYPE_CHECKING:
    from .._bindings import GraphChecker

_MOST_HOLDERS = 5
_MOST_LEVELS = 4
_UNSEEN = "C++ code, or an object that gc.freeze() hides"


def _key_in(entries: dict[object, object], thing: object) -> object:
    return next((key for key, it in [*entries.items()] if it is thing), "?")


def _place_in(holder: object, thing: object) -> str:
    kind = type(holder).__name__
    if isinstance(holder, dict):
        return f"item {reprlib.repr(_key_in(holder, thing))} of a {kind}"
    if isinstance(holder, types.GeneratorType | types.FunctionType):
        return f"a variable of {holder.__qualname__}()"
    if (attributes := attributes_of(holder)) and any(
        it is thing for it in attributes.values()
    ):
        return f"attribute {_key_in(attributes, thing)!r} of a {kind}"  # type: ignore[arg-type]
    return f"a {kind}"


def _owner_of(entries: dict[object, object], ours: set[int]) -> str:
    """Empty unless it is the dict of a module, a class or an object."""
    name = entries.get("__name__")
    if isinstance(name, str) and attributes_of(sys.modules.get(name)) is entries:
        return f"module {name}"
    for it in gc.get_referrers(entries):
        if isinstance(it, type):
            return f"class {it.__qualname__}"
        if id(it) not in ours and attributes_of(it) is entries:
            return f"a {type(it).__name__}"
    return ""


def _describe(thing: object, ours: set[int], levels: int = _MOST_LEVELS) -> str:
    """Empty if nothing but a frame is known to hold it."""
    holders = gc.get_referrers(thing)
    ours = ours | {id(holders)}
    for holder in holders:
        if id(holder) in ours or isinstance(holder, types.FrameType):
            continue
        if isinstance(holder, dict) and (owner := _owner_of(holder, ours)):
            return f"attribute {_key_in(holder, thing)!r} of {owner}"
        is_anonymous = is_container(holder) or isinstance(holder, types.CellType)
        above = _describe(holder, ours, levels - 1) if is_anonymous and levels else ""
        return _place_in(holder, thing) + (f" in {above}" if above else "")
    return ""


def _tensors_made_by(capture: GraphChecker) -> list[torch.Tensor]:
    return [it for it in all_tensors() if capture.made(it)]


def describe_leftovers(capture: GraphChecker, has_raised: bool) -> str:
    """Empty if there are none, or only the traceback of the step's error has them."""
    # Under this allocator, the checker hears only of the tensors that an op was passed.
    is_async = torch.cuda.get_allocator_backend() == "cudaMallocAsync"

    def are_any() -> bool:
        return bool(capture.outputs() or (is_async and _tensors_made_by(capture)))

    if are_any():
        gc.collect()
    if not are_any():
        return ""
    tensors, holders = _tensors_made_by(capture)[:_MOST_HOLDERS], []
    while tensors:
        holders.append(_describe(tensors.pop(), set()))
    if has_raised and not any(holders):
        return ""
    names = [*dict.fromkeys(filter(None, holders))] or [_UNSEEN]
    return printable(
        "The step that check_against() ran has left tensors that hold no values, since "
        f"no kernel ran, and they could not be put back. They are held by "
        f"{format_list(names)}. Replays do not fill them, so assign those again. Let "
        "the step return its results, or store them in an object that it refers to."
    )
