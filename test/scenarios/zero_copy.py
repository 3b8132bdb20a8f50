#!/usr/bin/env python3
"""Check that copying from a zero tensor (all zeros, no memory) is the same as copying from `torch.zeros`.

Each case runs in a forked child, once with real zeros and once with `torch._efficientzerotensor`, against whatever
`import torch` gives. Both runs must give the same values and the same kind of error, and neither may crash.
Cases that touch raw memory, and quantized and mkldnn ones, stay on the CPU whatever --device says.
"""

import argparse
import contextlib
import ctypes
import importlib
import math
import os
import re
import resource
import signal
import sys
import warnings

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode


COPY = torch.ops.aten.copy_.default
TIMEOUT_S = 60


class Tensors:
    """What a case builds its tensors with. Only `zeros` differs between the two runs."""

    def __init__(self, make_zeros, device):
        self.make_zeros, self.device = make_zeros, device

    def zeros(self, *shape, dtype=torch.float32, device=None):
        return self.make_zeros(shape, dtype=dtype, device=device or self.device)

    def data(self, *shape, dtype=torch.float32, device=None):
        return (
            torch.arange(1, math.prod(shape) + 1)
            .reshape(shape)
            .to(device or self.device, dtype, copy=True)
        )


def copy(dst, src, **options):
    version = dst._version
    returned = dst.copy_(src, **options)
    return {
        "dst": dst,
        "base": dst._base,
        "returns dst": returned is dst,
        "version bump": dst._version - version,
    }


def refused(dst, src):
    try:
        dst.copy_(src)
    except RuntimeError as error:
        return {"error": type(error).__name__, "dst": dst}
    raise AssertionError("accepted a copy that must be refused")


def within(context, action, *args):
    with context:
        return action(*args)


def memcpy(dst, src, non_blocking=False):
    """A `copy_` kernel as a device backend writes one: it trusts the source's pointer."""
    if not (
        src.is_contiguous()
        and dst.is_contiguous()
        and (src.shape, src.dtype) == (dst.shape, dst.dtype)
    ):
        raise RuntimeError("memcpy needs contiguous tensors of one shape and dtype")
    ctypes.memmove(dst.data_ptr(), src.data_ptr(), dst.nbytes)
    return dst


@contextlib.contextmanager
def backend(key="CPU", kernel=memcpy):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("copy_", kernel, key)
        yield


class Wrapper(torch.Tensor):
    """A subclass that implements `copy_`, by memcpy, and nothing else."""

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is not COPY:
            return NotImplemented
        memcpy(args[0].inner, args[1])
        return args[0]


class Mode(TorchDispatchMode):
    """Passes every operator on, `copy_` to the given kernel."""

    def __init__(self, kernel=COPY):
        super().__init__()
        self.kernel = kernel

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return (self.kernel if func is COPY else func)(*args, **(kwargs or {}))


def quantized(t, *shape):
    return torch.quantize_per_tensor(
        t.data(*shape, device="cpu"), 0.5, 10, torch.quint8
    )


def on_cpu(t):
    return t.data(2, 3, device="cpu"), t.zeros(2, 3, device="cpu")


def overwrite_head(x, src):
    y = x * x
    y[:2].copy_(src)
    return y


def foreach_copy(t):
    targets = [t.data(2, 3), t.data(4), t.data(2, 2)]
    torch._foreach_copy_(targets, [t.zeros(2, 3), t.data(4) * 2, t.zeros(2)])
    return targets


def backward(t):
    x, src = t.data(4).requires_grad_(), t.zeros(2).requires_grad_()
    y = overwrite_head(x, src)
    return y, torch.autograd.grad(y, (x, src), t.data(4))


def zero_tangent(t):
    with forward_ad.dual_level():
        dst = forward_ad.make_dual(t.data(3), t.data(3))
        return tuple(
            forward_ad.unpack_dual(
                dst.copy_(forward_ad.make_dual(t.data(3) * 2, t.zeros(3)))
            )
        )


def linearize_grad(t):
    """The gradient of a linear function is constant, so forward AD makes a zero tensor of its own for the tangent."""
    weights = t.data(3)
    _, linear = torch.func.linearize(torch.func.grad(weights.dot), t.data(3))
    assert torch.vmap(linear)(t.data(2, 3)).tolist() == [[0, 0, 0]] * 2, (
        "the tangent of a constant is not zero"
    )


def linearize_copy(t):
    gradient = torch.func.grad(
        lambda x: overwrite_head(x, t.zeros(2, device="cpu")).dot(x)
    )
    return torch.func.linearize(gradient, t.data(4))[1](t.data(4))


