"""Choose the sets of inputs that a run holds in memory, from any number of them."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtready.errors import InputError
from trtready.graph.dtypes import Array
from trtready.inputs import Feed

MOST_KEPT = 64
MOST_KEPT_BYTES = 1 << 29
MOST_READ = 100_000


@dataclass(frozen=True)
class Selection:
    """The user's inputs, as far as a run keeps them."""

    feeds: Sequence[Feed] = ()
    left_out: Sequence[dict[str, list[int]]] = ()
    """The distinct shapes of the other sets, which the profile must cover too."""
    notes: Sequence[str] = ()

    def digest(self) -> str:
        """Return the SHA-256 of the kept arrays, with their names, types and shapes."""
        sets = [{name: _digest(array) for name, array in feed.arrays.items()} for feed in self.feeds]
        return hashlib.sha256(json.dumps(sets, sort_keys=True).encode()).hexdigest()


def select(feeds: Iterable[Feed], optional: Collection[str] = (), most: int = MOST_KEPT) -> Selection:
    """Read all the feeds, and keep the first ones up to the bounds, and those that hold a record (see `_scores`).

    For each `optional` input, two sets that differ in it are kept as well, so that an overridden default is seen.
    """
    kept: dict[int, Feed] = {}
    records: dict[str, tuple[float, int, Feed]] = {}
    shapes: dict[str, dict[str, list[int]]] = {}
    values: dict[str, set[str]] = {name: set() for name in optional}
    count = size = 0
    for count, feed in enumerate(feeds, 1):
        if count > MOST_READ:
            raise InputError(f"there are more than {MOST_READ:,} sets of inputs: give fewer")
        size += sum(array.nbytes for array in feed.arrays.values())
        if count == 1 or (count <= most and size <= MOST_KEPT_BYTES):
            kept[count] = feed
        else:
            shapes.setdefault(str(feed.shapes), feed.shapes)
        for name, array in feed.arrays.items():
            if name in values and len(values[name]) < 2 and (digest := _digest(array)) not in values[name]:
                values[name].add(digest)
                kept[count] = feed
        for kind, score in _scores(feed):
            if kind not in records or score > records[kind][0]:
                records[kind] = score, count, feed
    kept |= {number: feed for _, number, feed in records.values()}
    note = f"{len(kept)} of the {count:,} sets of inputs were used: the first ones, and the most extreme."
    notes = [note] if len(kept) < count else []
    return Selection([kept[number] for number in sorted(kept)], list(shapes.values()) if notes else [], notes)


def _scores(feed: Feed) -> Iterator[tuple[str, float]]:
    """Yield the feed's size both ways, and its magnitudes by type, which decide whether a narrower type will do."""
    size = sum(array.size for array in feed.arrays.values())
    yield "largest", size
    yield "smallest", -size
    for array in feed.arrays.values():
        if array.size and array.dtype.kind in "iuf":
            finite = array[np.isfinite(array)] if not np.isfinite(array).all() else array
            yield array.dtype.name, max(float(finite.max(initial=0)), -float(finite.min(initial=0)))


def _digest(array: Array) -> str:
    digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.hexdigest()
