"""What `apply` did to a tree. It is kept in the tree, so that it can be undone after the series has changed."""

import json
from dataclasses import dataclass, field

from .errors import Conflict, SeriesError
from .git import scratch
from .tree import require_relative, Tree


FOLDER = ".graph-liveness"
FILE = f"{FOLDER}/applied.json"


@dataclass
class Record:
    patches: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    written: dict[str, bytes] = field(default_factory=dict)
    # Files that were added have no entry here.
    original: dict[str, bytes] = field(default_factory=dict)
    # Empty unless a run is under way, or was killed: what each file held when that run began.
    earlier: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def load(cls, tree: Tree) -> "Record":
        text = tree.read(FILE)
        if text is None:
            return cls()
        try:
            data = {"earlier": {}, **json.loads(text)}
            written, original, earlier = (
                {
                    require_relative(path): content.encode("latin-1")
                    for path, content in data[key].items()
                }
                for key in ("written", "original", "earlier")
            )
            return cls(
                list(data["patches"]),
                [require_relative(path) for path in data["folders"]],
                written,
                original,
                earlier,
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SeriesError(
                f"{tree.root / FILE} is damaged. Restore the patched files, then delete it."
            ) from None

    def render(self) -> bytes:
        return json.dumps(
            vars(self),
            indent=1,
            sort_keys=True,
            default=lambda data: data.decode("latin-1"),
        ).encode()

    def without_series(self, tree: Tree, path: str) -> bytes | None:
        """The file as it would be had the series never been applied. An added file that was edited stays."""
        current = tree.read(path)
        if path not in self.written or current is None:
            return current
        if current in (self.written[path], self.earlier.get(path)):
            return self.original.get(path)
        if path not in self.original:
            return current
        sides = {"now": current, "was": self.written[path], "old": self.original[path]}
        with scratch() as git:
            for name, content in sides.items():
                (git.folder / name).write_bytes(content)
            merged = git.attempt("merge-file", "--stdout", *sides)
        if merged.returncode:
            raise Conflict(
                f"{path} was edited after it was patched, and the edits touch the patched lines. Undo them."
            )
        return merged.stdout
