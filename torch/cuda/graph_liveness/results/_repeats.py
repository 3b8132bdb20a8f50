"""Replays again from the same state, to tell a graph's own noise from a fault."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ._memory import copies_of
from ._subject import flat, from_copy, Source, Subject, WINDOW
from ._tolerance import Judge


_REPEATS = 3
# The reference is one more sample, and may lie further out than these few.
_SPREAD = 4
# The share of its old value from which a tensor counts as one that is added to.
_KEPT = 0.95


class Verdict(enum.Enum):
    EQUAL = enum.auto()
    DIFFERENT = enum.auto()
    # Replays disagree too much to be compared with anything.
    UNSTEADY = enum.auto()
    # Either the step's change is wrong, or the step overwrites it and it is rounding.
    UNDECIDED = enum.auto()


class Runs(NamedTuple):
    # Puts back the state from before the call.
    rewind: Callable[[], None]
    replay: Callable[[], None]
    # For a tensor of the state, what the first replay left there.
    first: Callable[[Subject], Source]


def first_verdict(judge: Judge, subject: Subject) -> Verdict:
    if not subject.differing or not (error := judge.measure(subject).error):
        return Verdict.EQUAL
    gross, fine = judge.limits(subject)
    if error > gross:
        return Verdict.DIFFERENT
    return Verdict.UNDECIDED if error > fine else Verdict.EQUAL


def _drifts(distances: list[float]) -> bool:
    """Each replay adds the same to memory that nothing clears."""
    first = distances[0]
    return all(abs(it - n * first) < it / 10 for n, it in enumerate(distances, 1))


def _with_noise(
    judge: Judge, subject: Subject, verdict: Verdict, distances: list[float]
) -> Verdict:
    error, size, _ = judge.measure(subject)
    noise = max(distances)
    if _drifts(distances) or not error <= _SPREAD * noise + judge.limits(subject).fine:
        return verdict
    is_rounding = noise <= 2 * math.sqrt(judge.share(subject)) * size
    return Verdict.EQUAL if is_rounding else Verdict.UNSTEADY


def _start_from_reference(subject: Subject) -> None:
    live = flat(subject.tensor, subject.order)
    for at in subject.starts:
        stop = min(at + WINDOW, len(live))
        live.data[at:stop].copy_(subject.expected(at, stop))


def _share_kept(subject: Subject, first: Source) -> float:
    """How much of the reference's change, made before the last replay, outlasted it."""
    kept = whole = 0.0
    for it in subject.windows():
        change = it.expected - it.before
        moved = it.actual - subject.window(it.start, first, first).actual
        kept += torch.nansum((moved * change.conj()).real).item()
        whole += torch.nansum(change.abs().square()).item()
    return kept / whole if whole else 1.0


def settle(judge: Judge, verdicts: dict[Subject, Verdict], runs: Runs) -> None:
    """Revises the verdicts, none of which is EQUAL yet."""
    results = [it for it in verdicts if not it.is_state]
    copies = copies_of([flat(it.tensor, it.order) for it in results])
    first = {it: runs.first(it) for it in verdicts if it.is_state}
    first.update(zip(results, map(from_copy, copies)))
    distances: dict[Subject, list[float]] = {it: [] for it in verdicts}
    for _ in range(_REPEATS):
        runs.rewind()
        runs.replay()
        for subject, found in distances.items():
            found.append(judge.distance(subject, first[subject]))
    for subject, found in distances.items():
        verdicts[subject] = _with_noise(judge, subject, verdicts[subject], found)

    if undecided := [it for it in verdicts if verdicts[it] is Verdict.UNDECIDED]:
        runs.rewind()
        for subject in undecided:
            _start_from_reference(subject)
        runs.replay()
        for subject in undecided:
            is_overwritten = _share_kept(subject, first[subject]) < _KEPT
            verdicts[subject] = Verdict.EQUAL if is_overwritten else Verdict.DIFFERENT
