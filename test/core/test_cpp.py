# Owner(s): ["module: cuda graphs"]
"""Builds and runs the GoogleTest suite of the checker's core.

LIVENESS_SANITIZE=address,undefined or LIVENESS_SANITIZE=thread adds those sanitizers.
"""

import os
import re
import subprocess
import unittest
import zlib
from pathlib import Path

from filelock import FileLock

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    IS_LINUX,
    parametrize,
    run_tests,
    TestCase,
)


SOURCES = Path(__file__).resolve().parents[1] / "cpp/graph_liveness"
NAMES = [
    f"{suite}.{name}"
    for file in sorted(SOURCES.glob("*Test.cpp"))
    for suite, name in re.findall(r"^TEST\(\s*(\w+),\s*(\w+)\)", file.read_text(), re.M)
]


def run(*command):
    # A sanitizer's runtime must be the first library loaded.
    command = ["env", "-u", "LD_PRELOAD", *command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    if "Could NOT find GTest" in done.stderr:
        raise unittest.SkipTest("needs GoogleTest")
    if done.returncode != 0:
        raise AssertionError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@unittest.skipUnless(IS_LINUX, "builds with GCC's options")
@instantiate_parametrized_tests
class TestCore(TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        options = [
            f"-DTORCH_FOLDER={Path(torch.__file__).parent}",
            f"-DTORCH_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            f"-DSANITIZE={os.environ.get('LIVENESS_SANITIZE', '')}",
        ]
        key = zlib.crc32(repr((options, torch.__version__)).encode())
        build = SOURCES.parents[2] / f"build/core-test-{key:08x}"
        build.mkdir(parents=True, exist_ok=True)
        with FileLock(build / "lock"):
            run("cmake", "-G", "Ninja", "-S", SOURCES, "-B", build, *options)
            run("cmake", "--build", build)
        cls.program = build / "core_test"

    def test_every_test_is_run(self):
        listed = re.findall(r"^  \w+", run(self.program, "--gtest_list_tests"), re.M)
        self.assertEqual(len(listed), len(NAMES))

    @parametrize("name", NAMES, name_fn=lambda name: name.replace(".", "_"))
    def test_cpp(self, name):
        output = run(self.program, f"--gtest_filter={name}", "--gtest_break_on_failure")
        self.assertIn("[  PASSED  ] 1 test.", output)


if __name__ == "__main__":
    run_tests()