def ordinary_source(t):
    assert t.data(3).copy_(t.data(3) * 2).tolist() == [2, 4, 6], (
        "an ordinary copy gave other values"
    )


DTYPES = [
    "bool",
    "uint8",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
]
CASTS = [
    ("int64", "float32"),
    ("float32", "bool"),
    ("float64", "complex64"),
    ("complex64", "float32"),
]
FITTING = [
    ((), ()),
    ((5,), (5,)),
    ((2, 3, 4), (2, 3, 4)),
    ((0, 3), (0, 3)),
    ((0, 3), (3,)),
]
FITTING += [((2, 3), ()), ((2, 3), (3,)), ((2, 3), (2, 1))]
MISFITTING = [
    ((2, 3), (4,)),
    ((2, 3), (3, 2)),
    ((3,), (2, 3)),
    ((3,), (1, 3)),
    ((), (2,)),
    ((3,), (0,)),
]

CASES = {
    "ordinary_source": ordinary_source,
    "cpu_to_device": lambda t: copy(t.data(3, 4), t.zeros(3, 4, device="cpu")),
    "device_to_cpu": lambda t: copy(t.data(3, 4, device="cpu"), t.zeros(3, 4)),
    "non_blocking": lambda t: copy(
        t.data(3, 4), t.zeros(3, 4, device="cpu"), non_blocking=True
    ),
    "dst_nan": lambda t: copy(t.data(3) * math.nan, t.zeros(3)),
    "dst_transposed": lambda t: copy(t.data(3, 4).t(), t.zeros(4, 3)),
    "dst_with_gaps": lambda t: copy(t.data(4, 6)[1:, ::2], t.zeros(3, 3)),
    "dst_channels_last": lambda t: copy(
        t.data(2, 3, 2, 2).to(memory_format=torch.channels_last), t.zeros(2, 3, 2, 2)
    ),
    "dst_expanded": lambda t: refused(t.data(3).expand(2, 3), t.zeros(2, 3)),
    "dst_conj": lambda t: copy(
        (t.data(3) * (1 + 2j)).conj(), t.zeros(3, dtype=torch.complex64)
    ),
    "dst_neg": lambda t: copy((t.data(3) * (1 + 2j)).conj().imag, t.zeros(3)),
    "dst_sparse_coo": lambda t: refused(t.data(2, 3).to_sparse(), t.zeros(2, 3)),
    "dst_sparse_csr": lambda t: refused(t.data(2, 3).to_sparse_csr(), t.zeros(2, 3)),
    "dst_mkldnn": lambda t: refused(
        t.data(2, 3, device="cpu").to_mkldnn(), t.zeros(2, 3, device="cpu")
    ),
    "dst_quantized": lambda t: copy(quantized(t, 2, 3), t.zeros(2, 3, device="cpu")),
    "dst_meta": lambda t: copy(t.data(2, 3, device="meta"), t.zeros(2, 3)),
    # These two write to a zero tensor in both runs: it is immutable, so they must raise.
    "dst_zero_tensor": lambda t: refused(
        torch._efficientzerotensor(3, device=t.device), t.data(3)
    ),
    "dst_and_src_zero_tensors": lambda t: refused(
        torch._efficientzerotensor(3, device=t.device), t.zeros(3)
    ),
    "src_meta": lambda t: refused(t.data(2, 3), t.zeros(2, 3, device="meta")),
    "src_conj": lambda t: copy(
        t.data(3, dtype=torch.complex64), t.zeros(3, dtype=torch.complex64).conj()
    ),
    "src_neg": lambda t: copy(t.data(3), t.zeros(3)._neg_view()),
    "src_transposed": lambda t: copy(t.data(3, 2), t.zeros(2, 3).t()),
    "src_sliced": lambda t: copy(t.data(2, 2), t.zeros(3, 4)[1:, ::2]),
    "src_expanded": lambda t: copy(t.data(2, 3), t.zeros(3).expand(2, 3)),
    "to_dtype": lambda t: t.zeros(2, 3).to(torch.float64).add_(1),
    "to_device": lambda t: t.zeros(2, 3, device="cpu").to(t.device, copy=True).add_(1),
    "clone": lambda t: t.zeros(2, 3).clone().add_(1),
    "foreach_copy": foreach_copy,
    "autograd_backward": backward,
    "autograd_leaf": lambda t: refused(t.data(3).requires_grad_(), t.zeros(3)),
    "autograd_no_grad": lambda t: within(
        torch.no_grad(), copy, t.data(3).requires_grad_(), t.zeros(3)
    ),
    "forward_ad_zero_tangent": zero_tangent,
    "forward_ad_jvp": lambda t: torch.func.jvp(
        lambda x: overwrite_head(x, t.zeros(2)), (t.data(4),), (t.data(4),)
    ),
    "forward_ad_linearize_grad": linearize_grad,
    "forward_ad_linearize_copy": linearize_copy,
    "inference_mode": lambda t: within(
        torch.inference_mode(), lambda: t.data(3).copy_(t.zeros(3))
    ),
    "inference_mode_normal_dst": lambda t: within(
        torch.inference_mode(), copy, t.data(3), t.zeros(3)
    ),
    "inference_dst_outside_mode": lambda t: refused(
        within(torch.inference_mode(), t.data, 3), t.zeros(3)
    ),
    "mode": lambda t: within(Mode(), copy, t.data(2, 3), t.zeros(3)),
    "mode_misfit": lambda t: within(Mode(), refused, t.data(2, 3), t.zeros(4)),
    "mode_reads_pointer": lambda t: within(Mode(memcpy), copy, *on_cpu(t)),
    "make_fx": lambda t: make_fx(lambda x: overwrite_head(x, t.zeros(2)))(t.data(4))(
        t.data(4) * 2
    ),
    # A graph traced with zeros as its example input must still read that input when it is replayed.
    "make_fx_keeps_input": lambda t: make_fx(overwrite_head)(t.data(4), t.zeros(2))(
        t.data(4), t.data(2) * 7
    ),
    "subclass_reads_pointer": lambda t: (
        Wrapper(t.data(3, device="cpu")).copy_(t.zeros(3, device="cpu")).inner
    ),
    "backend_reads_pointer": lambda t: within(backend(), copy, *on_cpu(t)),
    "backend_under_mode": lambda t: within(backend(), within, Mode(), copy, *on_cpu(t)),
    "backend_in_inference_mode": lambda t: within(
        backend(), within, torch.inference_mode(), copy, *on_cpu(t)
    ),
}
for source, target in [(name, name) for name in DTYPES] + CASTS:
    CASES[f"dtype_{source}_into_{target}"] = lambda t, source=source, target=target: (
        copy(
            t.data(2, 3, dtype=getattr(torch, target)),
            t.zeros(2, 3, dtype=getattr(torch, source)),
        )
    )
