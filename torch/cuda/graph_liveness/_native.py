"""Finds the checker's C++ bindings."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from . import _layers


if TYPE_CHECKING:
    from ._bindings import Module

_built_in: ModuleType | None = getattr(torch._C, "_graph_liveness", None)
# PyTorch's translator of C++ errors came after ours, and the latest is tried first.
if _built_in is not None:
    _built_in.translate_errors_first()


def load() -> ModuleType:
    """Raises a RuntimeError if there are none. The add-on replaces this function."""
    if _built_in is None:
        raise RuntimeError("Checking CUDA graph inputs needs a CUDA build of PyTorch.")
    return _built_in


@functools.cache
def native() -> Module:
    bindings: Module = load()  # type: ignore[assignment]
    # Only an example can tell which deleter a slice of a storage has.
    bindings.note_storage_slice(torch.UntypedStorage(2, device="cpu")[:1])
    return bindings


@functools.cache
def why_missing() -> str:
    """Empty if this process has the checker."""
    try:
        native()
    except RuntimeError as error:
        return str(error)
    return ""


def events_by_kind() -> dict[str, str]:
    """What each kind of finding calls its event. A build with no checker has none."""
    if why_missing():
        return {}
    in_cpp = native().events_by_kind()
    return in_cpp | _layers.events_by_kind | in_cpp


def parse_kind(text: str) -> str:
    kind, kinds = text.strip().lower().replace("_", "-"), events_by_kind()
    if not kind or (kinds and kind not in kinds):
        raise ValueError(
            f"'{kind[:80]}' is not a kind of finding. The kinds are {', '.join(kinds)}"
        )
    return kind
