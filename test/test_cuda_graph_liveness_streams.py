# Owner(s): ["module: cuda graphs"]
"""Strict mode on work that escapes a capture, or races inside its graph."""

import warnings
from concurrent.futures import ThreadPoolExecutor

from graph_liveness_utils import (
    capture,
    checked,
    needs,
    needs_cuda,
    rand,
    StrictTestCase,
    this_line,
)

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


@needs_cuda
class TestUncapturedWork(StrictTestCase):
    def escaping(self, outside, inside, stream=None):
        stream = stream or torch.cuda.Stream()

        def step():
            with torch.cuda.stream(stream):
                self.result = outside()
            return inside()

        return capture(step, capture_error_mode="relaxed")[0]

    def test_a_write_that_the_graph_reads(self):
        x, y, host = rand(8), rand(8), torch.ones(8).pin_memory()
        for stream in (None, torch.cuda.default_stream()):
            for write in (
                lambda: torch.mul(x, 2, out=y),
                lambda: y[4:].add_(1),
                lambda: y.copy_(host, non_blocking=True),
                lambda: torch._foreach_add_([y], [x]),
            ):
                graph = self.escaping(write, y.neg, stream)
                finding = self.assertFinds(graph, "uncaptured-work")
                self.assertFreedAt(finding, __file__, write.__code__.co_firstlineno)

    def test_a_new_tensor_that_the_graph_reads(self):
        x = rand(8)
        graph = self.escaping(lambda: (x * 2).sin(), lambda: self.result + 1)
        self.assertFinds(graph, "uncaptured-work")

    def test_harmless_work(self):
        x, y = rand(8), rand(8)
        for outside, inside in (
            (lambda: y.add_(x), x.neg),
            (lambda: y[:4].zero_(), lambda: y[4:].neg()),
            (y.zero_, lambda: y.copy_(x)),
            (lambda: y.unsqueeze_(0).squeeze_(0).detach(), y.neg),
            (lambda: torch.ones(8, device="cuda").cos(), lambda: self.result + x),
        ):
            self.assertReplays(self.escaping(outside, inside))

    def test_another_thread_fills_an_input(self):
        x, stream = rand(8), torch.cuda.Stream()

        def load():
            with torch.cuda.stream(stream):
                x.fill_(1)

        with ThreadPoolExecutor(1) as loader:
            graph, _ = capture(
                lambda: (loader.submit(load).result(), x.neg()),
                capture_error_mode="thread_local",
            )
        self.assertReplays(graph)

    def test_an_empty_graph(self):
        x = rand(8)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph = self.escaping(x.neg_, lambda: None)
        graph.check_inputs()
        self.assertFinds(graph, "empty-graph")

    def test_a_step_with_nothing_to_launch(self):
        x = rand(8)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.assertReplays(capture(lambda: x.view(2, 4))[0])
            self.assertReplays(
                capture(lambda: torch.UntypedStorage(8, device="cuda"))[0]
            )
            graphed = torch.cuda.make_graphed_callables(
                lambda it: it + 1, (rand(8).requires_grad_(),)
            )
            graphed(rand(8).requires_grad_()).sum().backward()
            # All that is seen of an extension that launches on another stream.
            for step in (lambda: None, lambda: torch.empty_like(x)):
                self.assertFinds(capture(step)[0], "empty-graph")
            self.assertFinds(self.escaping(x.neg_, lambda: x.view(2, 4)), "empty-graph")

    def test_a_read_of_what_the_graph_computes(self):
        x, y, side = rand(8), rand(8), torch.cuda.Stream()

        def step(outside):
            temporary = x * 2
            with torch.cuda.stream(side):
                outside(temporary)

        graph, _ = capture(lambda: step(y.copy_))
        self.assertEqual(
            self.assertFinds(graph, "uncaptured-work").cause, "read-too-early"
        )
        for harmless in (
            torch.zeros_like,
            y.half().type_as,
            lambda it: y.copy_(x.view_as(it)),
        ):
            self.assertReplays(
                capture(
                    lambda harmless=harmless: step(harmless),
                    capture_error_mode="relaxed",
                )[0]
            )


