"""The JSON-lines report file: one finding on each line."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from .._findings import Finding
from .._warn import warn_once
from . import _gzip
from ._files import as_text, strip
from ._report_line import from_line, MAX_LINE_LENGTH, OtherVersionError, to_line


def append_findings(path: str, findings: Sequence[Finding]) -> None:
    """A write that fails leaves the file as it was, provided that it can be locked."""
    data = b"".join(map(to_line, findings))
    if is_compressed := path.lower().endswith(".gz"):
        data = _gzip.compress(data)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    # O_NONBLOCK, so that a pipe with no reader fails and does not hang the program.
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NONBLOCK", 0)
    # With no buffer, neither close() nor a forked child can write anything later.
    with open(os.open(path, flags, 0o666), "ab", 0) as file, _locked(file) as no_lock:
        if not is_compressed and _ends_in_mid_line(path):
            data = b"\n" + data
        start, written = os.fstat(file.fileno()).st_size, 0
        try:
            while written < len(data):
                written += os.write(file.fileno(), data[written:])
        except BaseException:
            # With no lock, the end of the file may be another writer's by now.
            if not no_lock:
                with contextlib.suppress(OSError):  # A pipe takes nothing back.
                    file.truncate(start)
            raise
    if no_lock:
        warn_once(
            f"The CUDA graph report file {path} cannot be locked ({no_lock}). Findings "
            "are appended all the same, but processes that share the file may damage "
            "or overwrite each other's. Give each process a file of its own."
        )


@contextlib.contextmanager
def _locked(file: io.FileIO) -> Iterator[str]:
    """O_APPEND alone is not atomic on network file systems.

    Gives the reason if there is no lock.
    """
    if sys.platform == "win32":
        yield "Windows has no flock"
        return
    import fcntl

    os.set_blocking(file.fileno(), True)
    no_lock = ""
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        no_lock = repr(error)
    try:
        yield no_lock
    finally:
        # Closing would leave the lock to any child that was forked meanwhile.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)


def _ends_in_mid_line(path: str) -> bool:
    """A writer that was killed must not take the next finding with it."""
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
    return False


def _lines(file: BinaryIO) -> Iterator[str | Exception]:
    """An error stands for the rest of a gzip member that cannot be read."""
    for part in map(io.BufferedReader, _gzip.split(file)):
        # Not by the name: the first release wrote plain text under any.
        is_compressed = part.peek(2).startswith(_gzip.MAGIC)
        try:
            text = as_text(gzip.GzipFile(fileobj=part) if is_compressed else part)
            while line := text.readline(MAX_LINE_LENGTH + 1):
                yield line
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            yield error


def _describe_damage(line: str, error: Exception) -> str:
    if line in ("{", "["):
        return "it is pretty-printed JSON. `jq -c` puts each finding on one line"
    if "\0" in line or not line[:8].isprintable():
        return "it is not text. Of compressed files, only gzip is read"
    return "it has no field " * isinstance(error, KeyError) + str(error)


def _read_line(line: str | Exception) -> Finding | str | None:
    """A string says why it is damaged. Raises if the reader must not go on."""
    if isinstance(line, Exception):
        return f"its compressed data is damaged ({line})"
    if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
        raise ValueError(f"it is longer than the limit of {MAX_LINE_LENGTH >> 20} MiB")
    line = strip(line)
    try:
        return from_line(line) if line else None
    except OtherVersionError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        return _describe_damage(line, error)


def scan_report_file(
    path: str | os.PathLike[str], on_damage: Callable[[str], None]
) -> Iterator[Finding]:
    """Holds one line at a time. `on_damage` is told of each one that is left out."""
    has_finding, first_damage = False, ""
    with open(os.path.expanduser(path), "rb") as file:
        for number, line in enumerate(_lines(file), 1):
            place = f"{os.fspath(path)}, line {number},"
            try:
                read = _read_line(line)
            except ValueError as error:
                raise ValueError(f"{place} cannot be read: {error}.") from None
            if isinstance(read, Finding):
                has_finding = True
                yield read
            elif read:
                damage = f"{place} is not a finding: {read}."
                first_damage = first_damage or damage
                on_damage(damage)
    if first_damage and not has_finding:
        raise ValueError(f"{first_damage} No line of the file is one.")


def read_report_file(
    path: str | os.PathLike[str], *, skip_damaged: bool = False
) -> list[Finding]:
    r"""Return the findings in a report file, which may be compressed with gzip.

    Args:
        path: the file.
        skip_damaged (bool): leave out a line that is no finding, such as one cut short
            when its writer was killed. Otherwise it raises a ValueError that gives the
            line's number. So does, always, a newer format or a file in which every
            line is damaged.
    """

    def on_damage(message: str) -> None:
        if not skip_damaged:
            raise ValueError(f"{message} skip_damaged=True leaves it out.")

    return list(scan_report_file(path, on_damage))
