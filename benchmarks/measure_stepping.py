"""Times stepped replays on a GPU: python benchmarks/measure_stepping.py"""

from __future__ import annotations

from measure_results import seconds
from workloads import llama_forward, resnet_step, Work

import torch


def measure(name: str, step: Work, word: str) -> None:
    graph, stream, kept = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []
    with torch.cuda.stream(stream):
        seconds(step, 2)

    def capture() -> None:
        with torch.cuda.graph(graph, stream=stream, check_input_liveness=word):
            kept.append(step())

    took, free = seconds(capture, 1), torch.cuda.mem_get_info()[0]
    print(
        f"{name}, {word}: capture {took:.3f} s, "
        f"first replay {seconds(graph.replay, 1):.4f} s "
        f"and {(free - torch.cuda.mem_get_info()[0]) >> 20} MiB, "
        f"median of the next five {seconds(graph.replay, 5):.4f} s",
        "" if word == "on" else f"({sum(1 for _ in graph.steps())} steps)",
        flush=True,
    )


def chain(length: int) -> Work:
    start = torch.zeros(128, device="cuda")
    return lambda: sum([start] * length, start)


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), torch.__version__)
    for name, step in {
        "Llama forward pass": llama_forward(),
        "ResNet-50 training step": resnet_step(),
        "2,000 additions": chain(2_000),
        "20,000 additions": chain(20_000),
    }.items():
        for word in ("on", "step", "nan"):
            measure(name, step, word)
