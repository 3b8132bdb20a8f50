# Owner(s): ["module: cuda graphs"]

"""Sweeps the OpInfo database: freeing an input that decides an op's result must raise, and nothing else may.

    PYTORCH_TEST_WITH_SLOW=1 ./build.sh test test/gpu

Whether an input decides the result is found on an unchecked graph, by changing the input and replaying. A failed
capture or a device assert ruins a process, so ops run in workers, which are replaced as needed.

    LIVENESS_SWEEP_OPS       a regular expression; sweep only the ops whose names contain a match
    LIVENESS_SWEEP_WORKERS   the number of workers (default: one for each CPU, at most 12)
    LIVENESS_SWEEP_REPORT    a JSON file to write the result of every op to
"""

import dataclasses
import itertools
import json
import math
import multiprocessing
import os
import re
import time
import warnings
from multiprocessing.connection import wait
from pathlib import Path

from graph_liveness_regression_utils import captured
from graph_liveness_utils import free, needs_cuda, needs_values, tensors_in

import torch
from torch.testing._internal.common_utils import run_tests, slowTest, TestCase
from torch.utils._pytree import tree_map


DEVICE = "cuda"
START_TIMEOUT_S = 180
STAGE_TIMEOUT_S = 45
# Their kernels assert that these inputs are probabilities.
TAKES_PROBABILITIES = {"bernoulli", "multinomial", "nn.functional.binary_cross_entropy"}
# Their kernels assert on the sum of an integer or bool input.
TAKES_COUNTS = {"masked_scatter", "repeat_interleave", "_segment_reduce.lengths"}


@dataclasses.dataclass
class OpResult:
    name: str
    captured_samples: int = 0
    caught: int = 0
    undecided_alarms: int = 0
    missed: list[str] = dataclasses.field(default_factory=list)
    false_alarms: list[str] = dataclasses.field(default_factory=list)
    # Failures of a sample that works with checking off.
    checker_errors: list[str] = dataclasses.field(default_factory=list)
    other_errors: list[str] = dataclasses.field(default_factory=list)
    checking: bool = False
    finished: bool = False
    ruined_worker: bool = False

    def add_error(self, text):
        (self.checker_errors if self.checking else self.other_errors).append(text)


def variations(values, op_name):
    """Yield other values that the op accepts wherever it accepts ``values``, the mildest first."""
    if values.is_floating_point() or values.is_complex():
        wide = values.to(torch.complex128 if values.is_complex() else torch.float64)
        yield wide / 2 + 0.25
        yield wide.flatten().flip(0).view(wide.shape)
        if op_name not in TAKES_PROBABILITIES:
            yield from (-wide, torch.zeros_like(wide), torch.full_like(wide, 100))
        # Only isnan and its kin need these, and an op that loops up to its input would never finish.
        if op_name.startswith("is"):
            yield from (
                torch.full_like(wide, value)
                for value in (-math.inf, math.inf, math.nan)
            )
    elif op_name in TAKES_COUNTS:
        yield values.flip(-1)
    elif values.dtype == torch.bool:
        yield ~values
    else:
        # Lowering values without reordering them keeps indices in range, offsets sorted and pivots above zero.
        wide = values.long()
        yield wide.clamp(max=wide.min())
        yield wide.clamp(max=1)


def on_host(tensor):
    dense = tensor.detach().to_dense().cpu()
    return dense.to(
        torch.complex128 if dense.is_complex() else torch.float64, copy=True
    )


def close(first, second):
    # Atomics may reorder sums from one replay to the next.
    return all(
        torch.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True)
        for a, b in zip(first, second)
    )


def is_input(value):
    return (
        isinstance(value, torch.Tensor)
        and value.device.type == DEVICE
        and value.layout == torch.strided
        and value.numel() > 0
    )


class Call:
    """A sample whose inputs each have an allocation of their own."""

    def __init__(self, op, sample):
        self.op = op
        self.inputs = []
        self.args, self.kwargs = tree_map(
            self._own, ((sample.input, *sample.args), dict(sample.kwargs))
        )

    def _own(self, value):
        if not is_input(value):
            return value
        value = value.detach().resolve_conj().resolve_neg()
        storage = value.untyped_storage().clone()
        own = value.new_empty(0).set_(
            storage, value.storage_offset(), value.shape, value.stride()
        )
        # An alias that in-place ops cannot reshape, and that can be written to even if the input is expanded.
        sizes = [size if stride else 1 for size, stride in zip(own.shape, own.stride())]
        self.inputs.append(own.as_strided(sizes, own.stride()))
        return own

    def __call__(self):
        return self.op(*self.args, **self.kwargs)


