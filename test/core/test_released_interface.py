# Owner(s): ["module: cuda graphs"]
"""What earlier releases offered. Add to this file, and never take from it.

test/cpp/patched_graph holds the C++ interface.
"""

import inspect
import pickle

import torch
from torch.cuda import graph_liveness
from torch.testing._internal.common_utils import run_tests, TestCase


FIELDS = {
    "ExternalInput": "address size device memory alive name uses",
    "Finding": "kind cause problem hint input event holder replay pid rank",
    "Frame": "file line function",
    "Holder": "state address size stacks",
    "Stacks": "python cpp",
    "Suppression": "line kind field pattern",
    "Use": "address op kernel evidence dtype shape stacks exact",
}
PARAMETERS = {
    "get_mode": "",
    "name_tensors": "owners",
    "read_report_file": "path skip_damaged",
    "set_mode": "mode",
    "set_report_file": "path",
    "set_suppression_file": "path",
    "unused_suppressions": "",
}
BASES = {
    "CUDAGraphInputError": RuntimeError,
    "CUDAGraphInputWarning": UserWarning,
    "ExternalInputs": list,
}


def parameters_of(function):
    return list(inspect.signature(function).parameters)


class TestReleasedInterface(TestCase):
    def test_names(self):
        for name in (*FIELDS, *PARAMETERS, *BASES):
            self.assertIn(name, graph_liveness.__all__)
            value = getattr(graph_liveness, name)
            self.assertIn(b"torch.cuda.graph_liveness", pickle.dumps(value))

    def test_tuples(self):
        for name, fields in FIELDS.items():
            self.assertEqual(
                getattr(graph_liveness, name)._fields, tuple(fields.split())
            )

    def test_functions(self):
        for name, parameters in PARAMETERS.items():
            self.assertEqual(
                parameters_of(getattr(graph_liveness, name)), parameters.split()
            )

    def test_classes(self):
        for name, base in BASES.items():
            self.assertTrue(issubclass(getattr(graph_liveness, name), base))
        self.assertIs(
            torch.cuda.CUDAGraphInputError, graph_liveness.CUDAGraphInputError
        )
        error = torch.cuda.CUDAGraphInputError("text")
        self.assertEqual((error.findings, error.full_report()), ((), "text"))

    def test_graphs(self):
        graph = torch.cuda.CUDAGraph
        for function in (graph.capture_begin, torch.cuda.graph):
            self.assertIn("check_input_liveness", parameters_of(function))
        for method in (graph.check_inputs, graph.external_inputs):
            self.assertEqual(parameters_of(method), ["self", "owners"])


if __name__ == "__main__":
    run_tests()
