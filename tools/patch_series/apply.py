"""`apply`: brings a tree to the state of its base plus some, all or none of the series."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from . import record, series, transaction, workbench
from .errors import Conflict, SeriesError
from .record import Record
from .series import Step
from .tree import is_executable, Tree
from .workbench import Reader


# The content that each file should have, or None if it should go.
_Files = dict[str, bytes | None]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a folder.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _choose(
    repo: Path,
    steps: list[Step],
    only: Sequence[str],
    recorded: list[str],
    revert: bool,
) -> list[Step]:
    named = series.named(steps, only)
    # To go on would take those patches out, which nobody asked for.
    if unknown := series.unknown_names(repo, steps, recorded):
        raise SeriesError(
            f"the tree has {', '.join(unknown)}, which the series no longer has. "
            "Run `apply` or `apply --revert` with no --only first."
        )
    # What an earlier release recorded as a feature may be a group today.
    applied = series.resolve(steps, recorded)
    if not revert:
        return series.with_needs(steps, applied | named)
    kept = [feature for feature in series.features(steps) if feature in applied - named]
    if dependents := [
        feature
        for feature in kept
        if named.intersection(series.features(series.with_needs(steps, [feature])))
    ]:
        raise SeriesError(
            f"these patches need {', '.join(sorted(named))}: {', '.join(dependents)}. "
            "Revert them too, with an --only for each."
        )
    return series.with_needs(steps, kept)


def _patched(steps: list[Step], base: Reader) -> dict[str, bytes]:
    paths = workbench.edited_paths(steps)
    with workbench.holding(paths, base) as bench:
        bench.take_out(steps)
        for step in steps:
            bench.apply(step)
            workbench.require_room(step, base)
            paths += step.adds
        return {path: (bench.git.folder / path).read_bytes() for path in paths}


def _plan(tree: Tree, steps: list[Step], before: Record) -> tuple[_Files, Record]:
    base = cache(partial(before.without_series, tree))
    files = _patched(steps, base)
    after = Record(series.features(steps))
    added = {path for step in steps for path in step.adds}
    for path, content in files.items():
        # An added file stays ours when the same edit was made to it and to its source.
        original = None if path in added and path in before.written else base(path)
        if content != original:
            after.written[path] = content
            if original is not None:
                after.original[path] = original
    dropped = {path: base(path) for path in before.written if path not in files}
    for path, kept in dropped.items():
        if kept is not None and path not in before.original:
            raise Conflict(
                f"{path} was edited after it was added, and would now be deleted. Move it away."
            )
    made = (
        folder.relative_to(tree.root).as_posix()
        for path in files
        for folder in transaction.missing_folders(tree.root / path)
    )
    after.folders = sorted({*before.folders, *made})
    return {**dropped, **files}, after


def _under_way(tree: Tree, changes: _Files, after: Record) -> Record:
    """A record that is right whether or not each of the changes has been made yet."""
    now = {path: text for path in changes if (text := tree.read(path)) is not None}
    restored = {
        path: text
        for path, text in changes.items()
        if text is not None and path not in after.written
    }
    return replace(
        after,
        written={**now, **after.written},
        original={**restored, **after.original},
        earlier=now,
    )


def _write(tree: Tree, changes: _Files, after: Record, steps: list[Step]) -> None:
    folder, file = tree.root / record.FOLDER, tree.root / record.FILE
    # This keeps the folder out of `git status`.
    ignore = folder / ".gitignore"
    executable = [
        tree.root / path
        for step in steps
        for path, source in step.adds.items()
        if is_executable(source)
    ]
    write = partial(
        transaction.write, staging=folder / "staging", executable=executable
    )
    if changes:
        # The record is the first to come and the last to go, so the run after a kill can finish or undo this one.
        notes = {ignore: b"*\n", file: _under_way(tree, changes, after).render()}
        write({**notes, **{tree.root / path: text for path, text in changes.items()}})
    for made in reversed(after.folders):
        # Only the empty ones go.
        with suppress(OSError):
            (tree.root / made).rmdir()
    if after.written:
        write(
            {} if tree.read(record.FILE) == after.render() else {file: after.render()}
        )
    elif folder.exists():
        write({file: None, ignore: None})
        with suppress(OSError):
            folder.rmdir()


def run(
    repo: Path, tree: Tree, *, check: bool, revert: bool, only: Sequence[str]
) -> None:
    with _locked(tree.root):
        before = Record.load(tree)
        steps = []
        if only or not revert:
            base = series.require_base(repo, tree.version)
            steps = series.load(repo, base)
            if only:
                steps = _choose(repo, steps, only, before.patches, revert)
            chosen = ", ".join(series.features(steps)) or "no patches"
            print(f"PyTorch {tree.version}, series {base}: {chosen}")
        try:
            wanted, after = _plan(tree, steps, before)
        except Conflict as conflict:
            raise Conflict(f"{conflict}\nNothing was changed.") from None
        changes = {
            path: content
            for path, content in sorted(wanted.items())
            if content != tree.read(path)
        }
        report = [
            f"  {'remove' if content is None else 'add' if tree.read(path) is None else 'update':6} {path}"
            for path, content in changes.items()
        ]
        if not check:
            with transaction.uninterrupted():
                _write(tree, changes, after, steps)
    if changes:
        verb = "Would change" if check else "Changed"
        print(*report, f"{verb} {len(changes)} file(s) in {tree.root}", sep="\n")
    elif revert:
        print("Nothing that `apply` wrote is left to revert.")
    else:
        print("The tree is up to date.")
