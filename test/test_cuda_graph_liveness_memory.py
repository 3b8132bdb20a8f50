# Owner(s): ["module: cuda graphs"]
# ruff: noqa: F821
"""Each kind of memory that a graph can use, and what its death means."""

from graph_liveness_utils import (
    borrow,
    capture,
    free,
    has_layer,
    LivenessTestCase,
    needs,
    needs_cached_workspaces,
    needs_cuda,
    needs_cupy,
    needs_pinning_in_captures,
    rand,
    skip_without_tma,
)

import torch
from torch.testing._internal.common_device_type import largeTensorTest
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


# Large enough for a segment of its own, so that its address comes back.
LARGE = 1 << 23


@needs_cuda
class TestCachedMemory(LivenessTestCase):
    def test_borrowed_tensor_follows_its_owner(self):
        owner = rand(8)
        alias = borrow(owner)
        graph, _ = capture(lambda: alias + 1)
        del alias
        self.assertReplays(graph)
        del owner
        self.assertDead(graph)

    def test_owner_died_before_the_capture(self):
        # Or the generator's state, which 2.12 allocates for each capture, would move in.
        with torch.cuda.stream(torch.cuda.Stream()):
            neighbour, alias = rand(8), borrow(rand(8))
        graph, _ = capture(lambda: alias + 1, warmups=0)
        self.assertEqual(self.assertDead(graph).event.python, ())

    @needs("cuda.bindings")
    def test_raw_pointer_died_before_the_capture(self):
        from cuda.bindings import driver

        with torch.cuda.stream(torch.cuda.Stream()):
            neighbour, address = rand(8), rand(8).data_ptr()
        clear = lambda: driver.cuMemsetD8Async(
            address, 0, 32, torch.cuda.current_stream().cuda_stream
        )
        self.assertEqual(
            self.assertDead(capture(clear, warmups=0)[0]).input.address, address
        )

    def test_same_storage_regrows(self):
        x = rand(LARGE)
        graph, _ = capture(x.sum)
        address = x.data_ptr()
        for _ in range(3):
            free(x)
            self.assertDead(graph)
            x.untyped_storage().resize_(x.nbytes)
            self.assertEqual(x.data_ptr(), address)
            self.assertReplays(graph)

    def test_regrown_too_small(self):
        x = rand(LARGE)
        graph, _ = capture(x.sum)
        address = x.data_ptr()
        free(x)
        x.untyped_storage().resize_(x.nbytes - 1024)
        self.assertEqual(x.data_ptr(), address)
        self.assertDead(graph)

    def test_other_storage_grows_into_its_place(self):
        x, other = rand(LARGE), rand(0)
        graph, _ = capture(x.sum)
        address = x.data_ptr()
        free(x)
        other.resize_(LARGE)
        self.assertEqual(other.data_ptr(), address)
        self.assertDead(graph)

    def test_one_free_reaches_only_its_users(self):
        shared, own = rand(8), [rand(8) for _ in range(3)]
        graphs = [capture(lambda i=i: shared + own[i])[0] for i in range(3)]
        del graphs[0], own[2]
        self.assertReplays(graphs[0])
        self.assertDead(graphs[1])
        del shared
        self.assertDead(graphs[0])


@needs_cuda
class TestPools(LivenessTestCase):
    def test_shared_pool(self):
        x, pool = rand(8), torch.cuda.graph_pool_handle()
        first, middle = capture(lambda: x + 1, pool=pool, check_input_liveness=False)
        second, y = capture(lambda: middle * 2, pool=pool)
        del middle
        first.replay()
        self.assertReplays(second)
        self.assertComputed(y, (x + 1) * 2)
        self.assertInputs(second, [])

    def test_output_of_another_pool(self):
        x = rand(8)
        first, middle = capture(lambda: x + 1)
        second, _ = capture(lambda: middle * 2)
        del first
        self.assertReplays(second)
        del middle
        self.assertEqual(self.assertDead(second).cause, "pool-released")

    def test_temporaries_in_a_mem_pool(self):
        x, pool = rand(8), torch.cuda.MemPool()

        def work():
            with torch.cuda.use_mem_pool(pool):
                x + 1

        graph, _ = capture(work, warmups=0)
        self.assertReplays(graph)
        # Releases that have pools() hold the MemPool. Of the others, not all let it win over the graph's pool.
        at_risk = any(
            found.memory == "pool-segment" for found in graph.external_inputs()
        )
        self.assertEqual(at_risk, bool(pool.snapshot()) and not hasattr(graph, "pools"))
        del pool
        torch.cuda.empty_cache()
        if at_risk:
            self.assertEqual(self.assertDead(graph).cause, "pool-released")
        else:
            self.assertReplays(graph)


