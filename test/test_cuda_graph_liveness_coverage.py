# Owner(s): ["module: cuda graphs"]
"""What the checker says of the things that it cannot see, and of its own errors."""

import contextlib
import ctypes
import gc
import itertools
import signal
import sys
import threading
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from graph_liveness_utils import (
    borrow,
    capture,
    checked,
    free,
    LivenessTestCase,
    mode,
    needs,
    needs_cuda,
    needs_cupy,
    needs_layer,
    python_calls_of_checker,
    rand,
    side_stream,
    struct_kernel,
    this_line,
)

import torch
from torch.cuda.graph_liveness import _hooks, _native, _reporter, _tracker
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


LIBC = ctypes.CDLL(None)


def launch_host_function(function=LIBC.getpid):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    assert ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, function, None) == 0


def causes(graph):
    return [gap.cause for gap in graph.coverage_gaps()]


@needs_cuda
@needs("cuda.bindings")
@instantiate_parametrized_tests
class TestGaps(LivenessTestCase):
    def raw_memory(self):
        from cuda.bindings import driver

        rand(8)
        address = checked(driver.cuMemAlloc(32))
        self.addCleanup(driver.cuMemFree, address)
        return int(address)

    def fill(self, address):
        from cuda.bindings import driver

        driver.cuMemsetD8Async(address, 0, 32, torch.cuda.current_stream().cuda_stream)

    @parametrize("keyword", [True, "strict"])
    def test_a_fully_checked_graph_has_none(self, keyword):
        layer, x = torch.nn.Linear(8, 8).cuda(), rand(8, 8)
        step = lambda: layer(x).sum().backward()
        graph, _ = capture(step, check_input_liveness=keyword)
        self.assertEqual(graph.coverage_gaps(), [])
        self.assertNotIn("gap", str(graph.external_inputs()))

    def test_a_gap_shows_in_the_list_the_table_and_the_report(self):
        x = rand(8)
        with self.assertWarnsRegex(UserWarning, "cannot see what a host function"):
            graph, line = capture(
                lambda: (launch_host_function(), x.neg_(), this_line())[2]
            )
        (gap,) = graph.coverage_gaps()
        self.assertEqual(gap.cause, "host-node")
        self.assertIn((__file__, line), [frame[:2] for frame in gap.stacks.python])
        self.assertIn("[host-node]", str(graph.external_inputs()))
        graph.check_inputs()
        free(x)
        self.assertRaisesRegex(RuntimeError, r"\[host-node\]", graph.replay)

    def test_a_host_function_of_nccl_is_none(self):
        try:
            function = ctypes.CDLL("libnccl.so.2").ncclGetErrorString
        except OSError:
            self.skipTest("this torch has no shared NCCL")
        graph, _ = capture(lambda: launch_host_function(function))
        self.assertEqual(causes(graph), [])

    def test_one_warning_for_each_place(self):
        x, graphs = rand(8), []
        here = lambda: (launch_host_function(), x.neg_())
        there = lambda: (launch_host_function(), x.neg_())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            graphs += [capture(work)[0] for work in (here, here, there, here)]
        self.assertEqual(len(caught), 2)
        self.assertEqual(list(map(causes, graphs)), [["host-node"]] * 4)

    def test_a_memory_operation_that_is_not_read(self):
        from cuda.bindings import driver

        kinds, x = driver.CUstreamBatchMemOpType, rand(8)
        if not hasattr(kinds, "CU_STREAM_MEM_OP_ATOMIC_REDUCTION"):
            self.skipTest("these bindings have no atomic reductions")
        step = driver.CUstreamBatchMemOpParams()
        step.operation = kinds.CU_STREAM_MEM_OP_ATOMIC_REDUCTION
        step.atomicReduction.address = x.data_ptr()

        def reduce():
            stream = torch.cuda.current_stream().cuda_stream
            return driver.cuStreamBatchMemOp(stream, 1, [step], 0)[0]

        graph, error = capture(reduce, warmups=0)
        if error:
            self.skipTest("this driver has no atomic reductions")
        self.assertEqual(causes(graph), ["memory-operation"])

    @parametrize("keyword", [True, "strict"])
    def test_memory_with_no_owner_is_a_gap_in_every_mode(self, keyword):
        address = self.raw_memory()
        with self.assertWarnsRegex(UserWarning, "no tensor owns") as caught:
            graph, _ = capture(lambda: self.fill(address), check_input_liveness=keyword)
        self.assertNotIn("strict", str(caught.warning))
        self.assertEqual(causes(graph), ["unowned-memory"])

    def test_a_borrower_of_memory_that_went_back_to_the_driver(self):
        borrower = borrow(rand(1 << 24))
        torch.cuda.empty_cache()
        try:
            graph, _ = capture(borrower[1 << 23 :][:8].neg, warmups=0)
            graph.check_inputs()
        except torch.cuda.CUDAGraphInputError:
            self.skipTest("the allocator has kept that memory, so the free was seen")
        self.assertEqual(causes(graph), ["unowned-memory"])

    def test_memory_with_no_owner_in_a_struct(self):
        launch, address = struct_kernel(1), self.raw_memory()
        for offset in 0, 16:
            graph, _ = capture(lambda: launch(address + offset, 4))  # noqa: B023
            self.assertEqual(causes(graph), ["unowned-memory"])

    @needs_cupy
    def test_an_array_of_cupy(self):
        import cupy

        source, target = cupy.ones(1 << 20), cupy.ones(1 << 20)

        def step():
            with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
                cupy.multiply(source[512:], 7, out=target[512:])

        self.assertEqual(set(causes(capture(step)[0])), {"unowned-memory"})

    @unittest.skipIf(torch.__version__ < "2.9", "has no such handles")
    @parametrize("handle", ["raw_cuda_graph", "raw_cuda_graph_exec"])
    def test_a_raw_handle(self, handle):
        x, graph = rand(8), torch.cuda.CUDAGraph(keep_graph=True)
        capture(x.neg, graph=graph)
        graph.instantiate()
        eval(
            "take()", {"__name__": "torch.cuda.graphs", "take": getattr(graph, handle)}
        )
        self.assertEqual(causes(graph), [])
        with self.assertWarnsRegex(UserWarning, r"call check_inputs\(\) before"):
            self.assertNotEqual(getattr(graph, handle)(), 0)
        self.assertEqual(causes(graph), ["raw-handle"])

    @parametrize("way", ["pointer", "slice", "interface"])
    def test_a_borrower_of_device_memory_is_not_its_owner(self, way):
        address, device = self.raw_memory(), rand(1).device
        storage = torch._C._construct_storage_from_data_pointer(address, device, 32)
        wrap = lambda it: torch.empty(0, device=device).set_(it)
        views = [wrap(storage[:32] if way == "slice" else storage)]
        if way == "interface":
            lender = mock.NonCallableMock(spec=["__cuda_array_interface__"])
            lender.__cuda_array_interface__ = views[0].__cuda_array_interface__
            views[0] = torch.as_tensor(lender, device=device)
        graph, _ = capture(lambda: views[0].neg())
        views.clear()
        del storage
        self.assertReplays(graph)
        self.assertEqual(causes(graph), ["unowned-memory"])

    @parametrize("way", ["numpy", "buffer", "asarray", "slice"])
    def test_a_borrower_of_pinned_memory_is_not_its_owner(self, way):
        owner, x = torch.ones(8).pin_memory(), rand(8)
        makers = {
            "numpy": lambda: torch.from_numpy(owner.numpy()),
            "buffer": lambda: torch.frombuffer(owner.numpy(), dtype=torch.float),
            "asarray": lambda: torch.asarray(owner.numpy().data, dtype=torch.float),
            "slice": lambda: torch.empty(0).set_(owner.untyped_storage()[:32]),
        }
        views = [makers[way]()]
        graph, _ = capture(lambda: x.copy_(views[0], non_blocking=True))
        views.clear()
        self.assertReplays(graph)


