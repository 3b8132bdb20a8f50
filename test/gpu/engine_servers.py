"""Starts vLLM or SGLang as a server on the loopback address, with its worker in another process.

LIVENESS_ENGINE_TIMEOUT   the seconds that a start or a request may take (default: 600)
LIVENESS_ENGINE_LOGS      a folder to keep each server's output in
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import torch


TIMEOUT_S = int(os.environ.get("LIVENESS_ENGINE_TIMEOUT", "600"))
WORDS = 512


def save_model(path, seed):
    from tokenizers import models, Tokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(seed)
    config = LlamaConfig(
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        vocab_size=WORDS,
        initializer_range=0.1,
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(path)
    words = Tokenizer(models.WordLevel({f"w{it}": it for it in range(WORDS)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    return str(path)


class Server:
    # They keep an engine off the network.
    variables = {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }

    def __init__(self, folder, model, mode, paths=(), variables=None):
        folder.mkdir()
        self.model, self.report = model, folder / "findings.jsonl"
        logs = os.environ.get("LIVENESS_ENGINE_LOGS", folder)
        self.log = Path(logs, f"{type(self).__name__}-{folder.name}.log")
        self._mailbox = folder / "mailbox.json"
        self._mailbox.write_text("{}")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        paths = (*paths, Path(__file__).parent, os.environ.get("PYTHONPATH"))
        variables = (variables or {}) | {
            "TORCH_CUDA_GRAPH_LIVENESS": mode,
            "TORCH_CUDA_GRAPH_LIVENESS_REPORT": str(self.report),
            "ENGINE_PROBE_MAILBOX": str(self._mailbox),
            "PYTHONPATH": os.pathsep.join(str(it) for it in paths if it),
        }
        address = "--host", "127.0.0.1", "--port", str(self._port)
        with self.log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *self.command(), *address],
                env=os.environ | self.variables | variables,
                cwd=folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def ask(self, path, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}/{path}",
            json.dumps(body).encode() if body else None,
            {"Content-Type": "application/json"},
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=TIMEOUT_S) as reply:
            return json.loads(reply.read() or "{}")

    def wait_for_the_start(self):
        deadline = time.monotonic() + TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                return self.ask("health")
            except OSError:
                time.sleep(0.5)
        raise RuntimeError(f"The server did not start:\n{self.log.read_text()[-4000:]}")

    def call(self, name):
        """Runs that function of engine_probe in the worker."""
        self._mailbox.write_text(json.dumps({"call": name}))
        self.wake_probe()
        return json.loads(self._mailbox.read_text())["result"]

    def found(self):
        """The kinds in the report file."""
        if not self.report.exists():
            return []
        findings = torch.cuda.graph_liveness.read_report_file(self.report)
        return sorted({it.kind for it in findings})


class VLLM(Server):
    variables = Server.variables | {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It would be compiled at the first start.
        "VLLM_SERVER_DEV_MODE": "1",  # It allows a call in the worker.
        "VLLM_DISABLE_COMPILE_CACHE": "1",
    }

    def command(self):
        # Kernels that are chosen by timing can round differently at each start.
        inductor = {"deterministic": True, "combo_kernels": False}
        options = """
            --served-model-name model --max-model-len 128 --max-num-seqs 16 --max-num-batched-tokens 128
            --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 67108864 --no-enable-prefix-caching
            --worker-extension-cls engine_probe.VLLMWorker --compilation-config
        """
        config = json.dumps({"inductor_compile_config": inductor})
        return (
            "vllm.entrypoints.cli.main",
            "serve",
            self.model,
            *options.split(),
            config,
        )

    def generate(self, prompts, count=8):
        reply = self.ask(
            "v1/completions",
            model="model",
            prompt=prompts,
            max_tokens=count,
            temperature=0,
            ignore_eos=True,
            return_token_ids=True,
        )
        return [it["token_ids"] for it in reply["choices"]]

    def update_weights(self, path):
        self.ask(
            "collective_rpc", method="reload_weights", kwargs={"weights_path": path}
        )

    def wake_probe(self):
        self.ask("collective_rpc", method="answer_probe")


class SGLang(Server):
    variables = Server.variables | {
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_EXTERNAL_MODEL_PACKAGE": "engine_probe.sglang_models",
    }

    def command(self):
        options = """
            --context-length 128 --max-total-tokens 4096 --mem-fraction-static 0.9 --max-running-requests 16
            --chunked-prefill-size 128 --disable-radix-cache --attention-backend triton --sampling-backend pytorch
            --grammar-backend none --sleep-on-idle
        """
        return "sglang.launch_server", "--model-path", self.model, *options.split()

    def generate(self, prompts, count=8):
        greedy = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        reply = self.ask("generate", input_ids=prompts, sampling_params=greedy)
        return [it["output_ids"] for it in reply]

    def update_weights(self, path):
        self.ask("update_weights_from_disk", model_path=path)
        self.model = path

    def wake_probe(self):
        self.update_weights(self.model)
