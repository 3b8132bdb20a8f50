"""Measures captures at a usual size and at ten times that, on a GPU, and prints the figures as JSON."""

from __future__ import annotations

import functools
import gc
import json
import statistics
import sys
from collections.abc import Callable

import triton
import triton.language as tl
import workloads
from measure_gpu import Bench, Capture, chosen_bench, floors, heap_bytes, plain, strict

import torch


GRAPHS = 200


@triton.jit
def negate(source: tl.tensor, target: tl.tensor):
    offsets = tl.arange(0, 64)
    tl.store(target + offsets, -tl.load(source + offsets))


def many_captures(
    bench: Bench,
    name: str,
    work: Callable[[torch.Tensor], object],
    new_input: Callable[[], torch.Tensor],
    how: Capture | None = None,
) -> None:
    """Each graph has a new input, and stays alive. The mean has the rare searches in it."""
    print(f"  capturing: {name}", file=sys.stderr)
    how, count = how or bench.checker, GRAPHS if bench.is_ours else 3
    torch.cuda.synchronize()
    with torch.cuda.stream(bench.stream):
        work(new_input())
    bench.capture(functools.partial(work, new_input()), how)
    alive, added, before = [], [], heap_bytes()
    for _ in range(count):
        step = functools.partial(work, new_input())
        base, checked = bench.capture(step, plain), bench.capture(step, how)
        added.append((checked.seconds - base.seconds) * 1e6)
        alive.append((step, checked))
    bench.figures |= {
        f"median {name}": statistics.median(added),
        f"mean {name}": statistics.mean(added),
        f"kib {name}": (heap_bytes() - before) / count / 1024,
    }


def pieces(bench: Bench, scale: int) -> None:
    model = workloads.large_model(1000 * scale, 100_000 * scale)
    new_input = functools.partial(torch.ones, 8, 64, device="cuda")
    if bench.is_ours:
        many_captures(bench, f"strict x{scale}", model[0], new_input, strict)
        caller = workloads.CallerOfFirstPiece(model)
        many_captures(bench, f"inside x{scale}", caller, new_input, strict)
        torch.cuda.graph_liveness.name_tensors(model)  # type: ignore[attr-defined]
    many_captures(bench, f"named x{scale}", model[0], new_input)


def triton_kernels(bench: Bench, scale: int, memory: str) -> None:
    heap: list[object] = [[] for _ in range(100_000 * scale)]
    out = torch.ones(64, device="cuda")
    where = {"pin_memory": True} if memory == "pinned" else {"device": "cuda"}
    many_captures(
        bench,
        f"{memory} x{scale}",
        lambda source: negate[(1,)](source, out),
        functools.partial(torch.ones, 64, **where),
    )
    del heap


def main() -> None:
    bench = chosen_bench()
    is_async = torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    if is_async:
        bench.allocation_cost("async allocation")
    elif bench.is_ours:
        bench.allocation_cost("allocation floor", floors().attach_empty_tracker)
        if not floors().tracker_saw_events():
            raise RuntimeError("The empty tracker saw no allocation.")
    for scale in (1, 10):
        gc.collect()
        triton_kernels(bench, scale, "async" if is_async else "pinned")
        if is_async:
            continue
        pieces(bench, scale)
        # PyTorch's tracker would take minutes.
        if bench.is_ours:
            work = workloads.one_input_many_nodes(100_000 * scale)
            bench.capture_cost(f"chain x{scale}", work, rounds=3 if scale == 1 else 1)
    print(json.dumps(bench.figures))


if __name__ == "__main__":
    main()
