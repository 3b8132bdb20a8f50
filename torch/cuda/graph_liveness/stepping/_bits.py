"""Reads and marks the NaNs in a graph's memory."""

from __future__ import annotations

import math

import torch

from ..results._memory import readable, Span, work_device


_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def mark_for(tensor: torch.Tensor) -> int:
    """The bits of a NaN that no arithmetic makes. A byte has no such choice."""
    return -1 if real(tensor).itemsize == 1 else -38


def can_be_nan(tensor: torch.Tensor) -> bool:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return is_inexact and "float4" not in str(tensor.dtype)


def real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.itemsize])


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Few ops take a float of one byte."""
    return tensor.bfloat16() if tensor.itemsize == 1 else tensor


def has_nan(tensor: torch.Tensor) -> bool:
    """A maximum needs no memory, and infinities do not make it a NaN."""
    return math.isnan(widened(readable(real(tensor))).max().item())


def default_nan(dtype: torch.dtype) -> torch.Tensor:
    """The bits of C++'s quiet NaN, which no arithmetic of a GPU's makes either."""
    return bits_of(torch.full((), math.nan, dtype=dtype, device="cpu"))


def set_bits(tensor: torch.Tensor, bits: torch.Tensor) -> None:
    # An expanded tensor refuses to be written.
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor, bits = tensor[once], bits[once]
    if work_device(tensor.device) == tensor.device:
        bits_of(tensor).copy_(bits)
        torch.cuda.current_stream(tensor.device).synchronize()
        return
    live = Span.of(tensor).bytes()
    copy = live.cpu()
    copy.view(bits.dtype).as_strided(tensor.shape, tensor.stride()).copy_(bits)
    live.copy_(copy)
