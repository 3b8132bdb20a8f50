"""Measures one checker on a GPU, beside unchecked runs in the same process, and prints the figures as JSON."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import operator
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import upstream
import workloads
from workloads import Work

import torch


Capture = Callable[[Any, Any], contextlib.AbstractContextManager[Work]]
Figures = dict[str, float]
ROUNDS = 40
# The ways of op_observers.cpp.
OBSERVERS = ("floor", "boxed floor", "key floor", "through key")


class Captured(NamedTuple):
    seconds: float
    graph: torch.cuda.CUDAGraph
    replay: Work


@contextlib.contextmanager
def plain(graph: Any, stream: Any, **options: Any) -> Iterator[Work]:
    """Each way to capture yields the way to replay."""
    with torch.cuda.graph(graph, stream=stream, **options):
        yield graph.replay


def ours(graph: Any, stream: Any) -> contextlib.AbstractContextManager[Work]:
    return plain(graph, stream, check_input_liveness=True)


def strict(graph: Any, stream: Any) -> contextlib.AbstractContextManager[Work]:
    return plain(graph, stream, check_input_liveness="strict")


@functools.cache
def floors() -> ctypes.CDLL:
    """`./build.sh bench` builds it."""
    return ctypes.CDLL(os.environ["LIVENESS_FLOORS"])


@contextlib.contextmanager
def observed(graph: Any, stream: Any, way: int, checker: Capture) -> Iterator[Work]:
    name = OBSERVERS[way]
    with (plain if "floor" in name else checker)(graph, stream) as replay:
        floors().add_observer(way)
        yield replay
        if not floors().remove_observer():
            raise RuntimeError(f"The observer '{name}' saw no op.")


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def heap_bytes() -> int:
    class Statistics(ctypes.Structure):
        _fields_ = [("values", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Statistics
    values = mallinfo().values
    return int(values[4] + values[7])  # hblkhd and uordblks


class Bench:
    def __init__(self, checker: Capture, is_ours: bool) -> None:
        self.checker, self.is_ours, self.stream = checker, is_ours, torch.cuda.Stream()
        self.figures: Figures = {}

    def capture(self, work: Work, how: Capture) -> Captured:
        torch.cuda.empty_cache()
        graph: Any = torch.cuda.CUDAGraph()
        start = time.perf_counter()
        with how(graph, self.stream) as replay:
            work()
        return Captured(time.perf_counter() - start, graph, replay)

    def capture_cost(
        self,
        name: str,
        work: Work,
        rounds: int = ROUNDS,
        with_floor: bool = False,
        how: Capture | None = None,
    ) -> None:
        print(f"  capturing: {name}", file=sys.stderr)
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            work()
        ways: list[Capture] = [plain, how or self.checker]
        if with_floor and self.is_ours:
            ways += [
                functools.partial(observed, way=i, checker=ways[1])
                for i in range(len(OBSERVERS))
            ]
        times: list[list[float]] = [[] for _ in ways]
        # A capture is slower after some ways than after others, so the order varies.
        order, shuffle = list(range(len(ways))), random.Random(0).shuffle
        for _ in range(rounds if self.is_ours else 1):
            for which in order:
                times[which].append(self.capture(work, ways[which]).seconds)
            shuffle(order)
        # The host's speed drifts, so each time is compared with the unchecked one of its own round.
        base, *others = times
        for label, took in zip(("capture", *OBSERVERS), others):
            self.figures[f"{label} {name}"] = statistics.median(
                map(operator.truediv, took, base)
            )
        self.figures[f"added ms {name}"] = (
            statistics.median(map(operator.sub, others[0], base)) * 1e3
        )

    def replay_cost(
        self,
        name: str,
        work: Work,
        how: Capture | None = None,
        baseline: Work | None = None,
    ) -> None:
        """The median gap to the baseline, by default a raw launch of the same graph. They take turns to go first."""
        _, graph, replay = self.capture(work, how or self.checker)
        baseline = baseline or (lambda: torch._C._CUDAGraph.replay(graph))
        launches, pairs = [replay, baseline], []
        for turn in range(400):
            took = [0.0, 0.0]
            for which in (turn % 2, 1 - turn % 2):
                torch.cuda.synchronize()
                took[which] = seconds(launches[which])
            pairs.append(took)
        self.figures[f"replay {name}"] = (
            statistics.median(checked - raw for checked, raw in pairs) * 1e6
        )
        self.figures[f"raw launch {name}"] = (
            statistics.median(raw for _, raw in pairs) * 1e6
        )

    def strict_cost(self, name: str, work: Work, with_floor: bool = False) -> None:
        self.capture_cost(f"strict {name}", work, with_floor=with_floor, how=strict)
        self.replay_cost(f"strict {name}", work, strict)

    def allocation_cost(
        self, name: str = "allocation", hook: Work | None = None
    ) -> None:
        """It must run first, since a hook cannot be taken off again. By default that is the checker's."""

        def churn(size: int) -> float:
            start = time.perf_counter()
            for _ in range(200):
                torch.empty(size, device="cuda")
            return time.perf_counter() - start

        def cost() -> float:
            # An empty tensor never reaches the allocator, so dividing by it cancels the machine's drift.
            return statistics.median(churn(128) / churn(0) for _ in range(1000))

        work, before, again = workloads.one_node_per_input(2), cost(), cost()
        alive = hook() if hook else self.capture(work, self.checker)
        self.figures |= {name: cost() / again, f"{name} noise": again / before}
        del alive

    def memory_cost(self, work: Work, inputs: int) -> None:
        def footprint(how: Capture) -> tuple[int, int]:
            before = heap_bytes()
            alive = self.capture(work, how)
            used = heap_bytes() - before, torch.cuda.memory_reserved()
            del alive
            return used

        footprint(plain)
        (host, device), (checked_host, checked_device) = (
            footprint(plain),
            footprint(self.checker),
        )
        self.figures |= {
            "host bytes": (checked_host - host) / inputs,
            "gpu bytes": checked_device - device,
        }

    def many_graphs(self, count: int) -> None:
        shared, pool = workloads.one_node_per_input(20), torch.cuda.graph_pool_handle()
        own = [torch.empty(128, device="cuda") for _ in range(count)]
        graphs: list[Any] = [torch.cuda.CUDAGraph() for _ in range(count)]
        start = time.perf_counter()
        with torch.cuda.stream(self.stream):
            for index, graph in enumerate(graphs):
                graph.capture_begin(pool, check_input_liveness=True)
                shared()
                own[index].neg_()
                graph.capture_end()
        self.figures[f"graphs {count} capture"] = (
            (time.perf_counter() - start) / count * 1e6
        )
        self.figures[f"graphs {count} free"] = seconds(own.clear) / count * 1e6

    def run(self) -> Figures:
        if self.is_ours:
            self.allocation_cost()
        for name, make in (
            ("llama", workloads.llama_forward),
            ("resnet", workloads.resnet_step),
        ):
            try:
                work = make()
            except ImportError as error:
                print(f"Leaving out {name}: {error}", file=sys.stderr)
                continue
            self.capture_cost(name, work, with_floor=True)
            if name == "llama" and self.is_ours:
                self.strict_cost(name, work, with_floor=True)
        self.capture_cost("fused", workloads.fused_optimizer(), with_floor=True)
        if self.is_ours:
            self.strict_cost("piece", workloads.piece_of_a_large_model())
        self.capture_cost(
            "crowded", workloads.one_node_per_input(20, live_blocks=100_000)
        )
        # Upstream's tracker would take minutes at the larger sizes.
        for count in (10, 100, 2000, 10_000, 100_000)[: None if self.is_ours else 3]:
            self.capture_cost(
                f"{count} nodes",
                workloads.one_node_per_input(count),
                ROUNDS if count <= 2000 else 3,
            )
            work = workloads.few_nodes_many_inputs(count)
            self.replay_cost(f"{count} inputs", work)
        if self.is_ours:
            self.memory_cost(work, 100_000)
            for count in (200, 2000):
                self.many_graphs(count)
        return self.figures


def chosen_bench() -> Bench:
    """For PyTorch's tracker, if the command line names its file."""
    peer = upstream.Tracker(sys.argv[1]).capture if len(sys.argv) > 1 else None
    return Bench(peer or ours, is_ours=peer is None)


if __name__ == "__main__":
    print(json.dumps(chosen_bench().run()))
