"""Reads and trims the hunks in the diff of one file."""

import re


_HUNK = re.compile(rb"(?m)^@@ -(\d+)\S* \+(\d+).*\n((?:[-+ \\].*\n|\n)*)")


def expected_lines(diff: bytes) -> list[str]:
    """The lines that the file must have already."""
    lines = (line for hunk in _HUNK.finditer(diff) for line in hunk[3].splitlines())
    return [line[1:].decode() for line in lines if line.startswith((b" ", b"-"))]


def least_context(diff: bytes) -> int:
    """The smallest N with which `git diff -U N` could have made one of the hunks."""
    sizes = []
    for hunk in _HUNK.finditer(diff):
        marks = b"".join(line[:1] or b" " for line in hunk[3].splitlines())
        sizes.append(len(marks) - min(len(marks.lstrip()), len(marks.rstrip())))
    return min(sizes)


def without_trailing_context(diff: bytes) -> bytes:
    def trim(hunk: re.Match[bytes]) -> bytes:
        lines = hunk[3].splitlines(keepends=True)
        while lines[-1].startswith(b" "):
            lines.pop()
        old = sum(line.startswith((b" ", b"-")) for line in lines)
        new = sum(line.startswith((b" ", b"+")) for line in lines)
        # To git, a hunk for line 0 belongs at the top of the file.
        start = hunk[1] if old else b"0"
        return b"@@ -%b,%d +%b,%d @@\n%b" % (start, old, hunk[2], new, b"".join(lines))

    return _HUNK.sub(trim, diff)
