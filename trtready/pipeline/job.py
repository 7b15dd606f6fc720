"""What the stages of one run share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from trtready.checks.inputs import Feed
from trtready.graph.files import Source
from trtready.options import Options
from trtready.pipeline.workers import Workers
from trtready.report import Engine, Report
from trtready.report.findings import Stage

Listener = Callable[[str, float | None], None]
"""Hears what is being done, and how far it is from 0 to 1 where that is known."""

STAGES = ("load", "fold", "repair", "repair_check", "precision", "build", "parse_check", "engine_check", "benchmark")
MODEL, ENGINE = "model.onnx", "model.engine"


def silent(activity: str, done: float | None) -> None:
    """The listener of a run that nobody watches."""


@dataclass
class Job:
    """`staging` is filled with the result, and `scratch` lies inside it. `feeds` are the user's own inputs."""

    source: Source
    options: Options
    feeds: list[Feed]
    workers: Workers
    staging: Path
    listener: Listener = silent
    report: Report = field(default_factory=Report)
    unfit_for_half: set[str] = field(default_factory=set)
    cached_engine: Callable[[], Engine | None] = lambda: None

    @property
    def scratch(self) -> Path:
        path = self.staging / "scratch"
        path.mkdir(exist_ok=True)
        return path

    @property
    def examples(self) -> list[dict[str, list[int]]]:
        return [feed.shapes for feed in self.feeds]

    @contextmanager
    def stage(self, name: str, activity: str) -> Iterator[Stage]:
        """The stage has passed unless the block says otherwise."""
        self.listener(activity, None)
        stage, started = Stage(name, "passed"), time.perf_counter()
        yield stage
        stage.seconds = stage.seconds or round(time.perf_counter() - started, 3)
        self.record(stage)

    def record(self, stage: Stage) -> None:
        stages = {other.name: other for other in (*self.report.stages, stage)}
        self.report.stages = [stages[name] for name in STAGES if name in stages]

    def note(self, text: str) -> None:
        if text and text not in self.report.notes:
            self.report.notes.append(text)

    def keep(self, path: Path) -> None:
        """Make a file in the staging folder part of the result."""
        name = path.relative_to(self.staging).as_posix()
        if name not in self.report.files:
            self.report.files.append(name)
