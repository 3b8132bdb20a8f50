# Owner(s): ["module: cuda graphs"]
"""check_against() finds each difference between two captures, and leaves no trace."""

import functools
import gc
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor

from graph_liveness_utils import (
    capture,
    CompareTestCase,
    filled,
    mode,
    needs,
    needs_cuda,
    needs_cupy,
    needs_library,
    needs_pinning_in_captures,
    rand,
    side_stream,
    struct_kernel,
    tf32,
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


def current_modes():
    cast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), cast


@needs_cuda
@instantiate_parametrized_tests
class TestDifferences(CompareTestCase):
    @parametrize("setting", ["raise", "strict"])
    def test_ops(self, setting):
        x, y = rand(4, 4), rand(4, 4)
        with mode(setting):
            for other, pattern in (
                (
                    lambda: (y * 2)[:2].sum(0),
                    f"argument 0 of `aten::mul` was the memory at {x.data_ptr():#x} and",
                ),
                (
                    lambda: (x * 2.5)[:2].sum(0),
                    "argument 1 of `aten::mul` was 2 and is now 2.5",
                ),
                (
                    lambda: (x + 2)[:2].sum(0),
                    "launch 1 was `aten::mul` and is now `aten::add`",
                ),
                (
                    lambda: (x * 2)[:2].sum(1),
                    r"argument 1 of `aten::sum` was \[0\] and is now \[1\]",
                ),
                (
                    lambda: (x * 2)[:3].sum(0),
                    r"was float32\[2, 4\] and is now float32\[3, 4\]",
                ),
                (lambda: (x * 2)[2:].sum(0), "was one temporary and is now another"),
                (
                    lambda: (x * 2)[:2].sum(0).neg(),
                    "launch 3 was nothing and is now `aten::neg`",
                ),
                (lambda: x * 2, "launch 2 was `aten::sum` and is now nothing"),
                (lambda: None, "launch 1 was `aten::mul` and is now nothing"),
            ):
                self.assertDiffers(lambda: (x * 2)[:2].sum(0), other, pattern)

    def test_the_users_line(self):
        x = rand(8)
        line, other = this_line(), lambda: x.clamp(max=3)
        finding = self.assertDiffers(
            lambda: x.clamp(max=2), other, "was 2 and is now 3"
        )
        self.assertEqual(finding.input.uses[0].stacks.python[-1].line, line)

    def test_two_real_numbers(self):
        x = rand(8)
        self.assertDiffers(lambda: x / 0.7, lambda: x / 0.75, "was 0.7 and is now 0.75")

    def test_two_temporaries_change_places(self):
        x = rand(8)

        def step(order):
            both = x.sin(), x.cos()
            return torch.sub(*both[::order])

        self.assertDiffers(lambda: step(1), lambda: step(-1), "another")

    def test_a_longer_list(self):
        xs = [rand(8) for _ in range(3)]
        self.assertDiffers(
            lambda: torch._foreach_neg_(xs[:2]),
            lambda: torch._foreach_neg_(xs),
            "is now longer",
        )

    @needs_pinning_in_captures
    def test_numbers_that_are_staged_on_the_host(self):
        def upload(*lengths):
            return torch.tensor(lengths).pin_memory().cuda(non_blocking=True)

        self.assertDiffers(
            lambda: upload(3, 4),
            lambda: upload(3, 5),
            r"was \[3, 4\] and is now \[3, 5\]",
        )

    def test_a_lasting_host_buffer_may_change(self):
        x, host = rand(2), torch.zeros(2).pin_memory()
        self.assertSame(lambda: x.copy_(host.add_(1), non_blocking=True))

    @needs_library("cuBLAS's own kernels")
    def test_a_setting_that_picks_other_kernels(self):
        x = rand(256, 256)

        def with_tf32():
            with tf32(True):
                return x @ x

        with_tf32()
        with tf32(False):
            self.assertDiffers(lambda: x @ x, with_tf32, "the number of launches of")

    @needs("triton")
    def test_kernels_outside_any_op(self):
        from graph_liveness_kernels import scale_first

        x, y = rand(256), rand(256)

        def step(source=x, length=24, factor=0.5, grid=1, offset=0):
            temporary = x.repeat(2)
            self.line = this_line()
            scale_first[(grid,)](source, temporary[offset:], length, factor, 256)
            return temporary

        for change, pattern in (
            ({"length": 200}, "argument 2 of `scale_first` was 24 and is now 200"),
            (
                {"factor": 0.1},
                "argument 3 of `scale_first` was 0.5 and is now 0.1 as floats",
            ),
            ({"length": 1234567891}, "was 24 and is now 1234567891 as integers, or"),
            ({"source": y}, "argument 0 of `scale_first` was the memory at"),
            ({"grid": 2}, "the grid's x of `scale_first` was 1 and is now 2"),
            ({"offset": 128}, "argument 1 of `scale_first` was one temporary"),
        ):
            finding = self.assertDiffers(
                step, lambda change=change: step(**change), pattern
            )
            lines = [
                it.line
                for it in finding.input.uses[0].stacks.python
                if it.function == "step"
            ]
            self.assertEqual(lines, [self.line + 1])

    @needs("cuda")
    def test_structs(self):
        tensors = rand(8), rand(8)
        x, y = (it.data_ptr() for it in tensors)
        for launch in struct_kernel(1), struct_kernel(100):
            self.assertDiffers(
                functools.partial(launch, x, 4),
                functools.partial(launch, y, 4),
                "byte 0 of argument 0 of `clear` was the memory",
            )
            # Nothing tells a field from padding.
            graph, _ = capture(functools.partial(launch, x, 4))
            with warnings.catch_warnings(record=True):
                graph.check_against(functools.partial(launch, x, 5))
            (gap,) = graph.coverage_gaps()
            self.assertEqual(gap.cause, "struct-parameter")
            self.assertIn("whether argument 0 of `clear`", gap.what)
        self.assertSame(
            lambda: launch(tensors[0].neg().data_ptr(), 4),
            lambda: launch(tensors[0].neg().data_ptr(), 4, garbage=id(self)),
        )

    @needs_cupy
    def test_an_unchanged_step_of_cupy(self):
        import cupy

        x, y, z = rand(64, 3), rand(64, 3), rand(64, 3)

        def step(source=x):
            with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
                cupy.multiply(arrays[id(source)], 2, out=arrays[id(y)])

        arrays = {id(it): cupy.asarray(it) for it in (x, y, z)}
        graph, _ = capture(step)
        for _ in range(100):
            graph.check_against(step)
        self.assertRaises(
            torch.cuda.CUDAGraphInputError, graph.check_against, lambda: step(z)
        )

    @parametrize("name", ["no_grad", "inference_mode", "autocast"])
    @parametrize("where", ["around", "inside"])
    def test_the_step_runs_in_the_modes_of_the_capture(self, name, where):
        layer, x, seen = nn.PReLU().cuda(), rand(4, 8), []
        modes = {
            "autocast": lambda: torch.autocast(
                "cuda", torch.bfloat16, cache_enabled=False
            )
        }
        enter = modes.get(name) or getattr(torch, name)

        def step():
            seen.append(current_modes())
            return layer(x)

        if where == "around":
            with enter():
                graph, _ = capture(step)
        else:
            graph, _ = capture(lambda: enter()(step)())
        before = current_modes()
        graph.check_against(step)
        self.assertEqual(seen[-1], seen[0])
        self.assertEqual(current_modes(), before)

    @parametrize("around", ["nothing", "autocast", "uncached"])
    @parametrize("how", ["plain", "own", "precise", "two", "two_and_precise"])
    def test_a_shared_weight_under_an_autocast_inside_the_capture(self, how, around):
        layer, x = nn.Linear(8, 8).cuda(), rand(4, 8)

        def cast(function, **options):
            return torch.autocast("cuda", torch.bfloat16, **options)(function)

        precise = cast(lambda y: y.float().sin(), enabled=False)
        own = cast(layer.forward)
        step = {
            "plain": lambda: layer(layer(x)),
            "own": cast(lambda: layer(layer(x))),
            "precise": lambda: layer(precise(layer(x))),
            "two": lambda: own(own(x)),
            "two_and_precise": lambda: own(cast(lambda: precise(layer(x)))()),
        }[how]
        caches = around == "autocast"
        with torch.no_grad():
            captured = step if around == "nothing" else cast(step, cache_enabled=caches)
            self.assertSame(captured, step)
        self.assertFalse(torch.is_autocast_enabled())
        torch.autocast_increment_nesting()
        self.assertEqual(torch.autocast_decrement_nesting(), 0)

    def test_the_callers_modes_do_not_reach_the_step(self):
        layer, x = nn.PReLU().cuda(), rand(4, 8)
        step = lambda: torch.autograd.grad(layer(x).sum(), layer.weight)
        graph, _ = capture(step)
        with torch.no_grad(), torch.autocast("cuda"), self.assertNoWarning():
            graph.check_against(step)

    def test_graphs_that_share_a_pool(self):
        x = rand(8)
        first, middle = capture(x.sin)
        self.assertSame(middle.cos, pool=first.pool()).check_inputs()

    def test_it_raises_in_any_mode(self):
        x = rand(8)
        with mode("warn"):
            graph, _ = capture(x.sin)
        with (
            mode("off"),
            self.assertRaisesRegex(torch.cuda.CUDAGraphInputError, "1 difference"),
        ):
            graph.check_against(x.cos)

    def test_what_cannot_be_compared(self):
        x, fork = rand(8), torch.cuda.Stream()

        def on_fork():
            with torch.cuda.stream(fork):
                x.neg_()

        def step():
            fork.wait_stream(torch.cuda.current_stream())
            with ThreadPoolExecutor(1) as pool:
                pool.submit(on_fork).result()
            torch.cuda.current_stream().wait_stream(fork)

        graph, _ = capture(step, capture_error_mode="relaxed")
        self.assertRaisesRegex(
            RuntimeError, "several threads", graph.check_against, step
        )
        self.assertRaisesRegex(TypeError, "but got Tensor", graph.check_against, x)
        unchecked, _ = capture(x.neg, check_input_liveness=False)
        self.assertRaisesRegex(
            RuntimeError, "no checked capture", unchecked.check_against, x.neg
        )
        capture(
            lambda: (
                x.neg(),
                self.assertRaisesRegex(
                    RuntimeError, "during a capture", graph.check_against, step
                ),
            ),
            0,
        )


