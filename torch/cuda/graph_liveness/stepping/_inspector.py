"""Tells `check_results` which op went wrong. See its Inspector."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TYPE_CHECKING

import torch

from .._native import native
from ..results import _inspector
from ..results._memory import merged, readable, save, Saved, Span
from ..results._subject import is_in
from ._bits import bits_of, can_be_nan, real
from ._step import Planned, unobserved, Watcher


if TYPE_CHECKING:
    from ._driver import Driver

# The copies of the reference's outputs may take this much of the free memory.
_SHARE = 0.25
# Atomic sums move a float of 32 bits by this many steps, at its tensor's largest value.
_LAST_BITS = 64
# With all bits set, a float of any type is a NaN.
_POISON = -1


class _Poison(Watcher):
    """What lives on may be an input that the program fills, unless it is a result."""

    def __init__(self, results: Sequence[Span]) -> None:
        self._results = results

    def blocks(self, step: Planned) -> Iterator[Span]:
        for address, size, device, has_died in step.plan.births():
            block = Span(address, size, device)
            yield from [block] if has_died else filter(block.holds, self._results)

    def before(self, step: Planned) -> None:
        for address, size, device in self.blocks(step):
            with torch.cuda.device(device):
                native().set_all_bits(address, size)
                torch.cuda.current_stream().synchronize()


def _pair_up(ours: list[Any], theirs: list[Any]) -> list[int | None]:
    """Where each of our first ops stands among theirs, or None if that is not sure.

    The eager path may run more ops, as to load its inputs.
    """

    def earliest(wanted: list[Any], given: list[Any]) -> list[int]:
        rest = iter(enumerate(given))
        found = (next((i for i, it in rest if it == op), None) for op in wanted)
        return [it for it in found if it is not None]

    first = earliest(ours, theirs)
    if len(first) == len(ours):
        last = [len(theirs) - 1 - it for it in earliest(ours[::-1], theirs[::-1])]
        return [a if a == b else None for a, b in zip(first, reversed(last))]
    same = [a == b for a, b in zip(ours, theirs)] + [False]
    return [*range(same.index(False))]


def _differs(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.dtype != expected.dtype:
        return True
    actual, expected = readable(real(actual)), readable(real(expected))
    unequal = bits_of(actual) != bits_of(expected)
    # An op need not write all of its outputs.
    unequal &= bits_of(actual) != _POISON
    if not unequal.any() or not can_be_nan(actual):
        return bool(unequal.any())
    kind = torch.finfo(actual.dtype)
    size = expected.double().nan_to_num(0, 0, 0).abs().max().item()
    limit = size * kind.eps * (_LAST_BITS if kind.bits > 16 else 1)
    got, want = actual[unequal].double(), expected[unequal].double()
    return not got.isclose(want, rtol=0, atol=limit, equal_nan=True).all()


class _FirstDifference(Watcher):
    def __init__(self, ours: list[Any], theirs: list[Any]) -> None:
        pairs = _pair_up([it[1:] for it in ours], [it[:2] for it in theirs])
        self._copies = {
            op[0]: theirs[it][2] for op, it in zip(ours, pairs) if it is not None
        }
        self._unpaired = {it[0] for it in ours[len(pairs) :]} if pairs else set()
        self._has_skipped = False
        self._last_equal: Planned | None = None
        self._first: Planned | None = None

    def after(self, step: Planned) -> None:
        if self._first:
            return
        if step.plan.op in self._unpaired:
            self._first = step
        views, copies = step.plan.outputs, self._copies.get(step.plan.op, ())
        verdicts = []
        for view, copy in zip(views, copies) if step.plan.ends_op else ():
            self._has_skipped |= copy is None
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                verdicts += [] if copy is None else [_differs(view.tensor(), copy)]
        if any(verdicts):
            self._first = step
        elif verdicts:
            self._last_equal = step

    def sentences(self, driver: Driver) -> list[str]:
        if self._first is None:
            return []
        names = driver.names()
        first = self._first.describe(names)
        if self._first.plan.op in self._unpaired:
            return [f"The reference runs other ops from {first} on"]
        among = ", of those that were small enough to keep," * self._has_skipped
        found = [f"The first op{among} whose output differs is {first}"]
        if self._last_equal:
            found += [
                f"The last that agrees is {self._last_equal.describe(names)}",
                "Look also between the two, for a kernel outside ATen that differs or "
                "that the graph lacks",
            ]
        return found


def _holds(view: Any, element: Span) -> bool:
    tensor = view.tensor()
    address = torch.tensor(element.address, device="cpu")
    return Span.of(tensor).holds(element) and bool(is_in(address, tensor))


class _Writers(Watcher):
    def __init__(self, elements: Sequence[Span]) -> None:
        self._values = dict.fromkeys(elements, b"")
        self.found: dict[Span, Planned] = {}

    @staticmethod
    def _read(element: Span) -> bytes:
        return bytes(element.bytes().tolist())

    def before(self, step: Planned) -> None:
        self._values = {it: self._read(it) for it in self._values}

    def after(self, step: Planned) -> None:
        for element, old in self._values.items():
            is_its_own = any(
                it.is_fresh and _holds(it, element) for it in step.plan.outputs
            )
            if is_its_own or self._read(element) != old:
                self.found[element] = step


class Inspector(_inspector.Inspector):
    def __init__(self, driver: Driver, graph: Any) -> None:
        super().__init__(graph)
        self._driver = driver
        self._first: list[str] = []
        self._eager: list[Any] = []
        self._unpoisoned: list[Saved] | None = None

    @contextlib.contextmanager
    def watching_reference(self) -> Iterator[None]:
        free = torch.cuda.mem_get_info(self._driver.tracker.stream.device)[0]
        is_open = native().open_eager_log(int(free * _SHARE))
        try:
            yield
        finally:
            self._eager = native().close_eager_log() if is_open else []

    def _replay(self, watchers: list[Watcher]) -> None:
        for _ in self._driver.watched(self._graph, watchers):
            pass

    def replay(self, results: Sequence[Span]) -> None:
        watchers: list[Watcher] = [poison := _Poison(results)]
        if self._unpoisoned is None:
            blocks = (it for step in self._driver.plan() for it in poison.blocks(step))
            self._unpoisoned = []
            with contextlib.suppress(torch.cuda.OutOfMemoryError), unobserved():
                self._unpoisoned = save(merged(blocks))
        if eager := self._eager:
            ours = self._driver.tracker.checker.outermost_ops()
            watchers.append(first := _FirstDifference(ours, eager))
        self._eager = []
        self._replay(watchers)
        if eager:
            self._first = first.sentences(self._driver)

    def explain(
        self, elements: Sequence[Span], rewind: Callable[[], None] | None
    ) -> dict[Span, list[str]]:
        writers = _Writers(elements)
        if rewind:
            with unobserved():
                for it in self._unpoisoned or ():
                    it.put_back()
            rewind()
            self._replay([writers] if elements else self._driver.searches())
        for step in () if rewind or not elements else self._driver.plan():
            views = step.plan.outputs
            held = [it for it in elements if any(_holds(view, it) for view in views)]
            writers.found.update(dict.fromkeys(held, step))
        verb = "was written by" if rewind else "lies in an output of"
        names = self._driver.names() if elements else {}
        found = {it: [*self._first] for it in elements}
        for element, step in writers.found.items():
            writer = step.describe(names)
            found[element].insert(0, f"The first differing element {verb} {writer}")
        return found
