"""Measures what the add-on costs while nothing is checked, and prints the figures as JSON.

Run it with TORCH_DEVICE_BACKEND_AUTOLOAD=0. The add-on cannot be unloaded and the host's speed drifts, so forks of this
process, with and without it, take short turns on one core. Loading also rearranges the heap, which the control group
does not show: docs/performance.md says how far that alone can move the ratio.
"""

from __future__ import annotations

import json
import multiprocessing
import operator
import os
import statistics
import time
import timeit
from multiprocessing.connection import Connection

import torch


PROCESSES_PER_GROUP = 5
TURNS = 300


def load_addon() -> float:
    """Returns the milliseconds that it took."""
    start = time.perf_counter()
    __import__("torch_graph_liveness").install()
    return (time.perf_counter() - start) * 1e3


def take_turns(pipe: Connection, with_addon: bool, core: int) -> None:
    if with_addon:
        load_addon()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    x, y = torch.ones(8, device=device), torch.ones(8, device=device)
    timer = timeit.Timer(lambda: y.copy_(x + x))
    timer.timeit(1000)
    os.sched_setaffinity(0, {core})
    while pipe.recv():
        # The first repeats refill the caches.
        took = statistics.median(timer.repeat(repeat=7, number=20))
        torch.get_device_module(device).synchronize()
        pipe.send(took)


def start_process(with_addon: bool) -> Connection:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    context.Process(
        target=take_turns,
        args=(theirs, with_addon, max(os.sched_getaffinity(0))),
        daemon=True,
    ).start()
    theirs.close()
    return ours


def time_turn(pipe: Connection) -> float:
    pipe.send(True)
    return float(pipe.recv())


def time_import() -> float:
    # Not in a fork, which would pay for copying each page that it writes.
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        return fresh.apply(load_addon)


def main() -> None:
    import_milliseconds = statistics.median(
        time_import() for _ in range(PROCESSES_PER_GROUP)
    )
    pipes = [
        start_process(with_addon)
        for with_addon in [False, True, False] * PROCESSES_PER_GROUP
    ]
    turns = [list(map(time_turn, pipes)) for _ in range(TURNS)]
    stock, addon, control = (
        [statistics.median(turn[group::3]) for turn in turns] for group in range(3)
    )
    figures = {
        "import": import_milliseconds,
        "eager": statistics.median(map(operator.truediv, addon, stock)),
        "eager noise": statistics.median(map(operator.truediv, control, stock)),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
