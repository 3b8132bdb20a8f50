"""Shared by the suites which show that CUDA graph liveness checking leaves the rest of PyTorch as it was."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from graph_liveness_utils import (
    free,
    LivenessTestCase,
    needs_cuda,
    SIMULATED,
    tensors_in,
)

import torch
from torch.utils._pytree import tree_map_only


def stalls() -> Iterator[int]:
    """Yield ever longer ``torch.cuda._sleep`` arguments.

    A test that needs a busy stream goes round again if the stream had finished by the time it looked, so a slow host
    cannot fail it.
    """
    yield from (2**26, 2**28, 2**30, 2**32)
    raise AssertionError("the stream always finished before the test could look")


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def captured(
    fn: Callable[..., Any], *args: Any, checked: bool
) -> Iterator[tuple[torch.cuda.CUDAGraph, Any]]:
    """Run ``fn(*args)`` twice to warm up, capture it on the current device, and yield the graph and the result."""
    stream = _capture_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        fn(*args)
        # Found here, a sync is an ordinary exception. In a capture it leaves the allocator and generator unusable.
        sync_debug_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            fn(*args)
        finally:
            torch.cuda.set_sync_debug_mode(sync_debug_mode)
    graph = torch.cuda.CUDAGraph()
    options = {"check_input_liveness": True} if checked else {}
    try:
        with torch.cuda.graph(graph, stream=stream, **options):
            result = fn(*args)
        del fn, args  # The caller decides when the inputs die.
        yield graph, result
    finally:
        # Resetting can free the stream's cuBLAS workspace, so it must not wait for the collector and hit a later graph.
        graph.reset()


class RegressionTestCase(LivenessTestCase):
    """A suite that runs with checking off. ``instantiate_checked_tests`` adds the twin that runs with it on."""

    checked = False

    def capture(
        self, fn: Callable[..., Any], *args: Any
    ) -> tuple[torch.cuda.CUDAGraph, Any]:
        """Capture ``fn(*args)`` into a graph that lasts until the test ends."""
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        return stack.enter_context(captured(fn, *args, checked=self.checked))

    def skipIfOnlyValuesAreLeft(self, verdicts: bool = True) -> None:
        """For a test whose other assertions, if it has any, are the checker's verdicts."""
        if SIMULATED and not (verdicts and self.checked):
            self.skipTest("needs computed values, so a GPU")

    def assertCaughtIfChecked(self, graph: torch.cuda.CUDAGraph) -> None:
        if self.checked:
            with self.assertRaisesRegex(torch.cuda.CUDAGraphInputError, "dead.*tensor"):
                graph.replay()

    def assertCaptures(
        self, fn: Callable[..., Any], *args: Any, unread: Sequence[torch.Tensor] = ()
    ) -> None:
        """Check that a replay of ``fn(*args)`` matches eager, then free the tensors in ``args``.

        With checking on, each free must be noticed, except for the tensors in ``unread``, which must not be. Every
        tensor needs a storage of its own.
        """
        inputs = tensors_in(args)
        initial = [tensor.clone() for tensor in inputs]

        def run() -> Any:
            # The clones give a function that only returns views something to capture.
            return tree_map_only(torch.Tensor, torch.clone, fn(*args))

        def rewind() -> None:
            torch.cuda.manual_seed(0)
            for tensor, values in zip(inputs, initial):
                tensor.copy_(values)

        rewind()
        expected = run()
        with captured(run, checked=self.checked) as (graph, actual):
            rewind()
            for tensor in tensors_in(actual):
                tensor.fill_(1)
            graph.replay()
            self.assertComputed(actual, expected)
            if not self.checked:
                return

            def dead() -> set[int]:
                return {
                    item.address for item in graph.external_inputs() if not item.alive
                }

            for tensor in unread:
                free(tensor)
            graph.check_inputs()
            freed = set()
            for tensor in inputs:
                if not any(tensor is other for other in unread):
                    freed.add(tensor.untyped_storage().data_ptr())
                    free(tensor)
                    self.assertEqual(dead(), freed)
            self.assertCaughtIfChecked(graph)


class BesideCheckedGraphs(RegressionTestCase):
    """Runs each test beside a checked graph on up to two devices, and then shows that the graph is still checked."""

    checked = True

    def setUp(self) -> None:
        super().setUp()
        self.bystanders = []
        for device in range(min(torch.cuda.device_count(), 2)):
            with torch.cuda.device(device):
                source, target = torch.zeros(8).cuda(), torch.zeros(8).cuda()
                self.bystanders.append(
                    (self.capture(target.copy_, source)[0], source, target)
                )

    def tearDown(self) -> None:
        for graph, source, target in self.bystanders:
            with torch.cuda.device(source.device):
                source.copy_(torch.ones(8))
                graph.replay()
                self.assertEqual(target.tolist(), [1] * 8)
                free(source)
                self.assertDead(graph)
        self.bystanders.clear()
        super().tearDown()


def instantiate_checked_tests(scope: dict[str, Any]) -> None:
    """Add a ``TestWithCheckedGraphs...`` twin of each ``RegressionTestCase`` in ``scope``.

    The allocator's hook stays once it is attached, so the twins come last, both by name and by position.
    """
    for name, suite in list(scope.items()):
        if (
            name.startswith("Test")
            and isinstance(suite, type)
            and issubclass(suite, RegressionTestCase)
        ):
            twin_name = name.replace("Test", "TestWithCheckedGraphs", 1)
            twin = type(
                twin_name,
                (BesideCheckedGraphs, suite),
                {"__module__": suite.__module__},
            )
            scope[twin_name] = (
                twin if getattr(suite, "__unittest_skip__", False) else needs_cuda(twin)
            )
