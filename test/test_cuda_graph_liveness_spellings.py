# Owner(s): ["module: cuda graphs"]
"""Each name that a verdict or a hint depends on, against the torch that runs this."""

import inspect
import mmap
from pathlib import Path

from graph_liveness_utils import (
    borrow,
    capture,
    LivenessTestCase,
    mode,
    needs,
    needs_cuda,
    needs_layer,
    rand,
)

import torch
from torch.cuda.graph_liveness import _inductor
from torch.testing._internal.common_utils import run_tests


@needs_cuda
class TestSpellings(LivenessTestCase):
    def test_aten_kernel(self):
        # An argument that no kernel is passed counts only if a kernel is not ATen's.
        x, like = rand(4, 4), rand(2, 4, 4)
        options = [2, 2], [2, 2], [0, 0], False, True, None
        backward = torch.ops.aten.avg_pool2d_backward
        graph, _ = capture(lambda: backward(x[:2].view(2, 2, 2), like, *options))
        self.assertInputs(graph, [x])

    def test_nccl_kernels(self):
        site = Path(torch.__file__).parents[1]
        for library in site.glob("nvidia/*/lib/libnccl.so*"):
            with open(library, "rb") as file:
                text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                return self.assertGreater(text.find(b"ncclDevKernel"), 0)
        self.skipTest("this torch has no NCCL wheel")

    def test_accumulate_grad(self):
        x = rand(8).requires_grad_()

        def backward():
            x.grad = None
            x.square().sum().backward()

        with mode("strict"):
            graph, _ = capture(backward)
        x.grad = None
        self.assertDead(graph, kind="dropped-gradient")

    def test_resizers_and_swappers(self):
        for name, kill in [
            ("resize_bytes", lambda x: x.resize_(1 << 16)),
            ("at::_ops::set_", lambda x: x.set_(rand(8).untyped_storage())),
            ("copy_tensor_metadata", lambda x: setattr(x, "data", rand(8))),
        ]:
            x = rand(8)
            graph, _ = capture(x.neg)
            kill(x)
            self.assertIn(name, str(self.assertDead(graph).event.cpp))

    def test_workspace_clearers(self):
        library = Path(torch.__file__).parent / "include/ATen/cuda/CUDAContextLight.h"
        self.assertIn("void clearCublasWorkspaces()", library.read_text())

    @needs("cuda.bindings")
    def test_borrowers(self):
        from cuda.bindings import driver

        # Memory that the allocator does not know, so that only the deleter can tell.
        array, x = torch.ones(8).pin_memory().numpy(), rand(8)
        address = int(driver.cuMemAlloc(32)[1])
        self.addCleanup(driver.cuMemFree, address)
        interface = {**x.__cuda_array_interface__, "data": (address, False)}
        lender = type("Lender", (), {"__cuda_array_interface__": interface})
        views = [torch.from_numpy(array), borrow(lender)]
        graph, _ = capture(lambda: [x.copy_(view, True) for view in views])
        views.clear()
        self.assertReplays(graph)

    def test_inductor_graph(self):
        from torch._inductor import cudagraph_trees

        module, attribute = _inductor.INDUCTOR_GRAPH
        node = cudagraph_trees.CUDAGraphNode
        self.assertEqual(node.__module__, module)
        # The list is complete before the capture, and is not changed later.
        before, after = inspect.getsource(node).split("self._record(")
        self.assertRegex(before, rf"self\.{attribute}\b[^\n]* = ")
        self.assertNotRegex(after, rf"self\.{attribute}\b\S* = ")

    def test_autograd_thread(self):
        x, names = rand(8).requires_grad_(), []
        thread = Path("/proc/thread-self/comm")
        x.register_hook(lambda _: names.append(thread.read_text()))
        x.square().sum().backward()
        self.assertRegex(names[0], "^pt_autograd_")

    @needs_layer("names")
    def test_optimizer_step(self):
        x = rand(8).requires_grad_()
        x.grad = rand(8)
        optimizer = torch.optim.SGD([x], lr=0.1)
        graph, _ = capture(optimizer.step)
        names = {found.name for found in graph.external_inputs()}
        self.assertIn("param_groups[0].params[0].grad", names)

    def test_autocast_clearers(self):
        layer, x = torch.nn.Linear(8, 8).cuda(), rand(8, 8).half()
        with torch.autocast("cuda"):
            graph, _ = capture(lambda: layer(x))
        self.assertEqual(self.assertDead(graph, 2).cause, "autocast-cache-cleared")


if __name__ == "__main__":
    run_tests()
