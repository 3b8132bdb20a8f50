# Owner(s): ["module: cuda graphs"]
# ruff: noqa: E501
"""Suppression files: what a rule hides, and what a wrong one says. Needs no GPU."""

import os
import random
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from graph_liveness_findings import finding, stacks, use

import torch
from torch.cuda.graph_liveness import set_suppression_file, unused_suppressions
from torch.cuda.graph_liveness.tools import _settings, _suppressions
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


RULES = "# Caf\xe9's kernels\nkernel:warmup_*  # never replayed\n\n[dropped-gradient] op:mm\nsource:reload.py:7\n"
LISTED = [
    "line 2: kernel:warmup_*",
    "line 4: [dropped-gradient] op:mm",
    "line 5: source:reload.py:7",
]


def listed():
    return [str(rule) for rule in unused_suppressions()]


def hides(found):
    return _settings.suppressions().suppress(found)


@instantiate_parametrized_tests
class TestSuppressions(TestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(set_suppression_file, None)
        self.path = Path(folder.name, "rules.txt")

    def load(self, text):
        self.path.write_bytes(text if isinstance(text, bytes) else text.encode())
        set_suppression_file(self.path)

    def assertRules(self, hiding, not_hiding, found=None):
        for rule in hiding + not_hiding:
            self.load(rule)
            self.assertEqual(hides(found or finding()), rule in hiding, rule)

    def test_kernel(self):
        self.assertRules(
            [
                "kernel:elementwise_kernel",
                "kernel:at::*Add<float>",
                " Kernel : 'ELEMENTWISE' ",
            ],
            [
                "kernel:reduce",
                "kernel:element?ise",
                "kernel:[e]lementwise",
                "kernel:aten::add",
            ],
        )

    def test_kernel_with_brackets_and_a_hash(self):
        found = finding(use(kernel="run<{lambda()#1}, float [4]>"))
        self.assertRules(
            ["kernel:lambda()#1", "kernel:float [4] # why"],
            ["kernel:lambda()#2"],
            found,
        )

    def test_op(self):
        self.assertRules(
            ["op:aten::add", "op:add", "op:a*d"], ["op:ad", "op:addmm", "op:mine::add"]
        )

    def test_op_as_pytorch_prints_it(self):
        def spellings(packet):
            op = packet.Tensor
            printed = [str(packet), repr(packet), str(op), repr(op), str(op._schema)]
            printed += [
                op.name(),
                op.__name__,
                f"torch.ops.{op}",
                f"torch.ops.{packet}",
            ]
            return [f"op:{each}" for each in (*printed, f"torch.{packet.__name__}")]

        aten = torch.ops.aten
        self.assertRules(
            [*spellings(aten.add), "op:aten.*", "op:ATEN.Add.default"],
            [*spellings(aten.add_), "op:mine.add", "op:*.forward", "op:torch.*"],
        )
        self.assertRules(
            ["op:mine.add", "op:torch.ops.mine.add.default", "op:mine::add.out"],
            spellings(aten.add),
            finding(use(op="mine::add")),
        )

    def test_a_suggested_rule_excuses_its_finding_and_no_other(self):
        other = finding(use(op="aten::mm", kernel="gemm"))
        files = (
            "/a/b c #1/[x]?.py",
            "C:\\x, op:y\\'a\n.py",
            "<stdin>",
            "/a.py",
            "./重み.py",
        )
        bare = use(stacks=stacks(), op="Compiled Region: 0/0")
        elsewhere = use(stacks=stacks(("/app/head.py", 3, "f")))
        for found in (
            *(finding(event=stacks((file, 3, "f"))) for file in files),
            finding(elsewhere, bare, bare._replace(op=""), event=stacks()),
        ):
            self.load("\n".join(_suppressions.suggest_rules(found)))
            self.assertEqual((hides(found), hides(other)), (True, False), listed())
            self.assertEqual(listed(), [])
        unknown = finding(bare._replace(op="", kernel=""), event=stacks())
        self.assertEqual(_suppressions.suggest_rules(unknown), ["[dead-input]"])

    def test_the_limit_of_a_file(self):
        largest = b"op:add\n#".ljust(4 << 20, b"x")
        self.load(largest)
        with self.assertRaisesRegex(ValueError, "rules.txt .* limit of 4 MiB"):
            self.load(largest + b"x")
        self.assertEqual(listed(), ["line 1: op:add"])

    def test_a_long_wrong_line_is_not_quoted_whole(self):
        for start in ("", "["):
            with self.assertRaises(ValueError) as caught:
                self.load(start + "x" * 100000 + "]" + "op" * 100)
            self.assertLess(len(str(caught.exception)), 1000)

    def test_a_wildcard_needs_something_to_match(self):
        self.assertRules([], ["op:*", "kernel:*"], finding(use(op="", kernel="")))

    def test_source_is_the_use_or_the_free(self):
        self.assertRules(
            [
                "source:model.py",
                "source:./app/model.py:12",
                "source:/app/*",
                r"source:app\reload.py: 7",
            ],
            [
                "source:del.py",
                "source:model.py:7",
                "source:/model.py",
                "source:serve.py",
            ],
        )

    def test_source_with_a_drive_and_a_space(self):
        found = finding(event=stacks((r"C:\My Code\a.py", 3, "f")))
        self.assertRules(
            [r"source:C:\My Code\a.py", 'source:"My Code/a.py:3"'],
            [r"source:C:\a.py"],
            found,
        )

    def test_kind(self):
        self.assertRules(
            ["[dead-input]", "[ DEAD_INPUT ] op:add"],
            ["[dropped-gradient]", "[dropped-gradient] op:add", "[dead-input] op:mm"],
        )

    def test_every_use_must_be_excused(self):
        self.assertRules(
            ["op:add\nop:mm"], ["op:add", "op:mm"], finding(use(), use(op="aten::mm"))
        )

    def test_unused_rules_are_listed(self):
        self.load(RULES)
        self.assertTrue(hides(finding()))
        self.assertEqual(listed(), LISTED[:2])

    @parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    @parametrize("newline", ["\n", "\r\n", "\r"], name_fn=ascii)
    def test_as_editors_save_it(self, encoding, newline):
        self.load(RULES.replace("\n", newline).encode(encoding))
        self.assertEqual(listed(), LISTED)

    @unittest.skipUnless(torch.version.cuda, "needs a CUDA build")
    def test_each_wrong_line_gets_its_number_and_cause(self):
        with self.assertRaises(ValueError) as caught:
            self.load(
                "op:add\naten::add\n\n[dead-input\n[dead]\nkernel: ' '\nsource::12\nop: # why\n\x1b[2J"
            )
        self.assertExpectedInline(
            str(caught.exception).replace(str(self.path), "rules.txt"),
            """\
The CUDA graph suppression file has errors:
rules.txt, line 2: 'aten::add' does not start with kernel:, op:, source: or a [kind].
rules.txt, line 4: '[' has no ']'.
rules.txt, line 5: 'dead' is not a kind of finding. The kinds are dead-input, dropped-gradient, pageable-memory-freed, pointer-table-target-freed, pool-value-overwritten, foreign-memory-freed, freed-during-replay, changed-cpu-tensor, uncaptured-work, empty-graph, race-between-branches, different-graph, rebound-parameter, overwritten-gradient, first-nan, cuda-fault, different-result, changed-hyperparameter, replaced-optimizer-state, optimizer-state-born-in-capture, step-counted-on-host, changed-training-flag, replaced-submodule, rebound-attribute.
rules.txt, line 6: 'kernel:' needs a name after it.
rules.txt, line 7: 'source:' needs a file after it.
rules.txt, line 8: 'op:' needs a name after it.
rules.txt, line 9: '\\x1b[2J' does not start with kernel:, op:, source: or a [kind].""",
        )

    def test_a_slip_that_the_first_release_read_is_still_read(self):
        self.load("op:aten.mul#why\nop:aten::mul.Tensor#x")
        rules = ["line 1: op:aten.mul#why", "line 2: op:aten::mul.Tensor#x"]
        self.assertEqual(listed(), rules)

    def test_a_rule_that_could_never_match_is_refused(self):
        for rule, cause in {
            "op:mul Source:runner.py": "one rule",
            "kernel:gemm, op:mm": "one rule",
            "op:mul,add": "one name",
            "op:mul#why": "a space before",
            "source:runner.py:5-7": "FILE:LINE",
            'source:"engine/runner.py", line 6, in step': "FILE:LINE",
            "source:engine/": "whole folder",
        }.items():
            with self.assertRaisesRegex(ValueError, f"line 1: .*{cause}"):
                self.load(rule)
        found = finding(use(kernel="run<int, op::Add>", op="Compiled Region: 0/0"))
        self.assertRules(["kernel:int, op::Add", "op:Compiled Region: *"], [], found)

    def test_relative_paths_stay_where_the_program_started(self):
        self.path.write_text("op:add")
        source = """
import os, torch
from torch.cuda.graph_liveness.tools import _settings
os.chdir("/")
print(*torch.cuda.graph_liveness.unused_suppressions(), _settings.report_file())
"""
        paths = {
            "TORCH_CUDA_GRAPH_LIVENESS_SUPPRESSIONS": "rules.txt",
            "TORCH_CUDA_GRAPH_LIVENESS_REPORT": "out",
        }
        printed = subprocess.check_output(
            [sys.executable, "-c", source], cwd=self.path.parent, env=os.environ | paths
        )
        self.assertEqual(
            printed.decode().strip(),
            f"line 1: op:add {self.path.resolve().with_name('out')}",
        )

    def test_a_wrong_file_leaves_the_rules_as_they_were(self):
        self.load(RULES)
        with self.assertRaisesRegex(ValueError, "line 1"):
            self.load("oops")
        for unreadable in (self.path.with_name("missing"), self.path.parent):
            with self.assertRaisesRegex(
                ValueError, f"Cannot read .*{re.escape(str(unreadable))}"
            ):
                set_suppression_file(unreadable)
        self.assertEqual(listed(), LISTED)

    def test_the_call_overrides_the_environment(self):
        self.path.write_text("op:add")
        with mock.patch.dict(
            os.environ, TORCH_CUDA_GRAPH_LIVENESS_SUPPRESSIONS=str(self.path)
        ):
            self.assertTrue(hides(finding()))
            set_suppression_file("")
            self.assertFalse(hides(finding()))
            set_suppression_file(None)
            self.assertTrue(hides(finding()))

    def test_fuzz(self):
        """Each line is a rule that can be matched, or an error that names the line."""
        rng = random.Random(0)
        starts = [
            "",
            "op:",
            "kernel:",
            "source:",
            "[dead-input]",
            "[dead-input] source:",
        ]
        pieces = [
            *starts,
            *"[]*?!^-#:\\/'\". \t\0\x85\u2028\ufeff²٣ß",
            "add",
            "model.py",
            "12",
            "9" * 5000,
        ]
        outcomes = {"hidden": 0, "shown": 0, "refused": 0}
        for _ in range(5000):
            line = rng.choice(starts) + "".join(rng.choices(pieces, k=rng.randrange(5)))
            data = line.encode() + bytes(
                rng.choices(range(128, 256), k=rng.choice([0, 0, 0, 1]))
            )
            try:
                self.load(b"\n" + data)
            except ValueError as error:
                outcomes["refused"] += 1
                _, problem = str(error).splitlines()
                self.assertTrue(
                    problem.startswith(f"{self.path}, line 2: ")
                    and problem.isprintable(),
                    data,
                )
                continue
            rules = unused_suppressions()
            self.assertTrue(
                all(
                    rule.line == 2 and (rule.kind or rule.pattern.strip())
                    for rule in rules
                ),
                data,
            )
            hidden = hides(finding())
            outcomes["hidden" if hidden else "shown"] += 1
            self.assertTrue(hidden == (unused_suppressions() != rules), data)
        self.assertGreater(min(outcomes.values()), 100, outcomes)


if __name__ == "__main__":
    run_tests()
