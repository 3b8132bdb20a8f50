# Owner(s): ["module: cuda graphs"]
# ruff: noqa: F821

import gc
import os
import unittest
import weakref
from unittest import mock

from graph_liveness_utils import (
    capture,
    checked,
    filled,
    free,
    LivenessTestCase,
    needs,
    needs_cuda,
    needs_layer,
    rand,
    this_line,
)

import torch
from torch import nn
from torch.testing._internal.common_utils import run_tests


@needs_cuda
class TestDeadInputs(LivenessTestCase):
    def test_live_input_replays(self):
        x = rand(64)
        graph, y = capture(lambda: x + 3)
        x.fill_(1)
        self.assertReplays(graph)
        self.assertComputed(y, torch.full_like(x, 4))

    def test_deleted_input_launches_nothing(self):
        x, out = filled(1), filled(0)
        graph, _ = capture(lambda: out.copy_(x), warmups=0)
        graph.replay()
        self.assertEqual(out.tolist(), [1] * 8)
        out.copy_(filled(7))
        del x
        self.assertDead(graph)
        self.assertEqual(out.tolist(), [7] * 8)

    def test_raises_at_every_replay(self):
        x = rand(64)
        graph, _ = capture(lambda: x + 3)
        del x
        for _ in range(3):
            self.assertDead(graph)

    def test_temporaries_and_outputs_may_die(self):
        x = rand(64)
        graph, (middle, last) = capture(lambda: (t := x.exp(), t.sum()))
        del middle, last
        self.assertReplays(graph)
        self.assertInputs(graph, [x])

    @needs_layer("names")
    def test_deleted_weight_is_named(self):
        model, x = (
            nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).cuda(),
            rand(4, 8),
        )
        graph, y = capture(torch.no_grad()(lambda: model(x)))
        self.assertReplays(graph)
        self.assertComputed(y, model(x))
        del model[2].weight
        self.assertEqual(self.assertDead(graph).input.name, "2.weight")

    def test_inputs_of_backward(self):
        x, scale, seed = rand(8).requires_grad_(), rand(8), rand(8)
        graph, _ = capture(lambda: (x * scale).backward(seed))
        self.assertInputs(graph, [x, x.grad, scale, seed])
        del seed
        use = self.assertDead(graph).input.uses[0]
        self.assertIn(
            "test_inputs_of_backward", [frame.function for frame in use.stacks.python]
        )
        self.assertFalse(use.exact)

    def test_view_needs_only_its_base(self):
        base = rand(64)
        view = base[16:24]
        graph, _ = capture(lambda: view + 3)
        self.assertEqual(list(graph._tracker._external_inputs), [view.data_ptr()])
        del view
        self.assertReplays(graph)
        del base
        found = self.assertDead(graph).input
        self.assertEqual(
            (found.size, found.uses[0].address - found.address, found.uses[0].shape),
            (256, 64, (8,)),
        )

    def test_tensor_lists(self):
        xs = [rand(8) for _ in range(200)]
        graph, _ = capture(lambda: (torch._foreach_neg(xs[:150]), torch.cat(xs[150:])))
        self.assertInputs(graph, xs)
        del xs[199], xs[149]
        self.assertDead(graph, count=2)

    def test_empty_tensor_is_no_input(self):
        x, owner = rand(8), rand(8)
        graph, _ = capture(lambda: torch.cat([x, owner[:0], rand(0)]))
        self.assertInputs(graph, [x])
        self.assertNotIn(0, graph._tracker._external_inputs)

    def test_only_capturing_streams_count(self):
        x, forked, unrelated = rand(8), rand(8), rand(8)
        branch, outsider = torch.cuda.Stream(), torch.cuda.Stream()

        def work():
            branch.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(branch):
                forked.add_(1)
            with torch.cuda.stream(outsider):
                unrelated.add_(1)
            torch.cuda.current_stream().wait_stream(branch)
            x.add_(1)

        graph, _ = capture(work, capture_error_mode="relaxed")
        self.assertInputs(graph, [x, forked])

    def test_storage_outlives_its_tensor(self):
        x = rand(8)
        storage = x.untyped_storage()
        graph, _ = capture(lambda: x + 3)
        del x
        self.assertReplays(graph)
        del storage
        self.assertDead(graph)

    def test_kinds_of_death(self):
        for cause, kill in [
            ("resized", lambda x: x.resize_(1 << 16)),
            ("resized", free),
            ("storage-swapped", lambda x: x.set_(rand(8).untyped_storage())),
            ("storage-swapped", lambda x: setattr(x, "data", rand(8))),
        ]:
            x = rand(8)
            graph, _ = capture(x.neg)
            kill(x)
            finding = self.assertDead(graph)
            self.assertEqual(
                finding.cause, cause, [frame.function for frame in finding.event.cpp]
            )

    def test_freed_during_capture(self):
        inputs = [rand(8)]
        graph, _ = capture(lambda: inputs.pop() + 3, warmups=0)
        self.assertDead(graph)

    def test_higher_order_op(self):
        from torch._higher_order_ops.wrap import wrap

        x = rand(8)
        graph, y = capture(lambda: wrap(torch.sin, x))
        self.assertReplays(graph)
        self.assertComputed(y, x.sin())
        self.assertInputs(graph, [x])

    def test_autograd_function(self):
        class Shift(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, amount, ignored):
                return x + amount

        x, amount, ignored = rand(8), rand(()), rand(8)
        graph, _ = capture(lambda: Shift.apply(x, amount, ignored))
        self.assertInputs(graph, [x, amount])

    def test_custom_op_with_hidden_state(self):
        hidden, x, ignored = rand(8), rand(8), rand(8)

        @torch.library.custom_op("liveness_test::shift", mutates_args=())
        def shift(x: torch.Tensor, ignored: torch.Tensor) -> torch.Tensor:
            return x + hidden

        graph, _ = capture(lambda: shift(x, ignored))
        self.assertInputs(graph, [x, hidden])


