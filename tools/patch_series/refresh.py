"""`refresh`: rewrites a series, and the files that it adds, from the commits at the top of a git checkout."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from . import hunks, patch, series, transaction, workbench
from .errors import SeriesError
from .git import Git
from .patch import Patch
from .tree import is_executable, Tree


_SEARCH_DEPTH = 200
_DEFAULT_CONTEXT = 3
_MOST_CONTEXT = 10


@dataclass(frozen=True)
class _Commit:
    id: str
    author: str
    date: str
    subject: str
    body: str
    git: Git

    def before(self, path: str) -> bytes:
        return self.git.run("cat-file", "blob", f"{self.id}^:{path}")

    def after(self, path: str) -> bytes:
        return self.git.run("cat-file", "blob", f"{self.id}:{path}")


def _commits(git: Git) -> list[_Commit]:
    """From the oldest commit that has one of our trailers, up to HEAD."""
    layout = "--format=%H%x00%an <%ae>%x00%aD%x00%s%x00%b"
    fields = git.fields("log", "-z", "--first-parent", f"-{_SEARCH_DEPTH}", layout)
    rows = (fields[start : start + 5] for start in range(0, len(fields), 5))
    log = [
        _Commit(id, author, date, subject, body.strip(), git)
        for id, author, date, subject, body in rows
    ][::-1]
    for index, commit in enumerate(log):
        if patch.trailers(commit.body, "Drop-when") or patch.trailers(
            commit.body, "Adds"
        ):
            return log[index:]
    raise SeriesError(
        f"no recent commit in {git.folder} has a Drop-when: trailer, so there is no series to read"
    )


def _edited(commit: _Commit, new_files: set[str]) -> list[str]:
    """The files of PyTorch that the commit edits. Those that it adds join `new_files`."""
    fields = commit.git.fields("diff-tree", "-r", "-z", f"{commit.id}^", commit.id)
    edited = []
    for line, path in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode, _, _, status = line[1:].split()
        if status == "A":
            new_files.add(path)
        elif path in new_files:
            if status == "D":
                new_files.remove(path)
        elif status != "M" or old_mode != new_mode:
            raise SeriesError(
                f'"{commit.subject}" deletes {path} or changes its mode, which a patch here cannot do'
            )
        else:
            edited.append(path)
    return edited


def _same_effect(old: Patch, commit: _Commit, edited: list[str]) -> bool:
    if (old.author, old.body, {*old.diffs}) != (commit.author, commit.body, {*edited}):
        return False
    with workbench.holding(edited, commit.before) as bench:
        return all(
            bench.try_diff(diff) and bench.read(path) == commit.after(path)
            for path, diff in old.diffs.items()
        )


def _diff(commit: _Commit, path: str, context: int) -> bytes:
    """It has `context` lines, or as many more as it takes for each hunk to fit in one place only."""
    with workbench.holding([path], commit.before) as bench:
        before = bench.tree_with(path, commit.before(path))
        after = bench.tree_with(path, commit.after(path))
        for lines in range(max(context, 1), _MOST_CONTEXT + 1):
            diff = bench.git.run("diff-tree", "-p", f"-U{lines}", before, after)
            # The blobs' names would tie the patch to one release.
            diff = re.sub(rb"(?m)^index .*\n", b"", diff, count=1)
            if context == 0:
                diff = hunks.without_trailing_context(diff)
            if not bench.choices(diff):
                break
    return diff


def _name(subject: str) -> str:
    words = "-".join(re.findall(r"[a-z0-9_]+", subject.lower())) or "change"
    return (words if len(words) <= 60 else words[:61].rsplit("-", 1)[0]) + ".patch"


def _place(
    commit: _Commit,
    edited: list[str],
    known: dict[Path, Patch],
    folder: Path,
    context: int | None,
) -> tuple[Path, Patch]:
    """A known patch that has the commit's effect, or else a new one in `folder`."""
    namesakes = {
        file: old for file, old in known.items() if old.subject == commit.subject
    }
    for file, old in namesakes.items():
        if (context is None or file.parent != folder) and _same_effect(
            old, commit, edited
        ):
            return file, old
    diffs = (diff for old in namesakes.values() for diff in old.diffs.values())
    used = map(hunks.least_context, diffs)
    lines = max(1, min(used, default=_DEFAULT_CONTEXT)) if context is None else context
    changes = {path: _diff(commit, path, lines) for path in edited}
    name = next((file.name for file in namesakes), _name(commit.subject))
    return folder / name, Patch(
        commit.author, commit.date, commit.subject, commit.body, changes
    )


