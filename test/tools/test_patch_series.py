# Owner(s): ["module: cuda graphs"]

import contextlib
import io
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


TOOLS = Path(__file__).resolve().parents[2] / "tools"
sys.path.insert(0, str(TOOLS))

from patch_series.__main__ import main  # noqa: E402


CPP, HEADER, PY = (
    "aten/src/ATen/Graph.cpp",
    "aten/src/ATen/Graph.h",
    "torch/cuda/graphs.py",
)
NEW, NEW_TEST = "c10/live/index.h", "test/test_zero.py"
TRAILERS = "Forwarded: no\nDrop-when: upstream has it\n"


def numbered(word):
    return "".join(f"{word} {number}\n" for number in range(1, 31))


def hunk(path, word, line, new):
    return (
        f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n"
        f"@@ -{line},2 +{line},3 @@\n {word} {line}\n+{new}\n {word} {line + 1}\n"
    )


def mail(subject, adds, diff):
    return (
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001\nFrom: Zoë <zoe@example.invalid>\n"
        f"Date: Tue, 2 Jan 2024 03:04:05 +0000\nSubject: [PATCH] {subject}\n\nA reason.\n\n{TRAILERS}{adds}---\n{diff}"
    )


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text.encode())


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def snapshot(root, times=False):
    return {
        str(file.relative_to(root)): file.is_file()
        and (file.read_bytes(), file.stat().st_mode, times and file.stat().st_mtime_ns)
        for file in root.rglob("*")
        if ".git" not in file.parts
    }


def git(root, *args):
    identity = ["-c", "user.name=Tester", "-c", "user.email=tester@example.invalid"]
    return subprocess.run(
        ["git", "-C", root, *identity, *args],
        check=True,
        capture_output=True,
        text=True,
    ).stdout


class SeriesTestCase(TestCase):
    def setUp(self):
        super().setUp()
        self.top = Path(tempfile.mkdtemp(suffix=" with spaces"))
        self.addCleanup(shutil.rmtree, self.top)
        self.repo, self.tree = self.top / "repo", self.top / "py torch"
        self.patches = self.repo / "patches/2.6.0"
        base = {
            CPP: numbered("cpp"),
            HEADER: numbered("h"),
            PY: numbered("py"),
            "c10/util.h": "util\n",
        }
        write(self.tree, {"version.txt": "2.6.0a0\n", **base})
        write(
            self.repo,
            {
                NEW: "index\n",
                NEW_TEST: "test\n",
                PY: "the add-on's twin\n",
                "torch/cuda/_report.py": "report\n",
                "torch/cuda/__pycache__/_report.pyc": "",
                "patches/2.6.0/series": "# In order.\ncore.patch\nhook.patch\n\nzero.patch\n",
                "patches/2.6.0/core.patch": mail(
                    "Add the core", "Adds: c10/live/*\n", ""
                ),
                "patches/2.6.0/hook.patch": mail(
                    "Hook in",
                    "Needs: core\nAdds: torch/cuda/**\n",
                    hunk(CPP, "cpp", 5, "hook")
                    + hunk(HEADER, "h", 5, "declare")
                    + hunk(PY, "py", 5, "wrap"),
                ),
                "patches/2.6.0/zero.patch": mail(
                    "Guard", f"Adds: {NEW_TEST}\n", hunk(CPP, "cpp", 20, "guard")
                ),
                "patches/2.11.0/series": "../2.6.0/core.patch\n../2.6.0/hook.patch\n",
            },
        )

    def tool(self, *args, status=0):
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            result = main(["--repo", str(self.repo), *map(str, args)])
        self.assertEqual(result, status, output.getvalue())
        return output.getvalue()

    def apply(self, *args):
        return self.tool("apply", self.tree, *args)

    def text(self, path):
        return (self.tree / path).read_bytes().decode()

    @contextlib.contextmanager
    def assertUntouched(self, root):
        before = snapshot(root, times=True)
        yield
        self.assertTrue(snapshot(root, times=True) == before, f"{root} changed")

    def assertRefused(self, cause, *args):
        with self.assertUntouched(self.top):
            self.assertIn(cause, self.tool(*args, status=1))

    def commit_all(self, root, message="Base"):
        git(root, "init", "-q")
        git(root, "add", "--all")
        git(root, "commit", "-q", "--allow-empty", "-m", message)

    def wheel(self, version="2.11.0", **replace):
        files = {
            "torch/version.py": f"__version__ = '{version}+cu130'\n",
            "torch/include/ATen/Graph.h": "guard\n" + numbered("h"),
            PY: replace.get("py", numbered("py")),
        }
        if "library" in replace:
            files["torch/lib/libtorch_cpu.so"] = replace["library"]
        location = self.top / f"torch-{version}-py3-none-any.whl"
        with zipfile.ZipFile(location, "w") as archive:
            for path, text in files.items():
                archive.writestr(path, text)
        return location


