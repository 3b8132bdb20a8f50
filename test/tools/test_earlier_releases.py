# Owner(s): ["module: cuda graphs"]
"""Today's code on the files that earlier releases left behind. Needs no GPU.

Each folder of released/ is named after a commit. Never edit one: files like these are out there.

applied.json      what that commit's `apply` recorded in Debian's 2.6.0, with each file's text left out
report.jsonl*     made-up findings, as that commit wrote them
suppressions.txt  the rules in that commit's manual, and one for each of its kinds
"""

import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path

from test_patch_series import snapshot, write

from torch.cuda import graph_liveness
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


REPO = Path(__file__).resolve().parents[2]
RELEASED = Path(__file__).resolve().parent / "released"
sys.path.insert(0, str(REPO / "tools"))

from patch_series import hunks, series  # noqa: E402
from patch_series.__main__ import main  # noqa: E402


each_release = parametrize("commit", ["34027bb", "3b50aea"])


def stand_in_source():
    """Just the lines that today's series for 2.6.0 expects."""
    files = {"version.txt": "2.6.0a0\n"}
    for step in series.load(REPO, "2.6.0"):
        for path, diff in step.patch.diffs.items():
            lines = [*hunks.expected_lines(diff), "the rest"]
            files[path] = files.get(path, "") + "".join(f"{it}\n" for it in lines)
    return files


def fields_of(value, like):
    """The value as JSON would hold it, with the fields that `like` has."""
    if isinstance(like, dict):
        return {key: fields_of(getattr(value, key), like[key]) for key in like}
    if isinstance(like, list):
        return [fields_of(*pair) for pair in zip(value, like, strict=True)]
    return value


@instantiate_parametrized_tests
class TestEarlierReleases(TestCase):
    def apply(self, tree, *options):
        self.assertEqual(main(["apply", str(tree), *options]), 0)

    @each_release
    @parametrize("update", [False, True])
    def test_patched_tree(self, commit, update):
        top = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, top)
        tree, fresh = top / "tree", top / "fresh"
        record = json.loads((RELEASED / commit / "applied.json").read_text())
        source = dict.fromkeys(record["original"], "text\n") | stand_in_source()
        write(tree, source)
        # The source had each folder that the release did not make.
        folders = {str(it) for path in record["written"] for it in Path(path).parents}
        for folder in folders.difference(record["folders"]):
            (tree / folder).mkdir(parents=True, exist_ok=True)
        shutil.copytree(tree, fresh)
        bare = snapshot(tree)

        record["original"] = {path: source[path] for path in record["original"]}
        record["written"] = {
            path: f"{commit}\n{source.get(path, '')}" for path in record["written"]
        }
        write(tree, record["written"])
        notes = {".gitignore": "*\n", "applied.json": json.dumps(record)}
        write(tree / ".graph-liveness", notes)
        if update:
            # This one reads the names that the release recorded.
            self.apply(tree, "--only", "core")
            self.apply(fresh)
            updated, wanted = snapshot(tree), snapshot(fresh)
            odd = {path for path, _ in updated.items() ^ wanted.items()}
            # The record may still list a folder that has gone.
            self.assertEqual(" ".join(odd - {".graph-liveness/applied.json"}), "")
        self.apply(tree, "--revert")
        self.assertTrue(snapshot(tree) == bare)

    @parametrize(
        "name",
        ["34027bb/report.jsonl", "3b50aea/report.jsonl", "3b50aea/report.jsonl.gz"],
        name_fn=lambda name: name.replace("/", "_").replace(".", "_"),
    )
    def test_report_file(self, name):
        path = RELEASED / name
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            written = [json.loads(line) for line in file]
        self.assertEqual({line.pop("version") for line in written}, {1})
        read = graph_liveness.read_report_file(path)
        self.assertEqual(fields_of(read, written), written)

    @each_release
    def test_suppression_file(self, commit):
        path = RELEASED / commit / "suppressions.txt"
        self.addCleanup(graph_liveness.set_suppression_file, None)
        graph_liveness.set_suppression_file(path)
        lines = enumerate(path.read_text().splitlines(), 1)
        self.assertEqual(
            [str(rule) for rule in graph_liveness.unused_suppressions()],
            [f"line {n}: {line.partition(' #')[0].strip()}" for n, line in lines],
        )


if __name__ == "__main__":
    run_tests()
