"""A batch of two runs in a graph for three, and the lane of padding writes into a live row of the cache."""

import os

import torch


if "SIMULATED_CUDA" in os.environ:
    print("This example needs a GPU, since its fault lies in what a kernel writes.")
    raise SystemExit

LANES, WIDTH, SPARE_ROW = 3, 8, 0

cache = torch.zeros(6, WIDTH).cuda()
rows = torch.zeros(LANES, dtype=torch.long).cuda()
tokens = torch.zeros(LANES, WIDTH).cuda()


def decode(lanes: int) -> torch.Tensor:
    cache.index_add_(0, rows[:lanes], tokens[:lanes])
    return cache[rows[:lanes]]


decode(LANES)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, check_input_liveness=True):
    out = decode(LANES)


def serve(batch: list[int], resets_padding: bool) -> None:
    size = len(batch)
    if resets_padding:
        rows.fill_(SPARE_ROW)
    rows[:size] = torch.tensor(batch)
    tokens[:size] = 1
    # In place of graph.replay().
    graph.check_results(lambda: decode(size), out[:size], ignore=cache[SPARE_ROW])


try:
    serve([1, 2, 4], resets_padding=False)
    serve([1, 2], resets_padding=False)  # The bug: the third lane still names row 4.
except torch.cuda.CUDAGraphInputError as error:
    print(error)

before = cache[4].cpu()
serve([1, 2], resets_padding=True)  # The fix: padding writes to a spare row.
moved = (cache[4].cpu() - before).abs().max()
print(f"\nFixed: with the padding sent to a spare row, row 4 moves by {moved:.0f}.")
