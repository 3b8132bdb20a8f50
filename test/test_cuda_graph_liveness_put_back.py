# Owner(s): ["module: cuda graphs"]
"""check_against() puts back what its step rebinds or adds, or says who holds it."""

import collections
import ctypes
import dataclasses
import threading
import types

from graph_liveness_utils import capture, CompareTestCase, needs_cuda, rand

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


RESULT = None


@dataclasses.dataclass(slots=True)
class Slots:
    out: object = None


def places():
    """For each kind of place: how a step stores a tensor there, and reads it."""
    plain, slots, module, local = (
        types.SimpleNamespace(),
        Slots(),
        nn.Module(),
        threading.local(),
    )
    items, row, queue, cell = {"a": {}}, [None], collections.deque(maxlen=1), None
    module.register_buffer("out", None)
    owner, alias = type("Owner", (), {}), rand(8)

    def to_cell(it):
        nonlocal cell
        cell = it

    def to_global(it):
        global RESULT
        RESULT = it

    def attribute(of, name="out"):
        return lambda it: setattr(of, name, it), lambda: getattr(of, name)

    return {
        "attribute": attribute(plain),
        "slot": attribute(slots),
        "buffer": attribute(module),
        "class": attribute(owner),
        "data": attribute(alias, "data"),
        "thread_local": attribute(local),
        "item": (lambda it: items["a"].update(out=it), lambda: items["a"]["out"]),
        "tuple": (lambda it: items.update(out=(1, [it])), lambda: items["out"][1][0]),
        "element": (lambda it: row.__setitem__(0, it), lambda: row[0]),
        "appended": (row.append, lambda: row[-1]),
        "deque": (queue.append, lambda: queue[0]),
        "cell": (to_cell, lambda: cell),
        "global": (to_global, lambda: RESULT),
    }


PLACES = "attribute slot buffer class data thread_local item tuple element appended deque cell global"


def hidden_list():
    """Returns a list, and a function that appends to it through no reference of its own."""
    found = []
    address = id(found)
    return found, lambda it: ctypes.cast(address, ctypes.py_object).value.append(it)


