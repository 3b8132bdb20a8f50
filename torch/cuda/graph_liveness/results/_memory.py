"""Saves memory by its address, notes how it has changed, and puts it back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from .._text import format_size


CHUNK = 16 << 20
_CPU = torch.device("cpu")
# The rest of a device's free memory is left to the reference and the comparison.
_DEVICE_SHARE = 0.5
_HEADROOM = 1 << 30
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)


class Span(NamedTuple):
    address: int
    size: int
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Span:
        """From the tensor's first byte to its last."""
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
        size = (last + 1) * tensor.itemsize if tensor.numel() else 0
        return Span(tensor.data_ptr(), size, tensor.device)

    @property
    def end(self) -> int:
        return self.address + self.size

    def holds(self, other: Span) -> bool:
        return self.address <= other.address and other.end <= self.end

    def bytes(self) -> torch.Tensor:
        """It does not own the memory, and a write to it raises no tensor's version."""
        storage = torch._C._construct_storage_from_data_pointer(
            self.address, self.device, self.size
        )
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)


@functools.cache
def work_device(device: torch.device) -> torch.device:
    """Where that device's values are compared. A simulated one only copies."""
    probe = torch.ones(1, dtype=torch.int32, device=_CPU).to(device)
    return device if probe.neg_().item() == -1 else _CPU


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, on a device that can compute with them."""
    if work_device(tensor.device) == tensor.device or not tensor.numel():
        return tensor.to(work_device(tensor.device))
    copy = Span.of(tensor).bytes().cpu().view(tensor.dtype)
    return copy.as_strided(tensor.shape, tensor.stride())


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    if len(first) % 8 == first.data_ptr() % 8 == second.data_ptr() % 8 == 0:
        with contextlib.suppress(RuntimeError):  # Its storage begins at an odd place.
            first, second = first.view(torch.int64), second.view(torch.int64)
    return torch.equal(first, second)


def _figure(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def _free_on_host() -> float:
    """Linux grants any allocation, and ends the process once that is filled."""
    free, root = [float("inf")], Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError):
        free.append(_figure(Path("/proc/meminfo"), "MemAvailable:") << 10)
    for limit, used, details, droppable in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):
            left = int((root / limit).read_text()) - int((root / used).read_text())
            free.append(left + _figure(root / details, droppable))
    return min(free)


def _no_room(size: int) -> RuntimeError:
    return torch.cuda.OutOfMemoryError(
        f"A copy of {format_size(size)} of the graph's memory fits neither on the GPU "
        "nor on the host. The program's state is as before the call. Check a smaller "
        "configuration, such as one with a smaller cache."
    )


def _copies_on_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    size = sum(it.nbytes for it in tensors)
    if size and size > _free_on_host():
        raise _no_room(size)
    try:
        # zeros() maps the pages on all cores, and the copy would on one.
        copies = [torch.zeros(it.shape, dtype=it.dtype, device=_CPU) for it in tensors]
    except RuntimeError:
        raise _no_room(size) from None
    sources = (it if it.is_contiguous() else readable(it) for it in tensors)
    return [copy.copy_(source) for copy, source in zip(copies, sources)]


def _fits_on(device: torch.device, size: int) -> bool:
    def fits() -> bool:
        return size <= (torch.cuda.mem_get_info(device)[0] - _HEADROOM) * _DEVICE_SHARE

    if work_device(device).type != "cuda":
        return False
    if not fits():
        torch.cuda.empty_cache()
    return fits()


def copies_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Contiguous ones. A device keeps those of its tensors if all of them fit."""
    copies: dict[int, torch.Tensor] = {}
    for device in {it.device for it in tensors}:
        its = {i: it for i, it in enumerate(tensors) if it.device == device}
        if _fits_on(device, size := sum(it.nbytes for it in its.values())):
            # The process may have a limit of its own, which the driver does not know.
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                form = torch.contiguous_format
                made = {i: it.clone(memory_format=form) for i, it in its.items()}
                torch.empty(min(size, _HEADROOM), dtype=torch.uint8, device=device)
                copies |= made
            made = {}
    rest = {i: it for i, it in enumerate(tensors) if i not in copies}
    copies.update(zip(rest, _copies_on_host([*rest.values()])))
    return [copies[i] for i in range(len(tensors))]


