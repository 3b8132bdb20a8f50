"""What ``--cuda-graph-liveness`` adds to a pytest run."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import pytest

from .._findings import Finding
from .._native import parse_kind
from .._report import format_report
from .._reporter import Key
from ._events import on_every_report, stats
from ._suppressions import ignoring


_NAME = "cuda_graph_liveness"
_ANY_KIND = ""


class _Marker(NamedTuple):
    expect: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()


def _kinds(value: object) -> tuple[str, ...]:
    if isinstance(value, bool):
        return (_ANY_KIND,) * value
    values = value if isinstance(value, (list, tuple, set, frozenset)) else [value]
    return tuple(parse_kind(str(each)) for each in values)


def _read_marker(item: pytest.Item) -> _Marker:
    """Those of a test add up, and take the place of its class's or its module's."""
    marks = [*item.iter_markers_with_node(_NAME)]
    kinds: dict[str, tuple[str, ...]] = {}
    for mark in (mark for node, mark in marks if node is marks[0][0]):
        if mark.args or not mark.kwargs or mark.kwargs.keys() - _Marker._fields:
            raise ValueError("it takes expect= or ignore=, with True, a kind or a list")
        for name, value in mark.kwargs.items():
            kinds[name] = kinds.get(name, ()) + _kinds(value)
    return _Marker(**kinds)


def _format(findings: Sequence[Finding]) -> str:
    """A report is about one call, such as a replay."""
    calls: dict[object, list[Finding]] = {}
    for finding in findings:
        calls.setdefault(finding.replay, []).append(finding)
    return "\n\n".join(map(format_report, calls.values()))


def _advise_marker(findings: Sequence[Finding]) -> str:
    kinds = [*dict.fromkeys(each.kind for each in findings)]
    return (
        "\n\nA finding fails its test even if the error was caught. If the test means "
        "to cause it, as with pytest.raises, mark the test with "
        f"@pytest.mark.{_NAME}(expect={kinds if kinds[1:] else kinds[0]!r})."
    )


def _fail(report: pytest.TestReport, text: str) -> None:
    if report.failed or (report.skipped and hasattr(report, "wasxfail")):
        report.sections.append(("CUDA graph liveness", text))
    else:
        report.outcome, report.longrepr = "failed", text
        vars(report).pop("wasxfail", None)


class Run:
    """A plugin. Under xdist each worker has one, and so does their controller."""

    def __init__(self, mode: str, fail_on: Sequence[str]) -> None:
        self._mode, self._fail_on, self._at_start = mode, fail_on, stats()
        # Any thread adds to it.
        self._new: dict[object, Finding] = {}
        on_every_report.append(self._note)
        self._graphs: Counter[str] = Counter()
        self._findings: Counter[str] = Counter()
        self._outside_tests: list[str] = []
        self._unmet: list[str] = []
        self._marker, self._marker_error = _Marker(), ""
        self._seen: set[str] = set()
        self._has_called = False

    def close(self) -> None:
        on_every_report.remove(self._note)

    def _note(self, findings: Mapping[Key, Finding]) -> None:
        """A graph that tests share has its finding again in each of them."""
        for key, finding in findings.items():
            self._new.setdefault((finding.graph.number, key), finding)

    def _take(self) -> list[Finding]:
        return [self._new.pop(key) for key in [*self._new]]

    def _note_outside_tests(self) -> None:
        if findings := self._take():
            self._outside_tests.append(_format(findings))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._note_outside_tests()
        self._marker, self._marker_error = _Marker(), ""
        try:
            self._marker = _read_marker(item)
        except ValueError as error:
            self._marker_error = f"The {_NAME} marker is wrong: {error}."
        with ignoring(self._marker.ignore):
            yield

    def pytest_runtest_setup(self) -> None:
        self._seen, self._has_called = set(), False
        if self._marker_error:
            pytest.fail(self._marker_error, pytrace=False)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        yield
        # Each subtest has a report too, and the finding may come in a later one.
        self._has_called = True

    # Outermost, so that xfail and unittest have had their say.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        findings, expected = self._take(), self._marker.expect
        self._seen.update(*((each.kind, _ANY_KIND) for each in findings))
        shown = getattr(call.excinfo and call.excinfo.value, "findings", ())
        if unexpected := [
            each
            for each in findings
            if each.kind not in expected and _ANY_KIND not in expected
            if not (report.failed and isinstance(shown, tuple) and each in shown)
        ]:
            advice = _advise_marker(unexpected) * (call.excinfo is None)
            _fail(report, _format(unexpected) + advice)
        if call.when == "call" and self._has_called and report.passed:
            missing = [kind or "any" for kind in expected if kind not in self._seen]
            if missing:
                kinds = ", ".join(missing)
                _fail(report, f"Expected a CUDA graph finding ({kinds}), but got none.")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        with contextlib.suppress(AttributeError, KeyError):  # The worker crashed.
            graphs, findings, outside_tests = node.workeroutput.pop(_NAME)
            self._graphs.update(graphs)
            self._findings.update(findings)
            self._outside_tests += outside_tests

    # After the last fixtures are torn down.
    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._note_outside_tests()
        now, before = stats(), self._at_start
        for name in ("checked", "unchecked", "with_gaps"):
            self._graphs[name] += getattr(now, name) - getattr(before, name)
        self._findings += Counter(now.findings) - Counter(before.findings)
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            counts = dict(self._graphs), dict(self._findings)
            output[_NAME] = (*counts, self._outside_tests)
        elif not session.config.getoption("collectonly"):
            self._unmet = self._unmet_demands()
        has_failed = output is None and (self._outside_tests or self._unmet)
        if has_failed and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _unmet_demands(self) -> list[str]:
        checked, with_gaps = self._graphs["checked"], self._graphs["with_gaps"]
        faults = {
            "no-graphs": "No graph was checked" * (not checked),
            "gaps": f"{with_gaps} graph(s) had coverage gaps" * bool(with_gaps),
        }
        return [text for name, text in faults.items() if text and name in self._fail_on]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        graphs, write = self._graphs, terminalreporter.write_line
        terminalreporter.section(f"CUDA graph liveness ({self._mode})")
        for text in self._outside_tests:
            write(f"Outside any test, which fails the run:\n{text}\n", red=True)
        write(
            f"Graphs: {graphs['checked']} checked, {graphs['unchecked']} unchecked, "
            f"{graphs['with_gaps']} with coverage gaps.",
            yellow=not graphs["checked"] or graphs["unchecked"] > 0,
        )
        counts = [f"{count} {kind}" for kind, count in sorted(self._findings.items())]
        write(f"Findings: {', '.join(counts) or 'none'}.")
        for text in self._unmet:
            write(f"{text}, which fails the run.", red=True)
