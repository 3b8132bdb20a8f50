# Owner(s): ["module: cuda graphs"]
# ruff: noqa: F821
"""Each way in which an address reaches a graph's nodes, and the look-alikes that are no use."""

import os
import unittest
from unittest import mock

from graph_liveness_utils import (
    capture,
    checked,
    filled,
    free,
    has_layer,
    LivenessTestCase,
    needs,
    needs_cached_workspaces,
    needs_cuda,
    needs_cupy,
    needs_layer,
    needs_library,
    needs_observed_custom_ops,
    needs_pinning_in_captures,
    rand,
    skip_without_tma,
)

import torch
import torch.nn.functional as F
from torch.testing._internal.common_utils import run_tests


def negate(source, target):
    from graph_liveness_kernels import negate

    negate[(1,)](source, target, target.numel())


@needs_cuda
@needs("triton")
class TestKernelsOutsideOps(LivenessTestCase):
    def test_triton(self):
        x, y = rand(64), rand(64)
        graph, _ = capture(lambda: negate(x, y))
        self.assertInputs(graph, [x, y])
        del x
        use = self.assertDead(graph).input.uses[0]
        self.assertEqual(
            (use.op, use.kernel, use.evidence), ("", "negate", "kernel-parameter")
        )

    def test_freed_before_the_kernel_is_noticed(self):
        inputs, y = [rand(64), rand(64)], rand(64)
        graph, _ = capture(lambda: negate(inputs.pop(), y))
        self.assertIn(
            "<lambda>",
            [frame.function for frame in self.assertDead(graph).event.python],
        )

    def test_between_ops_on_temporaries(self):
        x, y = rand(64), rand(64)

        def work():
            t = x + 1 + 1 + 1
            negate(y, t)
            return t + 1 + 1

        self.assertInputs(capture(work)[0], [x, y])

    def test_address_is_reused_before_the_kernel_is_noticed(self):
        other, y = torch.cuda.Stream(), rand(64)
        negate(y, y)
        with torch.cuda.stream(other):
            held = [rand(64)]

        def work():
            negate(held[0], y)
            address = held.pop().data_ptr()
            with torch.cuda.stream(other):
                held.append(torch.empty(64, device="cuda"))
            self.assertEqual(held[0].data_ptr(), address)

        self.assertDead(capture(work, warmups=0, capture_error_mode="relaxed")[0])

    def test_forked_stream(self):
        x, y, branch = rand(64), rand(64), torch.cuda.Stream()

        def work():
            branch.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(branch):
                negate(x, y)
            torch.cuda.current_stream().wait_stream(branch)

        self.assertInputs(capture(work)[0], [x, y])

    def test_tma_descriptor(self):
        skip_without_tma()
        from graph_liveness_kernels import negate_tile
        from triton.tools.tensor_descriptor import TensorDescriptor

        tiles = [rand(32, 32), rand(32, 32)]
        graph, _ = capture(
            lambda: negate_tile[(1,)](
                *(TensorDescriptor.from_tensor(t, [32, 32]) for t in tiles)
            )
        )
        self.assertInputs(graph, tiles)

    def test_compiled_function(self):
        step, x, w = (
            torch.compile(lambda a, b: (a @ b).cos() * b),
            rand(16, 16),
            rand(16, 16),
        )
        graph, y = capture(lambda: step(x, w))
        self.assertInputs(graph, [x, w])
        self.assertReplays(graph)
        self.assertComputed(y, step(x, w))

    def test_replay_inside_a_compiled_function(self):
        x = rand(8)
        graph, y = capture(lambda: x + 1)

        @torch.compile(backend="eager")
        def step(z):
            graph.replay()
            return y + z

        self.assertComputed(step(x), 2 * x + 1)
        free(x)
        self.assertRaises(torch.cuda.CUDAGraphInputError, step, y)

    @unittest.skipIf(has_layer("names"), "that layer finds the owner")
    def test_pinned_memory_that_no_op_saw_is_a_gap_in_the_core(self):
        from graph_liveness_kernels import negate

        x, y = torch.ones(64).pin_memory(), rand(64)
        graph, _ = capture(lambda: negate[(1,)](x, y, 64))
        self.assertEqual([it.cause for it in graph.coverage_gaps()], ["unowned-memory"])

    @needs_layer("names")
    def test_pinned_memory_that_no_op_saw(self):
        x, y = torch.ones(64, pin_memory=True), rand(64)
        graph, _ = capture(lambda: negate(x, y))
        self.assertReplays(graph)
        del x
        self.assertEqual(self.assertDead(graph).input.memory, "pinned")

    @needs_layer("names")
    def test_pinned_memory_that_had_no_tensor_at_an_earlier_capture(self):
        storage, y = torch.ones(64, pin_memory=True).untyped_storage(), rand(64)
        capture(lambda: negate(torch.empty(0).set_(storage), y))
        x = torch.empty(0).set_(storage)
        graph, _ = capture(lambda: negate(x, y))
        del x, storage
        self.assertEqual(self.assertDead(graph).input.memory, "pinned")

    def test_storage_that_no_op_saw_regrows(self):
        x, y = rand(1 << 22), rand(64)
        graph, _ = capture(lambda: negate(x, y))
        address = x.data_ptr()
        free(x)
        x.untyped_storage().resize_(x.nbytes)
        self.assertEqual(x.data_ptr(), address)
        with self.assertWarnsRegex(UserWarning, "regrown-storage"):
            self.assertReplays(graph)
        free(x)
        stranger = rand(1 << 22)
        self.assertEqual(stranger.data_ptr(), address)
        self.assertDead(graph)

    @needs_observed_custom_ops
    def test_custom_op_may_reach_its_arguments_indirectly(self):
        from graph_liveness_kernels import clear_each

        target = rand(64)
        table = torch.tensor([target.data_ptr()], device="cuda")

        @torch.library.custom_op("liveness_test::clear", mutates_args=["tensor"])
        def clear(tensor: torch.Tensor) -> None:
            clear_each[(1,)](table, 64)

        self.assertInputs(capture(lambda: clear(target))[0], [table, target])

    @needs_cupy
    def test_cupy_kernel(self):
        import cupy

        x, y = rand(64), torch.from_dlpack(cupy.ones(64, dtype="float32"))
        views = cupy.from_dlpack(x), cupy.from_dlpack(y)

        def work():
            with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
                cupy.negative(views[0], out=views[1])

        self.assertInputs(capture(work)[0], [x, y])


