"""A learning-rate schedule that has no effect on a captured optimizer step. Nothing is freed."""

import os

import torch


# The simulated device makes real captures, but has no results to show.
SIMULATED = "SIMULATED_CUDA" in os.environ


def train(rate_in_tensor: bool, check: bool | str) -> str:
    """Returns how far each of three steps moves a weight. Adam moves it by the rate."""
    weight = torch.nn.Parameter(torch.zeros(1, device="cuda"))
    weight.grad = torch.ones_like(weight)
    rate = torch.tensor(0.1, device="cuda") if rate_in_tensor else 0.1
    optimizer = torch.optim.Adam([weight], lr=rate, capturable=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.1)

    optimizer.step()  # The warm-up creates Adam's state, outside the graph.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, check_input_liveness=check):
        optimizer.step()

    moves = []
    for _ in range(3):
        before = weight.item()
        graph.replay()
        moves.append(f"{before - weight.item():.3f}")
        schedule.step()
    return ", ".join(moves)


torch.cuda.graph_liveness.set_mode("default")
moves = train(rate_in_tensor=False, check=False)
print("Unchecked, every replay runs, at the rate of the capture.")
if not SIMULATED:
    print(f"The weight moves by {moves}.")
print()

try:
    train(rate_in_tensor=False, check="strict")  # The bug: the graph keeps the float.
except torch.cuda.CUDAGraphInputError as error:
    print(error)

moves = train(rate_in_tensor=True, check="strict")  # The fix.
print("\nFixed: with the rate in a CUDA tensor, every replay passes the check.")
if not SIMULATED:
    print(f"The weight moves by {moves}.")
