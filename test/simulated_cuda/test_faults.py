# Owner(s): ["module: cuda graphs"]
"""The checker on a device that misbehaves, and the limits of the simulation."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

from graph_liveness_utils import (
    capture,
    LivenessTestCase,
    mode,
    rand,
    run_python,
    side_stream,
)
from simulated_faults import (
    add_copy_batch,
    add_node_of_type,
    failing,
    failing_allocation,
    needs_simulation,
    old_driver,
)

import torch
from torch.cuda.graph_liveness import _native
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


@needs_simulation
@instantiate_parametrized_tests
class TestEachFailureInTurn(LivenessTestCase):
    def assertNeverSilent(self, setting, fail, at_least):
        """`fail(n)` makes the nth of something fail, until a capture has no nth."""
        for skip in itertools.count():
            x, y, out = rand(8), rand(8), rand(8)
            pinned, graph = torch.ones(8).pin_memory(), torch.cuda.CUDAGraph()
            with mode(setting), torch.cuda.stream(side_stream()):
                with warnings.catch_warnings(), fail(skip) as failed:
                    warnings.simplefilter("ignore")
                    graph.capture_begin()
                    out.copy_(x.neg() + y)
                    pinned.copy_(out, non_blocking=True)
                    graph.capture_end()
            if not failed[0]:
                return self.assertGreater(skip, at_least)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                graph.replay()
                del x, y, pinned
                try:
                    graph.replay()
                    caught = 0
                except torch.cuda.CUDAGraphInputError as error:
                    caught = len(error.findings)
            # With no tracker, every question about the graph raises.
            has_gap = graph._tracker is None or graph.coverage_gaps()
            self.assertTrue(caught == 3 or (caught < 3 and has_gap), (skip, caught))

    @parametrize("setting", ["raise", "strict"])
    def test_driver_calls(self, setting):
        library = _native.native().__file__
        fail = lambda skip: failing(".*", skip, 1, caller=library)
        self.assertNeverSilent(setting, fail, at_least=15)

    @parametrize("setting", ["raise", "strict"])
    def test_host_allocations(self, setting):
        capture(rand(8).neg, check_input_liveness=setting)
        library = _native.native().__file__
        fail = lambda skip: failing_allocation(library, skip)
        self.assertNeverSilent(setting, fail, at_least=50)


@needs_simulation
class TestCheckerOnAFaultyDevice(LivenessTestCase):
    def test_old_driver(self):
        source = """
            import torch
            from graph_liveness_utils import capture, free, mode, rand

            def error_of(action):
                try:
                    action()
                except RuntimeError as error:
                    return type(error).__name__, "CUDA 12.4 driver" in str(error)

            x, stream = rand(8), torch.cuda.current_stream()
            assert error_of(lambda: capture(x.neg)) == ("RuntimeError", True)
            assert torch.cuda.current_stream() == stream
            with mode("raise"):
                graph, _ = capture(x.neg, check_input_liveness=False)
            graph.replay()
            for ask in (graph.check_inputs, torch.cuda.graph_liveness.check_all):
                assert error_of(ask) == ("RuntimeError", True)
            # An op's tensors still count.
            free(x)
            assert error_of(graph.replay) == ("CUDAGraphInputError", True)
            print(graph.coverage_gaps()[0].cause, *torch.cuda.graph_liveness.stats()[:3])
        """
        done = run_python(source, **old_driver())
        self.assertEqual(done.stdout.strip(), "old-driver 0 1 1", done.stderr)
        self.assertIn("UserWarning: The CUDA graph liveness check", done.stderr)

    def test_an_error_at_the_end_refuses_a_request_and_restores_the_stream(self):
        library = _native.native().__file__
        x, stream, refused = rand(8), torch.cuda.current_stream(), 0
        for skip in range(20):
            graph = torch.cuda.CUDAGraph()
            context = torch.cuda.graph(graph, check_input_liveness=True)
            context.__enter__()
            x.neg_()
            try:
                with warnings.catch_warnings(), failing_allocation(library, skip):
                    warnings.simplefilter("ignore")
                    context.__exit__(None, None, None)
            except RuntimeError as error:
                self.assertIn("cannot be checked", str(error))
                self.assertRaisesRegex(RuntimeError, "cannot be checked", graph.replay)
                refused += 1
            self.assertEqual(torch.cuda.current_stream(), stream)
        self.assertGreater(refused, 0)

    def test_failed_query(self):
        x = rand(8)
        with (
            failing("cuGraphKernelNodeGetParams.*"),
            self.assertWarnsRegex(UserWarning, "a kernel node.*error 999"),
        ):
            graph, _ = capture(x.neg)
        self.assertInputs(graph, [x])

    def test_a_backward_in_another_capture_does_not_read_the_graph(self):
        x, graphs = rand(8).requires_grad_(), [torch.cuda.CUDAGraph() for _ in "ab"]

        def record(graph, work):
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin(None, "thread_local", check_input_liveness=True)
                x.detach().neg()
                work()
                graph.capture_end()

        def backward():
            loss = x.square().sum()
            with failing("cuGraphGetNodes") as failed:
                loss.backward()
            self.assertFalse(failed[0])

        with ThreadPoolExecutor(1) as pool:
            record(graphs[0], lambda: pool.submit(record, graphs[1], backward).result())
        self.assertEqual([graph.coverage_gaps() for graph in graphs], [[], []])

    def test_a_failed_query_of_one_address_loses_only_that(self):
        x, pinned = rand(8), torch.ones(8).pin_memory()
        borrower = torch.from_numpy(pinned.numpy())
        with failing("cuPointerGetAttributes", caller=_native.native().__file__):
            graph, _ = capture(lambda: x.copy_(borrower, non_blocking=True))
        self.assertEqual([gap.cause for gap in graph.coverage_gaps()], ["driver-error"])
        self.assertInputs(graph, [x])

    def test_a_batch_of_copies(self):
        tensors = [rand(8) for _ in range(5)]
        a, b, c, d, e = (it.data_ptr() for it in tensors)
        graph, _ = capture(lambda: add_copy_batch((a, b, 32), (c, d, 32), (e, e, 0)), 0)
        self.assertInputs(graph, tensors[:4])
        self.assertEqual(graph.coverage_gaps(), [])

    def test_a_driver_that_refuses_the_old_query_of_a_streams_context(self):
        x = rand(8)
        with failing("cuStreamGetCtx", caller=_native.native().__file__) as failed:
            graph, _ = capture(x.neg, check_input_liveness="strict")
            self.assertReplays(graph)
        self.assertTrue(failed[0])
        self.assertEqual(graph.coverage_gaps(), [])

    def test_unknown_kind_of_node(self):
        x = rand(8)
        with self.assertWarnsRegex(UserWarning, "nodes of type 15"):
            graph, _ = capture(lambda: (add_node_of_type(15), x.neg()))
        self.assertInputs(graph, [x])


@needs_simulation
class TestLimits(LivenessTestCase):
    def test_a_call_that_is_not_modelled_names_itself(self):
        with self.assertRaisesRegex(
            RuntimeError, "does not model cudaIpcGetEventHandle"
        ):
            torch.cuda.Event(interprocess=True).ipc_handle()

    def test_a_library_that_is_not_modelled_names_itself(self):
        done = run_python("import torch; torch.fft.fft(torch.ones(8, device='cuda'))")
        self.assertEqual(done.returncode, 1)
        self.assertIn("does not model cuFFT", done.stderr)

    def test_a_size_that_a_kernel_computes_is_refused(self):
        self.assertRaisesRegex(RuntimeError, "does not model nonzero", rand(8).nonzero)

    def test_the_host_cannot_read_device_memory(self):
        done = run_python(
            "import ctypes, torch; ctypes.string_at(torch.ones(8).cuda().data_ptr(), 8)"
        )
        self.assertEqual(done.returncode, -11)


if __name__ == "__main__":
    run_tests()
