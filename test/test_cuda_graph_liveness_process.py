# Owner(s): ["module: cuda graphs"]
"""Labels, names, and the questions about all the graphs of a process."""

import gc
import re
import warnings
import weakref

from graph_liveness_utils import (
    capture,
    free,
    LivenessTestCase,
    mode,
    needs,
    needs_cuda,
    rand,
    run_python,
    this_line,
)

import torch
from torch import nn
from torch.cuda import graph_liveness
from torch.testing._internal.common_utils import run_tests
from torch.testing._internal.two_tensor import TwoTensor


@needs_cuda
class TestLabels(LivenessTestCase):
    def test_number_place_and_label(self):
        x, early, late = rand(8), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        graph_liveness.set_label(early, "prefill")
        _, line = capture(x.neg, graph=early), this_line()
        capture(x.neg, graph=late)
        graph_liveness.set_label(late, "decode, batch 8")
        free(x)
        first, second = self.assertDead(early).graph, self.assertDead(late).graph
        self.assertEqual((first.label, second.label), ("prefill", "decode, batch 8"))
        self.assertEqual(second.number, first.number + 1)
        self.assertIn((__file__, line), [frame[:2] for frame in first.stacks.python])
        self.assertEqual(graph_liveness.graph_info(late), second)
        heading = f'In graph {second.number} "decode, batch 8", captured at'
        self.assertRaisesRegex(RuntimeError, heading, late.replay)

    def test_a_label_needs_no_checking_and_outlasts_a_reset(self):
        x = rand(8)
        graph, _ = capture(x.neg, check_input_liveness=False)
        graph_liveness.set_label(graph, "step")
        graph.reset()
        capture(x.neg, graph=graph)
        self.assertEqual(graph_liveness.graph_info(graph).label, "step")

    def test_wrong_arguments(self):
        for call, arguments, message in [
            (graph_liveness.set_label, ("a", "b"), "Expected a CUDAGraph"),
            (graph_liveness.set_label, (torch.cuda.CUDAGraph(), 8), "is a str"),
            (graph_liveness.graphs_using, (nn.ReLU(),), "Expected a Tensor"),
            (graph_liveness.on_finding, (None,), "Expected a function"),
        ]:
            self.assertRaisesRegex(TypeError, message, call, *arguments)


