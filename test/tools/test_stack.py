# Owner(s): ["module: cuda graphs"]
"""Holds this repository's own series to what a stack of pull requests needs.

To mend a failure, name the file in the Adds: trailer of the patch where it belongs.
"""

import ast
import functools
import re
import sys
from pathlib import Path

from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


REPO = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(REPO / "tools"))

from patch_series import series  # noqa: E402


# PyTorch's CI refuses a pull request that adds and removes more.
MOST_LINES = 2000
LAYER = re.compile(
    "/(names|owners|strict|compare|results|stepping|tools)/|pytest_plugin|__main__"
)
each_base = parametrize(
    "base", series.bases(REPO), name_fn=lambda base: base.replace(".", "_")
)


@functools.cache
def steps_of(base):
    return series.load(REPO, base)


def chosen(base, name):
    return series.with_needs(steps_of(base), [name])


def size(step):
    hunks = b"".join(step.patch.diffs.values())
    changed = len(re.findall(rb"(?m)^(?!--- a/|\+\+\+ b/)[-+]", hunks))
    return changed + sum(file.read_bytes().count(b"\n") for file in step.adds.values())


def imports(node):
    """The modules that running the code can import, as (level, dotted name)."""
    if isinstance(node, ast.Import):
        yield from ((0, alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        names = [node.module] if node.module else [each.name for each in node.names]
        yield from ((node.level, name) for name in names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


@functools.cache
def needs(file):
    """The files of this repository that one includes or imports."""
    if file.suffix == ".py":
        wanted = [
            folder / (name.replace(".", "/") + end)
            for level, name in imports(ast.parse(file.read_text()))
            for folder in (
                [file.parents[level - 1]]
                if level
                else [file.parent, REPO / "test", REPO]
            )
            for end in (".py", "/__init__.py")
        ]
    else:
        wanted = [
            folder / name
            for name in re.findall(r'(?m)^#include [<"](.*)[>"]', file.read_text())
            for folder in (file.parent, REPO, REPO / "aten/src")
        ]
    return {each for each in wanted if each.is_file()}


@instantiate_parametrized_tests
class TestStack(TestCase):
    @each_base
    def test_no_commit_is_too_large(self, base):
        sizes = {step.name: size(step) for step in steps_of(base)}
        self.assertEqual({k: n for k, n in sizes.items() if n > MOST_LINES}, {})

    @each_base
    def test_no_commit_needs_a_later_one(self, base):
        present, early = set(), []
        for step in steps_of(base):
            present.update(step.adds.values())
            early += [
                f"{step.name}: {path} needs {need.name}"
                for path, file in step.adds.items()
                for need in needs(file) - present
            ]
        self.assertEqual("\n".join(early), "")

    @each_base
    def test_every_source_is_in_some_commit(self, base):
        sources = {
            path
            for top in ("aten", "c10", "torch")
            for path in series.matching(REPO, f"{top}/**")
        }
        added = {path for step in steps_of(base) for path in step.adds}
        self.assertEqual(sorted(sources - added), [])

    @each_base
    def test_the_guard_comes_first_and_then_the_core(self, base):
        steps = [s for s in steps_of(base) if not s.name.startswith("backport-")]
        self.assertEqual(steps[0].name, "zero-tensor-copy")
        in_core = ["core" in step.groups for step in steps[1:]]
        self.assertEqual(in_core, sorted(in_core, reverse=True))
        self.assertLess([s.name for s in steps].index("python-api"), 8)

    @each_base
    def test_the_core_has_no_file_of_a_layer(self, base):
        core = [path for step in chosen(base, "core") for path in step.adds]
        self.assertIn("torch/cuda/graph_liveness/_hooks.py", core)
        self.assertEqual([*filter(LAYER.search, core)], [])

    @each_base
    def test_each_choice_has_all_that_it_needs(self, base):
        for name in series.features(steps_of(base)) + series.groups(steps_of(base)):
            files = {it for step in chosen(base, name) for it in step.adds.values()}
            self.assertEqual(
                {need for it in files for need in needs(it)} - files, set(), name
            )

    @each_base
    def test_the_released_names_keep_their_meaning(self, base):
        def paths(name):
            steps = chosen(base, name)
            return {path for step in steps for path in (*step.adds, *step.patch.diffs)}

        graph, strict = (
            "aten/src/ATen/cuda/CUDAGraph.cpp",
            "aten/src/ATen/cuda/liveness/strict/Strict.h",
        )
        tracker, hooks, api = map(
            paths, ("liveness-tracker", "cudagraph-hooks", "python-api")
        )
        self.assertEqual(
            (strict in tracker, graph in tracker, graph in hooks), (True, False, True)
        )
        self.assertLess(tracker, hooks)
        self.assertEqual([it for it in hooks if it.startswith("torch/c")], [])
        everything = {
            path for step in steps_of(base) for path in (*step.adds, *step.patch.diffs)
        }
        self.assertEqual(everything - api, paths("zero-tensor-copy"))


if __name__ == "__main__":
    run_tests()
