"""`python -m torch.cuda.graph_liveness`. It needs neither a GPU nor the bindings."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from .._text import printable
from ._html import format_page
from ._report_file import scan_report_file
from ._summary import format_summary, Summary


# So that a wrong file, such as a checkpoint, is refused at once.
_MAX_DAMAGED_LINES = 1000


def _page_path(text: str) -> str:
    """In `--html *.jsonl`, the page would take the place of the first report."""
    path = os.path.expanduser(text)
    is_page = path.lower().endswith((".html", ".htm"))
    if not is_page and os.path.isfile(path) and os.path.getsize(path):
        raise argparse.ArgumentTypeError(
            printable(f"{text} is no .html file, so it will not be overwritten")
        )
    return path


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m torch.cuda.graph_liveness")
    text = "Print each distinct bug in some report files once."
    report = parser.add_subparsers(dest="command", required=True).add_parser(
        "report",
        help=text,
        description=text,
        epilog="The exit status is 0 for no finding, 1 for some, and 2 for a failure.",
    )
    report.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a file that TORCH_CUDA_GRAPH_LIVENESS_REPORT named",
    )
    report.add_argument(
        "--html", type=_page_path, metavar="OUT", help="also write a page to OUT"
    )
    report.add_argument(
        "--skip-damaged",
        action="store_true",
        help="do not count a file as bad because some of its lines are damaged",
    )
    return parser.parse_args(arguments)


def _read(path: str, summary: Summary, skip_damaged: bool) -> bool:
    """Adds all that can be read, and returns whether the file is good."""
    first_damage, damaged = "", 0

    def on_damage(message: str) -> None:
        nonlocal first_damage, damaged
        first_damage, damaged = first_damage or message, damaged + 1
        if damaged > _MAX_DAMAGED_LINES and not skip_damaged:
            raise ValueError(
                f"{first_damage} Reading stopped after {_MAX_DAMAGED_LINES} such lines."
            )

    problem, is_good = "", False
    try:
        for finding in scan_report_file(path, on_damage):
            summary.add(finding)
    except FileNotFoundError:
        problem = f"{path} does not exist. A job makes it only at its first finding."
    except OSError as error:
        problem = f"{path} cannot be read: {error.strerror}."
    except MemoryError:
        problem = f"{path} cannot be read to its end: there is not enough memory."
    except ValueError as error:
        problem = str(error)
    else:
        is_good = skip_damaged or not damaged
        if damaged:
            problem = f"{first_damage} {damaged} damaged line(s) were left out."
            problem += "" if is_good else " --skip-damaged accepts that."
    if problem:
        summary.problems.append(printable(problem))
    return is_good


def _write_page(path: str, summary: Summary) -> bool:
    page = format_page(summary)
    try:
        os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        problem = f"{path} cannot be written: {error.strerror}."
        summary.problems.append(printable(problem))
        return False
    return True


def _print(text: str, stream: TextIO | None) -> str:
    """Returns the reason if it fails."""
    if stream is None:  # The caller closed it, and wants only the status.
        return ""
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        # Or Python would try the rest again as it exits, and change the status.
        with contextlib.suppress(OSError):
            stream.close()
        if not isinstance(error, BrokenPipeError):  # As under `head`.
            return str(error)
    return ""


def _run(options: argparse.Namespace, summary: Summary) -> int:
    # Two patterns can name one file.
    paths = {os.path.realpath(path): path for path in options.files}.values()
    outcomes = [_read(path, summary, options.skip_damaged) for path in paths]
    # A mistyped path must not cost the page of an earlier run.
    if options.html and (summary.bugs() or all(outcomes)):
        outcomes.append(_write_page(options.html, summary))
    if reason := _print(format_summary(summary), sys.stdout):
        summary.problems.append(f"The summary cannot be printed: {reason}.")
        return 2
    return int(bool(summary.bugs())) if all(outcomes) else 2


def main(arguments: Sequence[str] | None = None) -> int:
    summary = Summary()
    try:
        status = _run(_parse(arguments), summary)
    except Exception as error:  # Python would exit with 1, which means a finding.
        summary.problems.append(printable(f"The summary cannot be made: {error!r}."))
        status = 2
    if summary.problems and _print("\n".join(summary.problems), sys.stderr):
        return 2
    return status
