"""One step of a graph's plan, and what may watch it run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, TYPE_CHECKING

import torch

from .._findings import Use
from .._frames import format_place
from .._text import format_list, short_symbol
from . import Step


if TYPE_CHECKING:
    from .._tracker import Tracker


class Planned:
    def __init__(self, tracker: Tracker, position: int, plan: Any) -> None:
        """`plan` is a ReplayStep of Plan.h."""
        self.tracker, self.position, self.plan = tracker, position, plan

    @functools.cached_property
    def uses(self) -> tuple[Use, ...]:
        """One for each kernel, and at least one."""
        uses: tuple[Use, ...] = self.tracker.checker.uses_of(self.plan)
        return uses

    @property
    def name(self) -> str:
        other = "the graph" if self.plan.is_whole() else "a copy or fill"
        return self.uses[0].op or short_symbol(self.uses[0].kernel) or other

    def describe(self, names: Mapping[int, str]) -> str:
        """One line can run many such ops, so it gives a number and named tensors."""
        named = (names.get(it.address) for it in self.plan.inputs + self.plan.outputs)
        tensors = format_list([f"`{it}`" for it in dict.fromkeys(named) if it])
        place = format_place(self.uses[0].stacks.python)
        parts = {" on ": tensors, " in ": self.plan.backward, ", at ": place}
        rest = "".join(word + part for word, part in parts.items() if part)
        return f"step {self.position + 1}, {self.name}{rest}"

    def for_user(self, has_outputs: bool) -> Step:
        kernels = tuple(it.kernel for it in self.uses if it.kernel)
        outputs = tuple(it.tensor() for it in self.plan.outputs if has_outputs)
        return Step(self.name, kernels, self.uses[0].stacks, outputs)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """The program's modes have no say in a watcher's own ops."""
    complaints = torch._C._cuda_get_sync_debug_mode()
    try:
        if complaints:
            torch._C._cuda_set_sync_debug_mode(0)
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch.no_grad(),
        ):
            yield
    finally:
        if complaints:
            torch._C._cuda_set_sync_debug_mode(complaints)


class Watcher:
    """Hears of each step of one replay that runs alone."""

    def before(self, step: Planned) -> None:
        pass

    def after(self, step: Planned) -> None:
        pass
