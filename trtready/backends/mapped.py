"""Keep the weights of models that are not running out of a process's memory. Off Linux, nothing is done."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None

Region = tuple[int, int]
"""An address and a length."""


def mapped_files() -> set[Region]:
    """Return where files other than libraries are mapped. Those are a runtime's weights, which it only reads."""
    regions = set()
    for line in Path("/proc/self/maps").read_bytes().splitlines() if _libc else ():
        span, *_, name = line.split(maxsplit=5)
        if name.startswith(b"/") and b".so" not in name.rpartition(b"/")[2]:
            start, end = (int(address, 16) for address in span.split(b"-"))
            regions.add((start, end - start))
    return regions


def let_go(regions: Iterable[Region]) -> None:
    """Take mapped files out of this process's memory. They come back from the system's cache when they are read."""
    for start, length in regions if _libc else ():
        assert _libc
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
