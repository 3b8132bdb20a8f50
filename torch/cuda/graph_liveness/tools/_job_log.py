"""Shows in a job's log that its graphs are checked, though nothing is wrong."""

from __future__ import annotations

import functools
import os

from .._mode import get_mode, NO
from .._native import native
from .._warn import log
from ._events import stats


def note_capture() -> None:
    value = os.environ.get("TORCH_CUDA_GRAPH_LIVENESS", "").strip().lower()
    if value not in ("", "default", *NO):
        _begin(os.getpid())


@functools.cache
def _begin(pid: int) -> None:
    from multiprocessing.util import Finalize

    # Not as info, which a log leaves out by default.
    log.warning("Process %d checks its CUDA graphs, in mode '%s'.", pid, get_mode())
    # A forked worker skips atexit, but runs these.
    Finalize(None, _end, (pid,), exitpriority=0)


def _end(pid: int) -> None:
    checked, unchecked, with_gaps, findings = stats()
    kinds = ", ".join(f"{count} {kind}" for kind, count in findings.items())
    log.warning(
        "CUDA graphs of process %d: %d checked, %d replayed, %d with gaps, "
        "%d unchecked, %d findings%s.",
        *(pid, checked, native().replayed_graphs(), with_gaps, unchecked),
        sum(findings.values()),
        f" ({kinds})" if kinds else "",
    )
