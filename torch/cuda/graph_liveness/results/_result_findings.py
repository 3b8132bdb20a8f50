"""Turns the verdicts of `check_results` into findings and gaps."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Hashable
from typing import TYPE_CHECKING

import torch

from .._findings import ExternalInput, Finding, Frame, Holder, Stacks, Use
from .._native import native
from .._text import format_list
from . import KIND
from ._difference import Difference, format_layout, HINTS
from ._footprint import Footprint
from ._memory import Span
from ._rebinding import Variables
from ._repeats import Verdict
from ._subject import is_inexact, Subject
from ._tolerance import Judge


if TYPE_CHECKING:
    from .._tracker import Tracker


# Each costs an inspector a read at every step.
_MOST_EXPLAINED = 4


def calling_stacks() -> Stacks:
    frames = [
        Frame(it.f_code.co_filename, line, it.f_code.co_name)
        for it, line in traceback.walk_stack(None)
    ]
    return Stacks(tuple(reversed(frames)))


def _seems_to_write(use: Use) -> bool:
    is_in_place = use.op.endswith("_") and use.evidence != "copy-source"
    return is_in_place or use.evidence == "destination"


class Findings:
    def __init__(
        self, tracker: Tracker, footprint: Footprint, variables: Variables
    ) -> None:
        self._tracker, self._footprint, self._variables = tracker, footprint, variables
        self._differences: dict[Subject, Difference] = {}
        self._found: dict[Hashable, tuple[int, Finding]] = {}

    def describe(self, subject: Subject, judge: Judge, verdict: Verdict) -> None:
        """Call it while the tensor holds what the first replay left."""
        gross, fine = judge.limits(subject)
        limit = gross if verdict is Verdict.DIFFERENT else fine
        is_over = functools.partial(judge.is_over, subject, limit=limit)
        self._differences[subject] = Difference(subject, is_over)

    def note_shapes(self, path: str, got: torch.Tensor, want: torch.Tensor) -> None:
        problem = f"is {format_layout(got)}, and the reference's {format_layout(want)}"
        self._add(path, self._key_of(path), got, f"`results{path}`", "shape", problem)

    def note_nothing_compared(self) -> None:
        what = (
            "whether a replay is right: `results` is empty, and the reference changed"
        )
        self._gap("nothing-compared", f"{what} none of the graph's memory")

    def _gap(self, cause: str, what: str) -> None:
        self._tracker.checker.add_gap(cause, what)

    def elements(self, verdicts: dict[Subject, Verdict]) -> list[Span]:
        """The first that differs, in each of the first few tensors."""
        wrong = [it for it in verdicts if verdicts[it] is not Verdict.EQUAL]
        return [self._differences[it].first for it in wrong[:_MOST_EXPLAINED]]

    def conclude(
        self, verdicts: dict[Subject, Verdict], sentences: dict[Span, list[str]]
    ) -> list[tuple[int, Finding]]:
        unsteady, undecided = [], []
        # One tensor can be both a result and state, and as state it has its own name.
        as_state = {
            it.key
            for it, verdict in verdicts.items()
            if it.is_state and verdict is Verdict.DIFFERENT
        }
        for subject, verdict in verdicts.items():
            if verdict is Verdict.UNDECIDED:
                undecided.append(self._name(subject))
            elif verdict is Verdict.UNSTEADY and self._may_be_unsteady(subject):
                unsteady.append(self._name(subject))
            elif verdict is not Verdict.EQUAL and (
                subject.is_state or subject.key not in as_state
            ):
                self._add_difference(subject, verdict, sentences)
        for what in self._footprint.unsaved:
            self._gap("unsaved-memory", f"what the reference does to {what}")
        if unsteady:
            what = f"whether {format_list(unsteady)} is right, since replays disagree"
            self._gap("unsteady-state", what)
        if undecided:
            what = f"whether a small difference in {format_list(undecided)} is rounding"
            self._gap("small-difference", what)
        return [*self._found.values()]

    def _may_be_unsteady(self, subject: Subject) -> bool:
        """Atomics hand out slots in any order, and Adam magnifies their rounding."""
        is_integer = not is_inexact(subject.tensor.dtype)
        is_trained = subject.key in self._footprint.roles
        return is_trained or (is_integer and subject.path is None)

    def _add_difference(
        self, subject: Subject, verdict: Verdict, sentences: dict[Span, list[str]]
    ) -> None:
        difference, name = self._differences[subject], self._name(subject)
        cause, role = difference.cause(), self._footprint.roles.get(subject.key)
        if verdict is Verdict.UNSTEADY:
            cause = "unsteady"
        elif role and role.name == "grad":
            cause = "gradient"
        key = (
            subject.span.address if subject.path is None else self._key_of(subject.path)
        )
        problem = ". ".join(
            [difference.problem(name), *sentences.get(difference.first, ())]
        )
        self._add(subject.key, key, subject.tensor, name, cause, problem)

    @staticmethod
    def _key_of(path: str) -> int:
        """A function may give its results new addresses at each call."""
        return -abs(hash(path))

    def _add(
        self,
        identity: Hashable,
        key: int,
        tensor: torch.Tensor,
        name: str,
        cause: str,
        problem: str,
    ) -> None:
        span = Span.of(tensor)
        if found := self._footprint.input_at(span.address):
            # The report shows the first, and a write is nearer the fault than a read.
            uses = tuple(sorted(found.uses, key=lambda it: not _seems_to_write(it)))
        else:
            dtype = str(tensor.dtype).removeprefix("torch.")
            layout = dtype, tuple(tensor.shape)
            uses = (Use(span.address, "", "", "", *layout, self._capture, False),)
        what = ExternalInput(
            span.address, span.size, str(span.device), "none", True, name, uses
        )
        places = Stacks(), Holder(), self._call
        finding = Finding(KIND, cause, problem, HINTS[cause], what, *places, 0, None)
        self._found.setdefault(identity, (key, finding))

    @functools.cached_property
    def _capture(self) -> Stacks:
        return self._tracker.info().stacks

    @functools.cached_property
    def _call(self) -> Stacks:
        return calling_stacks()

    @functools.cached_property
    def _by_address(self) -> dict[int, list[torch.Tensor]]:
        found: dict[int, list[torch.Tensor]] = {}
        for it in self._variables.tensors:
            found.setdefault(native().data_address(it), []).append(it)
        return found

    def _name_at(self, address: int, shape: torch.Size) -> str:
        found = self._footprint.input_at(address)
        if found and found.name and found.address == address:
            return found.name
        alike = (it for it in self._by_address.get(address, ()) if it.shape == shape)
        return next(filter(None, map(self._variables.name_of, alike)), "")

    def _name(self, subject: Subject) -> str:
        address, shape = subject.key
        role = self._footprint.roles.get(subject.key)
        if role and (weight := self._name_at(role.weight, shape)):
            return f"`{weight}`" if role.name == "weight" else f"`{weight}.{role.name}`"
        if subject.path is not None:
            return f"`results{subject.path}`"
        name = self._name_at(address, shape)
        return f"`{name}`" if name else f"the tensor at {address:#x}"
