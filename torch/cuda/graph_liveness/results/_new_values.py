"""Gives a kernel's arguments other values that are likely to be valid too."""

from __future__ import annotations

import torch

from ._memory import Span
from ._subject import is_inexact


_POINTERS = 1 << 32


def _is_offsets(values: torch.Tensor) -> bool:
    """Such as the cumulative lengths of a batch's sequences."""
    if values.dim() != 1 or len(values) < 2 or values.dtype == torch.bool:
        return False
    return bool(values[0] == 0 and (values.long().diff() >= 0).all())


def _other_numbers(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Each keeps its sign and shrinks, so bounds, zeros and masks still hold."""
    wide = values.to(torch.complex128 if values.is_complex() else torch.float64)
    share = torch.rand(values.shape, generator=generator, device="cpu")
    return wide * (0.9 - share * 0.4) if wide.any() else share


def _other_integers(values: torch.Tensor, turn: int) -> torch.Tensor:
    """Rows move as a whole, so a table still agrees with the lengths beside it."""
    if _is_offsets(values):
        lengths = values.long().diff().roll(turn)
        return torch.cat([values[:1].long(), lengths.cumsum(0)])
    if values.numel() == 1:
        return _smaller_integers(values, turn)
    return values.long().roll(turn, 0)


def _smaller_integers(values: torch.Tensor, turn: int) -> torch.Tensor:
    """It keeps their order, but makes some of them equal."""
    wide = values.long()
    return wide.where((wide <= 1) | (wide >= _POINTERS), (wide - turn).clamp(min=1))


def give_new_values(tensors: list[torch.Tensor], turn: int) -> None:
    """Each turn, from 1 on, makes other values out of the same ones."""
    generator = torch.Generator("cpu").manual_seed(turn)
    # Written as bytes, which raises no version and suits an inference tensor.
    memory = [Span.of(it).bytes() for it in tensors]
    copies = [it.to("cpu", copy=True) for it in memory]
    views = [
        copy.view(it.dtype).as_strided(
            [1 if step == 0 else n for n, step in zip(it.shape, it.stride())],
            it.stride(),
        )
        for it, copy in zip(tensors, copies)
    ]
    new = [
        _other_numbers(it, generator)
        if is_inexact(it.dtype)
        else _other_integers(it, turn)
        for it in views
    ]
    if all(not is_inexact(a.dtype) and a.long().equal(b) for a, b in zip(views, new)):
        new = [_smaller_integers(it, turn) for it in views]
    for live, copy, view, values in zip(memory, copies, views, new):
        # The spans of two arguments may interleave.
        copy.copy_(live)
        view.copy_(values)
        live.copy_(copy)
