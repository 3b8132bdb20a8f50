# Owner(s): ["module: cuda graphs"]

import subprocess
import sys
from pathlib import Path

from graph_liveness_utils import needs, needs_cuda, needs_values

from torch.testing._internal.common_utils import run_tests, TestCase


EXAMPLE = Path(__file__).parents[2] / "examples" / "vllm_frozen_value.py"


@needs_cuda
@needs_values
@needs("vllm_check_results")
class TestVLLMPlugin(TestCase):
    def test_a_frozen_value_is_found_only_once_it_has_changed(self):
        output = subprocess.check_output([sys.executable, EXAMPLE], text=True)
        self.assertRegex(output, r"of the capture: \d+\n(?s:.*)\[different-result\]")
        self.assertNotIn("With another strength", output)


if __name__ == "__main__":
    run_tests()
