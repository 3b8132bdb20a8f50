# Owner(s): ["module: cuda graphs"]
"""Captures that several threads launch into, whose nodes are read only at the end."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

from graph_liveness_utils import (
    allocate_until,
    capture,
    free,
    LivenessTestCase,
    needs_cuda,
    rand,
    side_stream,
)

import torch
from torch.testing._internal.common_utils import run_tests


def capture_with_second_thread(work, **options):
    other = rand(8)

    def launch():
        with torch.cuda.stream(side_stream()):
            other.neg_()

    def both():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(launch).result()
        return work()

    graph, _ = capture(both, warmups=0, capture_error_mode="relaxed", **options)
    graph.other = other
    return graph


def replace(held):
    """Frees the tensor, and puts one of the default pool at its address."""
    address, size = held[0].data_ptr(), held[0].numel()
    held.clear()
    with torch.cuda.stream(torch.cuda.default_stream()):
        held += allocate_until(address, size)


@needs_cuda
class TestSeveralThreads(LivenessTestCase):
    def test_threads_that_launch_at_once(self):
        inputs, forks = (
            [rand(8) for _ in range(3)],
            [torch.cuda.Stream() for _ in "abc"],
        )

        def launch(x, fork):
            with torch.cuda.stream(fork):
                for _ in range(50):
                    x.neg_()

        def work():
            for fork in forks:
                fork.wait_stream(side_stream())
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(launch, inputs, forks))
            for fork in forks:
                side_stream().wait_stream(fork)

        graph, _ = capture(work, capture_error_mode="relaxed")
        self.assertInputs(graph, inputs)
        free(inputs[1])
        use = self.assertDead(graph).input.uses[0]
        self.assertEqual(
            (use.op, use.stacks.python[-1].function), ("aten::neg_", "launch")
        )

    def test_the_first_captures_of_a_process_begin_together(self):
        self.assertPrints(
            """
            import threading
            from concurrent.futures import ThreadPoolExecutor
            import torch

            x, together = torch.ones(8).cuda(), threading.Barrier(2)

            def work(stream):
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.stream(stream):
                    together.wait()
                    graph.capture_begin(None, "thread_local", check_input_liveness=True)
                    together.wait()
                    x.neg()
                    graph.capture_end()
                    together.wait()
                return graph

            with ThreadPoolExecutor(2) as pool:
                graphs = list(pool.map(work, [torch.cuda.Stream(), torch.cuda.Stream()]))
            print([x.data_ptr() in it._tracker._external_inputs for it in graphs])
            """,
            "[True, True]",
        )

    def test_an_input_whose_address_is_reused_during_the_capture(self):
        held = [rand(128)]
        graph = capture_with_second_thread(lambda: (held[0].neg(), replace(held)))
        self.assertEqual(self.assertDead(graph).input.uses[0].op, "aten::neg")

    def fill(self, tensor):
        address, stream = map(
            ctypes.c_void_p, (tensor.data_ptr(), side_stream().cuda_stream)
        )
        fill = ctypes.CDLL("libcuda.so.1").cuMemsetD8Async
        self.assertEqual(fill(address, 0, ctypes.c_size_t(8), stream), 0)

    def test_the_same_outside_any_op(self):
        held, x = [rand(128)], rand(8)
        graph = capture_with_second_thread(
            lambda: (self.fill(held[0]), x.neg_(), replace(held))
        )
        self.assertDead(graph)
        self.assertEqual(graph.coverage_gaps(), [])

    def test_with_no_op_in_between_it_is_a_gap(self):
        held = [rand(128)]
        address = held[0].data_ptr()

        def work():
            self.fill(held.pop())
            with torch.cuda.stream(torch.cuda.default_stream()):
                while not held or held[-1].data_ptr() != address:
                    held.append(torch.UntypedStorage(512, device="cuda"))

        with self.assertWarnsRegex(UserWarning, "was reused"):
            graph = capture_with_second_thread(work)
        self.assertEqual(
            [gap.cause for gap in graph.coverage_gaps()], ["reused-address"]
        )

    def test_a_pinned_input_that_is_freed_during_the_capture(self):
        # In its own process, since such a free breaks the pinned allocator's cache.
        source = """
            from test_cuda_graph_liveness_threads import *

            held, x = [torch.ones(8).pin_memory()], rand(8)
            graph = capture_with_second_thread(lambda: x.copy_(held.pop(), True))
            print(*[it.memory for it in graph.external_inputs() if not it.alive])
        """
        self.assertPrints(source, "pinned")

    def test_inputs_that_are_reached_through_an_uploaded_table(self):
        parts = [rand(64, 64) for _ in range(3)]
        graph = capture_with_second_thread(lambda: torch._chunk_cat(parts, 0, 2))
        self.assertReplays(graph)
        parts.clear()
        self.assertDead(graph, count=3)

    def test_a_dropped_gradient(self):
        layer, x = torch.nn.Linear(64, 64).cuda(), rand(4, 64)
        backward = lambda: layer(x).relu().sum().backward()
        capture(backward)
        layer.zero_grad()
        graph = capture_with_second_thread(backward, check_input_liveness="strict")
        self.assertReplays(graph)
        layer.zero_grad()
        self.assertDead(graph, count=2, kind="dropped-gradient")

    def test_a_module_that_has_died_is_not_looked_at(self):
        # The free takes the thread's last stack, with the module on it.
        source = """
            from test_cuda_graph_liveness_threads import *

            class Frees(torch.nn.Module):
                def forward(self):
                    held.clear()

            held = [rand(8)]
            print(len(capture_with_second_thread(lambda: Frees()()).external_inputs()))
        """
        self.assertPrints(source, "1", PYTHONMALLOC="debug")


if __name__ == "__main__":
    run_tests()
