# Owner(s): ["module: cuda graphs"]
"""The JSON-lines report file. Needs no GPU."""

import bz2
import gzip
import json
import lzma
import multiprocessing
import os
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from graph_liveness_findings import (
    ADDRESS,
    external_input,
    finding,
    gap,
    graph,
    stacks,
    use,
)

from torch.cuda.graph_liveness import GraphInfo, Holder, read_report_file
from torch.cuda.graph_liveness.tools import _report_file, _report_line
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    IS_LINUX,
    parametrize,
    run_tests,
    TestCase,
)


# Never edit this line: files like it are out there.
VERSION_1 = (
    '{"version": 1, "time": "2026-01-02T03:04:05Z", "kind": "dead-input", "cause": "deleted", "problem": "was freed", '
    '"hint": "Keep it.", "input": {"address": 139637976727552, "size": 4096, "device": "cuda:0", '
    '"memory": "caching-allocator", "alive": false, "name": "bias", "uses": [{"address": 139637976727552, '
    '"op": "aten::add", "kernel": "add", "evidence": "kernel-parameter", "dtype": "float32", "shape": [32, 32], '
    '"stacks": {"python": [{"file": "/app/model.py", "line": 12, "function": "forward"}], "cpp": []}, '
    '"exact": true}]}, "event": {"python": [], "cpp": [{"file": "/lib/libtorch_cuda.so", "line": 0, '
    '"function": "free"}]}, "holder": {"state": "allocated", "address": 139637976727552, "size": 512, '
    '"stacks": {"python": [], "cpp": []}}, "replay": {"python": [{"file": "/app/serve.py", "line": 40, '
    '"function": "step"}], "cpp": []}, "pid": 4242, "rank": 3}'
)
SAMPLE = finding(
    use(kernel="add"),
    event=stacks(cpp=["free"]),
    holder=Holder("allocated", ADDRESS, 512),
    rank=3,
)

DAMAGE = {
    "cut_short": VERSION_1[:100],
    "not_an_object": "[1]",
    "no_field": VERSION_1.replace('"pid"', '"pad"'),
    "wrong_type": VERSION_1.replace("[32, 32]", "32"),
    "text_for_a_number": VERSION_1.replace("4096", '"4096"'),
    "number_for_text": VERSION_1.replace('"/app/model.py"', "1"),
    "no_use": VERSION_1.replace('"uses"', '"uses": [], "other"'),
    "wrong_graph": VERSION_1.replace('"pid"', '"graph": 1, "pid"'),
    "too_deep": "[" * 100000,
}


