"""Results appear whole or not at all, never over the source, and never over a file that is not ours.

A run fills a hidden staging folder. A new output folder is that folder, renamed. For one that exists, renaming the
staging folder to `_COMMITTED` is the point of no return: the files then change places in an instant, the report
leaving first and arriving last, and whoever finds a committed folder finishes the exchange.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from trtready.errors import NO_ROOM, InputError, MachineError
from trtready.output.scratch import MARKER, empty_folder, locked, scratch_folder, undisturbed
from trtready.report import Report
from trtready.report.codec import read_report

MODEL, ENGINE, REPORT = "model.onnx", "model.engine", "report.json"
MODEL_FILES = (MODEL, f"{MODEL}.data")
NAMES = (*MODEL_FILES, ENGINE, REPORT, "report.html", "tensorrt.log")
_COMMITTED = ".trtready.committed"
_REPLACED = "replaced.json"
_REPRO = "repro"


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
    with locked(folder):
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
    """A hidden folder to build the result in, on the same file system as the output folder."""
    home = folder if folder.is_dir() else folder.parent
    with ExitStack() as stack:
        try:
            home.mkdir(parents=True, exist_ok=True)
            staging = stack.enter_context(scratch_folder(home))
        except OSError as error:
            kind = MachineError if error.errno in NO_ROOM else InputError
            raise kind(f"cannot write to {home} ({error.strerror}): choose another folder with -o") from None
        try:
            yield staging.resolve()
        except OSError as error:
            raise MachineError(f"cannot write the result to {folder} ({error.strerror}): it is as it was") from None


def publish(staging: Path, folder: Path, files: Collection[str]) -> None:
    """Move the named files from the staging folder to the output folder, in place of any earlier result."""
    empty_folder(staging, MARKER, *(PurePosixPath(name).parts[0] for name in files))
    if (staging / _REPRO).is_dir():
        empty_folder(staging / _REPRO, *(name.removeprefix(f"{_REPRO}/") for name in files if "/" in name))
    if not folder.exists():
        with undisturbed(), suppress(OSError):  # Another run may get there first.
            _hand_over(staging, folder)
            return
    with locked(folder), undisturbed():
        _exchange(folder)
        earlier = _earlier(folder)
        _refuse_foreign(folder, files, set(earlier.files) if earlier else set())
        if earlier:
            shutil.copyfile(folder / REPORT, staging / _REPLACED)
        _hand_over(staging, folder / _COMMITTED)
        _exchange(folder)


def finish_commit(folder: Path) -> None:
    """Finish an exchange that a killed run began."""
    if os.path.lexists(folder / _COMMITTED):
        with locked(folder), undisturbed():
            _exchange(folder)


def _hand_over(staging: Path, destination: Path) -> None:
    (staging / MARKER).unlink(missing_ok=True)
    staging.rename(destination)


def _exchange(folder: Path) -> None:
    """Replace the folder's result with the committed one, if there is one. It is safe to repeat from any point."""
    new = folder / _COMMITTED
    if not os.path.lexists(new):
        return
    if new.is_symlink() or not new.is_dir() or (new / _REPRO).is_symlink():
        raise _foreign(new)
    if (new / REPORT).is_file():
        arriving = _own_files(folder, read_report(new / REPORT).files)
        if (new / _REPLACED).is_file():
            for name in (REPORT, *_own_files(folder, read_report(new / _REPLACED).files)):
                (folder / name).unlink(missing_ok=True)
            (new / _REPLACED).unlink()
        for name in sorted(arriving, key=lambda name: name == REPORT):
            if (new / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                (new / name).replace(folder / name)
        _remove_if_empty(folder / _REPRO)
    _remove_if_empty(new / _REPRO)
    _remove_if_empty(new)
    if new.exists():
        raise _foreign(new)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _own_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of a report's file names that we could have written. The report may have been edited."""
    repro_is_ours = not (folder / _REPRO).is_symlink()

    def in_repro(name: str) -> bool:
        return PurePosixPath(name).parts[:-1] == (_REPRO,) and ".." not in name

    return [name for name in names if name in NAMES or (repro_is_ours and in_repro(name))]


def _earlier(folder: Path) -> Report | None:
    try:
        return read_report(folder / REPORT) if (folder / REPORT).is_file() else None
    except InputError:
        return None


def _refuse_foreign(folder: Path, names: Iterable[str], ours: set[str]) -> None:
    repro_is_taken = (folder / _REPRO).is_symlink() or (folder / _REPRO).is_file()
    for name in names:
        if repro_is_taken and name.startswith(f"{_REPRO}/"):
            raise _foreign(folder / _REPRO)
        if name not in ours and os.path.lexists(folder / name):
            raise _foreign(folder / name)


def _foreign(path: Path) -> InputError:
    return InputError(f"{path} is not part of a trtready result: move it, or choose another folder with -o")
