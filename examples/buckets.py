"""Graphs for several batch sizes that share a pool, and a workspace that grows after the first has used it."""

import os

import torch


# The simulated device makes real captures, but has no results to show.
SIMULATED = "SIMULATED_CUDA" in os.environ
WIDTH = 256
if torch.cuda.graph_liveness.get_mode() == "default":
    torch.cuda.graph_liveness.set_mode(
        "raise"
    )  # As TORCH_CUDA_GRAPH_LIVENESS=1 does: captures need no keyword.


class Backend:
    def __init__(self) -> None:
        self.workspace = torch.empty(0, WIDTH, device="cuda")

    def normalize(self, x: torch.Tensor) -> torch.Tensor:
        if len(x) > len(self.workspace):
            self.workspace = torch.empty_like(x)
        squares = torch.square(x, out=self.workspace[: len(x)])
        return x * squares.mean(dim=1, keepdim=True).rsqrt()


def serve(batch_sizes: list[int]) -> float:
    backend, x = Backend(), torch.randn(max(batch_sizes), WIDTH, device="cuda")
    pool, buckets = torch.cuda.graph_pool_handle(), []
    for size in batch_sizes:
        backend.normalize(x[:size])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            buckets.append((graph, backend.normalize(x[:size])))

    gaps = []
    for graph, y in buckets:
        graph.replay()
        gaps.append((y - backend.normalize(x[: len(y)])).abs().max())
    return torch.stack(gaps).max().item()


try:
    serve(
        [1, 8, 64]
    )  # The bug: each larger bucket frees the workspace of the one before.
except torch.cuda.CUDAGraphInputError as error:
    print(error)

gap = serve([64, 8, 1])  # The fix: capture the largest first.
print("\nFixed: with the largest bucket first, every replay passes the check.")
if not SIMULATED:
    print(f"The results differ from eager mode's by {gap:.6f} at most.")
