"""One tensor as the reference and the replay left it, read a window at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ._memory import readable, same_bytes, Saved, Span, work_device


WINDOW = 1 << 20
# Gives the elements from one position to another, in the order of their addresses.
Source = Callable[[int, int], torch.Tensor]


class Window(NamedTuple):
    """Doubles, with zeros for what is ignored, and for what is equal but not finite."""

    start: int
    expected: torch.Tensor
    actual: torch.Tensor
    before: torch.Tensor
    # How far the two are apart, beyond the last bit or two.
    error: torch.Tensor
    differs: torch.Tensor
    reference_wrote: torch.Tensor
    replay_wrote: torch.Tensor


def memory_order(tensor: torch.Tensor) -> list[int]:
    strides = tensor.stride()
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(memory_order(tensor)).is_contiguous()


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """With strides, and a dtype that can be converted."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.int_repr()
    tensor = tensor.to_dense().resolve_conj().resolve_neg()
    return tensor if _is_numeric(tensor.dtype) else tensor.view(_bits(tensor.dtype))


@functools.cache
def _is_numeric(dtype: torch.dtype) -> bool:
    try:
        torch.zeros(8, dtype=torch.int64, device="cpu").view(dtype).to(_wide(dtype))
    except RuntimeError:
        return False
    return True


def _bits(dtype: torch.dtype) -> torch.dtype:
    return {1: torch.uint8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def from_saved(saved: Saved, tensor: torch.Tensor) -> Source:
    """For a dense tensor that lies in that span."""
    offset, size = tensor.data_ptr() - saved.span.address, tensor.itemsize

    def read(start: int, stop: int) -> torch.Tensor:
        found = saved.read(offset + start * size, offset + stop * size)
        return (found.clone() if offset % size else found).view(tensor.dtype)

    return read


def from_copy(copy: torch.Tensor) -> Source:
    return lambda start, stop: copy.view(-1)[start:stop]


def flat(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    tensor = tensor.permute(tuple(order))
    return (tensor if tensor.is_contiguous() else readable(tensor)).reshape(-1)


def is_in(addresses: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    steps = [
        (view.shape[i], view.stride(i) * view.itemsize) for i in memory_order(view)
    ]
    return _is_reached(addresses - view.data_ptr(), [*steps, (view.itemsize, 1)])


def _is_reached(offsets: torch.Tensor, steps: list[tuple[int, int]]) -> torch.Tensor:
    """Whether each is a sum of so many steps of these sizes, at the most."""
    if not steps:
        return offsets == 0
    (count, step), *inner = steps
    if step == 0:
        return _is_reached(offsets, inner)
    last = (offsets // step).clamp(0, count - 1)
    # Where strides interleave, the inner steps of an earlier index reach as far.
    reach = sum((n - 1) * size for n, size in inner) // step
    starts = (
        (last - back).clamp(min=0) * step for back in range(min(reach + 1, count))
    )
    found = (_is_reached(offsets - start, inner) for start in starts)
    return functools.reduce(torch.logical_or, found)


class Subject:
    """`tensor` is the program's own, and so holds what the last replay left."""

    def __init__(
        self,
        tensor: torch.Tensor,
        expected: Source,
        before: Source | None,
        ignore: Sequence[torch.Tensor],
    ) -> None:
        self.tensor, self.span = tensor, Span.of(tensor)
        self.expected, self.before = expected, before
        self.order, self.device = memory_order(tensor), work_device(tensor.device)
        # The path within `results`, if it is one of them.
        self.path: str | None = None
        # Whether the reference changed it in place.
        self.is_state = False
        self._ignore = [
            view
            for view in ignore
            if (it := Span.of(view)).address < self.span.end
            and self.span.address < it.end
        ]

    @property
    def key(self) -> tuple[int, torch.Size]:
        return self.span.address, self.tensor.shape

    def actual(self) -> Source:
        return from_copy(flat(self.tensor, self.order))

    def indices(self, positions: torch.Tensor) -> list[torch.Tensor]:
        """One tensor for each dimension."""
        found = {}
        for dim in reversed(self.order):
            found[dim] = positions % self.tensor.shape[dim]
            positions = positions // self.tensor.shape[dim]
        return [found[dim] for dim in sorted(found)]

    def _read(self, source: Source, start: int) -> torch.Tensor:
        return source(start, min(start + WINDOW, self.tensor.numel())).to(self.device)

    def _same(self, first: Source, second: Source, start: int) -> bool:
        one, other = self._read(first, start), self._read(second, start)
        return one.dtype == other.dtype and same_bytes(
            one.view(torch.uint8), other.view(torch.uint8)
        )

    @functools.cached_property
    def differing(self) -> set[int]:
        """The windows in which the first replay's bits are not the reference's."""
        actual, starts = self.actual(), range(0, self.tensor.numel(), WINDOW)
        return {at for at in starts if not self._same(self.expected, actual, at)}

    @functools.cached_property
    def starts(self) -> list[int]:
        """Most of a cache is written by neither side, and needs no second look."""
        before = self.before if self.is_state else None
        return [
            at
            for at in range(0, self.tensor.numel(), WINDOW)
            if at in self.differing
            or not (before and self._same(before, self.expected, at))
        ]

    def _is_ignored(self, start: int, count: int) -> torch.Tensor:
        positions = torch.arange(start, start + count, device=self.device)
        addresses = torch.full_like(positions, self.span.address)
        for index, stride in zip(self.indices(positions), self.tensor.stride()):
            addresses += index * (stride * self.tensor.itemsize)
        return torch.stack([is_in(addresses, it) for it in self._ignore]).any(0)

    def window(self, start: int, actual: Source, expected: Source) -> Window:
        raw = self._read(expected, start), self._read(actual, start)
        want, got = (it.to(_wide(it.dtype)) for it in raw)
        old = self._read(self.before, start) if self.before else torch.zeros_like(got)
        old = old.to(got.dtype)

        def unequal(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
            return (one != other) & ~(one.isnan() & other.isnan())

        differs, error = unequal(want, got), (want - got).abs()
        if kinds := [torch.finfo(it.dtype) for it in raw if is_inexact(it.dtype)]:
            kind = max(kinds, key=lambda it: it.eps)
            last_bits = kind.eps * (2 if kind.bits > 16 else 1)
            error -= last_bits * want.abs().clamp(min=kind.smallest_normal)
            error = error.nan_to_num(math.inf, math.inf).clamp(min=0)
        else:
            # A double cannot tell large integers apart.
            differs, error = raw[0].long() != raw[1].long(), error.clamp(min=1)
        wrote = [unequal(it, old) | (not self.before) for it in (want, got)]
        is_void = ~differs & ~want.isfinite()
        if self._ignore:
            is_void |= self._is_ignored(start, len(got))
        want, got, old = (it.masked_fill(is_void, 0) for it in (want, got, old))
        differs, *wrote = (it & ~is_void for it in (differs, *wrote))
        return Window(start, want, got, old, error.where(differs, 0), differs, *wrote)

    def windows(self, expected: Source | None = None) -> Iterator[Window]:
        actual = self.actual()
        return (
            self.window(at, actual, expected or self.expected) for at in self.starts
        )