@needs_cuda
class TestAllGraphs(LivenessTestCase):
    def setUp(self):
        super().setUp()
        # Earlier tests leave graphs with dead inputs in reference cycles.
        gc.collect()
        self.x, self.y = rand(8), rand(8)
        works = self.x.neg, self.y.neg, lambda: self.x + self.y
        self.graphs = [capture(work)[0] for work in works]
        self.addCleanup(self.graphs.clear)

    def test_check_all_groups_by_cause(self):
        self.assertPrints(
            """
            import torch
            from graph_liveness_utils import capture, free, rand
            from torch.cuda.graph_liveness import check_all

            x, y = rand(8), rand(8)
            graphs = [capture(it.neg)[0] for it in (x, x, x, y, y)]
            graphs.pop().reset()
            check_all()
            free(x)
            del y
            try:
                check_all()
            except torch.cuda.CUDAGraphInputError as error:
                print(*(finding.graph.number for finding in error.findings), end="; ")
                print(str(error).count("[dead-input]"), "3 graphs (1, 2, 3)" in str(error))
            graphs.clear()
            check_all()
            """,
            "1 2 3 4; 2 True",
        )

    def test_graphs_using_any_view(self):
        first, second, both = self.graphs
        for view in (self.x, self.x[5:], self.x.view(2, 4).t(), self.x.detach()):
            self.assertEqual(graph_liveness.graphs_using(view), [first, both])
        two = TwoTensor(self.x, self.y)
        self.assertEqual(graph_liveness.graphs_using(two), [first, second, both])
        for other in (rand(8), rand(0), torch.ones(8), torch.ones(8, device="meta")):
            self.assertEqual(graph_liveness.graphs_using(other), [])

    def test_a_graph_is_not_kept_alive(self):
        reference = weakref.ref(self.graphs.pop())
        self.assertIsNone(reference())
        self.assertEqual(graph_liveness.graphs_using(self.x), self.graphs[:1])

    def test_on_finding_gets_each_once(self):
        seen, graph = [], self.graphs[2]

        def note(finding):
            # It would hang if the checker held a lock.
            self.assertRaises(torch.cuda.CUDAGraphInputError, graph.check_inputs)
            seen.append(finding)

        with graph_liveness.on_finding(note):
            free(self.x)
            first = self.assertDead(graph)
            self.assertDead(graph)
        free(self.y)
        self.assertDead(graph, 2)
        self.assertEqual(seen, [first])

    def test_a_callback_that_fails_hides_nothing(self):
        free(self.x)
        with graph_liveness.on_finding(lambda _: 1 / 0):
            with self.assertLogs("torch.cuda.graph_liveness", "ERROR"):
                self.assertDead(self.graphs[0])

    def test_graphs(self):
        before = graph_liveness.graphs()
        kept = [capture(self.x.neg, check_input_liveness=it)[0] for it in (1, 0, 1, 1)]
        kept[2].reset()
        found = graph_liveness.graphs()
        self.assertEqual([*map(id, found)], [*map(id, [*before, kept[0], kept[3]])])

    def test_a_healthy_job_says_that_it_was_checked(self):
        source = """
            import multiprocessing

            def work():
                from graph_liveness_utils import capture, free, rand

                x, y = rand(8), rand(8)
                graphs = [capture(it.neg)[0] for it in (x, x, y)]
                free(y)
                for graph in (graphs[0], graphs[0], graphs[2]):
                    graph.replay()

            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start(), worker.join(), work()
        """
        lines = (
            r"Process (\d+) checks its CUDA graphs, in mode 'warn'\.\n(?s:.*?)of process "
            r"\1: 3 checked, 2 replayed, 0 with gaps, 0 unchecked, 1 findings \(1 dead-input\)"
        )
        done = run_python(source, TORCH_CUDA_GRAPH_LIVENESS="warn")
        self.assertEqual(len({*re.findall(lines, done.stderr)}), 2, done.stderr)
        self.assertEqual(done.stderr.count("checks its"), 2)
        quiet = "from graph_liveness_utils import *; capture(rand(8).neg, 0)"
        self.assertNotIn("graphs", run_python(quiet).stderr)

    def test_the_last_line_outlives_the_stderr_of_the_import(self):
        source = """
            import contextlib, tempfile

            with tempfile.TemporaryFile("w") as file, contextlib.redirect_stderr(file):
                from graph_liveness_utils import capture, rand

                capture(rand(8).neg)
        """
        done = run_python(source, TORCH_CUDA_GRAPH_LIVENESS="1")
        self.assertRegex(done.stderr, r"^CUDA graphs of process \d+: 1 checked.*\n$")

    def test_stats(self):
        before = graph_liveness.stats()
        capture(self.x.neg, check_input_liveness=False)
        with mode("warn"):
            graph, _ = capture(self.x.neg)
        free(self.x)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph.replay()
        self.assertRaises(torch.cuda.CUDAGraphInputError, graph.check_inputs)
        after = graph_liveness.stats()
        self.assertEqual([a - b for a, b in zip(after[:3], before[:3])], [1, 1, 0])
        count = after.findings["dead-input"] - before.findings.get("dead-input", 0)
        self.assertEqual(count, 1)


