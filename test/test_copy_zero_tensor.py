# Owner(s): ["module: dispatch"]

"""Tests that ``dst.copy_(zero_tensor)`` cannot be told from ``dst.copy_(torch.zeros(...))``.

A PrivateUse1 backend displaces CUDA as the process's accelerator, so its tests run in a child. To run them directly:

    PYTORCH_TEST_MEMCPY_BACKEND=1 python test/test_copy_zero_tensor.py
"""

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import sys
import unittest
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    IS_LINUX,
    parametrize,
    run_tests,
    set_warn_always_context,
    TestCase,
)
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


EXTENSIONS = str(Path(__file__).resolve().parent / "cpp_extensions")
ON_MEMCPY_BACKEND = os.environ.get("PYTORCH_TEST_MEMCPY_BACKEND") == "1"
COPY = torch.ops.aten.copy_.default
DTYPES = [
    torch.bool,
    torch.uint8,
    torch.uint16,
    torch.int32,
    torch.int64,
    torch.float8_e4m3fn,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
]


def name_shapes(*shapes):
    return "_from_".join("x".join(map(str, shape)) or "scalar" for shape in shapes)


def describe(tensor):
    header = (
        type(tensor).__name__,
        tensor.dtype,
        tensor.device,
        tensor.layout,
        getattr(tensor, "names", None),
    )
    if tensor.is_meta:
        return header, tuple(tensor.shape)
    if tensor.is_nested:
        return header, [describe(part) for part in tensor.unbind()]
    if isinstance(tensor, TwoTensor):
        return header, describe(tensor.a), describe(tensor.b)
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return header, tuple(dense.shape), dense.cpu().clone().tolist()


def attempt_copy(dst, src, **kwargs):
    """Return all that a caller can observe of one copy."""
    version = None if dst.is_inference() else dst._version
    outcome = {"dst": dst, "base": dst._base, "error": None}
    with warnings.catch_warnings(record=True) as caught, set_warn_always_context(True):
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "Named tensors and all their associated APIs")
        try:
            outcome["returned dst"] = dst.copy_(src, **kwargs) is dst
        except (RuntimeError, ValueError) as error:
            outcome["error"] = f"{type(error).__name__}: {str(error).splitlines()[0]}"
    outcome["warnings"] = [str(warning.message) for warning in caught]
    outcome["version bump"] = None if version is None else dst._version - version
    return outcome


def square_then_overwrite(x, head):
    y = x * x
    y[:2].copy_(head)
    return y


def read_pointer(dst, src, non_blocking=False):
    if src.data_ptr() == 0 or not src.is_contiguous():
        raise AssertionError("the kernel was given a source that it cannot memcpy from")
    ctypes.memmove(dst.data_ptr(), src.data_ptr(), dst.nbytes)
    return dst


class CopyMode(TorchDispatchMode):
    def __init__(self, kernel=COPY):
        super().__init__()
        self.kernel = kernel
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return (self.kernel if func is COPY else func)(*args, **(kwargs or {}))


class CopyOnlyTensor(torch.Tensor):
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is not COPY:
            return NotImplemented
        read_pointer(args[0].inner, args[1])
        return args[0]


class Comparisons:
    """Runs a case twice, handing it a maker of real zeros and then one of zero tensors."""

    device = "cpu"
    # Where the zero tensors live. Most out-of-tree backends have none of their own.
    source_device = "cpu"

    def data(self, *shape, dtype=torch.float32, device=None):
        values = torch.arange(1, math.prod(shape) + 1).reshape(shape)
        return values.to(dtype).to(device or self.device).clone()

    def assertSameAsRealZeros(self, case):
        def run(factory):
            def zeros(*shape, dtype=torch.float32, device=self.source_device):
                return factory(shape, dtype=dtype, device=device)

            return tree_map_only(torch.Tensor, describe, case(zeros))

        expected, actual = run(torch.zeros), run(torch._efficientzerotensor)
        unittest.TestCase.assertEqual(self, actual, expected)
        return actual

    def assertCopies(self, operands, **kwargs):
        outcome = self.assertSameAsRealZeros(
            lambda zeros: attempt_copy(*operands(zeros), **kwargs)
        )
        self.assertIsNone(outcome["error"])
        return outcome

    def assertRefuses(self, operands):
        outcome = self.assertSameAsRealZeros(
            lambda zeros: attempt_copy(*operands(zeros))
        )
        self.assertIsNotNone(outcome["error"])


