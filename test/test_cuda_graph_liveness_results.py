# Owner(s): ["module: cuda graphs"]
"""`check_results` on steps of copies, which the simulated device computes too."""

import collections
import dataclasses
import itertools
import os
import tempfile
import types
import unittest
import warnings
from unittest import mock

from graph_liveness_utils import (
    capture,
    filled,
    free,
    LivenessTestCase,
    needs_cuda,
    needs_two_gpus,
    tf32,
    this_line,
)

import torch
from torch import nn
from torch.cuda import graph_liveness
from torch.cuda.graph_liveness.results import _memory, _subject
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


def table(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype).cuda()


def put(tensor, values):
    """Computed on the host, so that a reference can do arithmetic on any device."""
    values = torch.as_tensor(values, dtype=tensor.dtype).expand(tensor.shape)
    return tensor.detach().copy_(values.contiguous())


def quietly(function, *args):
    """A reference that makes the call, and returns no result."""

    def reference():
        function(*args)

    return reference


def first(tensor):
    return tensor.detach().cpu().flatten()[0].item()


class WithHostWork(torch.cuda.CUDAGraph):
    """Its replay goes on with `work()`, in place of a kernel that computes."""

    def replay(self):
        super().replay()
        self.work()


def computing(work, *inputs):
    """A graph that reads the inputs, and whose replays call `work`."""
    graph, _ = capture(
        lambda: [it.detach().clone() for it in inputs], graph=WithHostWork()
    )
    graph.work, graph.inputs = work, inputs
    return graph


class ResultsTestCase(LivenessTestCase):
    def assertDiffers(self, graph, *args, cause=None, count=1, **options):
        """Returns the report."""
        with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
            graph.check_results(*args, **options)
        found, text = caught.exception.findings, str(caught.exception)
        self.assertEqual([it.kind for it in found], ["different-result"] * count, text)
        if cause:
            self.assertEqual(found[0].cause, cause, text)
        return text

    def assertAgrees(self, graph, *args, **options):
        graph.check_results(*args, **options)
        self.assertEqual(graph.coverage_gaps(), [])

    def assertGap(self, cause, graph, *args):
        with self.assertWarnsRegex(UserWarning, rf"coverage gap \({cause}\)"):
            graph.check_results(*args)
        self.assertIn(cause, [gap.cause for gap in graph.coverage_gaps()])


