# Owner(s): ["module: cuda graphs"]

"""Core CUDA behaviour on one GPU, with and without liveness checking."""

import io
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

from graph_liveness_regression_utils import (
    instantiate_checked_tests,
    RegressionTestCase,
    stalls,
)
from graph_liveness_utils import free, needs_cuda, needs_library, needs_values

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils._pytree import tree_map_only


FLOATS = (torch.float32, torch.float64)
SIGNED = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8)
ALL = (*SIGNED, torch.uint8)
CUBE = (4, 5, 6)


def mixed(*shape):
    return lambda dtype: torch.testing.make_tensor(
        shape, dtype=dtype, device="cpu", low=-4, high=5
    )


def positive(*shape):
    return lambda dtype: torch.testing.make_tensor(
        shape, dtype=dtype, device="cpu", low=1, high=4
    )


def negative(*shape):
    return lambda dtype: -positive(*shape)(dtype)


def fraction(*shape):
    return lambda dtype: torch.testing.make_tensor(
        shape, dtype=dtype, device="cpu", low=0.1, high=0.9
    )


def distinct(*shape):
    """No ties, which devices may break differently."""
    return lambda dtype: torch.randperm(math.prod(shape)).reshape(shape).to(dtype)


def mostly_sevens(dtype):
    """Seven is the one most common value along every dimension."""
    cube = torch.full(CUBE, 7, dtype=dtype)
    for i in range(min(CUBE)):
        cube[i, i, i] = i
    return cube


class Op(NamedTuple):
    name: str
    makers: list[Callable]
    # Takes the tensor method, bound to the first operand, and the other operands.
    call: Callable = lambda method, *others: method(*others)
    dtypes: tuple[torch.dtype, ...] = ALL
    variant: str = ""
    # False for ops that wait for the GPU, or that return or read only metadata.
    capturable: bool = True


def along_dims(name, maker, *leading, dtypes=ALL):
    return Op(
        name,
        [maker],
        lambda f: [f(*leading, dim) for dim in (0, 1, -1)],
        dtypes,
        "dims",
    )


def scaled(name, *shapes, dtypes=FLOATS):
    makers = [mixed(*shape) for shape in shapes]
    return [
        Op(name, makers, dtypes=dtypes),
        Op(name, makers, lambda f, a, b: f(a, b, beta=2), dtypes, "beta"),
        Op(
            name, makers, lambda f, a, b: f(a, b, beta=2, alpha=3), dtypes, "beta_alpha"
        ),
    ]


def on_host(name, makers, *args, variant=""):
    return Op(
        name,
        makers,
        lambda f, *others: f(*others, *args),
        variant=variant,
        capturable=False,
    )


