"""`check_results`: runs the eager path and a replay from one state."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._graphs import Graph, tracker_of
from ..names import owners_of
from ..names._tables import plain_tensors
from ._footprint import can_read_outputs, Footprint, Index
from ._inspector import Inspector
from ._memory import copies_of, Generators, save, Saved, Span, wait_for
from ._nesting import leaves, paired
from ._rebinding import Variables
from ._repeats import first_verdict, Runs, settle, Verdict
from ._result_findings import Findings
from ._subject import (
    flat,
    from_copy,
    from_saved,
    is_dense,
    memory_order,
    plain,
    Source,
    Subject,
)
from ._tolerance import coarsest_share, Judge


_Tensors = dict[str, torch.Tensor]


def check_results(
    self: Graph,
    reference: Callable[[], object],
    results: object,
    ignore: object,
    rtol: float | None,
    atol: float | None,
) -> None:
    tracker = tracker_of(self)
    if not callable(reference):
        raise TypeError(
            f"The reference is a callable, but got {type(reference).__name__}."
        )
    given, ignored = _tolerance(rtol, atol), _views(ignore)
    if not tracker.checker.is_captured() or torch.cuda.is_current_stream_capturing():
        raise RuntimeError("check_results() cannot be called during a capture.")
    if tracker.checker.is_blind():
        tracker.check(())
    findings = _Comparison(self, reference, results, ignored).run(given)
    if findings:
        tracker.reporter.report(findings, tracker.info(), raises=True)


def _tolerance(rtol: Any, atol: Any) -> tuple[float, float] | None:
    if rtol is None and atol is None:
        return None
    for name, value in {"rtol": rtol, "atol": atol}.items():
        if value is None:
            continue
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise TypeError(f"{name} is a number, but got {type(value).__name__}.")
        if not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be finite and not negative, but is {value}.")
    return float(rtol or 0), float(atol or 0)


def _views(ignore: object) -> list[torch.Tensor]:
    if ignore is None:
        return []
    if isinstance(ignore, torch.Tensor):
        return [it.detach() for it, _ in plain_tensors(ignore, "") if it.numel()]
    if not isinstance(ignore, (list, tuple, set, dict, Iterator)):
        raise TypeError(
            f"`ignore` takes views such as cache[0], but got {type(ignore).__name__}."
        )
    parts = ignore.values() if isinstance(ignore, dict) else ignore
    return [view for it in parts for view in _views(it)]


def _plain(found: _Tensors, source: str) -> _Tensors:
    for path, it in found.items():
        is_freed = it.layout == torch.strided and not it.untyped_storage().nbytes()
        if it.device.type not in ("cpu", "cuda") or (is_freed and it.numel()):
            raise ValueError(f"The tensor {source}{path} has no memory to compare.")
    return {path: plain(it) for path, it in found.items()}


def _reader(results: Any) -> Callable[[], _Tensors]:
    if callable(results) and not isinstance(results, torch.nn.Module):
        return lambda: _plain(leaves(results()), "results()")
    if isinstance(results, (str, bytes, set, numbers.Number, torch.nn.Module)):
        raise TypeError(
            "`results` holds tensors, or is a function that returns them, but got "
            f"{type(results).__name__}."
        )
    found = leaves(results)
    return lambda: _plain(found, "results")


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """The program's modes and subclasses have no say in the checker's own ops."""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        yield


class _Comparison:
    def __init__(
        self,
        graph: Any,
        reference: Callable[[], object],
        results: object,
        ignored: Sequence[torch.Tensor],
    ) -> None:
        self._graph, self._tracker = graph, tracker_of(graph)
        self._reference, self._ignored = reference, ignored
        self._read = _reader(results)
        self._inspector = self._tracker.notes.get("inspector", Inspector)(graph)
        self._others = self._tracker.checker.generators()
        generators = Generators([self._tracker.stream.device], self._others)
        self._has_read = can_read_outputs() or not callable(results)
        # It keeps their memory from being given to another tensor.
        self._results_before = self._read() if self._has_read else {}
        generators.put_back()
        self._variables = Variables(reference, results, *owners_of(self._tracker))
        with _unobserved():
            self._footprint = Footprint(
                graph, self._variables, self._results_before.values()
            )
            # The copies could be given a dead input's memory, which a replay writes.
            if self._footprint.has_dead_input:
                self._tracker.check(())
            self._wait()
            self._before = {it.span: it for it in save(self._footprint.spans)}
        self._index = Index(self._footprint.spans)
        self._generators = Generators(self._footprint.devices, self._others)
        self._findings = Findings(self._tracker, self._footprint, self._variables)
        # What the reference has left: by span, by path and by the tensor it replaced.
        self._changed: list[Saved] = []
        self._returned: _Tensors = {}
        self._replaced: list[tuple[torch.Tensor, torch.Tensor]] = []

    def _wait(self) -> None:
        wait_for(self._footprint.devices)

    def run(self, given: tuple[float, float] | None) -> list[Any]:
        try:
            self._run_reference()
        except BaseException:
            self._variables.restore(lambda _: True, self._footprint.holds)
            self._forget_freed()
            self._rewind()
            raise
        results = self._replay()
        with _unobserved():
            subjects = self._subjects(results)
            share = coarsest_share(self._footprint.inputs)
            judge = Judge(subjects, self._footprint.roles, share, given)
            verdicts: dict[Subject, Verdict] = {
                it: verdict
                for it in subjects
                if (verdict := first_verdict(judge, it)) is not Verdict.EQUAL
            }
            for subject, verdict in verdicts.items():
                self._findings.describe(subject, judge, verdict)
        if verdicts and not given and self._can_repeat():
            self._repeat(judge, verdicts)
        if not results and not subjects:
            self._findings.note_nothing_compared()
        rewind = self._rewind if self._can_repeat() else None
        sentences = self._inspector.explain(self._findings.elements(verdicts), rewind)
        self._wait()
        return self._findings.conclude(verdicts, sentences)

    def _replay(self) -> _Tensors:
        self._inspector.replay(
            [Span.of(it) for it in self._results_before.values() if is_dense(it)]
        )
        self._wait()
        return self._read()

    def _run_reference(self) -> None:
        with self._inspector.watching_reference():
            outcome = self._reference()
        returned = _plain(leaves(outcome), "reference()")
        if self._has_read:
            returned = paired(self._results_before, returned)
        self._wait()
        with _unobserved():
            pairs = [
                (plain(old), plain(new))
                for outer in self._variables.rebound()
                for (old, _), (new, _) in zip(*(plain_tensors(it, "") for it in outer))
                if old.shape == new.shape and old.layout == new.layout == torch.strided
                if new.device == old.device and self._footprint.is_own(old)
            ]
            copies = copies_of([*returned.values(), *(new for _, new in pairs)])
            self._returned = dict(zip(returned, copies))
            self._replaced = [*zip((old for old, _ in pairs), copies[len(returned) :])]
            self._variables.put_back(self._footprint.holds)
            self._forget_freed()
            now = (it.now() for it in self._before.values())
            self._changed = [it for it in now if it.changes]
            for it in self._changed:
                self._before[it.span].put_back(it.changes)
        self._generators.put_back()
        self._wait()

    def _forget_freed(self) -> None:
        for span in self._footprint.freed():
            self._before.pop(span, None)

    def _rewind(self) -> None:
        self._wait()
        with _unobserved():
            for it in self._before.values():
                it.put_back()
        self._generators.put_back()
        self._wait()

    def _saved_for(self, tensor: torch.Tensor) -> Saved | None:
        span = self._index.find(tensor.data_ptr())
        if span and span.holds(Span.of(tensor)) and is_dense(tensor):
            return self._before.get(span)
        return None

    def _subject(self, tensor: torch.Tensor, expected: torch.Tensor) -> Subject:
        saved = self._saved_for(tensor)
        before = from_saved(saved, tensor) if saved else None
        source = from_copy(flat(expected, memory_order(tensor)))
        return Subject(tensor, source, before, self._ignored)

    def _subjects(self, results: _Tensors) -> list[Subject]:
        subjects = []
        for path, expected in paired(results, self._returned).items():
            if results[path].shape != expected.shape:
                self._findings.note_shapes(path, results[path], expected)
            else:
                subjects.append(self._subject(results[path], expected))
                subjects[-1].path = path
        tensors = self._footprint.tensors_in([it.span for it in self._changed])
        for saved in self._changed:
            for it in self._footprint.cover(saved.span, tensors[saved.span]):
                before = from_saved(self._before[saved.span], it)
                subject = Subject(it, from_saved(saved, it), before, self._ignored)
                subject.is_state = True
                subjects.append(subject)
        subjects += [self._subject(old, new) for old, new in self._replaced]
        return [it for it in subjects if it.tensor.numel()]

    def _can_repeat(self) -> bool:
        """A rank that replayed more often than the others would wait for good."""
        distributed = torch.distributed
        is_job = distributed.is_available() and distributed.is_initialized()
        is_alone = not is_job or distributed.get_world_size() == 1
        return is_alone and self._footprint.is_repeatable

    def _repeat(self, judge: Judge, verdicts: dict[Subject, Verdict]) -> None:
        try:
            with _unobserved():
                played = {span: it.now() for span, it in self._before.items()}
        except torch.cuda.OutOfMemoryError:
            return  # The first replay's work could not be put back.
        generators = Generators(self._footprint.devices, self._others)

        def first(subject: Subject) -> Source:
            span = self._index.find(subject.span.address)
            assert span is not None
            return from_saved(played[span], subject.tensor)

        def replay() -> None:
            self._wait()
            results = self._replay()
            for it in verdicts:
                now = it.tensor if it.path is None else results.get(it.path, it.tensor)
                it.tensor = now if now.shape == it.tensor.shape else it.tensor

        try:
            settle(judge, verdicts, Runs(self._rewind, replay, first))
        finally:
            self._wait()
            with _unobserved():
                for it in played.values():
                    it.put_back()
            generators.put_back()
            self._wait()
