"""Runs git, either in a user's checkout or in a scratch repository that no setting reaches.

Diffs are made and applied only in a scratch repository. A checkout gives and takes raw blobs and commits.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .errors import SeriesError
from .tree import is_executable


# What git keeps in its folder while a command waits for the user.
_UNFINISHED = {
    "rebase-merge": "a rebase",
    "rebase-apply": "a rebase or `git am`",
    "MERGE_HEAD": "a merge",
    "CHERRY_PICK_HEAD": "a cherry-pick",
    "REVERT_HEAD": "a revert",
    "sequencer": "a cherry-pick or a revert",
    "BISECT_START": "a bisection",
}

# A checkout needs its settings, for its line ends, its owner and the committer. These would change our results.
_PINNED = {
    "commit.gpgSign": "false",
    "core.fsmonitor": "",
    "core.hooksPath": os.devnull,
    "core.ignoreStat": "false",
    "core.useReplaceRefs": "false",
    "i18n.commitEncoding": "UTF-8",
    "i18n.logOutputEncoding": "UTF-8",
    "log.showSignature": "false",
}


@dataclass(frozen=True)
class Git:
    folder: Path
    isolated: bool = False

    def attempt(
        self, *args: str, stdin: bytes = b""
    ) -> "subprocess.CompletedProcess[bytes]":
        # Hooks and `rebase --exec` set variables that would point git at another repository.
        keep = () if self.isolated else ("GIT_CONFIG", "GIT_COMMITTER")
        env = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("GIT_") or key.startswith(keep)
        }
        env["GIT_CEILING_DIRECTORIES"] = str(self.folder.resolve().parent)
        env.update(GIT_LITERAL_PATHSPECS="1", LC_ALL="C")
        if self.isolated:
            env.update(HOME=os.devnull, XDG_CONFIG_HOME=os.devnull)
            env.update(GIT_CONFIG_NOSYSTEM="1", GIT_ATTR_NOSYSTEM="1", GIT_DIR=".git")
        pins = (word for pin in _PINNED.items() for word in ("-c", "=".join(pin)))
        command = ["git", "-C", str(self.folder), *pins, *args]
        try:
            return subprocess.run(command, input=stdin, env=env, capture_output=True)
        except FileNotFoundError:
            raise SeriesError(
                "git is missing. It is needed for tarballs too."
            ) from None

    def run(self, *args: str, stdin: bytes = b"") -> bytes:
        result = self.attempt(*args, stdin=stdin)
        if result.returncode:
            said = (result.stderr or result.stdout).decode(errors="replace").strip()
            raise SeriesError(f"git {args[0]} failed in {self.folder}: {said}")
        return result.stdout

    def fields(self, *args: str) -> list[str]:
        """The output of a command that ends each field with a null byte."""
        return self.run(*args).decode(errors="surrogateescape").split("\0")[:-1]

    def stage(self, path: str, content: bytes, mode: str) -> None:
        """Unlike `git add`, it passes the content through no filter."""
        blob = self.run("hash-object", "-w", "--stdin", stdin=content).decode().strip()
        self.run("update-index", "--add", "--cacheinfo", mode, blob, path)

    def commit(self, message: str, *options: str) -> None:
        command = ["commit", "-q", "--allow-empty", "--cleanup=whitespace", *options]
        # A machine with no identity can still commit: the authors come from the patches.
        if self.isolated or self.attempt("var", "GIT_COMMITTER_IDENT").returncode:
            identity = ["-c", "user.name=patch_series", "-c", "user.email=none@invalid"]
            command = identity + command
        self.run(*command, "-m", message)

    def require_clean(self) -> None:
        if not (self.folder / ".git").exists():
            raise SeriesError(
                f"{self.folder} is not the top of a git checkout. `scaffold` makes one from a tarball."
            )
        state = Path(os.fsdecode(self.run("rev-parse", "--absolute-git-dir").strip()))
        for name, command in _UNFINISHED.items():
            if (state / name).exists():
                raise SeriesError(
                    f"{self.folder} is in the middle of {command}. Finish or abort that first."
                )
        status = "status", "-z", "-uno", "--no-renames", "--ignore-submodules=dirty"
        entries = self.fields("--no-optional-locks", *status)
        if changes := "".join(f"\n{it}" for it in entries if self._is_change(it)):
            raise SeriesError(
                f"{self.folder} has changes that are not committed:{changes}"
            )

    def _is_change(self, entry: str) -> bool:
        """Git also lists a file that is as committed, if the user's filters would alter it."""
        path, file = entry[3:], self.folder / entry[3:]
        if not entry.startswith(" M") or not file.is_file():
            return True
        staged = self.run("ls-files", "--stage", "--", path).split()
        blob = self.run("hash-object", "--no-filters", "--", path).strip()
        return staged[:2] != [b"100755" if is_executable(file) else b"100644", blob]


@contextmanager
def scratch() -> Iterator[Git]:
    with tempfile.TemporaryDirectory() as folder:
        yield Git(Path(folder), isolated=True)
