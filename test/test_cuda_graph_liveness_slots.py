# Owner(s): ["module: cuda graphs"]
"""Each way to rebind a parameter. A graph remembers its last verdict, so each test asks first."""

import gc
import weakref
from collections import OrderedDict

from graph_liveness_utils import capture, LivenessTestCase, mode, needs_cuda, rand

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)


def new_bias():
    return nn.Parameter(rand(4))


def new_layer():
    return nn.Linear(4, 4).cuda()


def watch(layer):
    torch.cuda.graph_liveness.name_tensors(layer)
    with mode("strict"), torch.no_grad():
        return capture(lambda: layer.weight + layer.bias)[0]


def moved(graph):
    try:
        graph.check_inputs()
    except torch.cuda.CUDAGraphInputError as error:
        return [each.input.name for each in error.findings if each.cause == "rebound"]
    return []


REBINDINGS = {
    "attribute": lambda layer: setattr(layer, "bias", new_bias()),
    "entry": lambda layer: layer._parameters.update(bias=new_bias()),
    "str_subclass": lambda layer: layer._parameters.update(
        {type("Key", (str,), {})("bias"): new_bias()}
    ),
    "registry": lambda layer: setattr(
        layer, "_parameters", {**layer._parameters, "bias": new_bias()}
    ),
    "data": lambda layer: setattr(layer.bias, "data", rand(4)),
    "offset": lambda layer: setattr(layer.bias, "data", layer.bias.data[1:]),
    "swap": lambda layer: torch.utils.swap_tensors(layer.bias, new_bias()),
    "assign": lambda layer: layer.load_state_dict(
        {"bias": rand(4)}, strict=False, assign=True
    ),
}


@needs_cuda
@instantiate_parametrized_tests
class TestRebinding(LivenessTestCase):
    @parametrize(
        "registry", [dict, OrderedDict], name_fn=lambda registry: registry.__name__
    )
    @parametrize(
        "rebind", [subtest(rebind, name) for name, rebind in REBINDINGS.items()]
    )
    def test_rebound(self, rebind, registry):
        layer = new_layer()
        layer._parameters = registry(layer._parameters)
        graph, _old = watch(layer), layer.bias.data
        self.assertEqual(moved(graph), [])
        rebind(layer)
        self.assertEqual([moved(graph), moved(graph)], [["bias"], ["bias"]])

    def test_changes_go_on_being_seen(self):
        layer = new_layer()
        graph, old = watch(layer), layer.bias
        for bias, expected in [
            (new_bias(), ["bias"]),
            (old, []),
            (None, []),
            (new_bias(), ["bias"]),
        ]:
            layer._parameters = dict(layer._parameters)
            moved(graph)
            layer.bias = bias
            self.assertEqual(moved(graph), expected)

    @parametrize("content", ["none", "sparse", "meta"])
    def test_first_lookup_finds_no_memory(self, content):
        layer = new_layer()
        graph, old = watch(layer), layer.bias
        layer._parameters["bias"] = {
            "sparse": torch.ones(4).to_sparse(),
            "meta": old.to("meta"),
        }.get(content)
        self.assertEqual(moved(graph), [])
        layer.bias = new_bias()
        self.assertEqual(moved(graph), ["bias"])

    @parametrize("how", ["module", "cycle", "entry", "cleared", "registry"])
    def test_lets_go_of_what_dies(self, how):
        layer = new_layer()
        graph, _old = watch(layer), layer.bias.data
        layer.bias = new_bias()
        self.assertEqual(moved(graph), ["bias"])
        bias = weakref.ref(layer.bias)
        if how == "cycle":
            layer.bias.owner = layer
            self.assertEqual(moved(graph), ["bias"])
        if how == "entry":
            del layer.bias
        elif how == "cleared":
            layer._parameters.clear()
        elif how == "registry":
            del vars(layer)["_parameters"]
        else:
            del layer
        gc.collect()
        self.assertIsNone(bias())
        # One of these takes the dead tensor's place.
        _successors = [new_bias() for _ in range(100)]
        self.assertEqual(moved(graph), [])


if __name__ == "__main__":
    run_tests()
