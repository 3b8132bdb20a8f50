# Owner(s): ["module: cuda graphs"]
# ruff: noqa: B023
"""Strict mode's guards on optimizers, modules and CPU tensors, beside correct programs that look alike."""

import copy
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

from graph_liveness_utils import (
    capture,
    mode,
    needs_cuda,
    python_calls_of_checker,
    rand,
    StrictTestCase,
    this_line,
)

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


def weight():
    made = nn.Parameter(rand(8))
    made.grad = rand(8)
    return made


def with_tensor_rates(optimizer):
    """Not through the constructor, which asks a kernel whether the rate is negative."""
    for group in optimizer.param_groups:
        group["lr"] = torch.tensor(group["lr"], device="cuda")
    return optimizer


def text_of(finding):
    return f"{finding.input.name} {finding.problem}"


@needs_cuda
@instantiate_parametrized_tests
class TestOptimizerGuards(StrictTestCase):
    def captured(self, warmups=1, **options):
        groups = [{"params": [weight()]}, {"params": [weight()]}]
        optimizer = torch.optim.AdamW(groups, capturable=True, **options)
        return optimizer, capture(optimizer.step, warmups)[0]

    @parametrize(
        "way", [{"foreach": False}, {"foreach": True}, {"fused": True}], name_fn=str
    )
    def test_each_hyperparameter(self, way):
        optimizer, graph = self.captured(lr=0.5, **way)
        group = optimizer.param_groups[1]
        for key, new, text in (
            ("lr", 0.05, "was 0.5 and is 0.05"),
            ("betas", (0.8, 0.999), "was (0.9, 0.999) and is (0.8, 0.999)"),
            ("weight_decay", 0, "was 0.01 and is 0"),
            ("maximize", True, "was False and is True"),
        ):
            graph.replay()
            old, group[key] = group[key], new
            finding = self.assertFinds(graph, "changed-hyperparameter")
            self.assertEqual(text_of(finding), f'AdamW.param_groups[1]["{key}"] {text}')
            group[key] = old

    def test_a_step_in_a_hook_on_autograds_thread(self):
        optimizer = torch.optim.SGD([trained := weight()], lr=0.5)
        trained.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        graph, _ = capture(lambda: trained.sum().backward())
        self.assertReplays(graph)
        optimizer.param_groups[0]["lr"] = 0.25
        self.assertFinds(graph, "changed-hyperparameter")

    @parametrize("group", [0, 1])
    def test_groups_that_step_one_after_the_other(self, group):
        weights = [weight(), weight()]
        optimizer = torch.optim.SGD([{"params": [it]} for it in weights], lr=0.5)

        def step():
            for each in weights:
                each.grad = torch.ones_like(each)
                optimizer.step()
                optimizer.zero_grad()

        graph, _ = capture(step)
        optimizer.param_groups[group]["lr"] = 0.25
        self.assertFinds(graph, "changed-hyperparameter")

    def test_a_step_on_a_thread_that_is_no_part_of_the_capture(self):
        x, on_cpu = rand(8), nn.Parameter(torch.ones(8))
        optimizer, on_cpu.grad = torch.optim.SGD([on_cpu], lr=0.5), torch.ones(8)
        with ThreadPoolExecutor(1) as pool:
            graph, _ = capture(lambda: (pool.submit(optimizer.step).result(), x.neg()))
        optimizer.param_groups[0]["lr"] = 0.25
        self.assertReplays(graph)

    @parametrize(
        "step", [None, property(id), len], name_fn=lambda it: type(it).__name__
    )
    def test_an_unused_optimizer_whose_step_is_no_function(self, step):
        unused = type("Unused", (torch.optim.Optimizer,), {"step": step})
        self.addCleanup(delattr, unused, "step")
        self.assertEqual(self.captured()[1].coverage_gaps(), [])

    def test_the_report_has_the_line_and_the_fix(self):
        optimizer = torch.optim.SGD([weight()], lr=0.5)
        line, (graph, _) = this_line(), capture(lambda: optimizer.step())
        optimizer.param_groups[0]["lr"] = 0.25
        with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
            graph.replay()
        self.assertRegex(
            str(caught.exception), f"(?s)line {line}, in <lambda>.*CUDA tensor"
        )

    def test_a_new_float_at_the_address_of_the_last(self):
        optimizer, graph = self.captured(lr=float("0.5"))
        for value in ("0.5", "0.5", "0.25"):
            graph.replay()
            optimizer.param_groups[0]["lr"] = None
            optimizer.param_groups[0]["lr"] = float(value)
        self.assertFinds(graph, "changed-hyperparameter")

    def test_a_schedule_inside_the_capture(self):
        optimizer = torch.optim.SGD([weight()], lr=0.5)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        graph, _ = capture(lambda: (optimizer.step(), schedule.step()))
        self.assertIn(
            "was 0.25 and is 0.125",
            self.assertFinds(graph, "changed-hyperparameter").problem,
        )

    def test_a_step_that_changes_its_own_rate(self):
        optimizer = torch.optim.SGD([weight()], lr=0.1)
        group = optimizer.param_groups[0]

        def after():
            optimizer.step()
            group["lr"] = 0.25

        def decay():
            group["lr"] *= 0.5
            optimizer.step()

        for step in (after, decay):
            graph, _ = capture(step)
            group["lr"] = 0.75
            self.assertFinds(graph, "changed-hyperparameter")

    def test_a_graph_for_each_rate(self):
        optimizer, first = self.captured(lr=0.5)
        optimizer.param_groups[0]["lr"] = 0.25
        second, _ = capture(optimizer.step)
        self.assertReplays(first)
        self.assertReplays(second)
        optimizer.param_groups[0]["lr"] = 0.125
        self.assertFinds(first, "changed-hyperparameter")

    def test_a_rate_in_a_tensor(self):
        optimizer = with_tensor_rates(torch.optim.Adam([weight()], capturable=True))
        graph, _ = capture(optimizer.step)
        old = [group["lr"] for group in optimizer.param_groups]
        old[0].fill_(0.1)
        self.assertReplays(graph)
        for new in (old[0].clone(), 0.1):
            optimizer.param_groups[0]["lr"] = new
            self.assertFinds(graph, "replaced-optimizer-state")

    def test_a_rate_in_a_cpu_tensor(self):
        optimizer = torch.optim.SGD([weight()], lr=torch.tensor(0.5), foreach=True)
        graph, _ = capture(optimizer.step)
        self.assertReplays(graph)
        optimizer.param_groups[0]["lr"].fill_(0.25)
        with self.assertRaisesRegex(
            torch.cuda.CUDAGraphInputError, r'"lr"\] was 0.5 and is 0.25'
        ):
            graph.replay()

    def test_a_new_group(self):
        optimizer, graph = self.captured()
        graph.replay()
        optimizer.add_param_group({"params": [weight()]})
        self.assertEqual(
            self.assertFinds(graph, "changed-hyperparameter").problem, "was 2 and is 3"
        )

    def test_replaced_state(self):
        optimizer, graph = self.captured()
        optimizer.load_state_dict(optimizer.state_dict())
        self.assertReplays(graph)
        old = optimizer.state_dict()
        optimizer.load_state_dict(copy.deepcopy(old))
        finding = self.assertFinds(graph, "replaced-optimizer-state", count=6)
        self.assertEqual(finding.input.name, "AdamW.param_groups[0].params[0].step")
        del old
        self.assertDead(graph, count=6)

    def test_one_replaced_tensor_of_state(self):
        optimizer, graph = self.captured()
        graph.replay()
        state = next(iter(optimizer.state.values()))
        old, state["exp_avg"] = state["exp_avg"], rand(8)
        self.assertIn(
            f"{old.data_ptr():#x}",
            self.assertFinds(graph, "replaced-optimizer-state").problem,
        )

    def test_state_born_in_the_capture(self):
        _, graph = kept = self.captured(warmups=0)
        self.assertFinds(graph, "optimizer-state-born-in-capture", count=6)
        kept = torch.optim.SGD([weight()], lr=0.1, momentum=0.9)
        self.assertFinds(capture(kept.step, 0)[0], "optimizer-state-born-in-capture")

    def test_state_that_each_step_computes_anew(self):
        class Sign(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for parameter in self.param_groups[0]["params"]:
                    update = self.state[parameter]["update"] = parameter.grad.sign()
                    parameter.sub_(update)

        optimizer = Sign([weight()], {})
        self.assertReplays(capture(optimizer.step)[0])

    def test_changes_that_no_node_reads(self):
        idle = nn.Parameter(rand(8))
        optimizer = torch.optim.SGD(
            [{"params": [weight()]}, {"params": [idle]}], lr=0.1
        )
        optimizer.param_groups[0]["epoch"] = 0
        outside = torch.optim.SGD(optimizer.param_groups[0]["params"], lr=0.1)
        torch.cuda.graph_liveness.name_tensors(outside)
        graph, _ = capture(lambda: (idle * 2, optimizer.step()))
        optimizer.param_groups[0].update(epoch=1, foreach=False, initial_lr=1)
        optimizer.param_groups[1]["lr"] = outside.param_groups[0]["lr"] = 0.5
        self.assertReplays(graph)

    def test_warn_mode_reports_a_schedule_once(self):
        with mode("strict,warn"):
            optimizer, graph = self.captured()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for step in range(1, 4):
                optimizer.param_groups[0]["lr"] = step / 8
                graph.replay()
        self.assertEqual(len(caught), 1)
        self.assertEqual(python_calls_of_checker(graph.replay), [])
        self.assertRaisesRegex(
            torch.cuda.CUDAGraphInputError, "is 0.375", graph.check_inputs
        )


class Custom(nn.Module):
    """Its `forward` is given by a subclass."""

    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)


