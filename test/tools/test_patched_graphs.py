# Owner(s): ["module: cuda graphs"]
"""Runs the patched torch/cuda/graphs.py over the add-on's twin of the patched C++.

It patches the installed torch's graphs.py, or that of the tree in PYTORCH_SOURCE.
"""

import importlib.util
import os
import subprocess
import sys
import types
import unittest
from pathlib import Path
from unittest import mock

from graph_liveness_utils import (
    free,
    LivenessTestCase,
    mode,
    needs_cuda,
    rand,
    side_stream,
)

import torch
from torch.cuda.graph_liveness import _mode
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


REPO = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(REPO / "tools"))

from patch_series import series, workbench  # noqa: E402
from patch_series.tree import Tree  # noqa: E402
from patch_series.wheel import Wheel  # noqa: E402


GRAPHS = "torch/cuda/graphs.py"


def patched_source():
    tree = os.environ.get("PYTORCH_SOURCE")
    source = Tree(Path(tree)) if tree else Wheel(Path(torch.__file__).parent)
    base = series.find_base(REPO, source.version)
    if base is None:
        raise unittest.SkipTest(f"there is no series for torch {source.version}")
    (step,) = (step for step in series.load(REPO, base) if GRAPHS in step.patch.diffs)
    text = source.read(GRAPHS)
    if b"graph_liveness" in text:
        return text
    with workbench.holding([GRAPHS], source.read) as bench:
        bench.edit(step, GRAPHS)
        return bench.read(GRAPHS)


def load_patched_graphs():
    from torch_graph_liveness import _overlay, _stock_graph

    class WithChecker(torch._C._CUDAGraph):
        pass

    _overlay.overlay(WithChecker, _stock_graph.CUDAGraph)
    graphs = types.ModuleType("patched_graphs")
    graphs.__package__ = "torch.cuda"
    with mock.patch.object(torch._C, "_CUDAGraph", WithChecker):
        exec(compile(patched_source(), "<patched graphs.py>", "exec"), vars(graphs))
    return graphs


@needs_cuda
@unittest.skipUnless(
    importlib.util.find_spec("torch_graph_liveness"), "needs the add-on"
)
@instantiate_parametrized_tests
class TestPatchedGraphs(LivenessTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.graphs = load_patched_graphs()

    def setUp(self):
        super().setUp()
        self.x = rand(8)

    def capture(self, graph=None, **options):
        graph = graph or self.graphs.CUDAGraph()
        with self.graphs.graph(graph, **options):
            self.x.neg_()
        return graph

    def assertUnchecked(self, graph):
        self.assertIsNone(graph._tracker)
        self.assertIsNone(graph._liveness_checker)
        self.assertRaisesRegex(RuntimeError, "no checked capture", graph.check_inputs)

    def assertChecked(self, *graphs):
        for graph in graphs:
            self.assertReplays(graph)
            self.assertInputs(graph, [self.x])
        free(self.x)
        for graph in graphs:
            self.assertRaises(torch.cuda.CUDAGraphInputError, graph.check_inputs)
            self.assertDead(graph)

    @parametrize(
        "setting,requested,checked",
        [("default", 0, 0), ("default", 1, 1), ("off", 1, 0), ("strict", 0, 1)],
    )
    def test_which_captures_are_checked(self, setting, requested, checked):
        by_hand = self.graphs.CUDAGraph()
        with mode(setting):
            with torch.cuda.stream(side_stream()):
                by_hand.capture_begin(check_input_liveness=bool(requested))
                self.x.neg_()
                by_hand.capture_end()
            graphs = by_hand, self.capture(check_input_liveness=bool(requested))
        if checked:
            self.assertChecked(*graphs)
        else:
            for graph in graphs:
                self.assertUnchecked(graph)

    def test_replay_has_no_hook(self):
        names = self.graphs.CUDAGraph.replay.__code__.co_names
        self.assertIn("replay", names)
        self.assertEqual({"_tracker", "_liveness"} & set(names), set())

    def test_rocm_keeps_its_own_tracker(self):
        if not importlib.util.find_spec("torch.utils._cuda_debug"):
            self.skipTest("this torch has no tracker of its own")
        # As in a ROCm build, which has no bindings.
        with (
            mock.patch.object(_mode, "why_missing", return_value="no bindings"),
            mock.patch.object(torch.version, "hip", "7.0"),
        ):
            self.graphs = load_patched_graphs()
            graph = self.capture(check_input_liveness=True)
        self.assertUnchecked(graph)
        graph.replay()
        del self.x
        with self.assertRaisesRegex(RuntimeError, "detected 1 dead tensor") as caught:
            graph.replay()
        self.assertIs(type(caught.exception), RuntimeError)
        graph.reset()
        self.assertIsNone(graph._rocm_tracker)

    def test_request_lasts_for_one_capture(self):
        graph = self.capture(check_input_liveness=True)
        graph.reset()
        self.assertUnchecked(graph)
        self.assertUnchecked(self.capture(graph))

    @parametrize("requested", [False, True])
    def test_refused_second_capture_keeps_the_tracker(self, requested):
        graph = self.capture(check_input_liveness=True)
        with self.assertRaisesRegex(RuntimeError, "already owns"):
            graph.capture_begin(check_input_liveness=requested)
        self.assertUnchecked(self.capture())
        self.assertChecked(graph)

    def test_error_in_the_body_leaves_the_graph_checked(self):
        graph = self.graphs.CUDAGraph()
        with self.assertRaises(KeyError):
            with self.graphs.graph(graph, check_input_liveness=True):
                self.x.neg_()
                raise KeyError
        self.assertChecked(graph)

    def test_wrong_setting_raises_before_the_stream_is_switched(self):
        stream = torch.cuda.current_stream()
        with mock.patch.dict(os.environ, TORCH_CUDA_GRAPH_LIVENESS="maybe"):
            self.assertRaisesRegex(ValueError, "valid values", self.capture)
        self.assertEqual(torch.cuda.current_stream(), stream)

    def test_subclass_without_the_keyword(self):
        if importlib.util.find_spec("torch.utils._cuda_debug"):
            self.skipTest("this torch passes the keyword itself")

        class Subclass(self.graphs.CUDAGraph):
            def capture_begin(self, pool=None, capture_error_mode="global"):
                super().capture_begin(pool, capture_error_mode)

        self.assertChecked(self.capture(Subclass(), check_input_liveness=True))


class TestImportOrder(TestCase):
    def test_the_package_loads_as_early_as_torch_cuda(self):
        program = """
import importlib, sys

class Hook:
    def find_spec(self, name, *_):
        if name == "torch.cuda.streams":
            sys.modules["torch.cuda"].__path__.append(sys.argv[1])
            importlib.import_module("torch.cuda.graph_liveness")

sys.meta_path.insert(0, Hook())
import torch
print(torch.cuda.graph_liveness.stats().checked)
"""
        done = subprocess.run(
            [sys.executable, "-I", "-B", "-c", program, REPO / "torch/cuda"],
            env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.stdout, "0\n", done.stderr)


if __name__ == "__main__":
    run_tests()