@needs_cuda
@instantiate_parametrized_tests
class TestState(ResultsTestCase):
    def padded(self):
        """The graph stores three lanes, and the batch has two."""
        cache, x = table(5, 8), table(3, 8)

        def store(rows):
            for lane, row in enumerate(rows):
                cache[row].copy_(x[lane])
            return x[: len(rows)].clone()

        graph, out = capture(lambda: store([1, 2, 4]))
        put(cache, 0), put(x, 7)
        return graph, lambda: store([1, 2]), out[:2], cache

    def test_report_of_padding(self):
        graph, reference, results, cache = self.padded()
        text = self.assertDiffers(graph, reference, results, cause="only-replay-wrote")
        lines = text.splitlines()
        self.assertExpectedInline(
            "\n".join(lines[:1] + lines[3:7]),
            """\
CUDA graph replay differs from the reference in 1 tensor(s).
[different-result] `cache` (float32[5, 8]) differs in 8 of 40 element(s), by up to 7.
  The replay changed row 4 of `cache`, and the reference did not.
  At [4, 0], [4, 1], [4, 2] the replay left 7, 7, 7 and the reference 0, 0, 0.
  Used by aten::copy_.""",
        )
        self.assertRegex(text, r"Comparison Traceback(.*\n)+.*graph.check_results\(")
        self.assertEqual(cache.cpu()[:, 0].tolist(), [0, 7, 7, 0, 7])

    def test_the_report_shows_a_write_and_offers_no_blanket_excuse(self):
        cache, x = table(2, 8), table(8)

        def step():
            old = cache[0].clone()
            cache[1].copy_(x)
            return old

        line, (graph, _) = this_line() - 3, capture(step)
        put(x, 7)
        text = self.assertDiffers(graph, quietly(put, cache[0], 1), ())
        self.assertIn(f"line {line}, in step", text)
        self.assertNotIn("graph_liveness.ignore", text)

    def test_ignore(self):
        for view, differs in (
            (lambda it: it[4], ""),
            (lambda it: [it[4, :3], {"rest": it[4, 3:]}], ""),
            (lambda it: it.t()[:, 4], ""),
            (lambda it: [it.as_strided((2, 3), (3, 2), 32), it[4, 1::5]], ""),
            (lambda it: it[3], "row 4"),
            (lambda it: it[:, 2:], r"\[4, 0:2\]"),
            (lambda it: it[::2, ::2], r"\[4, \(1, 3, 5, 7\)\]"),
        ):
            graph, reference, results, cache = self.padded()
            if differs:
                text = self.assertDiffers(graph, reference, results, ignore=view(cache))
                self.assertRegex(text, f"replay changed {differs} of `cache`")
            else:
                self.assertAgrees(graph, reference, results, ignore=view(cache))

    def test_ignore_applies_to_results(self):
        graph, reference, _, cache = self.padded()
        self.assertAgrees(
            graph, lambda: (reference(), cache)[1], cache, ignore=cache[4]
        )

    def test_the_call_is_one_replay(self):
        rows = torch.arange(6.0)[:, None].repeat(1, 8).cuda()
        calls = []

        def shift():
            calls.append(None)
            for at in range(5):
                rows[at].copy_(rows[at + 1])

        graph, _ = capture(shift, warmups=0)
        for step in (1, 2, 3):
            self.assertAgrees(graph, shift, None)
            self.assertEqual((first(rows), len(calls)), (step, step + 1))

    def test_a_write_that_the_graph_lacks(self):
        online, target, agent = filled(1), filled(1), types.SimpleNamespace(steps=0)

        def step():
            agent.steps += 1
            agent.out = target.clone()
            if agent.steps % 100 == 0:
                target.copy_(online)
            return agent.out

        graph, out = capture(step, warmups=0)
        put(online, 2)
        for _ in range(98):
            self.assertAgrees(graph, step, out)
        text = self.assertDiffers(graph, step, out, cause="only-reference-wrote")
        self.assertIn("reference changed all of `target`, and the replay did not", text)
        self.assertEqual(first(target), 1)
        self.assertIs(agent.out, out)

    def test_a_result_that_the_graph_does_not_touch(self):
        x, peaks = filled(3), filled(0)
        graph, out = capture(x.clone)
        reference = lambda: (x.clone(), peaks.copy_(x))
        self.assertDiffers(graph, reference, (out, peaks), cause="only-reference-wrote")
        self.assertEqual(first(peaks), 0)

    def test_a_buffer_that_only_the_graph_writes(self):
        x, scratch, out = filled(1), filled(0), filled(0)
        graph, _ = capture(lambda: out.copy_(scratch.copy_(x)))
        put(x, 2)
        self.assertAgrees(graph, x.clone, out)

    def test_pinned_memory(self):
        staging, x, now = torch.zeros(8, pin_memory=True), filled(0), [1.0]
        step = lambda: x.copy_(staging.fill_(now[0]), non_blocking=True)
        graph, _ = capture(step)
        self.assertAgrees(graph, step, x)
        now[0] = 8.0
        self.assertRegex(self.assertDiffers(graph, step, x, count=2), "`staging`")
        self.assertEqual((first(staging), first(x)), (1, 1))

    def test_what_an_earlier_graph_left_in_the_pool(self):
        x = torch.arange(3.0).cuda()
        producer, middle = capture(x.clone)

        def shift():
            middle[0].copy_(middle[1])
            middle[1].copy_(middle[2])

        consumer, _ = capture(shift, warmups=0, pool=producer.pool())
        producer.replay()
        self.assertAgrees(consumer, shift, ())
        self.assertEqual(middle.tolist(), [1, 2, 2])

    def test_a_cache_that_was_made_as_bytes(self):
        cache = table(256, dtype=torch.int8).view(torch.bfloat16).view(2, 8, 8)
        cache, x = cache.permute(1, 0, 2), put(table(8, dtype=torch.bfloat16), 3)
        graph, _ = capture(lambda: (cache[5, 1].copy_(x), cache[6, 0].copy_(x)))
        put(cache[5, 1], 0), put(cache[6, 0], 0)
        text = self.assertDiffers(graph, quietly(lambda: cache[5, 1].copy_(x)), ())
        self.assertRegex(
            text, r"(?s)bfloat16\[8, 2, 8\].*changed \[6, 0, :\] of `cache`"
        )

    def test_integers_inside_a_buffer_of_floats(self):
        buffer, x = table(16), filled(1)
        values, lengths = buffer[:8], buffer[8:].view(torch.int32)
        wrong = put(table(8, dtype=torch.int32), 900)
        graph, _ = capture(lambda: (values.copy_(x), lengths.copy_(wrong)))
        put(buffer, 0)
        reference = quietly(lambda: (buffer[:8].copy_(x), put(lengths, 5)))
        self.assertIn("`lengths` (int32[8])", self.assertDiffers(graph, reference, ()))

    def test_names_from_modules_and_attributes(self):
        model = nn.Sequential(nn.Identity(), nn.Identity())
        model[1].register_buffer("mean", filled(0))
        model[0].slots = {"k": [filled(0)]}
        zeros = filled(0)
        tensors = lambda: (model[1].mean, model[0].slots["k"][0])
        graph, _ = capture(lambda: [it.copy_(zeros) for it in tensors()])

        def reference():
            put(model[1].mean, 1), put(model[0].slots["k"][0], 1)

        text = self.assertDiffers(graph, reference, (), count=2)
        self.assertIn("`model.1.mean`", text)
        self.assertIn("`model.0.slots['k'][0]`", text)

    @parametrize("on_host", [False, True])
    def test_state_of_many_chunks(self, on_host):
        with (
            mock.patch.object(_memory, "CHUNK", 1024),
            mock.patch.object(_subject, "WINDOW", 301),
            mock.patch.object(_memory, "_DEVICE_SHARE", 0.5 * (not on_host)),
        ):
            cache, x = table(500, 7), filled(2, 7)

            def store(rows):
                for row in rows:
                    cache[row].copy_(x)

            rows = [3, 36, *range(100, 200), 499]
            graph, _ = capture(lambda: store([*rows, 73, 74, 402]))
            start = torch.rand(500, 7)
            put(cache, start)
            text = self.assertDiffers(graph, lambda: store(rows), ())
        self.assertIn("replay changed rows 73 to 74, 402 of `cache`", text)
        start[[*rows, 73, 74, 402]] = 2
        self.assertEqual(cache.cpu(), start, atol=0, rtol=0)

    def test_no_room_for_a_copy(self):
        graph, _, results, cache = self.padded()
        with (
            mock.patch.object(_memory, "_DEVICE_SHARE", 0),
            mock.patch.object(_memory, "_free_on_host", lambda: 16),
            self.assertRaisesRegex(RuntimeError, "neither on the GPU nor on the host"),
        ):
            graph.check_results(self.fail, results)
        self.assertFalse(cache.cpu().any())

    def test_memory_that_cannot_be_saved(self):
        host, x = torch.ones(8), filled(0)
        from cuda.bindings import driver

        def step():
            stream = torch.cuda.current_stream().cuda_stream
            driver.cuMemcpyAsync(x.data_ptr(), host.data_ptr(), x.nbytes, stream)
            return x

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph, _ = capture(step)
        self.assertGap("unsaved-memory", graph, step, x)

    def test_nothing_to_compare(self):
        x = filled(1)
        self.assertGap("nothing-compared", capture(x.clone)[0], lambda: None, ())

    def test_generators(self):
        x, own = filled(0), torch.Generator("cuda")
        step = lambda: [
            x.clone(),
            torch.rand(8, device="cuda"),
            x.clone().normal_(generator=own),
        ][0]
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(own)
        _, out = capture(step, graph=graph)
        offsets = lambda: [
            torch.cuda.default_generators[0].get_offset(),
            own.get_offset(),
        ]
        seen, on_host = [offsets()], torch.get_rng_state()
        graph.replay()
        seen.append(offsets())
        self.assertAgrees(graph, lambda: (torch.rand(1), step())[1], out)
        self.assertEqual(offsets(), [2 * b - a for a, b in zip(*seen)])
        self.assertEqual(torch.get_rng_state(), on_host)

    def test_cuda_malloc_async(self):
        source = """
            import warnings, torch
            from graph_liveness_utils import capture, filled
            warnings.simplefilter("ignore")
            x, y = filled(1), filled(2)
            graph, out = capture(x.clone)
            graph.check_results(x.clone, lambda: out.clone())
            try:
                graph.check_results(y.clone, out)
            except torch.cuda.CUDAGraphInputError:
                print(out.tolist()[0], {gap.cause for gap in graph.coverage_gaps()})
        """
        setting = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
        self.assertPrints(source, "1.0 {'unsaved-memory'}", **setting)

    @needs_two_gpus
    def test_another_device(self):
        with torch.cuda.device(1):
            x, y = filled(1), filled(0)
            graph, _ = capture(lambda: y.copy_(x), stream=torch.cuda.Stream())
        self.assertAgrees(graph, lambda: y.copy_(x), y)
        self.assertDiffers(graph, lambda: put(y, 0), y)