@needs_cuda
@instantiate_parametrized_tests
class TestRaceBetweenBranches(StrictTestCase):
    def forked(self, make, read, reuse, protect=lambda temporary, fork: None):
        fork = torch.cuda.Stream()

        def step():
            main, temporary = torch.cuda.current_stream(), make()
            fork.wait_stream(main)
            with torch.cuda.stream(fork):
                read(temporary)
            kept = protect(temporary, fork)
            del temporary
            result = reuse()
            main.wait_stream(fork)
            return result, kept

        return capture(step)[0]

    def test_the_report_shows_the_use_and_the_reuse(self):
        x, out = rand(1024), rand(128)
        line, read = this_line(), lambda it: torch.neg(it[128:256], out=out)
        reuse_line, reuse = this_line(), lambda: x[:512] * 7
        finding = self.assertFinds(
            self.forked(x.sin, read, reuse), "race-between-branches"
        )
        self.assertFreedAt(finding, __file__, reuse_line)
        self.assertEqual(finding.input.uses[0].stacks.python[-1].line, line)

    @needs("cuda.bindings")
    @needs("triton")
    @parametrize("owner", ["none", "aten", "custom"])
    def test_a_kernel_that_may_start_early(self, owner):
        from cuda.bindings import driver
        from graph_liveness_kernels import negate

        if driver.CUDA_VERSION < 13000:
            self.skipTest("these bindings take no data for an edge")
        x, out, edge = rand(256), rand(256), driver.CUgraphEdgeData()
        edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC

        def launch(x):
            negate[(1,)](x, torch.empty_like(x), 256)

        library = torch.library.Library("liveness_early", "FRAGMENT")
        library.define("launch(Tensor x) -> ()")
        library.impl("launch", launch, "CUDA")
        self.addCleanup(library._destroy)
        custom = torch.ops.liveness_early.launch

        def step():
            torch.neg(x.sin(), out=out)
            stream = torch.cuda.current_stream().cuda_stream
            last = driver.cuStreamGetCaptureInfo(stream)[4]
            checked(
                driver.cuStreamUpdateCaptureDependencies(stream, last, [edge], 1, 1)
            )
            return {"none": launch, "aten": torch.cos, "custom": custom}[owner](x)

        negate[(1,)](x.sin().cos().neg(), out, 256)
        graph, _ = capture(step, warmups=0)
        causes = [it.cause for it in graph.coverage_gaps()]
        self.assertEqual(causes, ["programmatic-launch"] * (owner == "none"))
        self.assertReplays(graph)

    def test_the_reuse_is_of_a_part_that_is_not_read(self):
        x, out = rand(1024), rand(128)
        read = lambda it: torch.neg(it[-128:], out=out)
        self.assertReplays(self.forked(x.sin, read, lambda: x[:128] * 7))

    def test_each_fix(self):
        x, out = rand(256), rand(256)
        for protect in (
            lambda temporary, fork: temporary,
            lambda temporary, fork: temporary.record_stream(fork),
            lambda temporary, fork: torch.cuda.current_stream().wait_stream(fork),
        ):
            self.assertReplays(self.forked(x.sin, out.copy_, x.cos, protect))
        self.assertFinds(self.forked(x.sin, out.copy_, x.cos), "race-between-branches")

    @needs("triton")
    @parametrize("is_held", [False, True])
    def test_kernels_outside_any_op(self, is_held):
        from graph_liveness_kernels import negate

        x, out = rand(256), rand(256)

        def make():
            result = torch.empty_like(x)
            negate[(1,)](x, result, 256)
            return result

        read = lambda temporary: negate[(1,)](temporary, out, 256)
        graph = self.forked(make, read, make, lambda it, _: it if is_held else None)
        if is_held:
            self.assertReplays(graph)
        else:
            self.assertFinds(graph, "race-between-branches")

    @needs("triton")
    def test_two_branches_fill_the_halves_of_reused_memory(self):
        from graph_liveness_kernels import negate

        x, fork = rand(256), torch.cuda.Stream()

        def step():
            x.sin().cos()
            main, result = torch.cuda.current_stream(), torch.empty_like(x)
            fork.wait_stream(main)
            with torch.cuda.stream(fork):
                negate[(1,)](x, result, 128)
            negate[(1,)](x, result[128:], 128)
            main.wait_stream(fork)
            return result + 1

        self.assertReplays(capture(step)[0])


@needs_cuda
class TestOverwrittenGradient(StrictTestCase):
    def graphed(self):
        layer, self.x = torch.nn.Linear(8, 8).cuda(), rand(4, 8)
        return torch.cuda.make_graphed_callables(layer, (self.x,))

    def test_accumulating_into_the_graphs_own_buffer(self):
        layer = self.graphed()
        layer(self.x).sum().backward()
        with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
            layer(self.x).sum().backward()
        self.assertEqual(
            {it.kind for it in caught.exception.findings}, {"overwritten-gradient"}
        )
        self.assertIn("by the graph, as memory that it writes.", str(caught.exception))

    def test_only_a_backward_that_adds_to_the_gradient(self):
        layer = self.graphed()
        for _ in range(3):
            (layer.weight.grad,) = torch.autograd.grad(
                layer(self.x).sum(), layer.weight
            )
        layer(self.x).sum().backward(inputs=[layer.bias])
        with self.assertRaisesRegex(
            torch.cuda.CUDAGraphInputError, "overwritten-gradient"
        ):
            layer(self.x).sum().backward(inputs=[layer.weight])

    def test_both_fixes(self):
        layer = self.graphed()
        for _ in range(2):
            layer.zero_grad()
            layer(self.x).sum().backward()
        for parameter in layer.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for factor in (1, 2):
            (layer(self.x) * factor).sum().backward()
        self.assertComputed(layer.bias.grad.tolist(), [12] * 8)


if __name__ == "__main__":
    run_tests()
