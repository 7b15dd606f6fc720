"""Hidden working folders beside a result, and the locks that protect them.

A folder is deleted only if it is provably ours and abandoned: it holds a marker file that names it, and no process
holds its lock. A name alone proves nothing, since a user may choose any.
"""

import os
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MARKER = ".trtready.scratch"
_PREFIX = ".trtready-"


@contextmanager
def scratch_folder(home: Path) -> Iterator[Path]:
    """A new folder in `home`, which is removed afterwards unless it has been renamed."""
    clear_abandoned(home)
    folder = home / f"{_PREFIX}{secrets.token_hex(6)}"
    try:
        folder.mkdir()
        with locked(folder):
            (folder / MARKER).write_bytes(folder.name.encode())
            yield folder
    finally:
        with undisturbed():
            _remove(folder)


def clear_abandoned(home: Path) -> None:
    """Remove the working folders that killed runs have left in `home`."""
    for folder in home.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if _is_ours(folder):
                with locked(folder, wait=False) as held:
                    if held:
                        _remove(folder)


def empty_folder(folder: Path, *kept: str) -> None:
    """Remove all but the named entries from a folder of ours. Links are not followed."""
    for path in folder.iterdir():
        if path.name in kept:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _is_ours(folder: Path) -> bool:
    marker = folder / MARKER
    return not folder.is_symlink() and marker.is_file() and marker.read_bytes() == os.fsencode(folder.name)


def _remove(folder: Path) -> None:
    """The marker goes last, so that a later run can finish a removal that failed or was cut short."""
    with suppress(OSError):
        empty_folder(folder, MARKER)
        shutil.rmtree(folder)


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Lock the folder itself, and yield whether the lock is held. It leaves no file, and Windows has none."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except OSError:
            held = False
        yield held
    finally:
        os.close(handle)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM until the block is done."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    caught: list[int] = []
    handlers = [signal.signal(number, lambda number, _: caught.append(number)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)
        if caught:
            signal.raise_signal(caught[0])
