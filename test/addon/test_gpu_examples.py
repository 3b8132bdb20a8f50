# Owner(s): ["module: cuda graphs"]

import subprocess
import sys
from pathlib import Path

from graph_liveness_utils import LivenessTestCase, needs_cuda, needs_values

from torch.testing._internal.common_utils import run_tests


EXAMPLES = Path(__file__).parents[2] / "examples"


@needs_cuda
@needs_values
class TestExamplesThatCompute(LivenessTestCase):
    def output_of(self, name):
        command = [sys.executable, EXAMPLES / f"{name}.py"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=280)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def test_padded_batch(self):
        self.assertRegex(
            self.output_of("padded_batch"),
            r"(?s)The replay changed row 4 of `cache`, and the reference did not\."
            r".*spare row.*Fixed.*row 4 moves by 0\.",
        )

    def test_first_nan(self):
        self.assertRegex(
            self.output_of("first_nan"),
            r"(?s)aten::div wrote NaN.*row 3 of.*/ lengths.*aten::mean.*the loss is 0\.",
        )


if __name__ == "__main__":
    run_tests()
