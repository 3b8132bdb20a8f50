# Owner(s): ["module: cuda graphs"]
"""The guards follow what a capture did, however its code was written, and say where they cannot."""

import copy
import gc
import sys
import threading
import unittest
import warnings
import weakref

from graph_liveness_utils import capture, needs_cuda, rand, StrictTestCase

import torch
import torch.nn.functional as F
from torch import nn
from torch.cuda import graph_liveness
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)
from torch.testing._internal.two_tensor import TwoTensor


needs_script = unittest.skipIf(
    sys.version_info >= (3, 14) or not hasattr(torch.jit, "script"),
    "has no TorchScript",
)


def timed(function):
    return lambda *args: function(*args)


class Decorated(nn.Module):
    @timed
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


def set_on_the_instance():
    module = nn.Module()
    module.forward = lambda x: F.dropout(x, 0.5, module.training)
    return module


def with_no_source():
    program = {"nn": nn, "F": F}
    exec(
        "class Made(nn.Module):\n"
        "    def forward(self, x):\n"
        "# at column 0\n"
        "        return F.dropout(x, 0.5, self.training)",
        program,
    )
    return program["Made"]()


class OwnSetter(nn.Dropout):
    def __setattr__(self, name, value):
        super().__setattr__(name, value)


class Scale(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        return x * self.weight


def linear():
    return nn.Linear(8, 8).cuda().requires_grad_(False)


def weight():
    made = nn.Parameter(rand(8))
    made.grad = rand(8)
    return made


def causes(graph):
    return [gap.cause for gap in graph.coverage_gaps()]


DROPOUTS = [
    subtest(Decorated, "decorated"),
    subtest(set_on_the_instance, "instance"),
    subtest(with_no_source, "no_source"),
    subtest(OwnSetter, "own_setter"),
    subtest(
        lambda: torch.jit.script(nn.Sequential(nn.Dropout())), "script", [needs_script]
    ),
]


@needs_cuda
@instantiate_parametrized_tests
class TestCalls(StrictTestCase):
    @parametrize("make", DROPOUTS)
    def test_the_flag_is_guarded(self, make):
        model, x = make(), rand(8)
        graph, _ = capture(lambda: model(x))
        self.assertReplays(graph)
        model.eval()
        self.assertFinds(graph, "changed-training-flag")

    @parametrize("make", DROPOUTS)
    def test_a_step_sets_the_mode_of_one_module_alone(self, make):
        teacher, student, x = make(), make().eval(), rand(8)
        graph, _ = capture(lambda: student(teacher.eval()(x)) * 2, warmups=20)
        teacher.train()
        self.assertReplays(graph)
        student.train()
        self.assertFinds(graph, "changed-training-flag")

    def test_a_step_assigns_the_flag_of_a_module_with_its_own_setter(self):
        model, x = OwnSetter(), rand(8)

        def step():
            model.training = True
            return model(x)

        graph, _ = capture(step, warmups=20)
        model.eval()
        self.assertReplays(graph)

    def test_a_mode_that_is_set_after_its_use(self):
        model, x = nn.Dropout(), rand(8)
        graph, _ = capture(lambda: (model(x), model.eval()), warmups=0)
        self.assertFinds(graph, "changed-training-flag")

    def test_another_thread_s_assignment_is_not_the_step_s(self):
        model, x = nn.Dropout(), rand(8)

        def step():
            other = threading.Thread(target=model.train)
            other.start()
            other.join()
            return model(x)

        graph, _ = capture(step)
        model.eval()
        self.assertFinds(graph, "changed-training-flag")

    def test_a_step_fills_its_own_dict_of_layers(self):
        choices, x = [linear(), linear()], rand(8)
        model = nn.ModuleDict()
        model.forward = lambda: model["layer"](x)

        def step(choice=0):
            model["layer"] = choices[choice]
            return model()

        graph, _ = capture(step, warmups=20)
        step(1)
        self.assertReplays(graph)

    def test_a_layer_that_is_deleted_and_made_anew(self):
        model, x = nn.Sequential(), rand(8)
        for _ in range(20):
            model.act = nn.LeakyReLU(0.1)
            graph, _ = capture(lambda: model(x))
            for slope in (0.1, 0.5):
                graph.replay()
                del model.act
                model.act = nn.LeakyReLU(slope)
            self.assertFinds(graph, "replaced-submodule")

    def test_modules_that_claim_to_be_equal(self):
        class Agreeable(Scale):
            __eq__, __hash__ = lambda *_: True, None

        model, x = nn.Sequential(Agreeable(rand(8))), rand(8)
        graph, _ = capture(lambda: model(x))
        old, model[0] = model[0], Agreeable(rand(8))
        self.assertFinds(graph, "replaced-submodule")

    def test_a_change_within_an_equal_list(self):
        model, x = nn.Sequential(nn.Sequential(nn.ReLU())), rand(8)
        graph, _ = capture(lambda: model(x))
        model[0] = nn.Sequential(*model[0])
        self.assertReplays(graph)
        model[0][0] = nn.Tanh()
        self.assertFinds(graph, "replaced-submodule")

    def test_looking_at_a_frame_keeps_no_variable_alive(self):
        class Frugal(nn.Module):
            def forward(self, x):
                temporary = x * 2
                reference = weakref.ref(other := temporary.sin())
                other.cos()
                del other
                return reference() is None

        x = rand(8)
        self.assertTrue(capture(lambda: Frugal().forward(x))[1])

    def test_the_program_s_own_copy_of_its_variables_stays(self):
        class Curious(nn.Module):
            def forward(self, x):
                mine = locals()
                x.sin()
                return "x" in mine

        x = rand(8)
        self.assertTrue(capture(lambda: Curious().forward(x))[1])

    def test_an_error_in_a_module_passes_through(self):
        model, x = nn.Sequential(nn.Dropout()), rand(8)

        def step():
            self.assertRaises(NotImplementedError, nn.Module(), x)
            return model(x)

        graph, _ = capture(step)
        self.assertEqual(causes(graph), [])
        model.eval()
        self.assertFinds(graph, "changed-training-flag")


@needs_cuda
@instantiate_parametrized_tests
class TestWeights(StrictTestCase):
    def pair(self):
        return TwoTensor(rand(8), rand(8))

    @parametrize("how", ["assign", "swap", "plain", "inner"])
    def test_a_subclass_is_rebound(self, how):
        model, x = nn.Sequential(Scale(self.pair())), rand(8)
        graph, _ = capture(lambda: model(x))
        old = model[0].weight.a, model[0].weight.b
        model.load_state_dict({"0.weight": self.pair()})
        model[0].weight = nn.Parameter(TwoTensor(*old), requires_grad=False)
        self.assertReplays(graph)
        if how == "assign":
            model.load_state_dict({"0.weight": self.pair()}, assign=True)
        elif how == "swap":
            torch.utils.swap_tensors(model[0].weight, Scale(self.pair()).weight)
        elif how == "plain":
            model[0].weight = nn.Parameter(rand(8))
        else:
            model[0].weight.b = rand(8)
        self.assertFinds(graph, "rebound-parameter", count=1 + (how != "inner"))

    def test_a_subclass_within_a_subclass(self):
        model, x = Scale(TwoTensor(self.pair(), self.pair())), rand(8)
        graph, _ = capture(lambda: model(x))
        old = model.weight
        model.weight = Scale(TwoTensor(self.pair(), self.pair())).weight
        self.assertFinds(graph, "rebound-parameter", count=4)

    @needs_script
    def test_a_script_module(self):
        model, x = torch.jit.script(nn.Sequential(linear())), rand(2, 8)
        graph, _ = capture(lambda: model(x))
        self.assertReplays(graph)
        layer = next(model.children())
        old, layer.bias.data = layer.bias.data, rand(8)
        self.assertFinds(graph, "rebound-parameter")

    def test_a_tensor_with_no_parts_is_a_gap(self):
        model, x = linear(), rand(8)
        refuse = classmethod(lambda *_, **__: NotImplemented)
        opaque = type("Opaque", (torch.Tensor,), {"__torch_dispatch__": refuse})
        model.table = torch.Tensor._make_wrapper_subclass(opaque, (8,), device="cuda")
        with self.assertWarnsRegex(UserWarning, "Linear.table"):
            graph, _ = capture(lambda: model(x))
        self.assertEqual(causes(graph), ["opaque-tensor"])


class Counting(torch.optim.Optimizer):
    """Like an extension's optimizer, it counts before its first op."""

    def __init__(self, place):
        super().__init__([weight()], {})
        self.place = place

    @torch.no_grad()
    def step(self):
        (parameter,) = self.param_groups[0]["params"]
        notes = {
            "group": self.param_groups[0],
            "state": self.state[parameter],
            "whole_state": self.state,
            "attribute": vars(self),
        }[self.place]
        notes["count"] = notes.get("count", 0) + 1
        parameter.add_(parameter.grad, alpha=-1 / notes["count"])


@needs_cuda
@instantiate_parametrized_tests
class TestSteps(StrictTestCase):
    @parametrize("place", ["group", "state", "whole_state", "attribute"])
    @parametrize("warmups", [0, 2])
    def test_a_count_on_the_host(self, place, warmups):
        optimizer = Counting(place)
        graph, _ = capture(optimizer.step, warmups)
        finding = self.assertFinds(graph, "step-counted-on-host")
        self.assertIn("count", finding.input.name)
        self.assertIn(f"became {warmups + 1} ", finding.problem)

    @parametrize("foreach", [False, True])
    def test_adagrad_uses_its_count_only_with_a_decay(self, foreach):
        steady = torch.optim.Adagrad([weight()], foreach=foreach)
        self.assertReplays(capture(steady.step)[0])
        decaying = torch.optim.Adagrad([weight()], lr_decay=0.1, foreach=foreach)
        self.assertFinds(capture(decaying.step)[0], "step-counted-on-host")

    def test_the_program_s_own_counts_and_logs(self):
        optimizer, log = torch.optim.SGD([weight()], 0.5), {}
        group = optimizer.param_groups[0]
        torch.optim.lr_scheduler.StepLR(optimizer, 10)

        def step():
            log["lr"], group["seen"] = group["lr"], group.get("seen", 0) + 1
            optimizer.step()

        graph, _ = capture(step)
        self.assertReplays(graph)
        group["lr"] = 0.25
        self.assertFinds(graph, "changed-hyperparameter")

    def test_a_step_with_no_aten_op(self):
        class Fused(torch.optim.Optimizer):
            def step(self):
                pass

        parameter = weight()
        optimizer = Fused([parameter], {"lr": 0.5})
        graph, _ = capture(lambda: (parameter.detach().neg_(), optimizer.step()))
        optimizer.param_groups[0]["lr"] = 0.25
        self.assertFinds(graph, "changed-hyperparameter")

    def test_a_wrapper_with_no_state_of_its_own(self):
        class Wrapper(torch.optim.Optimizer):
            def __init__(self, inner):
                self.inner, self.param_groups = inner, inner.param_groups

            def step(self):
                self.inner.step()

        optimizer = Wrapper(torch.optim.SGD([weight()], 0.5))
        graph, _ = capture(optimizer.step)
        self.assertEqual(causes(graph), [])
        optimizer.param_groups[0]["lr"] = 0.25
        self.assertFinds(graph, "changed-hyperparameter")

    def test_state_of_a_tensor_subclass(self):
        parameter = weight()
        optimizer = torch.optim.SGD([parameter], 0.5)
        state = optimizer.state[parameter]
        state["moment"] = TwoTensor(rand(8), rand(8))
        graph, _ = capture(lambda: (state["moment"].neg_(), optimizer.step()))
        self.assertReplays(graph)
        old, state["moment"] = state["moment"], copy.deepcopy(state["moment"])
        self.assertFinds(graph, "replaced-optimizer-state")


@needs_cuda
@instantiate_parametrized_tests
class TestCompiledCode(StrictTestCase):
    def setUp(self):
        super().setUp()
        torch.compiler.reset()
        self.compilations = 0

    def backend(self, graph, _):
        self.compilations += 1
        return graph

    def captured(self, step):
        """Dynamo compiles in the warm-up, and must find nothing new in the capture."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(3):
                step()
            before = self.compilations
            graph, _ = capture(step, warmups=0)
        self.assertGreater(before, 0)
        self.assertEqual(self.compilations, before)
        self.assertEqual(causes(graph), ["compiled-code"])
        return graph

    @parametrize("how", ["module", "method", "function"])
    def test_a_model_is_a_gap_and_is_not_compiled_again(self, how):
        class Remembering(nn.Sequential):
            def forward(self, x):
                self.last = super().forward(x)
                return self.last

        model, x = Remembering(linear(), nn.Dropout()), rand(8)
        if how == "method":
            model.compile(backend=self.backend)
        wrapped = {"module": model, "function": lambda x: model(x)}.get(how)
        call = torch.compile(wrapped, backend=self.backend) if wrapped else model
        graph = self.captured(lambda: call(x))
        if how != "function":
            old, model[0].bias = model[0].bias, nn.Parameter(rand(8))
            self.assertFinds(graph, "rebound-parameter")

    def test_a_compiled_optimizer(self):
        optimizer = torch.optim.SGD([weight()], 0.5)
        graph = self.captured(torch.compile(optimizer.step, backend=self.backend))
        self.assertReplays(graph)

    def test_a_later_plain_capture_has_no_gap(self):
        model, x = nn.Dropout(), rand(8)
        compiled = torch.compile(lambda: x.sin(), backend=self.backend)
        self.captured(compiled)
        graph, _ = capture(lambda: model(x))
        self.assertEqual(causes(graph), [])


@needs_cuda
class TestIgnore(StrictTestCase):
    def test_an_actor_that_trains_eagerly(self):
        actor, x = nn.Sequential(linear(), nn.Dropout()).eval(), rand(8)
        graph, _ = capture(lambda: actor(x))
        other, _ = capture(lambda: actor(x))
        actor.train()
        with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
            graph.replay()
        excuse = 'graph_liveness.ignore(graph, "changed-training-flag")'
        self.assertIn(excuse, str(caught.exception))
        self.assertIn("may also be meant", caught.exception.findings[0].hint)
        graph_liveness.ignore(graph, "changed-training-flag")
        self.assertReplays(graph)
        graph.check_inputs()
        self.assertFinds(other, "changed-training-flag")
        old, actor[0].bias = actor[0].bias, nn.Parameter(rand(8))
        self.assertDead(graph, kind="rebound-parameter")

    def test_a_target_network_is_excused_before_its_capture(self):
        model, target, x = linear(), rand(8), rand(8)
        graph = torch.cuda.CUDAGraph()
        graph_liveness.ignore(graph, "rebound-parameter")
        graph_liveness.ignore(graph, "rebound-attribute", "replaced-submodule")
        online, model.bias.data = model.bias.data, target
        capture(lambda: model(x), graph=graph)
        model.bias.data = online
        self.assertReplays(graph)
        del target
        gc.collect()
        self.assertDead(graph)

    def test_wrong_arguments(self):
        graph, ignore = torch.cuda.CUDAGraph(), graph_liveness.ignore
        self.assertRaisesRegex(ValueError, "not a kind", ignore, graph, "training")
        self.assertRaisesRegex(TypeError, "one or more kinds", ignore, graph)
        self.assertRaisesRegex(TypeError, "a CUDAGraph", ignore, None, "dead-input")


if __name__ == "__main__":
    run_tests()
