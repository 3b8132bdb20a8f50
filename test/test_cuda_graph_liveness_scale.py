# Owner(s): ["module: cuda graphs"]
"""A capture must not search the heap or a whole model, and must miss nothing for that."""

import contextlib
import gc
import sys
from unittest import mock

from graph_liveness_utils import (
    capture,
    free,
    LivenessTestCase,
    needs,
    needs_cuda,
    rand,
    StrictTestCase,
)

import torch
from torch import nn
from torch.cuda.graph_liveness import strict
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


def layers(count):
    model = nn.ModuleList(nn.Linear(8, 8, device="cuda") for _ in range(count))
    return model.requires_grad_(False)


@contextlib.contextmanager
def heap_searches():
    searches, get_objects = [], gc.get_objects

    def note(*generation):
        searches.extend([] if generation else [None])
        return get_objects(*generation)

    with mock.patch("gc.get_objects", note):
        yield searches


def counting(owner, method):
    return mock.patch.object(
        owner, method, autospec=True, side_effect=getattr(owner, method)
    )


def guarded_submodules():
    capture(rand(8).neg)  # The layer's modules are imported late.
    return counting(strict._modules, "likeness_of")


def capture_each(work, inputs):
    return [capture(lambda x=x: work(x), warmups=0)[0] for x in inputs]


@needs_cuda
class TestNames(LivenessTestCase):
    def setUp(self):
        super().setUp()
        self.model = layers(200)
        torch.cuda.graph_liveness.name_tensors(self.model)
        self.addCleanup(delattr, self, "model")
        self.inputs = []
        self.capture_with_new_inputs(1)

    def capture_with_new_inputs(self, count):
        bias = self.model[0].bias
        made = (self.inputs.append(rand(8)) or self.inputs[-1] for _ in range(count))
        return capture_each(bias.add, made)

    def test_small_graphs_share_one_table_and_read_no_model(self):
        inputs = [rand(8) for _ in range(64)]
        with counting(torch.cuda.graph_liveness.names._tables, "_read_names") as reads:
            graphs = capture_each(self.model[0].bias.add, inputs)
        mine = [it for it in reads.call_args_list if it.args[0] is self.model]
        self.assertEqual(len(mine), 1)
        graphs += self.capture_with_new_inputs(8)
        tables = [it._tracker.reporter.names._at_capture.maps[-1] for it in graphs]
        self.assertEqual(len({*map(id, tables)}), 1)
        free(self.model[0].bias)
        self.assertEqual(self.assertDead(graphs[-1]).input.name, "0.bias")

    def test_one_new_weight_is_named_whatever_was_captured_before(self):
        self.capture_with_new_inputs(64)
        old, self.model[3].bias = self.model[3].bias, nn.Parameter(rand(8))
        graph, _ = capture(self.model[3].bias.neg)
        free(self.model[3].bias)
        self.assertEqual(self.assertDead(graph).input.name, "3.bias")

    def test_a_new_tensor_never_gets_the_name_of_a_dead_one(self):
        self.capture_with_new_inputs(64)
        address = self.model[7].bias.data_ptr()
        self.model[7].bias = None
        others = [rand(8) for _ in range(1000)]
        (tensor,) = (it for it in others if it.data_ptr() == address)
        graph, _ = capture(tensor.neg)
        free(tensor)
        self.assertEqual(self.assertDead(graph).input.name, "")

    def test_layers_that_changed_places_since_an_earlier_capture(self):
        self.model[5], self.model[7] = self.model[7], self.model[5]
        graph, _ = capture(self.model[5].bias.neg)
        free(self.model[5].bias)
        self.assertEqual(self.assertDead(graph).input.name, "5.bias")

    def test_an_optimizers_names_follow_its_model_and_its_groups(self):
        loose = [nn.Parameter(rand(8)) for _ in range(2)]
        weights = [self.model[5].bias.requires_grad_(), *loose]
        for each in weights:
            each.grad = rand(8)
        optimizer = torch.optim.SGD(weights, momentum=0.9)

        def names():
            inputs = capture(optimizer.step)[0].external_inputs()
            return {it.address: it.name for it in inputs}

        names()
        self.model[5], self.model[7] = self.model[7], self.model[5]
        momentum = optimizer.state[weights[0]]["momentum_buffer"]
        self.assertEqual(names()[momentum.data_ptr()], "7.bias.momentum_buffer")
        optimizer.param_groups[0]["params"].reverse()
        self.assertEqual(names()[loose[1].data_ptr()], "param_groups[0].params[0]")

    def test_reloaded_weights_are_named_at_once(self):
        self.capture_with_new_inputs(64)
        old = [*self.model.parameters()]
        self.model.load_state_dict(layers(200).state_dict(), assign=True)
        graph, _ = capture(lambda: [it.bias.neg() for it in self.model])
        free(self.model[3].bias)
        self.assertEqual(self.assertDead(graph).input.name, "3.bias")
        del old