@instantiate_parametrized_tests
class EveryDevice(Comparisons):
    def test_basic(self):
        src = torch._efficientzerotensor(3, 4, device=self.source_device)
        dst = torch.full((3, 4), math.nan).to(self.device)
        self.assertIs(dst.copy_(src), dst)
        self.assertEqual(dst.cpu(), torch.zeros(3, 4))
        self.assertTrue(src._is_zerotensor())
        self.assertFalse(dst._is_zerotensor())

    def test_ordinary_source(self):
        self.assertEqual(
            self.data(3).copy_(torch.tensor([7.0, 8.0, 9.0])).tolist(), [7, 8, 9]
        )

    @parametrize("non_blocking", [False, True])
    def test_from_host(self, non_blocking):
        self.assertCopies(
            lambda zeros: (self.data(3, 4), zeros(3, 4, device="cpu")),
            non_blocking=non_blocking,
        )

    def test_to_host(self):
        self.assertCopies(
            lambda zeros: (
                self.data(3, 4, device="cpu"),
                zeros(3, 4, device=self.device),
            )
        )

    @parametrize(
        "dst,src",
        [(shape, shape) for shape in [(), (7,), (4, 2), (3, 1, 5), (0, 2), (200, 200)]]
        + [((4, 2), ()), ((4, 2), (2,)), ((4, 2), (4, 1)), ((0, 2), (2,))],
        name_fn=name_shapes,
    )
    def test_shapes(self, dst, src):
        self.assertCopies(lambda zeros: (self.data(*dst), zeros(*src)))

    @parametrize(
        "dst,src",
        [
            ((4, 2), (3,)),
            ((4, 2), (2, 4)),
            ((2,), (4, 2)),
            ((2,), (1, 2)),
            ((), (2,)),
            ((2,), (0,)),
            ((0, 2), (3,)),
        ],
        name_fn=name_shapes,
    )
    def test_shapes_that_do_not_fit(self, dst, src):
        self.assertRefuses(lambda zeros: (self.data(*dst), zeros(*src)))

    @parametrize("dtype", DTYPES)
    def test_dtypes(self, dtype):
        self.assertCopies(
            lambda zeros: (self.data(2, 3, dtype=dtype), zeros(2, 3, dtype=dtype))
        )
        self.assertCopies(
            lambda zeros: (self.data(2, 3, dtype=dtype), zeros(2, 3, dtype=torch.int16))
        )
        self.assertCopies(lambda zeros: (self.data(2, 3), zeros(2, 3, dtype=dtype)))

    def test_discarding_the_imaginary_part_warns(self):
        outcome = self.assertCopies(
            lambda zeros: (self.data(3), zeros(3, dtype=torch.complex64))
        )
        self.assertRegex(outcome["warnings"][0], "discards the imaginary part")

    def test_strided_destinations(self):
        self.assertCopies(lambda zeros: (self.data(3, 4).t(), zeros(4, 3)))
        self.assertCopies(lambda zeros: (self.data(4, 6)[1:, ::2], zeros(3, 3)))
        self.assertCopies(
            lambda zeros: (self.data(2, 2, 2, 3).permute(0, 3, 1, 2), zeros(2, 3, 2, 2))
        )
        self.assertCopies(
            lambda zeros: (self.data(6).as_strided((3, 3), (1, 1)), zeros(3, 3))
        )

    def test_expanded_destination(self):
        self.assertRefuses(lambda zeros: (self.data(3).expand(2, 3), zeros(2, 3)))

    def test_strided_sources(self):
        self.assertCopies(lambda zeros: (self.data(3, 2), zeros(2, 3).t()))
        self.assertCopies(lambda zeros: (self.data(2, 2), zeros(3, 4)[1:, ::2]))
        self.assertCopies(lambda zeros: (self.data(2, 3), zeros(3).expand(2, 3)))

    @parametrize(
        "view",
        [torch.conj, torch._neg_view],
        name_fn=lambda view: view.__name__.strip("_"),
    )
    def test_lazy_math_views(self, view):
        self.assertCopies(
            lambda zeros: (view(self.data(3, dtype=torch.complex64)), zeros(3))
        )
        self.assertCopies(
            lambda zeros: (
                self.data(3, dtype=torch.complex64),
                view(zeros(3, dtype=torch.complex64)),
            )
        )

    def test_meta(self):
        self.assertCopies(lambda zeros: (self.data(2, 3, device="meta"), zeros(2, 3)))
        self.assertRefuses(lambda zeros: (self.data(2, 3, device="meta"), zeros(4)))
        self.assertRefuses(lambda zeros: (self.data(2, 3), zeros(2, 3, device="meta")))

    def test_zero_tensor_destination(self):
        dst = torch._efficientzerotensor(3, device=self.source_device)
        for src in (self.data(3), torch._efficientzerotensor(3), dst):
            with self.assertRaisesRegex(RuntimeError, "ZeroTensors are immutable"):
                dst.copy_(src)

    def test_operators_built_on_copy(self):
        def case(zeros):
            targets = [self.data(2, 3), self.data(4), self.data(2, 2)]
            torch._foreach_copy_(targets, [zeros(2, 3), self.data(4) * 2, zeros(2)])
            targets[1][1:3] = zeros(2)
            fresh = [
                zeros(3).to(self.device, copy=True),
                zeros(3).double(),
                zeros(3).clone(),
            ]
            return targets, [tensor.add_(1) for tensor in fresh]

        self.assertSameAsRealZeros(case)

    def test_backward(self):
        def case(zeros):
            x, head = self.data(4).requires_grad_(), zeros(2).requires_grad_()
            y = square_then_overwrite(x, head)
            return y, torch.autograd.grad(y, (x, head), self.data(4))

        self.assertSameAsRealZeros(case)

    def test_leaf_destination(self):
        self.assertRefuses(lambda zeros: (self.data(3).requires_grad_(), zeros(3)))
        with torch.no_grad():
            self.assertCopies(lambda zeros: (self.data(3).requires_grad_(), zeros(3)))

    def test_inference_mode(self):
        in_inference_mode = torch.inference_mode()(attempt_copy)
        inference_data = torch.inference_mode()(self.data)
        self.assertSameAsRealZeros(
            lambda zeros: in_inference_mode(self.data(3), zeros(3))
        )
        self.assertSameAsRealZeros(
            lambda zeros: in_inference_mode(inference_data(3), zeros(3))
        )
        self.assertRefuses(lambda zeros: (inference_data(3), zeros(3)))

    def test_zero_tangent(self):
        def case(zeros):
            with forward_ad.dual_level():
                dst = forward_ad.make_dual(self.data(3), self.data(3))
                dst.copy_(
                    forward_ad.make_dual(
                        self.data(3, device=self.source_device) * 2, zeros(3)
                    )
                )
                return tuple(forward_ad.unpack_dual(dst))

        self.assertSameAsRealZeros(case)

    def test_linearize_of_grad(self):
        # The gradient is constant, so forward AD makes a zero tensor for its tangent, under make_fx's mode.
        _, jvp = torch.func.linearize(torch.func.grad(self.data(3).dot), self.data(3))
        self.assertEqual(torch.vmap(jvp)(self.data(2, 3)).cpu(), torch.zeros(2, 3))

    @parametrize("transform", ["jvp", "linearize", "grad", "vmap", "functionalize"])
    def test_function_transforms(self, transform):
        apply = {
            "jvp": lambda fn, x: torch.func.jvp(fn, (x,), (x,)),
            "linearize": lambda fn, x: torch.func.linearize(fn, x)[1](x),
            "grad": lambda fn, x: torch.func.grad(lambda x: fn(x).dot(x))(x),
            "vmap": lambda fn, x: torch.vmap(fn)(x.expand(3, 4)),
            "functionalize": lambda fn, x: torch.func.functionalize(fn)(x),
        }[transform]
        self.assertSameAsRealZeros(
            lambda zeros: apply(
                lambda x: square_then_overwrite(x, zeros(2)), self.data(4)
            )
        )

    def test_batched_source(self):
        self.assertSameAsRealZeros(
            lambda zeros: torch.vmap(square_then_overwrite)(
                self.data(3, 4), zeros(3, 2)
            )
        )

    @parametrize("tracer", ["make_fx", "pre_dispatch", "functionalize", "jit"])
    def test_traced_graph_reads_the_source(self, tracer):
        trace = {
            "make_fx": make_fx(square_then_overwrite),
            "pre_dispatch": make_fx(square_then_overwrite, pre_dispatch=True),
            "functionalize": make_fx(torch.func.functionalize(square_then_overwrite)),
            "jit": lambda *args: jit_trace(
                square_then_overwrite, args, check_trace=False
            ),
        }[tracer]
        graph = trace(
            self.data(4), torch._efficientzerotensor(2, device=self.source_device)
        )
        self.assertEqual(
            graph(self.data(4), self.data(2, device=self.source_device) * 7).tolist(),
            [7, 14, 9, 16],
        )

    def test_dispatch_mode(self):
        def case(zeros, size):
            dst, src = self.data(2, 3), zeros(size)
            with CopyMode() as mode:
                return attempt_copy(dst, src), mode.seen.count(COPY)

        self.assertSameAsRealZeros(lambda zeros: case(zeros, 3))
        self.assertSameAsRealZeros(lambda zeros: case(zeros, 4))

    def test_wrapper_subclass_destination(self):
        self.assertCopies(
            lambda zeros: (TwoTensor(self.data(3), self.data(3)), zeros(3))
        )


