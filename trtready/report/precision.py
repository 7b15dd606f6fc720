"""What a change of precision did."""

from dataclasses import dataclass, field


@dataclass
class Kept:
    """A node that was left in float32, under the original model's name."""

    node: str
    op: str
    reason: str


@dataclass
class Precision:
    """The outcome of `--precision`. `half_share` is the share of multiply-adds in half precision, from 0 to 1.

    `inputs` says what the ranges were measured on: "real", "made-up" or "none".
    `max_abs` and `cosine` are the worst over all outputs and inputs, against the model before the change.
    """

    type: str
    io_type: str | None = None
    half_share: float = 0.0
    casts: int = 0
    masks: int = 0
    inputs: str = "none"
    max_abs: float | None = None
    cosine: float | None = None
    kept: list[Kept] = field(default_factory=list)
