# Owner(s): ["module: cuda graphs"]
# ruff: noqa: F821
"""Strict mode. Each fault stands beside the correct programs that look like it."""

import ctypes
import gc
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graph_liveness_utils import (
    allocate_until,
    borrow,
    capture,
    free,
    mode,
    needs,
    needs_cuda,
    python_calls_of_checker,
    rand,
    StrictTestCase,
    this_line,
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
class TestReboundParameter(StrictTestCase):
    def captured_layer(self):
        layer, x = nn.Linear(8, 8).cuda().requires_grad_(False), rand(2, 8)
        return layer, capture(lambda: layer(x))[0], x

    def test_rebound(self):
        layer, graph, x = self.captured_layer()
        old = layer.weight
        layer.weight = nn.Parameter(rand(8, 8))
        self.assertEqual(
            self.assertFinds(graph, "rebound-parameter").input.name, "weight"
        )
        del old
        self.assertDead(graph)

    def test_data_swapped_out_and_back(self):
        layer, graph, x = self.captured_layer()
        old, layer.bias.data = layer.bias.data, rand(8)
        self.assertFinds(graph, "rebound-parameter")
        layer.bias.data = old
        self.assertReplays(graph)

    @parametrize("keep_old", [True, False])
    def test_suppressed_rebinding_is_judged_once_and_hides_no_other(self, keep_old):
        layer = nn.Linear(8, 8).cuda().requires_grad_(False)
        graph_liveness.name_tensors(layer)
        graph, _ = capture(lambda: layer.weight + layer.bias.neg())
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "rules").write_text("op:neg")
            graph_liveness.set_suppression_file(Path(folder, "rules"))
            self.addCleanup(graph_liveness.set_suppression_file, None)
            old_bias, layer.bias.data = layer.bias.data if keep_old else None, rand(8)
            graph.replay()
            self.assertEqual(python_calls_of_checker(graph.replay), [])
            old_weight, layer.weight.data = layer.weight.data, rand(8, 8)
            self.assertEqual(
                self.assertDead(graph, kind="rebound-parameter").input.address,
                old_weight.data_ptr(),
            )

    def test_updated_in_place_or_rewrapped(self):
        layer, graph, x = self.captured_layer()
        layer.load_state_dict({"weight": rand(8, 8), "bias": rand(8)})
        layer.weight = nn.Parameter(layer.weight.data)
        self.assertReplays(graph)

    def test_outgrown_buffer_is_parked(self):
        module = nn.Module()
        module.register_buffer("scratch", rand(8))
        graph_liveness.name_tensors(module)
        graph, _ = capture(lambda: module.scratch + 1)
        parked, module.scratch = module.scratch, rand(16)
        self.assertReplays(graph)
        module.scratch = rand(8)
        self.assertFinds(graph, "rebound-parameter")

    def test_another_module_unties(self):
        twin, layer, x = nn.Linear(8, 8), nn.Linear(8, 8).cuda(), rand(8)
        twin.weight = layer.weight
        graph, _ = capture(lambda: layer(x))
        twin.weight = nn.Parameter(rand(8, 8))
        self.assertReplays(graph)

    def test_one_of_two_called_modules_unties(self):
        model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda(), rand(8)
        old = model[1].weight = model[0].weight
        graph, _ = capture(lambda: model(x))
        model[0].weight = nn.Parameter(rand(8, 8))
        self.assertReplays(graph)
        model[1].weight = model[0].weight
        self.assertFinds(graph, "rebound-parameter")

    def test_a_module_that_was_not_called_counts_if_it_is_named(self):
        layer = nn.Linear(8, 8).cuda().requires_grad_(False)
        unnamed, _ = capture(layer.bias.neg)
        graph_liveness.name_tensors(layer)
        named, _ = capture(layer.bias.neg)
        old, layer.bias.data = layer.bias.data, rand(8)
        self.assertFinds(named, "rebound-parameter")
        self.assertReplays(unnamed)

    @parametrize("kind", ["sparse", "csr", "nested", "mkldnn", "meta", "lazy", "empty"])
    def test_unusual_buffer_in_an_unhashable_module(self, kind):
        if kind == "mkldnn" and not torch.backends.mkldnn.is_available():
            self.skipTest("needs oneDNN")

        class Unhashable(nn.Linear):
            __hash__ = None

        eye = torch.eye(2)
        makers = {
            "sparse": eye.to_sparse,
            "csr": eye.to_sparse_csr,
            "nested": lambda: torch.nested.nested_tensor([eye], layout=torch.jagged),
            "mkldnn": eye.to_mkldnn,
            "meta": lambda: eye.to("meta"),
            "lazy": nn.parameter.UninitializedBuffer,
            "empty": lambda: torch._efficientzerotensor(2),
        }
        layer, x = Unhashable(8, 8).cuda(), rand(8, 8)
        layer.register_buffer("odd", makers[kind]())
        graph, _ = capture(lambda: layer(x))
        self.assertReplays(graph)
        self.assertEqual(graph.coverage_gaps(), [])
        old, layer.weight = layer.weight, nn.Parameter(rand(8, 8))
        finding = self.assertDead(graph, kind="rebound-parameter")
        self.assertEqual(finding.input.address, old.data_ptr())

    def test_frozen_objects(self):
        layer, x = nn.Linear(8, 8).cuda().requires_grad_(False), rand(2, 8)
        gc.freeze()
        self.addCleanup(gc.unfreeze)
        graph, _ = capture(lambda: layer(x))
        old, layer.bias.data = layer.bias.data, rand(8)
        self.assertFinds(graph, "rebound-parameter")

    def test_search_leaves_other_threads_alone(self):
        stop = threading.Event()

        def build_tuples():
            while not stop.is_set():
                tuple(str(number) for number in range(20_000))

        with ThreadPoolExecutor(1) as pool:
            builder = pool.submit(build_tuples)
            try:
                for _ in range(5):
                    self.captured_layer()
            finally:
                stop.set()
        self.assertIsNone(builder.exception())

    def test_default_mode_does_not_look(self):
        with mode("raise"):
            layer, graph, x = self.captured_layer()
        old, layer.bias.data = layer.bias.data, rand(8)
        self.assertReplays(graph)


