# Owner(s): ["module: cuda graphs"]
"""Each finding reaches the report file once and whole, or the user is told. Needs no GPU."""

import contextlib
import errno
import fcntl
import os
import resource
import socket
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from graph_liveness_findings import finding, graph
from graph_liveness_utils import run_python

from torch.cuda.graph_liveness import read_report_file, set_report_file
from torch.cuda.graph_liveness.tools import _filing, _origin
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


def findings(*numbers):
    return {number: finding(pid=number) for number in numbers}


def no_locks():
    return mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks"))


@contextlib.contextmanager
def room_for(size):
    """The kernel cuts a write short at this size, and fails the next."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@instantiate_parametrized_tests
class TestFiling(TestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path, self.filer = Path(folder.name, "findings"), _filing.Filer()
        set_report_file(self.path)
        self.addCleanup(set_report_file, None)
        # Another suite's failed writes would otherwise be tried again in this file.
        behind = mock.patch.object(_filing, "_behind", set())
        behind.start()
        self.addCleanup(behind.stop)

    def filed(self, **options):
        return [each.pid for each in read_report_file(self.path, **options)]

    def test_a_second_thread_files_only_what_is_new(self):
        writing, go_on = threading.Event(), threading.Event()
        append = _filing.append_findings

        def hold_first(*args):
            if not writing.is_set():
                writing.set()
                go_on.wait()
            append(*args)

        with (
            mock.patch.object(_filing, "append_findings", hold_first),
            ThreadPoolExecutor() as pool,
        ):
            first = pool.submit(self.filer.file, findings(1))
            writing.wait()
            try:
                self.assertEqual(self.filer.file(findings(1, 2)), "")
            finally:
                go_on.set()
        self.assertEqual((first.result(), self.filed()), ("", [2, 1]))

    def test_a_success_does_not_hide_the_failure_of_another_thread(self):
        append = _filing.append_findings

        def fail_meanwhile(*args):
            with mock.patch.object(_filing, "append_findings", side_effect=OSError):
                self.filer.file(findings(2))
            append(*args)

        with mock.patch.object(_filing, "append_findings", fail_meanwhile):
            self.filer.file(findings(1))
        _filing._catch_up()
        self.assertEqual(self.filed(), [1, 2])

    @parametrize("suffix", [".jsonl", ".gz"])
    def test_a_write_that_fails_halfway_is_taken_back(self, suffix):
        self.path = self.path.with_suffix(suffix)
        set_report_file(self.path)
        self.filer.file(findings(1))
        before = self.path.read_bytes()
        with room_for(len(before) * 2 + 10):
            problem = self.filer.file(findings(2, 3, 4))
        self.assertIn("could not be written", problem)
        self.assertEqual(self.path.read_bytes(), before)
        self.assertEqual(self.filer.file(findings(4, 5)), "")
        self.assertEqual(self.filed(), [1, 2, 3, 4, 5])

    def test_a_short_write_is_finished(self):
        write = os.write
        with mock.patch("os.write") as short:
            short.side_effect = lambda to, data: write(to, data[:100])
            self.filer.file(findings(1, 2))
        self.assertGreater(short.call_count, 2)
        self.assertEqual(self.filed(), [1, 2])

    def test_with_no_lock_it_appends_and_says_so_once(self):
        with no_locks(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.filer.file(findings(1))
            self.filer.file(findings(2))
        self.assertEqual((self.filed(), len(caught)), ([1, 2], 1))
        self.assertRegex(str(caught[0].message), "findings cannot be locked.*No locks")

    def test_with_no_lock_nothing_is_cut_off(self):
        write = os.write

        def another_writer_is_first(to, data):
            with mock.patch("os.write", write):
                _filing.Filer().file(findings(1))
            raise OSError(errno.ENOSPC, "No space")

        with no_locks(), self.assertWarnsRegex(UserWarning, "cannot be locked"):
            with mock.patch("os.write", another_writer_is_first):
                self.assertIn("No space", self.filer.file(findings(2)))
            self.filer.file({})
        self.assertEqual(self.filed(), [1, 2])

    def test_ctrl_c_while_waiting_for_the_lock(self):
        with mock.patch("fcntl.flock", side_effect=KeyboardInterrupt):
            self.assertRaises(KeyboardInterrupt, self.filer.file, findings(1))
        self.filer.file(findings(1))
        self.assertEqual(self.filed(), [1])

    def test_a_copy_of_the_descriptor_does_not_keep_the_lock(self):
        """A child that another thread forks during the write has such a copy."""
        write = os.write

        def copy_and_write(to, data):
            self.addCleanup(os.close, os.dup(to))
            self.assertFalse(is_free())
            return write(to, data)

        def is_free():
            with open(self.path) as file, contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            return False

        with mock.patch("os.write", side_effect=copy_and_write) as copied:
            self.filer.file(findings(1))
        copied.assert_called_once()
        self.assertTrue(is_free())

    def test_the_last_try_is_at_exit_and_not_in_a_child(self):
        self.path.mkdir()
        done = run_python(
            f"""
            import os, sys, torch
            sys.path.append({os.path.dirname(os.path.abspath(__file__))!r})
            from graph_liveness_findings import finding, graph
            from torch.cuda.graph_liveness import set_report_file
            from torch.cuda.graph_liveness.tools import _filing, _origin

            set_report_file({str(self.path)!r})
            assert _filing.Filer().file({{1: finding(pid=1)}})
            os.rmdir({str(self.path)!r})
            if os.fork():
                os.wait()
            """
        )
        self.assertEqual((done.returncode, self.filed()), (0, [1]), done.stderr)

    def test_a_last_try_that_fails_says_so(self):
        self.path.mkdir()
        self.filer.file(findings(1))
        with self.assertWarnsRegex(UserWarning, "never filed.\n.*Is a directory"):
            _filing._catch_up()


class TestStamp(TestCase):
    def stamp(self, **environment):
        with mock.patch.dict(os.environ, environment, clear=True):
            return _origin.stamp(finding(graph=graph()))

    def test_process(self):
        stamped = self.stamp()
        self.assertEqual(
            (stamped.host, stamped.graph.number), (socket.gethostname(), 3)
        )
        self.assertRegex(stamped.time, r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$")

    def test_run(self):
        for elastic, slurm, run in (
            ("job", "17", "job"),
            ("none", "17", "17"),
            ("none", "", f"torchrun-{os.getppid()}"),
        ):
            stamped = self.stamp(TORCHELASTIC_RUN_ID=elastic, SLURM_JOB_ID=slurm)
            self.assertEqual(stamped.run, run)
        self.assertRegex(self.stamp().run, "^[0-9a-f]{8}$")
        self.assertEqual(self.stamp().run, self.stamp().run)


if __name__ == "__main__":
    run_tests()