X, P = mixed(*CUBE), positive(*CUBE)
OPS = [
    *(Op(name, [X]) for name in ("abs", "sign", "neg", "clone", "zero_", "sum")),
    *(
        Op(name, [X], dtypes=FLOATS)
        for name in ("sigmoid", "sin", "cos", "tanh", "atan", "sinh", "cosh", "exp")
    ),
    *(
        Op(name, [X], dtypes=FLOATS)
        for name in ("floor", "ceil", "round", "trunc", "frac")
    ),
    *(Op(name, [X], dtypes=FLOATS) for name in ("mean", "std", "var", "norm")),
    *(
        Op(name, [fraction(*CUBE)], dtypes=FLOATS)
        for name in ("log", "log1p", "sqrt", "rsqrt", "reciprocal")
    ),
    *(Op(name, [fraction(*CUBE)], dtypes=FLOATS) for name in ("asin", "acos", "tan")),
    *(
        Op(name, [X], lambda f: f(3), variant="scalar")
        for name in ("add", "sub", "mul", "fmod", "remainder", "fill_")
    ),
    *(
        Op(name, [X, P], variant="tensor")
        for name in ("add", "sub", "mul", "fmod", "remainder", "max", "min")
    ),
    *(Op(name, [X, X]) for name in ("eq", "ne", "ge", "gt", "le", "lt")),
    Op("add", [X, P], lambda f, other: f(other, alpha=2), variant="alpha"),
    Op("div", [X], lambda f: f(2.5), FLOATS, "scalar"),
    Op("div", [X, P], dtypes=FLOATS, variant="tensor"),
    Op(
        "div", [X, P], lambda f, other: f(other, rounding_mode="trunc"), variant="trunc"
    ),
    Op("remainder", [X], lambda f: f(-3), SIGNED, "negative_scalar"),
    Op("remainder", [X, negative(*CUBE)], dtypes=SIGNED, variant="negative_tensor"),
    Op("pow", [P], lambda f: f(2.5), FLOATS, "scalar"),
    Op("pow", [P, X], dtypes=FLOATS, variant="tensor"),
    Op("atan2", [X, X], dtypes=FLOATS),
    Op("lerp", [X, X], lambda f, end: f(end, 0.25), FLOATS),
    Op("clamp", [X], lambda f: f(1, 3)),
    Op("addcmul", [X, X, X]),
    Op("addcmul", [X, X, X], lambda f, a, b: f(a, b, value=2), variant="value"),
    Op("addcdiv", [X, X, P], dtypes=FLOATS),
    Op("addcdiv", [X, X, P], lambda f, a, b: f(a, b, value=2), FLOATS, "value"),
    *scaled("addmm", (4, 6), (4, 5), (5, 6)),
    *scaled("addmv", (4,), (4, 5), (5,)),
    *scaled("addbmm", (4, 6), (3, 4, 5), (3, 5, 6)),
    *scaled("baddbmm", (3, 4, 6), (3, 4, 5), (3, 5, 6)),
    *scaled("addr", (4, 6), (4,), (6,), dtypes=ALL),
    Op("dot", [mixed(30), mixed(30)], dtypes=FLOATS),
    Op("cross", [mixed(5, 3), mixed(5, 3)], lambda f, other: f(other, dim=1)),
    Op("dist", [X, X], lambda f, other: [f(other), f(other, 3), f(other, 1.5)], FLOATS),
    Op("norm", [X], lambda f: [f(3), f(3, 0), f(3, -2)], FLOATS, "order_3"),
    Op("renorm", [X], lambda f: [f(2, 1, 4), f(2, -1, 3), f(1.5, 1, 2)], FLOATS),
    Op("cumsum", [X], lambda f: [f(1), f(-1)]),
    Op("cumprod", [X], lambda f: f(1)),
    Op("cumprod", [X], lambda f: f(-1), variant="last_dim"),
    Op("prod", [positive(3, 4)]),
    *(along_dims(name, X) for name in ("sum", "prod")),
    *(along_dims(name, X, dtypes=FLOATS) for name in ("mean", "std", "var")),
    *(Op(name, [distinct(*CUBE)]) for name in ("max", "min", "sort")),
    *(along_dims(name, distinct(*CUBE)) for name in ("max", "min", "sort")),
    *(
        along_dims(name, distinct(*CUBE), 2)
        for name in ("kthvalue", "topk", "chunk", "split")
    ),
    Op("kthvalue", [distinct(*CUBE)], lambda f: f(3)),
    Op(
        "sort",
        [distinct(*CUBE)],
        lambda f: [f(1, True), f(-1, True)],
        variant="descending",
    ),
    Op(
        "topk",
        [distinct(*CUBE)],
        lambda f: [f(2, 1, False), f(2, -1, False)],
        variant="smallest",
    ),
    Op("mode", [mostly_sevens], lambda f: [f().values, f(0).values, f(-2).values]),
    Op("trace", [mixed(6, 6)]),
    Op("tril", [mixed(6, 6)], lambda f: [f(2), f(), f(-2)]),
    Op("triu", [mixed(6, 6)], lambda f: [f(-2), f(), f(2)]),
    Op("repeat", [mixed(3, 4)], lambda f: f(2, 1, 3)),
    Op("contiguous", [lambda dtype: mixed(4, 5)(dtype).t()]),
    Op("expand", [mixed(4, 1, 6)], lambda f: f(4, 3, 6)),
    Op("narrow", [X], lambda f: [f(1, 2, 3), f(-1, 2, 3)]),
    Op("permute", [X], lambda f: f(2, 0, 1)),
    Op("view", [X], lambda f: f(20, 6)),
    # The in-place forms of these change only metadata, which a replay does not repeat.
    Op("t", [mixed(2, 5)], capturable=False),
    Op("transpose", [X], lambda f: [f(0, 1), f(-1, -2)], capturable=False),
    Op(
        "squeeze",
        [mixed(1, 3, 1, 2, 1)],
        lambda f: [f(2), f(-1), f()],
        capturable=False,
    ),
    Op("unsqueeze", [X], lambda f: [f(1), f(-2)], capturable=False),
    *(
        on_host(name, [X])
        for name in (
            "dim",
            "ndimension",
            "numel",
            "nelement",
            "element_size",
            "is_contiguous",
        )
    ),
    *(on_host(name, [X]) for name in ("size", "nonzero", "tolist")),
    on_host("size", [X], -2, variant="dim"),
    on_host("new_ones", [X], (2, 3)),
    on_host("new_zeros", [X], (2, 3)),
    on_host("expand_as", [mixed(4, 1, 6), X]),
    on_host("view_as", [X, mixed(20, 6)]),
    on_host("is_set_to", [X, X]),
    on_host("is_same_size", [X, X], variant="same"),
    on_host("is_same_size", [X, mixed(3)], variant="different"),
    on_host("equal", [mostly_sevens, mostly_sevens], variant="same"),
    on_host("equal", [mostly_sevens, X], variant="different"),
]