@needs_cuda
class TestModuleSearch(StrictTestCase):
    def test_many_graphs_cost_no_search_of_the_heap(self):
        model, inputs = layers(400), [rand(8) for _ in range(64)]
        torch.cuda.graph_liveness.name_tensors(model)
        with heap_searches() as searches:
            graphs = capture_each(model[399].bias.add, inputs)
        self.assertEqual(searches, [])
        old, model[399].bias = model[399].bias, nn.Parameter(rand(8))
        self.assertFinds(graphs[-1], "rebound-parameter")

    def test_a_module_made_after_many_graphs_is_found(self):
        model = layers(400)
        torch.cuda.graph_liveness.name_tensors(model)
        capture_each(model[0].bias.add, [rand(8) for _ in range(64)])
        model[5] = layer = layers(1)[0]
        graph, _ = capture(layer.bias.neg)
        old, layer.bias = layer.bias, nn.Parameter(rand(8))
        self.assertFinds(graph, "rebound-parameter")

    def test_a_tensor_that_has_moved_to_another_module(self):
        one, other = layers(2)
        torch.cuda.graph_liveness.name_tensors(one, other)
        capture(one.bias.neg)
        one.bias, other.bias = other.bias, one.bias
        graph, _ = capture(other.bias.neg)
        old, other.bias = other.bias, nn.Parameter(rand(8))
        self.assertFinds(graph, "rebound-parameter")

    def test_a_module_that_all_layers_share_leads_to_no_idle_layer(self):
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers, table = layers(50), nn.Module()
                table.register_buffer("angles", rand(8))
                for layer in self.layers:
                    layer.table = table

            # As compiled code does, it uses the layer without calling it.
            def forward(self):
                return self.layers[9].bias + self.layers[9].table.angles

        model = Model()
        with guarded_submodules() as visits:
            graph, _ = capture(model)
        self.assertLess(visits.call_count, 10)
        idle, model.layers[8] = model.layers[8], nn.ReLU()
        self.assertReplays(graph)
        old, model.layers[9].table = model.layers[9].table, nn.ReLU()
        self.assertFinds(graph, "replaced-submodule")

    def test_a_piece_that_is_captured_inside_its_models_forward(self):
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.Sequential(*(nn.Sequential(it) for it in layers(50)))

            def forward(self, x):
                return capture(lambda: self.blocks[9](x))[0]

        model, x = Model(), rand(8)
        with guarded_submodules() as visits:
            graph = model(x)
        self.assertLess(visits.call_count, 10)
        old, model.blocks[8] = model.blocks[8], nn.ReLU()
        self.assertReplays(graph)
        old, model.blocks[9] = model.blocks[9], nn.ReLU()
        self.assertFinds(graph, "replaced-submodule")


def plain_parent(stack):
    parent = nn.Module()
    for name, layer in stack.named_children():
        parent.add_module(name, layer)
    return parent


