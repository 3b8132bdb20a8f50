# Owner(s): ["module: cuda graphs"]

"""The TensorExpr fuser, whose kernels bypass the dispatcher, beside a checked graph.

The fuser does not take ``rand_like`` into a group. Those cases assert their values, and that the arithmetic around it
is fused.
"""

from graph_liveness_regression_utils import BesideCheckedGraphs
from graph_liveness_utils import needs_cuda

import torch

# Recent releases have dropped these three from torch.jit.
from torch.jit._fuser import set_fusion_strategy
from torch.jit._script import script
from torch.jit._trace import trace
from torch.testing._internal.common_utils import run_tests
from torch.utils._python_dispatch import TorchDispatchMode


GROUP = "prim::TensorExprGroup"


def last_executed(kind):
    """The nodes of this kind in the graph that ran last, leaving out those inside a group."""
    return torch.jit.last_executed_optimized_graph().findAllNodes(kind)


class CountUnfusedMuls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.mul.Tensor
        return func(*args, **(kwargs or {}))


class FuserCases:
    def setUp(self):
        super().setUp()
        self.addCleanup(set_fusion_strategy, set_fusion_strategy([("STATIC", 4)]))

    def rand(self, *shape):
        return torch.rand(shape, device=self.device)

    def run_fused(self, fn, *args):
        # The first run profiles, and the second compiles.
        for _ in range(3):
            result = fn(*args)
        self.assertEqual(len(last_executed(GROUP)), 1)
        return result

    def run_fused_around_rand_like(self, fn, *args):
        result = self.run_fused(fn, *args)
        self.assertEqual(len(last_executed("aten::rand_like")), 1)
        return result

    def assertUniform(self, noise):
        holds = (
            noise.min().item() >= 0,
            noise.max().item() < 1,
            noise.std().item() > 0.1,
        )
        self.assertComputed(holds, (True, True, True))

    def check_sum_of_three(self, *shapes):
        traced = trace(
            lambda a, b, c: a + b + c, [self.rand(*shape) for shape in shapes]
        )
        a, b, c = (self.rand(*shape) for shape in shapes)
        self.assertComputed(
            self.run_fused(traced, a, b, c).cpu(), a.cpu() + b.cpu() + c.cpu()
        )
        self.assertEqual(last_executed("aten::add"), [])
        self.assertCaptures(traced, a, b, c)

    def test_three_argument_add(self):
        self.check_sum_of_three((24, 40), (24, 40), (24, 40))

    def test_broadcast(self):
        self.check_sum_of_three((6, 9), (4, 6, 1), (3, 4, 1, 1))

    def test_rand_like_used_twice_is_drawn_once(self):
        @script
        def cancel(x):
            noise = torch.rand_like(x)
            return (noise + x) - (noise - x)

        x = self.rand(64)
        self.assertComputed(self.run_fused_around_rand_like(cancel, x), 2 * x)
        self.assertCaptures(cancel, x)

    def test_rand_like_of_an_otherwise_unused_input(self):
        @script
        def noisy_square(x, template):
            return torch.rand_like(template) + x * x

        x, template = torch.zeros(64, device=self.device), self.rand(64)
        self.assertUniform(self.run_fused_around_rand_like(noisy_square, x, template))
        self.assertCaptures(noisy_square, x, template, unread=[template])

    def test_rand_like_in_a_diamond(self):
        @script
        def diamond(left, right):
            noise = torch.rand_like(right)
            return (left - noise) + (right + noise)

        left, right = self.rand(8, 8), self.rand(8, 8)
        self.assertComputed(
            self.run_fused_around_rand_like(diamond, left, right), left + right
        )
        self.assertCaptures(diamond, left, right)

    def test_rand_like_in_a_module_differs_between_runs(self):
        class Jitter(torch.nn.Module):
            def forward(self, x):
                return torch.rand_like(x) + x * x + x

        module, x = script(Jitter()), torch.zeros(4, 4, 4, device=self.device)
        first, second = self.run_fused_around_rand_like(module, x), module(x)
        self.assertUniform(first)
        self.assertUniform(second)
        self.assertComputed(torch.allclose(first, second), False)
        self.assertCaptures(module, x)

    def test_failed_shape_guard(self):
        @script
        def product(a, b, c):
            return a * b * c

        usual, other = ([self.rand(size) for _ in range(3)] for size in (5, 11))
        self.assertComputed(
            self.run_fused(product, *usual), usual[0] * usual[1] * usual[2]
        )
        self.assertEqual(len(last_executed("prim::TypeCheck")), 1)
        # The graph holds both branches of the guard, so only the dispatcher shows which one ran.
        for args, unfused_muls in [(usual, 0), (other, 2), (usual, 0)]:
            with CountUnfusedMuls() as muls:
                result = product(*args)
            self.assertEqual(muls.count, unfused_muls)
            self.assertComputed(result, args[0] * args[1] * args[2])
        self.assertCaptures(product, *usual)
        self.assertCaptures(product, *other)


class TestFuserCPU(FuserCases, BesideCheckedGraphs):
    device = "cpu"

    def setUp(self):
        super().setUp()
        self.addCleanup(
            torch._C._jit_override_can_fuse_on_cpu, torch._C._jit_can_fuse_on_cpu()
        )
        self.addCleanup(
            torch._C._jit_set_te_must_use_llvm_cpu,
            torch._C._jit_get_te_must_use_llvm_cpu(),
        )
        torch._C._jit_override_can_fuse_on_cpu(True)
        torch._C._jit_set_te_must_use_llvm_cpu(False)

    def assertComputed(self, actual, expected):
        self.assertEqual(actual, expected)

    def assertCaptures(self, fn, *args, unread=()):
        """CPU work cannot be captured."""


@needs_cuda
class TestFuserCUDA(FuserCases, BesideCheckedGraphs):
    device = "cuda"


if __name__ == "__main__":
    run_tests()