@needs_cuda
@instantiate_parametrized_tests
class TestRebinding(ResultsTestCase):
    @parametrize("is_result", [False, True])
    def test_state_that_the_step_assigns(self, is_result):
        cell = types.SimpleNamespace(h=torch.arange(3.0).cuda())
        kept = cell.h

        def rolled(h):
            new = torch.empty_like(h)
            new[:2].copy_(h[1:]), new[2:].copy_(h[:1])
            return new

        def step():
            cell.h = rolled(cell.h)
            return cell.h if is_result else None

        graph, out = capture(step, warmups=0)
        made = cell.h
        graph.replay()
        cause = "values" if is_result else "rebound"
        self.assertDiffers(
            graph, step, lambda: cell.h if is_result else None, cause=cause
        )
        self.assertIs(cell.h, made)

        cell.h = kept
        graph, _ = capture(lambda: cell.h.copy_(rolled(cell.h)), warmups=0)
        for _ in range(2):
            self.assertAgrees(graph, step, lambda: cell.h if is_result else None)
        self.assertEqual(cell.h.tolist(), [2, 0, 1])

    def test_an_input_that_the_reference_replaces(self):
        agent = types.SimpleNamespace(target=nn.Linear(2, 2, bias=False).cuda())
        graph, out = capture(lambda: agent.target.weight.detach().clone())

        def reference():
            found = agent.target.weight.detach().clone()
            agent.target = nn.Linear(2, 2, bias=False).cuda()
            return found

        text = self.assertDiffers(graph, reference, out, cause="rebound")
        self.assertIn("`agent.target.weight`", text)
        self.assertReplays(graph)

    def test_other_tensors_stay(self):
        x, log = filled(1), types.SimpleNamespace(all=[], last=None, out=None)

        def step():
            log.out = x.clone()
            return log.out

        def reference():
            log.all.append(step())
            log.last = log.out
            return log.out

        graph, out = capture(step)
        self.assertAgrees(graph, reference, lambda: log.out)
        self.assertIs(log.out, out)
        self.assertEqual([first(it) for it in (*log.all, log.last)], [1, 1])

    @parametrize("is_right", [True, False])
    def test_only_the_graphs_item_of_a_list_goes_back(self, is_right):
        x, wrong, old = filled(1), filled(7), filled(0)
        state = [old, filled(5), 0]
        graph, _ = capture(lambda: old.copy_(x if is_right else wrong))

        def reference():
            state[:] = x.clone(), filled(9), state[2] + 1, "done"

        if is_right:
            self.assertAgrees(graph, reference, ())
        else:
            self.assertDiffers(graph, reference, (), cause="rebound")
        self.assertIs(state[0], old)
        self.assertEqual([first(state[1]), *state[2:]], [9, 1, "done"])

    def test_a_list_that_is_shifted_goes_back_whole(self):
        x = filled(1)
        state = [x]
        graph, out = capture(x.clone)
        self.assertAgrees(graph, lambda: state.insert(0, filled(2)) or x.clone(), out)
        self.assertEqual([*map(id, state)], [id(x)])

    def test_a_request_that_refers_to_its_engine_stays_done(self):
        engine = types.SimpleNamespace(x=filled(1), done=[])
        requests = (types.SimpleNamespace(n=n, engine=engine) for n in range(3))
        engine.waiting = collections.deque(requests)
        graph, out = capture(engine.x.clone)

        def reference():
            engine.done.append(engine.waiting.popleft().n)
            return engine.x.clone()

        self.assertAgrees(graph, reference, out)
        self.assertEqual(([it.n for it in engine.waiting], engine.done), ([1, 2], [0]))

    def test_an_output_of_a_later_graph_in_the_pool(self):
        x, y, model = filled(1), filled(2), types.SimpleNamespace()

        def forward(it):
            model.last = it.clone()
            return model.last

        graph, out = capture(lambda: forward(x))
        later, _ = capture(lambda: forward(y), pool=graph.pool())
        later.replay()
        self.assertAgrees(graph, lambda: forward(x), out)

    def test_gradients(self):
        weight, x = nn.Parameter(filled(1)), filled(3)

        def backward():
            weight.detach().clone()
            weight.grad = x.clone()

        graph, _ = capture(backward)
        gradient = weight.grad
        self.assertAgrees(graph, backward, ())
        self.assertIs(weight.grad, gradient)

        def accumulate():
            put(weight.grad, weight.grad.cpu() + x.cpu())

        text = self.assertDiffers(graph, accumulate, (), cause="gradient")
        self.assertRegex(
            text, r"(?s)`weight.grad`.*left 3, 3, 3 and the reference 6, 6"
        )

    def test_strict_mode(self):
        model, x = nn.Linear(8, 8, bias=False).cuda(), filled(1)
        optimizer, state = torch.optim.SGD(model.parameters(), lr=0.1), filled(0)

        def step():
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            return state.copy_(x)

        graph, _ = capture(step, check_input_liveness="strict")
        # The simulated device computes no gradient.
        ignored = model.weight, model.weight.grad
        self.assertAgrees(graph, step, state, ignore=ignored)
        self.assertReplays(graph)
        optimizer.param_groups[0]["lr"], _ = 0.2, put(x, 2)
        with self.assertRaisesRegex(RuntimeError, "changed-hyperparameter"):
            graph.check_results(step, state, ignore=ignored)
        self.assertEqual(first(state), 1)

    def test_the_reference_raises(self):
        x, state = filled(1), types.SimpleNamespace(cache=filled(0), new=None)
        graph, cache = capture(lambda: state.cache.copy_(x), warmups=0)

        def reference():
            state.cache.copy_(x)
            state.cache, state.new = x.clone(), torch.rand(1, device="cuda")
            raise KeyboardInterrupt

        before = torch.cuda.get_rng_state()
        self.assertRaises(KeyboardInterrupt, graph.check_results, reference, cache)
        self.assertIs(state.cache, cache)
        self.assertEqual((first(cache), state.new), (0, None))
        self.assertEqual(torch.cuda.get_rng_state(), before)

    def test_freed_inputs(self):
        x, y = filled(1), filled(0)
        graph, _ = capture(lambda: y.copy_(x))
        others = []

        def reference():
            free(x)
            others.append(filled(5))

        for each in (reference, self.fail):
            with self.assertRaisesRegex(
                torch.cuda.CUDAGraphInputError, "1 dead tensor"
            ):
                graph.check_results(each, ())
        self.assertEqual(first(others[0]), 5)


