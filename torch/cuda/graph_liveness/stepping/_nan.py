"""Finds the first step of a replay that writes a NaN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._findings import ExternalInput, Finding, Holder, Stacks
from .._text import format_list
from ..results._difference import format_layout, Place
from ..results._memory import readable
from ..results._result_findings import calling_stacks
from ._bits import (
    bits_of,
    can_be_nan,
    default_nan,
    has_nan,
    mark_for,
    real,
    set_bits,
    widened,
)
from ._step import Planned, Watcher


_HINTS = {
    "made": (
        "No input of this op held a NaN. Look for a division by zero, a logarithm or "
        "root of a negative number, an overflow, or a row that is masked in full. "
        "Lanes of padding need harmless values too."
    ),
    "passed-on": (
        "No earlier op of this replay was seen to write that NaN. Look at what the "
        "program puts into that input, and for memory from torch.empty() that nothing "
        "has filled."
    ),
}


class _Output:
    """Unwritten memory holds NaNs by chance, and from the last replay."""

    def __init__(self, view: Any, tensor: torch.Tensor) -> None:
        self.view, self.tensor = view, tensor
        self._before, self.has_kept_nan = None, False
        if has_nan(tensor):
            self._before = readable(real(tensor)).clone()
            self._was_nan = widened(self._before).isnan()
            if view.is_fresh:
                marked = bits_of(self._before).masked_fill(
                    self._was_nan, mark_for(tensor)
                )
                set_bits(real(tensor), marked)

    def had_nan(self) -> bool:
        return self._before is not None and not self.view.is_fresh

    def written_nans(self, has_blank_fill: bool) -> torch.Tensor | None:
        """Call it once, after the step. It takes the marks away."""
        if not has_nan(self.tensor):
            return None
        now = readable(real(self.tensor))
        written = widened(now).isnan()
        if self._before is not None:
            old, new = bits_of(self._before), bits_of(now)
            left = mark_for(now) if self.view.is_fresh else old
            untouched = self._was_nan & (new == left)
            written &= ~untouched
            if self.view.is_fresh:
                set_bits(real(self.tensor), old.where(untouched, new))
            else:
                self.has_kept_nan = bool(untouched.any())
        if has_blank_fill:
            written &= bits_of(now) != default_nan(now.dtype).item()
        if not written.any():
            return None
        return written.any(-1) if self.tensor.is_complex() else written


def _floats(views: list[Any]) -> list[tuple[Any, torch.Tensor]]:
    pairs = ((it, it.tensor()) for it in views)
    return [(view, tensor) for view, tensor in pairs if can_be_nan(tensor)]


class NanSearch(Watcher):
    def __init__(self, names: Callable[[], dict[int, str]]) -> None:
        self._names, self._has_found = names, False
        self._outputs: list[_Output] = []

    def before(self, step: Planned) -> None:
        self._outputs, views = [], step.plan.outputs
        if not all(it.is_typed for it in views):
            self._gap(step, "memory whose dtype is not known")
        try:
            for view, tensor in _floats(views):
                self._outputs.append(_Output(view, tensor))
        except torch.cuda.OutOfMemoryError:
            self._gap(step, "a tensor that is too large to copy")

    @staticmethod
    def _gap(step: Planned, what: str) -> None:
        text = f"the NaNs that {step.name} writes to {what}"
        step.tracker.checker.add_gap("unsearched-memory", text)

    def after(self, step: Planned) -> None:
        try:
            found = [
                (it, it.written_nans(step.plan.has_blank_fill)) for it in self._outputs
            ]
            written = [(it, nans) for it, nans in found if nans is not None]
            sources = self._sources(step) if written else []
        except torch.cuda.OutOfMemoryError:
            return self._gap(step, "a tensor that is too large to copy")
        is_atens = step.name.startswith("aten::")
        if any(it.has_kept_nan for it in self._outputs) and not (
            is_atens or written or self._has_found
        ):
            self._gap(step, "places that hold a NaN already, as from the warm-up")
        # If the first was excused, so are the ops that pass it on.
        if written and not (self._has_found and sources):
            self._has_found = True
            self._report(step, *written[0], sources)

    def _sources(self, step: Planned) -> list[tuple[Any, torch.Tensor]]:
        """The inputs that held a NaN before the step."""
        outputs = {it.view.address: it for it in self._outputs}
        return [
            (view, tensor)
            for view, tensor in _floats(step.plan.inputs or step.plan.outputs)
            if (it.had_nan() if (it := outputs.get(view.address)) else has_nan(tensor))
        ]

    def _report(
        self,
        step: Planned,
        output: _Output,
        nans: torch.Tensor,
        sources: list[tuple[Any, torch.Tensor]],
    ) -> None:
        names, tensor = self._names(), output.tensor

        def describe(view: Any, tensor: torch.Tensor) -> str:
            name = f"`{names[view.address]}` " if view.address in names else ""
            argument = f"{view.argument}=" if view.argument else ""
            return argument + name + format_layout(tensor)

        place, backward = Place(tensor.shape), step.plan.backward
        place.add(nans.nonzero().unbind(1) if nans.dim() else [], int(nans.sum()))
        held = format_list([*dict.fromkeys(describe(*it) for it in sources)])
        sentences = [
            f"{f'in {backward} ' if backward else ''}wrote NaN to {place.count} of "
            f"{tensor.numel()} element(s)",
            "They are in " + place.describe(describe(output.view, tensor)),
            f"An input already held NaN: {held}" if held else "No input held NaN",
        ]
        cause, tracker = "passed-on" if held else "made", step.tracker
        what = ExternalInput(
            0, 0, str(tensor.device), "none", True, step.name, step.uses[-1:]
        )
        places = Stacks(), Holder(), calling_stacks()
        problem, hint = ". ".join(sentences), _HINTS[cause]
        finding = Finding("first-nan", cause, problem, hint, what, *places, 0, None)
        raises = "warn" not in tracker.mode
        tracker.reporter.report([(step.position, finding)], tracker.info(), raises)
