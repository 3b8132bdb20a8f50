# Owner(s): ["module: cuda graphs"]

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graph_liveness_utils import LivenessTestCase, needs_cuda, SIMULATED

from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


EXAMPLES = Path(__file__).parents[2] / "examples"
# What each prints: the tensor or the line at fault, and then the sign that the fix works.
EXPECTED = {
    "freed_weight": r"layers\.2\.weight.*del model\.layers\[2\]\.weight.*layers\.2\.weight +DEAD",
    "decode_loop": r"qkv\.weight.*model\.load_state_dict.*Fixed",
    "training_step": r"4 tensors.*\.grad.*optimizer\.zero_grad.*Fixed",
    "buckets": r"self\.workspace = torch\.empty_like.*Fixed",
    "learning_rate": r'\["lr"\] was 0\.1 and is 0\.01.*CUDA tensor.*Fixed',
}


@needs_cuda
@instantiate_parametrized_tests
class TestExamples(LivenessTestCase):
    @parametrize("setting", ["default", "strict"])
    def test_bug_report_and_fix(self, setting):
        def run(name):
            command = [
                "env",
                f"TORCH_CUDA_GRAPH_LIVENESS={setting}",
                sys.executable,
                EXAMPLES / f"{name}.py",
            ]
            return subprocess.run(command, capture_output=True, text=True, timeout=280)

        with ThreadPoolExecutor() as pool:
            results = dict(zip(EXPECTED, pool.map(run, EXPECTED)))
        for name, done in results.items():
            self.assertEqual(done.returncode, 0, done.stderr)
            self.assertRegex(done.stdout, "(?s)" + EXPECTED[name])

        def figures(name):
            return [
                float(text)
                for text in re.findall(
                    r"-?(?:\d+\.\d+|nan|inf)", results[name].stdout.split("Fixed")[1]
                )
            ]

        if SIMULATED:
            for name in EXPECTED.keys() - {"freed_weight"}:
                self.assertEqual(figures(name), [])
            self.assertNotIn("moves by", results["learning_rate"].stdout)
            return
        for name in ("decode_loop", "buckets"):
            self.assertComputed(figures(name), [0.0], atol=1e-5, rtol=0)
        self.assertComputed(
            figures("learning_rate"), [0.1, 0.01, 0.001], atol=1e-4, rtol=0
        )
        first, last = figures("training_step")
        self.assertComputed(last < first, True)


if __name__ == "__main__":
    run_tests()