@needs_cuda
@instantiate_parametrized_tests
class TestTolerance(ResultsTestCase):
    def test_products_in_tf32_are_coarser(self):
        x, out = table(8, 8), table(8)
        graph, _ = capture(lambda: (x @ x, out.clone()), graph=WithHostWork())
        graph.work = lambda: put(out, 1.001)
        with tf32(True):
            self.assertAgrees(graph, lambda: torch.ones(8).cuda(), out)
        with tf32(False):
            self.assertDiffers(graph, lambda: torch.ones(8).cuda(), out)

    def agree(self, got, want, dtype=torch.float32, other=None, **options):
        x = torch.tensor(got, dtype=dtype).cuda()
        inputs = [x] if other is None else [x, table(8, dtype=other)]
        graph, out = capture(lambda: [it.clone() for it in inputs])
        try:
            graph.check_results(
                lambda: torch.tensor(want, dtype=dtype), out[0], **options
            )
        except torch.cuda.CUDAGraphInputError:
            return False
        return True

    def test_results(self):
        nan, inf, low = torch.nan, torch.inf, torch.bfloat16
        for expected, got, want, *rest in (
            (True, [1, 1e-6], [1.00001, -1e-6]),
            (False, [1, 0], [1.001, 0]),
            (False, [1e-20, 0], [2e-20, 0]),
            (True, [1, 0.01], [1.03, 0.02], low),
            (False, [1, 0.01], [1.2, 0.01], low),
            (True, [1, 0], [1.03, 0], torch.float32, low),
            (False, [1, 0], [1.000001, 0], torch.float64),
            (False, [1, -1e9], [1.1, -1e9]),
            (True, [nan, inf, 0.0], [nan, inf, -0.0]),
            (False, [nan, inf, 1], [nan, inf, 2]),
            (False, [nan, 1], [0, 1]),
            (False, [0, 1], [inf, 1]),
            (False, [2**60], [2**60 + 1], torch.int64),
            (False, [True, False], [True, True], torch.bool),
            (True, [1 + 1j], [1 + 1.00001j], torch.complex64),
            (False, [1 + 1j], [1 - 1j], torch.complex64),
            (False, [1, 2], [1, 4], torch.float8_e4m3fn),
        ):
            self.assertEqual(self.agree(got, want, *rest), expected, f"{got} {want}")

    def test_given_tolerances(self):
        self.assertFalse(self.agree([1.0], [1.0000001], rtol=0))
        self.assertTrue(self.agree([1.0], [1.5], atol=0.5))
        self.assertTrue(self.agree([1.0], [2.0], rtol=0.5))
        self.assertFalse(self.agree([1.0, 0.0], [2.0, 0.1], rtol=0.5))
        self.assertFalse(self.agree([1000], [1001], torch.int32, rtol=0.5))

    @parametrize("is_weight", [False, True])
    def test_a_small_step_of_twice_the_size(self, is_weight):
        weight = filled(1).requires_grad_(is_weight)

        def step(rate):
            put(weight, weight.detach().cpu() - rate)

        graph = computing(lambda: step(1e-5), weight, table(8, dtype=torch.bfloat16))
        self.assertAgrees(graph, lambda: step(1.01e-5), ())
        for rate in (2e-5, 0.5e-5):
            before = weight.detach().cpu()
            self.assertDiffers(graph, lambda rate=rate: step(rate), ())
            self.assertEqual(weight.detach().cpu(), before - 1e-5, atol=0, rtol=0)

    def test_a_small_change_is_rounding_only_if_the_graph_overwrites_it(self):
        x, cache = filled(1), filled(1)
        reference = quietly(put, cache, 1.00001)
        graph, _ = capture(lambda: cache.copy_(x))
        self.assertAgrees(graph, reference, ())
        lacking, _ = capture(cache.clone)
        self.assertDiffers(lacking, reference, (), cause="only-reference-wrote")
        self.assertEqual(first(cache), 1)
        sharing, _ = capture(cache.clone, pool=lacking.pool())
        self.assertGap("small-difference", sharing, reference, ())

    def test_adam_on_a_gradient_of_rounding_error(self):
        weight = nn.Parameter(filled(0))
        weight.grad = filled(0)

        def step(error, rate=0.1):
            gradient = torch.tensor([1.0] * 5 + [error] * 3)
            put(weight.grad, gradient)
            put(weight, weight.detach().cpu() - rate * gradient.sign())

        graph = computing(lambda: step(1e-7), weight, weight.grad)
        self.assertAgrees(graph, lambda: step(-1e-7), ())
        self.assertIn(
            "`weight`", self.assertDiffers(graph, lambda: step(-1e-7, 0.2), ())
        )
        self.assertDiffers(graph, lambda: step(-0.5), (), cause="gradient")

    def noisy(self, *values, dtype=torch.float32):
        out, values = table(8, dtype=dtype), iter(values)
        return computing(lambda: put(out, next(values)), out), out

    def test_the_graphs_own_noise(self):
        graph, out = self.noisy(1.0, 1.001, 0.998, 1.0)
        self.assertAgrees(graph, lambda: filled(1.003), out)
        self.assertEqual(first(out), 1)
        graph, out = self.noisy(1.0, 1.001, 0.998, 1.0)
        self.assertDiffers(graph, lambda: filled(1.03), out)

    def test_a_drift_is_no_noise(self):
        graph, out = self.noisy(1.001, 1.002, 1.003, 1.004)
        self.assertDiffers(graph, lambda: filled(1), out)

    def test_replays_that_disagree(self):
        graph, out = self.noisy(3, -2, 5, 0)
        self.assertDiffers(graph, lambda: filled(1), out, cause="unsteady")
        graph, out = self.noisy(3, -2, 5, 0)
        self.assertDiffers(graph, quietly(put, out, 1), (), cause="unsteady")
        graph, out = self.noisy(1.3, 1, 1.3, 1)
        self.assertDiffers(graph, quietly(put, out, 1), (), cause="unsteady")
        graph, out = self.noisy(3, -2, 5, 0, dtype=torch.int32)
        self.assertGap("unsteady-state", graph, quietly(put, out, 1), ())

    @unittest.skipUnless(torch.distributed.is_available(), "needs torch.distributed")
    def test_a_rank_replays_once(self):
        graph, out = self.noisy(1.0)
        with (
            mock.patch("torch.distributed.is_initialized", lambda: True),
            mock.patch("torch.distributed.get_world_size", lambda: 2),
            mock.patch("torch.distributed.get_rank", lambda: 1),
        ):
            self.assertIn(
                "On rank 1", self.assertDiffers(graph, lambda: filled(2), out)
            )


