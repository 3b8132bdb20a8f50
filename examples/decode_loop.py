"""A decode loop with a static KV cache, and a weight reload that replaces the memory which the graph reads."""

import os

import torch
import torch.nn.functional as F
from torch import nn


# The simulated device makes real captures, but has no results to show.
SIMULATED = "SIMULATED_CUDA" in os.environ
WIDTH, STEPS = 64, 16


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.cache = nn.Buffer(torch.zeros(2, STEPS, WIDTH), persistent=False)

    def forward(self, x: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        self.cache.index_copy_(1, position, torch.stack([key, value]))
        seen = torch.arange(STEPS, device=x.device) <= position
        return F.scaled_dot_product_attention(
            query, self.cache[0], self.cache[1], attn_mask=seen[None]
        )


@torch.no_grad()
def serve(assign: bool) -> float:
    model, checkpoint = Decoder().cuda(), Decoder().cuda().state_dict()
    x, position = (
        torch.randn(1, WIDTH, device="cuda"),
        torch.zeros(1, dtype=torch.long, device="cuda"),
    )
    model(x, position)
    step = torch.cuda.CUDAGraph()
    with torch.cuda.graph(step, check_input_liveness=True):
        y = model(x, position)

    gaps = []
    for index in range(STEPS):
        if index == STEPS // 2:
            model.load_state_dict(checkpoint, assign=assign)
        position.fill_(index)
        step.replay()
        gaps.append((y - model(x, position)).abs().max())
        x.copy_(y)
    return torch.stack(gaps).max().item()


try:
    serve(
        assign=True
    )  # The bug: the module takes the checkpoint's tensors, and its own are freed.
except torch.cuda.CUDAGraphInputError as error:
    print(error)

gap = serve(assign=False)  # The fix: copy the new weights into the old memory.
print("\nFixed: with the weights copied in place, every replay passes the check.")
if not SIMULATED:
    print(f"The steps differ from eager mode's by {gap:.6f} at most.")
