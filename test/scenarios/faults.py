#!/usr/bin/env python3
"""Small programs that the checker gets wrong. Each asserts the right outcome. Usage: faults.py [REGEX]

They need no computed value, so they run on the simulated device too.
"""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import traceback
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda.bindings import driver, nvrtc
from pairs import capture, driver_call, vec

import torch
from torch import nn
from torch.cuda import graph_liveness as liveness
from torch.testing._internal.two_tensor import TwoTensor


def kinds(call, *args):
    """The kinds of finding that the call raises."""
    try:
        call(*args)
    except torch.cuda.CUDAGraphInputError as error:
        return {finding.kind for finding in error.findings}
    return set()


def strict_capture(step, **options):
    liveness.set_mode("strict")
    return capture(step, **options)


@contextlib.contextmanager
def at_call(number, action):
    """Runs the action as a signal handler might: at that call of a Python function of the checker's."""
    calls, fired = itertools.count(), []

    def hook(frame, event, _):
        name = frame.f_code.co_name
        if (
            event == "call"
            and "graph_liveness" in frame.f_code.co_filename
            and name != "__del__"
            and next(calls) == number
        ):
            fired.append(name)
            action()

    sys.setprofile(hook)
    try:
        yield fired
    finally:
        sys.setprofile(None)


def interrupted_replays(error):
    def interrupt():
        raise error

    for number in range(0, 400, 3):
        model, x = nn.Dropout(), vec()
        graph, _ = strict_capture(lambda: model(x))
        model.eval()
        with contextlib.suppress(error), at_call(number, interrupt) as fired:
            kinds(graph.replay)
            assert not fired, f"it was swallowed in {fired[0]}"
        assert kinds(graph.replay), "the stale graph was launched"


def case_ctrl_c_reaches_the_program():
    interrupted_replays(KeyboardInterrupt)


def case_a_signal_handler_checks_all_graphs():
    for number in range(0, 200, 3):
        model, x = nn.Dropout(), vec()
        graph, _ = strict_capture(lambda: model(x))
        model.eval()
        with at_call(number, lambda: kinds(liveness.check_all)):
            assert kinds(graph.replay)


def case_comparing_at_every_step_stays_flat():
    x = vec()
    graph, _ = capture(x.sin)
    use = lambda: (
        sys.getrefcount(True),
        int(Path("/proc/self/statm").read_text().split()[1]) * 4096,
    )
    before, after = (
        [graph.check_against(x.sin) for _ in range(calls)] and use()
        for calls in (100, 500)
    )
    assert after[0] > before[0] - 100, "True loses references, and Python will abort"
    assert after[1] - before[1] < 4 << 20, f"{after[1] - before[1] >> 20} MiB more"


def case_comparing_keeps_a_stored_result():
    x, runner = vec(), types.SimpleNamespace()
    step = lambda: setattr(runner, "out", x * 2)
    graph, _ = capture(step)
    address = runner.out.data_ptr()
    graph.check_against(step)
    assert runner.out.data_ptr() == address, (
        "no replay fills the stored result any more"
    )


def case_comparing_leaves_no_optimizer_state():
    model, x = nn.Sequential(nn.PReLU().requires_grad_(False), nn.PReLU()).cuda(), vec()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    step = lambda: (optimizer.zero_grad(), model(x).sum().backward(), optimizer.step())
    graph, _ = capture(step)
    model[0].requires_grad_(True)
    assert kinds(graph.check_against, step)
    assert not optimizer.state.get(model[0].weight), (
        "Adam keeps moments that no kernel has written"
    )


def case_comparing_uses_the_grad_mode_of_the_capture():
    model, x = (
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).cuda().eval(),
        torch.ones(2, 4, 16, device="cuda"),
    )
    with torch.no_grad():
        graph, _ = capture(lambda: model(x))
    assert not kinds(graph.check_against, lambda: model(x))


