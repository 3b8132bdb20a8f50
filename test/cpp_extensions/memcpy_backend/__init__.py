"""Builds and loads the ``memcpy`` device. This module is also its ``torch.memcpy``."""

import hashlib
import shlex
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.utils import cpp_extension


DEVICE = "memcpy"


def load() -> None:
    """Make ``memcpy`` the accelerator of this process, in place of CUDA and for good."""
    # The extension cache is shared by every torch of one Python version.
    install = hashlib.sha256(
        f"{torch.__file__} {torch.__version__}".encode()
    ).hexdigest()[:12]
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, sys.modules[__name__])
    # cpp_extension passes this folder to the shell unquoted, which fails if it holds a space.
    with mock.patch.object(
        cpp_extension, "TORCH_LIB_PATH", shlex.quote(cpp_extension.TORCH_LIB_PATH)
    ):
        cpp_extension.load(
            f"memcpy_backend_{install}",
            [str(Path(__file__).with_name("memcpy_backend.cpp"))],
            is_python_module=False,
        )


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def manual_seed_all(seed: int) -> None:
    """Random numbers come from the CPU's generator."""


def _is_in_bad_fork() -> bool:
    return False
