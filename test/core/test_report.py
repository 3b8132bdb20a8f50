# Owner(s): ["module: cuda graphs"]
# ruff: noqa: E501
"""The text of reports and tables, and the error that carries them. Needs no GPU."""

import ast
import functools
import linecache
import os
import pickle
import re
import subprocess
import sys
import sysconfig
import unittest
from pathlib import Path

from graph_liveness_findings import (
    ADDRESS,
    external_input,
    finding,
    KERNEL,
    stacks,
    use,
)

import torch
from torch.cuda.graph_liveness import (
    _native,
    _report,
    CUDAGraphInputError,
    CUDAGraphInputWarning,
    ExternalInputs,
    Holder,
    Stacks,
    strict,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


ROOT = Path(__file__).resolve().parents[2]
TORCH_FRAME = (
    os.path.join(os.path.dirname(torch.__file__), "nn/made_up.py"),
    1,
    "_call_impl",
)
STDLIB_FRAME = (os.path.join(sysconfig.get_path("stdlib"), "made_up.py"), 1, "run")
CPP = [
    "at::native::add_kernel(at::TensorIterator&)",
    "c10::Dispatcher::call()",
    "",
    "at::_ops::add::call(at::Tensor)",
]


def report(*findings, verbose=False):
    return _report.format_report(findings, verbose)


@functools.cache
def diagnoses():
    """Read from the sources, so that what is pinned here is what a user sees."""
    folders = "c10/cuda", "aten/src/ATen/cuda", "torch/csrc/cuda"
    files = [file for at in folders for file in ROOT.glob(f"{at}/liveness/**/*.cpp")]
    source = "".join(file.read_text() for file in sorted(files))
    source = source.replace("kDeadInput", '"dead-input"')
    source = source.replace("kDifferentGraph", '"different-graph"')
    source = source.replace("kCudaFault", '"cuda-fault"')
    bodies = re.findall(r"constexpr Diagnosis \w+\{(.*?)\};", source, re.S)
    found = [ast.literal_eval(f"({body})") for body in bodies]
    kind, cause, hint = strict._kinds.REBOUND_PARAMETER
    found.append((kind, cause, strict._kinds.OLD_VALUE, hint))
    return [dict(zip(("kind", "cause", "problem", "hint"), fields)) for fields in found]


def guard_diagnoses():
    kinds = strict._kinds
    return [it for it in vars(kinds).values() if isinstance(it, kinds.Diagnosis)]


def blocks(kind):
    """The part of the report that depends on the diagnosis, for each cause of that kind."""
    bare = finding(use(stacks=Stacks(), kernel=""), event=Stacks())
    return "\n".join(
        report(bare._replace(**each)).split("\n\n")[1]
        for each in diagnoses()
        if each["kind"] == kind
    )


def with_source(test, file, text):
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    test.addCleanup(linecache.cache.pop, file, None)


@unittest.skipUnless(torch.version.cuda, "needs a CUDA build")
class TestKinds(TestCase):
    def test_suppressions_know_every_kind(self):
        self.assertEqual(
            {each["kind"] for each in diagnoses()}
            | {each.kind for each in guard_diagnoses()}
            | {"different-result", "first-nan"},
            set(_native.events_by_kind()),
        )

    def test_dead_input(self):
        self.assertExpectedInline(
            blocks("dead-input"),
            """\
[dead-input] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 was freed.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Keep a reference to the tensor for as long as the graph is replayed, and update it in place with
    copy_(). Otherwise, capture the graph again.
[dead-input] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 was freed by a resize.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Resizing a storage moves its memory. Give it its largest size before the capture, or capture the graph
    again after the resize.
[dead-input] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 was freed when its storage moved, as by a resize or share_memory_().
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Do that before the capture, or capture the graph again after it.
[dead-input] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 was freed when its tensor took another storage.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Assigning to .data, set_() and Module.to() replace a tensor's memory. Write the new values into the old
    tensor with copy_().
[dead-input] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 was a cuBLAS workspace, and was cleared.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Clear the cuBLAS workspaces just before and after each capture, so that the graph gets one in its own
    pool. Newer releases clear them whenever a graph is deleted.
[dead-input] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 went back to a memory pool that this graph does not hold.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Keep the tensor, and the graph or MemPool that it came from. Only for an output that another graph
    writes before each replay, it is enough to capture this graph with pool= set to that pool.
[dead-input] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 was handed back to the library that it came from.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Keep the tensor that wraps this memory for as long as the graph is replayed. Its owner may reuse the
    memory once that tensor is gone.
[dead-input] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 was autocast's cached copy of a weight, and was freed when autocast ended.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Pass cache_enabled=False to the autocast that is active during the warm-up and the capture, so that the
    graph casts the weight itself.""",
        )

    def test_rebound_parameter(self):
        self.assertExpectedInline(
            blocks("rebound-parameter"),
            """\
[rebound-parameter] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 holds the old value of a parameter or buffer that now lives elsewhere.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Rebinding Traceback (Python): [not recorded]
  Hint: The graph still reads the old value. Update it in place with copy_(), load state without assign=True, or
    capture the graph again.""",
        )

    def test_dropped_gradient(self):
        self.assertExpectedInline(
            blocks("dropped-gradient"),
            """\
[dropped-gradient] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 held a .grad that the graph computes, and was freed.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Each replay still writes the gradient there, but the optimizer no longer sees it. Do not set captured
    gradients to None: replay overwrites them.""",
        )

    def test_pageable_memory_freed(self):
        self.assertExpectedInline(
            blocks("pageable-memory-freed"),
            """\
[pageable-memory-freed] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 is ordinary host memory that a captured copy uses, and was freed.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: A captured copy goes to the host address at every replay. Keep that memory alive; a pinned tensor is the
    usual choice.""",
        )

    def test_pointer_table_target_freed(self):
        self.assertExpectedInline(
            blocks("pointer-table-target-freed"),
            """\
[pointer-table-target-freed] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 is listed in a table of pointers that a kernel reads, and was freed.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Keep every tensor in the table alive, or write the new addresses into the same table before the replay.""",
        )

    def test_pool_value_overwritten(self):
        self.assertExpectedInline(
            blocks("pool-value-overwritten"),
            """\
[pool-value-overwritten] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 holds a value from one graph that another graph's replay has overwritten.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Overwriting Replay Traceback (Python): [not recorded]
  Hint: Graphs that share a pool reuse each other's free memory. Replay the producer again first, hold the
    tensor while the other graph is captured, or give that graph a pool of its own.""",
        )

    def test_foreign_memory_freed(self):
        self.assertExpectedInline(
            blocks("foreign-memory-freed"),
            """\
[foreign-memory-freed] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 came from outside PyTorch's allocators, and was freed.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: A library freed a buffer that the graph uses, perhaps to grow it. Warm it up with the largest input
    before the capture, or capture again.
[foreign-memory-freed] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 is not mapped.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Map the memory at the same address again before the replay, for example by waking the engine that put it
    to sleep.""",
        )

    def test_freed_during_replay(self):
        self.assertExpectedInline(
            blocks("freed-during-replay"),
            """\
[freed-during-replay] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 became reusable while a replay on another stream was still running.
  Used at offset 0 by aten::add, as a kernel parameter.
  Creation Traceback (Python): [not recorded]
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Hint: Call record_stream() on the tensor with the replay's stream, or make the tensor's own stream wait for
    that one before the free.""",
        )


@instantiate_parametrized_tests
class TestLayout(TestCase):
    def fullest(self, **changes):
        with_source(
            self,
            "/app/main.py",
            "".join(f"    call_{line}()\n" for line in range(1, 51)),
        )
        deep = stacks(
            *[("/app/main.py", line, f"level_{line}") for line in range(1, 51)],
            TORCH_FRAME,
            cpp=CPP,
        )
        holder = Holder("allocated", ADDRESS, 1 << 20, deep)
        return finding(
            use(address=ADDRESS + 256, stacks=deep),
            event=deep,
            replay=deep,
            holder=holder,
            **changes,
        )

    def test_whole_report(self):
        self.assertExpectedInline(
            report(self.fullest(rank=3)),
            """\
CUDA graph replay detected 1 dead tensor(s).
On rank 3, process 4242.

[dead-input] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 was freed.
  Used at offset 256 by aten::add, in kernel at::native::elementwise_kernel, as a kernel parameter.
  Now there: another allocation of 1.0 MiB at 0x7f0000000000, made at /app/main.py:50.
  Creation Traceback (Python): [48 frames folded]
    File "/app/main.py", line 48, in level_48
      call_48()
    File "/app/main.py", line 49, in level_49
      call_49()
    File "/app/main.py", line 50, in level_50
      call_50()
  Creation Traceback (C++): [2 frames folded]
    at::native::add_kernel (libtorch_cuda.so)
    at::_ops::add::call (libtorch_cuda.so)
  Deletion Traceback (Python): [49 frames folded]
    File "/app/main.py", line 49, in level_49
      call_49()
    File "/app/main.py", line 50, in level_50
      call_50()
  Hint: Keep it.

Replay Traceback (Python): [49 frames folded]
  File "/app/main.py", line 49, in level_49
    call_49()
  File "/app/main.py", line 50, in level_50
    call_50()
If it is meant, call graph_liveness.ignore(graph, "dead-input"). To see everything, set TORCH_CUDA_GRAPH_LIVENESS_VERBOSE=1 or call the error's full_report().""",
        )

    def test_any_finding_fits_in_30_lines(self):
        for diagnosis in diagnoses():
            self.assertLessEqual(
                len(report(self.fullest(**diagnosis)).splitlines()), 30, diagnosis
            )

    def test_verbose_has_every_use_and_frame(self):
        where = stacks(
            ("/app/model.py", 12, "forward"),
            ("/env/site-packages/lib.py", 3, "inner"),
            cpp=CPP,
        )
        second = use(
            address=ADDRESS + 64, op="", kernel="triton_add", evidence="parameter-field"
        )
        freed = stacks(
            ("/app/reload.py", 7, "reload"), cpp=["c10::StorageImpl::reset()"]
        )
        self.assertExpectedInline(
            report(finding(use(stacks=where), second, event=freed), verbose=True),
            """\
CUDA graph replay detected 1 dead tensor(s).

[dead-input] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 was freed.
  Used at offset 0 by aten::add, in kernel void at::native::elementwise_kernel<4, at::native::Add<float> >(int, at::native::Add<float>), as a kernel parameter.
  Used at offset 64 by kernel triton_add, as a field of a kernel parameter.
  Creation Traceback (Python):
    File "/app/model.py", line 12, in forward
    File "/env/site-packages/lib.py", line 3, in inner
  Creation Traceback (C++):
    at::native::add_kernel(at::TensorIterator&) (libtorch_cuda.so)
    c10::Dispatcher::call() (libtorch_cuda.so)
    ? (libtorch_cuda.so)
    at::_ops::add::call(at::Tensor) (libtorch_cuda.so)
  Deletion Traceback (Python):
    File "/app/reload.py", line 7, in reload
  Deletion Traceback (C++):
    c10::StorageImpl::reset() (libtorch_cuda.so)
  Hint: Keep it.

Replay Traceback (Python):
  File "/app/serve.py", line 40, in step
If it is meant, call graph_liveness.ignore(graph, "dead-input").""",
        )

    def test_little_is_known(self):
        bare = use(op="", kernel="", dtype="", evidence="copy-source", exact=False)
        found = external_input(bare, name="", size=0, device="cpu")
        text = report(
            finding(
                input=found, event=stacks(cpp=["worker::Queue::pop()"]), replay=Stacks()
            )
        )
        self.assertExpectedInline(
            text,
            """\
CUDA graph replay detected 1 dead tensor(s).

[dead-input] Tensor (size unknown) on cpu
  The memory at 0x7f0000000000 was freed.
  Used at offset 0 by the graph, as the source of a copy.
  Creation Traceback (Python): [near the launch]
    File "/app/model.py", line 12, in forward
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python): [not recorded]
  Deletion Traceback (C++):
    worker::Queue::pop (libtorch_cuda.so)
  Hint: Keep it.

Replay Traceback (Python): [not recorded]
If it is meant, call graph_liveness.ignore(graph, "dead-input"). To see everything, set TORCH_CUDA_GRAPH_LIVENESS_VERBOSE=1 or call the error's full_report().""",
        )

    @parametrize(
        "state, text",
        [("cached", "free memory in the allocator's cache"), ("returned", "nothing")],
    )
    def test_holder(self, state, text):
        self.assertIn(f"Now there: {text}", report(finding(holder=Holder(state))))

    def test_rank_zero_is_named(self):
        self.assertIn("On rank 0, process 4242.", report(finding(rank=0)))

    def test_table(self):
        triton = use(
            op="",
            kernel="void (anonymous namespace)::scale<float>(float*)",
            dtype="",
            stacks=Stacks(),
        )
        table = ExternalInputs(
            [
                external_input(alive=True, name="layers.2.weight", size=3 << 30),
                external_input(triton, name="", size=12, address=0x1000, device="cpu"),
            ]
        )
        self.assertExpectedInline(
            str(table),
            """\
name             state  size     tensor                device  address         first used by  at
layers.2.weight  alive  3.0 GiB  float32[32, 32] view  cuda:0  0x7f0000000000  aten::add      model.py:12
-                DEAD   12 B     -                     cpu     0x1000          scale          -
2 input(s), 3.0 GiB, 1 dead""",
        )

    def test_empty_table(self):
        self.assertExpectedInline(
            str(ExternalInputs()),
            """\
name  state  size  tensor  device  address  first used by  at
0 input(s), 0 B, 0 dead""",
        )


class TestGrouping(TestCase):
    def headlines(self, findings, **options):
        return [
            line
            for line in report(*findings, **options).splitlines()
            if line.startswith(("[", "..."))
        ]

    def test_one_line_frees_a_thousand(self):
        findings = [finding(input=external_input(name=f"w{i}")) for i in range(1000)]
        self.assertEqual(
            self.headlines(findings),
            ["[dead-input] 1000 tensors, 3.9 MiB in all: w0, w1, w2, w3, ..."],
        )
        self.assertIn("detected 1000 dead tensor(s)", report(*findings))
        self.assertEqual(len(self.headlines(findings, verbose=True)), 1000)

    def test_names_of_a_group(self):
        for names, listed in (
            (["a", "b"], ": a, b"),
            (["", "b"], ": b, ..."),
            (["", ""], ""),
        ):
            findings = [finding(input=external_input(name=name)) for name in names]
            self.assertEqual(
                self.headlines(findings),
                [f"[dead-input] 2 tensors, 8.0 KiB in all{listed}"],
            )

    def test_frames_inside_torch_do_not_split_a_group(self):
        events = [
            stacks(("/app/reload.py", 7, "reload"), (TORCH_FRAME[0], line, "_apply"))
            for line in (1, 2)
        ]
        self.assertEqual(
            len(self.headlines([finding(event=event) for event in events])), 1
        )

    def test_kind_and_cause_split_a_group(self):
        findings = [
            finding(),
            finding(cause="resized"),
            finding(kind="dropped-gradient"),
            finding(),
        ]
        self.assertEqual(len(self.headlines(findings)), 3)

    def test_many_lines_are_cut_short(self):
        findings = [
            finding(event=stacks(("/app/reload.py", i % 8, "reload")))
            for i in range(16)
        ]
        self.assertEqual(
            self.headlines(findings)[5:], ["... and 6 more, from other lines."]
        )


class TestFolding(TestCase):
    def shown(self, *frames):
        text = report(
            finding(use(stacks=stacks(*frames)), event=Stacks(), replay=Stacks())
        )
        return re.findall(r'File ".*, in (\w+)', text)

    def test_the_users_frames_come_first(self):
        self.assertEqual(
            self.shown(STDLIB_FRAME, ("/app/a.py", 1, "mine"), TORCH_FRAME), ["mine"]
        )

    def test_the_innermost_library_frame_is_kept(self):
        mine = [("/app/a.py", 1, name) for name in "abc"]
        library = [("/env/site-packages/lib.py", 1, name) for name in "xy"]
        self.assertEqual(self.shown(*mine, *library, TORCH_FRAME), ["b", "c", "y"])
        self.assertEqual(self.shown(*library, *mine), ["a", "b", "c"])

    def test_a_program_that_is_all_library(self):
        self.assertEqual(
            self.shown(
                STDLIB_FRAME, ("/env/dist-packages/lib.py", 1, "serve"), TORCH_FRAME
            ),
            ["serve"],
        )

    def test_the_line_that_starts_a_spawned_worker_is_not_the_users(self):
        start, library = (
            ("<string>", 1, "start"),
            ("/env/site-packages/a.py", 1, "serve"),
        )
        self.assertEqual(self.shown(start, STDLIB_FRAME, library), ["serve"])
        self.assertEqual(self.shown(start, STDLIB_FRAME, TORCH_FRAME), ["start"])

    def test_a_stack_that_is_all_torch(self):
        self.assertEqual(self.shown(TORCH_FRAME), ["_call_impl"])

    def test_generated_code_is_folded(self):
        self.assertEqual(
            self.shown(
                ("/app/a.py", 1, "mine"), ("/tmp/torchinductor_me/c.py", 1, "call")
            ),
            ["mine"],
        )


@instantiate_parametrized_tests
class TestHostileText(TestCase):
    @parametrize(
        "text",
        ["a\nb", "a\r\u2028b", "\x1b[2J", "\0", "\ud800", "\udcff", "\u202e"],
        name_fn=ascii,
    )
    def test_no_field_breaks_a_line_or_the_encoding(self, text):
        def render(text):
            where = stacks((f"/app/{text}.py", 1, text), cpp=[f"a::{text}"])
            found = external_input(use(op=text, kernel=text, stacks=where), name=text)
            one = finding(
                input=found,
                event=where,
                replay=where,
                holder=Holder("allocated", 0, 1, where),
            )
            return "\n".join(
                [
                    report(one),
                    report(one, one),
                    report(one, verbose=True),
                    str(ExternalInputs([found])),
                ]
            )

        lines = render(text).split("\n")
        self.assertEqual([line for line in lines if not line.isprintable()], [])
        self.assertLessEqual(len(lines), len(render("plain").split("\n")))

    def test_other_scripts_are_kept(self):
        self.assertIn("重み", report(finding(input=external_input(name="重み"))))

    def test_a_source_line_is_escaped_and_cut(self):
        with_source(
            self, "/app/reload.py", "\n" * 6 + "x = '\x1b" + "y" * 10000 + "'\n"
        )
        self.assertRegex(report(finding()), r"\n +x = '\\x1by{90,110}\.\.\.\n")


class TestError(TestCase):
    def test_full_report(self):
        error = CUDAGraphInputError(report(finding()), [finding()])
        self.assertNotIn(KERNEL, str(error))
        self.assertIn(KERNEL, error.full_report())

    def test_a_warning_has_findings_too(self):
        sent = CUDAGraphInputWarning("text", [finding(host="node7")])
        warning = pickle.loads(pickle.dumps(sent))
        self.assertEqual((str(warning), warning.findings[0].host), ("text", "node7"))
        self.assertIn(KERNEL, warning.full_report())
        self.assertEqual(CUDAGraphInputWarning("text").findings, ())

    def test_made_from_a_message_alone(self):
        """As a DataLoader makes it again in the parent."""
        error = CUDAGraphInputError("text")
        self.assertIsInstance(error, RuntimeError)
        self.assertEqual((error.findings, error.full_report()), ((), "text"))

    def test_crosses_a_process_that_has_not_imported_torch(self):
        error = CUDAGraphInputError(
            report(finding()), [finding(), finding(input=external_input(name="\udcff"))]
        )
        table = ExternalInputs([external_input()])
        echo = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer), sys.stdout.buffer)"
        sent = pickle.dumps((error, table))
        self.assertNotIn(
            b"torch_graph_liveness", sent, "a patched torch could not load this"
        )
        returned, returned_table = pickle.loads(
            subprocess.check_output([sys.executable, "-c", echo], input=sent)
        )
        self.assertIs(type(returned), torch.cuda.CUDAGraphInputError)
        self.assertEqual(
            (str(returned), repr(returned.findings)), (str(error), repr(error.findings))
        )
        self.assertEqual(str(returned_table), str(table))


if __name__ == "__main__":
    run_tests()