@needs_cuda
class TestInterface(ResultsTestCase):
    def setUp(self):
        super().setUp()
        self.x, self.y = torch.arange(6.0).view(2, 3).cuda(), filled(2)
        self.graph, self.out = capture(lambda: (self.x.clone(), self.y.clone()))

    def test_nestings(self):
        @dataclasses.dataclass
        class Output:
            logits: torch.Tensor
            others: list

        (a, b), x, y = self.out, self.x, self.y
        for results, returned in (
            ([a, b], (x, y)),
            ({"a": a, "b": [b, None]}, {"b": [y, None], "a": x}),
            (Output(a, [b]), Output(x, [y])),
            (Output(a, [b]), (x, y)),
            (iter([a, b]), [x.cpu(), y.cpu().double()]),
            (a.t()[1:], x.cpu().t()[1:].contiguous()),
            (a[:0], x[:0]),
            (lambda: a[1].tolist(), [3.0, 4.0, 5.0]),
            (lambda: (a.clone(),), x),
        ):
            self.assertAgrees(self.graph, lambda it=returned: it, results)
        text = self.assertDiffers(self.graph, lambda: {"a": x.cpu() * 2}, {"a": a})
        self.assertRegex(
            text, r"`results\['a'\]` \(float32\[2, 3\]\) differs in 5 of 6"
        )

    def test_the_slots_of_a_base_class(self):
        base = dataclasses.make_dataclass("Base", ["logits"], slots=True)
        output = dataclasses.make_dataclass("Output", ["y"], bases=(base,), slots=True)
        results = output(*self.out)
        self.assertAgrees(self.graph, lambda: (self.x, self.y), results)
        reference = lambda: output(self.x.cpu() * 2, self.y)
        self.assertIn(
            "results.logits", self.assertDiffers(self.graph, reference, results)
        )

    def test_another_shape(self):
        text = self.assertDiffers(
            self.graph, lambda: self.x[:1], self.out[0], cause="shape"
        )
        self.assertIn("is float32[2, 3], and the reference's float32[1, 3]", text)

    def test_wrong_arguments(self):
        check, out, never = self.graph.check_results, self.out[0], self.fail
        for error, text, *args, options in (
            (TypeError, "reference is a callable", out, out, {}),
            (TypeError, "`results` holds tensors", never, 3, {}),
            (TypeError, "`results` holds tensors", never, nn.ReLU(), {}),
            (TypeError, "`ignore` takes views", never, out, {"ignore": "cache"}),
            (TypeError, "`ignore` takes views", never, out, {"ignore": [0]}),
            (TypeError, "rtol is a number", never, out, {"rtol": "1"}),
            (ValueError, "atol must be finite", never, out, {"atol": -1}),
            (ValueError, "rtol must be finite", never, out, {"rtol": torch.nan}),
            (ValueError, "has no memory", never, torch.empty(1, device="meta"), {}),
            (ValueError, "returned 0 tensor", lambda: None, out, {}),
            (ValueError, r"\['b'\].*\['a'\]", lambda: {"b": out}, {"a": out}, {}),
            (ValueError, r"\[1\].*\[0\]", lambda: {1: out}, {0: out}, {}),
        ):
            self.assertRaisesRegex(error, text, check, *args, **options)
        with self.assertRaisesRegex(RuntimeError, "no checked capture"):
            torch.cuda.CUDAGraph().check_results(never, out)

        def inside():
            self.assertRaisesRegex(RuntimeError, "during a capture", check, never, out)
            self.x.clone()

        capture(inside, warmups=0)

    def test_grad_modes_and_a_default_device(self):
        for context in (torch.inference_mode(), torch.no_grad(), torch.device("cuda")):
            with context:
                self.assertAgrees(self.graph, self.x.clone, self.out[0])
                self.assertDiffers(self.graph, lambda: self.x.cpu() + 1, self.out[0])

    def test_files_callbacks_and_suppressions(self):
        seen, wrong = [], lambda: filled(3)
        self.addCleanup(graph_liveness.on_finding(seen.append).remove)
        with tempfile.TemporaryDirectory() as folder:
            graph_liveness.set_report_file(path := os.path.join(folder, "report"))
            self.addCleanup(graph_liveness.set_report_file, None)
            for _ in range(2):
                line = this_line() + 1
                self.assertDiffers(self.graph, wrong, self.out[1])
            (filed,) = graph_liveness.read_report_file(path)
        self.assertEqual([filed.problem], [it.problem for it in seen])
        self.assertIn((__file__, line), [it[:2] for it in filed.replay.python])
        graph_liveness.ignore(self.graph, "different-result")
        self.assertAgrees(self.graph, wrong, self.out[1])

    def test_it_keeps_no_memory(self):
        self.graph.check_results(self.x.clone, self.out[0])
        before = torch.cuda.memory_allocated()
        for _ in range(3):
            self.graph.check_results(self.x.clone, self.out[0])
        self.assertEqual(torch.cuda.memory_allocated(), before)