def to_gpu(tree):
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor.to("cuda", copy=True), tree
    )


def save_and_load(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer)


@needs_cuda
@instantiate_parametrized_tests
class TestOperators(RegressionTestCase):
    @parametrize(
        "op",
        OPS,
        name_fn=lambda op: "_".join(filter(None, (op.name.rstrip("_"), op.variant))),
    )
    def test_against_cpu(self, op):
        self.skipIfOnlyValuesAreLeft(verdicts=op.capturable)
        # One graph holds every dtype, out of place and in place, since a capture costs more than these kernels.
        methods = [
            name for name in (op.name, f"{op.name}_") if hasattr(torch.Tensor, name)
        ]
        cpu = {
            f"{name} {dtype}": [make(dtype) for make in op.makers]
            for name in methods
            for dtype in op.dtypes
        }
        gpu = to_gpu(cpu)

        def run(operands):
            return {
                key: op.call(getattr(first, key.split()[0]), *rest)
                for key, (first, *rest) in operands.items()
            }

        for_capture = to_gpu(cpu)
        self.assertComputed(run(gpu), run(cpu), atol=1e-4, rtol=1e-4)
        self.assertComputed(gpu, cpu, atol=1e-4, rtol=1e-4)
        if op.capturable:
            self.assertCaptures(run, for_capture)

    @parametrize("dim", [0, 1, -1])
    def test_gather_and_scatter(self, dim):
        self.skipIfOnlyValuesAreLeft()
        # A permutation along `dim`, so that no two writes of a scatter collide.
        index = torch.rand(CUBE).argsort(dim).narrow(dim, 0, 3).clone()
        cases = [
            (lambda x, index: x.gather(dim, index), [X(torch.float32), index]),
            (lambda x, index: x.scatter_(dim, index, 9.0), [X(torch.float32), index]),
            (
                lambda x, index, src: x.scatter_(dim, index, src),
                [X(torch.float32), index, X(torch.float32)],
            ),
            (
                lambda x, index, src: x.scatter_add_(dim, index, src),
                [X(torch.float32), index, X(torch.float32)],
            ),
        ]
        for fn, operands in cases:
            self.assertCaptures(fn, *to_gpu(operands))
            self.assertComputed(fn(*to_gpu(operands)), fn(*operands))

    @needs_library("cuSOLVER")
    @parametrize("rows,columns", [(4, 4), (3, 6), (6, 3), (256, 256)])
    def test_qr(self, rows, columns):
        for dtype in FLOATS:
            matrix = torch.randn(rows, columns, dtype=dtype) + 4 * math.sqrt(
                rows
            ) * torch.eye(rows, columns)
            q, r = torch.linalg.qr(matrix.cuda())
            self.assertEqual(q @ r, matrix, atol=1e-3, rtol=1e-3)
            self.assertEqual(
                q.mT @ q,
                torch.eye(min(rows, columns), dtype=dtype),
                atol=1e-3,
                rtol=1e-3,
            )
            # Each row of R is determined up to its sign.
            self.assertEqual(
                r.abs(), torch.linalg.qr(matrix).R.abs(), atol=1e-3, rtol=1e-3
            )

    @needs_values
    def test_lu(self):
        matrices, rhs = (
            torch.randn(3, 5, 5, dtype=torch.float64),
            torch.randn(3, 5, 2, dtype=torch.float64),
        )
        factors, pivots = torch.linalg.lu_factor(matrices.cuda())
        self.assertEqual((factors, pivots), tuple(torch.linalg.lu_factor(matrices)))
        permutation, lower, upper = torch.lu_unpack(factors, pivots)
        self.assertEqual(permutation @ lower @ upper, matrices)
        self.assertEqual(
            torch.linalg.lu_solve(factors, pivots, rhs.cuda()),
            torch.linalg.solve(matrices, rhs),
        )


