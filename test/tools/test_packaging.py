# Owner(s): ["module: cuda graphs"]
"""Which wheel an installer picks, and which torch and headers a build finds. The torches are empty ones."""

import importlib.util
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import unittest
import venv
from pathlib import Path
from unittest import mock

from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


REPO = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(REPO / "tools"), str(REPO / "cmake")]

import find_torch  # noqa: E402
import pin_wheel  # noqa: E402


# Without the settings that would name an index, a folder of wheels or an environment.
ENV = {
    key: value
    for key, value in os.environ.items()
    if not key.startswith(("PIP_", "UV_", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_"))
}


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


class InFolder(TestCase):
    def setUp(self):
        super().setUp()
        self.top = Path(tempfile.mkdtemp(suffix=" with spaces")).resolve()
        self.addCleanup(shutil.rmtree, self.top)


@unittest.skipUnless(importlib.util.find_spec("wheel"), "needs wheel")
class TestPinnedWheels(InFolder):
    def wheel(self, name, version):
        info = f"{name}-{version}.dist-info"
        files = {
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n\nVersion: in the text\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        folder = Path(tempfile.mkdtemp(dir=self.top))
        write(folder, files)
        pin_wheel._wheel("pack", "--dest-dir", self.top, folder)
        return self.top / f"{name}-{version}-py3-none-any.whl"

    def test_pip_picks_the_wheel_for_its_torch(self):
        wanted = {
            "2.11.0": "0.1.0+torch2.11.0",
            "2.13.0": "0.1.0+torch2.13.0",
            "2.13.0+cpu": "0.1.0+torch2.13.0.cpu",
        }
        for torch in wanted:
            pin_wheel.pin(self.wheel("torch_graph_liveness", "0.1.0"), torch)
        self.assertEqual(len(list(self.top.glob("*.whl"))), 3)
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--dry-run"]
        pip += ["--ignore-installed", "--report=-", "--find-links", self.top]
        for torch, version in wanted.items():
            self.wheel("torch", torch)
            report = subprocess.check_output(
                [*pip, f"torch=={torch}", "torch-graph-liveness"],
                env={**ENV, "PIP_CONFIG_FILE": os.devnull},
            )
            chosen = [
                each["metadata"]["version"] for each in json.loads(report)["install"]
            ]
            self.assertEqual(sorted(chosen), [version, torch])

    @unittest.skipUnless(
        importlib.util.find_spec("scikit_build_core"), "needs scikit-build-core"
    )
    def test_pip_upgrades_the_first_release(self):
        source = REPO / "torch/cuda/graph_liveness/_version.py"
        version = runpy.run_path(str(source))["__version__"]
        target = self.top / "venv"
        venv.create(target, symlinks=True)

        def pip(*args):
            command = [sys.executable, "-m", "pip", "-q", *args, "--no-index"]
            env = {**ENV, "PIP_CONFIG_FILE": os.devnull}
            subprocess.run(command, env=env, check=True)

        def upgrade():
            wanted = "--find-links", self.top, "torch==2.11.0", "torch-graph-liveness"
            pip("--python", target, "install", "--upgrade", *wanted)
            return sorted(it.stem for it in target.glob("lib/*/*/*.dist-info"))

        old = "torch_graph_liveness-0.1.0+torch2.11.0"
        self.wheel("torch", "2.11.0")
        pin_wheel.pin(self.wheel("torch_graph_liveness", "0.1.0"), "2.11.0")
        self.assertEqual(upgrade(), ["torch-2.11.0", old])
        # The project's own metadata, with nothing compiled.
        options = "--no-build-isolation", "--config-settings=wheel.cmake=false"
        for torch in ("2.11.0", "2.13.0"):
            pip("wheel", *options, "--wheel-dir", self.top, REPO)
            (built,) = self.top.glob(f"torch_graph_liveness-{version}-*.whl")
            pin_wheel.pin(built, torch)
        self.wheel("torch", "2.13.0")
        new = f"torch_graph_liveness-{version}+torch2.11.0"
        self.assertNotEqual(new, old)
        self.assertEqual(upgrade(), ["torch-2.11.0", new])

    def test_refuses_a_wheel_that_is_pinned(self):
        wheel = self.wheel("torch_graph_liveness", "0.1.0+torch2.11.0")
        done = subprocess.run(
            [sys.executable, pin_wheel.__file__, wheel], capture_output=True, text=True
        )
        self.assertEqual(done.returncode, 2)
        self.assertIn("not a wheel with a plain version", done.stderr)


@unittest.skipUnless(shutil.which("uv"), "needs uv")
@instantiate_parametrized_tests
class TestUv(InFolder):
    TORCH = """
import types
__version__ = "{}"
version = types.SimpleNamespace(cuda=None, git_version="")
cuda = types.SimpleNamespace()
compiled_with_cxx11_abi = bool
"""
    # It ends the build with what the real one would have been told.
    BACKEND = f"""
import subprocess, sys

def build_wheel(*args, **options):
    subprocess.run([sys.executable, {find_torch.__file__!r}])
    sys.exit(1)
"""

    def environment(self, name, torch):
        folder = self.top / name
        venv.create(folder, symlinks=True)
        if torch:
            (site,) = folder.glob("lib/*/site-packages")
            write(site, {"torch/__init__.py": self.TORCH.format(torch)})
        return folder

    def install(self, *options):
        project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        write(self.top, {"pyproject.toml": project, "backend.py": self.BACKEND})
        # An active base environment of conda, which uv passes over.
        conda = str(self.environment("conda", "2.99.0"))
        return subprocess.run(
            ["uv", "pip", "install", "--offline", "--no-cache", *options, "."],
            cwd=self.top,
            env={**ENV, "CONDA_PREFIX": conda, "_CONDA_ROOT": conda},
            capture_output=True,
            text=True,
        ).stderr

    @parametrize("named", [False, True])
    def test_finds_the_torch_of_a_venv_that_is_not_activated(self, named):
        self.environment(".venv", "2.21.0")
        options = ["--python", self.environment("other", "2.22.0")] * named
        self.assertIn(f'"2.{21 + named}.0"', self.install(*options))

    def test_takes_no_other_torch_for_a_venv_that_has_none(self):
        said = self.install("--python", self.environment("empty", None))
        self.assertIn("torch is not installed here", " ".join(said.split()))


@instantiate_parametrized_tests
class TestCudaHeaders(InFolder):
    @parametrize("major", ["12", "13"])
    def test_wheels_of_two_cudas_in_one_environment(self, major):
        libraries = ("cublas_v2.h", "cusparse.h", "cusolverDn.h", "cuda_runtime_api.h")
        write(
            self.top,
            {
                "nvidia/cuda_runtime/include/cuda.h": "#define CUDA_VERSION 12080\n",
                "nvidia/cu13/include/cuda.h": "#define CUDA_VERSION 13000\n",
                "triton/backends/nvidia/include/crt/host_defines.h": "",
                **{f"nvidia/cublas/include/{name}": "" for name in libraries},
                **{f"nvidia/cu13/include/{name}": "" for name in libraries},
            },
        )
        with mock.patch.object(find_torch, "toolkit_folders", list):
            folders = find_torch.cuda_include_folders(self.top, major)
        wheels = ["cublas", "cuda_runtime"] if major == "12" else ["cu13"]
        self.assertEqual([each.parent.name for each in folders], [*wheels, "nvidia"])


if __name__ == "__main__":
    run_tests()
