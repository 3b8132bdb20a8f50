import os
import sys
from collections import Counter


# The suites in subfolders share this folder's helpers.
sys.path.insert(0, os.path.dirname(__file__))


def pytest_terminal_summary(terminalreporter):
    """A run that is green with no GPU must not pass for a full one."""
    if "SIMULATED_CUDA" in os.environ:
        terminalreporter.write_line(
            "The CUDA device was simulated, so no kernel's result was checked.",
            yellow=True,
        )
    reasons = Counter(
        report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])
    )
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:5} {reason}", yellow=True)