@instantiate_parametrized_tests
class InTreeDevice(Comparisons):
    @parametrize(
        "layout",
        [torch.sparse_coo, torch.sparse_csr],
        name_fn=lambda layout: str(layout)[len("torch.") :],
    )
    def test_sparse_destination(self, layout):
        self.assertRefuses(
            lambda zeros: (self.data(2, 3).to_sparse(layout=layout), zeros(2, 3))
        )

    def test_nested_destination(self):
        self.assertRefuses(
            lambda zeros: (
                torch.nested.nested_tensor([self.data(2), self.data(3)]),
                zeros(),
            )
        )

    @unittest.skipUnless(
        hasattr(torch.Tensor, "refine_names"), "this PyTorch has no named tensors"
    )
    def test_names(self):
        def named(tensor, name):
            tensor.names = (name,)
            return tensor

        self.assertCopies(lambda zeros: (self.data(3), named(zeros(3), "N")))
        self.assertCopies(lambda zeros: (named(self.data(3), "N"), zeros(3)))
        self.assertRefuses(
            lambda zeros: (named(self.data(3), "N"), named(zeros(3), "C"))
        )

    def test_zero_tensor_inside_a_wrapper_subclass(self):
        def wrapped(make, *shape):
            return TwoTensor(make(*shape), make(*shape))

        self.assertCopies(lambda zeros: (wrapped(self.data, 2, 3), wrapped(zeros, 3)))
        self.assertRefuses(lambda zeros: (wrapped(self.data, 2, 3), wrapped(zeros, 4)))
        self.assertRefuses(
            lambda zeros: (
                wrapped(lambda: self.data(3).expand(2, 3)),
                wrapped(zeros, 3),
            )
        )


