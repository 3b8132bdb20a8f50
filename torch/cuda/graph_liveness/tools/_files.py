"""Reads text files as editors save them."""

from __future__ import annotations

import codecs
import gzip
import io
import os
from typing import Any


MAX_SUPPRESSION_BYTES = 4 << 20


def as_text(file: io.BufferedReader[Any] | gzip.GzipFile) -> io.TextIOWrapper:
    """Its lines end in a newline, whichever line ends the file has."""
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(file, "utf-16", "replace")
    # A comment in a legacy encoding is harmless, and a path in one decodes as Python
    # decodes that path.
    return io.TextIOWrapper(file, "utf-8", "surrogateescape")


def strip(line: str) -> str:
    # A byte order mark can start any line of files that were joined.
    return line.lstrip("\ufeff").strip()


def read_lines(path: str | os.PathLike[str]) -> list[tuple[int, str]]:
    """The lines of a suppression file that are not blank, with their numbers."""
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(MAX_SUPPRESSION_BYTES + 1)
    if len(data) > MAX_SUPPRESSION_BYTES:
        raise ValueError(
            f"The CUDA graph suppression file {os.fspath(path)} is larger than the "
            f"limit of {MAX_SUPPRESSION_BYTES >> 20} MiB."
        )
    lines = map(strip, as_text(io.BufferedReader(io.BytesIO(data))))
    return [(number, line) for number, line in enumerate(lines, 1) if line]