LISTS = {
    "plain_parent": plain_parent,
    "list": nn.ModuleList,
    "sequential": lambda stack: nn.Sequential(*stack),
    "dict": lambda stack: nn.ModuleDict(stack.named_children()),
    "list_of_lists": lambda stack: nn.ModuleList(nn.ModuleList([it]) for it in stack),
}


class Picker(nn.Module):
    """It runs some of its layers, as an engine's model does for each piece."""

    def __init__(self, container):
        super().__init__()
        self.layers = container

    def forward(self, x, *keys):
        for key in keys:
            x = self.layers[key](x)
        return x


def python_calls(work):
    """Counts the calls and returns that Python code makes."""
    events = []
    gc.collect()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(events)


@needs_cuda
@instantiate_parametrized_tests
class TestPieceOfALongList(StrictTestCase):
    def captured(self, model, *keys):
        self.x = rand(8)
        return capture(lambda: model(self.x, *keys))[0]

    @parametrize("kind", list(LISTS))
    def test_no_python_runs_for_idle_layers(self, kind):
        def calls_for(count):
            stack = layers(count)
            layer, x = stack[3], rand(8)
            model = Picker(LISTS[kind](stack))
            model.forward = lambda: layer(x)
            del stack
            capture(model)
            return python_calls(lambda: capture(model))

        # Even one call for each layer would be more.
        self.assertLess(calls_for(500) - calls_for(50), 200)

    def test_only_its_own_layers_matter_in_a_new_list(self):
        model = Picker(layers(50))
        graph, old = self.captured(model, 7, 9), [*model.layers]
        for quiet in (old, old[:20], [*old[:8], nn.ReLU(), *old[9:]]):
            model.layers = nn.ModuleList(quiet)
            self.assertReplays(graph)
        for other in (old[::-1], old[:9], [*old[:9], nn.ReLU(), *old[10:]]):
            model.layers = nn.ModuleList(other)
            self.assertFinds(graph, "replaced-submodule")

    @parametrize("change", ["swap", "insert", "new", "spare"])
    def test_a_list_that_has_changed_since_an_earlier_capture(self, change):
        model, (spare,) = Picker(layers(50)), layers(1)
        self.captured(model, 7, 9)
        self.captured(spare)
        stack = model.layers
        if change == "swap":
            stack[9], stack[30] = stack[30], stack[9]
        elif change == "insert":
            stack.insert(0, stack[49])
        else:
            stack[9] = spare if change == "spare" else layers(1)[0]
        graph = self.captured(model, 7, 9)
        idle, stack[30] = stack[30], nn.ReLU()
        self.assertReplays(graph)
        old, stack[9] = stack[9], nn.ReLU()
        self.assertFinds(graph, "replaced-submodule")

    @parametrize("used", [1, 50])
    def test_known_layers_in_new_inner_lists(self, used):
        stack = [*layers(50)]
        model = Picker(nn.ModuleList(stack))
        self.captured(model, 0)
        model.layers = nn.ModuleList(nn.ModuleList([it]) for it in stack)
        model.layers[49].append(model.layers[49])  # A search must not go round it.
        # With no new input, nothing makes the index look for the new lists.
        model.forward = lambda: [it[0](self.x) for it in [*model.layers][:used]]
        graph, _ = capture(model)
        self.assertReplays(graph)
        model.layers[0][0] = nn.ReLU()
        self.assertFinds(graph, "replaced-submodule")


class Wide(nn.Module):
    def __init__(self, attributes):
        super().__init__()
        self.drop = nn.Dropout()
        for number in range(attributes):
            setattr(self, f"setting{number}", number)
            setattr(self, f"tensor{number}", rand(8))

    def forward(self, x):
        tensors = [it for it in vars(self).values() if isinstance(it, torch.Tensor)]
        return self.drop(sum(tensors, x))


