# Owner(s): ["module: cuda graphs"]
"""The add-on's wrappers, around the graph code of whichever torch runs this."""

import inspect
import unittest
from unittest import mock

from graph_liveness_utils import (
    capture,
    free,
    LivenessTestCase,
    mode,
    needs_cuda,
    rand,
    side_stream,
)

import torch
from torch.testing._internal.common_utils import run_tests


class HandOverTestCase(LivenessTestCase):
    def setUp(self):
        super().setUp()
        self.x, self.graph = rand(8), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()

    def assertChecked(self):
        self.assertReplays(self.graph)
        free(self.x)
        self.assertDead(self.graph)


@needs_cuda
@unittest.skipIf(torch.__version__ < "2.13", "this torch has no tracker of its own")
class TestUpstreamTracker(HandOverTestCase):
    def setUp(self):
        super().setUp()
        from torch.utils._cuda_debug import _CUDAGraphInputLivenessTracker

        patch = mock.patch.object(
            _CUDAGraphInputLivenessTracker,
            "start",
            side_effect=AssertionError("it started"),
        )
        patch.start()
        self.addCleanup(patch.stop)

    def test_is_replaced(self):
        capture(self.x.neg, graph=self.graph)
        self.assertChecked()

    def test_is_off_when_ours_is(self):
        with mode("off"):
            capture(self.x.neg, graph=self.graph)
        self.assertIsNone(self.graph._tracker)

    def test_the_contexts_keyword_by_position(self):
        parameters = inspect.signature(torch.cuda.graph).parameters
        earlier = list(parameters.values())[
            1 : list(parameters).index("check_input_liveness")
        ]
        with torch.cuda.graph(self.graph, *(each.default for each in earlier), True):
            self.x.neg_()
        self.assertChecked()


@needs_cuda
class TestWrappers(HandOverTestCase):
    def test_options_reach_torch(self):
        pool = torch.cuda.graph_pool_handle()
        # Only a relaxed capture survives a wait for another stream.
        work = lambda: (torch.cuda.default_stream().synchronize(), self.x.neg())
        capture(work, graph=self.graph, pool=pool, capture_error_mode="relaxed")
        self.assertEqual(self.graph.pool(), pool)
        self.assertChecked()

    def test_capture_begins_keyword_by_position(self):
        with torch.cuda.stream(side_stream()):
            self.graph.capture_begin(None, "thread_local", True)
            self.x.neg_()
            self.graph.capture_end()
        self.assertChecked()

    def test_signatures_show_the_keyword(self):
        for function in (torch.cuda.graph, self.graph.capture_begin):
            self.assertIs(
                inspect.signature(function).parameters["check_input_liveness"].default,
                False,
            )

    @unittest.skipIf(
        torch.__version__ < "2.14", "this torch ends a capture in one step"
    )
    def test_capture_ended_in_two_steps(self):
        with torch.cuda.stream(side_stream()):
            self.graph.capture_begin(check_input_liveness=True)
            self.x.neg_()
            self.graph.capture_end_pre()
            self.graph.instantiate()
            self.graph.capture_end_post()
        self.assertChecked()

    def test_a_subclass_can_have_a_checker_of_its_own(self):
        class Subclass(torch.cuda.CUDAGraph):
            _checker = "theirs"

        self.graph, _ = capture(self.x.neg, graph=Subclass())
        self.assertChecked()
        self.assertEqual(self.graph._checker, "theirs")

    def test_a_request_lasts_for_one_capture(self):
        capture(self.x.neg, graph=self.graph)
        self.graph.reset()
        with torch.cuda.stream(side_stream()):
            self.graph.capture_begin()
            self.x.neg_()
            self.graph.capture_end()
        self.assertIsNone(self.graph._tracker)

    @unittest.skipIf(
        torch.__version__ >= "2.13", "this torch passes the keyword on itself"
    )
    def test_a_subclass_need_not_know_the_keyword(self):
        class Subclass(torch.cuda.CUDAGraph):
            def capture_begin(self, pool=None, capture_error_mode="global"):
                super().capture_begin(pool, capture_error_mode)

        self.graph, _ = capture(self.x.neg, graph=Subclass())
        self.assertChecked()


@needs_cuda
class TestInstalledLate(LivenessTestCase):
    def test_earlier_graphs_subclasses_and_wrappers(self):
        source = """
            import torch, torch_graph_liveness
            from graph_liveness_utils import capture, free, rand

            class Subclass(torch.cuda.CUDAGraph):
                pass

            stock, graph, x = torch.cuda.CUDAGraph.replay, Subclass(), rand(8)
            torch.cuda.CUDAGraph.replay = lambda graph: print("profiler", end=" ") or stock(graph)
            torch_graph_liveness.install()
            capture(x.neg, graph=graph)
            graph.replay()
            free(x)
            try:
                graph.replay()
            except torch.cuda.CUDAGraphInputError:
                print("refused")
        """
        # From 2.14 on, the check lies below Python's replay(), since that runs hooks.
        expected = "profiler " * (1 if torch.__version__ < "2.14" else 2) + "refused"
        self.assertPrints(source, expected, TORCH_DEVICE_BACKEND_AUTOLOAD="0")

    def test_an_unusable_checker_stops_only_those_who_ask(self):
        source = """
            import os, warnings, torch, torch_graph_liveness._built_for
            from graph_liveness_utils import capture, rand

            torch_graph_liveness._built_for.TORCH_VERSION = "2.0.1"
            torch_graph_liveness.install()
            x = rand(8)
            for asks, setting in [(False, ""), (True, "off"), (True, ""), (False, "1")]:
                os.environ["TORCH_CUDA_GRAPH_LIVENESS"] = setting
                try:
                    capture(x.neg, check_input_liveness=asks)[0].replay()
                    print("ran", end=" ")
                except RuntimeError as error:
                    print("built for torch 2.0.1" in str(error), end=" ")
        """
        self.assertPrints(source, "ran ran True ran", TORCH_DEVICE_BACKEND_AUTOLOAD="0")


if __name__ == "__main__":
    run_tests()
