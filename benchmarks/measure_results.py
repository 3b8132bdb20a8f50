"""Times `check_results` on a GPU: python benchmarks/measure_results.py [CACHE_GB...]"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable

from workloads import llama_forward, resnet_step, Work

import torch


def seconds(work: Callable[[], object], times: int) -> float:
    found = []
    for _ in range(times):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        found.append(time.perf_counter() - start)
    return statistics.median(found)


def measure(name: str, step: Work, times: int) -> None:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        seconds(step, 2)
    with torch.cuda.graph(graph, stream=stream, check_input_liveness=True):
        results = step()
    replay, eager = seconds(graph.replay, 5), seconds(step, 5)
    check = seconds(lambda: graph.check_results(step, results), times)
    print(
        f"{name}: replay {replay * 1e3:.2f} ms, eager {eager * 1e3:.2f} ms, "
        f"check_results {check:.3f} s (median of {times})",
        flush=True,
    )


def cache_step(gigabytes: float) -> Work:
    """Each step adds to 256 rows that lie all over the cache."""
    count = int(gigabytes * 1e9) // 2048
    cache = torch.zeros(count, 1024, dtype=torch.bfloat16, device="cuda")
    rows = torch.arange(256, device="cuda") * (count // 256)
    values = torch.randn(256, 1024, device="cuda").bfloat16()
    return lambda: cache.index_add_(0, rows, values)[rows]


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), torch.__version__)
    measure("Llama forward pass", llama_forward(), 5)
    measure("ResNet-50 training step", resnet_step(), 5)
    for size in map(float, sys.argv[1:]):
        torch.cuda.empty_cache()
        measure(f"cache of {size:g} GB", cache_step(size), 2)
