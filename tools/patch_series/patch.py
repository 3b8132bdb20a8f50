"""The patch file: git's mail format, with our trailers at the end of its message."""

import re
from dataclasses import dataclass
from pathlib import Path

from .errors import SeriesError
from .git import scratch
from .tree import has_crlf, require_relative


_TRAILER = re.compile(
    r"^(Forwarded|Drop-when|Adds|Needs|Part-of):(.*(?:\n[ \t].*)*)\n?", re.MULTILINE
)


def trailers(message: str, key: str) -> list[str]:
    """The words of each trailer with that key."""
    found = _TRAILER.findall(message)
    return [word for name, value in found if name == key for word in value.split()]


def without_trailers(message: str) -> str:
    return _TRAILER.sub("", message).strip()


def reject_file(path: str, name: str) -> str:
    """Where `import` leaves the hunks of the patch `name` that do not fit `path`."""
    return f"{path}.{name}.rej"


@dataclass(frozen=True)
class Patch:
    author: str
    date: str
    subject: str
    body: str
    # For each file of PyTorch that it edits.
    diffs: dict[str, bytes]

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise SeriesError(f'"{self.subject}" {fault}')

    def _fault(self) -> str | None:
        for key in ("Forwarded", "Drop-when"):
            if not trailers(self.body, key):
                return f"has no {key}: trailer"
        if not without_trailers(self.body):
            return "gives no reason: write one between the subject and the trailers"
        if re.search(r"(?m)^(---|diff -)", self.body):
            return "has a line that git would take for the start of the diff"
        if not self.diffs and not self.globs:
            return "has neither hunks nor an Adds: trailer"
        return None

    @property
    def globs(self) -> list[str]:
        return [require_relative(glob) for glob in trailers(self.body, "Adds")]

    def render(self) -> bytes:
        return (
            f"From {'0' * 40} Mon Sep 17 00:00:00 2001\nFrom: {self.author}\nDate: {self.date}\n"
            f"Subject: [PATCH] {self.subject}\n\n{self.body}\n---\n"
        ).encode() + b"".join(self.diffs.values())


def _read(mail: bytes) -> Patch:
    with scratch() as git:
        listed = git.run("mailinfo", "-b", "body", "diff", stdin=mail).decode()
        body = (git.folder / "body").read_bytes().decode().strip()
        diff = (git.folder / "diff").read_bytes()
        paths = []
        if b"\n@@ " in diff or b"diff --git " in diff:
            # The summary has a line, and no null byte, for any change but an edit.
            result = git.attempt("apply", "--numstat", "--summary", "-z", "diff")
            if result.returncode:
                raise SeriesError(
                    f"git cannot apply it ({result.stderr.decode().strip()})"
                )
            *counts, summary = result.stdout.decode().split("\0")
            if summary:
                raise SeriesError(
                    "hunks can only edit files. List new ones under Adds:"
                )
            paths = [require_relative(line.split("\t", 2)[2]) for line in counts]
    headers = dict(re.findall(r"(\w+): (.+)", listed))
    if not {"Author", "Email", "Date", "Subject"} <= set(headers):
        raise SeriesError("it needs the headers that `git format-patch` writes")
    sections = re.split(rb"(?m)^(?=diff --git )", diff)[1:]
    if len(sections) != len(set(paths)):
        raise SeriesError('it has no "diff --git" line for some file, or two')
    author = f"{headers['Author']} <{headers['Email']}>"
    diffs = dict(zip(paths, sections))
    return Patch(author, headers["Date"], headers["Subject"], body, diffs)


def load(file: Path) -> Patch:
    mail = file.read_bytes()
    if has_crlf(mail):
        mail = mail.replace(b"\r\n", b"\n")
    try:
        # Git's signature would pass for a line that the last hunk removes.
        return _read(re.sub(rb"\n-- \n\d.*\n*\Z", b"\n", mail))
    except (SeriesError, UnicodeDecodeError) as error:
        raise SeriesError(f"{file}: {error}") from None
