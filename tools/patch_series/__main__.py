"""The command line."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from . import apply, commits, refresh, verify
from .errors import SeriesError
from .tree import Tree
from .wheel import Wheel


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="patch_series", description="Works with the series under patches/."
    )
    parser.add_argument(
        "--repo",
        type=Path,
        default=Path(__file__).resolve().parents[2],
        help="holds patches/ and the added files",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, summary: str, *, tree: bool = True
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        if tree:
            sub.add_argument(
                "tree", metavar="DIR", type=Path, help="a PyTorch source tree"
            )
        return sub

    sub = command("apply", "patch a tree and copy in the new files, all or nothing")
    sub.add_argument(
        "--check", action="store_true", help="say what would change, and write nothing"
    )
    sub.add_argument("--revert", action="store_true", help="undo an earlier apply")
    sub.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAME",
        help="add just this patch or group and what it needs, or revert just this one",
    )

    sub = command("export", "write the series as whole commits for `git am`")
    sub.add_argument("out", metavar="OUT", type=Path)
    sub.add_argument(
        "--strip-trailers",
        action="store_true",
        help="leave out Forwarded:, Drop-when: and our other trailers",
    )
    sub.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAME",
        help="write just this patch or group and what it needs",
    )

    sub = command("scaffold", "copy a source tree into a new git checkout")
    sub.add_argument("out", metavar="OUT", type=Path)
    sub.add_argument(
        "--wheel",
        type=Path,
        help="take the version, Python files and headers from this torch",
    )

    command("import", "commit the series in a git checkout, to edit or rebase it")

    sub = command(
        "refresh", "rewrite patches/ and the added files from a checkout's commits"
    )
    sub.add_argument(
        "-U",
        "--context",
        type=int,
        choices=range(11),
        metavar="N",
        help="redo this base's patches with N lines",
    )

    sub = command(
        "verify", "check that each series applies to its base with no fuzz", tree=False
    )
    sub.add_argument(
        "sources",
        metavar="SOURCE",
        type=Path,
        nargs="*",
        help="a tree, wheel or installed torch",
    )
    sub.add_argument(
        "--base", action="append", default=[], help="check just this series"
    )
    sub.add_argument(
        "--strict",
        action="store_true",
        help="fail for a line of context that a wheel cannot confirm",
    )
    sub.add_argument(
        "--cache",
        type=Path,
        help="for the wheels of bases with no SOURCE (default: build/wheels)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    repo = args.repo.resolve()
    try:
        if args.command == "apply":
            apply.run(
                repo,
                Tree(args.tree),
                check=args.check,
                revert=args.revert,
                only=args.only,
            )
        elif args.command == "export":
            commits.export(
                repo,
                Tree(args.tree),
                args.out,
                strip_trailers=args.strip_trailers,
                only=args.only,
            )
        elif args.command == "scaffold":
            commits.scaffold(
                Tree(args.tree), args.out, Wheel(args.wheel) if args.wheel else None
            )
        elif args.command == "import":
            commits.import_series(repo, Tree(args.tree))
        elif args.command == "refresh":
            refresh.run(repo, Tree(args.tree), args.context)
        elif args.command == "verify":
            cache = args.cache or repo / "build" / "wheels"
            verify.run(repo, args.sources, args.base, cache, strict=args.strict)
    except (SeriesError, OSError) as error:
        sys.stdout.flush()
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    # As an exception, the signal lets the scratch folders be removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