def _copy_back(repo: Path, git: Git, paths: set[str]) -> dict[Path, bytes]:
    copies = {}
    for path in sorted(paths):
        file, content = repo / path, git.run("cat-file", "blob", f"HEAD:{path}")
        if file.exists() and (ours := file.read_bytes()) != content:
            # A version that the checkout has never seen is newer than its commits.
            blob = git.run("hash-object", "--stdin", stdin=ours).decode().strip()
            if git.attempt("cat-file", "-e", blob).returncode:
                print(f"Kept {path}: it changed here after the checkout got its copy")
                continue
        copies[file] = content
    return copies


def run(repo: Path, tree: Tree, context: int | None) -> None:
    git = Git(tree.root)
    git.require_clean()
    base = series.find_base(repo, tree.version) or "{}.{}.{}".format(
        *series.release(tree.version)
    )
    folder = repo / "patches" / base
    others = {other: series.files(repo, other) for other in series.bases(repo)}
    previous = others.pop(base, [])
    shared = [file for files in others.values() for file in files]
    known = {file: patch.load(file) for file in [*previous, *shared]}
    rejects = {
        patch.reject_file(path, file.stem)
        for file, old in known.items()
        for path in old.diffs
    }
    if left := sorted(path for path in rejects if (tree.root / path).exists()):
        raise SeriesError(
            f"the series would lose the hunks in {', '.join(left)}. Work them in and delete the files."
        )

    new_files: set[str] = set()
    placed: dict[Path, Patch] = {}
    for commit in _commits(git):
        file, made = _place(commit, _edited(commit, new_files), known, folder, context)
        if any(file.name == other.name for other in placed):
            raise SeriesError(
                f'"{commit.subject}" would share the name {file.name} with an earlier commit'
            )
        placed[file] = made
    globs = [glob for made in placed.values() for glob in made.globs]
    for glob in globs:
        if not (
            series.matching(tree.root, glob) & new_files or series.matching(repo, glob)
        ):
            raise SeriesError(f'"Adds: {glob}" matches no file')
    named = (series.matching(tree.root, glob) for glob in globs)
    if unnamed := sorted(new_files.difference(*named)):
        raise SeriesError(
            f"no Adds: trailer names these new files: {', '.join(unnamed)}"
        )

    wanted: dict[Path, bytes | None] = {
        file: made.render() for file, made in placed.items() if made != known.get(file)
    }
    wanted.update(
        {file: None for file in previous if file not in placed and file not in shared}
    )
    if list(placed) != previous:
        wanted[folder / "series"] = "".join(
            f"{os.path.relpath(file, folder)}\n" for file in placed
        ).encode()
    wanted.update(_copy_back(repo, git, new_files))
    changes = {
        file: new
        for file, new in wanted.items()
        if not file.exists() or file.read_bytes() != new
    }
    executable = [repo / path for path in new_files if is_executable(tree.root / path)]
    transaction.write(changes, repo / ".staging", executable)

    for file, new in changes.items():
        print(f"{'Removed' if new is None else 'Wrote'} {file.relative_to(repo)}")
    for other, files in others.items():
        for file in files:
            if file in changes:
                print(f"Series {other} shares {file.name}: run `verify`")
            elif file in previous and file not in placed and file.parent == folder:
                print(
                    f"Series {other} still lists {file.name}, which {base} has dropped"
                )
    print(
        f"Series {base}: {', '.join(file.stem for file in placed)}{'' if changes else ' (unchanged)'}"
    )
