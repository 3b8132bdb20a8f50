"""check_results inside vLLM finds a number that the graphs froze. First run `pip install examples/vllm_plugin`.

The model scales one layer's output by a Python number, as a steering experiment might. Changing that number frees
nothing and does nothing, since the graphs replay the old one.
"""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch


os.environ.update(TORCH_CUDA_GRAPH_LIVENESS="1", VLLM_DISABLE_COMPILE_CACHE="1")

# isort: off
# It comes first, since it sets the variables that keep vLLM off the network.
from vllm_engine import ENGINE, PROMPTS, save_random_model
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.config import VllmConfig
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm_check_results.wrapper import ComparingWrapper

# isort: on

steering = SimpleNamespace(strength=1.0)


@torch.library.custom_op("example::steer", mutates_args=())
def steer(x: torch.Tensor) -> torch.Tensor:
    # The fix is to keep the strength in a CUDA tensor, and to change it with fill_().
    return x * steering.strength


steer.register_fake(torch.empty_like)


class SteeredLlama(LlamaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.model.layers[0].mlp.register_forward_hook(
            lambda module, args, output: torch.ops.example.steer(output)
        )


def next_token(llm: LLM) -> int:
    greedy = SamplingParams(temperature=0, max_tokens=1)
    (result,) = llm.generate(PROMPTS[:1], greedy, use_tqdm=False)
    return result.outputs[0].token_ids[0]


def main(folder: Path) -> None:
    ModelRegistry.register_model("LlamaForCausalLM", SteeredLlama)
    # A full graph does not pass through the plugin's wrapper.
    piecewise = ENGINE["compilation_config"] | {"cudagraph_mode": "PIECEWISE"}
    options = ENGINE | {"compilation_config": piecewise}
    llm = LLM(save_random_model(folder, 0), **options)
    ComparingWrapper.is_on = True
    print("With the strength of the capture:", next_token(llm))
    steering.strength = 4.0
    try:
        print("With another strength:", next_token(llm))
    except torch.cuda.CUDAGraphInputError as error:
        print(error)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
