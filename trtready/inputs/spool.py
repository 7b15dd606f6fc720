"""Arrays that wait on disk, so that a run's memory does not grow with their number."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Spool(Generic[T]):
    """Things that this run has written to a scratch file, to read them one at a time, as often as needed."""

    path: Path
    offsets: Sequence[int]

    @staticmethod
    def write(folder: Path, items: Iterable[T]) -> "Spool[T]":
        offsets = []
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            for item in items:
                offsets.append(file.tell())
                pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
        return Spool(Path(file.name), offsets)

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[T]:
        with self.path.open("rb") as file:
            for offset in self.offsets:
                file.seek(offset)
                yield pickle.load(file)

    def first(self, count: int) -> "Spool[T]":
        return replace(self, offsets=self.offsets[:count])