class TestCopyZeroTensorCPU(EveryDevice, InTreeDevice, TestCase):
    pass


@instantiate_parametrized_tests
class TestCopyZeroTensorHostOnly(Comparisons, TestCase):
    def test_quantized_destination(self):
        self.assertCopies(
            lambda zeros: (
                torch.quantize_per_tensor(self.data(3), 0.25, 7, torch.quint8),
                zeros(3),
            )
        )

    @unittest.skipUnless(torch.backends.mkldnn.is_available(), "needs oneDNN")
    def test_mkldnn_destination(self):
        self.assertRefuses(lambda zeros: (self.data(2, 3).to_mkldnn(), zeros(2, 3)))

    def test_dtype_without_casts(self):
        dst = torch.ones(3, dtype=torch.uint8)
        with self.assertRaisesRegex(RuntimeError, "Bits8"):
            dst.view(torch.bits8).copy_(torch._efficientzerotensor(3))
        self.assertEqual(dst.tolist(), [1, 1, 1])

    @unittest.skipUnless(
        hasattr(torch, "float8_e8m0fnu"), "this PyTorch has no float8_e8m0fnu"
    )
    def test_dtype_without_a_zero(self):
        self.assertCopies(
            lambda zeros: (self.data(3), zeros(3, dtype=torch.float8_e8m0fnu))
        )

    def test_fake_tensors(self):
        def case(zeros):
            with FakeTensorMode():
                return tuple(square_then_overwrite(torch.ones(4), zeros(2)).shape)

        self.assertSameAsRealZeros(case)

    def test_subclass_that_reads_the_pointer(self):
        self.assertSameAsRealZeros(
            lambda zeros: CopyOnlyTensor(self.data(3)).copy_(zeros(3)).inner
        )

    def test_mode_that_reads_the_pointer(self):
        dst, src = self.data(2, 3), torch._efficientzerotensor(3).expand(2, 3)
        with CopyMode(read_pointer):
            dst.copy_(src)
        self.assertEqual(dst, torch.zeros(2, 3))

    @parametrize(
        "context",
        [contextlib.nullcontext, CopyMode, torch.inference_mode],
        name_fn=lambda c: c.__name__,
    )
    def test_kernel_that_reads_the_pointer(self, context):
        dst, src = self.data(2, 3), torch._efficientzerotensor(2, 3)
        with torch.library._scoped_library("aten", "IMPL") as library, context():
            library.impl("copy_", read_pointer, "CPU")
            dst.copy_(src)
        self.assertEqual(dst, torch.zeros(2, 3))

    def test_plain_destination_needs_no_temporary(self):
        # No memory could hold the source, and the destination has no elements to fill.
        torch.empty(0, 2**60, dtype=torch.int8).copy_(
            torch._efficientzerotensor(2**60, dtype=torch.int8)
        )

    def test_sparse_zero_tensors_are_refused(self):
        with self.assertRaisesRegex(NotImplementedError, "only strided"):
            torch._efficientzerotensor(3, layout=torch.sparse_coo)


