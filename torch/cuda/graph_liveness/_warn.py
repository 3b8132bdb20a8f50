"""Issues warnings at the user's line."""

from __future__ import annotations

import logging
import sys
import warnings

from ._frames import is_in_torch


log = logging.getLogger("torch.cuda.graph_liveness")
# Torch's handler keeps the stderr of its import, which pytest closes before the exit.
log.propagate = False
_warned: set[str] = set()


def warn_caller(warning: Warning) -> None:
    frame = sys._getframe()
    while frame.f_back and is_in_torch(frame.f_code.co_filename):
        frame = frame.f_back
    place = frame.f_code.co_filename, frame.f_lineno or 0
    # warn() would keep the text of every report for the life of the process.
    module = str(frame.f_globals.get("__name__"))
    warnings.warn_explicit(warning, type(warning), *place, module=module)


def warn_once(message: str) -> None:
    """It does not raise, even under -W error."""
    if message in _warned:
        return
    _warned.add(message)
    try:
        warn_caller(UserWarning(message))
    except UserWarning:
        log.warning("%s", message)
