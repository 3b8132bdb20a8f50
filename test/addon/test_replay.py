# Owner(s): ["module: cuda graphs"]
"""The add-on's C method that takes the place of the Python wrapper around `replay`."""

import inspect
import weakref
from unittest import mock

from graph_liveness_utils import (
    capture,
    filled,
    free,
    LivenessTestCase,
    mode,
    needs_cuda,
    python_calls_of_checker,
    rand,
)

import torch
from torch import nn
from torch.cuda import graph_liveness
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


@needs_cuda
@instantiate_parametrized_tests
class TestReplayMethod(LivenessTestCase):
    def setUp(self):
        super().setUp()
        self.layer = nn.Linear(8, 8).cuda().requires_grad_(False)
        torch.cuda.graph_liveness.name_tensors(self.layer)
        with mode("strict"):
            self.graph, _ = capture(self.layer.bias.neg)

    def rebind(self):
        self.old, self.layer.bias.data = self.layer.bias.data, rand(8)

    def test_python_runs_only_for_a_fault(self):
        owner = (
            torch.cuda.CUDAGraph if torch.__version__ < "2.14" else torch._C._CUDAGraph
        )
        self.assertTrue(inspect.ismethoddescriptor(owner.replay))
        self.assertEqual(python_calls_of_checker(self.graph.replay), [])
        self.rebind()
        self.assertIn(
            "report",
            python_calls_of_checker(
                lambda: self.assertDead(self.graph, kind="rebound-parameter")
            ),
        )

    @parametrize("setting", ["off", "raise"])
    def test_other_graphs_keep_their_mode(self, setting):
        x, launched = filled(1), filled(0)
        with mode(setting):
            graph, _ = capture(
                lambda: (x + self.layer.bias, launched.copy_(x)), warmups=0
            )
        self.rebind()
        graph.replay()
        self.assertEqual(launched.tolist(), [1] * 8)
        if setting == "raise":
            free(x)
            self.assertDead(graph)

    def test_reset_during_the_report(self):
        self.rebind()
        checker = weakref.ref(self.graph._tracker.checker)
        reporter = graph_liveness._reporter.Reporter
        with mock.patch.object(reporter, "report", lambda *_: self.graph.reset()):
            with self.assertRaisesRegex(
                RuntimeError, "preceding successful capture|must have been called"
            ):
                self.graph.replay()
        self.assertIsNone(checker())

    def test_exit_while_a_daemon_thread_reports(self):
        source = """
            import threading, time, torch
            graph, x = torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
            with torch.cuda.graph(graph):
                x.neg_()
            del x
            reporting = threading.Event()

            def report(*_):
                reporting.set()
                while True:
                    time.sleep(0.001)

            torch.cuda.graph_liveness._reporter.Reporter.report = report
            threading.Thread(target=graph.replay, daemon=True).start()
            print(reporting.wait(60))
        """
        self.assertPrints(source, "True", TORCH_CUDA_GRAPH_LIVENESS="strict")


if __name__ == "__main__":
    run_tests()
