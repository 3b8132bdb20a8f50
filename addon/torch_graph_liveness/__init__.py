"""Adds the CUDA graph liveness checker and the zero-tensor copy guard to a stock torch.

`import torch` calls `install()`. This file must not import torch itself: if it were imported first, torch would
look for `install` before it is defined.
"""

from ._version import __version__ as __version__


__all__ = ["install"]


def install() -> None:
    """Turn the add-on on. Needed only with TORCH_DEVICE_BACKEND_AUTOLOAD=0; a second call does nothing."""
    import torch  # noqa: F401

    from ._install import install_once

    install_once()
