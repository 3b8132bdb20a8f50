# Owner(s): ["module: cuda graphs"]
"""Runs cmake/GraphLiveness.cmake in a small project that is laid out as PyTorch is."""

import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


MODULE = Path(__file__).resolve().parents[2] / "cmake/GraphLiveness.cmake"
SOURCES = {
    "c10_cuda": ["c10/cuda/liveness/Table.cpp"],
    "torch_cuda": ["aten/src/ATen/cuda/liveness/checks/Dead.cpp"],
    "torch_python": [
        "torch/csrc/cuda/liveness/Bindings.cpp",
        "torch/csrc/cuda/liveness/Frames.c",
    ],
}


def library(target):
    return (
        f"add_library({target} SHARED ${{Torch_SOURCE_DIR}}/own.cpp)\n"
        f'file(GENERATE OUTPUT ${{CMAKE_BINARY_DIR}}/{target}.txt CONTENT "$<TARGET_PROPERTY:{target},SOURCES>")\n'
    )


@unittest.skipUnless(shutil.which("cmake"), "needs CMake")
@instantiate_parametrized_tests
class TestBuildLists(TestCase):
    @parametrize("python", [False, True])
    def test_each_library_gets_its_sources(self, python):
        root = Path(tempfile.mkdtemp()).resolve()
        self.addCleanup(shutil.rmtree, root)
        files = {
            "CMakeLists.txt": "cmake_minimum_required(VERSION 3.18)\nproject(Torch CXX C)\n"
            "add_subdirectory(c10)\nadd_subdirectory(caffe2)\n",
            "c10/CMakeLists.txt": "project(c10 CXX)\nadd_subdirectory(cuda)\n",
            "c10/cuda/CMakeLists.txt": "include(../../cmake/GraphLiveness.cmake)\n"
            + library("c10_cuda"),
            "caffe2/CMakeLists.txt": library("torch_cuda")
            + "add_subdirectory(../torch torch)\n",
            "torch/CMakeLists.txt": library("torch_python") if python else "",
            "cmake/GraphLiveness.cmake": MODULE.read_text(),
            "own.cpp": "",
            **{path: "" for paths in SOURCES.values() for path in paths},
        }
        for path, text in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)
        subprocess.run(
            ["cmake", "-G", "Ninja", "-S", root, "-B", root / "build"], check=True
        )
        for target, paths in SOURCES.items():
            if python or target != "torch_python":
                listed = (root / f"build/{target}.txt").read_text().split(";")
                self.assertEqual(
                    sorted(listed), sorted(str(root / p) for p in ["own.cpp", *paths])
                )


if __name__ == "__main__":
    run_tests()
