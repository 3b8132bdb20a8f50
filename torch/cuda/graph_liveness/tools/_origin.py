"""Says which job made a finding, and when."""

from __future__ import annotations

import os
import socket
import time

from .._findings import Finding


# Not from `random`, whose state belongs to the program. A forked child inherits it.
_RANDOM_RUN = os.urandom(4).hex()


def _run() -> str:
    """What the ranks of one job share, and the next job does not."""
    run = os.environ.get("TORCHELASTIC_RUN_ID", "")
    if run not in ("", "none"):
        return run
    # With no --rdzv-id, torchrun's ranks have only their parent in common.
    fallback = f"torchrun-{os.getppid()}" if run else _RANDOM_RUN
    return os.environ.get("SLURM_JOB_ID") or fallback


def utc_time(seconds: float | None = None) -> str:
    """Later times sort later as text."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def stamp(finding: Finding) -> Finding:
    return finding._replace(host=socket.gethostname(), run=_run(), time=utc_time())
