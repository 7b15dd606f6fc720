"""What a change of precision did."""

from dataclasses import dataclass, field
from typing import Literal

Measure = Literal["KL", "relative RMS", "changed share"]


def percent(share: float) -> str:
    """Return a share rounded down, so that 100% means all."""
    return f"{int(share * 1000) / 10:g}%"


@dataclass
class Kept:
    """A node that was left in float32, under the original model's name."""

    node: str
    op: str
    reason: str


@dataclass
class Loss:
    """What quantising costs one output, on the samples that were held back."""

    tensor: str
    """An output, or the tensor from which an output's labels or rows are chosen."""
    measure: Measure
    value: float
    limit: float
    top1: float | None = None
    """For logits and probabilities: the share of rows whose likeliest class stays the same."""

    @property
    def excess(self) -> float:
        """The value in limits: above 1 it fails."""
        return self.value / self.limit if self.limit else float("inf") if self.value else 0.0

    def __str__(self) -> str:
        top1 = "" if self.top1 is None else f", top-1 agreement {self.top1:.0%}"
        return f"{self.measure} {self.value:.3g} on {self.tensor!r} (limit {self.limit:g}{top1})"


@dataclass
class LayerType:
    """One product or table, under the original model's name."""

    node: str
    op: str
    prepared_node: str
    type: str
    share: float
    """Its share of the multiply-adds."""
    error: float | None = None
    """The relative RMS error that quantising it alone gives its own output, on the calibration samples."""
    reason: str = ""
    """Why it is not quantised, if it is not."""


@dataclass
class Quantisation:
    """The outcome of `--precision int8`, `fp8` or `int4`."""

    samples: int
    """How many the scales were chosen on."""
    held_back: int
    share: float
    """The share of multiply-adds that is quantised, from 0 to 1."""
    losses: list[Loss] = field(default_factory=list)
    """The worst comes first."""
    layers: list[LayerType] = field(default_factory=list)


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
    quantisation: Quantisation | None = None
