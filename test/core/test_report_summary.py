# Owner(s): ["module: cuda graphs"]
"""`python -m torch.cuda.graph_liveness report`. Few of the tests need a device."""

import contextlib
import gc
import hashlib
import html.parser
import io
import os
import re
import socket
import subprocess
import sys
import tempfile
import tracemalloc
import unittest
from pathlib import Path
from unittest import mock

from graph_liveness_findings import (
    changed_value,
    external_input,
    finding,
    gap,
    graph,
    in_engine,
    stacks,
    use,
)
from graph_liveness_utils import needs_cuda, run_python

from torch.cuda.graph_liveness import read_report_file
from torch.cuda.graph_liveness.tools import _command, _report_file, _suppressions
from torch.testing._internal.common_utils import IS_LINUX, run_tests, TestCase


TIME = "2026-01-02T03:04:05Z"

JOB = """\
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
inputs = [torch.empty(8, device="cuda") for _ in range(2)]
graphs = [torch.cuda.CUDAGraph() for _ in inputs]
for index, graph in enumerate(graphs):
    with torch.cuda.graph(graph):
        inputs[index].add_(1)
    torch.cuda.graph_liveness.set_label(graph, f"batch {index}")
dist.barrier()
del inputs[1]
if dist.get_rank() == 1:
    inputs[0].untyped_storage().resize_(0)
for graph in graphs:
    try:
        graph.replay()
    except torch.cuda.CUDAGraphInputError:
        pass
dist.destroy_process_group()
"""


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, data):
        self.text.append(data)