@needs_cuda
class TestAssertGraphSafe(LivenessTestCase):
    def assertUnsafe(self, text, *args, **options):
        with self.assertRaisesRegex(torch.cuda.CUDAGraphInputError, text):
            graph_liveness.assert_graph_safe(*args, **options)
        self.assertFalse(torch.cuda.is_current_stream_capturing())
        self.assertEqual(torch.cuda.get_sync_debug_mode(), 0)
        graph_liveness.assert_graph_safe(torch.clone, filled(1))

    def test_a_safe_function_leaves_its_arguments(self):
        x, out, seen = filled(1), filled(5), set()

        def function(x, *, into, times):
            if not torch.cuda.is_current_stream_capturing():
                seen.add(first(x))
            return {"copy": x.clone(), "into": into[0].copy_(x), "times": times}

        graph_liveness.assert_graph_safe(function, x, into=[out], times=2)
        self.assertEqual((first(x), first(out), len(seen)), (1, 5, 4))

    def test_arguments_that_are_resized_or_rebound_are_put_back(self):
        for function in (
            lambda x, held: held["out"].resize_(8).copy_(x),
            lambda x, held: held["out"].resize_(1).copy_(x[:1]),
            lambda x, held: setattr(held["out"], "data", x.clone()),
            lambda x, held: held.update(out=x.clone()),
        ):
            held = {"out": (out := put(table(2), [7, 8]))}
            graph_liveness.assert_graph_safe(function, filled(1), held)
            self.assertIs(held["out"], out)
            self.assertEqual(out.tolist(), [7, 8])

    def test_a_conjugate_view_gets_new_values(self):
        x, seen = put(table(8, dtype=torch.complex64), 1), set()

        def function(view):
            if not torch.cuda.is_current_stream_capturing():
                seen.add(first(view.conj()))
            view.conj().clone()

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph_liveness.assert_graph_safe(function, x.conj())
        self.assertEqual((len(seen), first(x)), (4, 1))

    def test_a_launch_on_another_stream(self):
        from cuda.bindings import driver

        other = torch.cuda.Stream()

        def copy(x, out, is_right):
            stream = torch.cuda.current_stream() if is_right else other
            driver.cuMemcpyAsync(
                out.data_ptr(), x.data_ptr(), x.nbytes, stream.cuda_stream
            )
            return x.clone()

        for x in (filled(1), filled(0), torch.arange(8, dtype=torch.int32).cuda()):
            out = torch.zeros(8, dtype=x.dtype).cuda()
            graph_liveness.assert_graph_safe(copy, x, out, True)
            self.assertUnsafe("different-result", copy, x, out, False)
            self.assertEqual(out.tolist(), [0] * 8)

    def test_a_value_that_is_read_on_the_host(self):
        x, zeros, length = filled(1), filled(0), torch.tensor(5)

        def head(x, length):
            out = x.clone()
            out[int(length) :].copy_(zeros[int(length) :])
            return out

        self.assertUnsafe("different-result", head, x, length)
        self.assertUnsafe("cannot be captured", head, x, length.cuda())
        self.assertUnsafe(
            "cannot be captured", lambda: (x.clone(), torch.cuda.synchronize())
        )

    def test_scratch_that_the_next_call_frees(self):
        scratch = [filled(0)]

        def function(x):
            if not torch.cuda.is_current_stream_capturing():
                scratch[0] = torch.empty_like(x)
            return scratch[0].copy_(x).clone()

        self.assertUnsafe("1 dead tensor", function, filled(1))

    def test_values_from_the_caller(self):
        other = filled(0)
        x, flag, turns = filled(1), torch.tensor(0), itertools.count()
        function = lambda x, flag: other.clone() if flag else x.clone()
        graph_liveness.assert_graph_safe(function, x, flag=flag)
        refill = lambda x, flag: flag.fill_(next(turns) == 2)
        self.assertUnsafe("different-result", function, x, flag=flag, refill=refill)
        self.assertEqual(flag.item(), 0)

    def test_new_values_are_valid(self):
        given = {
            "offsets": torch.tensor([0, 1, 4, 9]),
            "rows": torch.tensor([[3, -1], [1, 2]]),
            "mask": torch.tensor([0.5, 0, -torch.inf]),
        }
        seen = []

        def function(x, **tensors):
            seen.append({name: it.tolist() for name, it in tensors.items()})
            return x.clone()

        graph_liveness.assert_graph_safe(function, filled(1), **given)
        last = seen[3]
        self.assertEqual(last["offsets"], [0, 5, 6, 9])
        self.assertEqual(last["rows"], [[1, 2], [3, -1]])
        self.assertTrue(0 < last["mask"][0] < 0.5)
        self.assertEqual(last["mask"][1:], [0, -torch.inf])

    def test_pointers_and_the_tensors_of_objects_keep_their_values(self):
        x, plan, seen = (
            filled(1),
            types.SimpleNamespace(rows=torch.tensor([2, 1])),
            set(),
        )

        def function(x, plan, pointer):
            seen.add((*plan.rows.tolist(), pointer.item()))
            return x.clone()

        graph_liveness.assert_graph_safe(function, x, plan, torch.tensor(x.data_ptr()))
        self.assertEqual(seen, {(2, 1, x.data_ptr())})

    def test_wrong_arguments(self):
        check = graph_liveness.assert_graph_safe
        self.assertRaisesRegex(TypeError, "`function` is a callable", check, filled(1))
        self.assertRaisesRegex(TypeError, "`refill` is a", check, print, refill=[1])
        self.assertRaisesRegex(TypeError, "missing 1 required", check, lambda x: x)


if __name__ == "__main__":
    run_tests()