@unittest.skipUnless(torch.cuda.is_available(), "needs a CUDA device")
@unittest.skipIf("SIMULATED_CUDA" in os.environ, "needs computed values, so a GPU")
class TestCopyZeroTensorCUDA(EveryDevice, InTreeDevice, TestCase):
    device = source_device = "cuda"

    def test_copy_to_host_is_ordered_on_the_stream(self):
        dst, ones = torch.empty(4, pin_memory=True), torch.ones(4, device="cuda")
        src = torch._efficientzerotensor(4, device="cuda")
        torch.cuda._sleep(50_000_000)
        dst.copy_(ones, non_blocking=True)
        dst.copy_(src, non_blocking=True)
        torch.cuda.synchronize()
        self.assertEqual(dst, torch.zeros(4))


if ON_MEMCPY_BACKEND:
    sys.path.insert(0, EXTENSIONS)
    import memcpy_backend

    memcpy_backend.load()

    class TestCopyZeroTensorMemcpy(EveryDevice, TestCase):
        device = memcpy_backend.DEVICE

        def test_plain_destination_allocates_nothing(self):
            dst, src = self.data(2, 3), torch._efficientzerotensor(3)
            before = torch.ops.memcpy_backend.allocations()
            dst.copy_(src)
            self.assertEqual(torch.ops.memcpy_backend.allocations(), before)

        def test_backend_gets_real_zeros_under_a_mode(self):
            with CopyMode():
                zeros = torch._efficientzerotensor(3, device=self.device)
            self.assertFalse(zeros._is_zerotensor())
            self.assertEqual(zeros.device.type, self.device)
            self.assertEqual(zeros.tolist(), [0, 0, 0])