@instantiate_parametrized_tests
class TestReportFile(TestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name, "findings.jsonl")

    def append(self, *findings):
        _report_file.append_findings(str(self.path), findings)

    def assertHolds(self, *findings, **options):
        # By repr, which tells a tuple from a list.
        self.assertEqual(
            repr(read_report_file(self.path, **options)), repr(list(findings))
        )

    @parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_version_1_stays_readable(self, encoding):
        self.path.write_bytes(f"{VERSION_1}\r\n\r\n{VERSION_1}".encode(encoding))
        self.assertHolds(SAMPLE, SAMPLE)

    def test_version_1_is_what_is_written(self):
        self.append(SAMPLE)
        written = json.loads(self.path.read_text())
        self.assertRegex(written["time"], r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$")
        no_graph = {"number": 0, "label": "", "stacks": {"python": [], "cpp": []}}
        added = {"host": "", "run": "", "graph": no_graph | {"gaps": []}}
        self.assertEqual(
            written, json.loads(VERSION_1) | {"time": written["time"]} | added
        )

    def test_attributes(self):
        new = graph(7, "decode", (gap(),)), "node3", "job", "2027-01-01T00:00:00Z"
        self.path.write_text(VERSION_1)
        self.append(SAMPLE._replace(**dict(zip(("graph", "host", "run", "time"), new))))
        read = [(f.graph, f.host, f.run, f.time) for f in read_report_file(self.path)]
        old = GraphInfo(), "", "", "2026-01-02T03:04:05Z"
        self.assertEqual(repr(read), repr([old, new]))

    def test_new_fields_are_ignored(self):
        self.path.write_text(VERSION_1.replace('"size"', '"new": 0, "size"'))
        self.assertHolds(SAMPLE)

    @parametrize("skip_damaged", [False, True])
    def test_a_newer_version_is_refused(self, skip_damaged):
        self.path.write_text('{"version": 2}')
        with self.assertRaisesRegex(ValueError, "line 1.*version is 2"):
            read_report_file(self.path, skip_damaged=skip_damaged)

    @parametrize("damage", DAMAGE)
    def test_a_damaged_line(self, damage):
        self.path.write_text(f"{VERSION_1}\n\n{DAMAGE[damage]}")
        self.append(finding())
        with self.assertRaisesRegex(
            ValueError, "findings.jsonl, line 3, is not a finding.*skip_damaged"
        ):
            read_report_file(self.path)
        self.assertHolds(SAMPLE, finding(), skip_damaged=True)

    def test_a_file_with_no_readable_finding_is_not_empty(self):
        line, record = VERSION_1.encode(), json.loads(VERSION_1)
        for data, cause in (
            (json.dumps(record, indent=2).encode(), "pretty-printed"),
            (json.dumps([record], indent=2).encode(), "pretty-printed"),
            (json.dumps([record]).encode(), "not a JSON object"),
            (bz2.compress(line), "only gzip"),
            (lzma.compress(line), "only gzip"),
            (gzip.compress(line)[:50], "compressed data is damaged"),
            (b'{"loss": 0.5}', "no field 'version'"),
        ):
            self.path.write_bytes(data)
            for skip in (False, True):
                with self.assertRaisesRegex(ValueError, f"line 1, .*{cause}"):
                    read_report_file(self.path, skip_damaged=skip)
        self.path.write_text("\n \n")
        self.assertHolds()

    @parametrize("skip_damaged", [False, True])
    def test_the_limit_of_a_line(self, skip_damaged):
        self.path.write_text(f"{VERSION_1}\n")
        os.truncate(self.path, 300 << 20)
        with self.assertRaisesRegex(ValueError, "line 2, .* limit of 256 MiB"):
            read_report_file(self.path, skip_damaged=skip_damaged)

    def test_a_finding_past_the_limit_loses_only_its_later_stacks(self):
        with mock.patch.object(_report_line, "MAX_LINE_LENGTH", len(VERSION_1)):
            self.append(finding(use(), use(op="aten::mm")))
        self.assertHolds(finding(use(), use(op="aten::mm", stacks=stacks())))

    @parametrize("suffix", [".gz", ".GZ"])
    def test_compressed(self, suffix):
        self.path = self.path.with_suffix(suffix)
        self.append(*[SAMPLE] * 100)
        self.append(finding())
        self.assertHolds(*[SAMPLE] * 100, finding())
        plain = gzip.decompress(self.path.read_bytes())
        self.assertEqual(plain.count(b"\n"), 101)
        self.assertLess(self.path.stat().st_size, len(plain) / 20)

    def test_a_file_that_was_there_before_is_read_whole(self):
        """The first release wrote plain text under this name too."""
        self.path = self.path.with_suffix(".gz")
        line = f"{VERSION_1}\n".encode()
        for before in (line * 2, gzip.compress(line) * 2):
            self.path.write_bytes(before)
            self.assertHolds(SAMPLE, SAMPLE)
            self.append(finding())
            self.assertHolds(SAMPLE, SAMPLE, finding())

    def test_a_compressed_writer_that_is_killed_at_any_byte(self):
        self.path = self.path.with_suffix(".gz")
        self.append(SAMPLE)
        member = self.path.read_bytes()
        for cut in range(1, len(member)):
            self.path.write_bytes(member + member[:cut])
            self.append(finding())
            read = read_report_file(self.path, skip_damaged=True)
            self.assertIn(read, ([SAMPLE] * n + [finding()] for n in (1, 2)), cut)
            with self.assertRaisesRegex(ValueError, "is not a finding"):
                read_report_file(self.path)

    def test_any_text_survives(self):
        odd = finding(input=external_input(name="a\n\r\u2028\0\udcff重み"))
        self.append(odd)
        self.assertHolds(odd)

    def test_read_from_the_home_folder(self):
        self.append(SAMPLE)
        with mock.patch.dict(os.environ, HOME=str(self.path.parent)):
            self.assertEqual(len(read_report_file("~/findings.jsonl")), 1)

    def test_makes_its_folder(self):
        self.path = self.path.parent / "run 1/rank/findings.jsonl"
        self.append(SAMPLE)
        self.assertHolds(SAMPLE)

    @unittest.skipUnless(IS_LINUX, "needs named pipes")
    def test_a_pipe_with_no_reader_fails_and_does_not_hang(self):
        os.mkfifo(self.path)
        with self.assertRaises(OSError):
            self.append(SAMPLE)

    @unittest.skipUnless(IS_LINUX, "forks")
    @parametrize("suffix", [".jsonl", ".gz"])
    def test_many_ranks_write_at_once(self, suffix):
        self.path = self.path.with_suffix(suffix)
        ranks, rounds = 16, 25
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(ranks)

        def write(rank):
            barrier.wait()
            for index in range(rounds):
                # Longer than any buffer on the way to the disk.
                self.append(finding(rank=rank, pid=index, hint="x" * 70000))

        writers = [context.Process(target=write, args=(rank,)) for rank in range(ranks)]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
        written = sorted((each.rank, each.pid) for each in read_report_file(self.path))
        self.assertEqual(
            written, [(rank, index) for rank in range(ranks) for index in range(rounds)]
        )
        with (gzip.open if suffix == ".gz" else open)(self.path, "rb") as file:
            self.assertEqual(file.read().count(b"\n"), ranks * rounds)


if __name__ == "__main__":
    run_tests()