for kind, action, pairs in [("shape", copy, FITTING), ("misfit", refused, MISFITTING)]:
    for pair in pairs:
        target, source = ("x".join(map(str, shape)) or "0dim" for shape in pair)
        CASES[f"{kind}_{source}_into_{target}"] = lambda t, f=action, p=pair: f(
            t.data(*p[0]), t.zeros(*p[1])
        )


def plain(value):
    """Turn a case's result into Python values that compare with ==."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
    return (
        None if value.is_meta else dense.clone().tolist(),
        value.dtype,
        tuple(value.shape),
        value.device.type,
    )


def judge(case, device):
    """Return why the case is wrong, or an empty string."""
    results = []
    for label, make_zeros in [
        ("real zeros", torch.zeros),
        ("a zero tensor", torch._efficientzerotensor),
    ]:
        try:
            results.append(plain(case(Tensors(make_zeros, device))))
        except Exception as error:
            return f"with {label}, {type(error).__name__}: {error}"
    expected, got = results
    if isinstance(got, dict):
        expected, got = (
            {key: one[key] for key in got if got[key] != expected[key]}
            for one in results
        )
    return "" if got == expected else f"got {got}, expected {expected}"


def start_child(case, device):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(TIMEOUT_S)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            warnings.simplefilter("ignore")
            os.write(
                writer, ("." + " ".join(judge(case, device).split())[:240]).encode()
            )
        finally:
            os._exit(0)
    os.close(writer)
    return child, reader


def verdict_of(child, reader):
    with os.fdopen(reader) as pipe:
        verdict = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        return (
            "hung"
            if status == -signal.SIGALRM
            else f"crashed with {signal.Signals(-status).name}"
        )
    return verdict[1:] if verdict else "ended without a verdict"


def main(cases):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--match", default="", help="regular expression on case names")
    args = parser.parse_args()
    if (
        args.device == "cpu"
    ):  # Saves seconds in each child that uses a mode, but might touch an accelerator's driver.
        importlib.import_module("torch._dynamo")
    names = [name for name in cases if re.search(args.match, name)]
    right, width = 0, os.cpu_count()
    for first in range(0, len(names), width):
        children = {
            name: start_child(cases[name], args.device)
            for name in names[first : first + width]
        }
        for name, child in children.items():
            if why := verdict_of(*child):
                print(f"WRONG {name}: {why}", flush=True)
            right += not why
    print(f"right on {right} of {len(names)}")
    return 0 if names and right == len(names) else 1


if __name__ == "__main__":
    sys.exit(main(CASES))
