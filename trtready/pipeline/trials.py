"""Run a subject and its reference on sets of inputs, and say what that showed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from trtready.backends.onnxruntime import RunError
from trtready.checks.compare import Arithmetic
from trtready.checks.excuses import UNSTABLE, Ruling
from trtready.checks.inputs import Arrays, Feed
from trtready.checks.runnable import Runnable
from trtready.checks.samples import STYLES, Sampler
from trtready.checks.variants import uses_type
from trtready.graph import Model, dtypes
from trtready.graph.walk import tensors_of
from trtready.pipeline.job import Job
from trtready.profiles.cost import bytes_of
from trtready.profiles.sizing import Sizing
from trtready.report.findings import Comparison, OutputError, Stage

_FETCHABLE = dtypes.INTEGERS | {dtypes.FLOAT16, dtypes.FLOAT, dtypes.DOUBLE, dtypes.BOOL}


class Running:
    """Runs the first of several subjects that can run a feed, and keeps each loaded until the block ends."""

    def __init__(self, subjects: Iterable[Runnable], stack: ExitStack) -> None:
        self._waiting, self._stack = iter(subjects), stack
        self._loaded: list[tuple[Runnable, Callable[[Arrays], Arrays]]] = []
        self.refusals: list[str] = []

    @property
    def loads(self) -> bool:
        return next(self._each(), None) is not None

    def run(self, feed: Arrays) -> tuple[Runnable, Arrays]:
        errors = []
        for subject, run in self._each():
            try:
                return subject, run(feed)
            except RunError as error:
                errors.append(str(error))
        raise RunError((errors or self.refusals or ["there is no runtime for it"])[0])

    def _each(self) -> Iterator[tuple[Runnable, Callable[[Arrays], Arrays]]]:
        yield from list(self._loaded)
        for subject in self._waiting:
            try:
                self._loaded.append((subject, self._stack.enter_context(subject.loaded())))
            except RunError as error:
                self.refusals.append(str(error))
            else:
                yield self._loaded[-1]


@dataclass
class Evidence:
    """What the comparisons of one stage have shown, output by output."""

    job: Job
    stage: str
    shown: set[str] = field(default_factory=set)
    vacuous: dict[str, str] = field(default_factory=dict)
    references: dict[str, None] = field(default_factory=dict)
    partly: dict[str, None] = field(default_factory=dict)
    trouble: str = ""
    count: int = 0
    _levels: dict[str, object] = field(default_factory=dict)

    def add(self, feed: Feed, reference: str, ruling: Ruling, want: Arrays) -> None:
        self.job.report.comparisons.append(Comparison(self.stage, feed.label, reference, ruling.errors))
        self.job.note(ruling.note)
        self.references[reference] = None
        self.count += 1
        for error in ruling.errors:
            if error.vacuous == UNSTABLE:
                self.partly[error.name] = None
            if error.vacuous in ("", UNSTABLE) or self._has_moved(error, want):
                self.shown.add(error.name)
            elif self.vacuous.get(error.name) != "constant":
                self.vacuous[error.name] = error.vacuous

    @property
    def unseen(self) -> dict[str, str]:
        return {name: why for name, why in self.vacuous.items() if name not in self.shown}

    @property
    def is_enough(self) -> bool:
        """An output that is always the same, beside others that vary, is taken to be meant so."""
        return bool(self.shown) and all(why == "constant" for why in self.unseen.values())

    def conclude(self, stage: Stage, subject: str) -> None:
        unseen = "; ".join(f"{name!r} was always {why}" for name, why in list(self.unseen.items())[:3])
        if not self.count:
            stage.status, stage.reason = (
                "skipped",
                self.trouble or "no valid inputs were found: give some with --inputs",
            )
        elif not self.is_enough:
            stage.status, stage.reason = "skipped", f"the comparison showed nothing ({unseen}): give other --inputs"
        else:
            sets = f"{self.count} input set{'s' * (self.count > 1)}"
            stage.reason = f"{subject} matches {' and '.join(self.references)}, on {sets}" + (
                f"; {unseen}" if unseen else ""
            )

            if self.partly:
                stage.reason += f"; {', '.join(map(repr, self.partly))} only up to where the model turns unstable"

    def _has_moved(self, error: OutputError, want: Arrays) -> bool:
        if error.vacuous != "constant":
            return False
        level = want[error.name].flat[0]
        return bool(self._levels.setdefault(error.name, level) != level)


def feeds_to_try(job: Job, sampler: Sampler, evidence: Evidence, on_gpu: bool = False) -> Iterator[Feed]:
    """The user's inputs, made-up ones at several sizes, and then other styles until something is shown."""
    yield from job.feeds
    points = sampler.ends() if on_gpu else sampler.affordable()
    if job.feeds and not sampler.plan.sizing.symbols and evidence.is_enough:
        return
    if not points:
        evidence.trouble = "the model's tensors are too large to run here"
        return
    for style in STYLES:
        before = evidence.count
        yield sampler.feed(*points[0], style)
        if style == STYLES[0] or evidence.is_enough:
            yield from (sampler.feed(*point, style) for point in (points[1:] if evidence.count > before else ()))
        if evidence.is_enough and (evidence.count > before or job.feeds):
            return
    if len(points) > 1:
        yield sampler.feed(*points[-1], STYLES[1])


def arithmetic_of(model: Model) -> Arithmetic:
    return (
        "bfloat16"
        if uses_type(model, dtypes.BFLOAT16)
        else "float16"
        if uses_type(model, dtypes.FLOAT16)
        else "float32"
    )


def sizes_at(model: Model, sizing: Sizing, feed: Feed) -> Callable[[str], int | None]:
    """The bytes of each tensor that a runtime can hand back."""
    tensors, point = tensors_of(model), sizing.point_of(feed.shapes)

    def size(name: str) -> int | None:
        value = tensors.get(name)
        return None if value is None or value.container or value.dtype not in _FETCHABLE else bytes_of(value, point)

    return size