def struct_kernel():
    """launch(source, target, filler), whose struct has three unused bytes beside a float."""

    class Arguments(ctypes.Structure):
        _fields_ = [(name, ctypes.c_void_p) for name in "ab"] + [
            ("on_and_unused", ctypes.c_uint32),
            ("k", ctypes.c_float),
        ]

    torch.cuda.synchronize()
    source = b'struct A { float *a, *b; bool on; float k; }; extern "C" __global__ void f(A p) { *p.b = p.on ? p.k * *p.a : 0; }'
    program = driver_call(nvrtc.nvrtcCreateProgram, source, b"f.cu", 0, [], [])
    driver_call(
        nvrtc.nvrtcCompileProgram,
        program,
        1,
        [b"--gpu-architecture=sm_%d%d" % torch.cuda.get_device_capability()],
    )
    cubin = b" " * driver_call(nvrtc.nvrtcGetCUBINSize, program)
    driver_call(nvrtc.nvrtcGetCUBIN, program, cubin)
    kernel = driver_call(
        driver.cuModuleGetFunction, driver_call(driver.cuModuleLoadData, cubin), b"f"
    )

    def launch(source, target, filler=0):
        arguments = (Arguments(source, target, filler << 8 | 1, 2.0),), (None,)
        driver_call(
            driver.cuLaunchKernel,
            kernel,
            1,
            1,
            1,
            1,
            1,
            1,
            0,
            torch.cuda.current_stream().cuda_stream,
            arguments,
            0,
        )

    return launch


def case_unused_bytes_of_a_struct_are_no_difference():
    launch, x, y, filler = (
        struct_kernel(),
        vec(),
        vec(),
        itertools.count(0x123456, 0x10101),
    )
    step = lambda: launch(x.data_ptr(), y.data_ptr(), next(filler))
    graph, _ = capture(step)
    assert not kinds(graph.check_against, step)


def case_foreign_memory_in_a_struct_is_a_gap():
    launch, y = struct_kernel(), vec()
    theirs = int(driver_call(driver.cuMemAlloc, 1 << 20))
    graph, _ = capture(lambda: launch(theirs + 512, y.data_ptr()))
    assert [gap.cause for gap in graph.coverage_gaps()] == ["unowned-memory"]


def conditional_bodies(kind, count):
    """Captures one conditional node, frees the input of its last body, and returns the graph."""
    tensors, x, stream = [vec() for _ in range(count)], vec(), torch.cuda.Stream()

    def step():
        x.neg_()
        main = torch.cuda.current_stream().cuda_stream
        _, _, _, graph, frontier, *_ = driver.cuStreamGetCaptureInfo(main)
        options, context = (
            driver.CUgraphNodeParams(),
            driver_call(driver.cuCtxGetCurrent),
        )
        options.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        options.conditional.handle = driver_call(
            driver.cuGraphConditionalHandleCreate, graph, context, 1, 1
        )
        options.conditional.type = getattr(
            driver.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}"
        )
        options.conditional.size, options.conditional.ctx = count, context
        node = driver_call(
            driver.cuGraphAddNode, graph, frontier, None, len(frontier), options
        )
        driver_call(driver.cuStreamUpdateCaptureDependencies, main, [node], None, 1, 1)
        for index, tensor in enumerate(tensors):
            body, relaxed = (
                options.conditional.phGraph_out[index],
                driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
            )
            driver_call(
                driver.cuStreamBeginCaptureToGraph,
                stream.cuda_stream,
                body,
                None,
                None,
                0,
                relaxed,
            )
            with torch.cuda.stream(stream):
                tensor.neg_()
            driver_call(driver.cuStreamEndCapture, stream.cuda_stream)

    graph, _ = capture(step, warm_ups=0)
    graph.kept = x, tensors[:-1]
    tensors.clear()
    return graph


def case_the_else_branch_is_checked():
    assert kinds(conditional_bodies("IF", 2).replay) == {"dead-input"}


def case_a_handle_for_raw_launches_is_a_gap():
    x = vec()
    graph, _ = capture(x.sin)
    graph.raw_cuda_graph_exec()
    assert graph.coverage_gaps()


def case_a_suppression_ends_with_its_rule():
    x = vec()
    graph, _ = capture(x.sin)
    x.untyped_storage().resize_(0)
    with tempfile.NamedTemporaryFile("w") as rules:
        print("[dead-input]", file=rules, flush=True)
        liveness.set_suppression_file(rules.name)
        graph.replay()
    liveness.set_suppression_file(None)
    assert kinds(graph.replay) == {"dead-input"}


