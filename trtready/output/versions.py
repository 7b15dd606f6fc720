"""Tell whether a file is still the version that a run began with.

Weights stay on disk, and are read, hashed and copied by path at several points of a run, also by child processes.
So a run notes each source's version before it first reads it, and keeps nothing unless all are still the same.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from trtready.errors import InputError

Version = tuple[int, ...]


def version_of(path: Path) -> Version:
    """A value that changes with every write or replacement, since no program can set a file's change time."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Versions:
    """The versions of a run's source files. As a context manager, it blames a changed file for any exception."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._noted: dict[Path, Version | None] = {}
        self.note(paths)

    def note(self, paths: Iterable[Path]) -> None:
        """Record the files as they are now. Call it before reading them."""
        for path in paths:
            self._noted.setdefault(path.absolute(), _version_if_any(path))

    def finish(self) -> None:
        """Stop watching, and raise InputError if a file has changed. Call it after the last read."""
        noted, self._noted = self._noted, {}
        for path, version in noted.items():
            if _version_if_any(path) != version:
                raise InputError(f"{path} changed during the run, so nothing was kept: run it again") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and issubclass(kind, Exception):
            self.finish()


def _version_if_any(path: Path) -> Version | None:
    """None for a file that is missing or out of reach, which its reader reports in its own words."""
    try:
        return version_of(path)
    except (OSError, ValueError):
        return None