@needs_cuda
class TestCheckingIsKept(LivenessTestCase):
    @unittest.skipIf(torch.__version__ < "2.14", "has no hooks around a replay")
    def test_the_check_comes_after_the_hooks_of_a_replay(self):
        x = rand(8)
        graph, _ = capture(x.neg)
        graph.register_replay_start_hook(lambda _: free(x))
        self.assertDead(graph)

    def test_open_captures_do_not_share_a_pool(self):
        x, barrier, made = rand(8), threading.Barrier(2, timeout=60), []

        def record(work):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin(None, "thread_local", check_input_liveness=True)
                barrier.wait()
                work()
                barrier.wait()
                graph.capture_end()
            return graph

        produce = lambda: (made.append(x + 1), barrier.wait())
        consume = lambda: (barrier.wait(), made[0] * 2)
        with ThreadPoolExecutor(2) as pool:
            producer, consumer = pool.map(record, (produce, consume))
        self.assertInputs(producer, [x])
        self.assertInputs(consumer, made)


@needs_cuda
class TestTheProgramGoesOn(LivenessTestCase):
    def test_a_graph_that_delegates_with_checking_off(self):
        class Delegate:
            __slots__ = ()

            def __getattr__(self, name):
                return getattr(graph, name)

            def __setattr__(self, name, value):
                # Newer releases set attributes of their own, which the graph has.
                getattr(graph, name)
                setattr(graph, name, value)

        x, delegate, graph = rand(8), Delegate(), torch.cuda.CUDAGraph()
        capture(x.neg_, graph=delegate, check_input_liveness=False)
        self.assertRaisesRegex(RuntimeError, "no checked", delegate.check_inputs)

    @needs_layer("names")
    def test_an_error_while_naming_loses_only_the_names(self):
        layer, x = torch.nn.Linear(8, 8).cuda(), rand(8, 8)
        with (
            mock.patch.object(
                torch.cuda.graph_liveness.names._tables,
                "_table_of",
                side_effect=KeyError,
            ),
            self.assertWarnsRegex(UserWarning, "could not be named"),
        ):
            graph, _ = capture(lambda: layer(x))
        free(x)
        self.assertDead(graph)

    def test_ctrl_c_at_the_end_of_a_capture(self):
        stream, interrupt = torch.cuda.current_stream(), KeyboardInterrupt
        with mock.patch.object(
            _tracker.Tracker, "capture_ended", side_effect=interrupt
        ):
            self.assertRaises(KeyboardInterrupt, capture, rand(8).neg)
        self.assertEqual(torch.cuda.current_stream(), stream)

    def test_ctrl_c_at_any_point_of_a_captures_beginning(self):
        package, interrupted = torch.cuda.graph_liveness.__path__[0], 0
        for number in itertools.count():
            x, graph, events = rand(8), torch.cuda.CUDAGraph(), itertools.count()

            def interrupt(frame, event, _, events=events, number=number):
                if (
                    frame.f_code.co_filename.startswith(package)
                    and next(events) == number
                ):
                    raise KeyboardInterrupt

            with torch.cuda.stream(side_stream()):
                sys.setprofile(interrupt)
                with contextlib.suppress(KeyboardInterrupt):
                    graph.capture_begin(check_input_liveness=True)
                sys.setprofile(None)
                if torch.cuda.is_current_stream_capturing():
                    x.neg_()
                    graph.capture_end()
                    free(x)
                    self.assertDead(graph)
                    interrupted += 1
            if next(events) <= number:
                break
        self.assertGreater(interrupted, 5)
        self.assertIsNone(capture(rand(8).neg, check_input_liveness=False)[0]._tracker)

    def test_ctrl_c_during_a_warning_is_not_lost(self):
        signalled = []
        old = signal.signal(signal.SIGINT, lambda *_: signalled.append(True))
        self.addCleanup(signal.signal, signal.SIGINT, old)
        with mock.patch.object(_reporter, "warn_once", side_effect=KeyboardInterrupt):
            capture(launch_host_function)
        self.assertEqual(signalled, [True])

    def test_no_python_runs_when_a_graph_or_a_module_dies(self):
        x, held = rand(8, 8), [torch.nn.Linear(8, 8).cuda()]
        held.append(capture(lambda: held[0](x))[0])
        calls = python_calls_of_checker(lambda: (held.clear(), gc.collect()))
        self.assertEqual(calls, [])

    def test_an_error_from_cpp_keeps_its_type_and_findings(self):
        x = rand(8)
        # Such a graph has no Python handler, as one that C++ code has captured.
        with mode("raise"), mock.patch.object(_hooks, "mode_for", return_value="off"):
            graph, _ = capture(x.neg)
        address = x.data_ptr()
        free(x)
        with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
            _native.native().checker_of(graph).check_now()
        self.assertEqual(caught.exception.findings[0].input.address, address)


if __name__ == "__main__":
    run_tests()
