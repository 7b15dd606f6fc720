"""Results appear whole or not at all, never over the source, and never over a file that is not ours.

A run fills a hidden staging folder. A new output folder is that folder, renamed. For one that exists, renaming the
staging folder to `_COMMITTED` is the point of no return: the files then change places in an instant, the report
leaving first and arriving last, and whoever finds a committed folder finishes the exchange.
"""

import os
import secrets
import shutil
import signal
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from trtready.errors import InputError, MachineError
from trtready.report import Report
from trtready.report.codec import read_report

MODEL, ENGINE, REPORT = "model.onnx", "model.engine", "report.json"
MODEL_FILES = (MODEL, f"{MODEL}.data")
NAMES = (*MODEL_FILES, ENGINE, REPORT, "report.html", "tensorrt.log")
_PREFIX = ".trtready-"
_COMMITTED = ".trtready.committed"
_REPLACED = "replaced.json"
_SECONDS_TO_LOCK = 10


def route(folder: Path, model: Path | None) -> str:
    """The model's path from the folder, which stays true when a project that holds both is moved."""
    try:
        return Path(os.path.relpath(model.absolute(), folder.absolute())).as_posix() if model else ""
    except ValueError:  # They are on different drives.
        return str(model)


def check_folder(folder: Path, sources: Collection[Path], model: Path | None, chosen: bool) -> None:
    """Refuse a folder where publishing would cost the user something. `chosen` says that it was named with -o."""
    if not folder.is_dir():
        if os.path.lexists(folder):
            raise InputError(f"the output folder {folder} is a file: choose another with -o")
        return
    finish_commit(folder)
    with _locked(folder):
        earlier = _earlier(folder)
        ours = set(earlier.files) if earlier else set()
        for name in (*NAMES, *ours):
            path = folder / name
            if path.exists() and any(path.samefile(source) for source in sources if source.exists()):
                raise InputError(
                    f"{path} is part of the input, and would be overwritten: choose another folder with -o"
                )
        _refuse_foreign(folder, NAMES, ours)
    if earlier and not chosen and earlier.source.from_folder != route(folder, model):
        raise InputError(f"{folder} holds the result for another model ({earlier.source.path}): name a folder with -o")


def holds_a_success(folder: Path) -> bool:
    earlier = _earlier(folder)
    return earlier is not None and not earlier.exit_status


@contextmanager
def staging_for(folder: Path) -> Iterator[Path]:
    """A hidden folder on the same file system. Those that killed runs have left are cleared away."""
    home = folder if folder.is_dir() else folder.parent
    try:
        home.mkdir(parents=True, exist_ok=True)
        for left in home.glob(f"{_PREFIX}*"):
            with suppress(OSError), _locked(left, wait=False) as held:
                if held and (any(left.iterdir()) or time.time() - left.stat().st_mtime > _SECONDS_TO_LOCK):
                    shutil.rmtree(left)
        staging = home / f"{_PREFIX}{secrets.token_hex(6)}"
        staging.mkdir()
    except OSError as error:
        raise InputError(f"cannot write to {home} ({error.strerror}): choose another folder with -o") from None
    try:
        with _locked(staging):
            yield staging.resolve()
    except OSError as error:
        raise MachineError(f"cannot write the result to {folder} ({error.strerror}): it is as it was") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def publish(staging: Path, folder: Path, files: Collection[str]) -> None:
    kept = {PurePosixPath(name).parts[0] for name in files}
    for path in staging.iterdir():
        if path.name not in kept:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with _undisturbed():
        if not folder.exists():
            with suppress(OSError):  # Another run got there first.
                staging.rename(folder)
                return
        with _locked(folder):
            _exchange(folder)
            earlier = _earlier(folder)
            _refuse_foreign(folder, files, set(earlier.files) if earlier else set())
            if earlier:
                shutil.copyfile(folder / REPORT, staging / _REPLACED)
            staging.rename(folder / _COMMITTED)
            _exchange(folder)


def finish_commit(folder: Path) -> None:
    if (folder / _COMMITTED).is_dir():
        with _undisturbed(), _locked(folder):
            _exchange(folder)


def _exchange(folder: Path) -> None:
    """Safe to repeat from any point."""
    new = folder / _COMMITTED
    if (new / REPORT).exists():
        if (new / _REPLACED).exists():
            for name in (REPORT, *_own_files(folder, read_report(new / _REPLACED).files)):
                (folder / name).unlink(missing_ok=True)
            (new / _REPLACED).unlink()
        for name in sorted(_own_files(folder, read_report(new / REPORT).files), key=REPORT.__eq__):
            if (new / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                (new / name).replace(folder / name)
        with suppress(OSError):
            (folder / "repro").rmdir()
    shutil.rmtree(new, ignore_errors=True)


def _own_files(folder: Path, names: Iterable[str]) -> list[str]:
    """A report may have been edited: only names that we write are ever removed."""
    in_repro = not (folder / "repro").is_symlink()
    return [
        n for n in names if n in NAMES or (in_repro and PurePosixPath(n).parts[:-1] == ("repro",) and ".." not in n)
    ]


def _earlier(folder: Path) -> Report | None:
    try:
        return read_report(folder / REPORT) if (folder / REPORT).is_file() else None
    except InputError:
        return None


def _refuse_foreign(folder: Path, names: Iterable[str], ours: set[str]) -> None:
    for name in names:
        blocked = name.startswith("repro/") and ((folder / "repro").is_symlink() or (folder / "repro").is_file())
        if blocked or (name not in ours and os.path.lexists(folder / name)):
            raise InputError(
                f"{folder / name} is not part of a trtready result: move it, or choose another folder with -o"
            )


@contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """A lock on the folder itself, which leaves no file and ends with the process. Windows has none."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            yield False
        else:
            yield True
    finally:
        os.close(handle)


@contextmanager
def _undisturbed() -> Iterator[None]:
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