def find_deciding_inputs(call, op_name):
    """Return the positions of the inputs that a replay of ``call`` writes, or whose values change its result."""
    initial = [tensor.clone() for tensor in call.inputs]
    with captured(call, checked=False) as (graph, result):

        def replay(position, values):
            for tensor, start in zip(call.inputs, initial):
                tensor.copy_(start)
            target = call.inputs[position].copy_(values)
            before = on_host(target)
            torch.cuda.manual_seed(0)
            graph.replay()
            # A view of the input follows it without the graph's help.
            results = [
                t
                for t in tensors_in((result, call.inputs))
                if not torch._C._is_alias_of(t, target)
            ]
            return [on_host(tensor) for tensor in results], not close(
                [before], [on_host(target)]
            )

        def decides(position):
            baseline, written = replay(position, initial[position])
            if written:
                return True
            for values in variations(initial[position].cpu(), op_name):
                outcome, written = replay(position, values)
                if written:
                    return True
                if not close(outcome, baseline):
                    # A result that does not come back is noise, such as uninitialized memory.
                    return close(replay(position, initial[position])[0], baseline)
            return False

        return {position for position in range(len(call.inputs)) if decides(position)}


def alarms_when_freed(call, position):
    with captured(call, checked=True) as (graph, _):
        graph.check_inputs()
        graph.replay()
        torch.cuda.synchronize()
        if position is None:
            return False
        free(call.inputs[position])
        try:
            graph.check_inputs()
        except torch.cuda.CUDAGraphInputError:
            return True
        return False


def pick_samples(op):
    """The sample with the most inputs, and the first, middle and last of those that have any."""
    supported = op.supported_dtypes(DEVICE)
    if not supported:
        raise NotImplementedError(f"no dtype is supported on {DEVICE}")
    dtype = (
        torch.float32
        if torch.float32 in supported
        else min(supported, key=lambda d: (d != torch.int64, str(d)))
    )
    samples = list(itertools.islice(op.sample_inputs(DEVICE, dtype), 48))
    counts = [
        sum(map(is_input, tensors_in((s.input, s.args, s.kwargs)))) for s in samples
    ]
    usable = [i for i, count in enumerate(counts) if count] or range(len(samples))
    if not usable:
        raise NotImplementedError("no samples")
    picks = {
        max(usable, key=counts.__getitem__),
        usable[0],
        usable[len(usable) // 2],
        usable[-1],
    }
    return {i: samples[i] for i in sorted(picks)}


def sweep_sample(op, number, sample, result, report):
    result.checking = False
    report()
    call = Call(op, sample)
    deciding = find_deciding_inputs(call, result.name)
    result.captured_samples += 1
    result.checking = True
    report()
    # An alarm stays raised, so each input gets a graph of its own.
    for position in range(len(call.inputs)) or [None]:
        try:
            alarmed = alarms_when_freed(Call(op, sample), position)
        except torch.cuda.CUDAGraphInputError as error:
            result.false_alarms.append(f"sample {number}: {str(error)[:2000]}")
            return
        if position not in deciding:
            result.undecided_alarms += alarmed
        elif alarmed:
            result.caught += 1
        else:
            result.missed.append(f"sample {number}, input {position}")


def is_ruined():
    """Whether a sticky error, or a capture that failed to end, has made this process unusable."""
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.rand(1, device=DEVICE)
    except RuntimeError:
        return True
    return torch.cuda.current_stream() != torch.cuda.default_stream()


def sweep_op(op, result, report):
    def attempt(label, action, *args):
        try:
            return action(*args)
        except (
            Exception
        ) as error:  # Any op may refuse a sample or a capture, in any way.
            result.add_error(f"{label}: {type(error).__name__}: {str(error)[:300]}")
            result.ruined_worker = "CUDA error" in str(error) or is_ruined()
            return None

    torch.manual_seed(0)
    for number, sample in (attempt("samples", pick_samples, op) or {}).items():
        attempt(f"sample {number}", sweep_sample, op, number, sample, result, report)
        if result.ruined_worker:
            break
    result.finished = True
    report()


def serve(pipe):
    """A worker: sends the names of all ops, then sweeps those it is sent, reporting before each stage."""
    from torch.testing._internal import common_methods_invocations as database

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Random ops are wrapped to reseed on every call, which a capture forbids.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    ops = {
        ".".join(filter(None, (op.name, op.variant_test_name))): op
        for op in database.op_db
    }
    torch.cuda.init()
    pipe.send(list(ops))
    while True:
        result = OpResult(pipe.recv())
        sweep_op(ops[result.name], result, lambda result=result: pipe.send(result))


class Worker:
    def __init__(self, target):
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=target, args=(far_end,), daemon=True)
        self.process.start()
        far_end.close()
        self.result = None
        self.deadline = time.monotonic() + START_TIMEOUT_S

    def begin(self, name):
        self.result = OpResult(name)
        self.deadline = time.monotonic() + STAGE_TIMEOUT_S
        self.pipe.send(name)

    def receive(self):
        """Return the next message, or None if none has come. A crash or a hang finishes the current op."""
        try:
            if self.pipe.poll():
                self.deadline = time.monotonic() + STAGE_TIMEOUT_S
                return self.pipe.recv()
            if time.monotonic() < self.deadline:
                return None
            fate = "hung"
        except (EOFError, ConnectionError):
            fate = "crashed"
        if self.result is None:
            raise RuntimeError(f"a worker {fate} while it was starting")
        self.result.add_error(f"the worker {fate}")
        self.result.finished = self.result.ruined_worker = True
        return self.result

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def sweep(target, worker_count, pattern=""):
    """Yield the result of each op whose name matches, from workers that run ``target``."""
    workers, waiting = [Worker(target) for _ in range(worker_count)], None
    try:
        while workers:
            wait([worker.pipe for worker in workers], timeout=1)
            for worker in list(workers):
                message = worker.receive()
                if message is None:
                    continue
                if isinstance(message, OpResult):
                    worker.result = message
                    if not message.finished:
                        continue
                    yield message
                elif waiting is None:
                    waiting = [name for name in message if re.search(pattern, name)]
                if waiting and not (worker.result and worker.result.ruined_worker):
                    worker.begin(waiting.pop())
                    continue
                worker.stop()
                workers.remove(worker)
                if waiting:
                    workers.append(Worker(target))
    finally:
        for worker in workers:
            worker.stop()