class TestApply(SeriesTestCase):
    @parametrize("kind", ["tarball", "git", "inside_git", "crlf"])
    def test_apply_and_revert(self, kind):
        end = "\r\n" if kind == "crlf" else "\n"
        if kind == "crlf":
            write(
                self.tree,
                {
                    "version.txt": "\ufeff2.6.0\r\n",
                    CPP: numbered("cpp").replace("\n", end),
                },
            )
        elif kind != "tarball":
            self.commit_all(self.tree if kind == "git" else self.top)
        (self.tree / PY).chmod(0o750)
        before = snapshot(self.tree)
        self.apply()
        expected = (
            numbered("cpp")
            .replace("cpp 6\n", "hook\ncpp 6\n")
            .replace("cpp 21\n", "guard\ncpp 21\n")
        )
        self.assertEqual(self.text(CPP), expected.replace("\n", end))
        self.assertEqual(
            self.text(PY), numbered("py").replace("py 6\n", "wrap\npy 6\n")
        )
        self.assertEqual(self.text(NEW), "index\n")
        self.assertEqual(
            sorted(os.listdir(self.tree / "torch/cuda")), ["_report.py", "graphs.py"]
        )
        if kind == "git":
            self.assertNotIn("graph-liveness", git(self.tree, "status", "--short"))
        self.apply("--revert")
        self.assertTrue(snapshot(self.tree) == before)

    def test_idle_runs_write_nothing(self):
        with self.assertUntouched(self.tree):
            self.assertIn(NEW, self.apply("--check"))
            self.apply("--revert")
        self.apply()
        with self.assertUntouched(self.tree):
            self.assertIn("up to date", self.apply())
            self.assertIn(f"remove {NEW}", self.apply("--check", "--revert"))

    def test_follows_changes_to_the_series(self):
        before = snapshot(self.tree)
        self.apply()
        time = (self.tree / HEADER).stat().st_mtime_ns
        edit(self.patches / "hook.patch", "+hook", "+better")
        (self.repo / NEW).rename(self.repo / "c10/live/other.h")
        write(self.repo, {NEW_TEST: "new test\n"})
        self.apply()
        self.assertIn("cpp 5\nbetter\ncpp 6\n", self.text(CPP))
        self.assertEqual(os.listdir(self.tree / "c10/live"), ["other.h"])
        self.assertEqual(self.text(NEW_TEST), "new test\n")
        self.assertEqual((self.tree / HEADER).stat().st_mtime_ns, time)
        shutil.rmtree(self.repo / "patches")
        self.apply("--revert")
        self.assertTrue(snapshot(self.tree) == before)

    def test_only(self):
        self.apply("--only", "zero.patch")
        self.assertEqual(
            self.text(CPP), numbered("cpp").replace("cpp 21\n", "guard\ncpp 21\n")
        )
        self.apply("--only", "hook")
        self.assertIn("guard", self.text(CPP))
        self.apply("--only", "zero", "--revert")
        self.assertEqual(
            self.text(CPP), numbered("cpp").replace("cpp 6\n", "hook\ncpp 6\n")
        )
        self.assertFalse((self.tree / "test").exists())
        self.assertRefused(
            "It has: core, hook, zero", "apply", self.tree, "--only", "typo"
        )

    def test_only_follows_needs(self):
        self.assertIn("2.6.0: core, hook\n", self.apply("--only", "hook"))
        self.assertEqual(self.text(NEW), "index\n")
        revert = "apply", self.tree, "--revert", "--only", "core"
        self.assertRefused("these patches need core: hook.", *revert)
        self.tool(*revert, "--only", "hook")
        self.assertEqual(self.text(CPP), numbered("cpp"))
        self.assertFalse((self.tree / NEW).exists())

    @parametrize("update", [False, True])
    def test_tree_of_the_first_release(self, update):
        before = snapshot(self.tree)
        fresh = shutil.copytree(self.tree, self.top / "fresh")
        written = {
            CPP: numbered("cpp").replace("cpp 9\n", "cpp 9\nold hook\n"),
            "c10/old/index.h": "old index\n",
        }
        record = {
            "folders": ["c10/old"],
            "original": {CPP: numbered("cpp")},
            "patches": ["core", "hook"],
            "written": written,
        }
        notes = {".gitignore": "*\n", "applied.json": json.dumps(record)}
        write(self.tree / ".graph-liveness", notes)
        write(self.tree, written)
        if update:
            self.apply()
            self.tool("apply", fresh)
            self.assertEqual(self.text(CPP), (fresh / CPP).read_text())
            self.assertEqual(set(snapshot(self.tree)), set(snapshot(fresh)))
        self.apply("--revert")
        self.assertTrue(snapshot(self.tree) == before)

    def test_leaves_lookalike_of_a_hunk_alone(self):
        text = numbered("cpp") + "cpp 20\nguard\ncpp 21\nend\n"
        write(self.tree, {CPP: text})
        self.apply("--only", "zero")
        self.assertEqual(self.text(CPP), text.replace("cpp 21\n", "guard\ncpp 21\n", 1))

    def test_series_follows_the_version(self):
        write(self.tree, {"version.txt": "2.11.1"})
        self.assertIn("series 2.11.0", self.apply())
        self.assertNotIn("guard", self.text(CPP))

    @parametrize(
        "path, text, cause",
        [
            (
                "version.txt",
                "2.1.0",
                "no series for PyTorch 2.1.0, only for: 2.6.0, 2.11.0",
            ),
            ("version.txt", "", "not a version"),
            (
                CPP,
                numbered("cpp").replace("cpp 21", "cpp  21"),
                f"zero does not apply to {CPP}",
            ),
            (CPP, "moved\n" + numbered("cpp") * 2, "fits at each of the lines [6, 36]"),
            (NEW_TEST, "mine\n", "a different file"),
            (".graph-liveness/applied.json", "[]", "damaged"),
        ],
        name_fn=lambda path, text, cause: (
            cause.split()[-1].strip("]").replace("/", "_").replace(".", "_")
        ),
    )
    def test_refuses_tree(self, path, text, cause):
        write(self.tree, {path: text})
        self.assertRefused(cause, "apply", self.tree)

    def test_refuses_what_is_no_tree(self):
        self.assertRefused("not a PyTorch source tree", "apply", self.repo)
        self.assertRefused("not a folder", "apply", self.top / "typo")
        (self.tree / "test").symlink_to(self.repo / "patches")
        self.assertRefused("symbolic link", "apply", self.tree)
        (self.tree / HEADER).unlink()
        self.assertRefused("the file is missing", "apply", self.tree)

    def test_refuses_broken_patches(self):
        good = (self.patches / "zero.patch").read_text()
        for old, new, cause in [
            ("Drop-when:", "Drop:", "no Drop-when:"),
            ("A reason.", "", "gives no reason"),
            (NEW_TEST, "test/typo*", "matches no file"),
            (NEW_TEST, "../*", "not a path inside"),
            ("diff --git", "diff", 'no "diff --git" line'),
            ("+20,3", "+20,9", "git cannot apply"),
            ("Adds:", "Needs: typo\nAdds:", "typo, which is no patch"),
        ]:
            write(self.patches, {"zero.patch": good.replace(old, new)})
            self.assertRefused(cause, "apply", self.tree)

    @parametrize(
        "error", [OSError, KeyboardInterrupt], name_fn=lambda error: error.__name__
    )
    @parametrize("applied", [False, True])
    def test_failure_midway_rolls_back(self, error, applied):
        if applied:
            self.apply()
        real = os.replace

        def replace(source, target):
            if target == self.tree / PY and source.suffix == ".new":
                self.assertEqual("hook" in self.text(CPP), not applied)
                raise error
            real(source, target)

        with self.assertUntouched(self.tree), mock.patch("os.replace", replace):
            self.tool(
                "apply",
                self.tree,
                *["--revert"] * applied,
                status=1 if error is OSError else 130,
            )

    def test_keeps_edits_beside_the_hunks(self):
        self.apply()
        edit(self.tree / CPP, "cpp 12\n", "mine\n")
        self.apply()
        self.apply("--revert")
        self.assertEqual(self.text(CPP), numbered("cpp").replace("cpp 12\n", "mine\n"))

    @parametrize(
        "path, word", [(CPP, "hook"), (NEW, "index")], name_fn=lambda path, word: word
    )
    def test_never_loses_edits_to_our_lines(self, path, word):
        self.apply()
        edit(self.tree / path, word, "mine")
        self.assertRefused(path, "apply", self.tree)
        self.assertRefused(path, "apply", self.tree, "--revert")

    def test_recovers_after_git_restores_files(self):
        self.commit_all(self.tree)
        self.apply()
        applied = snapshot(self.tree)
        git(self.tree, "checkout", ".")
        (self.tree / NEW).unlink()
        self.apply()
        self.assertTrue(snapshot(self.tree) == applied)