class EarlyReturn(Custom):
    def forward(self, x):
        return drop_rows(x, self.rate, self.training) + 1


def drop_rows(x, rate, training):
    if rate == 0 or not training:
        return x
    return x * torch.empty_like(x).bernoulli_(1 - rate)


class SoftmaxInEval(Custom):
    def forward(self, x):
        x = x * 2
        return x if self.training else x.softmax(0)


class Attention(Custom):
    def forward(self, x):
        x = x.view(1, 1, 4, 8)
        return F.scaled_dot_product_attention(
            x, x, x, dropout_p=self.rate if self.training else 0.0
        )


class AlwaysDrops(Custom):
    def forward(self, x):
        return F.dropout(x, 0.5)


class DropsIfEither(Custom):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training or self.override)


class DropsIfBoth(Custom):
    def forward(self, x):
        return F.dropout(
            x * 2, self.rate, self.training and self.rate > 0 and not self.override
        )


class DropsEarly(Custom):
    def forward(self, x):
        if self.override:
            return F.dropout(x, 0.5, True)
        return F.dropout(x, 0.5, self.training)


class CountsInTraining(Custom):
    def forward(self, x):
        if self.training:
            self.calls += 1
            y = x * 2
        else:
            y = x * 2
        return y


class MayCheckpoint(Custom):
    def forward(self, x):
        if self.checkpoints and self.training:
            return x.sin()
        else:
            return x * 2