@needs_cuda
class TestGrowth(StrictTestCase):
    def calls_of_check_all(self, graphs, attributes):
        model, x = Wide(attributes), rand(8)
        held = capture_each(model, [x] * graphs)
        old = dict(vars(model.eval()))
        vars(model).update({f"tensor{it}": rand(8) for it in range(attributes)})
        check_all = torch.cuda.graph_liveness.check_all
        error = torch.cuda.CUDAGraphInputError
        return python_calls(lambda: self.assertRaises(error, check_all))

    def test_check_all_is_linear(self):
        few = self.calls_of_check_all(10, 10)
        self.assertLess(self.calls_of_check_all(100, 10), 11 * few)
        self.assertLess(self.calls_of_check_all(10, 100), 11 * few)

    def test_captures_leave_no_object_behind(self):
        model, x = nn.Sequential(nn.PReLU(), nn.Dropout()).cuda(), rand(8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def blocks_after(count):
            for _ in range(count):
                capture(lambda: (model(x).sum().backward(), optimizer.step()))
            gc.collect()
            # It keeps up to 4,096 names that attributes were looked up by.
            (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
            return sys.getallocatedblocks()

        # Python 3.10 makes caches for code as it grows hot. A leak shows in each round.
        blocks = [blocks_after(150) for _ in range(4)]
        self.assertLess(min(b - a for a, b in zip(blocks, blocks[1:])), 50)


@needs_cuda
@needs("triton")
class TestOwnerSearch(LivenessTestCase):
    def launch_on(self, source):
        from graph_liveness_kernels import negate

        return capture(lambda: negate[(1,)](source, self.out, 8))[0]

    def setUp(self):
        super().setUp()
        self.out = rand(8)

    def test_tensors_that_an_earlier_search_found(self):
        sources = [torch.ones(8).pin_memory() for _ in range(8)]
        gc.collect()
        self.launch_on(sources[0])
        with heap_searches() as searches:
            graphs = [*map(self.launch_on, sources[1:])]
        self.assertEqual(searches, [])
        del sources[-1]
        self.assertReplays(graphs[0])
        self.assertDead(graphs[-1])

    def test_a_new_tensor_at_the_address_of_one_that_was_found(self):
        for is_old in (False, True, False):
            source = torch.ones(8).pin_memory()
            if is_old:
                gc.collect()
            graph = self.launch_on(source)
            self.assertReplays(graph)
            del source
            self.assertDead(graph)

    def test_a_young_tensor(self):
        self.launch_on(rand(8))
        gc.collect()
        # Older releases collect before each capture.
        with heap_searches() as searches, mock.patch("gc.collect"):
            source = torch.ones(8).pin_memory()
            graph = self.launch_on(source)
        self.assertEqual(searches, [])
        del source
        self.assertDead(graph)


@needs_cuda
@needs("triton")
class TestStrictKernelsOutsideOps(StrictTestCase):
    def test_small_inputs_are_ruled_out_as_tables_with_no_search(self):
        from graph_liveness_kernels import negate

        x, out = rand(8), rand(8)
        capture(lambda: negate[(1,)](x, out, 8))
        with heap_searches() as searches:
            graph, _ = capture(lambda: negate[(1,)](x, out, 8))
        self.assertEqual(searches, [])
        self.assertReplays(graph)

    def test_no_false_race_in_a_graph_too_large_to_read_after_each_op(self):
        from graph_liveness_kernels import negate

        x, out, fork = rand(256), rand(256), torch.cuda.Stream()

        def step():
            main = torch.cuda.current_stream()
            for _ in range(1000):
                x.sin()
            for _ in range(20):
                shared = x.cos()
                fork.wait_stream(main)
                with torch.cuda.stream(fork):
                    negate[(1,)](shared, out, 256)
                shared.sin()
                main.wait_stream(fork)
                del shared
                negate[(1,)](x, torch.empty_like(x), 256)

        self.assertReplays(capture(step)[0])


if __name__ == "__main__":
    run_tests()
