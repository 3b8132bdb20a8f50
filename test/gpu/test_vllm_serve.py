# Owner(s): ["module: cuda graphs"]

"""Runs `vllm serve` on the loopback address in strict mode, with its engine in another process."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graph_liveness_utils import needs, needs_cuda, needs_values

from torch.cuda import graph_liveness
from torch.testing._internal.common_utils import run_tests, TestCase


TIMEOUT_S = int(os.environ.get("LIVENESS_VLLM_TIMEOUT", "600"))
# They keep vLLM off the network. Its development mode allows a call in the worker.
VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_SERVER_DEV_MODE": "1",
    "TORCH_CUDA_GRAPH_LIVENESS": "strict,warn",
}
OPTIONS = """
    --host 127.0.0.1 --served-model-name model --max-model-len 128 --max-num-seqs 16
    --max-num-batched-tokens 128 --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 67108864
    --worker-extension-cls liveness_probe.Probe
"""
PROBE = """
import json, torch

class Probe:
    def liveness(self):
        torch.cuda.graph_liveness.check_all()  # Some graphs are never replayed.
        return json.dumps(torch.cuda.graph_liveness.stats()._asdict())
"""


def save_model(path):
    from tokenizers import models, Tokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    LlamaForCausalLM(config).bfloat16().save_pretrained(path)
    words = Tokenizer(models.WordLevel({f"w{it}": it for it in range(512)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)


@needs_cuda
@needs_values
@needs("vllm")
class TestServe(TestCase):
    def setUp(self):
        super().setUp()
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        folder = Path(scratch.name)
        self.report = folder / "findings.jsonl"
        self.log = Path(os.environ.get("LIVENESS_VLLM_LOGS", folder), "serve.log")
        save_model(folder / "model")
        (folder / "liveness_probe.py").write_text(PROBE)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        paths = filter(None, (str(folder), os.environ.get("PYTHONPATH")))
        variables = VARIABLES | {
            "TORCH_CUDA_GRAPH_LIVENESS_REPORT": str(self.report),
            "VLLM_CACHE_ROOT": str(folder / "cache"),
            "PYTHONPATH": os.pathsep.join(paths),
        }
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
        with self.log.open("w") as output:
            self.server = subprocess.Popen(
                [
                    *command,
                    folder / "model",
                    "--port",
                    str(self.port),
                    *OPTIONS.split(),
                ],
                env=os.environ | variables,
                cwd=folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.addCleanup(self.stop)

    def stop(self):
        if self.server.poll() is None:
            os.killpg(self.server.pid, signal.SIGKILL)
        self.server.wait()

    def ask(self, path, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/{path}",
            json.dumps(body).encode() if body else None,
            {"Content-Type": "application/json"},
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=TIMEOUT_S) as reply:
            return json.loads(reply.read() or "{}")

    def wait_for_the_start(self):
        deadline = time.monotonic() + TIMEOUT_S
        while self.server.poll() is None and time.monotonic() < deadline:
            try:
                return self.ask("health")
            except OSError:
                time.sleep(0.5)
        self.fail(f"The server did not start:\n{self.log.read_text()[-4000:]}")

    def complete(self, length):
        options = {"model": "model", "max_tokens": 8, "ignore_eos": True}
        reply = self.ask("v1/completions", prompt=[*range(3, 3 + length)], **options)
        return reply["usage"]["completion_tokens"]

    def test_no_finding(self):
        self.wait_for_the_start()
        with ThreadPoolExecutor(12) as pool:
            self.assertEqual([*pool.map(self.complete, range(1, 49))], [8] * 48)
        (stats,) = self.ask("collective_rpc", method="liveness")["results"]
        print(stats)
        stats = json.loads(stats)
        self.assertGreater(stats["checked"], 0)
        self.assertEqual((stats["unchecked"], stats["findings"]), (0, {}))
        if self.report.exists():
            self.assertEqual(graph_liveness.read_report_file(self.report), [])
        self.assertNotIn("CUDA graph replay detected", self.log.read_text())
        self.assertIn("checks its CUDA graphs, in mode", self.log.read_text())


if __name__ == "__main__":
    run_tests()
