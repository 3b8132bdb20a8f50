"""What the benchmarks capture. Each function builds its tensors and returns the work."""

from __future__ import annotations

from collections.abc import Callable

import torch


Work = Callable[[], object]


def _vectors(count: int) -> list[torch.Tensor]:
    return [torch.empty(128, device="cuda") for _ in range(count)]


def llama_forward() -> Work:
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

    def forward() -> object:
        with torch.no_grad():
            return model(
                ids, attention_mask=mask, position_ids=positions, use_cache=False
            ).logits

    return forward


def resnet_step() -> Work:
    import torchvision

    model, images = (
        torchvision.models.resnet50().cuda(),
        torch.randn(8, 3, 224, 224, device="cuda"),
    )
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(images).float().square().mean()
        loss.backward()
        optimizer.step()

    return step


def one_node_per_input(count: int, live_blocks: int = 0) -> Work:
    vectors = _vectors(max(count, live_blocks))
    return lambda: sum(vectors[1:count], vectors[0])


def few_nodes_many_inputs(count: int) -> Work:
    vectors = _vectors(count)
    return lambda: torch.cat(vectors)


def one_input_many_nodes(count: int) -> Work:
    (vector,) = _vectors(1)

    def work() -> None:
        for _ in range(count):
            vector.neg_()

    return work


def fused_optimizer() -> Work:
    weights = [torch.nn.Parameter(vector) for vector in _vectors(1000)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    return torch.optim.AdamW(weights, capturable=True, fused=True).step


def large_model(layers: int, other_objects: int = 0) -> torch.nn.ModuleList:
    """In pieces of ten layers, which a server would capture one by one."""
    with torch.device("cuda"):
        model = torch.nn.ModuleList(
            torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(10)))
            for _ in range(layers // 10)
        )
    vars(model)["other_objects"] = [[] for _ in range(other_objects)]
    return model.requires_grad_(False)


class CallerOfFirstPiece(torch.nn.Module):
    """An engine captures each piece while its whole model's forward() is running."""

    def __init__(self, pieces: torch.nn.ModuleList) -> None:
        super().__init__()
        self.pieces = pieces

    def forward(self, x: torch.Tensor) -> object:
        return self.pieces[0](x)


def piece_of_a_large_model() -> Work:
    model, x = large_model(1000, 1_000_000), torch.ones(8, 64, device="cuda")
    return lambda: model[0](x)
