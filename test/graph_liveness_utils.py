"""What the CUDA graph liveness suites share."""

import contextlib
import ctypes
import functools
import gc
import importlib.util
import inspect
import os
import subprocess
import sys
import tempfile
import textwrap
import unittest
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_utils import TestCase
from torch.utils._pytree import tree_leaves


# A simulated device makes real captures, and performs copies. It runs no kernel.
SIMULATED = "SIMULATED_CUDA" in os.environ

needs_cuda = unittest.skipUnless(torch.cuda.is_available(), "needs a CUDA device")
needs_two_gpus = unittest.skipUnless(
    torch.cuda.device_count() >= 2, "needs two CUDA devices"
)
needs_cached_workspaces = unittest.skipIf(
    torch.__version__ >= "2.15"
    and os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") != "1",
    "this torch keeps no cuBLAS workspace between ops",
)
needs_observed_custom_ops = unittest.skipIf(
    hasattr(torch._ops.OpOverload, "_enable_pyobj_dispatch"),
    "this torch does not show a Python custom op to observers",
)
needs_pinning_in_captures = unittest.skipIf(
    torch.__version__ < "2.7", "cannot pin memory in a capture"
)
needs_values = unittest.skipIf(SIMULATED, "needs computed values, so a GPU")


def needs_library(name):
    return unittest.skipIf(SIMULATED, f"needs {name}, so a GPU")


def needs(package):
    # With no device, that is the reason to count.
    return unittest.skipIf(
        torch.cuda.is_available() and not importlib.util.find_spec(package),
        f"needs {package}",
    )


def has_layer(name):
    return hasattr(torch.cuda.graph_liveness, name)


def needs_layer(name):
    return unittest.skipUnless(has_layer(name), f"needs the layer {name}")


def skip_if_missing(setting):
    if "strict" in str(setting) and not has_layer("strict"):
        raise unittest.SkipTest("needs the layer strict")


def needs_cupy(test):
    return needs_library("CuPy")(test) if SIMULATED else needs("cupy")(test)


def python_calls_of_checker(action):
    calls, package = [], os.path.dirname(torch.cuda.graph_liveness.__file__)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


def checked(result):
    """Unpacks what a cuda.bindings call returns."""
    assert result[0] == 0, result[0]
    return result[1] if len(result) == 2 else result[1:]


def skip_without_tma():
    if torch.cuda.get_device_capability() < (9, 0):
        raise unittest.SkipTest("needs TMA")
    if not importlib.util.find_spec("triton.tools.tensor_descriptor"):
        raise unittest.SkipTest("needs a later Triton")


def struct_kernel(padding):
    """Returns launch(address, length), which passes both in one struct."""
    from cuda.bindings import driver, nvrtc

    class Span(ctypes.Structure):
        _fields_ = [
            ("data", ctypes.c_void_p),
            ("first", ctypes.c_int),
            ("length", ctypes.c_int),
            ("unused", ctypes.c_void_p * padding),
        ]

    source = b"""struct Span { float* data; int first, length; void* unused[%d]; };
    extern "C" __global__ void clear(Span s) { if (threadIdx.x < s.length) s.data[threadIdx.x] = 0; }"""
    program = checked(
        nvrtc.nvrtcCreateProgram(source % padding, b"clear.cu", 0, [], [])
    )
    target = b"--gpu-architecture=sm_%d%d" % torch.cuda.get_device_capability()
    checked(nvrtc.nvrtcCompileProgram(program, 1, [target]))
    cubin = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    kernel = checked(
        driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), b"clear")
    )

    def launch(address, length, garbage=0):
        span, stream = Span(address, 0, length), torch.cuda.current_stream()
        span.unused[0] = garbage
        checked(
            driver.cuLaunchKernel(
                kernel, 1, 1, 1, 8, 1, 1, 0, stream.cuda_stream, ((span,), (None,)), 0
            )
        )

    return launch


@contextlib.contextmanager
def tf32(is_allowed):
    """For products, through the newest setting that this torch has."""
    if hasattr(torch.backends, "fp32_precision"):
        name, value = "fp32_precision", "tf32" if is_allowed else "ieee"
    else:
        name, value = "allow_tf32", is_allowed
    before = getattr(torch.backends.cuda.matmul, name)
    setattr(torch.backends.cuda.matmul, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cuda.matmul, name, before)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def filled(value, count=8):
    """Made by a copy, so that it has its values on any device."""
    return torch.full((count,), float(value)).cuda()


def rand(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


@functools.cache
def side_stream():
    # From a pool of its own, or every 32nd Stream() would be this one.
    return torch.cuda.Stream(priority=-1)


def capture(work, warmups=1, graph=None, **options):
    """Returns a checked graph of `work`, and what `work` returned."""
    skip_if_missing(options.get("check_input_liveness"))
    stream = options.setdefault("stream", side_stream())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(warmups):
            work()
    graph = graph or torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **{"check_input_liveness": True, **options}):
        result = work()
    return graph, result


def free(tensor):
    """Frees the memory of a tensor that is still referenced."""
    tensor.untyped_storage().resize_(0)


