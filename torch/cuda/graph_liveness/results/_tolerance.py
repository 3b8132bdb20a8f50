"""Decides whether two runs differ by more than rounding.

docs/results.md gives the rules, under "What counts as equal".
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from .._findings import ExternalInput
from ._subject import is_inexact, Source, Subject, Window


# The share of a tensor's largest value that rounding may cost, by precision.
_DOUBLE, _SINGLE, _HALF, _BFLOAT = 1e-9, 1e-4, 1e-2, 2**-4
# Under autocast the inputs are float32, and only the kernels that read them tell.
_KERNELS = {
    _BFLOAT: "(?i)bfloat16|bf16|triton.*to_copy",
    _HALF: "float16|Half|f16|tf32",
}
# The ops that each of PyTorch's settings for TF32 applies to.
_TF32 = {"matmul": "mm|linear", "conv": "convolution", "rnn": "rnn"}
# Logits are masked with values that say nothing about the size of the others.
_MASKED = 9984.0
# A gradient that is truly zero comes out as rounding error of its peers' size.
_PEER_SHARE = 1 / 8
_NEIGHBOURS = 64


def _share_for(dtype: object) -> float:
    if not isinstance(dtype, torch.dtype) or not is_inexact(dtype):
        return 0.0
    if dtype in (torch.float16, torch.complex32):
        return _HALF
    bits = dtype.itemsize * (4 if dtype.is_complex else 8)
    return {64: _DOUBLE, 32: _SINGLE}.get(bits, _BFLOAT)


def _allows_tf32(family: str) -> bool:
    is_product = family == "matmul"
    library: Any = torch.backends.cuda.matmul if is_product else torch.backends.cudnn
    # Where there is a newer setting, reading the old one raises once that is used.
    if not hasattr(torch.backends, "fp32_precision"):
        return bool(library.allow_tf32)
    setting = library if is_product else getattr(library, family)
    return bool(setting.fp32_precision == "tf32")


def coarsest_share(inputs: Iterable[ExternalInput]) -> float:
    """A float32 result is no finer than the arithmetic that led to it."""
    uses = [use for found in inputs for use in found.uses]
    shares = {_share_for(vars(torch).get(name)) for name in {it.dtype for it in uses}}
    kernels = "\n".join({it.kernel for it in uses if it.dtype in ("float32", "")})
    shares |= {share for share, sign in _KERNELS.items() if re.search(sign, kernels)}
    ops = " ".join({it.op for it in uses if it.dtype == "float32"})
    if any(re.search(sign, ops) and _allows_tf32(it) for it, sign in _TF32.items()):
        shares.add(_HALF)
    return max(shares, default=0.0)


class Role(NamedTuple):
    """What training makes of a tensor: a "weight", a "grad" or a key of its state."""

    name: str
    # The address of the weight that it belongs to.
    weight: int


class Measure(NamedTuple):
    """In one norm: of the error, the reference's values, and its change to them."""

    error: float
    size: float
    change: float


class Limits(NamedTuple):
    # An error above this is too large for the tensor's values.
    gross: float
    # One above this is too large if the step adds to the tensor.
    fine: float


