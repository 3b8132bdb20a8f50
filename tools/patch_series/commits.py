"""`export`, `import` and `scaffold`: turn the series into git commits."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from . import patch, record, series, transaction, workbench
from .errors import Ambiguous, Conflict, SeriesError
from .git import Git
from .record import Record
from .series import Step
from .tree import is_executable, Tree
from .wheel import Wheel
from .workbench import Workbench


def _require_unpatched(tree: Tree) -> None:
    if tree.read(record.FILE) is not None:
        raise SeriesError(
            f"the series is applied to {tree.root}. Run `apply --revert` first."
        )


def _commit(git: Git, step: Step, body: str) -> None:
    git.commit(
        f"{step.patch.subject}\n\n{body}",
        f"--author={step.patch.author}",
        f"--date={step.patch.date}",
    )


def export(
    repo: Path, tree: Tree, out: Path, *, strip_trailers: bool, only: Sequence[str]
) -> None:
    steps = series.load(repo, series.require_base(repo, tree.version))
    chosen = series.with_needs(steps, series.named(steps, only)) if only else steps
    base = partial(Record.load(tree).without_series, tree)
    mails: dict[Path, bytes] = {}
    with workbench.holding(workbench.edited_paths(steps), base) as bench:
        for path in filter(base, workbench.edited_paths(steps)):
            shutil.copymode(tree.root / path, bench.git.folder / path)
        bench.take_out(steps)
        bench.git.run("add", "--all")
        bench.git.commit("Base")
        for number, step in enumerate(chosen, 1):
            bench.apply(step)
            bench.git.run("add", "--force", "--", *step.patch.diffs, *step.adds)
            body = step.patch.body
            body = patch.without_trailers(body) if strip_trailers else body
            _commit(bench.git, step, body)
            mails[out / f"{number:04}-{step.name}.patch"] = bench.git.run(
                "format-patch", "-1", "--stdout", "--zero-commit", "--no-signature"
            )
    # `git am OUT/*.patch` would pick up the leftovers of another series.
    if strays := sorted(file.name for file in out.glob("*.patch") if file not in mails):
        raise SeriesError(
            f"{out} holds other patches: {', '.join(strays)}. Delete them or name another folder."
        )
    transaction.write(mails, staging=out / ".staging")
    print(*mails, sep="\n")


def _edit_what_fits(bench: Workbench, step: Step, path: str) -> bytes | None:
    """Returns the hunks that were left out, if any were."""
    try:
        bench.edit(step, path)
        return None
    except Conflict as conflict:
        if not isinstance(conflict, Ambiguous):
            bench.try_diff(step.patch.diffs[path], "--reject")
    left_out = bench.read(f"{path}.rej") or step.patch.diffs[path]
    (bench.git.folder / f"{path}.rej").unlink(missing_ok=True)
    return left_out


def _commit_what_fits(git: Git, steps: list[Step], base: str) -> dict[str, bytes]:
    """Returns the .rej files that must be written."""
    paths = workbench.edited_paths(steps)
    entries = git.fields("ls-tree", "-z", "HEAD", "--", *paths)
    modes = {entry.split("\t", 1)[1]: entry.split()[0] for entry in entries}

    def read(path: str) -> bytes | None:
        return git.run("cat-file", "blob", f"HEAD:{path}") if path in modes else None

    rejects = {}
    with workbench.holding(paths, read) as bench:
        for step in steps:
            for path in step.patch.diffs:
                if left_out := _edit_what_fits(bench, step, path):
                    rejects[patch.reject_file(path, step.name)] = left_out
            bench.add_files(step)
            for path, source in step.adds.items():
                modes[path] = "100755" if is_executable(source) else "100644"
            for path in (*step.patch.diffs, *step.adds):
                if (content := bench.read(path)) is not None:
                    git.stage(path, content, modes[path])
                    git.run("checkout-index", "--force", "--index", "--", path)
            _commit(git, step, step.patch.body)
            print(f"Committed {base}/{step.name}")
    return rejects


def import_series(repo: Path, tree: Tree) -> None:
    """Commits the tree's series, or else the closest older one. Hunks that do not fit are left in .rej files."""
    git = Git(tree.root)
    git.require_clean()
    _require_unpatched(tree)
    newest = git.run("log", "-1", "--format=%B").decode(errors="replace")
    if patch.trailers(newest, "Drop-when"):
        raise SeriesError(f"{tree.root} has the series' commits already")
    older = [
        base
        for base in series.bases(repo)
        if series.release(base) < series.release(tree.version)
    ]
    base = series.find_base(repo, tree.version) or (
        older[-1] if older else series.require_base(repo, tree.version)
    )
    steps = series.load(repo, base)
    for step in steps:
        workbench.require_room(step, tree.read)
    with transaction.uninterrupted():
        rejects = _commit_what_fits(git, steps, base)
        files = {tree.root / path: hunks for path, hunks in rejects.items()}
        transaction.write(files, staging=tree.root / ".graph-liveness-staging")
    if listing := "".join(f"\n  {path}" for path in rejects):
        raise Conflict(
            f"these hunks did not fit and were left out. Amend their commits, then refresh:{listing}"
        )


def scaffold(source: Tree, out: Path, wheel: Wheel | None) -> None:
    """A wheel's files, laid over the source of another version, stand in for a source that is not to be had."""
    if out.exists() and any(out.iterdir()):
        raise SeriesError(f"{out} is not empty")
    if out.resolve().is_relative_to(source.root):
        raise SeriesError(f"{out} lies inside {source.root}")
    _require_unpatched(source)
    shutil.copytree(
        source.root,
        out,
        symlinks=True,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".git", ".pc"),
    )
    version = source.version
    if wheel is not None:
        version = wheel.version
        (out / "version.txt").write_text(f"{version}\n")
        for file in out.rglob("*"):
            if (
                not file.is_symlink()
                and (content := wheel.read(file.relative_to(out).as_posix()))
                is not None
            ):
                file.write_bytes(content)
    git = Git(out, isolated=True)
    git.run("init", "-q", "--template=")
    git.run("config", "gc.auto", "0")
    git.run("add", "--all", "--force")
    git.commit(f"PyTorch {version}")
    print(f"{out} is a git checkout of PyTorch {version}")
