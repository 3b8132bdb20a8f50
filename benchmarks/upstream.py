"""PyTorch's own Python tracker, as the peer of the benchmarks. It is taken from an official wheel, never stored."""

from __future__ import annotations

import contextlib
import runpy
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch


RELEASE = "2.14.1"
MEMBER = "torch/utils/_cuda_debug.py"


def find(cache: Path) -> Path:
    """Raises OSError if it cannot be had."""
    installed = Path(torch.__file__).parents[1] / MEMBER
    saved = cache / f"upstream_tracker_{RELEASE}.py"
    if installed.exists():
        return installed
    if not saved.exists():
        with tempfile.TemporaryDirectory() as folder:
            download = [
                "download",
                "--no-deps",
                "--only-binary=:all:",
                "--retries=1",
                f"torch=={RELEASE}",
            ]
            if subprocess.run(
                [sys.executable, "-m", "pip", *download, "-d", folder],
                stdout=sys.stderr,
            ).returncode:
                raise OSError(f"pip could not download torch {RELEASE}")
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                saved.write_bytes(wheel.read(MEMBER))
    return saved


class Tracker:
    """Drives it as torch.cuda.CUDAGraph does in the releases that have it."""

    def __init__(self, path: str) -> None:
        self._class = runpy.run_path(path)["_CUDAGraphInputLivenessTracker"]

    @contextlib.contextmanager
    def capture(
        self, graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream
    ) -> Iterator[Callable[[], None]]:
        """Yields the graph's checked replay."""
        tracker = self._class()

        def replay() -> None:
            tracker.check_alive([graph.pool()])
            graph.replay()

        with torch.cuda.graph(graph, stream=stream):
            tracker.start()
            yield replay
        tracker.stop()
