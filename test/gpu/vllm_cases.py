"""Runs one case of test_vllm.py in this process: python vllm_cases.py CASE RESULT.json"""

import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from safetensors.torch import load_file, save_file

import torch


sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

# isort: off
# The example comes first, since it sets the variables that keep vLLM off the network.
from vllm_engine import (
    ENGINE,
    LATENT_ATTENTION,
    MODEL,
    generate,
    reload_weights,
    save_random_model,
)
from vllm import LLM
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.lora.request import LoRARequest

# isort: on

EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}


def save_random_adapter(folder, number):
    torch.manual_seed(number)
    path, width, rank = folder / f"adapter{number}", MODEL["hidden_size"], 8
    path.mkdir()
    targets = ["q_proj", "o_proj"]
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.{name}.weight": (
            torch.randn(shape) * 0.2
        )
        for layer in range(MODEL["num_hidden_layers"])
        for target in targets
        for name, shape in [("lora_A", (rank, width)), ("lora_B", (width, rank))]
    }
    save_file(weights, path / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": targets}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(path.name, number, str(path))


def quantize_experts(path):
    """Rewrites a checkpoint so that its experts are FP8, with a scale for each row."""
    weights = load_file(path / "model.safetensors")
    for name in [name for name in weights if ".experts." in name]:
        scale = weights[name].float().abs().amax(dim=1, keepdim=True) / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights[name + "_scale"] = scale
    save_file(weights, path / "model.safetensors")
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((path / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"experts": group},
        "ignore": ["lm_head", "re:.*self_attn.*", r"re:.*mlp\.gate$"],
    }
    (path / "config.json").write_text(json.dumps(config))


# Each case yields the tokens of each of its steps.


def reload(folder, model=None, **options):
    first, second = (save_random_model(folder, seed, **model or {}) for seed in (0, 1))
    llm = LLM(first, **ENGINE, **options)
    yield generate(llm)
    for path in (second, first):
        reload_weights(llm, path)
        yield generate(llm)


def reload_older_runner(folder):
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    yield from reload(folder)


def sleep(folder):
    path = save_random_model(folder, 0)
    # vLLM asserts that the GPU's free memory grows as it sleeps, whatever other processes take meanwhile.
    cache = {"kv_cache_memory_bytes": 8 << 30}
    llm = LLM(path, **ENGINE | cache, enable_sleep_mode=True)
    yield generate(llm)
    llm.sleep(level=1)
    llm.wake_up()
    yield generate(llm)
    llm.sleep(level=2)  # This level discards the weights.
    llm.wake_up(["weights"])
    reload_weights(llm, path)
    llm.wake_up(["kv_cache"])
    yield generate(llm)


def lora(folder):
    # With one slot, each switch evicts the other adapter.
    options = {"enable_lora": True, "max_loras": 1, "max_lora_rank": 8}
    llm = LLM(save_random_model(folder, 0), **ENGINE, **options)
    first, second = (save_random_adapter(folder, number) for number in (1, 2))
    for adapter in (None, first, second, first, None):
        yield generate(llm, lora_request=adapter)


def latent_attention(folder):
    # Unquantized, the derived weights are views of a parameter, which a reload keeps in place.
    yield from reload(folder, LATENT_ATTENTION, quantization="fp8")


def cutlass_experts(folder):
    path = save_random_model(folder, 0, **EXPERTS)
    quantize_experts(Path(path))
    llm = LLM(path, **ENGINE, moe_backend="cutlass")
    yield generate(llm)
    reload_weights(llm, path)
    yield generate(llm)


def planted(folder):
    """The mistake is this function's, and not vLLM's."""

    def replace_weight(model):
        weight = model.get_parameter("model.layers.1.mlp.down_proj.weight")
        weight.data = weight.data.clone()

    llm = LLM(save_random_model(folder, 0), **ENGINE)
    yield generate(llm)
    llm.apply_model(replace_weight)
    yield generate(llm)


def planted_fault(folder):
    """A custom op in each layer looks up a row, which then lies out of bounds."""
    from vllm.model_executor.models.llama import LlamaMLP

    table, rows = torch.ones(4).cuda(), torch.zeros(1, dtype=torch.long).cuda()

    @torch.library.custom_op("liveness_test::gate", mutates_args=())
    def gate(x: torch.Tensor) -> torch.Tensor:
        return x * table[rows].to(x.dtype)

    gate.register_fake(torch.empty_like)
    forward = LlamaMLP.forward
    LlamaMLP.forward = lambda self, x: torch.ops.liveness_test.gate(forward(self, x))
    llm = LLM(save_random_model(folder, 0), **ENGINE)
    yield generate(llm)
    rows.fill_(1 << 20)
    yield generate(llm)


def kind_of(graph):
    for wrapper in CUDAGraphWrapper._all_instances:
        entries = wrapper.concrete_cudagraph_entries.values()
        if any(entry.cudagraph is graph for entry in entries):
            return wrapper.runtime_mode.name
    return "FULL"  # The newer model runner keeps its full graphs itself.


def run(case, folder):
    liveness, replays, gaps = torch.cuda.graph_liveness, Counter(), set()
    replay = torch.cuda.CUDAGraph.replay

    def counted_replay(graph):
        replay(graph)
        if graph._tracker is not None:
            replays[kind_of(graph)] += 1
            gaps.update(f"{gap.cause}: {gap.what}" for gap in graph.coverage_gaps())

    torch.cuda.CUDAGraph.replay = counted_replay
    result = {"tokens": [], "checked_replays": [], "report": ""}
    try:
        for tokens in case(folder):
            liveness.check_all()  # Some graphs are never replayed here.
            result["tokens"].append(tokens)
            result["checked_replays"].append(dict(replays))
            replays.clear()
    except torch.cuda.CUDAGraphInputError as error:
        result["report"] = str(error)
        print(error)
    return result | liveness.stats()._asdict() | {"gaps": sorted(gaps)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        result = run(globals()[sys.argv[1]], Path(name))
    Path(sys.argv[2]).write_text(json.dumps(result))
    if "cuda-fault" in result["findings"]:
        os._exit(0)  # The engine cannot shut down with its context dead.