def count(results):
    caught, missed = sum(r.caught for r in results), sum(len(r.missed) for r in results)
    return {
        "ops swept": len(results),
        "ops capturable": sum(r.captured_samples > 0 for r in results),
        "ops with a deciding input": sum(bool(r.caught or r.missed) for r in results),
        "samples captured": sum(r.captured_samples for r in results),
        "deciding inputs": caught + missed,
        "caught": caught,
        "missed": missed,
        "false alarms": sum(len(r.false_alarms) for r in results),
        "inputs that alarm without being shown to decide": sum(
            r.undecided_alarms for r in results
        ),
        "samples that fail only when checked": sum(
            len(r.checker_errors) for r in results
        ),
        "workers lost": sum(r.ruined_worker for r in results),
    }


def list_faults(results):
    return [
        f"{label} {result.name}: {text}"
        for result in sorted(results, key=lambda result: result.name)
        for label, texts in [
            ("MISSED", result.missed),
            ("FALSE ALARM", result.false_alarms),
            ("FAILS WHEN CHECKED", result.checker_errors),
        ]
        for text in texts
    ]


def serve_with_crashes(pipe):
    pipe.send(["fine", "crashes checked", "also fine", "crashes unchecked"])
    while True:
        name = pipe.recv()
        pipe.send(
            OpResult(name, checking=name == "crashes checked", finished="fine" in name)
        )
        if "crashes" in name:
            os._exit(1)


class TestSweepMachinery(TestCase):
    def test_variations_keep_indices_valid(self):
        offsets = torch.tensor([1, 3, 3, 8])
        changed = list(variations(offsets, "take"))
        self.assertTrue(changed)
        for values in changed:
            self.assertNotEqual(values, offsets)
            self.assertTrue(((values >= 1) & (values <= 8)).all())
            self.assertEqual(values, values.sort().values)

    def test_variations_keep_probabilities_and_sums(self):
        self.assertTrue(
            all(
                0 <= v.min() <= v.max() <= 1
                for v in variations(torch.tensor([0.0, 1.0]), "bernoulli")
            )
        )
        self.assertEqual(
            [
                v.tolist()
                for v in variations(torch.tensor([1, 2, 4]), "repeat_interleave")
            ],
            [[4, 2, 1]],
        )

    def test_crashed_workers_are_replaced_and_blamed_by_stage(self):
        results = list(sweep(serve_with_crashes, 1))
        self.assertEqual(
            (count(results)["ops swept"], count(results)["workers lost"]), (4, 2)
        )
        self.assertEqual(
            list_faults(results),
            ["FAILS WHEN CHECKED crashes checked: the worker crashed"],
        )


@needs_cuda
@needs_values
class TestOpInfoSweep(TestCase):
    def test_deciding_inputs(self):
        from torch.testing._internal.opinfo.core import SampleInput

        def deciding(op):
            sample = SampleInput(
                torch.rand(4, device=DEVICE), torch.rand(4, device=DEVICE)
            )
            return find_deciding_inputs(Call(op, sample), "")

        self.assertEqual(deciding(torch.add), {0, 1})
        self.assertEqual(deciding(lambda x, y: x + torch.rand_like(y)), {0})
        self.assertEqual(deciding(lambda x, y: (x.view(2, 2), y.zero_())), {1})

    @slowTest
    def test_every_op(self):
        pattern = os.environ.get("LIVENESS_SWEEP_OPS", "")
        worker_count = int(
            os.environ.get("LIVENESS_SWEEP_WORKERS", min(os.cpu_count(), 12))
        )
        results = []
        try:
            results.extend(sweep(serve, worker_count, pattern))
        finally:
            counts, faults = count(results), list_faults(results)
            print(
                "",
                *(f"{value:6} {label}" for label, value in counts.items()),
                *faults,
                sep="\n",
                flush=True,
            )
            if path := os.environ.get("LIVENESS_SWEEP_REPORT"):
                Path(path).write_text(
                    json.dumps(
                        [dataclasses.asdict(result) for result in results], indent=1
                    )
                )
        self.assertEqual(len(faults), 0, "see the faults printed above")
        # A broken harness would find nothing to capture, and so no faults.
        self.assertGreater(
            counts["ops with a deciding input"],
            0 if pattern else counts["ops swept"] // 2,
        )


if __name__ == "__main__":
    run_tests()