@needs_cuda
@instantiate_parametrized_tests
class TestForeignMemory(LivenessTestCase):
    def test_pinned_source_and_destination(self):
        up, down, x = torch.ones(8).pin_memory(), torch.ones(8).pin_memory(), rand(8)
        graph, _ = capture(
            lambda: down.copy_(x.copy_(up, non_blocking=True), non_blocking=True)
        )
        self.assertEqual(
            set(graph._tracker._external_inputs),
            {up.data_ptr(), down.data_ptr(), x.data_ptr()},
        )
        self.assertTrue(up.is_pinned())
        self.assertReplays(graph)
        del up, down, _
        self.assertDead(graph, count=2)

    @parametrize("source", ["sources.pop()", "sources.pop().fill_(2)"])
    def test_pinned_freed_during_capture(self, source):
        # In a process of its own: with or without the checker, it leaves the host allocator a captured event.
        self.assertPrints(
            f"""
            import torch
            from graph_liveness_utils import capture, rand

            x, sources = rand(8), [torch.ones(8).pin_memory()]
            graph, _ = capture(lambda: x.copy_({source}, non_blocking=True), warmups=0)
            print([found.memory for found in graph.external_inputs() if not found.alive])
            """,
            "['pinned']",
        )

    def test_pinned_moved_to_shared_memory(self):
        x, source = rand(8), torch.ones(8).pin_memory()
        graph, _ = capture(lambda: x.copy_(source, non_blocking=True))
        source.share_memory_()
        self.assertIn("share_memory_()", self.assertDead(graph).problem)

    @needs_pinning_in_captures
    def test_pinned_born_in_capture(self):
        x = rand(8)
        graph, out = capture(
            lambda: x.copy_(torch.ones(8, pin_memory=True), non_blocking=True).to(
                "cpu", non_blocking=True
            )
        )
        del out
        self.assertReplays(graph)
        self.assertInputs(graph, [x])

    @needs_pinning_in_captures
    @parametrize("is_filled", [False, True])
    def test_pinned_born_in_capture_with_no_op(self, is_filled):
        # Inductor makes its staging buffers in this way.
        make, x = torch._C._dynamo.guards._empty_strided_cpu_pinned, rand(8)

        def upload():
            staging = make((8,), (1,), torch.float32)
            x.copy_(staging.fill_(1) if is_filled else staging, non_blocking=True)

        graph, _ = capture(upload)
        self.assertReplays(graph)
        self.assertInputs(graph, [x])

    @parametrize("how", ["resize_", "resize_as_", "out"])
    def test_empty_pinned_tensor_regrows_in_its_storage(self, how):
        x, ones, staging = (
            rand(1024),
            torch.ones(1024),
            torch.empty(1024, pin_memory=True).resize_(0),
        )
        grow = {
            "resize_": lambda: staging.resize_(1024),
            "resize_as_": lambda: staging.resize_as_(ones),
            "out": lambda: torch.neg(ones, out=staging),
        }[how]
        graph, _ = capture(lambda: x.copy_(grow(), non_blocking=True), warmups=0)
        self.assertInputs(graph, [x, staging])

    @needs_pinning_in_captures
    def test_pinned_born_right_after_a_fork(self):
        x, branch = rand(8), torch.cuda.Stream()

        def download():
            y = x + 1
            branch.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(branch):
                out = y.to("cpu", non_blocking=True)
            torch.cuda.current_stream().wait_stream(branch)
            return out

        graph, outs = capture(lambda: [download() for _ in range(3)])
        del outs
        self.assertReplays(graph)
        self.assertInputs(graph, [x])

    @needs_cupy
    def test_dlpack_import(self):
        import cupy

        x = torch.from_dlpack(cupy.ones(8, dtype="float32"))
        graph, _ = capture(lambda: x + 1)
        used = cupy.get_default_memory_pool().used_bytes()
        del x
        self.assertLess(cupy.get_default_memory_pool().used_bytes(), used)
        self.assertEqual(self.assertDead(graph).cause, "import-released")

    @needs_cupy
    def test_view_of_another_librarys_array(self):
        import cupy

        array = cupy.ones(8, dtype="float32")
        view = torch.as_tensor(array, device="cuda")
        graph, y = capture(lambda: view + 1)
        del view
        self.assertReplays(graph)
        self.assertEqual(y.tolist(), [2] * 8)


