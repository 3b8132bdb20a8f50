"""Changes a set of files, all or none."""

import os
import shutil
import signal
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, ExitStack
from pathlib import Path


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C, and the other signals that ask for an end, until the block is done."""
    held = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def missing_folders(file: Path) -> list[Path]:
    """Outermost first."""
    return [folder for folder in reversed(file.parents) if not folder.exists()]


def write(
    changes: Mapping[Path, bytes | None],
    staging: Path,
    executable: Collection[Path] = (),
) -> None:
    """Writes the files in order, and deletes those given as None. A failure puts all back.

    Each is made in the folder `staging` and then renamed, so even a kill leaves none half written.
    """
    with uninterrupted(), ExitStack() as undo:

        def make_folders_for(file: Path) -> None:
            for folder in missing_folders(file):
                folder.mkdir()
                undo.callback(folder.rmdir)

        make_folders_for(staging)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        undo.callback(shutil.rmtree, staging)
        for number, (file, content) in enumerate(changes.items()):
            new, old = staging / f"{number}.new", staging / f"{number}.old"
            if file.exists():
                shutil.copy2(file, old)
            if content is None:
                file.unlink(missing_ok=True)
            else:
                new.write_bytes(content)
                if old.exists():
                    shutil.copymode(old, new)
                elif file in executable:
                    new.chmod(new.stat().st_mode | 0o111)
                make_folders_for(file)
                os.replace(new, file)
            if old.exists():
                undo.callback(os.replace, old, file)
            else:
                undo.callback(file.unlink, missing_ok=True)
        undo.pop_all()
        shutil.rmtree(staging)
