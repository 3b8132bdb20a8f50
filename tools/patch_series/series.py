"""Finds the series for a version of PyTorch, and reads it."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import patch
from .errors import SeriesError
from .patch import Patch


# The add-on's twin of the graphs.py hunks shares its path with a file of PyTorch.
_NEVER_ADDED = re.compile(
    r"^torch/cuda/graphs\.py$|(^|/)(\.|__pycache__/)|(\.pyc|\.orig|\.rej|~)$"
)


@dataclass(frozen=True)
class Step:
    """A patch, with the files that it adds."""

    name: str
    patch: Patch
    adds: dict[str, Path]

    @property
    def feature(self) -> str:
        """The patches of one feature come and go together."""
        return next(iter(patch.trailers(self.patch.body, "Part-of")), self.name)

    @property
    def groups(self) -> list[str]:
        """The names of the wider sets that its feature is in. They may overlap."""
        return patch.trailers(self.patch.body, "Part-of")[1:]

    @property
    def needs(self) -> list[str]:
        return patch.trailers(self.patch.body, "Needs")


def release(version: str) -> tuple[int, int, int]:
    match = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
    if match is None:
        raise SeriesError(f'"{version[:40]}" is not a version of PyTorch')
    return int(match[1]), int(match[2]), int(match[3] or 0)


def bases(repo: Path) -> list[str]:
    return sorted(
        (file.parent.name for file in repo.glob("patches/[0-9]*/series")), key=release
    )


def find_base(repo: Path, version: str) -> str | None:
    """The base with the same major and minor version, and of those the closest."""
    wanted = release(version)
    fitting = [base for base in bases(repo) if release(base)[:2] == wanted[:2]]
    return min(
        fitting, key=lambda base: abs(release(base)[2] - wanted[2]), default=None
    )


def require_base(repo: Path, version: str) -> str:
    base = find_base(repo, version)
    if base is None:
        raise SeriesError(
            f"there is no series for PyTorch {version}, only for: {', '.join(bases(repo)) or 'none'}. "
            "docs/upstreaming.md says how to rebase one."
        )
    return base


def files(repo: Path, base: str) -> list[Path]:
    order = repo / "patches" / base / "series"
    lines = (
        line.partition("#")[0].strip()
        for line in order.read_text(encoding="utf-8-sig").splitlines()
    )
    listed = [Path(os.path.normpath(order.parent / line)) for line in lines if line]
    for file in listed:
        if not file.is_file():
            raise SeriesError(f"{order} lists {file}, which does not exist")
    if not listed or len({file.stem for file in listed}) < len(listed):
        raise SeriesError(f"{order} must list at least one patch, and no name twice")
    return listed


def matching(root: Path, glob: str) -> set[str]:
    found = root.glob(f"{glob}/*" if glob.endswith("**") else glob)
    paths = (file.relative_to(root).as_posix() for file in found if file.is_file())
    return {path for path in paths if not _NEVER_ADDED.search(path)}


def load(repo: Path, base: str) -> list[Step]:
    """A file belongs to the patch with the longest glob for it, and of those the first."""
    steps = [Step(file.stem, patch.load(file), {}) for file in files(repo, base)]
    # A record that held such a name would not say which of the two was applied.
    if both := set(features(steps)).intersection(groups(steps)):
        raise SeriesError(
            f"{min(both)} is both a feature and a group. Put another name first in Part-of:."
        )
    for step in steps:
        if unknown := unknown_names(repo, steps, step.needs):
            raise SeriesError(f"{step.name} names {unknown[0]}, which is no patch")
    claims = [(glob, step) for step in steps for glob in step.patch.globs]
    taken: set[str] = set()
    for glob, step in sorted(claims, key=lambda claim: -len(claim[0])):
        paths = matching(repo, glob)
        if not paths:
            raise SeriesError(f'"Adds: {glob}" matches no file in {repo}')
        step.adds.update({path: repo / path for path in sorted(paths - taken)})
        taken |= paths
    return steps


def features(steps: Sequence[Step]) -> list[str]:
    return list(dict.fromkeys(step.feature for step in steps))


def groups(steps: Sequence[Step]) -> list[str]:
    return list(dict.fromkeys(group for step in steps for group in step.groups))


def resolve(steps: Sequence[Step], names: Collection[str]) -> set[str]:
    """The features that the names stand for. A patch's name counts only if no feature or group has it."""
    of_patches = set(names).difference(features(steps), groups(steps))
    return {
        step.feature
        for step in steps
        if step.name in of_patches or not {step.feature, *step.groups}.isdisjoint(names)
    }


def unknown_names(repo: Path, steps: Sequence[Step], names: Sequence[str]) -> list[str]:
    """A patch that only other series have, such as a backport, is known."""
    patches = {file.stem for file in repo.glob("patches/*/*.patch")}
    return [
        name for name in names if name not in patches and not resolve(steps, [name])
    ]


def named(steps: Sequence[Step], only: Sequence[str]) -> set[str]:
    """The features that the values of `--only` stand for."""
    names = {Path(name).name.removesuffix(".patch") for name in only}
    if unknown := sorted(name for name in names if not resolve(steps, [name])):
        raise SeriesError(
            f"the series has no patch {', '.join(unknown)}. It has: {', '.join(features(steps) + groups(steps))}"
        )
    return resolve(steps, names)


def with_needs(steps: Sequence[Step], names: Collection[str]) -> list[Step]:
    """The steps that the names stand for, and those of all that they need."""
    wanted = resolve(steps, names)
    chosen = [step for step in steps if step.feature in wanted]
    more = resolve(steps, [need for step in chosen for need in step.needs]) - wanted
    return with_needs(steps, wanted | more) if more else chosen