@needs_cuda
class TestInterface(LivenessTestCase):
    def test_stacks(self):
        a, b, graph = rand(8), rand(8), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, check_input_liveness=True):
            _, used = a + b, this_line()

        def release():
            nonlocal a, b
            a, b, line = None, None, this_line()
            return line

        freed = release()
        with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
            graph.replay()
        text, finding = str(caught.exception), caught.exception.findings[0]
        self.assertExpectedInline(
            text.splitlines()[0], """CUDA graph replay detected 2 dead tensor(s)."""
        )
        for heading in ("Creation", "Deletion", "Replay"):
            self.assertIn(f"{heading} Traceback (Python)", text)
        self.assertIn("Creation Traceback (C++)", text)
        self.assertLessEqual(len(text.splitlines()), 35)
        self.assertEqual(
            finding.input.uses[0].stacks.python[-1], (__file__, used, "test_stacks")
        )
        self.assertEqual(finding.event.python[-1], (__file__, freed, "release"))
        self.assertIn(
            "test_stacks", [frame.function for frame in finding.replay.python]
        )
        self.assertIn("at::_ops::add_Tensor::call", text)

    def test_holder(self):
        # An expandable segment keeps a page that another tensor shares. Each stream
        # has its own, and no other test uses this priority.
        torch.cuda.set_stream(torch.cuda.Stream(priority=-2))
        self.addCleanup(torch.cuda.set_stream, torch.cuda.default_stream())
        x = rand(1 << 23)
        graph, _ = capture(x.sum)
        del x
        self.assertEqual(self.assertDead(graph).holder.state, "cached")
        stranger, line = torch.empty(1 << 23, device="cuda"), this_line()
        holder = self.assertDead(graph).holder
        self.assertEqual(
            (holder.state, holder.address), ("allocated", stranger.data_ptr())
        )
        self.assertEqual(holder.stacks.python[-1].line, line)
        del stranger
        torch.cuda.empty_cache()
        self.assertEqual(self.assertDead(graph).holder.state, "returned")

    def test_unchecked_graph(self):
        x = rand(8)
        graph, _ = capture(lambda: x + 3, check_input_liveness=False)
        self.assertIsNone(graph._tracker)
        for method in (graph.external_inputs, graph.check_inputs):
            self.assertRaisesRegex(RuntimeError, "no checked capture", method)

    def test_capture_begin_keyword(self):
        x, graph = rand(8), torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(check_input_liveness=True)
            x.add_(1)
            graph.capture_end()
        graph.check_inputs()
        del x
        self.assertRaises(torch.cuda.CUDAGraphInputError, graph.check_inputs)

    def test_the_keyword_is_no_mode(self):
        for word in "off", "0", "default", "warn", "maybe":
            with self.assertRaisesRegex(
                ValueError, f"check_input_liveness .* '{word}'"
            ):
                capture(rand(8).neg, check_input_liveness=word)

    def test_recapture_after_the_error(self):
        x = rand(8)
        graph, _ = capture(lambda: x + 3)
        del x
        self.assertDead(graph)
        graph.reset()
        self.assertIsNone(graph._tracker)
        x = rand(8)
        _, y = capture(lambda: x + 4, graph=graph)
        self.assertReplays(graph)
        self.assertComputed(y, x + 4)
        graph.reset()
        capture(lambda: x + 4, graph=graph, check_input_liveness=False)
        self.assertIsNone(graph._tracker)

    def test_refused_recapture_keeps_the_tracker(self):
        x = rand(8)
        graph, _ = capture(lambda: x + 3)
        with torch.cuda.stream(torch.cuda.Stream()):
            self.assertRaisesRegex(RuntimeError, "already owns", graph.capture_begin)
        del x
        self.assertDead(graph)

    def test_deleting_the_graph_releases_the_tracker(self):
        x = rand(8)
        graph, _ = capture(lambda: x + 3)
        checker = weakref.ref(graph._tracker.checker)
        del graph
        self.assertIsNone(checker())

    def test_keeps_nothing_alive(self):
        model = nn.Linear(64, 64).cuda()
        graph, _ = capture(torch.no_grad()(lambda: model(model.bias)))
        gc.collect()
        before = torch.cuda.memory_allocated()
        del model
        self.assertEqual(before - torch.cuda.memory_allocated(), 64 * 64 * 4 + 512)

    def test_swap_tensors_still_works(self):
        x, other = rand(8), rand(8)
        graph, _ = capture(lambda: x + 3)
        torch.utils.swap_tensors(x, other)
        self.assertReplays(graph)
        del other
        self.assertDead(graph)

    def test_a_finding_names_its_process(self):
        x = rand(8)
        graph, _ = capture(x.neg)
        free(x)
        with mock.patch.dict(os.environ, RANK="5"):
            finding = self.assertDead(graph)
        self.assertEqual((finding.pid, finding.rank), (os.getpid(), 5))

    @needs_layer("names")
    def test_optimizer_names(self):
        model = nn.Linear(8, 8).cuda()
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        model(rand(8)).sum().backward()
        graph, _ = capture(optimizer.step)
        self.assertIn(
            "param_groups[0].params[1].exp_avg", str(graph.external_inputs(optimizer))
        )
        self.assertIn(
            "weight.grad",
            [found.name for found in graph.external_inputs(optimizer, model)],
        )
        del optimizer.state[model.bias]["exp_avg_sq"]
        self.assertEqual(self.assertDead(graph).input.name, "bias.exp_avg_sq")
        self.assertRegex(
            str(graph.external_inputs()),
            r"bias.exp_avg_sq +DEAD +32 B +float32\[8\] +cuda:0",
        )
        self.assertRaisesRegex(
            TypeError, "Module or an Optimizer", graph.external_inputs, "model"
        )

    @needs_layer("names")
    def test_names_follow_a_replaced_weight(self):
        model, x = nn.Linear(8, 8).cuda().requires_grad_(False), rand(8)
        for _ in range(3):
            graphs = [capture(lambda: model(x))[0] for _ in range(2)]
            model.weight, model.bias = (
                nn.Parameter(rand(*shape), False) for shape in ((8, 8), (8,))
            )
            for graph in graphs:
                self.assertEqual(
                    {each.name for each in graph.external_inputs() if not each.alive},
                    {"weight", "bias"},
                )

    @needs_layer("names")
    def test_registered_names(self):
        model = nn.Linear(8, 8).cuda()
        torch.cuda.graph_liveness.name_tensors(model)
        graph, _ = capture(lambda: model.bias.detach() + 3)
        model.bias = None
        self.assertEqual(self.assertDead(graph).input.name, "bias")

    @needs("cuda.bindings")
    @unittest.skipIf(torch.__version__ < "2.8", "needs keep_graph")
    def test_checking_changes_nothing(self):
        from cuda.bindings import driver

        model, x = nn.TransformerEncoderLayer(32, 2, dropout=0).cuda(), rand(5, 3, 32)

        def observe(checking):
            graph = torch.cuda.CUDAGraph(keep_graph=True)
            work = lambda: torch.autograd.grad(
                model(x).square().sum(), model.linear1.weight
            )[0]
            gc.collect()
            _, result = capture(work, graph=graph, check_input_liveness=checking)
            memory = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
            count = checked(driver.cuGraphGetNodes(graph.raw_cuda_graph(), 0))[1]
            nodes = checked(driver.cuGraphGetNodes(graph.raw_cuda_graph(), count))[0]
            graph.replay()
            return (
                [int(checked(driver.cuGraphNodeGetType(node))) for node in nodes],
                memory,
            ), result.cpu()

        # Autograd's thread can free its last tensor late, which moves the counts.
        with torch.autograd.set_multithreading_enabled(False):
            observe(False)
            layout, result = observe(True)
            plain_layout, plain_result = observe(False)
        self.assertEqual(layout, plain_layout)
        self.assertComputed(result, plain_result, atol=0, rtol=0)


if __name__ == "__main__":
    run_tests()
