"""The cache on disk: folders of files under a key, with a size limit.

One lock guards it all, and is held only while files are copied. The system releases it when its holder is killed.
An entry is written under another name and renamed, and each file is checked against its digest on the way out.
"""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

DEFAULT_LIMIT_MIB = 20 * 1024
_MANIFEST = "manifest.json"
_PARTIAL = "partial"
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
    digest, buffer = hashlib.sha256(), memoryview(bytearray(_CHUNK))
    with path.open("rb", buffering=0) as source, copy.open("wb") if copy else contextlib.nullcontext() as target:
        while count := source.readinto(buffer):
            digest.update(buffer[:count])
            if target:
                target.write(buffer[:count])
    return digest.hexdigest()


def version_of(path: Path) -> tuple[int, ...]:
    """It changes with every write, since no program can set a file's change time."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def source_digest(path: Path) -> str:
    """A process hashes a file once, unless it was written so lately that another write could leave the same times."""
    version = version_of(path)
    is_settled = os.name == "posix" and time.time_ns() - version[-1] > _SETTLED_NS
    return _remembered(path, version) if is_settled else digest_of(path)


@functools.lru_cache(256)
def _remembered(path: Path, version: tuple[int, ...]) -> str:
    return digest_of(path)


class Store:
    """Its methods raise OSError when the cache folder cannot be used."""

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
                seal, content = (entry / _MANIFEST).read_text("utf-8").split("\n", 1)
                if seal != _seal(key, content):
                    raise ValueError(key)
                manifest = json.loads(content)
                for name, digest in manifest["files"].items():
                    copies.append(folder / name)
                    if earlier and _links(earlier / name, folder / name, (entry / name).stat().st_size, digest):
                        continue
                    if digest_of(entry / name, folder / name) != digest:
                        raise ValueError(name)
            except (OSError, ValueError):
                for copy in copies:
                    copy.unlink(missing_ok=True)
                _remove(entry)
                return None
            _touch(entry)
            return Entry(manifest["text"], manifest["files"])

    def keep(self, key: str, files: Iterable[Path], text: str) -> None:
        """Make room by dropping the entries that were used longest ago. One that can never fit is not kept."""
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
        """By entry, the one that was used longest ago first."""
        entries = sorted(self._entries.iterdir(), key=lambda entry: entry.lstat().st_mtime_ns)
        return {entry: sum(path.lstat().st_size for path in entry.glob("*")) for entry in entries}

    def _shrink(self, room: int) -> None:
        sizes = self._sizes()
        total = sum(sizes.values())
        for entry, size in sizes.items():
            if total > room:
                _remove(entry)
                total -= size


def _links(old: Path, new: Path, size: int, digest: str) -> bool:
    with contextlib.suppress(OSError):
        if not old.is_symlink() and (old.stat().st_size, old.stat().st_nlink) == (size, 1) and digest_of(old) == digest:
            new.hardlink_to(old)
            return True
    return False


def _seal(key: str, content: str) -> str:
    return hashlib.sha256(f"{key}\n{content}".encode()).hexdigest()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _touch(entry: Path) -> None:
    """The file system's own clock is too coarse to order entries by their last use."""
    os.utime(entry, ns=(time.time_ns(),) * 2)