class Shift(Custom):
    def forward(self, x):
        self.calls, self.last_input = self.calls + 1, x
        return x + self.amount


class Adapted(Custom):
    def select(self, name):
        self.active = [name]

    def forward(self, x):
        for name in self.active:
            x = x + self.adapters[name](x)
        return x


class UsesWeightsOnly(Custom):
    def forward(self, x):
        return F.linear(x, self.head.weight)


def linear():
    return nn.Linear(8, 8).cuda().requires_grad_(False)


@needs_cuda
@instantiate_parametrized_tests
class TestModuleGuards(StrictTestCase):
    def captured(self, module):
        self.x = rand(4, 8)
        graph, _ = capture(torch.no_grad()(lambda: module(self.x)))
        self.assertReplays(graph)
        return graph

    def test_a_training_flag_that_decided_an_op(self):
        both = nn.Dropout(), nn.AlphaDropout(), nn.BatchNorm1d(8), nn.RReLU()
        cases = [(each, flag) for each in both for flag in (True, False)]
        for layer, flag in [*cases, (Attention(rate=0.5), True)]:
            with self.subTest(layer=layer, flag=flag):
                model = nn.Sequential(linear(), layer).cuda().train(flag)
                graph = self.captured(model)
                model.train(not flag)
                finding = self.assertFinds(graph, "changed-training-flag")
                self.assertEqual(
                    text_of(finding),
                    f"Sequential.1.training was {flag} and is {not flag}",
                )
                model.train(flag)
                self.assertReplays(graph)
                graph.reset()

    @parametrize("flag", [True, False])
    def test_a_training_flag_that_decided_none(self, flag):
        model = nn.Sequential(
            linear(),
            nn.Dropout(0),
            nn.BatchNorm1d(8, track_running_stats=False),
            EarlyReturn(rate=0),
            CountsInTraining(calls=0),
            MayCheckpoint(checkpoints=False),
            Attention(rate=0.0),
        )
        graph = self.captured(model.cuda().train(flag))
        model.train(not flag)
        self.assertReplays(graph)

    def test_a_graph_for_each_mode(self):
        model = nn.Sequential(linear(), nn.Dropout())
        for_training, x = self.captured(model), self.x
        for_evaluation = self.captured(model.eval())
        self.assertReplays(for_training)
        self.assertEqual(python_calls_of_checker(for_training.replay), [])
        del for_evaluation
        self.assertFinds(for_training, "changed-training-flag")
        del x

    def test_a_flag_that_a_setting_could_override(self):
        for layer, flag in (
            (DropsIfEither, True),
            (DropsIfBoth, False),
            (DropsEarly, True),
        ):
            model = layer(override=False, rate=0.5).train(flag)
            graph = self.captured(model)
            model.train(not flag)
            self.assertFinds(graph, "changed-training-flag")

    def test_an_op_that_was_not_handed_the_module_s_flag(self):
        for model in (AlwaysDrops(), DropsIfEither(override=True)):
            graph = self.captured(model.eval())
            model.train()
            self.assertReplays(graph)

    def test_a_step_that_sets_its_own_mode(self):
        model, x = nn.Sequential(nn.Dropout(), SoftmaxInEval()), rand(8)

        def prepare():
            model.train(False)

        def directly():
            model.eval()
            return model(x)

        def through_a_helper():
            prepare()
            return model(x)

        for step in (directly, through_a_helper, lambda: model.eval()(x)):
            graph, _ = capture(step)
            model.train()
            self.assertReplays(graph)

    def test_only_a_mode_that_is_set_in_the_capture_counts(self):
        model, teacher, x = nn.Dropout(), nn.Dropout(), rand(8)
        inside, outside = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(inside):
            model.train()
            model(x)
        model.eval()
        self.assertReplays(inside)
        model.train()
        with torch.cuda.graph(outside):
            teacher.eval()
            model(teacher(x))
        model.eval()
        self.assertFinds(outside, "changed-training-flag")

    def test_a_step_that_sets_its_own_attribute_layer_or_adapter(self):
        layers, amounts, x = [linear(), linear()], [rand(8), rand(8)], rand(8)
        adapters = nn.ModuleDict({"a": linear(), "b": linear()})
        model = nn.Sequential(Shift(calls=0), Adapted(adapters=adapters), layers[0])

        def step(choice=0):
            model[0].amount = amounts[choice]
            model[1].select("ab"[choice])
            model[2] = layers[choice]
            return model(x)

        graph, _ = capture(step)
        step(1)
        self.assertReplays(graph)

    def test_the_same_layers_in_another_container(self):
        model = nn.Sequential(nn.Sequential(linear(), nn.ReLU()))
        graph, layers = self.captured(model), [*model[0]]
        model[0] = nn.Sequential(*layers)
        self.assertReplays(graph)
        model[0] = Custom(_checkpoint_wrapped_module=model[0])
        self.assertReplays(graph)
        for other in (layers[::-1], [*layers, nn.Tanh()]):
            model[0] = nn.Sequential(*other)
            self.assertFinds(graph, "replaced-submodule")

    def test_an_attribute_that_the_step_reads(self):
        model = linear()
        model.batch = x = rand(8)
        graph, _ = capture(lambda: model(model.batch))
        model.batch = rand(8)
        self.assertFinds(graph, "rebound-attribute")

    def test_a_replaced_submodule(self):
        model = nn.Sequential(nn.Sequential(linear(), nn.LeakyReLU(0.1)))
        graph, inner = self.captured(model), model[0]
        for position, new, text in (
            (0, linear(), "Sequential.0.0 was a Linear and is another Linear"),
            (0, None, "Sequential.0.0 was a Linear and is gone"),
            (1, nn.Tanh(), "Sequential.0.1 was a LeakyReLU and is a Tanh"),
            (
                1,
                nn.LeakyReLU(0.2),
                "Sequential.0.1 was a LeakyReLU and is another LeakyReLU",
            ),
        ):
            old, inner[position] = inner[position], new
            self.assertEqual(
                text_of(self.assertFinds(graph, "replaced-submodule")), text
            )
            inner[position] = old
        inner[0], inner[1] = torch.compile(inner[0]), nn.LeakyReLU(0.1)
        self.assertReplays(graph)

    def test_a_submodule_whose_weights_alone_are_used(self):
        model = UsesWeightsOnly(head=linear(), unused=linear())
        x, old = rand(8), model.head
        graph, _ = capture(lambda: model.forward(x))
        model.unused = linear()
        self.assertReplays(graph)
        model.head = linear()
        self.assertFinds(graph, "replaced-submodule")
        del old

    def test_an_unused_layer_with_a_tied_weight(self):
        model = Adapted(
            active=["a"], adapters=nn.ModuleDict({"a": linear()}), head=linear()
        )
        model.head.weight = model.adapters["a"].weight
        graph = self.captured(model)
        model.head = linear()
        self.assertReplays(graph)

    def test_another_adapter(self):
        adapters = nn.ModuleDict({"a": linear(), "b": linear()})
        model = Adapted(active=["a"], adapters=adapters)
        graph = self.captured(model)
        model.active = ["a"]
        self.assertReplays(graph)
        model.active[0] = "b"
        finding = self.assertFinds(graph, "replaced-submodule")
        self.assertEqual(text_of(finding), "Adapted.active was 'a' and is 'b'")

    def test_a_rebound_attribute(self):
        old = rand(8)
        model = Shift(amount=old, calls=0)
        graph = self.captured(model)
        model(rand(4, 8))
        model.amount = old.view(8)
        self.assertReplays(graph)
        model.amount = rand(16)
        self.assertReplays(graph)
        model.amount = rand(8)
        finding = self.assertFinds(graph, "rebound-attribute")
        self.assertEqual(finding.input.name, "Shift.amount")
        del old
        self.assertDead(graph)

    def test_a_counter_runs_no_python_of_ours(self):
        model = nn.Sequential(Shift(amount=rand(8), calls=0), nn.Dropout())
        graph = self.captured(model)
        model[0].calls += 1
        self.assertEqual(python_calls_of_checker(graph.replay), [])

    def test_guards_keep_nothing_alive(self):
        model = nn.Sequential(
            nn.Linear(8, 8), nn.Dropout(), Shift(amount=rand(8), calls=0)
        ).cuda()
        optimizer, x = (
            with_tensor_rates(torch.optim.Adam(model.parameters(), capturable=True)),
            rand(8),
        )
        graph, _ = capture(lambda: (model(x).sum().backward(), optimizer.step()))  # noqa: F821
        held = (
            model,
            model[1],
            model[2].amount,
            optimizer,
            optimizer.param_groups[0]["lr"],
        )
        references = [weakref.ref(each) for each in held]
        del model, optimizer, held
        gc.collect()
        self.assertEqual([each() for each in references], [None] * 5)
        self.assertRaisesRegex(
            torch.cuda.CUDAGraphInputError, "dead tensor", graph.replay
        )


