"""Measures a patched PyTorch on a GPU, with no package beside it, and prints the figures as JSON.

There the C++ replay itself checks, so a checked graph is compared with an unchecked one of the same work.
"""

from __future__ import annotations

import json

import workloads
from measure_gpu import Bench, ours, plain, strict

import torch


def main() -> None:
    bench = Bench(ours, is_ours=True)
    bench.allocation_cost()
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(100)))
    layers.cuda().requires_grad_(False)
    x = torch.ones(8, 64, device="cuda")
    for name, work in (
        ("100 layers", lambda: layers(x)),
        ("2000 inputs", workloads.one_node_per_input(2000)),
    ):
        for label, how in ((name, ours), (f"strict {name}", strict)):
            bench.capture_cost(label, work, rounds=10, how=how)
            unchecked = bench.capture(work, plain).replay
            bench.replay_cost(label, work, how, baseline=unchecked)
    print(json.dumps(bench.figures))


if __name__ == "__main__":
    main()
