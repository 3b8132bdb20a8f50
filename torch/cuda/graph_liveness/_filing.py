"""Writes each of a graph's findings to the report file once."""

from __future__ import annotations

import atexit
from collections.abc import Hashable, Mapping
from typing import TypeVar

from . import _settings
from ._findings import Finding
from ._report_file import append_findings

_K = TypeVar("_K", bound=Hashable)

# Those that have a finding which could not be written. They outlive their graphs.
_behind: set[Filer] = set()


class Filer:
    """Each step on its dicts is atomic, so it needs no lock that could deadlock."""

    def __init__(self) -> None:
        self._claims: dict[Hashable, object] = {}
        self._unwritten: dict[Hashable, Finding] = {}

    def file(self, findings: Mapping[_K, Finding]) -> str:
        """Also tries again what failed before. Returns what the report must add."""
        if not (path := _settings.report_file()):
            return ""
        mine = object()
        for key, finding in findings.items():
            if self._claims.setdefault(key, mine) is mine:
                self._unwritten[key] = finding
        popped = {key: self._unwritten.pop(key, None) for key in [*self._unwritten]}
        if not (taken := {key: it for key, it in popped.items() if it is not None}):
            return ""
        try:
            append_findings(path, [*taken.values()])
        except (OSError, ValueError) as error:
            self._unwritten.update(taken)
            _behind.add(self)
            return f"\nThe report file could not be written: {error}"
        _behind.discard(self)
        return ""


@atexit.register
def _catch_up() -> None:
    for filer in [*_behind]:
        filer.file({})
