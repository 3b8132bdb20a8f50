"""Leads a stepped replay through its steps. Stepper.cpp calls it after each launch."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any, TYPE_CHECKING

from . import Step
from ._nan import NanSearch
from ._step import Planned, unobserved, Watcher


if TYPE_CHECKING:
    from .._tracker import Tracker


class Driver:
    def __init__(self, tracker: Tracker) -> None:
        # The tracker's checker holds this object, in C++, where no cycle is found.
        self._tracker = weakref.ref(tracker)
        self._orders = threading.local()

    @property
    def tracker(self) -> Tracker:
        tracker = self._tracker()
        if tracker is None:
            raise RuntimeError("The graph was reset in the middle of its replay.")
        return tracker

    def names(self) -> dict[int, str]:
        inputs = (it for it in self.tracker.inputs(()) if it.name)
        return {use.address: it.name for it in inputs for use in it.uses}

    def plan(self) -> list[Planned]:
        steps = self.tracker.checker.stepper().steps()
        return [Planned(self.tracker, *it) for it in enumerate(steps)]

    def searches(self) -> list[Watcher]:
        return [NanSearch(self.names)] if "nan" in self.tracker.mode else []

    def drive(self, replay: int) -> bool:
        if (held := getattr(self._orders, "held", None)) is not None:
            held.append(replay)
            return True
        watchers = self.searches()
        for step in self.plan() if watchers else ():
            self._run(replay, step, watchers)
        return False

    def _run(self, replay: int, step: Planned, watchers: Sequence[Watcher]) -> bool:
        """Returns whether memory is as that step has left it."""
        stepper = step.tracker.checker.stepper()
        stepper.run_up_to(replay, step.position)
        is_alone = stepper.is_at(replay, step.position)
        with unobserved():
            for it in watchers if is_alone else ():
                it.before(step)
            stepper.run_up_to(replay, step.position + 1)
            is_alone = is_alone and stepper.is_at(replay, step.position + 1)
            for it in watchers if is_alone else ():
                it.after(step)
        return bool(is_alone)

    def watched(
        self, graph: Any, watchers: Sequence[Watcher]
    ) -> Generator[tuple[Planned, bool], None, None]:
        """One replay. The graph's own method begins it, since that may have hooks."""
        tracker, held = self.tracker, list[int]()
        try:
            try:
                self._orders.held = held
                graph.replay()
            finally:
                self._orders.held = None
            for step in self.plan() if held else ():
                if graph._tracker is not tracker:
                    raise RuntimeError("The graph was reset during its replay.")
                yield step, self._run(held[-1], step, watchers)
        finally:
            if held and graph._tracker is tracker:
                tracker.checker.stepper().finish(held[-1])

    def steps(self, graph: Any) -> Generator[Step, None, None]:
        searches = self.searches()
        with contextlib.closing(self.watched(graph, searches)) as replay:
            try:
                for step, is_alone in replay:
                    yield step.for_user(has_outputs=is_alone)
            except GeneratorExit:
                for _ in replay if searches and graph._tracker else ():
                    pass


class Steps(Iterator[Step]):
    """A loop over it ends the replay as it is left, even if the program keeps this."""

    def __init__(self, steps: Generator[Step, None, None]) -> None:
        self._steps, self.close = steps, steps.close

    def __next__(self) -> Step:
        return next(self._steps)

    def __iter__(self) -> Iterator[Step]:
        yield from self._steps
