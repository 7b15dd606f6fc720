"""What every stage returns. No stage sees the report: `pipeline/assemble.py` writes it from these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from trtready.graph import Model, Node
from trtready.graph.dims import Symbol
from trtready.graph.dtypes import Array
from trtready.report.findings import Blocker, Comparison, Divergence, Profile, SkipReason

T_co = TypeVar("T_co", covariant=True)

Result = Literal["passed", "skipped", "blocked", "mismatch", "fault"]
"""A "fault" is the machine's or trtready's own, and says nothing about the model."""


@dataclass(frozen=True)
class Repro:
    """The smallest model that shows a failure. `output/repro.py` writes it once, at the end of the run."""

    model: Model
    shown_by: Literal["trtready", "polygraphy", "trtexec"]
    """The tool to run it with: trtready for a wrong repair, Polygraphy for a wrong engine, trtexec for a refusal."""
    profiles: Sequence[Profile] = ()
    inputs: Mapping[str, Array] = field(default_factory=dict)
    expected: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Narrowing:
    """Profiles that trial runs found, in the place of proposed ones that the model cannot serve."""

    sizes: Sequence[Sequence[Mapping[str, int]]]
    """Each profile's min, opt and max, by the names of the dimensions, which last from one attempt to the next."""
    note: str
    """What was narrowed, and why."""

    @classmethod
    def of(cls, profiles: Sequence[Sequence[Mapping[Symbol, int]]], note: str) -> "Narrowing":
        return cls([[{s.name: size for s, size in point.items()} for point in points] for points in profiles], note)


@dataclass(frozen=True)
class Outcome(Generic[T_co]):
    """How one stage ended, and what it found."""

    result: Result
    reason: str = ""
    product: T_co | None = None
    """What the stage made for later ones, such as the engine."""
    skip: SkipReason | None = None
    gaps: Sequence[str] = ()
    """What a check left unchecked. The verdict names each."""
    blockers: Sequence[Blocker] = ()
    comparisons: Sequence[Comparison] = ()
    notes: Sequence[str] = ()
    divergence: Divergence | None = None
    repro: Repro | None = None
    suspects: Sequence[Node] = ()
    """The nodes that TensorRT got wrong. Another attempt may write them differently."""
    narrowing: Narrowing | None = None
    """The profiles with which another attempt may pass."""
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return self.result == "passed"

    @property
    def stops_the_run(self) -> bool:
        return self.result not in ("passed", "skipped")
