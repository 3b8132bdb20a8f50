"""Measures what checking adds to vLLM's capture of its graphs and to its tokens a second, and prints JSON.

Starts differ by more than the checker costs. So one engine starts unchecked, and then drops its graphs and captures
them again in each mode in turn, through the call that its start uses. The model has the shape of Llama 3.2 1B and
random weights, and the graphs are those that vLLM chooses by default. Dropping them relies on the internals of vLLM
0.23.0.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch


# vLLM reads these on import. They keep it in this process, and off the network.
os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_LOGGING_STREAM="ext://sys.stderr",
)

import vllm
from transformers import LlamaConfig
from vllm.compilation.cuda_graph import CUDAGraphWrapper


MODES = {"off": "0", "on": "1", "strict": "strict"}
BATCHES = (1, 32)
NEW_TOKENS = 64


def start_engine(folder: str, layers: int, width: int) -> vllm.LLM:
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
        tie_word_embeddings=True,
    ).save_pretrained(folder)
    return vllm.LLM(
        folder,
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=1024,
        max_num_seqs=256,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.2,
        kv_cache_memory_bytes=2 << 30,
    )


@contextlib.contextmanager
def timing_captures() -> Iterator[list[float]]:
    """Collects the seconds of each graph, from the call of capture_begin to the return of capture_end."""
    graph_class: Any = torch.cuda.CUDAGraph
    begin, end = graph_class.capture_begin, graph_class.capture_end
    seconds: list[float] = []

    def timed_begin(*args: Any, **kwargs: Any) -> None:
        seconds.append(-time.perf_counter())
        begin(*args, **kwargs)

    def timed_end(graph: torch.cuda.CUDAGraph) -> None:
        end(graph)
        seconds[-1] += time.perf_counter()

    graph_class.capture_begin, graph_class.capture_end = timed_begin, timed_end
    try:
        yield seconds
    finally:
        graph_class.capture_begin, graph_class.capture_end = begin, end


def capture_again(runner: Any) -> dict[str, float]:
    # vLLM freezes the heap once it has started. Left so, it would hide the cost of any search of it.
    gc.unfreeze()
    CUDAGraphWrapper.clear_all_graphs()
    runner.cudagraph_manager.graphs.clear()
    gc.collect()
    checked_before = torch.cuda.graph_liveness.stats().checked
    with timing_captures() as seconds:
        start = time.perf_counter()
        runner.capture_model()
        torch.cuda.synchronize()
        took = time.perf_counter() - start
    gc.freeze()
    return {
        "graphs": len(seconds),
        "checked_graphs": torch.cuda.graph_liveness.stats().checked - checked_before,
        "capture_phase_s": took,
        "inside_captures_s": sum(seconds),
    }


def tokens_a_second(llm: vllm.LLM, batch: int) -> float:
    prompts = [{"prompt_token_ids": list(range(i, i + 8))} for i in range(batch)]
    greedy = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    rates = []
    for _ in range(4):
        start = time.perf_counter()
        results = llm.generate(prompts, greedy, use_tqdm=False)
        took = time.perf_counter() - start
        rates.append(sum(len(it.outputs[0].token_ids) for it in results) / took)
    return statistics.median(rates[1:])  # A graph's first launch uploads it.


def take_turns(llm: vllm.LLM, seconds: float) -> dict[str, list[dict[str, float]]]:
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    # PyTorch cannot capture into a pool again once its last graph is gone.
    pool_holder = next(iter(runner.cudagraph_manager.graphs.values()))
    turns: dict[str, list[dict[str, float]]] = {name: [] for name in MODES}
    order, deadline = list(MODES), time.perf_counter() + seconds
    while not turns["off"] or time.perf_counter() < deadline:
        for name in order:
            torch.cuda.graph_liveness.set_mode(MODES[name])
            turn = capture_again(runner)
            for batch in BATCHES:
                turn[f"tokens_per_s_batch_{batch}"] = tokens_a_second(llm, batch)
            turns[name].append(turn)
            print(name, json.dumps(turn), file=sys.stderr, flush=True)
        order.append(order.pop(0))  # No mode always comes first.
    del pool_holder
    return turns


def summarize(turns: list[dict[str, float]], off: list[dict[str, float]]) -> Any:
    summary: dict[str, Any] = {}
    for key in turns[0]:
        values = [turn[key] for turn in turns]
        summary[key] = {"median": statistics.median(values), "turns": values}
        if base := statistics.median(turn[key] for turn in off):
            summary[key]["over_off"] = statistics.median(values) / base
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument(
        "--seconds", type=float, default=45, help="begin no round after this long"
    )
    args = parser.parse_args()

    torch.cuda.graph_liveness.set_mode("0")
    # vLLM and its libraries print too, so only the figures get the real stdout.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with tempfile.TemporaryDirectory() as folder, timing_captures() as at_start:
        start = time.perf_counter()
        llm = start_engine(folder, args.layers, args.width)
        start_s = time.perf_counter() - start
    turns = take_turns(llm, args.seconds)
    figures = {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "vllm": vllm.__version__,
        "unchecked_start": {"total_s": start_s, "inside_captures_s": sum(at_start)},
        **{name: summarize(turns[name], turns["off"]) for name in MODES},
        "stats": torch.cuda.graph_liveness.stats()._asdict(),
    }
    print(json.dumps(figures), file=output, flush=True)


if __name__ == "__main__":
    main()