@needs_cuda
class TestDroppedGradient(StrictTestCase):
    def setUp(self):
        super().setUp()
        self.layer, self.x = nn.Linear(8, 8).cuda(), rand(2, 8)
        self.optimizer = torch.optim.SGD(self.layer.parameters(), lr=0.1)

    def backward(self):
        self.optimizer.zero_grad()
        self.layer(self.x).square().sum().backward()

    def test_set_to_none(self):
        graph, _ = capture(self.backward)
        self.optimizer.zero_grad(set_to_none=False)
        self.assertReplays(graph)
        _, line = self.optimizer.zero_grad(), this_line()
        self.assertFreedAt(
            self.assertFinds(graph, "dropped-gradient", count=2), __file__, line
        )

    def test_step_in_the_same_graph(self):
        graph, _ = capture(lambda: (self.backward(), self.optimizer.step()))
        self.optimizer.zero_grad()
        self.assertReplays(graph)

    def test_by_product_gradients(self):
        self.x.requires_grad_()

        def step():
            self.x.grad = None
            self.backward()
            self.optimizer.step()

        graph, _ = capture(step)
        self.x.grad = None
        self.assertReplays(graph)

    def test_step_in_another_graph(self):
        graph, _ = capture(self.backward)
        step, _ = capture(self.optimizer.step, pool=graph.pool())
        self.optimizer.zero_grad()
        self.assertReplays(graph)
        self.assertReplays(step)