@needs_cuda
class TestKernelsOfOps(LivenessTestCase):
    @needs_cached_workspaces
    def test_cublas_workspace(self):
        a = rand(1 << 18)
        graph, _ = capture(lambda: (a.dot(a), a.view(16, -1) @ a.view(-1, 16)))
        self.assertInputs(graph, [a])
        torch._C._cuda_clearCublasWorkspaces()
        self.assertEqual(self.assertDead(graph).cause, "workspace-cleared")

    @needs_cached_workspaces
    def test_workspace_of_an_op_on_temporaries(self):
        x = rand(8)

        def work():
            small, long = x + 1, x.repeat(1 << 15)
            # The second product is not the op's first run, and has no input of its own.
            return small.view(2, 4) @ small.view(4, 2), long.view(16, -1) @ long.view(
                -1, 16
            )

        graph, _ = capture(work)
        torch._C._cuda_clearCublasWorkspaces()
        self.assertEqual(self.assertDead(graph).cause, "workspace-cleared")

    @needs_cached_workspaces
    def test_workspace_in_the_pool_of_a_sibling(self):
        a = rand(1 << 18)
        a.dot(a)
        torch._C._cuda_clearCublasWorkspaces()
        first, second = (capture(lambda: a.dot(a), warmups=0)[0] for _ in range(2))
        torch._C._cuda_clearCublasWorkspaces()
        self.assertReplays(second)
        del first
        torch.cuda.empty_cache()
        self.assertEqual(self.assertDead(second).cause, "workspace-cleared")

    def test_bystander_on_the_interpreters_stack(self):
        scripted = torch._C.CompilationUnit(
            "def f(a, x):\n  return a, torch.mm(x, x)\n"
        ).f
        bystander, x = rand(8), rand(8, 8)
        self.assertInputs(capture(lambda: scripted(bystander, x), warmups=3)[0], [x])

    def test_input_after_many_runs_on_temporaries(self):
        x, late = rand(8), rand(8)
        self.assertInputs(capture(lambda: sum([x + 1] * 10) + late)[0], [x, late])

    def test_empty_outputs_grow_inside_their_storage(self):
        x, total = rand(8, 8), rand(8, 8).resize_(0)
        values, indices = rand(8).resize_(0), rand(8).long().resize_(0)
        graph, _ = capture(
            lambda: (
                torch.add(x, x, out=total),
                torch.max(x, 0, out=(values, indices)),
            ),
            warmups=0,
        )
        self.assertInputs(graph, [x, total, values, indices])

    def test_stale_slot_points_at_an_empty_operand(self):
        x, cache, outsider = rand(4, 4), rand(4, 4), torch.cuda.Stream()

        def work():
            with torch.cuda.stream(outsider):
                torch._foreach_add_([x, cache, cache], 1.0)
            torch._foreach_add_([cache[:0], x], 1.0)

        self.assertInputs(capture(work, capture_error_mode="relaxed")[0], [x])

    def test_subclass_that_hands_the_op_back(self):
        class Transparent(torch.Tensor):
            @classmethod
            def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
                return super().__torch_dispatch__(func, types, args, kwargs)

        x = torch.Tensor._make_subclass(Transparent, rand(8, 8)[::2])
        graph, _ = capture(x.neg_)
        self.assertInputs(graph, [x])
        # Only an op whose tensors are known can have the stale slots of its structs told apart.
        self.assertEqual(graph.external_inputs()[0].uses[0].shape, (4, 8))

    @needs_library("cuSPARSE")
    def test_sparse_operand(self):
        matrix, x = torch.eye(32, device="cuda").to_sparse_csr(), rand(32, 4)
        graph, _ = capture(lambda: matrix @ x)
        self.assertInputs(
            graph, [x, matrix.values(), matrix.crow_indices(), matrix.col_indices()]
        )

    @needs_pinning_in_captures
    def test_uploaded_pointer_table(self):
        xs = [rand(4, 4), rand(4, 4)]
        self.assertInputs(capture(lambda: torch._chunk_cat(xs, 0, 2))[0], xs)

    def test_arguments_read_only_for_their_metadata(self):
        aten = torch.ops.aten
        like, x, grad = rand(2, 2, 4, 4), rand(4, 4), rand(2, 2, 2, 2)
        bias, weight = rand(4, 4), rand(2, 2, 3, 3)

        def work():
            (
                torch.ones_like(like),
                like.new_zeros(3),
                x.expand_as(like) + 1,
                x.type_as(like),
            )
            aten.avg_pool2d_backward(
                grad, like, [2, 2], [2, 2], [0, 0], False, True, None
            )
            torch.addmm(bias, x, x, beta=0)
            aten.convolution_backward(
                grad,
                like,
                weight,
                None,
                [1],
                [0],
                [1],
                False,
                [0],
                1,
                [True, False, False],
            )

        self.assertInputs(capture(work)[0], [x, grad, weight])
        # Without cuDNN, the convolution hands the tensors on to another op.
        with torch.backends.cudnn.flags(enabled=False):
            self.assertInputs(capture(work)[0], [x, grad, weight])

    @unittest.skipUnless(hasattr(torch.ops.aten.addmm, "dtype"), "needs addmm.dtype")
    def test_addmm_with_an_output_type_ignores_its_bias_at_zero_beta(self):
        bias, a, b = (rand(8, 8).half() for _ in range(3))
        for beta, inputs in ((0, [a, b]), (1, [bias, a, b])):
            work = lambda: torch.addmm(bias, a, b, torch.half, beta=beta)  # noqa: B023
            self.assertInputs(capture(work)[0], inputs)

    def test_host_scalars_are_passed_by_value(self):
        x = rand(8)
        scalars = torch.tensor(2.0), torch.tensor(3.0).pin_memory()
        self.assertInputs(capture(lambda: (x * scalars[0] + scalars[1]).pow(2))[0], [x])

    def test_stale_struct_slots(self):
        earlier, xs, outsider = (
            [rand(8) for _ in range(100)],
            [rand(8)],
            torch.cuda.Stream(),
        )

        def work():
            with torch.cuda.stream(outsider):
                torch._foreach_add_(earlier, 1.0)
            torch._foreach_add_(xs, 1.0)

        self.assertInputs(capture(work, capture_error_mode="relaxed")[0], xs)

    def test_cudnn_attention_and_random_numbers(self):
        image, weight, q = (
            rand(2, 4, 8, 8),
            rand(4, 4, 3, 3),
            rand(1, 2, 16, 64, dtype=torch.half),
        )

        def work():
            return F.dropout(F.conv2d(image, weight)), F.scaled_dot_product_attention(
                q, q, q, dropout_p=0.5
            )

        self.assertInputs(capture(work)[0], [image, weight, q])


