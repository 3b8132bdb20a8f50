"""A captured backward pass that accumulates into gradients, and a zero_grad() that frees them."""

import os

import torch
from torch import nn


# The simulated device makes real captures, but has no results to show.
SIMULATED = "SIMULATED_CUDA" in os.environ


def train(set_to_none: bool) -> tuple[float, float]:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    x, target = torch.randn(16, 32, device="cuda"), torch.randn(16, 1, device="cuda")

    def backward() -> torch.Tensor:
        loss = (model(x) - target).square().mean()
        torch.autograd.backward(loss)
        return loss.detach()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first_loss = (
            backward().item()
        )  # The warm-up creates each .grad, outside the graph.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, check_input_liveness=True):
        loss = backward()

    for _ in range(20):
        optimizer.zero_grad(set_to_none=set_to_none)
        graph.replay()
        optimizer.step()
    return first_loss, loss.item()


try:
    train(
        set_to_none=True
    )  # The bug, and zero_grad()'s default: the gradients are freed.
except torch.cuda.CUDAGraphInputError as error:
    print(error)

first, last = train(set_to_none=False)  # The fix: zero them in place.
print("\nFixed: with the gradients kept, every replay passes the check.")
if not SIMULATED:
    print(f"The loss goes from {first:.3f} to {last:.3f}.")
