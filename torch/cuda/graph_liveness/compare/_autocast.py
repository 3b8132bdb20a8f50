"""Keeps casts that were never computed out of an enclosing autocast's cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from .._native import native


if TYPE_CHECKING:
    from .._bindings import GraphChecker

_CAST = "aten::copy_"


def is_in_autocast() -> bool:
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting()) or torch.is_autocast_enabled()


class AutocastCache:
    """It can only be cleared as a whole, which frees casts that graphs may read."""

    def __init__(
        self, first: GraphChecker, leaves: list[torch.Tensor], is_enclosed: bool
    ) -> None:
        self._first = first
        # With no autocast around the call, the cache is cleared before that returns.
        weights = [it for it in leaves if it.requires_grad] if is_enclosed else []
        self._weights = {*map(native().data_address, weights)}
        # A graph that casts no weight itself needs the casts that are in the cache.
        self._is_bypassed = torch.is_autocast_cache_enabled() and self._casts(first)

    def _casts(self, checker: GraphChecker) -> bool:
        return bool(self._weights) and any(
            use.op == _CAST and use.kernel and use.address in self._weights
            for found in checker.inputs().values()
            for use in found.uses
        )

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        was_enabled = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(was_enabled and not self._is_bypassed)
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(was_enabled)

    def drop_casts_of(self, again: GraphChecker) -> None:
        """The step can turn the cache on again, or cast a weight that is not in it."""
        may_have_cast = self._casts(again) or not again.is_captured()
        if self._weights and may_have_cast and again.outputs():
            torch.clear_autocast_cache()

    def refuse_if_it_mattered(self, again: GraphChecker) -> None:
        then, now = (it.count_launches(_CAST) for it in (self._first, again))
        if self._is_bypassed and now > then:
            raise RuntimeError(
                "The captures cannot be compared: the new one has more casts, perhaps "
                "only since check_against() must not fill the weight cache of the "
                "autocast around it. Enter autocast inside the step, or give it "
                "cache_enabled=False, both for the capture and here."
            )
