# Owner(s): ["module: cuda graphs"]
"""What a report says of graphs, causes and values, and where it came from. Needs no GPU."""

import re
import unittest

from graph_liveness_findings import (
    ADDRESS,
    changed_value,
    external_input,
    finding,
    gap,
    graph,
    in_engine,
    stacks,
    use,
)

from torch.cuda.graph_liveness import _report, ExternalInputs
from torch.testing._internal.common_utils import run_tests, TestCase


def report(*findings, verbose=False):
    return _report.format_report(findings, verbose)


def head(*findings):
    return report(*findings).split("\n\n")[0]


def headlines(*findings):
    return re.findall(r"^\[.*", report(*findings), re.MULTILINE)


def rebound(**changes):
    return finding(
        kind="rebound-parameter", input=external_input(alive=True), **changes
    )


class TestFirstLine(TestCase):
    def test_live_memory_is_not_called_dead(self):
        self.assertEqual(
            head(rebound(), changed_value("lr")),
            "CUDA graph replay detected 2 problem(s): rebound-parameter, changed-value.",
        )

    def test_only_freed_memory_is_counted_as_dead(self):
        self.assertEqual(
            head(rebound(), finding(), finding(kind="dropped-gradient")),
            "CUDA graph replay detected 2 dead tensor(s).\n"
            "It also detected 1 other problem(s): rebound-parameter.",
        )

    @unittest.skipUnless(
        "different-graph" in _report.wordings, "needs the layer compare"
    )
    def test_a_comparison_is_no_replay(self):
        text = report(changed_value("op 3", "is new", kind="different-graph"))
        self.assertRegex(text, r"^CUDA graph has 1 difference\(s\) from a new capture")
        self.assertNotIn("replay", text.lower())


class TestGraphs(TestCase):
    def test_one_graph(self):
        self.assertExpectedInline(
            head(finding(graph=graph(3, "decode, batch 8"), rank=1)),
            """\
CUDA graph replay detected 1 dead tensor(s).
In graph 3 "decode, batch 8", captured at /app/serve.py:30.
On rank 1, process 4242.""",
        )

    def test_many_graphs_are_grouped_by_cause(self):
        weight = external_input(name="weight", address=ADDRESS + 4096)
        findings = [
            finding(graph=graph(number, f"batch {number}"), input=found)
            for number in range(1, 25)
            for found in (external_input(), weight)
        ]
        findings.append(changed_value("lr", graph=graph(7, "batch 7")))
        self.assertExpectedInline(
            report(*findings),
            """\
CUDA graph replay detected 2 dead tensor(s).
It also detected 1 other problem(s): changed-value.
In 24 graphs.

[dead-input] 2 tensors, 8.0 KiB in all: bias, weight
  In 24 graphs (1 "batch 1", 2 "batch 2", 3 "batch 3", 4 "batch 4", ...), captured at /app/serve.py:30.
  The first is bias (4.0 KiB, float32[32, 32]) on cuda:0.
  The memory at 0x7f0000000000 was freed.
  Used at offset 0 by aten::add, in kernel at::native::elementwise_kernel, as a kernel parameter.
  Creation Traceback (Python):
    File "/app/model.py", line 12, in forward
  Creation Traceback (C++): [not recorded]
  Deletion Traceback (Python):
    File "/app/reload.py", line 7, in reload
  Hint: Keep it.

[changed-value] lr was 0.5 and is 0.05.
  In graph 7 "batch 7", captured at /app/serve.py:30.
  Capture Traceback (Python):
    File "/app/serve.py", line 30, in capture
  Hint: Keep it.

Replay Traceback (Python):
  File "/app/serve.py", line 40, in step
If it is meant, call graph_liveness.ignore(graph, "dead-input", "changed-value"). \
To see everything, set TORCH_CUDA_GRAPH_LIVENESS_VERBOSE=1 or call the error's full_report().""",
        )

    def test_gaps(self):
        gapped = finding(graph=graph(gaps=tuple(map(gap, [1, 1, 2, 3, 4]))))
        self.assertExpectedInline(
            "\n".join(report(gapped).splitlines()[-6:-1]),
            """\
The checker has 4 coverage gap(s) here:
  [host-node] It cannot see what a host function reads, at /app/model.py:1.
  [host-node] It cannot see what a host function reads, at /app/model.py:2.
  [host-node] It cannot see what a host function reads, at /app/model.py:3.
  ... and 1 more, which coverage_gaps() lists.""",
        )
        self.assertIn("model.py:4.", report(gapped, verbose=True))
        self.assertNotIn("gap", report(finding(graph=graph())))

    def test_gaps_end_the_table(self):
        table = ExternalInputs()
        self.assertEqual(table.gaps, ())
        table.gaps = (gap(),)
        self.assertExpectedInline(
            str(table),
            """\
name  state  size  tensor  device  address  first used by  at
0 input(s), 0 B, 0 dead
The checker has 1 coverage gap(s) here:
  [host-node] It cannot see what a host function reads, at /app/model.py:14.""",
        )

    def test_a_label_or_a_value_cannot_break_a_line(self):
        def lines(text):
            labelled = graph(1, text, (gap(1, text, text),))
            one = changed_value(text, text, graph=labelled, hint=text, kind=text)
            two = changed_value(f"a.{text}", text, kind=text, graph=graph(2, text))
            return f"{report(one)}\n{report(one, two)}".split("\n")

        self.assertTrue(all(map(str.isprintable, lines("a\n\x1b[2J\udcff"))))
        self.assertEqual(len(lines("a\nb")), len(lines("a")))


