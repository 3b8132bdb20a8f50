"""Measures what checking costs, beside PyTorch's own tracker. Prints a table and draws one plot."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import upstream

import torch


HERE = Path(__file__).resolve().parent
NO_ADDON = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
ASYNC = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
SIZES = (10, 100, 2000, 10_000, 100_000)
Figures = dict[str, float]

# The figure, its description, and the most that it may be.
Row = tuple[str, str, float | None]


def floors(name: str) -> list[Row]:
    return [
        (f"floor {name}", "  an empty RecordFunction callback alone", None),
        (f"boxed floor {name}", "  the same, asking for each op's tensors", None),
        (f"key floor {name}", "  an empty dispatch key that views fall through", None),
        (f"through key {name}", "  the checker, fed by that key instead", None),
    ]


def growth(name: str, description: str, usual_size: int) -> list[Row]:
    return [
        row
        for scale in (1, 10)
        for size in [description.format(usual_size * scale)]
        for row in (
            (f"median {name} x{scale}", f"{size}: added us, median", None),
            (f"mean {name} x{scale}", "  mean", None),
            (f"kib {name} x{scale}", "  host KiB for each graph", None),
        )
    ]


ROWS: list[Row] = [
    ("capture llama", "capture: Llama forward, ratio", 1.35),
    *floors("llama"),
    ("capture resnet", "capture: ResNet-50 training step, ratio", 1.35),
    *floors("resnet"),
    ("capture fused", "capture: fused AdamW over 1,000 tensors, ratio", 1.5),
    *floors("fused"),
    ("capture strict llama", "strict capture: Llama forward, ratio", 2),
    ("through key strict llama", "  the checker, fed by the dispatch key", None),
    ("capture strict piece", "strict capture: 10 layers beside 1M objects, ratio", 3),
    ("capture 2000 nodes", "capture: 2,000 tiny inputs, ratio", 2),
    ("capture 10000 nodes", "capture: 10,000 nodes and inputs, ratio", None),
    ("capture 100000 nodes", "capture: 100,000 nodes and inputs, ratio", None),
    ("capture crowded", "capture: 20 ops beside 100,000 live blocks, ratio", 2),
    *(
        (f"replay {size} inputs", f"replay: {size:,} inputs, added us", 1)
        for size in SIZES
    ),
    ("replay strict llama", "strict replay: Llama, added us", 100),
    ("raw launch strict llama", "  the raw launch, for the host's load, us", None),
    ("replay strict piece", "strict replay: 10 layers, added us", 10),
    ("allocation", "allocate and free beside a checked graph, ratio", 1.15),
    ("allocation noise", "  with checking off on both sides", None),
    ("allocation floor", "  an empty tracker of the allocator's trace", None),
    ("async allocation", "  under cudaMallocAsync, which has no such hook", None),
    ("eager", "eager ops with nothing checked, ratio", 1.01),
    ("eager noise", "  without the add-on on both sides", None),
    ("import", "added to import torch, ms", 30),
    ("host bytes", "host bytes for each of 100,000 inputs", 1024),
    ("gpu bytes", "GPU bytes", 0),
    *(
        (
            f"graphs {n} capture",
            f"{n:,} graphs on shared weights: us for each capture",
            None,
        )
        for n in (200, 2000)
    ),
    *(
        (f"graphs {n} free", f"{n:,} graphs: us to free one graph's own input", None)
        for n in (200, 2000)
    ),
    *growth("named", "piece of {:,} named layers", 1000),
    *growth("strict", "strict piece of {:,} layers", 1000),
    *growth("inside", "the same in the forward of {:,}", 1000),
    *growth("pinned", "Triton, pinned, {:,} objects", 100_000),
    *growth("async", "Triton, async, {:,} objects", 100_000),
    ("capture chain x1", "capture: 100,000 nodes on one input, ratio", None),
    ("capture chain x10", "capture: 1,000,000 nodes on one input, ratio", None),
    *(
        row
        for mode, target in (("on", 1.3), ("strict", 2))
        for row in (
            (f"{mode} inside_captures_s", f"vLLM, {mode}: captures, ratio", target),
            (f"{mode} capture_phase_s", "  with their warm-up runs", target),
            (f"{mode} tokens_per_s_batch_1", "  tokens a second, 1 request", None),
            (f"{mode} tokens_per_s_batch_32", "  tokens a second, 32 requests", None),
        )
    ),
]


def figures_of(*command: object, **environment: str) -> Any:
    print(
        "Running",
        Path(str(command[1 if command[0] == sys.executable else 0])).name,
        file=sys.stderr,
    )
    environment = {**os.environ, "TORCH_CUDA_GRAPH_LIVENESS": "", **environment}
    done = subprocess.run(
        list(map(str, command)), env=environment, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def measure_on_gpu(*tracker: Path, **environment: str) -> Figures:
    figures: Figures = {}
    for program, settings in (
        ("measure_gpu.py", {}),
        ("measure_growth.py", {}),
        ("measure_growth.py", ASYNC),
    ):
        # PyTorch's tracker needs the caching allocator's snapshots.
        if not (tracker and settings):
            command = sys.executable, HERE / program, *tracker
            figures |= figures_of(*command, **environment, **settings)
    return figures


def measure_vllm(details: Path) -> Figures:
    if importlib.util.find_spec("vllm") is None:
        print("Leaving out vLLM, which is not installed.", file=sys.stderr)
        return {}
    figures = figures_of(sys.executable, HERE / "measure_vllm.py")
    details.write_text(json.dumps(figures, indent=1))
    return {
        f"{mode} {name}": figure["over_off"]
        for mode in ("on", "strict")
        for name, figure in figures[mode].items()
        if "over_off" in figure
    }


def measure_upstream(path: Path | None, cache: Path) -> Figures:
    try:
        tracker = path or upstream.find(cache)
    except OSError as error:
        print(
            f"Leaving out PyTorch's tracker: {error}. Pass its file with --upstream.",
            file=sys.stderr,
        )
        return {}
    return measure_on_gpu(tracker, **NO_ADDON)


def print_table(ours: Figures, theirs: Figures) -> None:
    print(f"{'':56}{'ours':>10}{'target':>9}{'upstream':>11}")
    for key, description, target in ROWS:
        if key in ours:
            peer = f"{theirs[key]:.1f}" if key in theirs else ""
            verdict = "  MISSED" if target is not None and ours[key] > target else ""
            print(
                f"{description:56}{ours[key]:10.3f}{'' if target is None else target:>9}{peer:>11}{verdict}"
            )


def plot(ours: Figures, theirs: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, figures in (
        ("torch-graph-liveness", ours),
        ("PyTorch's Python tracker", theirs),
    ):
        points = [
            (size, figures[key])
            for size in SIZES
            if (key := f"added ms {size} nodes") in figures
        ]
        if points:
            axes.loglog(*zip(*points), marker="o", label=label)
    axes.set(
        xlabel="nodes, each with an input of its own", ylabel="ms added to the capture"
    )
    axes.legend()
    figure.savefig(path)
    print(f"Drew {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--upstream",
        type=Path,
        help=f"a copy of {upstream.MEMBER}; by default it is downloaded",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=HERE.parent / "build/bench",
        help="where the results go",
    )
    options = parser.parse_args()
    if options.upstream and not options.upstream.is_file():
        parser.error(f"{options.upstream} is not a file")
    options.output.mkdir(parents=True, exist_ok=True)

    ours: Figures = figures_of(sys.executable, HERE / "measure_idle.py", **NO_ADDON)
    theirs: Figures = {}
    if torch.cuda.is_available():
        ours |= measure_on_gpu()
        (options.output / "ours.json").write_text(json.dumps(ours, indent=1))
        ours |= measure_vllm(options.output / "vllm.json")
        theirs = measure_upstream(options.upstream, options.output)
        (options.output / "upstream.json").write_text(json.dumps(theirs, indent=1))
        print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
        plot(ours, theirs, options.output / "capture-cost.png")
    else:
        print("There is no GPU here, so these are only the rows that need none.")
    print_table(ours, theirs)
    if core := os.environ.get("LIVENESS_CORE_BENCHMARK"):
        print("The core alone:", json.dumps(figures_of(core), indent=2))


if __name__ == "__main__":
    main()
