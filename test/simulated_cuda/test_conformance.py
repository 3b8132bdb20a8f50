# Owner(s): ["module: cuda graphs"]
"""The rules of CUDA that the simulated device follows. A GPU runs these too, and so vouches for them."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

from graph_liveness_utils import (
    capture,
    checked,
    filled,
    LivenessTestCase,
    needs,
    needs_cuda,
)

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


if torch.cuda.is_available():
    from cuda.bindings import driver

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def status(result):
    return (
        result[0]
        .name.removeprefix("CUDA_")
        .removeprefix("ERROR_")
        .removeprefix("STREAM_CAPTURE_")
    )


def nodes_of(graph):
    return checked(
        driver.cuGraphGetNodes(graph, checked(driver.cuGraphGetNodes(graph, 0))[1])
    )[0]


class DriverTestCase(LivenessTestCase):
    def setUp(self):
        super().setUp()
        self.x = filled(1)
        torch.cuda.synchronize()
        self.stream, self.other = (checked(driver.cuStreamCreate(1)) for _ in range(2))
        self.event = checked(driver.cuEventCreate(0))
        # A capture that a failed test left open would fail all later ones.
        for stream in (self.other, self.stream):
            self.addCleanup(driver.cuStreamEndCapture, stream)

    def begin(self, mode=GLOBAL, stream=None):
        checked(
            driver.cuStreamBeginCapture(
                stream or self.stream, driver.CUstreamCaptureMode(mode)
            )
        )
        checked(self.clear(stream or self.stream))

    def end(self):
        return status(driver.cuStreamEndCapture(self.stream))

    def clear(self, stream):
        return driver.cuMemsetD8Async(self.x.data_ptr(), 0, 32, stream)

    def wait(self, waiter, leader):
        checked(driver.cuEventRecord(self.event, leader))
        return driver.cuStreamWaitEvent(waiter, self.event, 0)

    def on_another_thread(self, action):
        context = checked(driver.cuCtxGetCurrent())
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(
                lambda: (driver.cuCtxSetCurrent(context), action())[1]
            ).result()


@needs_cuda
@needs("cuda.bindings")
@instantiate_parametrized_tests
class TestCaptureRules(DriverTestCase):
    def test_work_waits_for_the_launch(self):
        self.begin()
        graph = checked(driver.cuStreamEndCapture(self.stream))
        executable = checked(driver.cuGraphInstantiate(graph, 0))
        checked(driver.cuGraphDestroy(graph))
        self.assertEqual(self.x.tolist(), [1] * 8)
        checked(driver.cuGraphLaunch(executable, self.stream))
        checked(driver.cuStreamSynchronize(self.stream))
        self.assertEqual(self.x.tolist(), [0] * 8)

    def test_fork_and_join(self):
        self.begin()
        checked(self.wait(self.other, self.stream))
        ids = [
            int(checked(driver.cuStreamGetCaptureInfo(stream))[1])
            for stream in (self.stream, self.other)
        ]
        self.assertEqual(ids[0], ids[1])
        checked(self.clear(self.other))
        checked(self.clear(self.stream))
        checked(self.wait(self.stream, self.other))
        checked(self.clear(self.stream))
        nodes = nodes_of(checked(driver.cuStreamEndCapture(self.stream)))
        self.assertEqual(
            [checked(driver.cuGraphNodeGetDependencies(node, 0))[-1] for node in nodes],
            [0, 1, 1, 2],
        )
        self.assertEqual(int(checked(driver.cuStreamIsCapturing(self.other))), 0)

    def test_unjoined_fork(self):
        self.begin()
        checked(self.wait(self.other, self.stream))
        checked(self.clear(self.other))
        self.assertEqual(self.end(), "UNJOINED")

    def test_wrong_beginnings_and_ends(self):
        mode = driver.CUstreamCaptureMode(GLOBAL)
        results = [status(driver.cuStreamBeginCapture(0, mode)), self.end()]
        self.begin()
        results.append(status(driver.cuStreamBeginCapture(self.stream, mode)))
        checked(self.wait(self.other, self.stream))
        results.append(status(driver.cuStreamEndCapture(self.other)))
        self.assertEqual(
            results, ["UNSUPPORTED", "ILLEGAL_STATE", "ILLEGAL_STATE", "UNMATCHED"]
        )

    @parametrize("mode,result", [(THREAD_LOCAL, "WRONG_THREAD"), (RELAXED, "SUCCESS")])
    def test_ending_on_another_thread(self, mode, result):
        self.begin(mode)
        self.assertEqual(self.on_another_thread(self.end), result)

    @parametrize(
        "call",
        ["cuStreamSynchronize", "cuStreamQuery", "cuCtxSynchronize", "cuEventQuery"],
    )
    def test_waiting_for_captured_work(self, call):
        self.begin(RELAXED)
        checked(driver.cuEventRecord(self.event, self.stream))
        arguments = {"cuCtxSynchronize": [], "cuEventQuery": [self.event]}.get(
            call, [self.stream]
        )
        results = (
            status(getattr(driver, call)(*arguments)),
            status(self.clear(self.stream)),
            self.end(),
        )
        refusal = "CAPTURED_EVENT" if call == "cuEventQuery" else "UNSUPPORTED"
        self.assertEqual(results, (refusal, "INVALIDATED", "INVALIDATED"))

    @parametrize(
        "call", ["cuMemAlloc", "cuStreamSynchronize", "cuStreamQuery", "cuEventQuery"]
    )
    def test_unsafe_calls_by_mode(self, call):
        argument = {"cuMemAlloc": 512, "cuEventQuery": self.event}.get(call, self.other)
        checked(driver.cuEventRecord(self.event, self.other))
        checked(driver.cuCtxSynchronize())
        results = []
        for mode in (GLOBAL, THREAD_LOCAL, RELAXED):
            for run in (lambda action: action(), self.on_another_thread):
                self.begin(mode)
                results.append(
                    (run(lambda: status(getattr(driver, call)(argument))), self.end())
                )
        self.assertEqual(
            results, [("UNSUPPORTED", "INVALIDATED")] * 3 + [("SUCCESS", "SUCCESS")] * 3
        )

    def test_destroying_a_graph_during_a_capture(self):
        results = []
        for mode in (GLOBAL, THREAD_LOCAL, RELAXED):
            for run in (lambda action: action(), self.on_another_thread):
                self.begin()
                graph = checked(driver.cuStreamEndCapture(self.stream))
                executable = checked(driver.cuGraphInstantiate(graph, 0))
                self.begin(mode)
                destroy = functools.partial(driver.cuGraphExecDestroy, executable)
                results.append((status(run(destroy)), self.end()))
        self.assertEqual(
            results, [("UNSUPPORTED", "INVALIDATED")] * 3 + [("SUCCESS", "SUCCESS")] * 3
        )

    def test_waiting_for_work_outside_the_capture(self):
        self.begin(RELAXED)
        checked(self.clear(self.other))
        self.assertEqual(
            (status(self.wait(self.stream, self.other)), self.end()),
            ("ISOLATION", "INVALIDATED"),
        )

    def test_merging_two_captures(self):
        self.begin(RELAXED)
        self.begin(RELAXED, self.other)
        self.assertEqual(
            (status(self.wait(self.stream, self.other)), self.end()),
            ("MERGE", "INVALIDATED"),
        )

    @parametrize(
        "flags,results",
        [(0, ("IMPLICIT", "INVALIDATED")), (1, ("SUCCESS", "SUCCESS"))],
        lambda f, _: str(f),
    )
    def test_legacy_stream_beside_a_capture(self, flags, results):
        self.stream = checked(driver.cuStreamCreate(flags))
        self.begin(RELAXED)
        self.assertEqual((status(self.clear(0)), self.end()), results)

    def test_event_outlives_its_capture(self):
        self.begin()
        checked(driver.cuEventRecord(self.event, self.stream))
        self.assertEqual(
            (self.end(), status(driver.cuEventQuery(self.event))),
            ("SUCCESS", "INVALID_VALUE"),
        )


@needs_cuda
@needs("cuda.bindings")
class TestNodesAndMemory(DriverTestCase):
    def only_kernel(self, work):
        """Its name, and the bytes of each parameter."""
        graph, _ = capture(
            work,
            graph=torch.cuda.CUDAGraph(keep_graph=True),
            check_input_liveness=False,
        )
        (node,) = nodes_of(graph.raw_cuda_graph())
        launch, parameters = checked(driver.cuGraphKernelNodeGetParams(node)), []
        pointers = ctypes.cast(launch.kernelParams, ctypes.POINTER(ctypes.c_void_p))
        while (info := driver.cuFuncGetParamInfo(launch.func, len(parameters)))[0] == 0:
            parameters.append(ctypes.string_at(pointers[len(parameters)], info[2]))
        self.assertEqual(status(info), "INVALID_VALUE")
        return checked(driver.cuFuncGetName(launch.func)).decode(), parameters

    def test_parameters_of_an_aten_kernel(self):
        out = filled(0)
        name, (count, _, pointers) = self.only_kernel(
            lambda: torch.neg(self.x, out=out)
        )
        self.assertRegex(name, "^_ZN2at6native.*elementwise_kernel.*neg")
        self.assertEqual(memoryview(count).cast("i").tolist(), [8])
        self.assertEqual(
            memoryview(pointers).cast("Q").tolist(), [out.data_ptr(), self.x.data_ptr()]
        )

    @needs("triton")
    def test_parameters_of_a_triton_kernel(self):
        from graph_liveness_kernels import negate

        out = filled(0)
        name, parameters = self.only_kernel(lambda: negate[(1,)](self.x, out, 8))
        self.assertEqual(name, "negate")
        self.assertEqual(
            memoryview(b"".join(parameters[:2])).cast("Q").tolist(),
            [self.x.data_ptr(), out.data_ptr()],
        )

    def test_an_allocation_is_known_until_it_is_freed(self):
        def describe(address):
            kinds = "MEMORY_TYPE", "RANGE_START_ADDR", "RANGE_SIZE", "BUFFER_ID"
            kinds = [
                getattr(driver.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{kind}")
                for kind in kinds
            ]
            return [
                int(value)
                for value in checked(driver.cuPointerGetAttributes(4, kinds, address))
            ]

        address = int(checked(driver.cuMemAlloc(1 << 23)))
        *facts, first_id = describe(address + 100)
        self.assertEqual(facts, [2, address, 1 << 23])
        checked(driver.cuMemFree(address))
        self.assertEqual(describe(address)[0], 0)
        again = checked(driver.cuMemAlloc(1 << 23))
        self.addCleanup(driver.cuMemFree, again)
        self.assertNotEqual(describe(again)[3], first_id)

    def test_floats_are_compared_with_a_number(self):
        for dtype in (torch.float32, torch.float64):
            values = torch.tensor([-1, 0.1, 2, torch.nan], dtype=dtype)
            for compare in (torch.ge, torch.gt, torch.le, torch.lt):
                self.assertEqual(
                    compare(values.cuda(), 0.1).cpu(), compare(values, 0.1)
                )

    def test_a_replay_compares_again(self):
        graph, is_positive = capture(lambda: self.x > 0)
        for value in (1, -1):
            self.x.copy_(filled(value))
            graph.replay()
            self.assertEqual(is_positive.tolist(), [value > 0] * 8)

    def test_optimizers_validate_a_rate_in_a_tensor(self):
        for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
            good, bad = (torch.tensor(rate, device="cuda") for rate in (0.1, -0.1))
            self.assertIs(optimizer([self.x], lr=good).param_groups[0]["lr"], good)
            with self.assertRaisesRegex(ValueError, "Invalid learning rate"):
                optimizer([self.x], lr=bad)

    def test_copies_between_all_kinds_of_memory(self):
        source, pinned = torch.arange(8.0), torch.zeros(8).pin_memory()
        pinned.copy_(self.x.copy_(source).clone())
        self.assertEqual(pinned, source)
        self.assertEqual((pinned.is_pinned(), source.is_pinned()), (True, False))


if __name__ == "__main__":
    run_tests()