def case_two_threads_file_a_finding_once():
    with tempfile.NamedTemporaryFile() as report, ThreadPoolExecutor(2) as pool:
        liveness.set_report_file(report.name)
        for _ in range(50):
            x, start = vec(), threading.Barrier(2)
            graph, _ = capture(x.sin)
            x.untyped_storage().resize_(0)
            list(
                pool.map(lambda _: (start.wait(), kinds(graph.check_inputs)), range(2))
            )
        assert len(liveness.read_report_file(report.name)) == 50


def case_logging_the_rate_keeps_its_guard():
    weight, log = nn.Parameter(vec()), {}
    weight.grad, optimizer = vec(), torch.optim.SGD([weight], 0.1)

    def step():
        log["lr"] = optimizer.param_groups[0]["lr"]
        optimizer.step()

    graph, _ = strict_capture(step)
    optimizer.param_groups[0]["lr"] = 1.0
    assert kinds(graph.replay) == {"changed-hyperparameter"}


def case_a_step_with_no_source_sets_its_own_mode():
    program = {"model": nn.Dropout(), "x": vec()}
    exec("def step():\n    model.eval()\n    return model(x) * 2", program)
    graph, _ = strict_capture(program["step"])
    program["model"].train()
    assert not kinds(graph.replay)


def case_a_decorated_forward_is_guarded():
    def timed(function):
        return lambda *args: function(*args)

    class Noisy(nn.Module):
        @timed
        def forward(self, x):
            return nn.functional.dropout(x, 0.5, self.training)

    model, x = Noisy(), vec()
    graph, _ = strict_capture(lambda: model(x))
    model.eval()
    assert kinds(graph.replay) == {"changed-training-flag"}


def case_a_weight_of_a_tensor_subclass_is_rebound():
    """Quantized weights are such wrappers of inner tensors."""

    class Scale(nn.Module):
        def forward(self, x):
            return x * self.weight

    model, x = Scale(), vec()
    model.weight = old = nn.Parameter(TwoTensor(vec(), vec()), requires_grad=False)
    graph, _ = strict_capture(lambda: model(x))
    model.weight = nn.Parameter(TwoTensor(vec(2.0), vec(2.0)), requires_grad=False)
    assert kinds(graph.replay) == {"rebound-parameter"} and old is not model.weight


def case_an_optimizer_counts_its_steps_on_the_host():
    class Averaging(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            (group,) = self.param_groups
            group["step"] = group.get("step", 0) + 1
            weight.add_(weight.grad, alpha=-1 / group["step"])

    weight = nn.Parameter(vec())
    weight.grad, optimizer = vec(), Averaging([weight], {})
    graph, _ = strict_capture(optimizer.step)
    assert kinds(graph.replay) | kinds(graph.replay), "each replay is the same step"


def _run(case, sender):
    warnings.simplefilter("ignore")
    try:
        sender.send(case() or "")
    except Exception as error:
        sender.send(
            (
                str(error) or traceback.extract_tb(error.__traceback__)[-1].line
            ).splitlines()[0][:120]
        )


def main(names):
    """Runs each case in a process of its own."""
    multiprocessing.set_forkserver_preload(["torch"])
    context, starting = multiprocessing.get_context("forkserver"), threading.Lock()

    def failure(case):
        with starting:
            results, sender = context.Pipe(duplex=False)
            (child := context.Process(target=_run, args=(case, sender))).start()
            sender.close()
        try:
            return results.recv() if results.poll(60) else "it hung"
        except EOFError:
            return "it crashed"
        finally:
            child.kill()

    cases = {
        name: case
        for name, case in names.items()
        if name.startswith("case_") and re.search("".join(sys.argv[1:]), name)
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = [
            f"WRONG {name}: {why}"
            for name, why in zip(cases, pool.map(failure, cases.values()))
            if why
        ]
    print(*failures, f"right on {len(cases) - len(failures)} of {len(cases)}", sep="\n")
    sys.exit(bool(failures) or not cases)


if __name__ == "__main__":
    main(globals())