class TestSignals(SeriesTestCase):
    # Sends itself a signal just before its Nth change to a file of the tree.
    PROGRAM = """
import os, runpy, sys
number, left, tree = int(sys.argv.pop(1)), int(sys.argv.pop(1)), sys.argv[4]

def count(event, args):
    global left
    if event in ("os.rename", "os.remove") and str(args[0]).startswith(tree):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), number)

sys.addaudithook(count)
runpy.run_module("patch_series", run_name="__main__")
"""

    def signalled(self, number, change, tree, *options):
        command = [sys.executable, "-S", "-c", self.PROGRAM, str(number), str(change)]
        return subprocess.run(
            [*command, "--repo", self.repo, "apply", tree, *options],
            cwd=TOOLS,
            stdout=subprocess.DEVNULL,
            # A shell's background jobs ignore Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ).returncode

    @parametrize("name", ["SIGINT", "SIGTERM"])
    def test_request_to_end_leaves_a_whole_tree(self, name):
        whole = shutil.copytree(self.tree, self.top / "whole")
        self.tool("apply", whole)
        self.assertEqual(self.signalled(int(signal.Signals[name]), 4, self.tree), 130)
        self.assertTrue(snapshot(self.tree) == snapshot(whole))

    @parametrize("killed", ["apply", "update", "revert"])
    def test_next_run_recovers_from_a_kill(self, killed):
        bare = snapshot(self.tree)
        if killed != "apply":
            self.apply()
            edit(self.patches / "hook.patch", "+hook", "+better")
            (self.repo / NEW).rename(self.repo / "c10/live/other.h")
            write(self.repo, {NEW_TEST: "new test\n"})
        whole = shutil.copytree(self.tree, self.top / "whole")
        self.tool("apply", whole)
        options = ["--revert"] * (killed == "revert")
        for change in itertools.count(1):
            tree = shutil.copytree(self.tree, self.top / f"killed {change}")
            status = self.signalled(int(signal.SIGKILL), change, tree, *options)
            if status == 0:
                break
            self.assertEqual(status, -signal.SIGKILL)
            undone = shutil.copytree(tree, self.top / f"undone {change}")
            self.tool("apply", tree)
            self.assertTrue(snapshot(tree) == snapshot(whole), change)
            self.tool("apply", undone, "--revert")
            self.assertTrue(snapshot(undone) == bare, change)
        self.assertGreater(change, 5)


class TestCommits(SeriesTestCase):
    def setUp(self):
        super().setUp()
        self.out = self.top / "out"

    def amend(self, path, old, new):
        edit(self.tree / path, old, new)
        git(self.tree, "commit", "-q", "--all", "--amend", "--no-edit")

    def imported(self):
        self.commit_all(self.tree)
        self.tool("import", self.tree)

    def test_export_equals_apply_and_round_trips(self):
        self.commit_all(self.tree)
        copy = shutil.copytree(self.tree, self.top / "copy")
        self.tool("apply", copy)
        with self.assertUntouched(copy):
            self.tool("export", copy, self.out)
        git(self.tree, "am", *sorted(self.out.iterdir()))
        shutil.rmtree(copy / ".graph-liveness")
        self.assertTrue(snapshot(self.tree) == snapshot(copy))
        self.assertEqual(
            git(self.tree, "log", "-3", "--format=%an: %s"),
            "Zoë: Guard\nZoë: Hook in\nZoë: Add the core\n",
        )
        with self.assertUntouched(self.top):
            self.tool("refresh", self.tree)
            self.assertIn("up to date", self.apply())

    def test_verify_after_import(self):
        self.imported()
        self.assertIn(
            f"ok         hook: {PY}", self.tool("verify", self.tree, "--base", "2.6")
        )

    def test_export_options(self):
        self.tool("export", self.tree, self.out, "--strip-trailers")
        text = (self.out / "0001-core.patch").read_text()
        self.assertIn("A reason.\n---", text)
        self.assertIn("+index", text)
        write(self.out, {"0004-old.patch": ""})
        self.assertRefused("0004-old.patch", "export", self.tree, self.out)

    def test_refresh_takes_edits(self):
        self.imported()
        self.amend(CPP, "guard", "check")
        self.amend(NEW, "index", "better")
        hook = (self.patches / "hook.patch").read_bytes()
        self.tool("refresh", self.tree)
        self.assertIn(
            "\n cpp 20\n+check\n cpp 21\n", (self.patches / "zero.patch").read_text()
        )
        self.assertNotIn(" cpp 22", (self.patches / "zero.patch").read_text())
        self.assertEqual((self.repo / NEW).read_text(), "better\n")
        self.assertEqual((self.patches / "hook.patch").read_bytes(), hook)
        self.tool("refresh", self.tree, "-U3")
        self.assertIn(" cpp 23\n", (self.patches / "zero.patch").read_text())

    def test_refresh_keeps_newer_sources(self):
        self.imported()
        write(self.repo, {NEW: "newer\n"})
        with self.assertUntouched(self.repo):
            self.assertIn(f"Kept {NEW}", self.tool("refresh", self.tree))

    def test_refresh_writes_a_first_series(self):
        shutil.rmtree(self.repo / "patches")
        write(self.tree, {CPP: "one\n}\n\ntwo\n}\n\nthree\nfour\nfive\n"})
        self.commit_all(self.tree)
        edit(self.tree / CPP, "two\n}\n", "two\n}\nhook\n")
        self.commit_all(
            self.tree, f"Graph: hook in\n\nWhy.\n\n{TRAILERS}Adds: c10/live/*"
        )
        self.tool("refresh", self.tree, "-U1")
        self.assertEqual((self.patches / "series").read_text(), "graph-hook-in.patch\n")
        # One line of context would fit after either brace.
        self.assertTrue(
            (self.patches / "graph-hook-in.patch")
            .read_text()
            .endswith("\n two\n }\n+hook\n \n three\n")
        )
        git(self.tree, "reset", "-q", "--hard", "HEAD^")
        self.apply()
        self.assertIn("two\n}\nhook\n", self.text(CPP))
        self.assertEqual(self.text(NEW), "index\n")

    def test_one_sided_hunks_outlive_a_change_to_the_next_line(self):
        shutil.rmtree(self.repo / "patches")
        self.commit_all(self.tree)
        edit(self.tree / CPP, "cpp 5\n", "cpp 5\nhook\n")
        edit(self.tree / CPP, "cpp 20\n", "")
        self.commit_all(self.tree, f"Hook in\n\nWhy.\n\n{TRAILERS}")
        self.tool("refresh", self.tree, "-U0")
        git(self.tree, "reset", "-q", "--hard", "HEAD^")
        later = "moved\n" + numbered("cpp").replace("cpp 6\n", "changed\n")
        write(self.tree, {CPP: later + "cpp 5\n"})
        self.assertRefused("fits at each of the lines", "apply", self.tree)
        write(self.tree, {CPP: later})
        self.apply()
        self.assertEqual(
            self.text(CPP),
            later.replace("cpp 5\n", "cpp 5\nhook\n").replace("cpp 20\n", ""),
        )
        self.apply("--revert")
        self.assertEqual(self.text(CPP), later)

    def test_refresh_removes_only_unshared_patches(self):
        self.imported()
        git(self.tree, "reset", "-q", "--hard", "HEAD~2")
        self.assertIn("2.11.0 still lists hook.patch", self.tool("refresh", self.tree))
        self.assertEqual(
            sorted(os.listdir(self.patches)), ["core.patch", "hook.patch", "series"]
        )

    def test_refresh_refusals(self):
        self.assertRefused("not the top of a git checkout", "refresh", self.tree)
        self.commit_all(self.tree)
        self.assertRefused("no series to read", "refresh", self.tree)
        self.tool("import", self.tree)
        self.assertRefused("commits already", "import", self.tree)
        edit(self.tree / CPP, "guard", "check")
        self.assertRefused("not committed", "refresh", self.tree)
        write(self.tree, {"c10/stray.h": "stray\n"})
        self.commit_all(self.tree, "Fix")
        self.assertRefused('"Fix" has no Forwarded:', "refresh", self.tree)
        git(self.tree, "commit", "-q", "--amend", "-m", f"Fix\n\nWhy.\n\n{TRAILERS}")
        self.assertRefused("c10/stray.h", "refresh", self.tree)

    def test_refresh_refuses_an_unfinished_rebase(self):
        self.imported()
        with self.assertRaises(subprocess.CalledProcessError):
            git(self.tree, "rebase", "--exec", "false", "HEAD~3")
        self.assertRefused("in the middle of a rebase", "refresh", self.tree)
        git(self.tree, "rebase", "--abort")
        self.assertIn("(unchanged)", self.tool("refresh", self.tree))

    def test_shared_patch_stays_shared_when_its_lines_move(self):
        self.tool("scaffold", self.tree, self.out, "--wheel", self.wheel())
        self.tool("import", self.out)
        self.assertTrue((self.out / HEADER).read_text().startswith("guard\n"))
        with self.assertUntouched(self.repo):
            self.assertIn("Series 2.11.0", self.tool("refresh", self.out, "-U2"))

    def test_rebase_onto_a_new_release(self):
        wheel = self.wheel("2.20.0", py=numbered("new"))
        self.tool("scaffold", self.tree, self.out, "--wheel", wheel)
        self.tree = self.out
        self.assertIn(f"{PY}.hook.rej", self.tool("import", self.tree, status=1))
        self.assertIn("+wrap", self.text(f"{PY}.hook.rej"))
        self.assertRefused("would lose the hunks", "refresh", self.tree)
        (self.tree / f"{PY}.hook.rej").unlink()
        self.amend(PY, "new 9\n", "new 9\nwrap\n")
        with self.assertUntouched(self.patches):
            self.tool("refresh", self.tree)
        self.assertEqual(
            (self.repo / "patches/2.20.0/series").read_text(),
            "../2.6.0/core.patch\nhook.patch\n",
        )
        self.assertIn(
            f"ok         hook: {PY}", self.tool("verify", wheel, "--base", "2.20")
        )


class TestGroups(SeriesTestCase):
    """The core overlaps the names that the first releases gave to `--only`."""

    RELEASED = ["zero-tensor-copy", "liveness-tracker", "cudagraph-hooks", "python-api"]
    STACK = {
        "backport": "",
        "zero-tensor-copy": "",
        "table": "Part-of: core-checker core liveness-tracker\nNeeds: backport\n",
        "log": "Part-of: core-checker\n",
        "hooks": "Part-of: cudagraph-hooks core\nNeeds: core-checker\n",
        "python-api": "Part-of: core-python core python-api\nNeeds: cudagraph-hooks\n",
        "strict": "Part-of: strict python-api\nNeeds: core\n",
        "tools": "Part-of: tools python-api\nNeeds: core\n",
    }
    TRACKER = ["backport", "table", "log"]
    CORE = [*TRACKER, "hooks", "python-api"]
    MEANINGS = {
        "zero-tensor-copy": ["zero-tensor-copy"],
        "liveness-tracker": TRACKER,
        "log": TRACKER,
        "cudagraph-hooks": [*TRACKER, "hooks"],
        "core": CORE,
        "tools": [*CORE, "tools"],
        "python-api": [*CORE, "strict", "tools"],
    }

    def setUp(self):
        super().setUp()
        self.bare = snapshot(self.tree)
        shutil.rmtree(self.repo)
        for number, (name, trailers) in enumerate(self.STACK.items(), 1):
            write(self.repo, {f"c10/live/{name}.h": f"{name}\n"})
            trailers += f"Adds: c10/live/{name}.h\n"
            diff = hunk(CPP, "cpp", 3 * number, f"call {name}")
            write(self.patches, {f"{name}.patch": mail(name, trailers, diff)})
        write(self.patches, {"series": "".join(f"{it}.patch\n" for it in self.STACK)})

    def assertHas(self, patches):
        self.assertEqual(re.findall("call (.*)", self.text(CPP)), patches)
        added = {file.stem for file in self.tree.glob("c10/*/*")}
        self.assertEqual(added, set(patches))

    def patch_as_released(self, names):
        written = {CPP: "call old\n" + numbered("cpp"), "c10/old/old.h": "old\n"}
        record = {
            "folders": ["c10/old"],
            "original": {CPP: numbered("cpp")},
            "patches": names,
            "written": written,
        }
        notes = {".gitignore": "*\n", "applied.json": json.dumps(record)}
        write(self.tree / ".graph-liveness", notes)
        write(self.tree, written)

    def test_apply_adds_what_the_name_means(self):
        for name, patches in self.MEANINGS.items():
            self.apply("--only", name)
            self.assertHas(patches)
            self.apply("--revert")
            self.assertTrue(snapshot(self.tree) == self.bare)

    def test_export_writes_what_the_name_means(self):
        self.commit_all(self.tree)
        patched = shutil.copytree(self.tree, self.top / "patched")
        self.tool("import", patched)
        out = self.top / "out"
        self.assertRefused("no patch typo", "export", patched, out, "--only", "typo")
        self.tool("export", patched, out, "--only", "core")
        git(self.tree, "am", *sorted(out.iterdir()))
        self.assertHas(self.CORE)

    def test_the_core_does_not_grow_at_a_later_run(self):
        self.apply("--only", "core")
        self.apply("--only", "zero-tensor-copy")
        self.apply("--only", "zero-tensor-copy", "--revert")
        self.assertHas(self.CORE)
        self.apply("--only", "core", "--revert")
        self.assertHas(["backport"])

    def test_revert_of_a_layer_or_a_group(self):
        self.apply("--only", "python-api")
        revert = "apply", self.tree, "--revert", "--only"
        self.assertRefused(": strict, tools. Revert them too", *revert, "core")
        self.tool(*revert, "strict")
        self.apply("--only", "core")
        self.assertHas([*self.CORE, "tools"])
        self.tool(*revert, "python-api")
        self.assertHas([*self.TRACKER, "hooks"])

    def test_a_released_tree_keeps_what_it_had(self):
        for count, options, patches in (
            (4, ["--only", "core"], list(self.STACK)),
            (4, ["--only", "python-api", "--revert"], list(self.STACK)[:5]),
            (2, ["--only", "zero-tensor-copy"], list(self.STACK)[:4]),
            (1, [], list(self.STACK)),
            (4, ["--revert"], []),
        ):
            self.patch_as_released(self.RELEASED[:count])
            self.apply(*options)
            self.assertHas(patches)
            self.apply("--revert")
            self.assertTrue(snapshot(self.tree) == self.bare)

    def test_a_forgotten_name_is_not_dropped_in_silence(self):
        self.patch_as_released(["forgotten"])
        self.assertRefused("has forgotten", "apply", self.tree, "--only", "core")
        self.apply()
        self.assertHas(list(self.STACK))

    def test_a_name_has_one_meaning(self):
        edit(self.patches / "python-api.patch", "core-python core", "python-api core")
        self.assertRefused("python-api is both a feature and a", "apply", self.tree)


@instantiate_parametrized_tests
class TestUsersSettings(SeriesTestCase):
    SETTINGS = {
        "apply.whitespace": "error",
        "commit.gpgSign": "true",
        "core.autocrlf": "input",
        "core.safecrlf": "true",
        "diff.indentHeuristic": "false",
        "diff.noprefix": "true",
        "diff.suppressBlankEmpty": "true",
        "diff.odd.xfuncname": "^cpp 2$",
        "filter.odd.clean": "sed s/index/INDEX/",
        "format.subjectPrefix": "MINE",
        "gpg.program": "false",
        "i18n.commitEncoding": "ISO-8859-1",
        "i18n.logOutputEncoding": "UTF-16",
    }

    def set_up_git(self, where):
        """Writes the settings, and returns the variables that make git read them."""
        folder = self.top / where
        attributes = "*.cpp diff=odd\n*.py -diff\nindex.h filter=odd\n"
        hook = '#!/bin/sh\necho "Change-Id: 1" >>"$1"\n'
        write(folder, {"attributes": attributes, "prepare-commit-msg": hook})
        (folder / "prepare-commit-msg").chmod(0o755)
        settings = self.SETTINGS | {
            "core.attributesFile": str(folder / "attributes"),
            "core.hooksPath": str(folder),
        }
        for key, value in settings.items():
            git(folder, "config", "--file", ".gitconfig", key, value)
        environment = {"GIT_CONFIG_COUNT": str(len(settings)), "GIT_DIFF_OPTS": "-u9"}
        for number, (key, value) in enumerate(settings.items()):
            environment[f"GIT_CONFIG_KEY_{number}"] = key
            environment[f"GIT_CONFIG_VALUE_{number}"] = value
        return {
            "system": {"GIT_CONFIG_SYSTEM": str(folder / ".gitconfig")},
            "global": {"HOME": str(folder)},
            "environment": environment,
        }.get(where, {})

    def round_trip(self, where):
        """Returns all that the commands made."""
        work = self.top / f"work {where}"
        repo, checkout = shutil.copytree(self.repo, work / "repo"), work / "checkout"
        with (
            mock.patch.dict(os.environ, self.set_up_git(where)),
            mock.patch.object(self, "repo", repo),
        ):
            self.tool("scaffold", self.tree, checkout)
            if where == "repository":
                git(checkout, "config", "include.path", self.top / where / ".gitconfig")
            self.tool("import", checkout)
            self.tool("refresh", checkout, "-U0")
            self.tool("export", self.tree, work / "out")
        trees = git(checkout, "log", "--encoding=UTF-8", "--format=%T %B")
        return trees, snapshot(repo), snapshot(work / "out")

    @parametrize("where", ["system", "global", "repository", "environment"])
    def test_none_changes_a_result(self, where):
        write(self.tree, {"c10/dos.h": "dos\r\n"})
        edit(self.tree / CPP, "cpp 6\n", "\n")
        edit(self.patches / "hook.patch", " cpp 6\n", " \n")
        self.assertEqual(self.round_trip(where), self.round_trip("nowhere"))

    def test_a_checkout_keeps_its_line_ends(self):
        self.commit_all(self.tree)
        checkout = self.top / "checkout"
        git(self.top, "clone", "-c", "core.autocrlf=true", self.tree, checkout)
        self.tool("import", checkout)
        self.assertIn(b"cpp 5\r\nhook\r\n", (checkout / CPP).read_bytes())
        self.assertEqual(git(checkout, "status", "--porcelain"), "")
        self.assertIn("(unchanged)", self.tool("refresh", checkout))

    def test_a_repository_around_the_temporary_folder(self):
        # Git's list of folders not to look above cannot hold a colon.
        outer = self.top / "a:b"
        outer.mkdir()
        git(outer, "init", "-q")
        git(outer, "config", "mailinfo.scissors", "nonsense")
        with mock.patch.object(tempfile, "tempdir", str(outer)):
            self.apply()
        self.assertIn("hook", self.text(CPP))


class TestVerify(SeriesTestCase):
    @parametrize("installed", [False, True])
    def test_says_what_it_checked(self, installed):
        wheel = self.wheel()
        if installed:
            shutil.unpack_archive(wheel, self.top / "site", "zip")
            wheel = self.top / "site/torch"
        self.apply()
        with self.assertUntouched(self.top):
            on_source, on_wheel = self.tool("verify", self.tree, wheel).split(
                "Series 2.11.0"
            )
        self.assertIn(f"ok         zero: {CPP}", on_source)
        self.assertIn(f"unchecked  hook: {CPP}", on_wheel)
        self.assertIn(f"ok         hook: {HEADER}", on_wheel)

    def test_fails_on_changed_context(self):
        wheel = self.wheel(py=numbered("py").replace("py 6", "py six"))
        self.assertRefused(
            f"FAILED     hook does not apply to {PY}", "verify", self.tree, wheel
        )

    def verify_context(self, line, library, *options, status=0):
        diff = f"diff --git a/{CPP} b/{CPP}\n--- a/{CPP}\n+++ b/{CPP}\n"
        diff += f"@@ -5 +5,2 @@\n {line}\n" if line else "@@ -0,0 +1 @@\n"
        write(self.patches, {"hook.patch": mail("Hook in", "", f"{diff}+hook\n")})
        wheel = self.wheel(library=library)
        return self.tool("verify", wheel, "--base", "2.11", *options, status=status)

    @parametrize(
        "line, trace, other",
        [
            (
                '  "To capture a new graph, create a new instance.");',
                "Owned. To capture a new graph, create a new instance.\0",
                "Owned. To capture a new graph, call reset() or create a new instance.\0",
            ),
            ('  check(graph, "Invalid");', "Invalid\0", "Invalid capture\0"),
            (
                "  TORCH_INTERNAL_ASSERT(id > 0);",
                "id > 0 INTERNAL ASSERT FAILED",
                "id > 1 INTERNAL ASSERT FAILED",
            ),
            ("void Graph::reset() {", "_ZN2at5Graph5resetEv", "_ZN2at5Graph5resetEb"),
        ],
        name_fn=lambda line, trace, other: re.sub(r"\W", "", line)[:12],
    )
    def test_library_confirms_or_contradicts_a_line(self, line, trace, other):
        self.assertIn(
            f"confirmed  hook: {CPP}", self.verify_context(line, trace, "--strict")
        )
        self.assertIn(
            f"FAILED     hook does not apply to {CPP}",
            self.verify_context(line, other, status=1),
        )

    def test_strict_wants_every_line_confirmed(self):
        said = f"hook: {CPP} has lines that leave no trace"
        self.assertIn(f"unchecked  {said}", self.verify_context("run();", "run"))
        self.assertIn(
            f"FAILED     {said}",
            self.verify_context("run();", "run", "--strict", status=1),
        )

    def test_a_free_function_need_not_have_a_symbol(self):
        line = "void helper() {"
        self.assertIn("confirmed", self.verify_context(line, "_Z6helperv", "--strict"))
        self.assertIn(f"unchecked  hook: {CPP}", self.verify_context(line, ""))
        self.verify_context(line, "", "--strict", status=1)

    def test_hunk_at_the_top_needs_no_context(self):
        self.assertIn("needs no context", self.verify_context("", "", "--strict"))
        self.commit_all(self.tree)
        self.tool("import", self.tree)
        self.assertTrue(self.text(CPP).startswith("hook\ncpp 1\n"))
        with self.assertUntouched(self.top):
            self.assertIn("up to date", self.apply())
            self.assertIn("(unchanged)", self.tool("refresh", self.tree))

    def test_refuses_a_source_of_another_base(self):
        self.assertRefused(
            "which --base leaves out", "verify", self.tree, "--base", "2.11"
        )

    def test_downloads_a_missing_base(self):
        cache = self.top / "cache"
        real = subprocess.run

        def run(command, **options):
            if "pip" not in command:
                return real(command, **options)
            wanted = "torch==2.11.0,!=2.11.0+cpu"
            self.assertEqual(command[-3:], ["--dest", str(cache), wanted])
            return [shutil.copy(wheel, cache) for wheel in self.top.glob("*.whl")]

        cache.mkdir()
        with mock.patch("subprocess.run", run):
            self.assertRefused(
                "could not get torch 2.11.0", "verify", self.tree, "--cache", cache
            )
            self.wheel()
            self.assertIn(
                "Downloading", self.tool("verify", self.tree, "--cache", cache)
            )
            self.assertNotIn(
                "Downloading", self.tool("verify", self.tree, "--cache", cache)
            )


class TestSourceBuild(SeriesTestCase):
    BACKEND = """
import os, pathlib, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    version = os.environ["PYTORCH_BUILD_VERSION"]
    name, info = f"torch-{version}-py3-none-any.whl", f"torch-{version}.dist-info"
    with zipfile.ZipFile(os.path.join(folder, name), "w") as wheel:
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\\nName: torch\\nVersion: {version}\\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\n")
        wheel.writestr("seen", os.environ["USE_FOO"] + pathlib.Path("c10/live/index.h").read_text())
    return name
"""

    def lacking(self, *args, user=0):
        """The errors of a run that finds only the shell's basic tools."""
        folder = Path(tempfile.mkdtemp(dir=self.top))
        for tool in ("bash", "dirname", "head", "realpath", "sort"):
            (folder / tool).symlink_to(shutil.which(tool))
        for tool, script in {"id": f"echo {user}", "unshare": "exit 1"}.items():
            write(folder, {tool: f"#!/bin/sh\n{script}\n"})
            (folder / tool).chmod(0o755)
        with self.assertUntouched(self.top):
            done = subprocess.run(
                [TOOLS / "source_build.sh", *args],
                env={"PATH": folder, "SOURCE_BUILD_DIR": self.top / "source"},
                capture_output=True,
                text=True,
            )
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, r"\A(error: .*\n)+\Z")
        return done.stderr

    def test_names_all_that_the_debian_build_lacks(self):
        errors = self.lacking()
        tools = "python3 git flock apt-get dpkg-source debootstrap mount chroot"
        for tool in tools.split():
            self.assertEqual(errors.count(f"error: {tool} is missing"), 1, errors)
        self.assertIn("no Debian mirror", errors)
        self.assertIn("may not mount", errors)
        self.assertRegex(self.lacking(user=1000), "(?s)debootstrap.*run it as root")

    def test_a_resumed_build_needs_nothing_to_download_with(self):
        write(self.top / "source", {"pristine/version.txt": "", "root/.ready-cpu": ""})
        errors = self.lacking()
        self.assertIn("git is missing", errors)
        self.assertNotRegex(errors, "apt-get is|mirror|dpkg-source|debootstrap")

    def test_names_all_that_a_build_of_your_tree_lacks(self):
        self.assertRegex(
            self.lacking(self.top / "nowhere"),
            r"(?s)not a folder.*python3 is missing.*git is.*no pip.*c\+\+ is missing",
        )

    @parametrize("only", [[], ["--only", "hook"]])
    def test_own_tree(self, only):
        shutil.copytree(TOOLS, self.repo / "tools")
        version = "torch/cuda/graph_liveness/_version.py"
        text = (TOOLS.parent / version).read_text()
        write(self.repo, {version: re.sub('".*"', '"7.8.9"', text)})
        project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        write(self.tree, {"pyproject.toml": project, "backend.py": self.BACKEND})
        env = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("PYTORCH_BUILD")
        }
        env.update(
            PYTHON=sys.executable,
            USE_FOO="on ",
            PIP_NO_INDEX="1",
            PIP_DISABLE_PIP_VERSION_CHECK="1",
        )
        subprocess.run(
            [self.repo / "tools/source_build.sh", self.tree.name, *only],
            cwd=self.top,
            env=env,
            check=True,
        )
        with zipfile.ZipFile(
            self.repo / "dist/torch-2.6.0a0+liveness.7.8.9-py3-none-any.whl"
        ) as wheel:
            self.assertEqual(wheel.read("seen"), b"on index\n")
        self.assertEqual((self.tree / NEW_TEST).exists(), not only)


instantiate_parametrized_tests(TestApply)
instantiate_parametrized_tests(TestSignals)
instantiate_parametrized_tests(TestSourceBuild)
instantiate_parametrized_tests(TestVerify)

if __name__ == "__main__":
    run_tests()