@needs_cuda
class TestNames(LivenessTestCase):
    def test_a_plain_attribute_is_named_unless_it_is_a_parameter_too(self):
        model, x = nn.Sequential(nn.Identity(), nn.PReLU()).cuda(), rand(8)
        first = model[0]
        first.table, first.alias = rand(8), model[1].weight.detach()
        first.forward = lambda x: x + first.table
        graph, _ = capture(lambda: model(x))
        names = {it.name for it in graph.external_inputs()}
        self.assertEqual(names, {"", "0.table", "1.weight"})
        first.table = rand(8)
        self.assertEqual(self.assertDead(graph).input.name, "0.table")

    def test_an_optimizer_that_steps_names_its_state(self):
        layer, x = nn.Linear(8, 8).cuda(), rand(8, 8)
        optimizer = torch.optim.Adam(layer.parameters(), capturable=True)
        graph, _ = capture(lambda: (layer(x).sum().backward(), optimizer.step()))
        del optimizer.state[layer.weight]["exp_avg"]
        self.assertEqual(self.assertDead(graph).input.name, "weight.exp_avg")

    def test_a_subclass_names_the_tensors_inside_it(self):
        class Scale(nn.Module):
            def forward(self, x):
                return x * self.pair.b

        scale, x = Scale(), rand(8)
        scale.register_buffer("pair", TwoTensor(rand(8), rand(8)))
        graph, _ = capture(lambda: scale(x))
        del scale.pair
        self.assertEqual(self.assertDead(graph).input.name, "pair.b")

    def test_fsdp2(self):
        self.assertPrints(
            """
            import torch
            from graph_liveness_utils import capture, free, rand
            from torch.distributed.fsdp import fully_shard
            from torch.testing._internal.distributed.fake_pg import FakeStore

            torch.distributed.init_process_group("fake", None, None, 2, 0, FakeStore())
            model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)).cuda(), rand(8, 8)
            fully_shard(model, mesh=torch.distributed.init_device_mesh("cuda", (2,)))
            optimizer = torch.optim.Adam(model.parameters(), capturable=True)
            graph, _ = capture(lambda: (model(x).sum().backward(), optimizer.step()))
            weight = model[0].weight
            free(weight._local_tensor)
            free(optimizer.state[weight]["exp_avg"]._local_tensor)
            try:
                graph.replay()
            except torch.cuda.CUDAGraphInputError as error:
                print(*(finding.input.name for finding in error.findings))
            """,
            "0.weight 0.weight.exp_avg",
        )


@needs_cuda
class TestHintsWork(LivenessTestCase):
    def test_autocast(self):
        layer, x = nn.Linear(8, 8).cuda(), rand(8, 8).half()
        with torch.autocast("cuda"):
            graph, _ = capture(lambda: layer(x))
        self.assertIn("cache_enabled=False", self.assertDead(graph, 2).hint)
        with torch.autocast("cuda", cache_enabled=False):
            graph, _ = capture(lambda: layer(x))
        self.assertReplays(graph)

    @needs("triton")
    def test_reduce_overhead(self):
        self.assertPrints(
            """
            import torch
            from torch.cuda.graph_liveness import check_all

            table, x = [torch.ones(8).cuda()], torch.ones(8).cuda()

            @torch.library.custom_op("test::scale", mutates_args=())
            def scale(x: torch.Tensor) -> torch.Tensor:
                return x * table[0]

            scale.register_fake(torch.empty_like)
            layer = torch.nn.PReLU().cuda().requires_grad_(False)
            step = torch.compile(lambda x: scale(layer(x)), mode="reduce-overhead")

            def run():
                for _ in range(3):
                    step(x)

            run()
            # Inductor watches a parameter itself.
            layer.weight.data = layer.weight.clone()
            check_all()
            run()
            table[0] = table[0].clone()
            try:
                run()
            except torch.cuda.CUDAGraphInputError as error:
                print("torch.compiler.reset()" in error.findings[0].hint)
            torch.compiler.reset()
            run()
            """,
            "True",
            TORCH_CUDA_GRAPH_LIVENESS="1",
        )


if __name__ == "__main__":
    run_tests()
