"""A row of padding has a length of 0, and the mean over its tokens is a NaN that reaches the loss."""

import os

import torch


if "SIMULATED_CUDA" in os.environ:
    print("This example needs a GPU, since its fault lies in what a kernel computes.")
    raise SystemExit

tokens = torch.ones(4, 16, device="cuda")
lengths = torch.full((4, 1), 16.0, device="cuda")


def loss() -> torch.Tensor:
    means = tokens.sum(1, keepdim=True) / lengths
    return (tokens - means).square().mean()


graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, check_input_liveness="nan"):
    out = loss()

tokens[3], lengths[3] = 0, 0  # The bug: a batch of three, padded with zeros.
try:
    graph.replay()
except torch.cuda.CUDAGraphInputError as error:
    print(error, end="\n\n")

lengths[3] = 1  # The fix: padding gets a harmless length.
for op in graph.steps():
    print(op.name, op.outputs[0].flatten()[:4].tolist())
print(f"Fixed: the loss is {out.item():.0f}.")
