"""Small pieces of text that the report and the table share."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ._findings import ExternalInput, Use


MAX_LISTED = 4


def printable(text: str) -> str:
    """Escapes what would break a line, drive a terminal or fail to encode."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode()
        for char in text
    )


def format_size(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def format_list(items: Sequence[str], total: int = 0) -> str:
    """The first few. `total` also counts the items that have no text."""
    shown = list(items[:MAX_LISTED])
    return ", ".join(shown + ["..."] * (max(total, len(items)) > len(shown) > 0))


def _covers_all(use: Use, found: ExternalInput) -> bool:
    dtype = vars(torch).get(use.dtype)
    itemsize = dtype.itemsize if isinstance(dtype, torch.dtype) else 0
    return math.prod(use.shape) * itemsize == found.size


def is_view(found: ExternalInput) -> bool:
    """Whether the graph saw tensors there, and none of the allocation's size."""
    whole = [_covers_all(use, found) for use in found.uses if use.dtype]
    return bool(found.size and whole) and not any(whole)


def format_tensor(found: ExternalInput) -> str:
    """The whole tensor, or else the first view. Empty if no op was passed it."""
    typed = [use for use in found.uses if use.dtype]
    use = max(typed, key=lambda use: _covers_all(use, found), default=None)
    return printable(f"{use.dtype}{list(use.shape)}") if use else ""


def short_symbol(name: str) -> str:
    """A C++ name without its return type, template arguments and parameters."""
    kept, depth = [], 0
    for char in name.replace("(anonymous namespace)::", ""):
        if char in "<(":
            depth += 1
        elif char in ">)" and depth:
            depth -= 1
        elif not depth:
            kept.append(char)
    words = "".join(kept).removesuffix(" const").split()
    return words[-1] if words else name


def format_user(use: Use, verbose: bool = False) -> str:
    kernel = use.kernel if verbose else short_symbol(use.kernel)
    if use.op and kernel:
        return f"{use.op}, in kernel {kernel}"
    return use.op or (f"kernel {kernel}" if kernel else "the graph")
