"""The cache on disk: folders of files under a key, with a size limit.

One lock guards it all, and is held only while files are copied. The system releases it when its holder is killed.
An entry is written under another name and renamed, and each file is checked against its digest on the way out.
"""

import contextlib
import errno
import functools
import hashlib
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtready.output.scratch import empty_folder
from trtready.output.versions import Version, version_of

DEFAULT_LIMIT_MIB = 20 * 1024
_MANIFEST = "manifest.json"
_PARTIAL = ".trtready.partial"
_KEY = re.compile("[0-9a-f]{64}")
_CHUNK = 1 << 20
_SETTLED_NS = 10 * 10**9


@dataclass
class CacheUsage:
    """The result of `cache`."""

    folder: str
    entries: int
    bytes: int
    limit_bytes: int


@dataclass
class Entry:
    """What was kept with an entry's files, and their digests by name."""

    text: str
    digests: dict[str, str]


def digest_of(path: Path, copy: Path | None = None) -> str:
    """The file's SHA-256. With `copy`, the bytes that were hashed are also written there."""
    if not stat.S_ISREG(path.stat().st_mode):  # Reading a pipe or a device might never end.
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    digest, buffer = hashlib.sha256(), memoryview(bytearray(_CHUNK))
    with path.open("rb", buffering=0) as source, copy.open("wb") if copy else contextlib.nullcontext() as target:
        while count := source.readinto(buffer):
            digest.update(buffer[:count])
            if target:
                target.write(buffer[:count])
    return digest.hexdigest()


def source_digest(path: Path) -> str:
    """A source file's SHA-256. It is remembered, unless the file is so new that a write could leave the same times."""
    version = version_of(path)
    is_settled = os.name == "posix" and time.time_ns() - version[-1] > _SETTLED_NS
    return _remembered(path, version) if is_settled else digest_of(path)


@functools.lru_cache(256)
def _remembered(path: Path, version: Version) -> str:
    return digest_of(path)


class Store:
    """The cache folder. Its methods raise OSError when the cache folder cannot be used."""

    def __init__(self) -> None:
        from platformdirs import user_cache_path

        self.root = user_cache_path("trtready", appauthor=False)
        self._entries = self.root / "results"

    def fetch(self, key: str, folder: Path, earlier: Path | None = None) -> Entry | None:
        """Copy an entry's files into the folder. A damaged entry is removed, and is a miss.

        A file that the folder `earlier` already has is linked from there instead, so it must not be written to.
        """
        entry = self._entries / key
        if not entry.exists():
            return None
        with self._locked():
            copies: list[Path] = []
            try:
                manifest = _read_manifest(entry)
                for name, digest in manifest["files"].items():
                    copies.append(folder / name)
                    if earlier and _links(earlier / name, folder / name, (entry / name).stat().st_size, digest):
                        continue
                    if digest_of(entry / name, folder / name) != digest:
                        raise ValueError(name)
            except (OSError, ValueError) as error:
                for copy in copies:
                    copy.unlink(missing_ok=True)
                if isinstance(error, OSError) and not Path(error.filename or "").is_relative_to(entry):
                    raise  # The copy could not be written, which says nothing against the entry.
                _remove(entry)
                return None
            _touch(entry)
            return Entry(manifest["text"], manifest["files"])

    def keep(self, key: str, files: Iterable[Path], text: str) -> None:
        """Store an entry, dropping the least recently used ones to make room. One that can never fit is not kept."""
        files = list(files)
        size = sum(path.stat().st_size for path in files) + len(text)
        with self._locked():
            entry, partial, limit = self._entries / key, self._entries / _PARTIAL, self._limit()
            _remove(entry)
            if size > limit:
                return
            self._shrink(limit - size)
            partial.mkdir()
            try:
                digests = {path.name: digest_of(path, partial / path.name) for path in files}
                content = json.dumps({"files": digests, "text": text})
                (partial / _MANIFEST).write_text(f"{_seal(key, content)}\n{content}", "utf-8")
                _touch(partial.rename(entry))
            finally:
                _remove(partial)

    def manage(self, clear: bool, limit_mib: int | None) -> CacheUsage:
        """Set the limit or clear the cache, if asked to, and return how full it is."""
        with self._locked():
            if limit_mib is not None:
                (self.root / "limit").write_text(f"{limit_mib}\n")
            self._shrink(-1 if clear else self._limit())
            sizes = self._sizes()
            return CacheUsage(str(self.root), len(sizes), sum(sizes.values()), self._limit())

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock

        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._entries.mkdir(exist_ok=True)
        with FileLock(self.root / "lock"):
            _remove(self._entries / _PARTIAL)
            yield

    def _limit(self) -> int:
        try:
            return int((self.root / "limit").read_text()) << 20
        except (FileNotFoundError, ValueError):
            return DEFAULT_LIMIT_MIB << 20

    def _sizes(self) -> Mapping[Path, int]:
        """Each entry's size in bytes, the least recently used first."""
        entries = sorted(filter(_is_entry, self._entries.iterdir()), key=lambda entry: entry.lstat().st_mtime_ns)
        return {entry: sum(path.lstat().st_size for path in entry.glob("*")) for entry in entries}

    def _shrink(self, room: int) -> None:
        sizes = self._sizes()
        total = sum(sizes.values())
        for entry, size in sizes.items():
            if total > room:
                _remove(entry)
                total -= size


def _is_entry(path: Path) -> bool:
    """Whether we made this folder. Where `results` is a link, it may hold anything, so only a seal proves that."""
    if path.is_symlink() or not path.is_dir():
        return False
    if _KEY.fullmatch(path.name) and not path.parent.is_symlink():
        return True
    try:
        _read_manifest(path)
    except (OSError, ValueError):
        return False
    return True


def _read_manifest(entry: Path) -> Any:
    """An entry's manifest. Raises ValueError unless its seal fits both its content and the entry's name."""
    seal, content = (entry / _MANIFEST).read_text("utf-8").split("\n", 1)
    if seal != _seal(entry.name, content):
        raise ValueError(entry.name)
    return json.loads(content)


def _links(old: Path, new: Path, size: int, digest: str) -> bool:
    """Make `new` a hard link to `old` if that has the right content and no other link. Return whether it did."""
    with contextlib.suppress(OSError):
        status = old.lstat()
        is_candidate = stat.S_ISREG(status.st_mode) and status.st_size == size and status.st_nlink == 1
        if is_candidate and digest_of(old) == digest:
            new.hardlink_to(old)
            return True
    return False


def _seal(key: str, content: str) -> str:
    return hashlib.sha256(f"{key}\n{content}".encode()).hexdigest()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        empty_folder(path, _MANIFEST)  # It goes last, since it is what shows the folder to be ours.
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _touch(entry: Path) -> None:
    """Mark an entry as just used. The file system's own clock is too coarse to order entries."""
    os.utime(entry, ns=(time.time_ns(),) * 2)