class TestSummary(TestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def write(self, *findings, name="findings.jsonl"):
        timed = [each._replace(time=each.time or TIME) for each in findings]
        _report_file.append_findings(str(self.folder / name), timed)
        return self.folder / name

    def report(self, *arguments):
        """Returns the exit status, the output and the errors."""
        out, errors = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
            try:
                status = _command.main(["report", *map(str, arguments)])
            except SystemExit as stop:
                status = stop.code
        return status, out.getvalue(), errors.getvalue()

    def run_after(self, setup, *arguments):
        """Runs the command in a new process, with its output buffered."""
        program = f"""
            import os, runpy, sys, torch
            sys.argv[1:] = {["report", *map(str, arguments)]}
            {setup}
            runpy.run_module("torch.cuda.graph_liveness", run_name="__main__")
            """
        return run_python(program, PYTHONUNBUFFERED="")

    def test_each_bug_once(self):
        swapped = [
            finding(
                event=in_engine("weights.py", 80, "swap"),
                graph=graph(number, f"batch {number}"),
                rank=rank,
                host=f"node{rank // 4}",
                run="job",
                time=f"2026-01-02T03:04:{50 - rank}Z",
            )
            for rank in (0, 1, 2, 3, 7)
            for number in range(1, 7)
        ]
        value = changed_value("lr", graph=graph(gaps=(gap(),)))
        files = self.write(*swapped[:9]), self.write(*swapped[9:], value, name="b.gz")
        status, out, errors = self.report(*files, files[0])
        self.assertEqual((status, errors), (1, ""))
        self.assertExpectedInline(
            out,
            """\
2 distinct bug(s) in 31 finding(s).

Bug 1: [changed-value] lr was 0.5 and is 0.05.
  Findings:    1
  First time:  2026-01-02T03:04:05Z
  Graphs:      #3
  Captured at: /app/serve.py:30
  About:       lr
  Capture:
    File "/app/serve.py", line 30, in capture
  Replay:
    File "/app/serve.py", line 40, in step
  The checker has 1 coverage gap(s) here:
    [host-node] It cannot see what a host function reads, at /app/model.py:14.
  Hint: Keep it.
  If it is harmless, add to the suppression file:
    [changed-value] source:app/serve.py:30

Bug 2: [dead-input] bias (4.0 KiB, float32[32, 32]) on cuda:0
  The memory at 0x7f0000000000 was freed.
  Used at offset 0 by aten::add, in kernel at::native::elementwise_kernel, as a kernel parameter.
  Findings:    30
  First time:  2026-01-02T03:04:43Z
  Ranks:       0-3, 7
  Hosts:       node0, node1
  Runs:        job
  Graphs:      #1 "batch 1", #2 "batch 2", #3 "batch 3", #4 "batch 4", ... (6 in all)
  Captured at: /app/serve.py:30
  Inputs:      bias
  Capture:
    File "/app/model.py", line 12, in forward
  Deletion: [3 frames folded]
    File "/app/reload.py", line 7, in reload
    File "/env/lib/python3.12/site-packages/engine/weights.py", line 80, in swap
  Replay:
    File "/app/serve.py", line 40, in step
  Hint: Keep it.
  If it is harmless, add to the suppression file:
    [dead-input] source:engine/weights.py:80
""",
        )

    @needs_cuda
    def test_each_kind_names_its_event(self):
        alive = external_input(alive=True)
        for kind, event in (
            ("race-between-branches", "Reuse"),
            ("uncaptured-work", "Write"),
        ):
            _, out, _ = self.report(
                self.write(finding(kind=kind, input=alive), name=kind)
            )
            self.assertIn(f"\n  {event}:\n", out)

    def test_each_rule_excuses_only_its_bug(self):
        sites = ("weights.py", 80, "swap"), ("cache.py", 12, "grow")
        findings = [finding(event=in_engine(*site)) for site in sites]
        _, out, _ = self.report(self.write(*findings))
        excused = [
            list(map(_suppressions.Suppressions([(1, rule)]).suppress, findings))
            for rule in re.findall(r"suppression file:\n +(.*)", out)
        ]
        self.assertEqual(excused, [[True, False], [False, True]])

    def test_no_findings(self):
        self.assertEqual(self.report(self.write()), (0, "No findings.\n", ""))

    def test_a_bad_file_hides_no_other(self):
        good, bad = self.write(finding()), self.folder / "bad"
        for make, cause in (
            (lambda: None, "does not exist"),
            (lambda: bad.write_text("{\n}"), "pretty-printed"),
            (lambda: bad.write_text('{"version": 2}'), "version is 2"),
            (lambda: bad.write_text("x\n" * 2000), "stopped after 1000"),
            (lambda: (bad.unlink(), bad.mkdir()), "Is a directory"),
        ):
            make()
            status, out, errors = self.report(bad, good)
            self.assertEqual(status, 2)
            self.assertIn("1 distinct bug(s)", out)
            self.assertRegex(errors, f"^{re.escape(str(bad))}.*{cause}.*\n$")
        self.assertEqual(self.report(bad)[:2], (2, "No finding could be read.\n"))

    def test_a_damaged_line(self):
        (self.folder / "findings.jsonl").write_text('{"vers')
        path = self.write(finding())
        for flags, expected in (([], 2), (["--skip-damaged"], 1)):
            status, out, errors = self.report(path, *flags)
            self.assertEqual(status, expected)
            self.assertIn("in 1 finding(s)", out)
            self.assertRegex(errors, "line 1, .* 1 damaged line")

    def test_a_source_line_is_shown_only_if_its_file_is_unchanged(self):
        source = self.folder / "a.py"
        source.write_text("del weight\n")
        path = self.write(finding(event=stacks((str(source), 1, "f"))))
        for modified, is_shown in ((1e9, True), (2e9, False)):
            os.utime(source, (modified, modified))
            self.assertEqual("del weight" in self.report(path)[1], is_shown)

    def test_memory_does_not_grow_with_the_file(self):
        def peak(count):
            # These do not compress, so that both files fill gzip's buffer of 128 KiB.
            names = (hashlib.sha512(b"%d" % i).hexdigest() for i in range(count))
            findings = (
                finding(input=external_input(name=name), graph=graph(i + 1))
                for i, name in enumerate(names)
            )
            path = self.write(*findings, name=f"{count}.gz")
            gc.collect()  # Empties Python's free lists, which earlier work has filled.
            tracemalloc.start()
            try:
                self.assertIn("(over 1000 in all)", self.report(path)[1])
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

        # Python's free lists go on filling for the first 4,000 findings.
        self.assertLess(peak(17600), 1.1 * peak(4400))

    def test_the_page_keeps_text_as_text(self):
        def page(text):
            where = stacks((f"/{text}/a.py", 1, text), cpp=[text])
            found = finding(
                input=external_input(use(op=text, stacks=where), name=text),
                graph=graph(1, text, (gap(1, text, text),)),
                **dict.fromkeys(("event", "replay"), where),
                **dict.fromkeys(("kind", "problem", "hint", "host", "run"), text),
            )
            path, out = self.write(found), self.folder / "new/page.html"
            self.assertEqual(self.report(path, "--html", out)[0], 1)
            path.unlink()
            return Page(out)

        markup = "</pre><script>alert('重み &amp;')</script><!--"
        plain, odd = page("plain"), page(markup + "\udcff\0")
        self.assertEqual(odd.tags, plain.tags)
        self.assertIn(f"Hint: {markup}\\udcff\\x00", odd.text)
        steps = [
            text for text in plain.text if text in ("Capture", "Deletion", "Replay")
        ]
        self.assertEqual(steps, ["Capture", "Deletion", "Replay"])
        self.assertEqual(plain.tags.count(("details", [])), 7)

    def test_the_page_takes_the_place_of_no_report(self):
        first, second = self.write(finding()), self.write(finding(), name="b.jsonl")
        status, _, errors = self.report("--html", first, second)
        self.assertEqual((status, len(read_report_file(first))), (2, 1))
        self.assertIn("will not be overwritten", errors)

    def test_a_page_is_kept_if_nothing_can_be_read(self):
        page, missing = self.folder / "page.html", self.folder / "missing.jsonl"
        self.assertEqual(
            self.report(self.write(finding()), missing, "--html", page)[0], 2
        )
        written = page.read_text()
        self.assertIn("Bug 1", written)
        self.assertEqual(self.report(missing, "--html", page)[0], 2)
        self.assertEqual(page.read_text(), written)
        missing.touch()
        self.assertEqual(self.report(missing, "--html", page)[0], 0)
        self.assertIn("No findings.", page.read_text())

    def test_a_page_that_cannot_be_written(self):
        status, out, errors = self.report(self.write(finding()), "--html", self.folder)
        self.assertEqual(status, 2)
        self.assertIn("Bug 1", out)
        self.assertIn("cannot be written", errors)

    def test_a_failure_of_any_step_is_not_taken_for_a_finding(self):
        path, page = self.write(finding()), self.folder / "page.html"
        page.write_text("earlier")
        for step in ("scan_report_file", "format_page", "format_summary"):
            for error in (MemoryError, OverflowError):
                with mock.patch.object(_command, step, side_effect=error):
                    status, _, errors = self.report(path, "--html", page)
                self.assertEqual((status, errors.count("\n")), (2, 1))
                self.assertNotEqual(page.read_text(), "")

    @unittest.skipUnless(IS_LINUX, "needs /dev/full")
    def test_output_that_cannot_be_written(self):
        good, damaged = self.write(finding()), self.write(finding(), name="damaged")
        damaged.write_text("x\n" + damaged.read_text())
        full = "os.open('/dev/full', os.O_WRONLY)"
        for setup, arguments, status, errors in (
            (f"os.dup2({full}, 1)", [good], 2, r"^The summary .* No space left.*\n$"),
            (f"os.dup2({full}, 2)", [damaged, "--skip-damaged"], 2, "^$"),
            ("r, w = os.pipe(); os.close(r); os.dup2(w, 1)", [good], 1, "^$"),
        ):
            done = self.run_after(setup, *arguments)
            self.assertEqual(done.returncode, status, done.stderr)
            self.assertRegex(done.stderr, errors)

    @unittest.skipUnless(IS_LINUX, "limits the process's memory")
    def test_a_line_that_memory_cannot_hold(self):
        large = self.folder / "large"
        large.write_text("[" + "[]," * 5_000_000 + "[]]")
        setup = (
            "import resource; pages = int(open('/proc/self/statm').read().split()[0]); "
            "limit = pages * resource.getpagesize() + (100 << 20); "
            "resource.setrlimit(resource.RLIMIT_AS, (limit, limit))"
        )
        done = self.run_after(setup, large, self.write(finding()))
        self.assertEqual(done.returncode, 2, done.stderr)
        self.assertRegex(done.stderr, r"^\S*large .* not enough memory.\n$")
        self.assertIn("1 distinct bug(s)", done.stdout)

    @needs_cuda
    def test_a_torchrun_job(self):
        script, path = self.folder / "job.py", self.folder / "job.jsonl.gz"
        script.write_text(JOB)
        launch = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        settings = {
            "TORCH_CUDA_GRAPH_LIVENESS": "1",
            "TORCH_CUDA_GRAPH_LIVENESS_REPORT": str(path),
            "GLOO_SOCKET_IFNAME": "lo",
        }

        def run(*arguments, **environment):
            return subprocess.run(
                [sys.executable, "-m", *map(str, arguments)],
                env=os.environ | environment,
                cwd=self.folder,
                capture_output=True,
                text=True,
                timeout=280,
            )

        job = run(*launch, "--rdzv-id=nightly", script, **settings)
        self.assertEqual(job.returncode, 0, job.stderr)
        done = run("torch.cuda.graph_liveness", "report", path, CUDA_VISIBLE_DEVICES="")
        self.assertEqual(done.returncode, 1, done.stderr)
        facts = r"^  (?:Findings|Ranks|Hosts|Runs|Graphs): +(.*)|source:.*(job.py:\d+)"
        bugs = [
            ["".join(match) for match in re.findall(facts, bug, re.MULTILINE)]
            for bug in done.stdout.split("\n\n")[1:]
        ]
        host = socket.gethostname()
        self.assertEqual(
            sorted(bugs),
            [
                ["1", "1", host, "nightly", '#1 "batch 0"', "job.py:14"],
                ["2", "0-1", host, "nightly", '#2 "batch 1"', "job.py:12"],
            ],
            done.stdout,
        )


if __name__ == "__main__":
    run_tests()