class TestCauses(TestCase):
    def test_two_bugs_in_a_library_under_one_line_of_the_user(self):
        sites = [("weights.py", 80, "swap")] * 2 + [("cache.py", 12, "grow")]
        findings = [finding(event=in_engine(*site)) for site in sites]
        self.assertEqual(len(headlines(*findings)), 2)
        shown = re.findall(r"Deletion.*\n.*in (\w+)\n.*in (\w+)", report(*findings))
        self.assertEqual(shown, [("reload", "swap"), ("reload", "grow")])

    def test_a_further_cause_is_never_cut(self):
        frees = [finding(event=stacks(("/app/a.py", i, "f"))) for i in range(9)]
        self.assertEqual(
            headlines(*frees, changed_value("lr"))[5:],
            ["[changed-value] lr was 0.5 and is 0.05."],
        )

    def test_a_view_is_not_given_the_size_of_its_allocation(self):
        part, whole = use(shape=(256,)), use(shape=(8 << 20,))
        for uses, facts in (
            ([part], "float32[256], a view of 32.0 MiB"),
            ([part, whole], "32.0 MiB, float32[8388608]"),
        ):
            found = external_input(*uses, size=32 << 20)
            self.assertEqual(
                headlines(finding(input=found)),
                [f"[dead-input] bias ({facts}) on cuda:0"],
            )

    def test_one_value(self):
        self.assertExpectedInline(
            report(changed_value('param_groups[0]["lr"]', graph=graph())),
            """\
CUDA graph replay detected 1 problem(s): changed-value.
In graph 3, captured at /app/serve.py:30.

[changed-value] param_groups[0]["lr"] was 0.5 and is 0.05.
  Capture Traceback (Python):
    File "/app/serve.py", line 30, in capture
  Hint: Keep it.

Replay Traceback (Python):
  File "/app/serve.py", line 40, in step
If it is meant, call graph_liveness.ignore(graph, "changed-value"). \
To see everything, set TORCH_CUDA_GRAPH_LIVENESS_VERBOSE=1 or call the error's full_report().""",
        )

    def test_distinct_values_are_all_shown(self):
        flip = "was True and is False"
        findings = [changed_value(f"layers.{i}.training", flip) for i in range(100)]
        findings += [changed_value("head.use_cache", flip), changed_value("lr")]
        self.assertExpectedInline(
            report(*findings).split("\n\n")[1],
            """\
[changed-value] 102 findings of this kind:
  layers.0.training was True and is False.
    Likewise 99 more: layers.1.training, layers.2.training, layers.3.training, layers.4.training, ...
  head.use_cache was True and is False.
  lr was 0.5 and is 0.05.
  Capture Traceback (Python):
    File "/app/serve.py", line 30, in capture
  Hint: Keep it.""",
        )

    def test_values_of_one_name(self):
        text = report(*[changed_value("Dropout.training")] * 2)
        self.assertIn("Likewise 1 more of the same name.", text)

    def test_a_value_whose_change_was_seen(self):
        text = report(changed_value("lr", event=stacks(("/app/a.py", 9, "decay"))))
        self.assertRegex(text, r'Traceback \(Python\):\n +File "/app/a.py", line 9')


if __name__ == "__main__":
    run_tests()