@needs_cuda
class TestTensors(RegressionTestCase):
    def test_type_conversions(self):
        x = positive(3, 3)(torch.float64)
        self.assertEqual(x.cuda().type(), "torch.cuda.DoubleTensor")
        self.assertEqual(x.cuda().float().type(), "torch.cuda.FloatTensor")
        self.assertEqual(x.cuda().float().cpu().int().type(), "torch.IntTensor")

        def convert(tensor):
            return [tensor.to(dtype) for dtype in (*ALL, torch.float16, torch.bool)]

        self.assertComputed(convert(x.cuda()), convert(x))
        self.assertCaptures(convert, x.cuda())

    def test_storage_conversions(self):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")
            on_gpu = (
                torch.tensor([1.5, 2.5], dtype=torch.float64).storage().cuda().float()
            )
            self.assertEqual(
                (on_gpu.device.type, on_gpu.dtype), ("cuda", torch.float32)
            )
            back = on_gpu.cpu().int()
            self.assertEqual((back.device.type, back.dtype), ("cpu", torch.int32))
            self.assertComputed(back.tolist(), [1, 2])

    def test_from_nested_lists(self):
        for dtype in (*ALL, torch.float16):
            tensor = torch.tensor([[0, 1, 2], [3, 4, 5]], dtype=dtype, device="cuda")
            self.assertTrue(torch.is_tensor(tensor))
            self.assertEqual(tensor.cpu(), torch.arange(6).view(2, 3).to(dtype))

    def test_manual_seed(self):
        def draw(seed):
            torch.cuda.manual_seed(seed)
            values = torch.rand(32, device="cuda")
            self.assertEqual(torch.cuda.initial_seed(), seed)
            return values

        self.assertComputed(draw(11), draw(11))
        self.assertComputed(torch.allclose(draw(11), draw(12)), False)
        self.assertCaptures(torch.Tensor.uniform_, torch.zeros(32, device="cuda"))

    @needs_values
    def test_replays_follow_the_generator(self):
        x = torch.zeros(32, device="cuda")
        graph, _ = self.capture(torch.Tensor.uniform_, x)
        torch.cuda.manual_seed(11)
        expected = [torch.empty_like(x).uniform_() for _ in range(2)]
        torch.cuda.manual_seed(11)
        for values in expected:
            graph.replay()
            self.assertEqual(x, values)

    def test_serialization(self):
        saved = [torch.randn(3, 4).cuda(), torch.empty(0, device="cuda")]
        graph, _ = self.capture(torch.neg, saved[0])
        loaded = save_and_load(saved)
        self.assertEqual(
            *([(each.device, each.cpu()) for each in both] for both in (loaded, saved))
        )
        self.assertCaptures(torch.neg, loaded[0])
        graph.replay()
        free(saved[0])
        self.assertCaughtIfChecked(graph)

    def test_serialization_keeps_sharing(self):
        x, counts = (
            torch.randn(3, 4).cuda(),
            torch.zeros(6, dtype=torch.int32, device="cuda"),
        )
        whole, row, counts, storage = save_and_load(
            [x, x[1], counts, counts._typed_storage()]
        )
        self.assertEqual((whole.device, whole.cpu()), (x.device, x.cpu()))
        whole.copy_(torch.full((3, 4), 2.0))
        self.assertEqual(row.tolist(), [2] * 4)
        self.assertEqual(storage._untyped_storage.data_ptr(), counts.data_ptr())


