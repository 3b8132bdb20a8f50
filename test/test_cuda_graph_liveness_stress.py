# Owner(s): ["module: cuda graphs"]
# ruff: noqa: F821
"""The checker must not crash, deadlock or misjudge, whatever else the process does."""

import ctypes
import gc
import os
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from graph_liveness_utils import (
    capture,
    free,
    LivenessTestCase,
    needs,
    needs_cuda,
    rand,
    run_python,
    side_stream,
    SIMULATED,
)

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


def quick_capture(work, **options):
    """Without the synchronization and cache flush of torch.cuda.graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(options.pop("stream", None) or side_stream()):
        graph.capture_begin(check_input_liveness=True, **options)
        work()
        graph.capture_end()
    return graph


def dead_count(graph):
    try:
        graph.check_inputs()
    except torch.cuda.CUDAGraphInputError as error:
        return len(error.findings)
    return 0


@needs_cuda
@instantiate_parametrized_tests
class TestStress(LivenessTestCase):
    def test_threads_allocate_free_and_replay_during_captures(self):
        stop = threading.Event()
        shared, unrelated = rand(8), rand(8)
        replayed, _ = capture(lambda: shared + 1)
        victims = [rand(8) for _ in range(200)]
        doomed, _ = capture(lambda: torch.cat(victims))

        # Streams of one priority are handed out in turn, so one could be the capture's.
        def churn():
            with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
                while not stop.is_set():
                    if victims:
                        victims.pop()
                    (
                        unrelated
                        + torch.empty(random.randrange(1, 512), 8, device="cuda")
                    ).sum()
                    replayed.check_inputs()
                    torch._C._CUDAGraph.pool(replayed)

        def replay():
            with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
                while not stop.is_set():
                    replayed.replay()
                    torch.cuda.current_stream().synchronize()

        with ThreadPoolExecutor() as pool:
            workers = [pool.submit(churn), pool.submit(replay)]
            try:
                for _ in range(100):
                    xs = [torch.empty(8, device="cuda") for _ in range(10)]
                    graph = quick_capture(
                        lambda xs=xs: sum(xs), capture_error_mode="thread_local"
                    )
                    self.assertInputs(graph, xs)
                    del xs[3]
                    self.assertEqual(dead_count(graph), 1)
                while victims and not workers[0].done():
                    stop.wait(0.01)
            finally:
                stop.set()
            for worker in workers:
                worker.result()
        self.assertDead(doomed, count=200)

    def test_two_captures_at_once(self):
        inputs, barrier = [rand(8), rand(8)], threading.Barrier(2, timeout=60)

        def record(x):
            work = lambda: [(barrier.wait(), x.neg_()) for _ in range(20)]
            return quick_capture(
                work, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
            )

        with ThreadPoolExecutor(2) as pool:
            for graph, x in zip(pool.map(record, inputs), inputs):
                self.assertInputs(graph, [x])

    def test_another_thread_launches_into_the_capture(self):
        x = rand(8)

        def launch():
            with torch.cuda.stream(side_stream()):
                x.neg_()

        with ThreadPoolExecutor(1) as pool:
            graph, _ = capture(
                lambda: pool.submit(launch).result(), capture_error_mode="relaxed"
            )
        self.assertInputs(graph, [x])

    def test_freed_by_the_garbage_collector(self):
        cycle = [rand(8)]
        cycle.append(cycle)
        graph, _ = capture(lambda: cycle[0] + 1)
        del cycle
        gc.collect()
        self.assertDead(graph)

    def test_freed_by_a_cpp_thread(self):
        x, saved = rand(8).requires_grad_(), rand(8)
        graph, _ = capture(lambda: saved + 1)
        loss = (x * saved).sum()
        del saved
        self.assertReplays(graph)
        # Autograd's thread releases the saved tensor.
        loss.backward()
        event = self.assertDead(graph).event
        self.assertEqual(event.python, ())
        self.assertTrue(
            any("Engine::" in frame.function for frame in event.cpp), event.cpp
        )

    @parametrize("setting", ["raise", "strict"])
    def test_interpreter_exit(self, setting):
        self.assertPrints(
            """
            import threading, torch
            from graph_liveness_utils import capture, rand

            xs, pinned = [rand(8) for _ in range(100)], torch.ones(8).pin_memory()
            graphs = [capture(lambda: x.copy_(pinned, non_blocking=True))[0] for x in xs]
            torch.kept_until_the_end = graphs[:50], xs[25:75], pinned
            graphs[0].replay()
            threading.Thread(target=lambda held=xs.pop(): threading.Event().wait(), daemon=True).start()
            print("leaving")
            """,
            "leaving",
            TORCH_CUDA_GRAPH_LIVENESS=setting,
        )

    @parametrize(
        "error",
        [ValueError, KeyboardInterrupt, torch.OutOfMemoryError],
        lambda error: error.__name__,
    )
    def test_exception_in_mid_capture(self, error):
        x, graph = rand(8), torch.cuda.CUDAGraph()
        with (
            self.assertRaises(error),
            torch.cuda.graph(graph, check_input_liveness=True),
        ):
            x.neg_()
            if error is torch.OutOfMemoryError:
                torch.empty(1 << 44, device="cuda")
            raise error
        self.assertInputs(capture(x.neg_)[0], [x])
        # PyTorch still ends the capture, and the graph can be replayed.
        self.assertReplays(graph)
        free(x)
        self.assertDead(graph)

    def test_refused_end_leaves_the_capture_checked(self):
        x, y, graph = rand(8), rand(8), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, check_input_liveness=True):
            x.neg_()
            with torch.cuda.stream(torch.cuda.Stream()):
                self.assertRaisesRegex(RuntimeError, "same stream", graph.capture_end)
            y.neg_()
        self.assertInputs(graph, [x, y])

    @needs("cuda.bindings")
    def test_warnings_as_errors_do_not_break_a_capture(self):
        done = run_python(
            """
            import warnings, torch
            from cuda.bindings import driver
            from graph_liveness_utils import capture, rand

            rand(8)
            raw, stream = driver.cuMemAlloc(32)[1], torch.cuda.current_stream()
            warnings.simplefilter("error")
            capture(lambda: driver.cuMemsetD8Async(raw, 0, 32, torch.cuda.current_stream().cuda_stream))[0].replay()
            assert torch.cuda.current_stream() == stream
            """
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("cannot see frees", done.stderr)

    def test_invalidated_capture(self):
        # It leaves the generator and the allocator in mid-capture, with or without the checker.
        self.assertPrints(
            """
            import torch
            from graph_liveness_utils import capture

            x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin(check_input_liveness=True)
                checker = graph._tracker.checker
                assert not checker.has_failed()
                for step in (x.neg_, x.sum().item, x.neg_, graph.capture_end):
                    try:
                        step()
                    except RuntimeError:
                        pass
                again = torch.cuda.CUDAGraph()
                again.capture_begin(check_input_liveness=True)
                x.neg_()
                again.capture_end()
            print(graph._tracker, checker.has_failed(), len(again.external_inputs()))
            """,
            "None True 1",
            TORCH_CUDA_GRAPH_LIVENESS="strict",
        )

    def test_a_worker_forked_before_cuda_starts_is_checked(self):
        self.assertPrints(
            """
            import os, torch

            torch.cuda.graph_liveness.set_mode("raise")
            torch.cuda.graph_liveness.set_suppression_file(os.devnull)
            if os.fork() == 0:
                x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    x.neg_()
                del x
                try:
                    graph.replay()
                except torch.cuda.CUDAGraphInputError:
                    print("refused", flush=True)
                os._exit(0)
            os.wait()
            """,
            "refused",
        )

    def test_fork_and_data_loader_workers(self):
        self.assertPrints(
            """
            import os, threading, torch
            from graph_liveness_utils import capture, rand

            x, pinned = rand(8), torch.ones(8).pin_memory()
            graph, _ = capture(lambda: x.copy_(pinned, non_blocking=True))
            stop = threading.Event()

            def hold_the_lock_often():
                while not stop.is_set():
                    graph.external_inputs()

            thread = threading.Thread(target=hold_the_lock_often)
            thread.start()
            for _ in range(10):
                if (child := os.fork()) == 0:
                    os._exit(len(graph.external_inputs()) != 2)
                assert os.waitpid(child, 0)[1] == 0
            for batch in torch.utils.data.DataLoader(torch.ones(32, 8), num_workers=2, pin_memory=True):
                pinned.copy_(batch[0])
                graph.replay()
            stop.set()
            thread.join()
            del pinned
            print([found.alive for found in graph.external_inputs()].count(False))
            """,
            "1",
        )

    def test_beside_the_profiler_and_memory_history(self):
        x = rand(8)
        torch.cuda.memory._record_memory_history()
        self.addCleanup(torch.cuda.memory._record_memory_history, None)
        # The simulated device lacks CUPTI.
        activities = [torch.profiler.ProfilerActivity.CPU] if SIMULATED else None
        with torch.profiler.profile(
            activities=activities,
            record_shapes=True,
            profile_memory=True,
            with_stack=True,
        ) as profile:
            graph, _ = capture(lambda: x.sin().cos(), warmups=0)
            self.assertInputs(graph, [x])
            address, x = x.data_ptr(), None
        self.assertDead(graph)
        self.assertEqual(
            [event.name for event in profile.events()].count("aten::sin"), 1
        )
        history = torch.cuda.memory._snapshot()["device_traces"][0]
        self.assertIn(
            ("free_requested", address),
            [(entry["action"], entry.get("addr")) for entry in history],
        )

    @parametrize("mode", [True, "strict"])
    def test_no_op_is_observed_once_the_capture_has_ended(self, mode):
        library = ctypes.CDLL(torch._C.__file__)
        is_observed = library._ZN2at18hasGlobalCallbacksEv
        is_observed.restype = ctypes.c_bool
        x, graph = rand(8), torch.cuda.CUDAGraph()
        self.assertFalse(is_observed())
        with torch.cuda.graph(graph, check_input_liveness=mode):
            x.neg()
            self.assertTrue(is_observed())
        self.assertFalse(is_observed())

    # Dynamo's guards see the thread's dispatch keys, so the checker may add none.
    @parametrize("mode", [True, "strict"])
    def test_nothing_is_compiled_again_for_a_checked_capture(self, mode):
        torch.compiler.reset()
        compiled, x = [], rand(8)

        @torch.compile(backend=lambda graph, _: compiled.append(graph) or graph)
        def step(t):
            return t.sin()

        step(x)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), check_input_liveness=mode):
            step(x)
        self.assertEqual(len(compiled), 1)

    # In a cycle it would die at any time, and fail a capture that is then open.
    @parametrize("mode", [True, "strict"])
    def test_a_graph_that_has_raised_dies_with_its_last_reference(self, mode):
        layer, x = torch.nn.Linear(8, 8).cuda(), rand(8, 8)
        graph = capture(lambda: layer(x), check_input_liveness=mode)[0]
        error = torch.cuda.CUDAGraphInputError
        self.assertRaises(error, graph.check_against, lambda: layer(x + 1))
        free(x)
        self.assertRaises(error, graph.replay)
        reference, graph = weakref.ref(graph), None
        self.assertIsNone(reference())

    def test_late_instantiation(self):
        x, y = rand(8), rand(8)
        graphs = [
            capture(t.neg, graph=torch.cuda.CUDAGraph(keep_graph=True))[0]
            for t in (x, y)
        ]
        free(x)
        graphs[0].instantiate()
        self.assertDead(graphs[0])
        self.assertReplays(graphs[1])

    def test_stack_900_frames_deep(self):
        def deep(depth, action):
            return deep(depth - 1, action) if depth else action()

        self.addCleanup(sys.setrecursionlimit, sys.getrecursionlimit())
        sys.setrecursionlimit(3000)
        x = rand(8)
        graph, _ = capture(lambda: deep(900, x.neg))
        deep(900, lambda: free(x))
        finding = deep(900, lambda: self.assertDead(graph))
        for stacks in (finding.input.uses[0].stacks, finding.event, finding.replay):
            self.assertEqual(
                [frame.function for frame in stacks.python].count("deep"), 901
            )

    def test_generated_code_at_a_reused_address(self):
        for name in ("fïrst.py", "second\U0001f600.py", "th\udcffird.py"):
            held = [rand(8)]
            graph, _ = capture(lambda held=held: held[0] + 1)
            exec(compile("held.clear()", name, "exec"))
            self.assertTrue(self.assertDead(graph).event.python[-1].file == name)

    def test_ten_thousand_rounds_leave_memory_flat(self):
        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")

        def rounds(count):
            for _ in range(count):
                xs = [torch.empty(8, device="cuda") for _ in range(4)]
                graph = quick_capture(lambda xs=xs: sum(xs), pool=keeper.pool())
                graph.replay()
                xs.clear()
            torch.cuda.synchronize()
            gc.collect()
            return resident(), torch.cuda.memory_reserved()

        keeper, _ = capture(lambda: rand(8))
        host, device = rounds(1000)
        later_host, later_device = rounds(10_000)
        self.assertEqual(later_device, device)
        # One leaked record of an input in each round would be more.
        self.assertLess(later_host - host, 10_000 * 200)

    def test_random_programs_agree_with_a_model(self):
        keeper, _ = capture(lambda: rand(8))
        verdicts = set()
        for seed in range(1000):
            generator = random.Random(seed)
            # A tensor is (tensor, record); a record is [its storage's address, the number of tensors on it].
            tensors, graphs = [], []

            def new(tensors=tensors, generator=generator):
                tensor = torch.empty(generator.choice([8, 200, 3000]), device="cuda")
                tensors.append((tensor, [tensor.data_ptr(), 1]))

            for action in generator.choices(
                ["new", "view", "capture", "drop", "resize"], [3, 2, 2, 3, 1], k=20
            ):
                if action == "new" or not tensors:
                    new()
                    continue
                position = generator.randrange(len(tensors))
                record = tensors[position][1]
                if action == "view":
                    tensors.append((tensors[position][0][-4:], record))
                    record[1] += 1
                elif action == "drop":
                    del tensors[position]
                    record[1] -= 1
                elif action == "resize":
                    storage = tensors[position][0].untyped_storage()
                    storage.resize_(storage.nbytes() + 512)
                    record[0] = storage.data_ptr()
                    del storage
                else:
                    used = generator.sample(tensors, min(3, len(tensors)))
                    graph = quick_capture(
                        lambda used=used: [t + 1 for t, _ in used], pool=keeper.pool()
                    )
                    graphs.append((graph, {id(r): (r, r[0]) for _, r in used}))
                    del used
                for graph, needed in graphs:
                    expected = sum(
                        r[1] == 0 or r[0] != address for r, address in needed.values()
                    )
                    self.assertTrue(dead_count(graph) == expected, f"seed {seed}")
                    verdicts.add(expected)
        self.assertEqual(verdicts, {0, 1, 2, 3})


if __name__ == "__main__":
    run_tests()
