# Owner(s): ["module: cuda graphs"]
"""Holds the scores that the README gives."""

import subprocess
import sys
from pathlib import Path

from graph_liveness_utils import (
    has_layer,
    LivenessTestCase,
    needs,
    needs_cuda,
    needs_cupy,
    needs_layer,
    SIMULATED,
)

from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


FOLDER = Path(__file__).parent
FILES = ("mechanisms.py", "reported.py")
# These use CuPy, cuSPARSE or the runtime that is linked into cuda.bindings.
WITH_OTHER_LIBRARIES = (
    "cupy_owned|foreign_pool|own_scratch|pageable_host|sparse_operand|stays_fused"
)


@needs_cuda
@needs("triton")
@instantiate_parametrized_tests
class TestScenarios(LivenessTestCase):
    def assertScores(self, mode, match, caught, quiet, files=FILES):
        if mode != "default" and not has_layer(mode):
            self.skipTest(f"needs the layer {mode}")
        options = (
            [f"--{mode}"] * (mode != "default")
            + ["--no-values"] * SIMULATED
            + ["--match", match]
        )
        done = subprocess.run(
            [sys.executable, "run.py", *options, *files],
            cwd=FOLDER,
            capture_output=True,
            text=True,
        )
        expected = f"caught {caught} of {caught}, quiet on {quiet} of {quiet}"
        self.assertEqual(
            (done.returncode, done.stdout.strip()),
            (0, expected),
            done.stdout + done.stderr,
        )

    @parametrize("mode,caught", [("default", 31), ("strict", 35)])
    def test_scores(self, mode, caught):
        self.assertScores(mode, f"^(?!.*({WITH_OTHER_LIBRARIES}))", caught, quiet=18)

    @parametrize("mode", ["default", "strict"])
    def test_programs_that_could_lose_their_checking(self, mode):
        self.assertScores(mode, "", caught=4, quiet=4, files=["unchecked.py"])

    @parametrize("mode,caught,quiet", [("strict", 8, 11), ("compare", 11, 12)])
    def test_graphs_that_go_stale(self, mode, caught, quiet):
        self.assertScores(mode, "", caught, quiet, files=["stale.py"])

    @needs("cuda.bindings")
    @needs_layer("strict")
    def test_faults(self):
        done = subprocess.run(
            [sys.executable, "faults.py"], cwd=FOLDER, capture_output=True, text=True
        )
        self.assertEqual(done.stdout.strip(), "right on 17 of 17", done.stderr)

    @needs_cupy
    @parametrize("mode,caught", [("default", 3), ("strict", 5)])
    def test_scores_with_other_libraries(self, mode, caught):
        self.assertScores(mode, WITH_OTHER_LIBRARIES, caught, quiet=3)


if __name__ == "__main__":
    run_tests()
