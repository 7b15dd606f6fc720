"""What a run is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trtready.graph.files import Source
from trtready.inputs import Feed
from trtready.inputs.calibration import Calibration
from trtready.options import Options
from trtready.pipeline.workers import Workers
from trtready.progress import Listener, silent

if TYPE_CHECKING:
    from trtready.output.cache import Cache


@dataclass(frozen=True)
class Context:
    """The model, the options and the means of one run. It holds no results."""

    source: Source
    options: Options
    feeds: Sequence[Feed]
    """The user's own inputs."""
    workers: Workers
    staging: Path
    """The folder that is filled with the result."""
    listener: Listener = silent
    cache: "Cache | None" = None
    left_out: Sequence[dict[str, list[int]]] = ()
    """The shapes of the user's inputs that are not kept in memory."""
    notes: Sequence[str] = ()
    """What there is to say of how the inputs were read."""
    calibration: Calibration | None = None

    @property
    def scratch(self) -> Path:
        """A folder for files that are no part of the result."""
        path = self.staging / "scratch"
        path.mkdir(exist_ok=True)
        return path

    @property
    def examples(self) -> list[dict[str, list[int]]]:
        """The shapes of the user's inputs."""
        return [*(feed.shapes for feed in self.feeds), *self.left_out]
