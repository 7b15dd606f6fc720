"""What was wrong, what was done and what was checked."""

from dataclasses import dataclass, field
from typing import Literal

StageStatus = Literal["passed", "failed", "skipped"]
SkipReason = Literal[
    "not_asked", "not_needed", "earlier_failure", "no_gpu", "cannot_run", "showed_nothing", "unreadable", "fault"
]
Fidelity = Literal["exact", "rounding", "narrowing", "interpretation"]


@dataclass
class Stage:
    """One step of the pipeline."""

    name: str
    status: StageStatus
    reason: str = ""
    """Why it failed or was skipped, or what passing means."""
    seconds: float = 0.0
    skip: SkipReason | None = None
    gaps: list[str] = field(default_factory=list)
    """What a check that passed has left unchecked."""


@dataclass
class Sketch:
    """A node in a small picture. `inputs` and `outputs` are tensor names, and `operands` describe the first few."""

    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    operands: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)


@dataclass
class Repair:
    """Every use of one rule. `before` and `after` show the first use, cut to a few nodes."""

    rule: str
    kind: Fidelity
    summary: str
    count: int = 0
    nodes: list[str] = field(default_factory=list)
    before: list[Sketch] = field(default_factory=list)
    after: list[Sketch] = field(default_factory=list)


@dataclass
class Blocker:
    """One thing in the way, in the original model's own names."""

    node: str
    op: str
    reason: str
    hint: str
    tensor: str | None = None
    """Set where a tensor is at fault."""
    neighbourhood: list[Sketch] = field(default_factory=list)
    script: str = ""
    """A start for a --surgery script, for an operator that ONNX does not define."""


@dataclass
class Basis:
    """What the range of one dimension rests on."""

    role: str = ""
    """What the dimension was taken for. It is empty where the user gave the whole range."""
    guess: bool = False
    """Whether the max is a guess: neither an operator nor a config file sets it."""
    evidence: list[str] = field(default_factory=list)
    multiple_of: int = 1


@dataclass
class Boundary:
    """An input or output of the prepared model. `original_type` is set when the type had to change."""

    name: str
    type: str
    shape: list[int | str] | None
    original_type: str | None = None


@dataclass
class ShapeRange:
    """One input in one optimisation profile. For a shape input (`values`), the numbers are its contents."""

    min: list[int]
    opt: list[int]
    max: list[int]
    values: bool = False


Profile = dict[str, ShapeRange]


@dataclass
class OutputError:
    """How one output differs from the reference. `vacuous` says why agreement would show nothing."""

    name: str
    passed: bool
    max_abs: float = 0.0
    max_rel: float = 0.0
    cosine: float | None = None
    outside: float = 0.0
    nans: int = 0
    infs: int = 0
    worst: list[int] = field(default_factory=list)
    rtol: float = 0.0
    atol: float = 0.0
    note: str = ""
    vacuous: str = ""


@dataclass
class Comparison:
    """One set of inputs in one checking stage."""

    stage: str
    inputs: str
    reference: str
    outputs: list[OutputError]


@dataclass
class Divergence:
    """The first tensor that differs, the original node that makes it, and the repairs that touched that node."""

    tensor: str
    node: str
    op: str
    rules: list[str]