@needs_cuda
@needs("triton")
@instantiate_parametrized_tests
class TestOtherAllocators(LivenessTestCase):
    @parametrize(
        "setting",
        ["expandable_segments:True", "backend:cudaMallocAsync"],
        lambda setting: setting[:7],
    )
    def test_allocator(self, setting):
        # Then `middle` is an ordinary input of the second graph.
        ignores_the_pool = "Async" in setting and torch.__version__ >= "2.16"
        # No op is passed the owners of `y` and `z`, so the core alone gives a gap.
        found = 1 if "Async" in setting and not has_layer("names") else 3
        self.assertPrints(
            """
            import torch
            from graph_liveness_kernels import negate
            from graph_liveness_utils import borrow, capture, rand

            def dead(graph):
                try:
                    graph.replay()
                except torch.cuda.CUDAGraphInputError as error:
                    return len(error.findings)
                return 0

            x, y, z, pool = rand(64), rand(64), rand(64), torch.cuda.graph_pool_handle()
            alias = borrow(z)
            first, middle = capture(lambda: (negate[(1,)](y, y, 64), (x + alias).exp())[1], pool=pool)
            second, last = capture(lambda: middle * 2, warmups=0, pool=pool)
            counts = [dead(first), dead(second)]
            del middle, alias
            counts += [dead(first), dead(second)]
            del x, y, z
            torch.cuda.empty_cache()
            print(*counts, dead(first))
            """,
            f"0 0 0 {int(ignores_the_pool)} {found}",
            PYTORCH_CUDA_ALLOC_CONF=setting,
        )

    @largeTensorTest("10GB", "cuda")
    def test_integers_that_look_like_a_low_address(self):
        self.assertPrints(
            """
            import torch
            from graph_liveness_utils import capture, rand

            # A casting kernel takes a dtype and its size, which for float read as 0x4_????_??06.
            bystanders = [torch.empty(1 << 30, dtype=torch.uint8, device="cuda") for _ in range(8)]
            x = rand(8)
            graph, _ = capture(lambda: (x.double(), x.int(), x.long() + x))
            print([found.address == x.data_ptr() for found in graph.external_inputs()])
            """,
            "[True]",
            PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
        )

    def test_slice_in_a_tma_descriptor(self):
        skip_without_tma()
        self.assertPrints(
            """
            from graph_liveness_kernels import negate_tile
            from graph_liveness_utils import capture, rand
            from triton.tools.tensor_descriptor import TensorDescriptor

            # The first 8 MiB after a multiple of 4 GiB stay in doubt.
            filler, source, target = rand(4 << 20), rand(2, 1 << 20), rand(2, 1 << 20)
            tile = lambda whole: TensorDescriptor.from_tensor(whole[1, 1024:2048].view(32, 32), [32, 32])
            graph, _ = capture(lambda: negate_tile[(1,)](tile(source), tile(target)))
            print({found.address for found in graph.external_inputs()} == {source.data_ptr(), target.data_ptr()})
            """,
            "True",
            PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
        )

    @needs_cached_workspaces
    def test_workspace_outlives_the_pages_beside_it(self):
        self.assertPrints(
            """
            import torch
            from graph_liveness_utils import capture, rand

            a = rand(1 << 18)
            # A cuBLAS handle cannot be made during a capture, but its workspace can.
            a.dot(a)
            torch._C._cuda_clearCublasWorkspaces()
            first, _ = capture(lambda: (a.new_empty(50 << 20).numel(), a.dot(a)), warmups=0)
            second, _ = capture(lambda: a.dot(a), warmups=0)
            del first
            torch.cuda.empty_cache()
            (workspace,) = (found for found in second.external_inputs() if found.address != a.data_ptr())
            # Later releases free the workspace along with the first graph.
            print(workspace.memory, workspace.alive == (torch.cuda.memory_allocated() > workspace.size))
            """,
            "pool-segment True",
            PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
        )

    @needs("cuda.bindings")
    def test_pluggable_allocator(self):
        self.assertPrints(
            """
            import ctypes, torch
            from cuda.bindings import driver

            arena = []

            @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
            def allocate(size, device, stream):
                arena.append((arena[-1] if arena else int(driver.cuMemAlloc(1 << 20)[1])) + 1024)
                return arena[-1]

            release = ctypes.CFUNCTYPE(None)(lambda: None)
            pointers = [ctypes.cast(function, ctypes.c_void_p).value for function in (allocate, release)]
            torch._C._cuda_changeCurrentAllocator(torch._C._cuda_customAllocator(*pointers))
            torch.cuda.synchronize()
            held, graph = [torch.ones(8).cuda()], torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, check_input_liveness=True):
                held.pop().neg()
            assert [gap.cause for gap in graph.coverage_gaps()] == ["import-dropped"]
            x, graph = torch.full((8,), 4.0).cuda(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, check_input_liveness=True):
                y = (x + 1).copy_(x).clone()
            assert not graph.coverage_gaps()
            graph.replay()
            print(y.tolist()[0], end=" ")
            del y
            graph.check_inputs()
            del x
            print([(found.memory, found.alive) for found in graph.external_inputs()], flush=True)
            # The callbacks above cannot outlive the interpreter.
            __import__("os")._exit(0)
            """,
            "4.0 [('pluggable-allocator', False)]",
        )


if __name__ == "__main__":
    run_tests()