@needs_cuda
@instantiate_parametrized_tests
class TestPutBack(CompareTestCase):
    @parametrize("place", PLACES.split())
    def test_a_stored_result(self, place):
        x, (store, read) = rand(8), places()[place]
        graph, _ = capture(lambda: store(x * 2))
        address = read().data_ptr()
        with self.assertNoWarning():
            graph.check_against(lambda: store(x * 2))
        self.assertEqual(read().data_ptr(), address)
        with self.assertRaisesRegex(
            torch.cuda.CUDAGraphInputError, "1 difference"
        ) as caught:
            graph.check_against(lambda: store(x * 3))
        self.assertNotIn("put back", str(caught.exception))
        self.assertRaises(
            ZeroDivisionError, graph.check_against, lambda: (store(x * 2), 1 / 0)
        )
        self.assertEqual(read().data_ptr(), address)
        self.assertReplays(graph)
        self.assertComputed(read(), x * 2)

    @parametrize("how", ["resize_", "out", "storage"])
    @parametrize("is_gradient", [False, True])
    def test_a_tensor_that_the_step_resizes_keeps_its_values(self, how, is_gradient):
        weight, large = torch.full((8,), 5.0).cuda(), rand(4096)
        weight.grad = weight.clone()
        work = lambda: weight.grad if is_gradient else weight
        grow = {
            "resize_": lambda: work().resize_(4096),
            "out": lambda: torch.neg(large, out=work().resize_(0)),
            "storage": lambda: work().untyped_storage().resize_(0),
        }[how]
        graph = self.assertSame(work().neg)
        with self.assertRaisesRegex(RuntimeError, "not resizable") as caught:
            graph.check_against(grow)
        self.assertIn("would lose them", caught.exception.__notes__[0])
        self.assertReplays(graph)
        self.assertEqual(work().cpu(), torch.full((8,), 5.0))
        self.assertEqual(work().resize_(4096).numel(), 4096)

    def test_an_attribute_that_is_new(self):
        x, runner = rand(8), types.SimpleNamespace()
        graph, _ = capture(x.sin)
        graph.check_against(lambda: setattr(runner, "cache", x.sin()))
        self.assertEqual(vars(runner), {})

    def test_an_input_that_the_step_rebinds_stays_alive(self):
        runner = types.SimpleNamespace(state=rand(8))
        graph, _ = capture(lambda: runner.state.sin())
        graph.check_against(lambda: setattr(runner, "state", runner.state.sin()))
        self.assertInputs(graph, [runner.state])
        self.assertReplays(graph)

    def test_what_holds_no_tensor_keeps_its_change(self):
        x, calls = rand(8), []
        self.assertSame(lambda: (calls.append(1), x.sin()))
        self.assertEqual(len(calls), 3)

    def test_the_state_of_an_optimizer(self):
        model = nn.Sequential(nn.PReLU().requires_grad_(False), nn.PReLU()).cuda()
        x, optimizer = rand(8), torch.optim.Adam(model.parameters(), capturable=True)
        step = lambda: (
            optimizer.zero_grad(),
            model(x).sum().backward(),
            optimizer.step(),
        )
        graph, _ = capture(step)
        model[0].requires_grad_(True)
        self.assertRaises(torch.cuda.CUDAGraphInputError, graph.check_against, step)
        self.assertEqual([*map(id, optimizer.state)], [id(model[1].weight)])
        self.assertIsNone(model[0].weight.grad)

    def test_what_cannot_be_put_back_is_an_error(self):
        x, runner = rand(8), types.SimpleNamespace()
        runner.history, append = hidden_list()
        graph, _ = capture(x.sin)
        holder = "held by a list in attribute 'history' of a SimpleNamespace"
        with self.assertRaisesRegex(RuntimeError, holder):
            graph.check_against(lambda: append(x.sin()))
        with self.assertRaisesRegex(
            torch.cuda.CUDAGraphInputError, f"(?s)1 difference.*{holder}"
        ):
            graph.check_against(lambda: append(x.cos()))
        with self.assertRaises(ZeroDivisionError) as caught:
            graph.check_against(lambda: (append(x.sin()), 1 / 0))
        self.assertRegex(caught.exception.__notes__[0], holder)

    def test_the_same_under_cudamallocasync(self):
        self.assertPrints(
            """
            from test_cuda_graph_liveness_put_back import *

            x, runner, (history, append) = rand(8), types.SimpleNamespace(), hidden_list()
            step = lambda: setattr(runner, "out", x * 2)
            graph, _ = capture(step)
            graph.replay()
            out = runner.out
            graph.check_against(step)
            print(runner.out is out)
            try:
                graph.check_against(lambda: append(x * 2))
            except RuntimeError as error:
                print("could not be put back" in str(error))
            history.clear()
            try:
                graph.check_against(lambda: (x.sin(), 1 / 0))
            except ZeroDivisionError:
                before = x.cpu()
            try:
                graph.check_against(lambda: (step(), x.zero_()))
            except torch.cuda.CUDAGraphInputError:
                pass
            print(torch.equal(x.cpu(), before))
            """,
            "True\nTrue\nTrue",
            PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync",
        )

    def test_many_calls_take_no_memory_and_no_references(self):
        self.assertPrints(
            """
            import sys, torch
            from graph_liveness_utils import capture, rand

            def use_after(calls):
                for _ in range(calls):
                    graph.check_against(x.sin)
                return sys.getrefcount(True), int(open("/proc/self/statm").read().split()[1]) * 4096

            x = rand(8)
            graph, _ = capture(x.sin)
            before, after = use_after(200), use_after(1000)
            print(after[0] > before[0] - 100, after[1] - before[1] < 2 << 20)
            """,
            "True True",
        )


if __name__ == "__main__":
    run_tests()
