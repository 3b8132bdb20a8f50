# Owner(s): ["module: cuda graphs"]
"""Checking whole programs: the mode, the report file and suppressions, on real graphs."""

import os
import pickle
import tempfile
import unittest
import warnings
from pathlib import Path
from unittest import mock

from graph_liveness_utils import (
    capture,
    filled,
    free,
    LivenessTestCase,
    mode,
    needs_cuda,
    python_calls_of_checker,
    rand,
    this_line,
)

import torch
from torch.cuda import graph_liveness
from torch.cuda.graph_liveness import _mode, _reporter
from torch.cuda.graph_liveness.tools import _settings
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


def environment(value, suffix=""):
    return mock.patch.dict(
        os.environ, {"TORCH_CUDA_GRAPH_LIVENESS" + suffix: str(value)}
    )


def kinds_found(graph):
    """What one replay raises or warns of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", graph_liveness.CUDAGraphInputWarning)
        try:
            graph.replay()
        except torch.cuda.CUDAGraphInputError as error:
            return [finding.kind for finding in error.findings]
    return [finding.kind for each in caught for finding in each.message.findings]


@unittest.skipUnless(torch.version.cuda, "needs a CUDA build")
class TestModeSetting(LivenessTestCase):
    def test_spellings(self):
        spellings = {
            "default": ["", " ", "Default"],
            "off": ["0", "OFF", " false", "No"],
            "raise": ["1", "on", "True", "raise\r\n", "yes"],
            "warn": [" Warn "],
            "strict": ["STRICT", "strict,raise", "raise,strict"],
            "strict,warn": ["strict,warn", "Warn, strict"],
        }
        # A build with no checker reads them in Python.
        for missing in ("", "no checker"):
            with mock.patch.object(_mode, "why_missing", return_value=missing):
                for expected, words in spellings.items():
                    for word in words:
                        with environment(word):
                            self.assertEqual(graph_liveness.get_mode(), expected)
                        with mode(word):
                            self.assertEqual(graph_liveness.get_mode(), expected)
                self.assertRaises(ValueError, graph_liveness.set_mode, "warn,raise")

    def test_every_variable_reads_yes_and_no_alike(self):
        for words, is_on in (("0 OFF false No", False), ("1 on True YES", True)):
            for word in words.split():
                with environment(word, "_VERBOSE"), environment(word, "_REPORT"):
                    verbose = _reporter.is_verbose()
                    self.assertEqual(verbose, is_on)
                    name = os.path.basename(_settings.report_file())
                    self.assertEqual(name, "cuda_graph_liveness.jsonl" * is_on)
        with environment("no", "_SUPPRESSIONS"):
            self.assertEqual(graph_liveness.unused_suppressions(), [])

    def test_call_overrides_the_variable(self):
        with environment("warn"):
            with mode(False):
                self.assertEqual(graph_liveness.get_mode(), "off")
            self.assertEqual(graph_liveness.get_mode(), "warn")

    def test_wrong_value(self):
        self.assertRaisesRegex(
            ValueError, "'2'.*warn, strict", graph_liveness.set_mode, 2
        )
        with environment("yes please"):
            self.assertRaisesRegex(
                ValueError,
                "TORCH_CUDA_GRAPH_LIVENESS is 'yes please'",
                graph_liveness.get_mode,
            )

    def test_wrong_value_does_not_break_import(self):
        self.assertPrints(
            "import torch; print('fine')", "fine", TORCH_CUDA_GRAPH_LIVENESS="maybe"
        )


@needs_cuda
class TestSwitch(LivenessTestCase):
    def test_wrong_value_raises_before_the_capture(self):
        stream = torch.cuda.current_stream()
        with environment("maybe"), self.assertRaisesRegex(ValueError, "valid values"):
            capture(lambda: rand(8), check_input_liveness=False)
        self.assertEqual(torch.cuda.current_stream(), stream)
        self.assertFalse(torch.cuda.is_current_stream_capturing())

    def rebind(self, **options):
        """Only strict mode sees this."""
        layer, x = torch.nn.Linear(8, 8).cuda(), rand(8, 8)
        graph, _ = capture(lambda: layer(x), **options)
        self.kept = layer, x, layer.weight
        layer.weight = torch.nn.Parameter(rand(8, 8))
        return graph

    def test_the_keyword_makes_one_graph_strict(self):
        graph = self.rebind(check_input_liveness="strict")
        self.assertDead(graph, kind="rebound-parameter")
        self.assertReplays(self.rebind())

    def test_strict_checks_that_only_warn(self):
        for setting, keyword in (("strict,warn", False), ("warn", "strict")):
            with mode(setting):
                graph = self.rebind(check_input_liveness=keyword)
            with self.assertWarns(graph_liveness.CUDAGraphInputWarning) as caught:
                graph.replay()
            kinds = [finding.kind for finding in caught.warning.findings]
            self.assertEqual(kinds, ["rebound-parameter"])
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                graph.replay()

    def test_make_graphed_callables(self):
        scale, x = rand(8), rand(8).requires_grad_()
        graphed = torch.cuda.make_graphed_callables(
            lambda x: x * scale, (x,), check_input_liveness=True
        )
        self.assertEqual(len(graph_liveness.graphs_using(scale)), 2)
        graphed(x).sum().backward()
        free(scale)
        self.assertRaises(torch.cuda.CUDAGraphInputError, graphed, x)
        self.assertIsNone(capture(x.neg, check_input_liveness=False)[0]._tracker)

    def test_off_beats_the_keyword(self):
        with environment(0):
            self.assertIsNone(capture(lambda: rand(8))[0]._tracker)

    def test_reaches_subclasses_and_bare_captures(self):
        class Counting(torch.cuda.CUDAGraph):
            def capture_begin(self, pool=None, capture_error_mode="global", **options):
                super().capture_begin(pool, capture_error_mode, **options)

        x, graphs = rand(8), [Counting(), torch.cuda.CUDAGraph()]
        with environment(1):
            capture(x.neg_, graph=graphs[0], check_input_liveness=False)
            with torch.cuda.stream(torch.cuda.Stream()):
                graphs[1].capture_begin()
                x.neg_()
                graphs[1].capture_end()
        free(x)
        for graph in graphs:
            self.assertDead(graph)

    def test_warn_reports_each_finding_once_and_launches(self):
        x, y, step, launched = rand(8), rand(8), filled(0), filled(0)
        with mode("warn"):
            graph, _ = capture(lambda: (x + y, launched.copy_(step)), warmups=0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for number in range(1, 7):
                free(x if number <= 3 else y)
                step.copy_(torch.full((8,), number))
                graph.replay()
                self.assertEqual(launched.tolist(), [number] * 8)
        self.assertEqual(
            [each.category for each in caught],
            [graph_liveness.CUDAGraphInputWarning] * 2,
        )
        for each in caught:
            self.assertIn("1 dead", str(each.message))
        self.assertEqual({each.filename for each in caught}, {__file__})
        self.assertEqual(python_calls_of_checker(graph.replay), [])
        self.assertRaisesRegex(
            torch.cuda.CUDAGraphInputError, "2 dead", graph.check_inputs
        )

    def test_a_warning_turned_into_an_error_stops_every_replay(self):
        x = rand(8)
        with mode("warn"):
            graph, _ = capture(x.neg)
        free(x)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for _ in range(2):
                self.assertRaises(graph_liveness.CUDAGraphInputWarning, graph.replay)

    def test_a_warning_can_reset_the_graph(self):
        x = rand(8)
        with mode("warn"):
            graph, _ = capture(x.neg)
        free(x)
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = lambda *_: graph.reset()
            self.assertRaises(RuntimeError, graph.replay)

    def test_a_thousand_tensors_are_one_group(self):
        xs = [rand(8) for _ in range(1000)]
        graph, _ = capture(lambda: torch.cat(xs))
        xs.clear()
        with environment("", "_VERBOSE"), mock.patch.dict(os.environ, RANK="3"):
            with self.assertRaises(torch.cuda.CUDAGraphInputError) as caught:
                graph.replay()
        text = str(caught.exception)
        self.assertIn(
            f"On rank 3, process {os.getpid()}.\n\n[dead-input] 1000 tensors, 31.2 KiB in all",
            text,
        )
        self.assertLessEqual(len(text.splitlines()), 35)
        self.assertEqual(
            pickle.loads(pickle.dumps(caught.exception)).findings
            == caught.exception.findings,
            True,
        )


@needs_cuda
@instantiate_parametrized_tests
class TestFiles(LivenessTestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name, "a file")

    def test_report_file_gets_each_finding_once(self):
        x = rand(8)
        graph, _ = capture(x.neg)
        free(x)
        with environment(self.path, "_REPORT"):
            finding = self.assertDead(graph)
            self.assertDead(graph)
        self.assertTrue(graph_liveness.read_report_file(self.path) == [finding])

    def test_unwritable_report_file(self):
        x = rand(8)
        graph, _ = capture(x.neg)
        free(x)
        with environment(self.path.parent, "_REPORT"):
            self.assertRaisesRegex(
                torch.cuda.CUDAGraphInputError,
                "could not be written.*directory",
                graph.replay,
            )

    @parametrize("setting", ["raise", "warn"])
    def test_a_failed_write_is_tried_again_at_the_next_replay(self, setting):
        x = rand(8)
        with mode(setting):
            graph, _ = capture(x.neg)
        free(x)
        self.path.mkdir()
        with environment(self.path, "_REPORT"):
            self.assertEqual(kinds_found(graph), ["dead-input"])
            self.path.rmdir()
            for _ in range(2):
                kinds_found(graph)
        self.assertEqual(len(graph_liveness.read_report_file(self.path)), 1)

    @parametrize("action", ["raise", "warn"])
    @parametrize("kind", ["dead-input", "rebound-parameter"])
    @parametrize("end", ["call", "edit", "unset", "other_file"])
    def test_a_suppression_ends_with_its_rule(self, action, kind, end):
        layer, x = torch.nn.Linear(8, 8).cuda(), rand(8, 8)
        with mode(action if kind == "dead-input" else f"strict,{action}"):
            graph, _ = capture(lambda: layer(x))
        weight = layer.weight
        if kind == "dead-input":
            free(x)
        else:
            layer.weight = torch.nn.Parameter(rand(8, 8))
        other = self.path.with_name("other")
        self.path.write_text(f"[{kind}]")
        other.write_text("op:nothing")
        self.addCleanup(graph_liveness.set_suppression_file, None)
        is_variable = end in ("unset", "other_file")
        if not is_variable:
            graph_liveness.set_suppression_file(self.path)
        with environment(self.path if is_variable else "", "_SUPPRESSIONS"):
            self.assertEqual(kinds_found(graph) + kinds_found(graph), [])
            if end == "call":
                graph_liveness.set_suppression_file(None)
            elif end == "edit":
                self.path.write_text("op:nothing")
                graph_liveness.set_suppression_file(self.path)
            elif end == "unset":
                del os.environ["TORCH_CUDA_GRAPH_LIVENESS_SUPPRESSIONS"]
            else:
                os.environ["TORCH_CUDA_GRAPH_LIVENESS_SUPPRESSIONS"] = str(other)
            self.assertEqual(kinds_found(graph), [kind])
            self.assertEqual(kinds_found(graph), [kind] * (action == "raise"))

    def test_suppressions(self):
        x, y, z = rand(8), rand(8), rand(8)
        graph, _ = capture(lambda: (x.sin(), y.cos(), z.sin(), z.cos()))
        source = f"{os.path.basename(__file__)}:{this_line() + 4}"
        self.path.write_text(f"op:sin\nkernel:nothing\nsource:{source}\n")
        with environment(self.path, "_SUPPRESSIONS"):
            free(x)
            free(y)
            graph.replay()
            graph.check_inputs()
            self.assertEqual(
                [rule.line for rule in graph_liveness.unused_suppressions()], [2]
            )
            free(z)
            self.assertDead(graph)

    def test_wrong_suppression_file_raises_before_the_capture(self):
        self.path.write_text("op:sin\nopp:cos\n")
        with (
            environment(self.path, "_SUPPRESSIONS"),
            self.assertRaisesRegex(ValueError, "line 2: 'opp:cos'"),
        ):
            capture(lambda: rand(8))
        self.assertFalse(torch.cuda.is_current_stream_capturing())


if __name__ == "__main__":
    run_tests()
