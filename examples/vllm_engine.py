"""Unmodified vLLM with every graph checked: start, generate, reload the weights, generate.

With --bug the model has DeepSeek's latent attention and FP8 weights. vLLM 0.23.0 derives two matrices from those
weights, and a reload replaces them while the graphs keep their old addresses.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch


# vLLM reads these on import. They keep it in this process, and off the network.
os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",  # It would be compiled at the first start.
)

from transformers import AutoConfig, AutoModelForCausalLM
from vllm import LLM, SamplingParams


# The prompts fit one piecewise graph together, and each later token replays a full graph.
PROMPTS = [{"prompt_token_ids": ids} for ids in ([1, 2, 3], [4, 5, 6, 7, 8])]
MODEL = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.1,
}
LATENT_ATTENTION = {
    "model_type": "deepseek_v3",
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "first_k_dense_replace": MODEL["num_hidden_layers"],
    "q_lora_rank": None,
}
ENGINE = {
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 64 << 20,
    "compilation_config": {
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "cudagraph_capture_sizes": [1, 2, 4, 8],
        # Kernels that are chosen by timing can round differently at each start.
        "inductor_compile_config": {"deterministic": True, "combo_kernels": False},
    },
}


def save_random_model(folder: Path, seed: int, **changes) -> str:
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**MODEL | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / f"model{seed}")
    return str(folder / f"model{seed}")


def generate(llm: LLM, **options) -> list[list[int]]:
    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    results = llm.generate(PROMPTS, greedy, use_tqdm=False, **options)
    return [list(result.outputs[0].token_ids) for result in results]


def reload_weights(llm: LLM, path: str) -> None:
    llm.collective_rpc("reload_weights", kwargs={"weights_path": path})


def main(folder: Path, bug: bool) -> None:
    # Workers in other processes would inherit the variable, but not a call of set_mode().
    os.environ.setdefault("TORCH_CUDA_GRAPH_LIVENESS", "1")
    model, quantization = (LATENT_ATTENTION, "fp8") if bug else ({}, None)
    first, second = (save_random_model(folder, seed, **model) for seed in (0, 1))

    llm = LLM(first, quantization=quantization, **ENGINE)
    print("Before the reload:", generate(llm))
    reload_weights(llm, second)
    try:
        print("After the reload:", generate(llm))
    except torch.cuda.CUDAGraphInputError as error:
        print(error)
    print(torch.cuda.graph_liveness.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), bug="--bug" in sys.argv)