@needs_cuda
@instantiate_parametrized_tests
class TestLeavesNoTrace(CompareTestCase):
    def test_values_generators_memory_and_counts(self):
        x, y, big, generator = (
            filled(1),
            filled(2),
            rand(8, 2048),
            torch.Generator("cuda"),
        )

        def step():
            x.copy_(y)
            return (
                torch.rand(8, device="cuda", generator=generator),
                torch.rand(1),
                big @ big.T,
                rand(8),
            )

        def state():
            generators = (
                generator,
                torch.default_generator,
                torch.cuda.default_generators[0],
            )
            torch.cuda.empty_cache()
            memory = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
            return (
                x.tolist(),
                [it.get_state() for it in generators],
                memory,
                graph_liveness.stats(),
            )

        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(generator)
        capture(step, graph=graph)
        x.copy_(filled(1))
        gc.collect()
        before, stream = state(), torch.cuda.current_stream()
        with self.assertNoWarning():
            graph.check_against(step)
        self.assertEqual(state(), before)
        self.assertEqual(torch.cuda.current_stream(), stream)
        self.assertReplays(graph)
        self.assertEqual(x.tolist(), [2] * 8)

    @unittest.skipIf(
        torch.__version__ < "2.16", "has room for any number of generators"
    )
    def test_more_generators_than_a_graph_has_room_for_by_default(self):
        generators = [torch.Generator("cuda") for _ in range(20)]
        step = lambda: [torch.rand(8, device="cuda", generator=it) for it in generators]
        self.assertSame(step, graph=torch.cuda.CUDAGraph(num_rng_states=32))

    def test_a_workspace_that_only_the_new_capture_needs(self):
        x = rand(8, 2048)
        torch._C._cuda_clearCublasWorkspaces()
        graph, _ = capture(x.neg)
        before = torch.cuda.memory_allocated()
        with self.assertNoWarning(), self.assertRaises(torch.cuda.CUDAGraphInputError):
            graph.check_against(lambda: x @ x.T)
        self.assertEqual(torch.cuda.memory_allocated(), before)

    @parametrize("zeroing", ["in the step", "in place", "before the capture"])
    @parametrize("setting", ["raise", "strict"])
    def test_gradients(self, zeroing, setting):
        model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).cuda(), rand(4, 8)
        optimizer = torch.optim.AdamW(model.parameters(), capturable=True, fused=True)

        def step():
            if zeroing != "before the capture":
                optimizer.zero_grad(set_to_none=zeroing == "in the step")
            with torch.autocast("cuda", cache_enabled=False):
                model(x).float().sum().backward()
            optimizer.step()

        with torch.cuda.stream(side_stream()):
            torch.cuda.synchronize()
            step()
        if zeroing == "before the capture":
            optimizer.zero_grad()
        with mode(setting):
            graph, _ = capture(step, warmups=0)
        gradients = [(id(it.grad), it.grad.data_ptr()) for it in model.parameters()]
        gc.freeze()
        self.addCleanup(gc.unfreeze)
        with self.assertNoWarning():
            graph.check_against(step)
        self.assertEqual(
            [(id(it.grad), it.grad.data_ptr()) for it in model.parameters()], gradients
        )
        self.assertReplays(graph)

    def test_views_that_autograd_cannot_be_asked_about(self):
        weight, frozen = nn.Parameter(rand(8)), nn.Parameter(rand(8))
        views = [*frozen.chunk(2)]
        with torch.no_grad():
            views.append(weight[:2])
            weight.add_(1)
        frozen.requires_grad_(False).add_(1)
        leaf = rand(8).view(2, 4).requires_grad_()

        def step():
            leaf.grad = None
            (leaf * 2).sum().backward()

        self.assertSame(step)

    def cached_cast_of(self, layer):
        return layer(rand(4, 8).requires_grad_()).grad_fn._saved_mat2.data_ptr()

    def assertComputedEagerly(self, address):
        pools = [
            it["segment_pool_id"]
            for it in torch.cuda.memory_snapshot()
            if 0 <= address - it["address"] < it["total_size"]
        ]
        self.assertEqual(pools, [(0, 0)])

    @parametrize("step_enables_cache", [False, True])
    def test_autocast_caches_no_cast_of_the_new_capture(self, step_enables_cache):
        layer, x = nn.Linear(8, 8).cuda(), rand(4, 8)

        def step():
            with torch.autocast("cuda", cache_enabled=step_enables_cache or None):
                layer(x)

        graph, _ = capture(step)
        with torch.autocast("cuda"), self.assertNoWarning():
            graph.check_against(step)
            self.assertTrue(torch.is_autocast_cache_enabled())
            self.assertComputedEagerly(self.cached_cast_of(layer))

    def test_autocast_keeps_the_casts_that_the_graph_reads(self):
        layer, other, x = nn.Linear(8, 8).cuda(), nn.Linear(8, 8).cuda(), rand(4, 8)
        with torch.autocast("cuda"), torch.no_grad():
            graph = self.assertSame(lambda: layer(x))
            with self.assertRaises(torch.cuda.CUDAGraphInputError):
                graph.check_against(lambda: other(x))
            with torch.enable_grad():
                self.assertComputedEagerly(self.cached_cast_of(other))

    def test_a_weight_that_is_cast_once_only_with_the_cache(self):
        layer, x = nn.Linear(8, 8).cuda(), rand(4, 8)
        step = torch.no_grad()(lambda: layer(layer(x)))
        with torch.autocast("cuda"), torch.cuda.stream(side_stream()):
            step()
        with torch.autocast("cuda"):
            graph, _ = capture(step, warmups=0)
            with self.assertRaisesRegex(
                RuntimeError, "cannot be compared.*cache_enabled=False"
            ):
                graph.check_against(step)
            self.assertReplays(graph)

    def test_a_step_that_raises(self):
        x = rand(8)
        graph = self.assertSame(x.neg)
        self.assertRaises(
            ZeroDivisionError, graph.check_against, lambda: (x.neg(), 1 / 0)
        )
        self.assertFalse(torch.cuda.is_current_stream_capturing())
        graph.check_against(x.neg)
        self.assertReplays(graph)

    def test_a_step_that_cannot_be_captured(self):
        # In a process of its own, where a failure harms no other test.
        self.assertPrints(
            """
            import torch, traceback
            from graph_liveness_utils import capture

            x, fork = torch.ones(8, device="cuda"), torch.cuda.Stream()
            step = lambda: torch.rand_like(x)
            graph, _ = capture(step)

            def unjoined():
                fork.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(fork):
                    step()

            reserved = torch.cuda.memory_reserved()
            for bad in (lambda: step().sum().item(), unjoined):
                try:
                    graph.check_against(bad)
                except RuntimeError as error:
                    print("in capture_end" in "".join(traceback.format_tb(error.__traceback__)))
                graph.check_against(step), step(), graph.replay(), torch.cuda.synchronize()
            print(torch.cuda.current_stream() == torch.cuda.default_stream(), torch.cuda.memory_reserved() - reserved)
            """,
            "False\nTrue\nTrue 0",
        )


if __name__ == "__main__":
    run_tests()