class Judge:
    def __init__(
        self,
        subjects: list[Subject],
        roles: dict[Hashable, Role],
        share: float,
        given: tuple[float, float] | None,
    ) -> None:
        self._share, self._given = share, given
        self._roles = {it: roles[it.key] for it in subjects if it.key in roles}
        self._families: dict[Hashable, list[Subject]] = {}
        for subject, role in self._roles.items():
            self._families.setdefault(role.weight, []).append(subject)
        self._measures: dict[Subject, Measure] = {}
        self._peers: dict[str, tuple[float, float]] = {}

    def share(self, subject: Subject) -> float:
        dtypes = subject.tensor.dtype, subject.expected(0, 1).dtype
        own = min(map(_share_for, dtypes)) and max(map(_share_for, dtypes))
        return max(own, self._share) if own else 0.0

    def _is_weight(self, subject: Subject) -> bool:
        role = self._roles.get(subject)
        return bool(role and role.name == "weight" and subject.before)

    def errors(self, subject: Subject, window: Window) -> torch.Tensor:
        if self._given and is_inexact(subject.tensor.dtype):
            rtol, atol = self._given
            distance = (window.actual - window.expected).abs()
            error = distance - atol - rtol * window.expected.abs()
            error = error.nan_to_num(math.inf, math.inf).clamp(min=0)
            return error.where(window.differs, 0)
        if not self._is_weight(subject):
            return window.error
        is_unsteady = self._is_unsteady(subject, window) & window.error.isfinite()
        return window.error.masked_fill(is_unsteady, 0)

    def _is_unsteady(self, weight: Subject, window: Window) -> torch.Tensor:
        """Adam takes a whole step on a gradient that is only rounding error.

        Such elements are judged by the gradient and the moments, and not by the weight.
        """
        found = torch.zeros_like(window.differs)
        for it in self._families[self._roles[weight].weight]:
            layout = it.tensor.shape, it.order
            is_alike = layout == (weight.tensor.shape, weight.order)
            if is_alike and not self._is_weight(it) and window.start in it.differing:
                its = it.window(window.start, it.actual(), it.expected)
                step = its.expected - its.before * (self._roles[it].name != "grad")
                found |= its.error > self.share(it) * step.abs()
        return found

    def _norm(self, subject: Subject, values: torch.Tensor) -> torch.Tensor:
        """Training flips single elements, as at a ReLU, so there all count together."""
        order = 2 if subject in self._roles else math.inf
        norm: torch.Tensor = torch.linalg.vector_norm(values, order)
        return norm

    def _total(self, subject: Subject, parts: list[list[torch.Tensor]]) -> list[float]:
        columns = (torch.stack(column) for column in zip(*parts))
        return torch.stack([self._norm(subject, it) for it in columns]).tolist()

    def measure(self, subject: Subject) -> Measure:
        if subject not in self._measures:
            parts = []
            for it in subject.windows():
                size = it.expected.abs().nan_to_num(0, 0)
                size *= it.differs | (size < _MASKED)
                if subject.is_state:
                    size *= _near(it.reference_wrote)
                change = (it.expected - it.before).abs().nan_to_num(0, 0)
                figures = self.errors(subject, it), size, change
                parts.append([self._norm(subject, each) for each in figures])
            totals = self._total(subject, parts) if parts else (0.0, 0.0, 0.0)
            self._measures[subject] = Measure(*totals)
        return self._measures[subject]

    def distance(self, subject: Subject, earlier: Source) -> float:
        """Between the last replay and an earlier one."""
        parts = [[self._norm(subject, it.error)] for it in subject.windows(earlier)]
        return self._total(subject, parts)[0]

    def _largest_peer(self, name: str) -> tuple[float, float]:
        """Its size and change, for one element."""
        if name not in self._peers:
            peers = [it for it, role in self._roles.items() if role.name == name]
            found = [(self.measure(it), it.tensor.numel() ** 0.5) for it in peers]
            self._peers[name] = (
                max(it.size / root for it, root in found),
                max(it.change / root for it, root in found),
            )
        return self._peers[name]

    def limits(self, subject: Subject) -> Limits:
        if self._given or not (share := self.share(subject)):
            return Limits(0.0, 0.0)
        _, size, change = self.measure(subject)
        # A change is a difference of rounded values, so it has about half their digits.
        root = math.sqrt(share)
        if self._is_weight(subject):
            return Limits(root * change, root * change)
        gross, role = share * size, self._roles.get(subject)
        if role:
            floor = _PEER_SHARE * math.sqrt(subject.tensor.numel())
            peer_size, peer_change = self._largest_peer(role.name)
            size, change = (
                max(size, floor * peer_size),
                max(change, floor * peer_change),
            )
            gross = root * size
        return Limits(gross, min(gross, root * change) if subject.is_state else gross)

    def is_over(self, subject: Subject, window: Window, limit: float) -> torch.Tensor:
        """The elements to show, of a subject whose error is over the limit."""
        if subject in self._roles:
            limit /= math.sqrt(subject.tensor.numel())
        return self.errors(subject, window) > limit


def _near(marked: torch.Tensor) -> torch.Tensor:
    """A row that is written again with the same values shows only where it rounds."""
    padded = torch.nn.functional.pad(marked, (0, -len(marked) % _NEIGHBOURS))
    blocks = padded.view(-1, _NEIGHBOURS).any(1, keepdim=True)
    return blocks.expand(-1, _NEIGHBOURS).reshape(-1)[: len(marked)]