def allocate_until(address, size):
    """The last of the tensors lies at the address, which must be free."""
    tensors = []
    while not tensors or tensors[-1].data_ptr() != address:
        assert len(tensors) < 10000, "the address was not given out again"
        tensors.append(torch.empty(size, device="cuda"))
    return tensors


def borrow(tensor):
    """A tensor over the same memory that does not keep it allocated."""
    lender = type(
        "Lender", (), {"__cuda_array_interface__": tensor.__cuda_array_interface__}
    )
    return torch.as_tensor(lender(), device="cuda")


@contextlib.contextmanager
def mode(name):
    skip_if_missing(name)
    torch.cuda.graph_liveness.set_mode(name)
    try:
        yield
    finally:
        torch.cuda.graph_liveness.set_mode(None)


def this_line():
    return inspect.currentframe().f_back.f_lineno


def run_python(source, **environment):
    """Runs a program in a new process, where these helpers can be imported."""
    paths = [os.path.dirname(os.path.abspath(__file__)), os.environ.get("PYTHONPATH")]
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            **environment,
        },
        capture_output=True,
        text=True,
        timeout=280,
    )


class LivenessTestCase(TestCase):
    def setUp(self):
        super().setUp()
        # Tests share places, and a place is warned of once.
        torch.cuda.graph_liveness._warn._warned.clear()
        # CUDA fails a capture in which an earlier test's graph is collected.
        gc.disable()
        self.addCleanup(gc.enable)

    def assertEqual(self, first, second, *args, **options):
        # The comparison is itself a kernel, so it could pass whatever the tensors hold.
        if SIMULATED and any(tensor.is_cuda for tensor in tensors_in((first, second))):
            self.fail("Use assertComputed, or compare copies on the CPU.")
        super().assertEqual(first, second, *args, **options)

    def assertComputed(self, actual, expected, **options):
        """For a kernel's result. A test that asserts nothing else is marked `needs_values`."""
        if not SIMULATED:
            self.assertEqual(actual, expected, **options)

    def assertDead(self, graph, count=1, kind="dead-input"):
        """Returns the first finding."""
        with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
            graph.replay()
        self.assertEqual(
            [finding.kind for finding in caught.exception.findings],
            [kind] * count,
            str(caught.exception),
        )
        first = caught.exception.findings[0]
        what = f"problem(s): {kind}" if first.input.alive else "dead tensor(s)"
        self.assertEqual(
            str(caught.exception).splitlines()[0],
            f"CUDA graph replay detected {count} {what}.",
        )
        return first

    def assertReplays(self, graph):
        graph.replay()
        torch.cuda.synchronize()
        self.assertTrue(all(found.alive for found in graph.external_inputs()))

    def assertInputs(self, graph, tensors):
        """Those tensors and no others, cuBLAS's workspace aside."""
        inputs = [
            found
            for found in graph.external_inputs()
            if found.uses[0].evidence != "library-workspace"
        ]
        expected = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self.assertEqual(
            sorted(found.address for found in inputs),
            sorted(expected),
            str(graph.external_inputs()),
        )

    def assertFreedAt(self, finding, file, line):
        self.assertIn(
            (file, line), [(frame.file, frame.line) for frame in finding.event.python]
        )

    def assertPrints(self, source, expected, **environment):
        done = run_python(source, **environment)
        self.assertEqual(
            (done.returncode, done.stdout.strip()),
            (0, expected),
            done.stdout + done.stderr,
        )


class CompareTestCase(LivenessTestCase):
    @contextlib.contextmanager
    def assertNoWarning(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        self.assertEqual([str(each.message) for each in caught], [])

    def assertSame(self, step, other=None, **options):
        graph, _ = capture(step, **options)
        between = [rand(size) for size in (8, 1 << 20)]
        with self.assertNoWarning():
            graph.check_against(other or step)
        self.assertReplays(graph)
        del between
        return graph

    def assertDiffers(self, first, second, pattern):
        """Returns the first finding."""
        graph = self.assertSame(first)
        with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
            graph.check_against(second)
        finding = caught.exception.findings[0]
        self.assertEqual(finding.kind, "different-graph")
        self.assertRegex(f"{finding.input.name} {finding.problem}", pattern)
        self.assertReplays(graph)
        return finding


class StrictTestCase(LivenessTestCase):
    def setUp(self):
        super().setUp()
        torch.cuda.graph_liveness.set_mode("strict")
        self.addCleanup(torch.cuda.graph_liveness.set_mode, None)

    def assertFinds(self, graph, kind, count=1):
        """Also that a rule for this kind alone hides it."""
        finding = self.assertDead(graph, count, kind)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "rules").write_text(f"[{kind}]")
            torch.cuda.graph_liveness.set_suppression_file(Path(folder, "rules"))
            try:
                needs_replay = kind in ("pool-value-overwritten", "empty-graph")
                graph.replay() if needs_replay else graph.check_inputs()
                self.assertEqual(torch.cuda.graph_liveness.unused_suppressions(), [])
            finally:
                torch.cuda.graph_liveness.set_suppression_file(None)
        return finding
