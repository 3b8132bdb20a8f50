# Owner(s): ["module: cuda graphs"]

"""Checks every graph of an unmodified vLLM. Each engine has a process of its own, and they start side by side.

LIVENESS_VLLM_WORKERS   how many engines run at once (default: one for each CPU)
LIVENESS_VLLM_TIMEOUT   the seconds that each may take (default: 600)
LIVENESS_VLLM_LOGS      a folder to keep each engine's output and result in
"""

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graph_liveness_utils import needs, needs_cuda, needs_values

from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


CASES = Path(__file__).with_name("vllm_cases.py")
TIMEOUT_S = os.environ.get("LIVENESS_VLLM_TIMEOUT", "600")
# The settings to compare with an unchecked run. Strict mode includes the default checks.
HARMLESS = {
    "reload": ["1", "strict", "step"],
    "reload_older_runner": ["strict"],
    "sleep": ["strict"],
    "lora": ["1", "strict"],
}
# The line of vLLM 0.23.0 that frees what its graphs use.
BUGS = {
    "latent_attention": r"mla_attention\.py.*\n *self\.W_UK_T = ",
    "cutlass_experts": r"compressed_tensors_moe_w8a8_fp8\.py.*\n *self\.moe_kernel = ",
}
RUNS = [
    ("planted_fault", "step"),
    *((case, "1") for case in [*BUGS, "planted"]),
    *((case, mode) for case, modes in HARMLESS.items() for mode in ["0", *modes]),
]


def run_engine(case, mode, logs):
    name = f"{case}-{mode}"
    result, log = logs / f"{name}.json", logs / f"{name}.log"
    result.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as cache, log.open("w") as output:
        variables = {
            "TORCH_CUDA_GRAPH_LIVENESS": mode,
            "VLLM_CACHE_ROOT": cache,
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }
        command = ["timeout", TIMEOUT_S, sys.executable, CASES, case, result]
        done = subprocess.run(
            command, env=os.environ | variables, stdout=output, stderr=output
        )
    if done.returncode != 0:
        raise RuntimeError(
            f"{name} ended with status {done.returncode}:\n{log.read_text()[-3000:]}"
        )
    return json.loads(result.read_text())


@needs_cuda
@needs_values
@needs("vllm")
@instantiate_parametrized_tests
class TestVLLM(TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        logs = Path(os.environ.get("LIVENESS_VLLM_LOGS", scratch.name))
        logs.mkdir(parents=True, exist_ok=True)
        workers = int(os.environ.get("LIVENESS_VLLM_WORKERS", os.cpu_count()))
        with ThreadPoolExecutor(workers) as pool:
            cls.runs = {run: pool.submit(run_engine, *run, logs) for run in RUNS}

    def result(self, case, mode):
        return self.runs[case, mode].result()

    def harmless_tokens(self, case):
        """Returns the tokens of each step, which checking must not change."""
        unchecked = self.result(case, "0")
        self.assertEqual(unchecked["checked"], 0)
        for mode in HARMLESS[case]:
            result = self.result(case, mode)
            self.assertEqual(result["findings"], {}, result["report"])
            self.assertEqual(result["with_gaps"], 0, str(result["gaps"]))
            self.assertEqual(result["unchecked"], 0)
            for replays in result["checked_replays"]:
                self.assertEqual(sorted(replays), ["FULL", "PIECEWISE"])
            self.assertEqual(result["tokens"], unchecked["tokens"])
        return unchecked["tokens"]

    def deletions(self, case):
        """Returns the part of the report that says where memory was freed."""
        result = self.result(case, "1")
        self.assertEqual(len(result["tokens"]), 1, "only the first step may succeed")
        self.assertEqual(list(result["findings"]), ["dead-input"])
        return result["report"].partition("Deletion Traceback")[2]

    @parametrize("case", ["reload", "reload_older_runner"])
    def test_reload(self, case):
        first, second, first_again = self.harmless_tokens(case)
        self.assertNotEqual(second, first)
        self.assertEqual(first_again, first)

    def test_sleep_and_wake(self):
        before, after_offload, after_discard = self.harmless_tokens("sleep")
        self.assertEqual(after_offload, before)
        self.assertEqual(after_discard, before)

    def test_switching_adapters(self):
        base, first, second, first_again, base_again = self.harmless_tokens("lora")
        self.assertNotEqual(first, base)
        self.assertNotEqual(second, first)
        self.assertEqual(first_again, first)
        self.assertEqual(base_again, base)

    @parametrize("case", list(BUGS))
    def test_real_bug(self, case):
        if importlib.metadata.version("vllm") != "0.23.0":
            self.skipTest("needs vLLM 0.23.0, since other releases may lack the bug")
        self.assertRegex(self.deletions(case), BUGS[case])
        if case == "latent_attention":
            self.assertRegex(self.result(case, "1")["report"], r"layers\.\d\S*\.W_UK_T")

    def test_planted_fault(self):
        result = self.result("planted_fault", "step")
        self.assertEqual(result["findings"], {"cuda-fault": 1})
        self.assertRegex(result["report"], r"aten::index failed.*(?s:.*)table\[rows\]")

    def test_planted_bug(self):
        self.assertIn("weight.data = weight.data.clone()", self.deletions("planted"))


if __name__ == "__main__":
    run_tests()