@needs_cuda
@needs("cuda.bindings")
@unittest.skipIf(torch.__version__ < "2.8", "needs keep_graph")
class TestNestedGraphs(LivenessTestCase):
    def add_node(self, add):
        """Appends the node that `add(graph, dependencies)` makes to the current capture."""
        from cuda.bindings import driver

        stream = torch.cuda.current_stream().cuda_stream
        _, _, graph, dependencies, *_ = checked(driver.cuStreamGetCaptureInfo(stream))
        node = add(graph, dependencies)
        checked(driver.cuStreamUpdateCaptureDependencies(stream, [node], None, 1, 1))

    def add_conditional(self, kind="IF", count=1):
        from cuda.bindings import driver

        parameters = driver.CUgraphNodeParams()

        def add(graph, dependencies):
            # Autograd's thread has no context until it first launches.
            stream = torch.cuda.current_stream().cuda_stream
            context = checked(driver.cuStreamGetCtx(stream))
            checked(driver.cuCtxSetCurrent(context))
            parameters.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
            parameters.conditional.handle = checked(
                driver.cuGraphConditionalHandleCreate(graph, context, 1, 1)
            )
            parameters.conditional.type = getattr(
                driver.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}"
            )
            parameters.conditional.size = count
            parameters.conditional.ctx = context
            return checked(
                driver.cuGraphAddNode(
                    graph, dependencies, None, len(dependencies), parameters
                )
            )

        self.add_node(add)
        return [parameters.conditional.phGraph_out[index] for index in range(count)]

    def test_child_graph(self):
        from cuda.bindings import driver

        x, child = rand(8), torch.cuda.CUDAGraph(keep_graph=True)
        capture(x.neg_, graph=child, check_input_liveness=False)

        def add(graph, nodes):
            return checked(
                driver.cuGraphAddChildGraphNode(
                    graph, nodes, len(nodes), child.raw_cuda_graph()
                )
            )

        self.assertInputs(capture(lambda: self.add_node(add), warmups=0)[0], [x])
        if has_layer("stepping"):
            work, before = lambda: (self.add_node(add), x.sin()), x.cpu()
            with self.assertWarnsRegex(UserWarning, "a child graph.*one piece"):
                graph, _ = capture(work, 0, check_input_liveness="step")
            self.assertEqual(len([*graph.steps()]), 1)
            self.assertComputed(x, -before)

    def run_in_a_body(self, work, body=None):
        from cuda.bindings import driver

        stream, body = torch.cuda.Stream(), body or self.add_conditional()[0]
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(
            driver.cuStreamBeginCaptureToGraph(
                stream.cuda_stream, body, None, None, 0, relaxed
            )
        )
        with torch.cuda.stream(stream):
            work()
        checked(driver.cuStreamEndCapture(stream.cuda_stream))

    def test_conditional_body(self):
        x, inner = rand(8), rand(8)
        graph, _ = capture(lambda: (x.neg_(), self.run_in_a_body(inner.neg_)), 0)
        self.assertInputs(graph, [x, inner])
        self.assertEqual(graph.coverage_gaps(), [])

    @needs_layer("stepping")
    def test_a_stepped_graph_with_a_conditional_node_runs_in_one_piece(self):
        x, y = filled(1), filled(0)
        work = lambda: self.run_in_a_body(lambda: y.copy_(x))
        with self.assertWarnsRegex(UserWarning, "conditional node.*one piece"):
            graph, _ = capture(work, 0, check_input_liveness="step")
        self.assertEqual([it.name for it in graph.steps()], ["the graph"])
        self.assertEqual(y.cpu(), x.cpu())

    def test_conditional_body_on_a_forked_stream(self):
        x, inner, fork = rand(8), rand(8), torch.cuda.Stream()

        def work():
            x.neg_()
            fork.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(fork):
                self.run_in_a_body(inner.neg_)
            torch.cuda.current_stream().wait_stream(fork)

        graph, _ = capture(work, warmups=0)
        self.assertInputs(graph, [x, inner])
        self.assertEqual(graph.coverage_gaps(), [])

    def test_conditional_body_on_autograds_thread(self):
        x, inner = rand(8).requires_grad_(), rand(8)

        def work():
            y = x.neg()
            y.register_hook(lambda _: self.run_in_a_body(inner.neg_))
            torch.autograd.grad(y.sum(), x)

        graph, _ = capture(work, warmups=0)
        self.assertInputs(graph, [x, inner])
        self.assertEqual(graph.coverage_gaps(), [])

    def test_every_body_is_read(self):
        for kind, count in ("IF", 2), ("SWITCH", 4):
            inputs = [rand(8) for _ in range(count)]

            def work(kind=kind, inputs=inputs):
                for x, body in zip(inputs, self.add_conditional(kind, len(inputs))):
                    self.run_in_a_body(x.neg_, body)

            graph, _ = capture(work, warmups=0)
            self.assertInputs(graph, inputs)
            self.assertEqual(graph.coverage_gaps(), [])

    def test_a_body_in_a_body(self):
        x = rand(8)
        graph, _ = capture(
            lambda: self.run_in_a_body(lambda: self.run_in_a_body(x.neg_)), 0
        )
        self.assertInputs(graph, [x])

    def test_a_body_in_which_no_op_ran(self):
        from cuda.bindings import driver

        x = rand(8)
        fill = lambda: driver.cuMemsetD8Async(
            x.data_ptr(), 0, 8, torch.cuda.current_stream().cuda_stream
        )
        graph, _ = capture(lambda: self.run_in_a_body(fill), warmups=0)
        self.assertInputs(graph, [x])
        self.assertEqual(graph.coverage_gaps(), [])

    def test_a_body_that_the_driver_does_not_show_is_a_gap(self):
        x = rand(8)
        with (
            mock.patch.dict(os.environ, TMPDIR=os.devnull),
            self.assertWarnsRegex(UserWarning, "cannot see into a conditional node"),
        ):
            graph, _ = capture(lambda: self.run_in_a_body(x.neg_), warmups=0)
        causes = [gap.cause for gap in graph.coverage_gaps()]
        self.assertEqual(causes, ["conditional-body"])


if __name__ == "__main__":
    run_tests()
