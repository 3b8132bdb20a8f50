"""Prints, as JSON, what the build must know about the torch that the add-on is being installed beside."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


OLDEST_TORCH = (2, 10)


def toolkit_folders() -> list[Path]:
    nvcc = shutil.which("nvcc")
    roots = [
        os.environ.get("CUDA_HOME"),
        nvcc and Path(nvcc).resolve().parents[1],
        "/usr/local/cuda",
    ]
    return [Path(root) for root in roots if root]


def cuda_include_folders(site: Path, major: str) -> list[Path]:
    """A toolkit's headers, or else those in the wheels that torch depends on. Nothing is compiled with nvcc."""
    choices = [[root / "include"] for root in toolkit_folders()]
    # From CUDA 13 on the wheels share one folder. An environment may hold both kinds.
    wheels = [*site.glob(f"nvidia/cu{major}/include")] or [
        folder
        for folder in sorted(site.glob("nvidia/*/include"))
        if not re.fullmatch(r"cu\d+", folder.parent.name)
    ]
    # Only Triton's wheel has the crt/ folder that the runtime's headers include.
    choices.append([*wheels, site / "triton/backends/nvidia/include"])
    needed = (
        "cuda.h",
        "cuda_runtime_api.h",
        "crt/host_defines.h",
        "cublas_v2.h",
        "cusparse.h",
        "cusolverDn.h",
    )
    for folders in choices:
        found = [
            next((f / name for f in folders if (f / name).exists()), None)
            for name in needed
        ]
        if (
            all(found)
            and found[0]
            and re.search(
                rf"#define CUDA_VERSION {major}\d\d\d\b", found[0].read_text()
            )
        ):
            return folders
    sys.exit(
        f"No CUDA {major} headers were found. Install the CUDA {major} toolkit, and set CUDA_HOME to its folder."
    )


def describe() -> dict[str, object]:
    import torch

    # The simulated device and the C++ tests are built for a patched torch too.
    is_patched = hasattr(torch.cuda, "graph_liveness")
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if release < OLDEST_TORCH and not is_patched:
        sys.exit(
            f"The add-on needs torch 2.10 or later, not {torch.__version__}. For 2.6, use the patch series."
        )
    folder, cuda = Path(torch.__file__).parent, torch.version.cuda
    return {
        "folder": str(folder),
        "version": str(torch.__version__),
        "commit": torch.version.git_version,
        "cxx11_abi": int(torch.compiled_with_cxx11_abi()),
        "cuda": cuda or "",
        "cuda_includes": ";".join(
            map(str, cuda_include_folders(folder.parent, cuda.split(".")[0]))
        )
        if cuda
        else "",
    }


def calling_uv() -> Path | None:
    """The /proc folder of the uv that started this build, if one did."""
    process = Path("/proc/self")
    with suppress(OSError):
        while (process / "comm").read_text().strip() != "uv":
            parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
            process = Path("/proc", parent)
        return process
    return None


def locked_environments(process: Path) -> list[Path]:
    found = []
    for descriptor in process.glob("fd/*"):
        with suppress(OSError):
            file = descriptor.readlink()
            if file.name == ".lock" and file.with_name("pyvenv.cfg").exists():
                found.append(file.parent)
    return found


def target_pythons() -> list[str]:
    """The interpreters that the installer may be working for, the likeliest first."""
    activated = [
        f"{os.environ[name]}/bin/python"
        for name in ("VIRTUAL_ENV", "CONDA_PREFIX")
        if name in os.environ
    ]
    uv = calling_uv()
    if uv is None:
        return [sys.executable, *activated]
    # uv tells a build nothing of its target, but keeps that venv locked while it installs.
    locked = [f"{folder}/bin/python" for folder in locked_environments(uv)]
    # With no lock, uv runs another installer, or its target is the interpreter that the build's venv was made from.
    return locked or [sys.executable, os.path.realpath(sys.executable), *activated]


def look_outside_build_isolation() -> int:
    """pip hides the target environment through variables, which -E ignores."""
    probe = f"import importlib.util as u, sys; sys.exit(not u.find_spec('torch') or sys.hexversion != {sys.hexversion})"
    for python in filter(os.path.exists, target_pythons()):
        if (
            subprocess.run(
                [python, "-E", "-c", probe], cwd=Path(__file__).parent, check=False
            ).returncode
            == 0
        ):
            return subprocess.run([python, "-E", __file__], check=False).returncode
    sys.exit(
        "torch is not installed here. Install it first; if it is, pass --no-build-isolation."
    )


if __name__ == "__main__":
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    if importlib.util.find_spec("torch") is None:
        sys.exit(look_outside_build_isolation())
    print(json.dumps(describe()))