@needs_cuda
class TestStreams(RegressionTestCase):
    def test_current_stream(self):
        default, side = torch.cuda.current_stream(), torch.cuda.Stream()
        self.capture(torch.neg, torch.ones(4, device="cuda"))
        self.assertTrue(torch.cuda.current_stream() == default != side)
        self.assertEqual(default.cuda_stream, 0)
        self.assertNotEqual(side.cuda_stream, 0)
        with torch.cuda.stream(side):
            self.assertTrue(torch.cuda.current_stream() == side)
        self.assertTrue(torch.cuda.current_stream() == default)

    def test_queries_and_events(self):
        stream, idle = torch.cuda.current_stream(), torch.cuda.Stream()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.assertTrue(end.query())
        torch.cuda.synchronize()
        for cycles in stalls():
            stream.record_event(start)
            torch.cuda._sleep(cycles)
            stream.record_event(end)
            seen = (stream.query(), idle.query())
            if not end.query():
                break
        self.assertEqual(seen, (False, True))
        end.synchronize()
        self.assertTrue(end.query())
        self.assertTrue(stream.query())
        self.assertGreater(start.elapsed_time(end), 0)

    def test_replay_does_not_wait_for_the_gpu(self):
        x = torch.ones(4, device="cuda")
        graph, negated = self.capture(torch.neg, x)
        for cycles in stalls():
            torch.cuda._sleep(cycles)
            stalled = torch.cuda.current_stream().record_event()
            graph.replay()
            if not stalled.query():
                break
        self.assertComputed(negated, -x)

    def test_forked_stream(self):
        self.skipIfOnlyValuesAreLeft()
        side = torch.cuda.Stream(priority=-1)

        def fork_and_join(a, b):
            main = torch.cuda.current_stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                b.mul_(2)
            a.add_(1)
            main.wait_stream(side)
            return a + b

        self.assertCaptures(
            fork_and_join, torch.rand(16, device="cuda"), torch.rand(16, device="cuda")
        )


@needs_cuda
class TestMemoryReuse(RegressionTestCase):
    """Memory that queued work still reads must not be handed out again, even though a graph tracks it."""

    # Large enough to get a segment to itself.
    NUMEL = 3 * 2**20

    def assertHandedOutAgain(self, address, allocate):
        torch.cuda.synchronize()
        # Other free blocks of this size may be first in line.
        blocks = [allocate() for _ in range(8)]
        self.assertIn(address, [block.data_ptr() for block in blocks])

    def test_record_stream_delays_reuse(self):
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        result = torch.empty(self.NUMEL, device="cuda")

        def allocate(value=0.0):
            with torch.cuda.stream(side):
                return torch.full((self.NUMEL,), value, device="cuda")

        for cycles in stalls():
            source = allocate(7.0)
            address = source.data_ptr()
            graph, _ = self.capture(torch.neg, source)
            torch.cuda._sleep(cycles)
            result.copy_(source)
            copied = main.record_event()
            source.record_stream(main)
            del source
            newcomer = allocate()
            if newcomer.data_ptr() != address or not copied.query():
                break
        self.assertNotEqual(newcomer.data_ptr(), address)
        self.assertCaughtIfChecked(graph)
        self.assertComputed(result.eq(7).all().item(), True)
        self.assertHandedOutAgain(address, allocate)
        self.assertCaughtIfChecked(graph)

    def pinned(self, value=0.0):
        return torch.empty(self.NUMEL, pin_memory=True).fill_(value)

    def capture_upload(self, result, source):
        return self.capture(
            lambda dst, src: dst.copy_(src, non_blocking=True), result, source
        )[0]

    def test_idle_pinned_block_is_reused(self):
        result, source = torch.empty(self.NUMEL, device="cuda"), self.pinned()
        address = source.data_ptr()
        graph = self.capture_upload(result, source)
        self.assertTrue(source.is_pinned())
        source.fill_(7)
        graph.replay()
        self.assertTrue(result.cpu().eq(7).all())
        del source
        self.assertHandedOutAgain(address, self.pinned)
        self.assertCaughtIfChecked(graph)

    def test_pending_copy_delays_reuse_of_a_pinned_block(self):
        result = torch.empty(self.NUMEL, device="cuda")
        for cycles in stalls():
            source = self.pinned(7.0)
            address = source.data_ptr()
            graph = self.capture_upload(result, source)
            result.copy_(torch.zeros(self.NUMEL))
            torch.cuda._sleep(cycles)
            result.copy_(source, non_blocking=True)
            copied = torch.cuda.current_stream().record_event()
            del source
            newcomer = self.pinned()
            if newcomer.data_ptr() != address or not copied.query():
                break
        self.assertNotEqual(newcomer.data_ptr(), address)
        self.assertCaughtIfChecked(graph)
        self.assertTrue(result.cpu().eq(7).all())
        self.assertHandedOutAgain(address, self.pinned)


instantiate_checked_tests(globals())

if __name__ == "__main__":
    run_tests()
