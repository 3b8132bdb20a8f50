# Owner(s): ["module: cuda graphs"]
"""How the installed add-on loads, each case in a new process. Needs no GPU."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

import torch
from torch.testing._internal.common_utils import run_tests, TestCase


INSTALLED = importlib.util.find_spec("torch_graph_liveness")
PRELUDE = """
import sys

def state():
    import torch
    wrapped = hasattr(torch.cuda.CUDAGraph, "check_inputs")
    print("checker" * wrapped or "-", "guard" * ("ZeroTensorCopy" in torch._C._dispatch_dump("aten::copy_")) or "-")

def ask():
    import torch
    try:
        torch.cuda.make_graphed_callables(None, (), check_input_liveness=True)
    except RuntimeError as error:
        print(error)
"""


@unittest.skipUnless(INSTALLED, "the add-on is not installed")
class TestInstall(TestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def run_python(self, source, autoload=True, warnings="always::UserWarning"):
        """Returns the lines of its output, and its standard error."""
        done = subprocess.run(
            [
                sys.executable,
                "-W",
                warnings,
                "-c",
                PRELUDE + textwrap.dedent(source),
            ],
            cwd=self.folder,
            env={
                **os.environ,
                "TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(autoload)),
                "PYTHONPATH": os.pathsep.join([str(self.folder), *sys.path]),
            },
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout.splitlines(), done.stderr

    def shadow(self, **built_for):
        """Puts a copy of the add-on ahead of the installed one. It has no libraries, so loading one fails."""
        copy = self.folder / "torch_graph_liveness"
        shutil.copytree(
            Path(INSTALLED.origin).parent,
            copy,
            ignore=shutil.ignore_patterns("*.so", "__pycache__"),
        )
        with open(copy / "_built_for.py", "a") as file:
            file.writelines(
                f"{name} = {value!r}\n" for name, value in built_for.items()
            )

    def test_importing_torch_loads_it_in_silence_and_leaves_cuda_alone(self):
        source = """
            state()
            print("torch_graph_liveness._C" in sys.modules, sys.modules["torch"].cuda.is_initialized())
        """
        self.assertEqual(
            self.run_python(source), (["checker guard", "False False"], "")
        )

    def test_imported_before_torch(self):
        source = "import torch_graph_liveness; print('torch' in sys.modules); torch_graph_liveness.install(); state()"
        self.assertEqual(self.run_python(source), (["False", "checker guard"], ""))

    def test_version_is_the_installed_one(self):
        source = """
            from importlib import metadata
            import torch, torch_graph_liveness
            print(metadata.version("torch-graph-liveness").partition("+")[0])
            print(torch_graph_liveness.__version__, torch.cuda.graph_liveness.__version__)
        """
        installed, ours = self.run_python(source)[0]
        self.assertEqual(ours.split(), [installed, installed])

    def test_with_autoload_off(self):
        source = """
            import torch_graph_liveness
            from torch.cuda import CUDAGraph
            state()
            torch_graph_liveness.install()
            state()
            replay = CUDAGraph.replay
            torch_graph_liveness.install()
            print(CUDAGraph.replay is replay)
        """
        self.assertEqual(
            self.run_python(source, autoload=False),
            (["- -", "checker guard", "True"], ""),
        )

    def test_modes_can_be_set_with_no_checker(self):
        self.shadow(CUDA=False)
        source = """
            from torch.cuda.graph_liveness import get_mode, set_mode
            set_mode("Warn, strict")
            print(get_mode())
        """
        self.assertEqual(self.run_python(source)[0], ["strict,warn"])

    def test_a_mismatch_does_not_break_import_when_warnings_are_errors(self):
        self.shadow(TORCH_VERSION="2.0.1")
        lines, errors = self.run_python("state()", warnings="error::UserWarning")
        self.assertEqual(lines, ["checker -"])
        self.assertIn("built for torch 2.0.1", errors)

    def assertOff(self, message):
        (state, refusal), warnings = self.run_python("state(); ask()")
        self.assertEqual(state, "checker -")
        self.assertRegex(refusal, f"{message}.*To rebuild it, run .*pip install")
        self.assertEqual(warnings.count("Warning"), 1, warnings)
        self.assertIn("To rebuild it", warnings)

    def test_built_for_another_release(self):
        self.shadow(TORCH_VERSION="2.0.1")
        self.assertOff(r"built for torch 2\.0\.1, but this is torch \d")

    def test_built_for_another_commit(self):
        self.shadow(TORCH_COMMIT="abc123")
        self.assertOff(rf"\(abc123\), but this is .*\({torch.version.git_version}\)")

    def test_its_libraries_are_missing(self):
        self.shadow(CUDA=True)
        self.assertOff("cannot load its extension")

    def test_steps_aside_for_a_patched_torch_of_any_release(self):
        self.shadow(TORCH_VERSION="2.0.1")
        source = """
            import torch, torch_graph_liveness
            torch.cuda.graph_liveness = "built in"
            torch._C._dispatch_dump = lambda name: "ZeroTensor: registered at aten/src/ATen/ZeroTensorCopy.cpp"
            torch_graph_liveness.install()
            state()
            print(torch.cuda.graph_liveness)
        """
        self.assertEqual(
            self.run_python(source, autoload=False), (["- guard", "built in"], "")
        )

    def test_adds_the_guard_to_a_torch_that_has_only_the_checker(self):
        source = """
            import torch, torch_graph_liveness
            torch.cuda.graph_liveness = "built in"
            torch_graph_liveness.install()
            state()
        """
        self.assertEqual(self.run_python(source, autoload=False), (["- guard"], ""))


if __name__ == "__main__":
    run_tests()