@needs_cuda
@needs("cuda.bindings")
class TestPageableMemory(StrictTestCase):
    def capture_upload(self, address):
        from cuda.bindings import driver

        self.target = rand(8)
        stream = lambda: torch.cuda.current_stream().cuda_stream
        return capture(
            lambda: driver.cuMemcpyAsync(self.target.data_ptr(), address, 32, stream())
        )[0]

    def test_tensor(self):
        host = torch.ones(16)
        graph = self.capture_upload(host[8:].data_ptr())
        self.assertReplays(graph)
        host, line = None, this_line()
        self.assertFreedAt(
            self.assertFinds(graph, "pageable-memory-freed"), __file__, line
        )

    def test_unmapped(self):
        import ctypes
        import mmap

        # The first page of a large mapping is the last that a new mapping takes.
        pages = mmap.mmap(-1, 1 << 30)
        graph = self.capture_upload(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
        self.assertReplays(graph)
        pages.close()
        self.assertFinds(graph, "pageable-memory-freed")


@needs_cuda
@needs("triton")
class TestPointerTable(StrictTestCase):
    def setUp(self):
        from graph_liveness_kernels import clear_each

        super().setUp()
        self.targets = [rand(64), rand(64)]
        self.table = self.addresses()
        self.graph, _ = capture(lambda: clear_each[(2,)](self.table, 64))

    def addresses(self):
        return torch.tensor(
            [target.data_ptr() for target in self.targets], device="cuda"
        )

    def test_target_freed(self):
        self.assertReplays(self.graph)
        _, line = free(self.targets[1]), this_line()
        self.assertFreedAt(
            self.assertFinds(self.graph, "pointer-table-target-freed"), __file__, line
        )

    def test_table_rewritten_to_list_a_new_tensor_at_the_old_address(self):
        address = self.targets[1].data_ptr()
        self.targets[1] = rand(64)
        self.table.copy_(self.addresses())
        self.assertReplays(self.graph)
        self.targets[1] = allocate_until(address, 64)[-1]
        self.table.copy_(self.addresses())
        torch.cuda.synchronize()
        self.assertReplays(self.graph)

    def test_table_rewritten_behind_queued_work(self):
        self.assertReplays(self.graph)
        self.targets[1] = rand(64)
        addresses = self.addresses()
        torch.cuda._sleep(200_000_000)
        self.table.copy_(addresses)
        self.graph.replay()
        self.assertFalse(
            torch.cuda.current_stream().query(), "the replay waited for the device"
        )
        torch.cuda.synchronize()
        self.assertReplays(self.graph)


@needs_cuda
class TestPoolOverwrite(StrictTestCase):
    def test_order_of_replays(self):
        x, pool = rand(8), torch.cuda.graph_pool_handle()
        producer, middle = capture(lambda: x + 1, pool=pool)
        consumer, y = capture(lambda: middle * 2, pool=pool)
        del middle
        other, z = capture(lambda: x - 1, pool=pool)
        for graph in (other, producer, consumer, consumer, other, producer):
            graph.replay()
        _, line = other.replay(), this_line()
        self.assertFreedAt(
            self.assertFinds(consumer, "pool-value-overwritten"), __file__, line
        )
        producer.replay()
        self.assertReplays(consumer)
        self.assertComputed(y, (x + 1) * 2)

    def test_producer_among_older_and_newer_graphs(self):
        x, pool = rand(8), torch.cuda.graph_pool_handle()
        others = [capture(lambda: x + 2, pool=pool) for _ in range(3)]
        producer, (first, middle) = capture(lambda: (x + 0, x + 1), pool=pool)
        others += [capture(lambda: x + 3, pool=pool), capture(x.neg_, pool=pool)]
        consumers = [
            capture(lambda: x.copy_(first), pool=pool)[0],
            capture(lambda: x.copy_(middle), pool=pool)[0],
        ]
        del first, middle
        overwriter, _ = capture(lambda: (x - 1, x - 2), pool=pool)
        for consumer in consumers:
            producer.replay()
            self.assertReplays(consumer)
            overwriter.replay()
            self.assertFinds(consumer, "pool-value-overwritten")

    def test_held_value_lies_in_an_earlier_graphs_temporary(self):
        x, pool = rand(8), torch.cuda.graph_pool_handle()
        earlier, _ = capture(lambda: x.copy_(x + 0), pool=pool)
        producer, middle = capture(lambda: x + 1, pool=pool)
        consumer, _ = capture(lambda: middle * 2, pool=pool)
        producer.replay()
        earlier.replay()
        self.assertFinds(consumer, "pool-value-overwritten")

    def test_order_is_not_judged_outside_a_replay(self):
        x, pool = rand(8), torch.cuda.graph_pool_handle()

        def two_pieces():
            producer, middle = capture(lambda: x + 1, pool=pool)
            return [producer, capture(lambda: x.copy_(middle), pool=pool)[0]]

        graphs = two_pieces() + two_pieces()
        for graph in graphs:
            graph.replay()
        for graph in graphs:
            graph.check_inputs()
        self.assertDead(graphs[1], kind="pool-value-overwritten")

    def test_held_scratch_is_no_value(self):
        x, pool = rand(8), torch.cuda.graph_pool_handle()
        earlier, _ = capture(lambda: x.copy_(x + 0), pool=pool)
        maker, scratch = capture(lambda: x + 1, pool=pool)
        user, _ = capture(lambda: scratch.normal_().sum(), pool=pool)
        maker.replay()
        earlier.replay()
        self.assertReplays(user)

    def test_value_behind_a_borrowed_tensor(self):
        x, out, pool = rand(8), rand(8), torch.cuda.graph_pool_handle()
        producer, middle = capture(lambda: x + 1, pool=pool)
        middle = borrow(middle)
        consumer, _ = capture(lambda: torch.neg(middle, out=out), pool=pool)
        other, _ = capture(lambda: x - 1, pool=pool)
        producer.replay()
        self.assertReplays(consumer)
        other.replay()
        self.assertFinds(consumer, "pool-value-overwritten")

    def test_other_graph_uses_other_memory(self):
        x, pool = rand(8), torch.cuda.graph_pool_handle()
        producer, middle = capture(lambda: x + 1, pool=pool)
        other, _ = capture(lambda: x - 1, pool=pool)
        consumer, _ = capture(lambda: middle * 2, pool=pool)
        producer.replay()
        other.replay()
        self.assertReplays(consumer)


# An engine's allocator. It hands out the segments that a test has put here.
SEGMENTS = []
POOL_CALLS = (
    ctypes.CFUNCTYPE(ctypes.c_void_p)(SEGMENTS.pop),
    ctypes.CFUNCTYPE(None)(lambda: None),
)


@needs_cuda
@needs("cuda.bindings")
class TestForeignMemory(StrictTestCase):
    def capture_read(self, address):
        interface = {
            "shape": (8,),
            "typestr": "<f4",
            "data": (int(address), False),
            "version": 2,
        }
        window = torch.as_tensor(
            type("Lender", (), {"__cuda_array_interface__": interface})(), device="cuda"
        )
        return capture(lambda: window + 1)[0]

    def test_freed_and_allocated_again(self):
        from cuda.bindings import driver

        rand(8)
        _, address = driver.cuMemAlloc(1 << 23)
        graph = self.capture_read(address)
        self.assertReplays(graph)
        driver.cuMemFree(address)
        self.assertFinds(graph, "foreign-memory-freed")
        self.addCleanup(driver.cuMemFree, driver.cuMemAlloc(1 << 23)[1])
        self.assertFinds(graph, "foreign-memory-freed")

    def mapping(self):
        """Two mebibytes that are mapped by hand, and the calls that unmap and map them."""
        from cuda.bindings import driver

        rand(8)
        size, properties, access = (
            1 << 21,
            driver.CUmemAllocationProp(),
            driver.CUmemAccessDesc(),
        )
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = access.location.type = (
            driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        )
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _, address = driver.cuMemAddressReserve(size, 0, 0, 0)

        def wake():
            _, handle = driver.cuMemCreate(size, properties, 0)
            driver.cuMemMap(address, size, 0, handle, 0)
            driver.cuMemSetAccess(address, size, [access], 1)
            driver.cuMemRelease(handle)

        wake()
        return int(address), lambda: driver.cuMemUnmap(address, size), wake

    def test_a_whole_pool_asleep(self):
        address, sleep, wake = self.mapping()
        allocator = torch._C._cuda_customAllocator(
            *(ctypes.cast(call, ctypes.c_void_p).value for call in POOL_CALLS)
        )
        SEGMENTS.append(address)
        pool = torch.cuda.MemPool(allocator)
        with torch.cuda.use_mem_pool(pool):
            weights = [rand(8) for _ in range(4)]
        graph, _ = capture(lambda: torch.stack(weights))
        sleep()
        self.assertDead(graph, 4, "foreign-memory-freed")
        wake()
        self.assertReplays(graph)
        weights.clear()
        del graph, pool  # On 2.6 a pool does not keep its allocator alive.

    def test_sleep_and_wake(self):
        address, sleep, wake = self.mapping()
        graph = self.capture_read(address)
        self.assertReplays(graph)
        sleep()
        self.assertEqual(
            self.assertFinds(graph, "foreign-memory-freed").cause, "unmapped"
        )
        wake()
        self.assertReplays(graph)


@needs_cuda
class TestFreedDuringReplay(StrictTestCase):
    def setUp(self):
        super().setUp()
        self.x, self.stream = rand(8), torch.cuda.Stream()
        self.graph, _ = capture(
            lambda: (torch.cuda._sleep(400_000_000), self.x + 1), warmups=0
        )

    def replay_on_the_side(self):
        with torch.cuda.stream(self.stream):
            self.graph.replay()

    def free_and_take(self):
        address, size = self.x.data_ptr(), self.x.shape
        free(self.x)
        return allocate_until(address, size)

    def kinds_after_free(self):
        free(self.x)
        torch.cuda.synchronize()
        # The allocator finishes delayed frees at its next allocation.
        rand(1)
        with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
            self.graph.check_inputs()
        return [finding.kind for finding in caught.exception.findings]

    def test_unordered(self):
        self.replay_on_the_side()
        self.free_and_take()
        self.assertEqual(self.kinds_after_free(), ["dead-input", "freed-during-replay"])

    def test_memory_that_is_taken_only_after_the_replay(self):
        address, size = self.x.data_ptr(), self.x.shape
        self.replay_on_the_side()
        free(self.x)
        torch.cuda.synchronize()
        allocate_until(address, size)
        self.assertEqual(self.kinds_after_free(), ["dead-input"])

    def test_a_wait_between_the_free_and_the_next_owner(self):
        address, size = self.x.data_ptr(), self.x.shape
        self.replay_on_the_side()
        free(self.x)
        torch.cuda.current_stream().wait_stream(self.stream)
        allocate_until(address, size)
        self.assertEqual(self.kinds_after_free(), ["dead-input"])

    def test_a_new_block_that_covers_the_input(self):
        torch.cuda.empty_cache()
        whole = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        address, size, whole = whole.data_ptr(), whole.nbytes // 4, None
        first, self.x = rand(size // 2), rand(size // 2)
        self.assertEqual(self.x.data_ptr(), address + 2 * size)
        self.graph, _ = capture(
            lambda: (torch.cuda._sleep(400_000_000), self.x[:8] + 1), warmups=0
        )
        self.replay_on_the_side()
        free(first), free(self.x)
        allocate_until(address, size)
        self.assertEqual(self.kinds_after_free(), ["dead-input", "freed-during-replay"])

    def test_a_program_that_merely_returns(self):
        self.replay_on_the_side()
        free(self.x)
        _elsewhere = torch.empty(4 << 20, device="cuda")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.graph.reset()
        self.assertEqual(caught, [])

    def test_a_later_block_at_the_address_is_not_blamed(self):
        address, size = self.x.data_ptr(), self.x.shape
        free(self.x)
        others = allocate_until(address, size)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "rules").write_text("[dead-input]")
            graph_liveness.set_suppression_file(Path(folder, "rules"))
            try:
                self.replay_on_the_side()
            finally:
                graph_liveness.set_suppression_file(None)
        others.clear()
        allocate_until(address, size)
        self.assertEqual(self.kinds_after_free(), ["dead-input"])

    def test_a_second_free_during_one_replay_is_not_blamed(self):
        address, size = self.x.data_ptr(), self.x.shape
        self.replay_on_the_side()
        _, line = free(self.x), this_line()
        # Each call frees what it took.
        allocate_until(address, size)
        allocate_until(address, size)
        torch.cuda.synchronize()
        with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
            self.graph.check_inputs()
        _, finding = caught.exception.findings
        self.assertEqual(finding.kind, "freed-during-replay")
        self.assertFreedAt(finding, __file__, line)

    def test_after_the_last_replay(self):
        self.replay_on_the_side()
        self.free_and_take()
        torch.cuda.synchronize()
        with self.assertWarnsRegex(
            graph_liveness.CUDAGraphInputWarning, "freed-during-replay"
        ):
            self.graph.reset()

    def test_record_stream(self):
        self.replay_on_the_side()
        self.x.record_stream(self.stream)
        free(self.x)
        _others = [rand(8) for _ in range(100)]
        self.assertEqual(self.kinds_after_free(), ["dead-input"])

    def test_wait_stream(self):
        self.replay_on_the_side()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.free_and_take()
        self.assertEqual(self.kinds_after_free(), ["dead-input"])

    def test_same_stream(self):
        self.graph.replay()
        self.free_and_take()
        self.assertEqual(self.kinds_after_free(), ["dead-input"])


if __name__ == "__main__":
    run_tests()
