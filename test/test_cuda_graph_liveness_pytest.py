# Owner(s): ["module: cuda graphs"]
"""`pytest --cuda-graph-liveness`, run on small suites in child processes."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from graph_liveness_utils import needs, needs_cuda

import torch
from torch.testing._internal.common_utils import run_tests, TestCase


FLAG = "--cuda-graph-liveness"
IS_ADDON = torch.cuda.graph_liveness.__name__ != "torch.cuda.graph_liveness"
LOAD = [] if IS_ADDON else ["-p", "torch.cuda.graph_liveness.pytest_plugin"]

HELPERS = """
import contextlib, os, threading, unittest
import pytest, torch

marker = pytest.mark.cuda_graph_liveness

def replay(is_dead=True):
    x, graph = torch.empty(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    if is_dead:
        del x
    graph.replay()

def swallow():
    with contextlib.suppress(RuntimeError):
        replay()
"""

SUITE = """
def test_healthy(): replay(is_dead=False)
def test_raised(): replay()
def test_swallowed(): swallow()

def test_caught():
    with pytest.raises(RuntimeError):
        replay()

def test_thread():
    thread = threading.Thread(target=swallow)
    thread.start()
    thread.join()

def test_then_skipped():
    swallow()
    pytest.skip()

def test_then_failed():
    swallow()
    assert False

@pytest.fixture
def before(): swallow()
def test_setup(before): pass

@pytest.fixture
def after():
    yield
    swallow()
def test_teardown(after): pass

class TestUnit(unittest.TestCase):
    def test_unittest(self): swallow()

@pytest.mark.xfail
def test_xfail_raised(): replay()
@pytest.mark.xfail
def test_xfail_swallowed(): swallow()

@marker(expect="Dead_Input")
def test_expected(): swallow()
@marker(expect=True)
def test_expected_any(): swallow()
@marker(expect=True)
def test_expected_none(): pass
@marker(expect=["dropped-gradient"])
def test_expected_other(): swallow()

@marker(ignore="dead-input")
def test_ignored(): replay()
@marker(ignore=True)
def test_ignored_any(): replay()
@marker(ignore="dropped-gradient")
def test_ignored_other(): swallow()

@marker(ignore="dead")
def test_wrong_kind(): pass
@marker("dead-input")
def test_wrong_marker(): pass

def test_last(): replay(is_dead=False)
"""

DEAD = r"(?s)1 dead tensor.*del x"
OUTCOMES = {
    "healthy": ("passed", ""),
    "raised": ("failure", DEAD),
    "swallowed": ("failure", DEAD),
    "caught": ("failure", DEAD + r".*cuda_graph_liveness\(expect='dead-input'\)"),
    "thread": ("failure", DEAD),
    "then_skipped": ("failure", DEAD),
    "then_failed": ("failure", "assert False"),
    "setup": ("error", DEAD),
    "teardown": ("error", DEAD),
    "unittest": ("failure", DEAD),
    "xfail_raised": ("skipped", ""),
    "xfail_swallowed": ("failure", DEAD),
    "expected": ("passed", ""),
    "expected_any": ("passed", ""),
    "expected_none": ("failure", r"Expected a CUDA graph finding \(any\)"),
    "expected_other": ("failure", DEAD),
    "ignored": ("passed", ""),
    "ignored_any": ("passed", ""),
    "ignored_other": ("failure", DEAD),
    "wrong_kind": ("error", "'dead' is not a kind of finding"),
    "wrong_marker": ("error", "takes expect= or ignore="),
    "last": ("passed", ""),
}


class TestPytestPlugin(TestCase):
    def run_pytest(self, source, *flags, start=("-m", "pytest"), **variables):
        """Returns the process, and each test's outcome and text."""
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTEST_", "TORCH_CUDA_GRAPH_LIVENESS"))
        }
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_it.py").write_text(source)
            options = ["--strict-markers", "--junitxml=out.xml", *LOAD, *flags]
            done = subprocess.run(
                [sys.executable, *start, *options, "test_it.py"],
                cwd=folder,
                env=environment | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=280,
            )
            self.assertIn(done.returncode, (0, 1), done.stdout)
            cases = ElementTree.parse(Path(folder, "out.xml")).iter("testcase")
        return done, {
            case.get("name").removeprefix("test_"): (
                (case[0].tag, case[0].text or "") if len(case) else ("passed", "")
            )
            for case in cases
        }

    def check_suite(self, *flags):
        done, outcomes = self.run_pytest(HELPERS + SUITE, FLAG, *flags)
        self.assertEqual(
            {name: outcome for name, (outcome, _) in outcomes.items()},
            {name: outcome for name, (outcome, _) in OUTCOMES.items()},
            done.stdout,
        )
        for name, (_, pattern) in OUTCOMES.items():
            self.assertRegex(outcomes[name][1], pattern or "^", name)
        # Only the test that failed for another reason needs the report added.
        self.assertEqual(done.stdout.count("- CUDA graph liveness -"), 1, done.stdout)
        self.assertIn(
            "Graphs: 19 checked, 0 unchecked, 0 with coverage gaps.\n"
            "Findings: 15 dead-input.\n",
            done.stdout,
        )

    def check_outside_tests(self, *flags):
        source = HELPERS + "swallow()\ndef test_a(): pass"
        done, outcomes = self.run_pytest(source, FLAG, *flags)
        self.assertEqual((done.returncode, outcomes), (1, {"a": ("passed", "")}))
        self.assertRegex(done.stdout, DEAD.replace("1", "Outside any test.*1"))

    @needs_cuda
    def test_a_finding_fails_its_test(self):
        self.check_suite()

    @needs_cuda
    def test_a_finding_outside_tests_fails_the_run(self):
        self.check_outside_tests()

    @needs_cuda
    @needs("xdist")
    def test_xdist(self):
        self.check_suite("-n2")
        self.check_outside_tests("-n1")

    @needs_cuda
    def test_the_flag_keeps_the_variables_stepping(self):
        source = HELPERS + (
            "def test_a():\n    assert torch.cuda.graph_liveness.get_mode() == 'nan'\n"
        )
        done, _ = self.run_pytest(source, FLAG, TORCH_CUDA_GRAPH_LIVENESS="NaN, warn")
        self.assertEqual(done.returncode, 0, done.stdout)

    def test_fail_on_gaps(self):
        source = HELPERS + (
            "def test_a():\n"
            "    x, graph = torch.empty(8, device='cuda'), torch.cuda.CUDAGraph()\n"
            "    with torch.cuda.graph(graph):\n"
            "        x.clone()\n"
            "    graph.check_results(lambda: None, ())\n"
        )
        done, outcomes = self.run_pytest(source, f"{FLAG}-fail-on=no-graphs")
        self.assertEqual(done.returncode, 0, done.stdout)
        workers = ["-n1"] * bool(importlib.util.find_spec("xdist"))
        done, outcomes = self.run_pytest(source, f"{FLAG}-fail-on=gaps", *workers)
        self.assertEqual((done.returncode, outcomes), (1, {"a": ("passed", "")}))
        self.assertIn("1 graph(s) had coverage gaps, which fails the run.", done.stdout)

    def test_fail_on_no_graphs(self):
        flags = f"{FLAG}-fail-on=no-graphs", f"{FLAG}-fail-on=gaps"
        done, outcomes = self.run_pytest("def test_a(): pass", *flags)
        self.assertEqual((done.returncode, outcomes), (1, {"a": ("passed", "")}))
        self.assertIn("none.\nNo graph was checked, which fails the run.", done.stdout)
        self.assertNotIn("had coverage gaps", done.stdout)

    def test_without_the_names_that_pytest_6_lacks(self):
        start = (
            "import sys, pytest\n"
            "del pytest.Parser, pytest.Config, pytest.MonkeyPatch\n"
            "del pytest.TestReport, pytest.CallInfo\n"
            "sys.exit(pytest.main())\n"
        )
        # Other plugins may need those names.
        plugin = "torch_graph_liveness.pytest_plugin"
        only_ours = ["--disable-plugin-autoload", *["-p", plugin] * IS_ADDON]
        for flags in (only_ours, [*only_ours, FLAG]):
            done, outcomes = self.run_pytest(
                "def test_a(): pass", *flags, start=("-c", start)
            )
            self.assertEqual((done.returncode, outcomes), (0, {"a": ("passed", "")}))

    def test_strict_with_no_graph(self):
        source = HELPERS + (
            "def test_a():\n"
            "    assert torch.cuda.graph_liveness.get_mode() == 'strict'\n"
            "    assert os.environ['TORCH_CUDA_GRAPH_LIVENESS'] == 'strict'\n"
        )
        twice = "-p", "torch.cuda.graph_liveness.pytest_plugin"
        done, _ = self.run_pytest(source, *twice, f"{FLAG}=strict")
        self.assertEqual(done.returncode, 0, done.stdout)
        self.assertRegex(done.stdout, r"\(strict\) =+\nGraphs: 0 .*\nFindings: none")

    def test_without_the_flag(self):
        source = (
            "import os, sys, pytest\n"
            "@pytest.mark.cuda_graph_liveness(expect=True)\n"
            "def test_a():\n"
            "    assert 'TORCH_CUDA_GRAPH_LIVENESS' not in os.environ\n"
            # In a patched torch it is -p that imports torch.
            f"    assert ('torch' in sys.modules) == {not IS_ADDON}\n"
        )
        done, outcomes = self.run_pytest(source)
        self.assertEqual(outcomes, {"a": ("passed", "")}, done.stdout)
        self.assertNotIn("CUDA graph liveness", done.stdout)


if __name__ == "__main__":
    run_tests()
