# Owner(s): ["module: cuda graphs"]
"""A pytest marker holds for its own test, even if tests share a graph."""

import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from graph_liveness_utils import needs, needs_cuda

import torch
from torch.testing._internal.common_utils import run_tests, TestCase


IS_ADDON = torch.cuda.graph_liveness.__name__ != "torch.cuda.graph_liveness"
LOAD = [] if IS_ADDON else ["-p", "torch.cuda.graph_liveness.pytest_plugin"]

SUITE = """
import contextlib
import pytest, torch

marker = pytest.mark.cuda_graph_liveness

@pytest.fixture(scope="class")
def graph():
    x, graph = torch.empty(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    del x
    return graph

def swallow(graph):
    with contextlib.suppress(RuntimeError):
        graph.replay()

class TestIgnore:
    @marker(ignore="dead-input")
    def test_ignored(self, graph): graph.replay()
    def test_next(self, graph): graph.replay()
    @marker(ignore=True)
    def test_ignored_again(self, graph): graph.replay()
    def test_next_again(self, graph): graph.replay()

class TestSwallow:
    @marker(ignore="dead-input")
    def test_before_swallowed(self, graph): swallow(graph)
    def test_swallowed(self, graph): swallow(graph)
    def test_swallowed_again(self, graph): swallow(graph)

class TestExpect:
    @marker(expect="dead-input")
    @pytest.mark.parametrize("turn", [1, 2])
    def test_expected(self, graph, turn): swallow(graph)
    @marker(expect="dead-input")
    @marker(ignore=["dropped-gradient"])
    def test_stacked(self, graph): swallow(graph)
    @marker(expect="dead-input")
    @marker(ignore=["dropped-gradient"])
    def test_stacked_and_unmet(self): pass
"""


@needs_cuda
@needs("pytest")
class TestMarkersOnSharedGraphs(TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_suite.py").write_text(SUITE)
            options = *LOAD, "--cuda-graph-liveness", "--junitxml=results.xml"
            command = sys.executable, "-m", "pytest", *options
            subprocess.run(command, cwd=folder, capture_output=True, timeout=280)
            cases = ElementTree.parse(Path(folder, "results.xml")).iter("testcase")
        # For each test, why it did not pass.
        cls.failures = {
            case.get("name"): "".join(each.text or each.tag for each in case)
            for case in cases
        }

    def test_ignore_holds_in_its_test(self):
        for name in ("test_ignored", "test_ignored_again", "test_before_swallowed"):
            self.assertEqual(self.failures[name], "")

    def test_ignore_does_not_reach_the_next_test(self):
        for name in ("test_next", "test_next_again", "test_swallowed"):
            self.assertIn("1 dead tensor(s)", self.failures[name])

    def test_each_test_that_swallows_the_error_fails(self):
        self.assertIn("1 dead tensor(s)", self.failures["test_swallowed_again"])

    def test_stacked_markers_add_up(self):
        self.assertEqual(self.failures["test_stacked"], "")
        self.assertIn("dead-input", self.failures["test_stacked_and_unmet"])

    def test_expect_is_met_each_time(self):
        for name in ("test_expected[1]", "test_expected[2]"):
            self.assertEqual(self.failures[name], "")


if __name__ == "__main__":
    run_tests()