@needs_cuda
class TestCpuTensors(StrictTestCase):
    def test_passed_by_value(self):
        x = rand(8)
        for dtype in (torch.float32, torch.bfloat16, torch.int32):
            number = torch.tensor([0, 2], dtype=dtype)[1]
            for step in (
                lambda: x / number,
                lambda: x.fill_(number),
                lambda: x.masked_fill(x > 0, number),
            ):
                number.fill_(2)
                graph, _ = capture(step)
                number.fill_(2)
                self.assertReplays(graph)
                number.sub_(5)
                finding = self.assertFinds(graph, "changed-cpu-tensor")
                self.assertEqual(text_of(finding), "A CPU tensor was 2 and is -3")

    def test_not_passed_by_value(self):
        x, pinned, counter = rand(()), torch.ones(()).pin_memory(), torch.ones(())

        def step():
            counter.add_(1)
            float(counter)
            x.copy_(pinned, non_blocking=True)
            return x * 2 + torch.ones_like(counter, device="cuda") * torch.tensor(3.0)

        graph, _ = capture(step)
        pinned.fill_(5), counter.fill_(7)
        self.assertReplays(graph)

    def test_a_flag_that_another_library_s_op_branches_on(self):
        with torch.library._scoped_library("liveness_flag", "DEF") as library:
            library.define("scale(Tensor x, Tensor skip) -> Tensor")
            library.impl("scale", lambda x, skip: x if skip.item() else x * 2, "CUDA")
            x, skip = rand(8), torch.tensor([False])
            graph, _ = capture(lambda: torch.ops.liveness_flag.scale(x, skip))
        skip.fill_(True)
        self.assertReplays(graph)


if __name__ == "__main__":
    run_tests()