class _Change(NamedTuple):
    """One chunk's new words and their positions, or else all of its bytes."""

    values: torch.Tensor
    positions: torch.Tensor | None = None

    @staticmethod
    def of(then: torch.Tensor, now: torch.Tensor) -> _Change:
        # A step writes a few rows all over a cache, which need not be copied twice.
        if len(now) == CHUNK:
            then, now = then.view(torch.int64), now.clone().view(torch.int64)
            positions = (then != now).nonzero()[:, 0]
            if len(positions) < len(now) // 8:
                return _Change(now[positions], positions)
        return _Change(now.view(torch.uint8))

    def read(self, then: torch.Tensor, part: slice, to: torch.device) -> torch.Tensor:
        """A part of the new chunk, given the old one."""
        if self.positions is None:
            return self.values[part].to(to)
        first, last = part.start // 8, -(-min(part.stop, len(then)) // 8)
        words = then[first * 8 : last * 8].to(to, copy=True).view(torch.int64)
        inside = (self.positions >= first) & (self.positions < last)
        words[(self.positions[inside] - first).to(to)] = self.values[inside].to(to)
        return words.view(torch.uint8)[part.start - first * 8 : part.stop - first * 8]


class Saved:
    """What one span held at one moment: a copy, and the chunks that differ from it."""

    def __init__(
        self, span: Span, copy: torch.Tensor, changes: dict[int, _Change]
    ) -> None:
        self.span, self._copy, self.changes = span, copy, changes
        self._device = work_device(span.device)

    def read(self, start: int, stop: int) -> torch.Tensor:
        parts = []
        for at in range(start - start % CHUNK, stop, CHUNK):
            part = slice(max(start - at, 0), stop - at)
            chunk = self._copy[at : at + CHUNK]
            if change := self.changes.get(at):
                parts.append(change.read(chunk, part, self._device))
            else:
                parts.append(chunk[part].to(self._device))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _differing(self) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        live = self.span.bytes()
        for at in range(0, self.span.size, CHUNK):
            then = self.read(at, min(at + CHUNK, self.span.size))
            now = live[at : at + CHUNK].to(self._device)
            if not same_bytes(then, now):
                yield at, then, now

    def now(self) -> Saved:
        """What the span holds now. Call it on the first copy."""
        changes = {}
        for at, then, now in self._differing():
            values, positions = _Change.of(then, now)
            kept = [values] if positions is None else [values, positions]
            changes[at] = _Change(*self._keep(kept))
        return Saved(self.span, self._copy, changes)

    def _keep(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._copy.device != self._device:
            return _copies_on_host(tensors)
        # Asking the driver for room takes longer than a small copy.
        if tensors[0].nbytes < CHUNK:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                return [it.clone() for it in tensors]
        return copies_of(tensors)

    def put_back(self, chunks: Iterable[int] | None = None) -> None:
        """With no changes it needs no memory, so it works after any error."""
        live = self.span.bytes()
        for at in range(0, self.span.size, CHUNK) if chunks is None else chunks:
            chunk = self._copy[at : at + CHUNK]
            if at in self.changes:
                chunk = self.read(at, at + len(chunk))
            live[at : at + CHUNK].copy_(chunk)


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order of address, with those that overlap made one."""
    found: list[Span] = []
    for span in sorted((it for it in spans if it.size), key=lambda it: it.address):
        if found and span.address < (last := found[-1]).end:
            found[-1] = last._replace(size=max(last.end, span.end) - last.address)
        else:
            found.append(span)
    return found


def save(spans: list[Span]) -> list[Saved]:
    copies = copies_of([it.bytes() for it in spans])
    return [Saved(span, copy, {}) for span, copy in zip(spans, copies)]


def wait_for(devices: Iterable[torch.device]) -> None:
    for device in devices:
        torch.cuda.synchronize(device)


class Generators:
    """The state of the CPU's generator, of those of some devices, and of any others."""

    def __init__(
        self, devices: Iterable[torch.device], others: Iterable[torch.Generator] = ()
    ) -> None:
        on_cuda = [torch.cuda.default_generators[it.index] for it in devices]
        # Through the generator itself, a change makes cuDNN drop its RNN state.
        handles = [it.graphsafe_get_state() for it in (*on_cuda, *others)]
        self._states = [
            (it, it.get_state()) for it in (torch.default_generator, *handles)
        ]

    def put_back(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)
