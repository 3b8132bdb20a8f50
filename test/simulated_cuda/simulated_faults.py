"""Makes the simulated device do what a healthy GPU does not."""

import contextlib
import ctypes
import os
import unittest

from graph_liveness_utils import SIMULATED

import torch


needs_simulation = unittest.skipUnless(SIMULATED, "needs the simulated device")


def _device():
    return ctypes.CDLL("libcuda.so.1")


@contextlib.contextmanager
def failing(calls, skip=0, count=1 << 30, caller=""):
    """Of the calls that match the pattern, lets `skip` pass and fails `count`. Yields a list that gets how many did."""
    plan = _device().simulatedCudaFail
    plan.argtypes, plan.restype = (
        (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_long, ctypes.c_long),
        ctypes.c_long,
    )
    failed = []
    plan(calls.encode(), os.fsencode(caller), skip, count)
    try:
        yield failed
    finally:
        failed.append(count - plan(b"", b"", 0, 0))


@contextlib.contextmanager
def failing_allocation(library, skip):
    """Fails one `new` of the library at this path. Yields a list that gets whether it came to that.

    Pybind11's own are spared: they raise MemoryError in any call into PyTorch too.
    """
    plan, path, failed = _device().simulatedHostFail, os.fsencode(library), []
    plan.argtypes, plan.restype = (ctypes.c_char_p, ctypes.c_long), ctypes.c_bool
    plan(path, skip)
    try:
        yield failed
    finally:
        failed.append(plan(None, 0))


def fault_in(kernel):
    """The next kernel with this in its name ends the context, as a bad address does."""
    _device().simulatedCudaFaultIn(kernel.encode())


def add_node_of_type(number):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    assert _device().simulatedCudaAddNodeOfType(stream, number) == 0


def add_copy_batch(*copies):
    """Captures one node for all the copies, each a destination, a source and a size."""
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    arrays = [(ctypes.c_uint64 * len(copies))(*column) for column in zip(*copies)]
    count = ctypes.c_size_t(len(copies))
    assert _device().simulatedCudaAddCopyBatch(stream, *arrays, count) == 0


def old_driver():
    """The environment for a child process whose driver is CUDA 12.3's."""
    folder = os.path.join(os.environ["SIMULATED_CUDA"], "old_driver")
    return {"LD_LIBRARY_PATH": folder + os.pathsep + os.environ["LD_LIBRARY_PATH"]}
