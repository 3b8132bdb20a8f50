"""Triton kernels for the liveness suites. Import it inside a test: Triton may be missing."""

import triton
import triton.language as tl


@triton.jit
def negate(source, target, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(target + offsets, -tl.load(source + offsets))


@triton.jit
def negate_tile(source, target):
    target.store([0, 0], -source.load([0, 0]))


@triton.jit
def clear_each(table, SIZE: tl.constexpr):
    target = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(target + tl.arange(0, SIZE), tl.zeros((SIZE,), tl.float32))


@triton.jit
def scale_first(source, target, length, factor, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    values = tl.load(source + offsets, mask=offsets < length, other=0.0)
    tl.store(target + offsets, values * factor)


@triton.jit
def wait_for_flag(flag):
    while tl.load(flag, volatile=True) == 0:
        pass
