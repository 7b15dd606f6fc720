"""A model on its way to a runtime."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class SerialisedModel:
    """A serialised model whose large weights stay in files, at paths relative to `folder`."""

    content: bytes
    folder: Path

    @classmethod
    def read(cls, path: Path) -> Self:
        """For a file that we wrote: its large weights are in a file beside it."""
        return cls(path.read_bytes(), path.parent.resolve())
