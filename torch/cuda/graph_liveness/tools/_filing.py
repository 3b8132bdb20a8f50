"""Writes each of a graph's findings to the report file once."""

from __future__ import annotations

import atexit
import os
from collections.abc import Hashable, Mapping
from typing import TypeVar

from .._findings import Finding
from .._warn import warn_once
from . import _settings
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
        # First, so that it cannot undo what a thread whose write fails has noted.
        _behind.discard(self)
        popped = {key: self._unwritten.pop(key, None) for key in [*self._unwritten]}
        taken = {key: it for key, it in popped.items() if it is not None}
        try:
            if taken:
                append_findings(path, [*taken.values()])
        except BaseException as error:  # Such as Ctrl-C while another has the lock.
            self._unwritten.update(taken)
            _behind.add(self)
            if not isinstance(error, (OSError, ValueError)):
                raise
            return f"\nThe report file could not be written: {error}"
        return ""


@atexit.register
def _catch_up() -> None:
    for filer in [*_behind]:
        if problem := filer.file({}):
            warn_once(f"Some CUDA graph findings were never filed.{problem}")


def _leave_to_parent() -> None:
    while _behind:
        _behind.pop()._unwritten.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
