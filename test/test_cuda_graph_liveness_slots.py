# Owner(s): ["module: cuda graphs"]
"""The watcher behind strict mode's check for rebound parameters. It remembers its lookups, so each test asks first."""

import gc
import unittest
import weakref
from collections import OrderedDict

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    TestCase,
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)


def new_bias():
    return nn.Parameter(torch.ones(4))


def watch(layer):
    watcher = torch.cuda.graph_liveness._native.native().SlotWatcher()
    for key, parameter in layer.named_parameters():
        watcher.add(layer, "_parameters", key, parameter.data_ptr())
    return watcher


REBINDINGS = {
    "attribute": lambda layer: setattr(layer, "bias", new_bias()),
    "entry": lambda layer: layer._parameters.update(bias=new_bias()),
    "str_subclass": lambda layer: layer._parameters.update({type("Key", (str,), {})("bias"): new_bias()}),
    "registry": lambda layer: setattr(layer, "_parameters", {**layer._parameters, "bias": new_bias()}),
    "data": lambda layer: setattr(layer.bias, "data", torch.ones(4)),
    "offset": lambda layer: setattr(layer.bias, "data", layer.bias.data[1:]),
    "swap": lambda layer: torch.utils.swap_tensors(layer.bias, new_bias()),
    "assign": lambda layer: layer.load_state_dict({"bias": torch.ones(4)}, strict=False, assign=True),
}


@unittest.skipIf(torch.version.cuda is None, "needs a CUDA build")
@instantiate_parametrized_tests
class TestSlotWatcher(TestCase):
    @parametrize("registry", [dict, OrderedDict], name_fn=lambda registry: registry.__name__)
    @parametrize("rebind", [subtest(rebind, name) for name, rebind in REBINDINGS.items()])
    def test_rebound(self, rebind, registry):
        layer = nn.Linear(4, 4)
        layer._parameters = registry(layer._parameters)
        watcher, _old = watch(layer), layer.bias.data
        self.assertEqual(watcher.moved(), [])
        rebind(layer)
        self.assertEqual([watcher.moved(), watcher.moved()], [[1], [1]])

    def test_changes_go_on_being_seen(self):
        layer = nn.Linear(4, 4)
        watcher, old = watch(layer), layer.bias
        for bias, moved in [(new_bias(), [1]), (old, []), (None, []), (new_bias(), [1])]:
            layer._parameters = dict(layer._parameters)
            watcher.moved()
            layer.bias = bias
            self.assertEqual(watcher.moved(), moved)

    @parametrize("content", ["none", "sparse", "meta"])
    def test_first_lookup_finds_no_memory(self, content):
        layer = nn.Linear(4, 4)
        watcher, old = watch(layer), layer.bias
        layer._parameters["bias"] = {"sparse": torch.ones(4).to_sparse(), "meta": old.to("meta")}.get(content)
        self.assertEqual(watcher.moved(), [])
        layer.bias = new_bias()
        self.assertEqual(watcher.moved(), [1])

    def test_slot_added_later(self):
        first, second = nn.Linear(4, 4), nn.Linear(4, 4)
        watcher = watch(first)
        self.assertEqual(watcher.moved(), [])
        watcher.add(second, "_parameters", "bias", first.bias.data_ptr())
        self.assertEqual(watcher.moved(), [2])

    @parametrize("how", ["module", "cycle", "entry", "cleared", "registry"])
    def test_lets_go_of_what_dies(self, how):
        layer = nn.Linear(4, 4)
        watcher, _old = watch(layer), layer.bias.data
        layer.bias = new_bias()
        self.assertEqual(watcher.moved(), [1])
        bias = weakref.ref(layer.bias)
        if how == "cycle":
            layer.bias.owner = layer
            self.assertEqual(watcher.moved(), [1])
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
        self.assertEqual(watcher.moved(), [])


if __name__ == "__main__":
    run_tests()
