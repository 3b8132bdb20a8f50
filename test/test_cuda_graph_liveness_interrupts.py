# Owner(s): ["module: cuda graphs"]
# ruff: noqa: B023
"""A signal handler or a finalizer can run at any point of the checker's Python."""

import contextlib
import inspect
import itertools
import sys
import time
import warnings
from unittest import mock

from graph_liveness_utils import capture, needs_cuda, rand, side_stream, StrictTestCase

import torch
from torch import nn
from torch.cuda import graph_liveness
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


@contextlib.contextmanager
def at_call(number, action):
    """Runs the action at that call of a function of the checker's, if there are so many."""
    calls, fired, package = itertools.count(), [], graph_liveness.__path__[0]

    def hook(frame, event, _):
        code = frame.f_code
        # Python drops what is raised as it closes a generator, and has no signal there.
        is_function = event == "call" and not code.co_flags & inspect.CO_GENERATOR
        is_ours = is_function and code.co_filename.startswith(package)
        if is_ours and next(calls) == number:
            fired.append(code.co_name)
            action()

    sys.setprofile(hook)
    try:
        yield fired
    finally:
        sys.setprofile(None)


def kinds(call):
    try:
        call()
    except torch.cuda.CUDAGraphInputError as error:
        return {finding.kind for finding in error.findings}
    return set()


def raising(error):
    return mock.Mock(side_effect=error)


@needs_cuda
@instantiate_parametrized_tests
class TestInterrupts(StrictTestCase):
    def stale_graphs(self):
        """Each with the number of a call at which to strike."""
        for number in range(0, 120, 3):
            model, x = nn.Dropout(), rand(8)
            graph, _ = capture(lambda: model(x))
            model.eval()
            yield number, graph

    @parametrize(
        "error", [KeyboardInterrupt, SystemExit], name_fn=lambda it: it.__name__
    )
    def test_in_a_replay(self, error):
        places = set()
        for number, graph in self.stale_graphs():
            with contextlib.suppress(error), at_call(number, raising(error)) as fired:
                kinds(graph.replay)
                self.assertEqual(fired, [], "it was swallowed")
            places.update(fired)
            self.assertEqual(kinds(graph.replay), {"changed-training-flag"})
            self.assertEqual(graph.coverage_gaps(), [])
        self.assertIn("failures", places)

    @parametrize(
        "error", [KeyboardInterrupt, SystemExit], name_fn=lambda it: it.__name__
    )
    def test_at_the_end_of_a_capture(self, error):
        places = set()
        for number in itertools.count():
            model, x, graph = (
                nn.Sequential(nn.Dropout()),
                rand(8),
                torch.cuda.CUDAGraph(),
            )
            with torch.cuda.stream(side_stream()):
                graph.capture_begin()
                model(x)
                with (
                    contextlib.suppress(error),
                    at_call(number, raising(error)) as fired,
                ):
                    graph.capture_end()
                    self.assertEqual(fired, [], "it was swallowed")
                if torch.cuda.is_current_stream_capturing():
                    graph.capture_end()
            if not fired:
                break
            places.update(fired)
            model.eval()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.assertTrue(kinds(graph.replay) or graph.coverage_gaps(), fired)
        self.assertIn("name_of", places)

    def test_an_exit_during_a_warning_is_not_lost(self):
        graph, _ = capture(rand(8).neg)
        with mock.patch.object(
            graph_liveness._reporter, "warn_once", raising(SystemExit(3))
        ):
            with self.assertRaises(SystemExit) as caught:
                graph._tracker.checker.add_gap("checker-error", "a test")
                for _ in range(100):
                    time.sleep(0)
        self.assertEqual(caught.exception.code, 3)

    @parametrize("lets_it_raise", [False, True])
    def test_a_handler_checks_all_graphs(self, lets_it_raise):
        check_all = graph_liveness.check_all
        action = check_all if lets_it_raise else lambda: kinds(check_all)
        for number, graph in self.stale_graphs():
            with at_call(number, action), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.assertIn("changed-training-flag", kinds(graph.replay))

    def test_an_error_in_a_guard_is_a_gap(self):
        _, graph = next(graphs := self.stale_graphs())
        flag = graph_liveness.strict._modules.Flag
        with mock.patch.object(flag, "failures", raising(ValueError("broken"))):
            with self.assertWarnsRegex(UserWarning, "broken"):
                graph.replay()
        self.assertEqual({it.cause for it in graph.coverage_gaps()}, {"checker-error"})
        self.assertEqual(kinds(graph.replay), {"changed-training-flag"})


if __name__ == "__main__":
    run_tests()
