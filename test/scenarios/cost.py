#!/usr/bin/env python3
"""Measure what checking costs on a GPU, beside the unchecked run in the same process, and hold it to the targets.

cost.py                    against whatever `import torch` gives
cost.py --upstream PATH    against upstream's torch/utils/_cuda_debug.py at PATH
"""

import argparse
import statistics
import sys
import time

from upstream_peer import install_upstream_tracker

import torch


def llama_forward():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=32,
        num_attention_heads=16,
        num_key_value_heads=4,
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).bfloat16().eval()
        ids, positions = torch.randint(0, 32000, (1, 8)), torch.arange(8)[None]
        mask = torch.zeros(1, 1, 8, 8, dtype=torch.bfloat16)
    return torch.no_grad()(
        lambda: (
            model(
                ids, attention_mask=mask, position_ids=positions, use_cache=False
            ).logits
        )
    )


def resnet_step():
    import torchvision

    model, x = (
        torchvision.models.resnet50().cuda(),
        torch.randn(8, 3, 224, 224, device="cuda"),
    )
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True, fused=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()

    return step


def many_inputs():
    xs = [torch.randn(128, device="cuda") for _ in range(2000)]
    return lambda: sum(xs[1:], xs[0])


def small_graph_in_full_memory():
    xs = [torch.empty(128, device="cuda") for _ in range(100_000)]
    return lambda: sum(xs[1:20], xs[0])


def fused_optimizer():
    weights = [torch.nn.Parameter(torch.ones(128, device="cuda")) for _ in range(1000)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    return torch.optim.AdamW(weights, capturable=True, fused=True).step


def piece_of_a_large_model(named=False):
    """One of a server's many small graphs, in a process with a million Python objects."""
    pieces = (
        torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(10)))
        for _ in range(100)
    )
    model, x = (
        torch.nn.ModuleList(pieces).cuda().requires_grad_(False),
        torch.ones(8, 64, device="cuda"),
    )
    model.other_objects = [[] for _ in range(1_000_000)]
    if named:
        torch.cuda.graph_liveness.name_tensors(model)
    return lambda: model[0](x)


def piece_of_a_named_model():
    return piece_of_a_large_model(named=True)


CAPTURE_TARGETS = {
    llama_forward: 1.35,
    resnet_step: 1.35,
    many_inputs: 2.0,
    small_graph_in_full_memory: 2.0,
}
# (workload, mode): (capture ratio, added us for each replay). Upstream's tracker is not run on these.
FURTHER_TARGETS = {
    (fused_optimizer, "raise"): (1.5, 1.0),
    (llama_forward, "strict"): (2.0, 100.0),
    (piece_of_a_large_model, "strict"): (3.0, 10.0),
    (piece_of_a_named_model, "raise"): (2.0, 1.0),
}
REPLAY_TARGET_US = 1.0
ALLOCATION_TARGET = 1.15  # an allocator tracker that does nothing costs 1.07


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def capture(work, stream, checked):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(
        torch.cuda.CUDAGraph(), stream=stream
    ):  # takes the cache flush out of the timing
        torch.zeros(1, device="cuda")
    start = time.perf_counter()
    with torch.cuda.graph(
        graph, stream=stream, **({"check_input_liveness": True} if checked else {})
    ):
        work()
    return time.perf_counter() - start, graph


def replay_added_us(graph):
    """The median gap between a checked and a raw launch of the same graph, taking turns to go first."""
    launches = [graph.replay, lambda: torch._C._CUDAGraph.replay(graph)]
    gaps = []
    for turn in range(400):
        took = [0.0, 0.0]
        for which in (turn % 2, 1 - turn % 2):
            torch.cuda.synchronize()
            took[which] = seconds(launches[which])
        gaps.append(took[0] - took[1])
    return statistics.median(gaps) * 1e6


def measure(make, rounds, mode=None):
    work, stream = make(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    times = {False: [], True: []}
    for _ in range(rounds):
        for checked, took in times.items():
            if mode:
                torch.cuda.graph_liveness.set_mode(mode if checked else "off")
            capture_seconds, graph = capture(work, stream, checked)
            took.append(capture_seconds)
    return min(times[True]) / min(times[False]), replay_added_us(graph)


def allocation_ratio():
    """Allocating and freeing while a checked graph is alive, over the same before any was captured."""

    def churn(size):
        start = time.perf_counter()
        for _ in range(200):
            torch.empty(size, device="cuda")
        return time.perf_counter() - start

    def cost():  # an empty tensor never reaches the allocator, so dividing by it cancels the machine's drift
        return statistics.median(churn(128) / churn(0) for _ in range(1000))

    x = torch.ones(128, device="cuda")
    before = cost()
    _, _graph = capture(lambda: x * 2, torch.cuda.Stream(), checked=True)
    return cost() / before


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--upstream", help="path of upstream's _cuda_debug.py")
    upstream = parser.parse_args().upstream
    if upstream:
        install_upstream_tracker(upstream)

    rows = [("allocate and free, ratio", allocation_ratio(), ALLOCATION_TARGET)]
    for make, target in CAPTURE_TARGETS.items():
        ratio, added = measure(make, rounds=1 if upstream else 9)
        rows.append((f"{make.__name__}: capture, ratio", ratio, target))
        rows.append((f"{make.__name__}: replay, added us", added, REPLAY_TARGET_US))
    for (make, mode), targets in {} if upstream else FURTHER_TARGETS.items():
        names = (
            f"{make.__name__}, {mode}: {what}"
            for what in ("capture, ratio", "replay, added us")
        )
        rows += zip(names, measure(make, rounds=9, mode=mode), targets)
    for name, figure, target in rows:
        print(f"{name:56}{figure:9.2f}   target {target}")
    met = sum(figure <= target for _, figure, target in rows)
    print(f"met {met} of {len(rows)} targets on {torch.cuda.get_device_name()}")
    return 0 if met == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
