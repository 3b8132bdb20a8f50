# Owner(s): ["module: cuda graphs"]

"""Serialization of exported programs, beside a checked graph."""

import copy
import gc
import io
import tempfile
import zipfile
from pathlib import Path

from graph_liveness_regression_utils import BesideCheckedGraphs
from graph_liveness_utils import needs_cuda

import torch
from functorch.experimental import control_flow
from torch._export.db.case import SupportLevel
from torch._export.db.examples import all_examples
from torch._export.serde import serialize as serde
from torch.export import Dim, export
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils._pytree import tree_leaves


aten = torch.ops.aten
EXAMPLES = {
    name: case
    for name, case in all_examples().items()
    if case.support_level == SupportLevel.SUPPORTED
}
# It leaves a fake tensor on its example input, which PyTorch 2.6 cannot save.
EXAMPLES.pop("tensor_setattr", None)


class Function(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(4, 4)
        self.outer = torch.nn.Linear(4, 2)
        self.register_buffer("shift", torch.rand(2))

    def forward(self, x):
        return self.outer(self.inner(self.inner(x).relu())) + self.shift


def export_function(fn, *args, dynamic_shapes=None):
    return export(
        Function(fn),
        args,
        dynamic_shapes=dynamic_shapes and {"args": dynamic_shapes},
        strict=False,
    )


def saved(program, **options):
    buffer = io.BytesIO()
    torch.export.save(program, buffer, **options)
    buffer.seek(0)
    return buffer


def outline(graph_module):
    """What a round trip must keep of each operator call, in this graph and those nested in it."""

    def describe(value):
        return (
            (value.dtype, len(value.shape))
            if isinstance(value, torch.Tensor)
            else type(value).__name__
        )

    return [
        (
            str(node.target),
            [describe(value) for value in tree_leaves(node.meta["val"])],
            node.meta.get("stack_trace"),
        )
        for module in graph_module.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
        if isinstance(node.target, torch._ops.OperatorBase)
        and node.meta.get("val") is not None
    ]


class ExportTestCase(BesideCheckedGraphs):
    def round_trip(self, program, *inputs):
        """Save and load ``program``, and compare the two on its example inputs and on each of ``inputs``."""
        loaded = torch.export.load(saved(program))
        self.assertEqual(outline(loaded.graph_module), outline(program.graph_module))
        for args, kwargs in [program.example_inputs, *((args, {}) for args in inputs)]:
            # A program may change its inputs.
            self.assertEqual(
                *(
                    each.module()(*copy.deepcopy(args), **kwargs)
                    for each in (loaded, program)
                )
            )
        return loaded


class TestRoundTrip(ExportTestCase):
    def serialized_call(self, op, fn, *args):
        program = export_function(fn, *args)
        self.round_trip(program)
        graph = (
            serde.ExportedProgramSerializer()
            .serialize(program)
            .exported_program.graph_module.graph
        )
        (node,) = (node for node in graph.nodes if node.target == f"torch.ops.{op}")
        return node

    def test_multiple_returns(self):
        op = aten.native_layer_norm.default
        node = self.serialized_call(
            op,
            lambda x, w, b: op(x, [6], w, b, 1e-5),
            torch.rand(3, 6),
            *torch.rand(2, 6),
        )
        self.assertEqual(len({output.as_tensor.name for output in node.outputs}), 3)

    def test_multiple_returns_with_one_unused(self):
        op = aten.var_mean.correction
        node = self.serialized_call(op, lambda x: op(x, [0])[1], torch.rand(3, 6))
        self.assertEqual(len({output.as_tensor.name for output in node.outputs}), 2)

    def test_list_return(self):
        (output,) = self.serialized_call(
            aten.split.Tensor, lambda x: x.split(3), torch.rand(10, 2)
        ).outputs
        self.assertEqual(len({tensor.name for tensor in output.as_tensors}), 4)

    def test_default_kwargs_are_left_to_the_schema(self):
        node = self.serialized_call(
            aten.searchsorted.Tensor,
            lambda edges, values: torch.searchsorted(edges, values, right=True),
            torch.arange(5.0),
            torch.tensor([1.0, 2.5]),
        )
        arguments = {argument.name: argument.arg for argument in node.inputs}
        self.assertEqual(list(arguments), ["sorted_sequence", "self", "right"])
        self.assertTrue(arguments["right"].as_bool)

    def test_arithmetic(self):
        self.round_trip(
            export_function(
                lambda x: (x * x / (x + 1), x.clone()),
                torch.rand(7, requires_grad=True),
            )
        )

    def test_dynamic_shapes(self):
        def fn(x, weight, bias):
            y = x @ weight + bias
            return y.view(y.shape[0] * y.shape[1]).repeat(2)

        def inputs(rows):
            return torch.rand(rows, 3), torch.rand(3, 5), torch.rand(rows, 5)

        rows = Dim("rows", max=64)
        program = export_function(
            fn, *inputs(4), dynamic_shapes=({0: rows}, None, {0: rows})
        )
        loaded = self.round_trip(program, inputs(9))
        self.assertEqual(
            *(
                {str(k): str(v) for k, v in p.range_constraints.items()}
                for p in (loaded, program)
            )
        )
        with self.assertRaisesRegex((AssertionError, RuntimeError), "64"):
            loaded.module()(*inputs(65))

    def test_symbolic_sizes_as_results(self):
        def fn(x):
            return x[0] + x.shape[1], x.shape[0]

        program = export_function(
            fn, torch.rand(3, 4), dynamic_shapes=({0: Dim("rows"), 1: Dim("columns")},)
        )
        loaded = self.round_trip(program)
        self.assertEqual(loaded.module()(torch.ones(6, 2)), (torch.full((2,), 3.0), 6))

    def test_symbolic_boolean(self):
        class Taller(torch.nn.Module):
            def forward(self, x):
                return torch.cond(
                    x.shape[0] > 4, lambda x: x + 1, lambda x: x - 1, (x,)
                )

        loaded = self.round_trip(
            export(Taller(), (torch.rand(3),), dynamic_shapes=({0: Dim("rows")},))
        ).module()
        self.assertEqual(
            [loaded(torch.zeros(2)), loaded(torch.zeros(5))],
            [-torch.ones(2), torch.ones(5)],
        )

    def test_module(self):
        module = TwoLayers()
        loaded = self.round_trip(export(module, (torch.rand(3, 4),), strict=False))
        self.assertEqual(dict(loaded.state_dict), dict(module.state_dict()))

    def test_cond(self):
        class Branch(torch.nn.Module):
            def forward(self, x, y):
                return torch.cond(
                    x.sum() > 0, lambda x, y: x * y, lambda x, y: x - y, (x, y)
                )

        x, y = torch.ones(3), torch.full((3,), 4.0)
        loaded = self.round_trip(export(Branch(), (x, y))).module()
        self.assertEqual([loaded(x, y), loaded(-x, y)], [x * y, -x - y])

    def test_map(self):
        class Rows(torch.nn.Module):
            def forward(self, rows, scale):
                return control_flow.map(lambda row, scale: row * scale, rows, scale)

        rows, scale = torch.rand(3, 2), torch.rand(2)
        self.assertEqual(
            self.round_trip(export(Rows(), (rows, scale))).module()(rows, scale),
            rows * scale,
        )

    def test_constraint_on_a_data_dependent_size(self):
        def fn(count):
            size = count.item()
            torch._check(size >= 3)
            return torch.ones(size, 2).sum()

        loaded = self.round_trip(
            export_function(fn, torch.tensor(4)), (torch.tensor(6),)
        )
        with self.assertRaisesRegex(RuntimeError, ">= 3"):
            loaded.module()(torch.tensor(2))

    def test_constants(self):
        def fn(x):
            return torch.cat([x * torch.tensor(5), torch.tensor([8, 9])])

        loaded = self.round_trip(export_function(fn, torch.tensor([1, 2])))
        self.assertEqual(loaded.module()(torch.tensor([3, 4])).tolist(), [15, 20, 8, 9])

    def test_custom_class(self):
        if (
            not Path(torch.__file__)
            .with_name("lib")
            .joinpath("libtorchbind_test.so")
            .exists()
        ):
            self.skipTest("this PyTorch was built without its test libraries")
        from torch.testing._internal.torchbind_impls import (
            init_torchbind_implementations,
        )

        init_torchbind_implementations()

        class Holder(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.pair = torch.classes._TorchScriptTesting._Foo(2, 5)

            def forward(self, x):
                return torch.ops._TorchScriptTesting.takes_foo(self.pair, x)

        x = torch.rand(3)
        loaded = self.round_trip(export(Holder(), (x,), strict=False))
        self.assertIsInstance(loaded.constants["pair"], torch.ScriptObject)
        self.assertEqual(loaded.module()(x), Holder()(x))


@instantiate_parametrized_tests
class TestExampleDatabase(ExportTestCase):
    @parametrize("name", EXAMPLES, name_fn=str)
    def test_example(self, name):
        case = EXAMPLES[name]
        options = {"dynamic_shapes": case.dynamic_shapes, "strict": True}
        self.round_trip(
            export(case.model, case.example_args, case.example_kwargs, **options)
        )


class TestSaveAndLoad(BesideCheckedGraphs):
    def setUp(self):
        super().setUp()
        self.x = torch.rand(3)
        self.program = export_function(lambda x: x * x + 1, self.x)

    def assertLoads(self, source, **options):
        self.assertEqual(
            torch.export.load(source, **options).module()(self.x), self.x * self.x + 1
        )

    def test_buffer(self):
        self.assertLoads(saved(self.program))

    def test_file(self):
        with tempfile.TemporaryFile() as file:
            torch.export.save(self.program, file)
            file.seek(0)
            self.assertLoads(file)

    def test_path(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "program.pt2")
            torch.export.save(self.program, path)
            self.assertLoads(path)
            self.assertLoads(str(path))

    def test_extra_files(self):
        extra_files = {"notes.txt": ""}
        self.assertLoads(
            saved(self.program, extra_files={"notes.txt": "kept"}),
            extra_files=extra_files,
        )
        self.assertEqual(extra_files, {"notes.txt": "kept"})

    def test_opset_version_is_recorded(self):
        serialized = (
            serde.ExportedProgramSerializer({"custom": 7})
            .serialize(self.program)
            .exported_program
        )
        self.assertEqual(
            serialized.opset_version,
            {"custom": 7, "aten": torch._C._get_max_operator_version()},
        )

    def test_unknown_schema_version(self):
        parts = serde.ExportedProgramSerializer().serialize(self.program)
        parts.exported_program.schema_version.major = 999
        with self.assertRaisesRegex(serde.SerializeError, "999.*does not match"):
            serde.ExportedProgramDeserializer().deserialize(
                parts.exported_program, parts.state_dict, parts.constants
            )

    def test_unknown_archive_version(self):
        altered = io.BytesIO()
        with (
            zipfile.ZipFile(saved(self.program)) as source,
            zipfile.ZipFile(altered, "w") as target,
        ):
            for name in source.namelist():
                # The record moved when the archive format changed.
                is_version = name == "version" or name.endswith("/archive_version")
                target.writestr(name, "999.0" if is_version else source.read(name))
        altered.seek(0)
        with self.assertRaisesRegex((RuntimeError, ValueError), "999.*does not match"):
            torch.export.load(altered)


@needs_cuda
class TestLoadedProgramInGraph(BesideCheckedGraphs):
    def load(self, x):
        program = export(TwoLayers().to(x.device), (x,), strict=False)
        return torch.export.load(saved(program)).module()

    @torch.no_grad()
    def test_freeing_the_input(self):
        x = torch.rand(3, 4, device="cuda")
        self.assertCaptures(self.load(x), x)

    @torch.no_grad()
    def test_replacing_a_weight(self):
        x = torch.rand(3, 4, device="cuda")
        module = self.load(x)
        graph, y = self.capture(module, x)
        weight = module.get_parameter("inner.weight")

        weight.copy_(torch.rand_like(weight))
        graph.replay()
        self.assertComputed(y, module(x))

        old_memory = StorageWeakRef(weight.untyped_storage())
        weight.data = torch.rand_like(weight)
        gc.collect()
        self.assertTrue(old_memory.expired())
        self.assertDead(graph)


if __name__ == "__main__":
    run_tests()
