"""usage: ./build.sh simulate test/planted_faults/plant.py [NAME...]

Builds the add-on with one fault at a time, in a copy of the sources, and runs the suite that must then fail.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from faults import FAULTS


REPO = Path(__file__).resolve().parents[2]
WORK = Path(os.environ["SIMULATED_CUDA"]).with_name("planted_faults")
SOURCE, BUILD, SITE = WORK / "source", WORK / "build", WORK / "site"


def install() -> None:
    # A copy of Python files goes by their dates, to the second.
    shutil.rmtree(SITE, ignore_errors=True)
    for command in (
        [
            "-G",
            "Ninja",
            "-S",
            SOURCE,
            "-B",
            BUILD,
            f"-DPython_EXECUTABLE={sys.executable}",
        ],
        ["--build", BUILD],
        ["--install", BUILD, "--prefix", SITE],
    ):
        done = subprocess.run(["cmake", *command], capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(done.stdout + done.stderr)


def first_failure(*suites: str) -> str:
    """Empty if all pass. A crash is no verdict, so it ends the run."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(SITE), os.environ["PYTHONPATH"]])
    }
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--tb=no", *suites]
    done = subprocess.run(
        command, cwd=SOURCE, env=environment, capture_output=True, text=True
    )
    failed = re.search(r"^FAILED \S*::(\w+)", done.stdout, re.MULTILINE)
    if done.returncode != (1 if failed else 0):
        sys.exit(done.stdout + done.stderr)
    return failed[1] if failed else ""


def main(names: list[str]) -> int:
    if unknown := set(names) - {fault.name for fault in FAULTS}:
        sys.exit(f"faults.py has no {', '.join(sorted(unknown))}")
    faults = [fault for fault in FAULTS if not names or fault.name in names]
    shutil.rmtree(SOURCE, ignore_errors=True)
    # With new dates, in case an earlier run was stopped with a fault built in.
    ignored = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
    shutil.copytree(REPO, SOURCE, ignore=ignored, copy_function=shutil.copy)
    install()
    if failure := first_failure(*sorted({fault.suite for fault in faults})):
        sys.exit(f"{failure} fails with no fault planted")
    caught = 0
    for fault in faults:
        file = SOURCE / fault.file
        text = file.read_text()
        file.write_text(text.replace(fault.right, fault.wrong))
        install()
        failure = first_failure(fault.suite)
        file.write_text(text)
        caught += bool(failure)
        print(f"{fault.name:36}{failure or 'NOT CAUGHT'}", flush=True)
    print(f"caught {caught} of {len(faults)}")
    return int(caught != len(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
