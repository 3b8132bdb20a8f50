"""The source files that an official wheel holds, under the paths that they have in a source tree."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

from .errors import SeriesError


# The library into which a source file is compiled, by the start of its path.
_LIBRARIES = {
    "aten/src/ATen/cuda/": "torch_cuda",
    "aten/": "torch_cpu",
    "c10/cuda/": "c10_cuda",
    "torch/csrc/cuda/": "torch_python",
}


def _member(path: str) -> str | None:
    if path.endswith((".h", ".cuh", ".hpp")):
        return f"torch/include/{path.removeprefix('aten/src/')}"
    return (
        path
        if path.startswith(("torch/", "torchgen/")) and path.endswith((".py", ".pyi"))
        else None
    )


class Wheel:
    """A wheel file, an installed torch folder, or a virtual environment that has one."""

    def __init__(self, location: Path) -> None:
        self._top: Path | zipfile.Path
        if location.is_dir():
            self._top = (
                next(location.glob("lib/*/site-packages/torch"), location)
                .resolve()
                .parent
            )
        elif zipfile.is_zipfile(location):
            self._top = zipfile.Path(location)
        else:
            raise SeriesError(f"{location} is neither a folder nor a wheel")
        version = re.search(
            rb"__version__ = ['\"]([^+'\"]+)", self.read("torch/version.py") or b""
        )
        if version is None:
            raise SeriesError(f"{location} holds no torch/version.py")
        self.version = version[1].decode()
        self._libraries: dict[str, bytes | None] = {}

    def read(self, path: str) -> bytes | None:
        member = _member(path)
        if member is None or not (self._top / member).is_file():
            return None
        return (self._top / member).read_bytes()

    def covers(self, path: str) -> bool:
        """Wheels hold every Python file of the package, but not every header."""
        return self.read(path) is not None or _member(path) == path

    def library_of(self, path: str) -> bytes | None:
        names = (name for start, name in _LIBRARIES.items() if path.startswith(start))
        name = next(names, None)
        if name is None or not path.endswith(".cpp"):
            return None
        if name not in self._libraries:
            file = self._top / f"torch/lib/lib{name}.so"
            self._libraries[name] = file.read_bytes() if file.is_file() else None
        return self._libraries[name]


def download(version: str, cache: Path) -> Path:
    """Gets the wheel from the index that pip is set up for, unless `cache` has it."""

    def cached() -> Path | None:
        return next(
            (
                file
                for file in cache.glob(f"torch-{version}[-+]*.whl")
                if zipfile.is_zipfile(file)
            ),
            None,
        )

    if cached() is None:
        print(f"Downloading torch {version} into {cache}", flush=True)
        pip = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--quiet",
            "--no-deps",
            "--only-binary=:all:",
        ]
        # Pip would prefer a CPU build, which lacks the libraries that confirm the hunks.
        wanted = f"torch=={version},!={version}+cpu"
        subprocess.run([*pip, "--dest", str(cache), wanted], check=False)
    file = cached()
    if file is None:
        raise SeriesError(
            f"pip could not get torch {version}. Pass a wheel or an installed torch of that version."
        )
    return file
