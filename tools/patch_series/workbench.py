"""A git repository in which patches are applied, away from the user's tree."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from .errors import Ambiguous, Conflict
from .git import Git, scratch
from .series import Step
from .tree import has_crlf, is_executable


# Gives the content at a path of a tree, or None if there is no such file.
Reader = Callable[[str], bytes | None]

# Without --unidiff-zero, git ties a hunk with no context after it to the end of the file.
_APPLY = ("apply", "--unidiff-zero", "--whitespace=nowarn", "--no-ignore-whitespace")


def edited_paths(steps: Iterable[Step]) -> list[str]:
    return sorted({path for step in steps for path in step.patch.diffs})


def require_room(step: Step, read: Reader) -> None:
    for path, source in step.adds.items():
        if read(path) not in (None, source.read_bytes()):
            raise Conflict(
                f"{step.name} adds {path}, but the tree has a different file there. Move it away."
            )


class Workbench:
    def __init__(self, git: Git) -> None:
        self.git = git

    def read(self, path: str) -> bytes | None:
        file = self.git.folder / path
        return file.read_bytes() if file.exists() else None

    def write(self, files: Mapping[str, bytes | None]) -> None:
        for path, content in files.items():
            if content is not None:
                (self.git.folder / path).parent.mkdir(parents=True, exist_ok=True)
                (self.git.folder / path).write_bytes(content)

    def try_diff(self, diff: bytes, *options: str) -> bool:
        return self.git.attempt(*_APPLY, *options, stdin=diff).returncode == 0

    def _moves(self, diff: bytes) -> dict[int, int]:
        """The line at which git would put each hunk that is not where the diff says."""
        result = self.git.attempt(*_APPLY, "--check", "--verbose", stdin=diff)
        said = result.stderr.decode(errors="replace")
        if failed := re.search(r"patch failed: .*:(\d+)", said):
            raise Conflict(f"the hunk for line {failed[1]} does not match")
        if result.returncode:
            raise Conflict(said.splitlines()[-1])
        moves = re.findall(r"Hunk #(\d+) succeeded at (\d+)", said)
        return {int(hunk): int(line) for hunk, line in moves}

    def choices(self, diff: bytes) -> dict[int, list[int]]:
        """The first and the last line at which a hunk fits, for each that has several."""
        # Git takes the fit that is nearest to the line that a hunk names.
        first, last = (
            self._moves(re.sub(rb"(?m)^(@@ -[1-9]\S* \+)\d+", rb"\g<1>%d" % line, diff))
            for line in (1, 10**8)
        )
        lines = {hunk: [first.get(hunk, 1), last[hunk]] for hunk in last}
        return {hunk: ends for hunk, ends in lines.items() if ends[0] != ends[1]}

    def edit(self, step: Step, path: str) -> None:
        """Every context line must match. A hunk may have moved, unless that leaves a choice."""
        diff = step.patch.diffs[path]
        try:
            if self.read(path) is None:
                raise Conflict("the file is missing")
            moved = self._moves(diff)
            for hunk, lines in (self.choices(diff) if moved else {}).items():
                if hunk in moved:
                    raise Ambiguous(f"hunk {hunk} fits at each of the lines {lines}")
        except Conflict as conflict:
            message = f"{step.name} does not apply to {path}: {conflict}"
            raise type(conflict)(message) from None
        self.git.run(*_APPLY, stdin=diff)

    def add_files(self, step: Step) -> None:
        for path, source in step.adds.items():
            self.write({path: source.read_bytes()})
            if is_executable(source):
                (self.git.folder / path).chmod(0o755)

    def apply(self, step: Step) -> None:
        for path in step.patch.diffs:
            self.edit(step, path)
        self.add_files(step)

    def take_out(self, steps: Sequence[Step]) -> None:
        """Removes the hunks that the files have already, as after `git am`."""
        for step in reversed(steps):
            diff = b"".join(step.patch.diffs.values())
            found = {path: self.read(path) for path in step.patch.diffs}
            if diff and self.try_diff(diff, "--reverse"):
                bare = {path: self.read(path) for path in found}
                # Lines elsewhere in a file can look like a hunk's result by chance.
                again = self.try_diff(diff) and {
                    path: self.read(path) for path in found
                }
                self.write(bare if again == found else found)

    def tree_with(self, path: str, content: bytes) -> str:
        """The id of a git tree that has just this file. Patches have Unix line ends."""
        text = content.replace(b"\r\n", b"\n") if has_crlf(content) else content
        self.git.stage(path, text, "100644")
        return self.git.run("write-tree").decode().strip()


@contextmanager
def holding(paths: Iterable[str], read: Reader) -> Iterator[Workbench]:
    """A scratch repository with copies of just those files."""
    files = {path: read(path) for path in paths}
    with scratch() as git:
        git.run("init", "-q", "--template=")
        bench = Workbench(git)
        bench.write(files)
        crlf = (path for path, text in files.items() if text and has_crlf(text))
        attributes = "".join(f'"/{path}" text eol=crlf\n' for path in crlf)
        bench.write({".git/info/attributes": attributes.encode()})
        yield bench