def run_python(*args, **env):
    env = {**os.environ, **env}
    # With CI set, run_tests() needs xmlrunner and writes reports of its own.
    env.pop("CI", None)
    return subprocess.run(
        [sys.executable, *args], env=env, capture_output=True, text=True
    )


@instantiate_parametrized_tests
@unittest.skipUnless(IS_LINUX, "builds an extension and expects SIGSEGV")
class TestCopyZeroTensorInChild(TestCase):
    def run_on_backend(self, script, **env):
        prologue = f"""
import resource, sys, torch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path.insert(0, {EXTENSIONS!r})
import memcpy_backend
memcpy_backend.load()
dst = torch.ones(3).to("memcpy")
print("ready", flush=True)
"""
        child = run_python("-c", prologue + script, **env)
        self.assertIn("ready", child.stdout, child.stderr)
        return child

    @mock.patch.dict(os.environ, CI="true")
    def test_backend_suite(self):
        child = run_python(
            __file__, "TestCopyZeroTensorMemcpy", PYTORCH_TEST_MEMCPY_BACKEND="1"
        )
        self.assertEqual(child.returncode, 0, child.stderr)
        self.assertRegex(child.stderr, r"Ran [1-9]\d+ tests.*\s+OK\n")

    def test_backend_works_with_the_guard(self):
        child = self.run_on_backend(
            "print(dst.copy_(torch._efficientzerotensor(3)).tolist())"
        )
        self.assertIn("[0.0, 0.0, 0.0]", child.stdout, child.stderr)

    def test_backend_crashes_past_the_guard(self):
        # Skipping the key is what the fallthrough that the guard replaces did.
        child = self.run_on_backend("""
with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.ZeroTensor)):
    dst.copy_(torch._efficientzerotensor(3))
""")
        self.assertEqual(child.returncode, -signal.SIGSEGV, child.stderr)

    @parametrize("case", ["copy", "linearize"])
    def test_backend_crashes_on_stock_torch(self, case):
        crash = {
            "copy": "dst.copy_(torch._efficientzerotensor(3))",
            "linearize": "torch.func.linearize(torch.func.grad(dst.dot), dst.clone())",
        }[case]
        script = f"""
if not torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough("aten::copy_", torch._C.DispatchKey.ZeroTensor):
    sys.exit("built in")
{crash}
"""
        child = self.run_on_backend(script, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
        if child.stderr.endswith("built in\n"):
            self.skipTest("the guard is built into this PyTorch")
        self.assertEqual(child.returncode, -signal.SIGSEGV, child.stderr)

    def test_import_is_quiet_and_later_overrides_still_warn(self):
        script = """
import sys, torch
print("imported", file=sys.stderr, flush=True)
library = torch.library.Library("aten", "IMPL")
library.impl("abs.out", lambda x, out: out, "CPU")
"""
        on_import, afterwards = run_python("-c", script).stderr.split("imported\n")
        self.assertNotIn("Overriding", on_import)
        # Not every PyTorch warns about this override.
        stock = run_python("-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD="0").stderr
        self.assertEqual("Overriding" in afterwards, "Overriding" in stock)

    @parametrize("start_method", ["fork", "spawn"])
    def test_worker_process(self, start_method):
        script = f"""
import multiprocessing, torch
with multiprocessing.get_context({start_method!r}).Pool(1) as pool:
    pool.apply(exec, ["import torch; torch.ones(3).copy_(torch._efficientzerotensor(4))"])
"""
        self.assertIn("must match the size", run_python("-c", script).stderr)


if __name__ == "__main__":
    run_tests()
