# Owner(s): ["module: cuda graphs"]

import subprocess
import sys
from pathlib import Path

from graph_liveness_utils import LivenessTestCase, needs_cuda, needs_values

from torch.testing._internal.common_utils import run_tests


EXAMPLE = Path(__file__).parents[2] / "examples/padded_batch.py"


@needs_cuda
@needs_values
class TestPaddingExample(LivenessTestCase):
    def test_bug_report_and_fix(self):
        done = subprocess.run(
            [sys.executable, EXAMPLE], capture_output=True, text=True, timeout=280
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(
            done.stdout,
            r"(?s)The replay changed row 4 of `cache`, and the reference did not\."
            r".*spare row.*Fixed.*row 4 moves by 0\.",
        )


if __name__ == "__main__":
    run_tests()
