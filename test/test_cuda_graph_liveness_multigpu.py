# Owner(s): ["module: cuda graphs"]

"""Core CUDA behaviour across two GPUs, with and without a checked graph on each."""

import io

from graph_liveness_regression_utils import (
    instantiate_checked_tests,
    RegressionTestCase,
    stalls,
)
from graph_liveness_utils import (
    free,
    needs_library,
    needs_observed_custom_ops,
    needs_two_gpus,
)

import torch
from torch.cuda import comm
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


DEVICES = (0, 1)
# Holds two or three of `assorted`'s tensors, so that coalescing needs several buffers.
BUFFER_BYTES = 128


def assorted(device):
    dtypes = (
        torch.int64,
        torch.float32,
        torch.float32,
        torch.int64,
        torch.int64,
        torch.int64,
        torch.int32,
    )
    return [torch.arange(i, i + 6).to(device, dtype) for i, dtype in enumerate(dtypes)]


def devices_of(tensors):
    return [tensor.get_device() for tensor in tensors]


@needs_two_gpus
@instantiate_parametrized_tests
class TestMultiGPU(RegressionTestCase):
    def test_a_graph_on_each_device(self):
        self.skipIfOnlyValuesAreLeft()
        inputs, graphs = (
            [torch.rand(8, device=f"cuda:{device}") for device in DEVICES],
            [],
        )
        for x in inputs:
            with torch.cuda.device(x.device):
                graph, negated = self.capture(torch.neg, x)
                graph.replay()
            self.assertComputed(negated, -x, exact_device=True)
            graphs.append(graph)
        free(inputs[1])
        graphs[0].replay()
        self.assertCaughtIfChecked(graphs[1])

    def test_capture_forks_to_the_other_device(self):
        self.skipIfOnlyValuesAreLeft()
        here, branch = torch.zeros(8, device="cuda:0"), torch.cuda.Stream(1)
        there, negated = torch.rand(8, device="cuda:1"), torch.zeros(8, device="cuda:1")

        def work():
            branch.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(branch):
                # A copy between devices joins their streams.
                here.copy_(torch.neg(there, out=negated))

        graph, _ = self.capture(work)
        graph.replay()
        self.assertComputed(here, -there)
        free(there)
        self.assertCaughtIfChecked(graph)

    @needs_observed_custom_ops
    def test_op_launches_here_and_is_passed_a_tensor_of_the_other_device(self):
        self.skipIfOnlyValuesAreLeft()
        from graph_liveness_kernels import clear_each

        target, peer = (torch.ones(64, device=f"cuda:{device}") for device in DEVICES)
        table, branch = (
            torch.tensor([target.data_ptr()], device="cuda:0"),
            torch.cuda.Stream(1),
        )

        @torch.library.custom_op("liveness_test::clear_beside", mutates_args=["tensor"])
        def clear_beside(tensor: torch.Tensor, other: torch.Tensor) -> None:
            with torch.cuda.device(0):
                clear_each[(1,)](table, 64)

        def work():
            origin = torch.cuda.current_stream()
            branch.wait_stream(origin)
            with torch.cuda.stream(branch):
                clear_beside(target, peer)
            origin.wait_stream(branch)

        graph, _ = self.capture(work)
        graph.replay()
        self.assertComputed(target, torch.zeros_like(target))
        free(target)
        self.assertCaughtIfChecked(graph)

    def test_results_stay_on_their_inputs_device(self):
        first, second = (
            torch.rand(3, 3, device="cuda:0"),
            torch.rand(3, 3, device="cuda:1"),
        )
        self.assertEqual(
            devices_of([second.int(), torch.cat([second, second]), second.cuda()]),
            [1, 1, 0],
        )
        with torch.cuda.device(1):
            self.assertEqual(devices_of([first + first, first.cuda()]), [0, 1])
            self.assertCaptures(lambda x: torch.cat([x, x]).int(), second)

    def test_factories_follow_the_current_device(self):
        with torch.cuda.device(1):
            made = [
                torch.ones(1, device=device) for device in ("cuda", "cuda:0", "cuda:1")
            ]
        self.assertEqual(
            devices_of([*made, torch.ones(1, device="cuda")]), [1, 0, 1, 0]
        )

    def test_set_device_inside_a_device_context(self):
        with torch.cuda.device(1):
            torch.cuda.set_device(0)
            with torch.cuda.device(1):
                self.assertEqual(torch.cuda.current_device(), 1)
            self.assertEqual(torch.cuda.current_device(), 0)
            torch.cuda.set_device(1)
        self.assertEqual(torch.cuda.current_device(), 0)

    @parametrize("origin", ["cpu", "cuda"])
    def test_copies(self, origin):
        x = torch.rand(3, 3).to(origin)
        there = x.cuda(1)
        back = there.cuda(0)
        self.assertEqual(devices_of([there, back]), [1, 0])
        self.assertEqual([there.cpu(), back.cpu()], [x.cpu(), x.cpu()])
        self.assertIs(there.cuda(1), there)

    @needs_library("NCCL")
    @parametrize("origin", ["cpu", "cuda"])
    def test_broadcast(self, origin):
        x = torch.rand(3, 3, device=origin)
        copies = comm.broadcast(x, DEVICES)
        self.assertEqual(devices_of(copies), [0, 1])
        self.assertEqual(list(copies), [x, x])
        with torch.cuda.device(1):
            self.assertCaptures(torch.neg, copies[1])

    @needs_library("NCCL")
    def test_broadcast_coalesced(self):
        copies = comm.broadcast_coalesced(assorted("cuda:0"), DEVICES, BUFFER_BYTES)
        for device in DEVICES:
            self.assertEqual(
                list(copies[device]), assorted(f"cuda:{device}"), exact_device=True
            )

    @needs_library("NCCL")
    def test_reduce_add(self):
        x, y = torch.rand(3, 3), torch.rand(3, 3)
        self.assertEqual(
            comm.reduce_add([x.cuda(0), y.cuda(1)]), (x + y).cuda(0), exact_device=True
        )

    @needs_library("NCCL")
    def test_reduce_add_coalesced(self):
        sums = comm.reduce_add_coalesced(
            [assorted("cuda:0"), assorted("cuda:1")], buffer_size=BUFFER_BYTES
        )
        self.assertEqual(
            list(sums), [2 * tensor for tensor in assorted("cuda:0")], exact_device=True
        )

    @parametrize("origin", ["cpu", "cuda"])
    def test_scatter(self, origin):
        x = torch.rand(6, 6, device=origin)
        for sizes, dim in [(None, 0), (None, 1), (None, -2), ([1, 5], 0)]:
            parts = comm.scatter(x, DEVICES, sizes, dim)
            self.assertEqual(devices_of(parts), [0, 1])
            self.assertComputed(parts, x.split(sizes or 3, dim))

    @parametrize("dim", [0, 1])
    def test_gather(self, dim):
        x, y = torch.rand(2, 3), torch.rand(2, 3)
        gathered = comm.gather([x.cuda(0), y.cuda(1)], dim)
        self.assertEqual(gathered.get_device(), 0)
        self.assertComputed(gathered, torch.cat([x, y], dim))

    def test_serialization_and_remapping(self):
        saved, buffer = [torch.rand(3).cuda(device) for device in DEVICES], io.BytesIO()
        torch.save(saved, buffer)
        for map_location, devices in [
            (None, [0, 1]),
            ({"cuda:1": "cuda:0"}, [0, 0]),
            (
                lambda storage, location: (
                    storage.cuda(0) if location == "cuda:1" else None
                ),
                [0, 0],
            ),
        ]:
            buffer.seek(0)
            loaded = torch.load(buffer, map_location=map_location)
            self.assertEqual(
                [each.cpu() for each in loaded], [each.cpu() for each in saved]
            )
            self.assertEqual(devices_of(loaded), devices)

    def test_streams_belong_to_a_device(self):
        first = torch.cuda.current_stream()
        self.assertEqual(
            [first.device.index, torch.cuda.Stream(1).device.index], [0, 1]
        )
        with torch.cuda.device(1):
            self.assertEqual(torch.cuda.current_stream().device.index, 1)
            self.assertTrue(torch.cuda.current_stream() != first)

    def test_pending_copy_on_the_other_device_delays_reuse_of_a_pinned_block(self):
        first, second = (torch.zeros(4, device=f"cuda:{device}") for device in DEVICES)
        for cycles in stalls():
            source = torch.full((4,), 7.0).pin_memory()
            address = source.data_ptr()
            graph, _ = self.capture(
                lambda dst, src: dst.copy_(src, non_blocking=True), first, source
            )
            with torch.cuda.device(1):
                torch.cuda._sleep(cycles)
                second.copy_(source, non_blocking=True)
                copied = torch.cuda.current_stream().record_event()
            del source
            newcomer = torch.full((4,), 9.0).pin_memory()
            if newcomer.data_ptr() != address or not copied.query():
                break
        self.assertNotEqual(newcomer.data_ptr(), address)
        first.copy_(newcomer, non_blocking=True)
        self.assertEqual([first.tolist(), second.tolist()], [[9] * 4, [7] * 4])
        self.assertCaughtIfChecked(graph)


instantiate_checked_tests(globals())

if __name__ == "__main__":
    run_tests()
