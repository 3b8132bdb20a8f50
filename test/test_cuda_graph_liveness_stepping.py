# Owner(s): ["module: cuda graphs"]
"""A stepped replay: its order, its results, and the faults and NaNs that it names."""

import gc
import math
import sys
import tempfile
import threading
import unittest
import warnings
import weakref
from pathlib import Path

from graph_liveness_utils import (
    capture,
    checked,
    filled,
    free,
    LivenessTestCase,
    mode,
    needs,
    needs_cuda,
    needs_values,
    python_calls_of_checker,
    rand,
    run_python,
    SIMULATED,
    struct_kernel,
    this_line,
)

import torch
from torch import nn
from torch.cuda import CUDAGraphInputError, graph_liveness
from torch.testing._internal.common_utils import (
    DeterministicGuard,
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


def stepped(work, word="step", **options):
    return capture(work, check_input_liveness=word, **options)


def lines_in(stacks):
    return [it.line for it in stacks.python if it.file == __file__]


def causes(graph):
    return [it.cause for it in graph.coverage_gaps()]


def chain(length=3, word="step", **options):
    """A graph that copies each of some tensors to the next. The first holds ones."""
    links = [filled(i == 0) for i in range(length + 1)]
    work = lambda: [b.copy_(a) for a, b in zip(links, links[1:])]
    return stepped(work, word, warmups=0, **options)[0], links


def firsts(tensors):
    return [it.cpu()[0].item() for it in tensors]


@needs_cuda
@instantiate_parametrized_tests
class TestSteps(LivenessTestCase):
    def test_names_kernels_lines_and_outputs(self):
        x, layer = rand(4, 8), nn.Linear(8, 2).cuda().requires_grad_(False)

        def work():
            y = x.sin()
            y.t().mul_(2)
            return layer(y)

        line, (graph, out) = this_line() - 4, stepped(work)
        steps = [*graph.steps()]
        self.assertEqual(
            [it.name for it in steps], ["aten::sin", "aten::mul_", "aten::addmm"]
        )
        self.assertEqual(
            [lines_in(it.stacks)[-1] for it in steps], [line, line + 1, line + 2]
        )
        self.assertIn("sin_kernel", steps[0].kernels[0])
        self.assertEqual(
            [(y.shape, y.stride()) for (y,) in (it.outputs for it in steps)],
            [((4, 8), (8, 1)), ((8, 4), (1, 8)), ((4, 2), (2, 1))],
        )
        self.assertEqual(steps[2].outputs[0].data_ptr(), out.data_ptr())
        self.assertComputed(out, work())
        self.assertEqual(causes(graph), [])

    def test_each_step_runs_only_when_it_is_asked_for(self):
        graph, links = chain()
        seen = [(firsts(links), firsts(it.outputs)) for it in graph.steps()]
        rows = [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]
        self.assertEqual(seen, [(it, [1]) for it in rows])

    def test_outputs_are_the_real_memory(self):
        graph, links = chain()
        for position, step in enumerate(graph.steps()):
            if position == 1:
                step.outputs[0].copy_(filled(7))
        self.assertEqual(firsts(links), [1, 1, 7, 7])

    @parametrize("how", ["break", "kept", "error", "replay"])
    def test_the_rest_runs_if_the_loop_is_left(self, how):
        graph, links = chain()
        if how == "break":
            for _ in graph.steps():
                break
        elif how == "kept":
            steps = graph.steps()
            for _ in steps:
                break
        elif how == "error":
            with self.assertRaises(ZeroDivisionError):
                for _ in graph.steps():
                    raise ZeroDivisionError
        else:
            next(steps := graph.steps())
            links[0].copy_(filled(2))
            graph.replay()
            self.assertEqual(firsts(links), [2] * 4)
            self.assertEqual([it.outputs for it in steps], [(), ()])
            return
        self.assertEqual(firsts(links), [1] * 4)

    def test_no_step_runs_on_memory_that_the_loop_has_freed(self):
        graph, links = chain()
        with self.assertRaisesRegex(CUDAGraphInputError, "1 dead tensor"):
            for _ in graph.steps():
                free(links[3])
        self.assertEqual(firsts(links[:3]), [1, 1, 0])
        graph, links = chain()
        with self.assertRaisesRegex(RuntimeError, "reset during its replay"):
            for _ in graph.steps():
                graph.reset()
        self.assertEqual(firsts(links), [1, 1, 0, 0])

    @parametrize("setting", ["step", "nan", "strict,step,warn", "NaN, step"])
    def test_the_switch_needs_no_other_change(self, setting):
        with mode(setting):
            graph, links = chain(word=False)
        graph.replay()
        self.assertEqual(firsts(links), [1] * 4)
        self.assertEqual(len([*graph.steps()]), 3)

    @parametrize("word", ["step", "nan"])
    def test_no_replay_of_several_threads_is_lost(self, word):
        # Each replay moves the one 1 a place along.
        x, spare = torch.eye(601)[0].cuda(), filled(0, 600)
        work = lambda: (spare.copy_(x[:-1]), x[1:].copy_(spare), x[:1].copy_(x[-1:]))
        graph, _ = stepped(work, word, warmups=0)
        replay = lambda: [graph.replay() for _ in range(100)]
        threads = [threading.Thread(target=replay) for _ in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            [*map(action, threads)]
        self.assertEqual(x.cpu().nonzero().tolist(), [[300]])

    @needs("triton")
    def test_a_compiled_backward_has_its_tensors(self):
        weight = rand(4, 8).requires_grad_()
        loss = torch.compile(lambda: weight.sin().cos())
        ones = rand(4, 8)
        graph, _ = stepped(lambda: torch.autograd.grad(loss(), weight, ones))
        last = [*graph.steps()][-1]
        self.assertEqual({it.shape for it in last.outputs}, {(4, 8)})

    def test_a_replay_inside_a_compiled_function(self):
        (graph, links), traced = chain(word="nan"), []
        backend = lambda module, _: traced.append(module) or module
        torch.compile(lambda: graph.replay(), backend=backend)()
        self.assertEqual((firsts(links), traced), ([1] * 4, []))

    def test_a_graph_that_did_not_ask(self):
        graph, _ = chain(word=True)
        self.assertEqual(python_calls_of_checker(graph.replay), [])
        for it in (graph, torch.cuda.CUDAGraph()):
            self.assertRaisesRegex(RuntimeError, 'liveness="step"', it.steps)

    def test_forked_streams_run_in_the_order_of_the_capture(self):
        x, side, event = filled(3), torch.cuda.Stream(), torch.cuda.Event()

        def work():
            side.wait_stream(torch.cuda.current_stream())
            first = x.clone()
            with torch.cuda.stream(side):
                second = x[:4].clone()
                event.record()
            event.wait()
            return first, second[:2].clone()

        graph, (_, out) = stepped(work)
        self.assertEqual([len(it.outputs[0]) for it in graph.steps()], [8, 4, 2])
        self.assertEqual((firsts([out]), causes(graph)), ([3], []))

    def test_generators_advance_as_in_a_replay(self):
        x, found = rand(1000), []
        for word in (True, "step"):
            graph, out = stepped(lambda: torch.rand_like(x) + torch.rand_like(x), word)
            torch.manual_seed(0)
            graph.replay()
            graph.replay()
            found.append((out, torch.cuda.get_rng_state()))
        self.assertEqual(found[0][1], found[1][1])
        self.assertComputed(found[0][0], found[1][0], rtol=0, atol=0)

    def test_a_backward_op_has_the_line_of_its_forward_op(self):
        weight = rand(8).requires_grad_()

        def work():
            y = weight.sin()
            return torch.autograd.grad(y.exp().sum(), weight)

        line, (graph, _) = this_line() - 3, stepped(work)
        lines = {it.name: lines_in(it.stacks)[-1] for it in graph.steps()}
        self.assertEqual(lines["aten::cos"], line)

    @needs("triton")
    def test_a_triton_kernel_is_a_step_with_its_line_and_tensors(self):
        from graph_liveness_kernels import negate

        x = rand(2, 4).half()

        def work():
            y = torch.empty_like(x)
            negate[(1,)](x, y, SIZE=8)
            negate[(1,)](y, y, SIZE=8)
            return y.sin()

        line, (graph, _) = this_line() - 4, stepped(work)
        self.assertEqual(
            [
                (
                    it.name,
                    lines_in(it.stacks)[-1],
                    [(y.dtype, y.shape) for y in it.outputs],
                )
                for it in graph.steps()
            ],
            [
                ("negate", line, [(x.dtype, x.shape)] * 2),
                ("negate", line + 1, [(x.dtype, x.shape)]),
                ("aten::sin", line + 2, [(x.dtype, x.shape)]),
            ],
        )

    @needs("cuda.bindings")
    def test_host_functions_events_and_writes_run_once_and_in_order(self):
        import ctypes

        from cuda.bindings import driver

        x, calls = torch.zeros(8, dtype=torch.int32).cuda(), []
        seen = torch.zeros(8, dtype=torch.int32).pin_memory()
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
            lambda _: calls.append(ctypes.c_int.from_address(seen.data_ptr()).value)
        )
        event = checked(driver.cuEventCreate(0))

        def work():
            stream = torch.cuda.current_stream().cuda_stream
            checked(driver.cuStreamWriteValue32(stream, x.data_ptr(), 5, 0))
            checked(driver.cuEventRecordWithFlags(event, stream, 1))
            checked(driver.cuStreamWaitEvent(stream, event, 1))
            seen.copy_(x, non_blocking=True)
            ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(
                ctypes.c_void_p(stream), function, None
            )

        with self.assertWarnsRegex(UserWarning, "host function"):
            graph, _ = stepped(work, warmups=0)
        graph.replay()
        self.assertEqual((calls, causes(graph)), ([5], ["host-node"]))

    def test_a_kept_graph_and_its_raw_handle(self):
        if not hasattr(torch.cuda.CUDAGraph, "raw_cuda_graph"):
            self.skipTest("cannot keep a graph")
        graph, links = chain(graph=torch.cuda.CUDAGraph(keep_graph=True))
        self.assertEqual(sum(firsts(links)[3] for _ in graph.steps()), 1)
        links[0].copy_(filled(2))
        with self.assertWarnsRegex(UserWarning, "raw handle in use.*one piece"):
            graph.raw_cuda_graph_exec()
            self.assertEqual([it.name for it in graph.steps()], ["the graph"])
        self.assertEqual(firsts(links), [2] * 4)

    def test_a_graph_that_allocates_runs_in_one_piece(self):
        self.assertPrints(
            """
            from test_cuda_graph_liveness_stepping import *

            x = filled(4)
            graph, out = stepped(x.clone, "nan")
            print([it.name for it in graph.steps()], firsts([out]), causes(graph))
            """,
            "['the graph'] [4.0] ['unstepped']",
            PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync",
        )

    def test_a_slow_step_gets_company_but_keeps_its_place(self):
        side, (x, y, z) = torch.cuda.Stream(), map(filled, (1, 0, 0))
        # The simulated device's clock moves only with each call.
        cycles = 16 * 10**7 if SIMULATED else 2 * 10**9

        def work():
            side.wait_stream(torch.cuda.current_stream())
            torch.cuda._sleep(cycles)
            with torch.cuda.stream(side):
                y.copy_(x)
            torch.cuda.current_stream().wait_stream(side)
            z.copy_(y)

        graph, _ = stepped(work, warmups=0)
        with self.assertWarnsRegex(UserWarning, "ran-together"):
            seen = [(firsts([y, z]), len(it.outputs)) for it in graph.steps()]
        self.assertEqual(seen[:2], [([1, 0], 0)] * 2)
        self.assertEqual(firsts([z]), [1])

    @needs_values
    @needs("triton")
    def test_kernels_that_wait_for_one_another(self):
        from graph_liveness_kernels import wait_for_flag

        side, flags = torch.cuda.Stream(), torch.ones(2, dtype=torch.int32).cuda()
        first, second = flags.unbind()

        def work():
            side.wait_stream(torch.cuda.current_stream())
            wait_for_flag[(1,)](first)
            second.fill_(1)
            with torch.cuda.stream(side):
                first.fill_(1)
                wait_for_flag[(1,)](second)
            torch.cuda.current_stream().wait_stream(side)
            return flags * 2

        graph, out = stepped(work)
        with self.assertWarnsRegex(UserWarning, "ran-together"):
            for _ in range(3):
                flags.zero_(), out.zero_()
                graph.replay()
                self.assertEqual(out.tolist(), [2, 2])

    @needs("triton")
    def test_kernels_that_wait_for_the_program(self):
        from graph_liveness_kernels import wait_for_flag

        flag, x = torch.ones(1, dtype=torch.int32).pin_memory(), filled(3)

        def work():
            wait_for_flag[(1,)](flag)
            torch.cuda._sleep(10**13 * SIMULATED)
            return x.clone()

        graph, out = stepped(work, "nan")
        flag.zero_()
        with self.assertWarnsRegex(UserWarning, "ran-together"):
            work()
            graph.replay()
        flag.fill_(1)
        self.assertEqual(firsts([out]), [3])

    @needs("cuda.bindings")
    def test_noticing_a_launch_keeps_no_tensor_alive(self):
        launch, x = struct_kernel(1), rand(8)

        def work():
            y = x.clone()
            launch(y.data_ptr(), 8)
            address = y.data_ptr()
            del y
            return x.clone().data_ptr() == address

        graph, was_reused = stepped(work, warmups=0)
        self.assertTrue(was_reused)
        self.assertEqual([it.outputs[0].shape for it in graph.steps()], [(8,)] * 3)

    def test_nothing_outlives_the_capture_or_the_graph(self):
        graph, _ = chain(word="nan")
        self.assertIsNone(sys.getprofile())
        graph.replay()
        tracker = weakref.ref(graph._tracker)
        del graph
        gc.collect()
        self.assertIsNone(tracker())


@needs_cuda
@instantiate_parametrized_tests
class TestNans(LivenessTestCase):
    def found_by(self, action):
        with self.assertRaises(CUDAGraphInputError) as caught:
            action()
        (finding,) = caught.exception.findings
        self.assertEqual(finding.kind, "first-nan")
        self.assertEqual(
            str(caught.exception).split("\n")[0], "CUDA graph replay wrote a NaN."
        )
        return finding

    @parametrize(
        "dtype", [torch.float, torch.bfloat16, torch.cfloat, torch.float8_e5m2]
    )
    def test_rows_input_and_line_at_every_replay(self, dtype):
        model, values = nn.Module(), torch.zeros(6, 4)
        model.register_buffer("table", values.to(dtype).cuda())
        model.forward = lambda: model.table.clone().clone()
        line, (graph, out) = this_line() - 1, stepped(model, "nan")
        graph.replay()
        values[2:4] = math.nan
        model.table.copy_(values.to(dtype))
        layout = f"{str(dtype)[6:]}[6, 4]"
        for _ in range(2):
            finding = self.found_by(graph.replay)
            self.assertEqual(
                finding.problem,
                f"wrote NaN to 8 of 24 element(s). They are in rows 2 to 3 of {layout}. "
                f"An input already held NaN: src=`table` {layout}",
            )
        self.assertEqual(lines_in(finding.input.uses[0].stacks)[-1], line)
        self.assertEqual(
            out.cpu().view(torch.uint8), values.to(dtype).view(torch.uint8)
        )
        model.table.copy_(torch.zeros(6, 4).to(dtype))
        graph.replay()

    def test_infinities_and_unwritten_memory_are_no_finding(self):
        mask, cache = torch.tensor([math.inf, -math.inf]).cuda(), filled(math.nan)

        def work():
            cache[:2].copy_(mask)
            return mask.clone()

        graph, out = stepped(work, "nan")
        out.copy_(filled(math.nan, 2))
        graph.replay()
        self.assertEqual(out.cpu(), mask.cpu())

    def test_a_suppressed_op_excuses_those_that_pass_its_nan_on(self):
        x = filled(math.nan)

        def work():
            first = x.clone()
            return first.clone()

        line, (graph, _) = this_line() - 3, stepped(work, "nan")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "rules").write_text(f"[first-nan] source:{__file__}:{line}")
            graph_liveness.set_suppression_file(Path(folder, "rules"))
            self.addCleanup(graph_liveness.set_suppression_file, None)
            graph.replay()
        graph_liveness.set_suppression_file(None)
        self.found_by(graph.replay)

    def test_the_rest_is_searched_after_a_break(self):
        with mode("nan,warn"):
            x, y = filled(0), filled(math.nan)
            graph, _ = stepped(lambda: (x.clone(), y.clone()), False)
        with self.assertWarnsRegex(UserWarning, "wrote a NaN"):
            for _ in graph.steps():
                break

    def test_a_pinned_input_and_one_that_shares_an_address(self):
        host = torch.full((8,), math.nan).pin_memory()
        graph, _ = stepped(lambda: host.cuda(non_blocking=True), "nan")
        self.assertEqual(self.found_by(graph.replay).cause, "passed-on")
        if not SIMULATED:
            x = torch.tensor([[0.0], [math.nan]]).cuda()
            graph, _ = stepped(lambda: x[0] - x, "nan")
            self.assertEqual(self.found_by(graph.replay).cause, "passed-on")

    @needs("triton")
    def test_a_nan_that_a_kernel_may_have_written_again_is_a_gap(self):
        from graph_liveness_kernels import negate

        x, out = filled(math.nan), filled(math.nan)
        graph, _ = stepped(lambda: negate[(1,)](x, out, SIZE=8), "nan")
        with self.assertWarnsRegex(UserWarning, "negate.*NaN already.*unsearched"):
            graph.replay()

    def test_the_programs_settings_and_layouts_do_not_break_the_search(self):
        x = filled(math.nan)
        graph, _ = stepped(lambda: x.expand(3, 8).zero_(), "nan", warmups=0)
        self.addCleanup(torch.cuda.set_sync_debug_mode, 0)
        torch.cuda.set_sync_debug_mode("error")
        graph.replay()
        self.assertEqual(torch.cuda.get_sync_debug_mode(), 2)

    @needs_values
    @unittest.skipUnless(
        torch.backends.cuda.is_flash_attention_available(), "needs fused attention"
    )
    @parametrize("dtype", [torch.float, torch.half, torch.bfloat16, torch.double])
    def test_deterministic_mode_fills_new_memory_with_nan(self, dtype):
        x, q = rand(4, 8, dtype=dtype), rand(1, 2, 7, 64)

        def work():
            attention = nn.functional.scaled_dot_product_attention(q, q, q)
            return attention, x.t().contiguous().float().to(dtype), x.new_empty(8)

        with DeterministicGuard(True):
            graph, _ = stepped(work, "nan")
            graph.replay()
            x[1] = math.nan
            self.assertEqual(self.found_by(graph.replay).input.name, "aten::copy_")

    def test_warn_mode_warns_once_and_goes_on(self):
        with mode("nan,warn"):
            graph, links = chain(word=False)
        links[0].copy_(filled(math.nan))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            graph.replay()
            graph.replay()
        self.assertEqual([len(it.message.findings) for it in caught], [1])
        self.assertTrue(math.isnan(firsts(links)[3]))

    @needs_values
    def test_the_op_that_makes_it(self):
        x = torch.ones(4, 3, device="cuda")
        graph, _ = stepped(lambda: (x * 2).sub_(1).log_().sum(), "nan")
        graph.replay()
        x[1] = 0
        for _ in range(2):
            finding = self.found_by(graph.replay)
            self.assertEqual(
                (finding.input.name, finding.cause), ("aten::log_", "made")
            )
            self.assertRegex(finding.problem, "row 1 of .*No input held NaN")

    @needs_values
    def test_a_later_nan_is_found_behind_an_excused_one(self):
        x = -torch.ones(4, device="cuda")
        graph, _ = stepped(lambda: (x.log() + 1, x.sqrt()), "nan")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "rules").write_text("[first-nan] op:log")
            graph_liveness.set_suppression_file(Path(folder, "rules"))
            self.addCleanup(graph_liveness.set_suppression_file, None)
            self.assertEqual(self.found_by(graph.replay).input.name, "aten::sqrt")

    @needs_values
    @needs("triton")
    def test_a_compiled_kernel(self):
        x = torch.ones(4, 8, device="cuda", dtype=torch.bfloat16)
        compiled = torch.compile(lambda: (x - 0.5).log() @ x.t())
        graph, _ = stepped(compiled, "nan")
        graph.replay()
        x[3] = 0
        for _ in range(2):
            finding = self.found_by(graph.replay)
            self.assertRegex(finding.input.name, "^triton_")
            self.assertRegex(finding.problem, r"row 3 of bfloat16\[4, 8\]\. No input")

    @needs_values
    @needs("transformers")
    def test_the_middle_of_a_llama_layer(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
        config = LlamaConfig(**sizes, num_hidden_layers=3, num_attention_heads=4)
        model = LlamaForCausalLM(config).cuda().bfloat16().requires_grad_(False)
        ids, mask = torch.randint(256, (1, 8)).cuda(), torch.full((8, 8), -math.inf)
        mask = mask.triu(1)[None, None].cuda().bfloat16()
        forward = lambda: model(ids, mask, torch.arange(8, device="cuda")[None]).logits
        graph, _ = stepped(forward, "nan")
        graph.replay()
        model.model.layers[1].mlp.up_proj.weight[5, 0] = math.nan
        with self.assertRaisesRegex(
            CUDAGraphInputError,
            r"(?s)aten::mm wrote NaN to 8 of.*\[:, 5\].*"
            r"held NaN: mat2=`model.layers.1.mlp.up_proj.weight`.*self.up_proj\(x\)",
        ):
            graph.replay()


FAULT = """
from test_cuda_graph_liveness_stepping import *

model, x = nn.Embedding(8, 4).cuda(), rand(8)
rows = torch.zeros(2, dtype=torch.long).cuda()

def lookup():
    return model(rows).sin()

def clear():
    from graph_liveness_kernels import clear_each
    clear_each[(2,)](rows, SIZE=8)
    return x.sin()

rows.copy_(torch.tensor([{valid}] * 2))
graph, _ = stepped({work}, False)
graph.replay()
rows.copy_(torch.tensor([1 << 20] * 2))
if SIMULATED:
    sys.path.append(str(Path(sys.modules[stepped.__module__].__file__).parent / "simulated_cuda"))
    import simulated_faults
    simulated_faults.fault_in("{kernel}")
try:
    graph.replay()
except CUDAGraphInputError as error:
    print(error)
"""


@needs_cuda
class TestFaults(LivenessTestCase):
    def fault(self, setting, **program):
        """Returns the report and the finding, as the report file has it."""
        with tempfile.TemporaryDirectory() as folder:
            done = run_python(
                FAULT.format(**program),
                TORCH_CUDA_GRAPH_LIVENESS=setting,
                TORCH_CUDA_GRAPH_LIVENESS_REPORT=f"{folder}/report",
            )
            self.assertEqual(done.returncode, 0, done.stderr)
            (finding,) = graph_liveness.read_report_file(f"{folder}/report")
        self.assertEqual((finding.kind, finding.graph.number), ("cuda-fault", 1))
        self.assertNotIn("If it is meant", done.stdout)
        return done.stdout, finding

    def line_of(self, finding):
        frames = [
            it for it in finding.input.uses[0].stacks.python if "<string>" in it.file
        ]
        return FAULT.split("\n")[frames[-1].line - 1].strip()

    def test_an_index_out_of_bounds(self):
        for setting in ("step", "nan,strict,warn"):
            text, finding = self.fault(setting, valid=0, work="lookup", kernel="ndex")
            self.assertRegex(
                text,
                r"(?s)^CUDA graph replay faulted\.\nIn graph 1.*"
                r"\[cuda-fault\] aten::embedding failed with CUDA error: .*"
                r"Its inputs are weight=`weight` float32\[8, 4\], indices=int64\[2\]\.\n"
                r"  It writes float32\[2, 4\]\.\n  Used by aten::embedding, in kernel at::",
            )
            self.assertEqual(self.line_of(finding), "return model(rows).sin()")

    @needs("triton")
    def test_an_illegal_address_in_a_triton_kernel(self):
        program = {"valid": "x.data_ptr()", "work": "clear", "kernel": "clear_each"}
        text, finding = self.fault("step", **program)
        self.assertRegex(
            text,
            r"(?s)illegal memory access.*tensors are int64\[2\].*kernel clear_each",
        )
        self.assertEqual(self.line_of(finding), "clear_each[(2,)](rows, SIZE=8)")


@needs_cuda
class TestResults(LivenessTestCase):
    def problem(self, graph, reference, results):
        with self.assertRaises(CUDAGraphInputError) as caught:
            graph.check_results(reference, results)
        return caught.exception.findings[0].problem

    def test_the_op_that_wrote_it_and_the_first_that_differs(self):
        held = {"x": filled(1), "y": filled(5)}

        def work():
            other = held["y"].clone()
            first = held["x"].clone()
            return other, first.clone()

        line, (graph, out), old = this_line() - 3, stepped(work), held["x"]
        graph.check_results(work, out)
        held["x"] = filled(2)
        self.assertRegex(
            self.problem(graph, work, out),
            rf"element was written by step 3, aten::copy_, at \S+:{line + 1}\. "
            rf"The first op whose output differs is step 2, aten::copy_, at \S+:{line}\. "
            rf"The last that agrees is step 1, aten::copy_, at \S+:{line - 1}\. ",
        )
        self.assertEqual(out[1].cpu(), old.cpu())

    @needs("cuda.bindings")
    def test_a_launch_that_the_graph_lacks_lies_between_two_named_ops(self):
        from cuda.bindings import driver

        class Layer(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("out", filled(0))

            def forward(self, x):
                return self.out.copy_(x)

        class OnTheDefaultStream(torch.nn.Module):
            def forward(self, x):
                checked(driver.cuMemsetD8Async(x.data_ptr(), 0, x.nbytes, 0))
                return x

        model = torch.nn.Sequential(Layer(), OnTheDefaultStream(), Layer())
        x = filled(1)
        graph, out = stepped(lambda: model(x))
        self.assertRegex(
            self.problem(graph, lambda: model(x), out),
            r"differs is step 2, aten::copy_ on .*`2.out`.*"
            r"agrees is step 1, aten::copy_ on `0.out`.*that the graph lacks$",
        )

    def test_the_op_that_wrote_one_row_of_a_cache(self):
        cache, x = filled(0, 24), filled(1)

        def work():
            cache[:8].copy_(x)
            cache[8:16].copy_(x)
            cache[16:].copy_(x)

        line, (graph, _) = this_line() - 3, stepped(work, warmups=0)
        problem = self.problem(
            graph, lambda: ([cache[i : i + 8].copy_(x) for i in (0, 16)], ())[1], ()
        )
        self.assertRegex(problem, rf"written by step \d, aten::copy_, at \S+:{line}\b")

    @needs_values
    def test_the_op_that_wrote_one_column(self):
        out, x = rand(4, 2), rand(4)

        def work(first=x):
            out[:, 0].copy_(first)
            out[:, 1].copy_(x)

        line, (graph, _) = this_line() - 3, stepped(work)
        other = x + torch.tensor([0, 1, 0, 0]).cuda()
        problem = self.problem(graph, lambda: work(other), ())
        self.assertRegex(problem, rf"written by step \d, aten::copy_, at \S+:{line}\b")

    def test_where_the_reference_takes_another_branch(self):
        x, y = filled(1), filled(2, 16)
        graph, out = stepped(lambda: (x.clone(), y.clone())[1][:8])
        problem = self.problem(graph, lambda: x.clone().clone(), out)
        self.assertIn("The reference runs other ops from step 2, aten::copy_", problem)

    def test_unwritten_memory_differs_every_time(self):
        x = filled(1, 4)

        def work():
            scratch = torch.empty(8, device="cuda")
            scratch[:4].copy_(x)
            return scratch.clone()

        graph, out = stepped(work)
        graph.replay()
        luck = out.clone()
        for _ in range(2):
            self.assertRegex(
                self.problem(graph, lambda: luck.copy_(out), out),
                "differs in 4 of 8.*the replay left nan",
            )

    def test_an_input_that_the_capture_has_allocated_is_left_alone(self):
        x, held = filled(1), {}

        def work():
            held["x"], out = torch.empty(2, 8, device="cuda")
            return out.copy_(held["x"])

        graph, out = stepped(work)
        held["x"].copy_(x)
        graph.check_results(held["x"].clone, out)
        self.assertEqual(out.cpu(), x.cpu())


if __name__ == "__main__":
    run_tests()
