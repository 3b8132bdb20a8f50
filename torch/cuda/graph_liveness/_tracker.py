"""A checked graph's `_tracker`: decides what becomes of the C++ checker's findings."""

from __future__ import annotations

import bisect
import logging
import sys
import warnings
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING, Any

from . import _settings
from ._convert import Converter
from ._errors import CUDAGraphInputError, CUDAGraphInputWarning
from ._findings import ExternalInput, Finding
from ._inductor import verified_addresses
from ._names import Names
from ._native import native
from ._rebinding import RebindingCheck
from ._report import VERBOSE_VARIABLE, format_report
from ._report_file import append_findings
from ._table import ExternalInputs

if TYPE_CHECKING:
    from ._names import Owner

_Key = tuple[str, int]


def _key(found: Any) -> _Key:
    return found.diagnosis.kind, found.input.id


def _holds_any(found: Any, sorted_addresses: list[int]) -> bool:
    position = bisect.bisect_left(sorted_addresses, found.address)
    return position < len(sorted_addresses) and sorted_addresses[position] < found.address + found.size


def _warn_of_blind_spots() -> None:
    try:
        native().warn_of_blind_spots()
    except UserWarning as warning:  # Under -W error it would leave the capture half ended.
        logging.getLogger(__name__).warning("%s", warning)


class Tracker:
    """See Note [CUDA graph input liveness]."""

    def __init__(self, checker: Any) -> None:
        self.checker = checker
        # While attention[0] is 0, a replay has nothing to do.
        self.attention = memoryview(checker)
        self.capturing = True
        self._mode: str = checker.mode
        self._names = Names()
        self._rebinding: RebindingCheck | None = None
        self._dismissed: set[_Key] = set()
        self._filed: set[_Key] = set()

    def captured(self, further_pools: Iterable[tuple[int, int]] = ()) -> None:
        self.capturing = False
        for pool in further_pools:
            self.checker.hold_pool(pool)
        modules = self._names.note_capture(self.checker.newest_input())
        if self._mode == "strict":
            self._rebinding = RebindingCheck(self.checker.inputs(), self._names, modules)
        _warn_of_blind_spots()

    def before_replay(self) -> None:
        if self._rebinding is None:
            self._settle(self.checker.new_findings())
        elif (found := self.checker.screen_launch(self._rebinding.watcher)) is not None:
            self.look_into(found)

    def look_into(self, found: list[Any]) -> None:
        """Decides on a strict replay that the screening did not clear."""
        found += self._rebound(self._dismissed)
        _warn_of_blind_spots()
        self._settle(found)

    def check(self, owners: Iterable[Owner]) -> None:
        if owners:
            self._names.learn(owners, self.checker.inputs())
        if findings := self._judge(self.checker.all_findings() + self._rebound()):
            raise self._error(findings)

    def inputs(self, owners: Iterable[Owner]) -> ExternalInputs:
        inputs = self.checker.inputs()
        self._names.learn(owners, inputs)
        return ExternalInputs(map(Converter(self._names.of).input, inputs))

    @property
    def _external_inputs(self) -> dict[int, ExternalInput]:
        return {use.address: found for found in self.inputs(()) for use in found.uses}

    def __del__(self) -> None:
        # A graph's last replay has no later one to report on it.
        if self._rebinding is not None and not sys.is_finalizing():
            found = [each for each in self.checker.new_findings() if each.diagnosis.kind == "freed-during-replay"]
            if findings := self._judge(found):
                warnings.warn(self._report(findings), CUDAGraphInputWarning, stacklevel=2)

    def _settle(self, found: list[Any]) -> None:
        if found:
            findings = self._judge(found)
            if findings and self._mode != "warn":
                raise self._error(findings)
            self._dismiss(found)
            if findings:
                warnings.warn(self._report(findings), CUDAGraphInputWarning, stacklevel=4)
        self.checker.clear_for_launch()

    def _rebound(self, dismissed: Container[_Key] = ()) -> list[Any]:
        found = self._rebinding.findings() if self._rebinding is not None else []
        rebound = [
            each for each in found if _key(each) not in dismissed and ("dead-input", each.input.id) not in dismissed
        ]
        if not rebound:
            return rebound
        # Once the old memory is freed, the plain finding says more.
        dead = {each.address for each in self.checker.inputs() if not each.alive}
        return [each for each in rebound if each.input.address not in dead]

    def _dismiss(self, found: Iterable[Any]) -> None:
        for key in map(_key, found):
            self._dismissed.add(key)
            self.checker.dismiss(*key)

    def _judge(self, found: list[Any]) -> dict[_Key, Finding]:
        """The findings that neither Inductor nor a suppression excuses."""
        verified, converter = verified_addresses(), Converter(self._names.of)
        findings = {_key(each): converter.finding(each) for each in found if not _holds_any(each.input, verified)}
        rules = _settings.suppressions()
        return {key: finding for key, finding in findings.items() if not rules.suppress(finding)}

    def _report(self, findings: dict[_Key, Finding]) -> str:
        text = format_report(list(findings.values()), _settings.is_set(VERBOSE_VARIABLE))
        path = _settings.report_file()
        unfiled = [finding for key, finding in findings.items() if key not in self._filed]
        if path and unfiled:
            try:
                append_findings(path, unfiled)
            except (OSError, ValueError) as error:
                return f"{text}\nThe report file could not be written: {error}"
            self._filed.update(findings)
        return text

    def _error(self, findings: dict[_Key, Finding]) -> CUDAGraphInputError:
        return CUDAGraphInputError(self._report(findings), findings.values())
