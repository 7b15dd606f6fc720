"""Every threshold that decides whether two outputs agree."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from trtready.errors import InputError, choices
from trtready.graph import Model, dtypes
from trtready.options import Options

Arithmetic = Literal["float32", "tf32", "float16", "bfloat16"]

DEFAULTS: dict[Arithmetic, tuple[float, float]] = {
    "float32": (1e-3, 5e-4),
    "tf32": (1e-2, 2e-2),
    "float16": (1e-2, 2e-2),
    "bfloat16": (5e-2, 1e-1),
}
"""rtol, and atol as a share of the reference's mean magnitude. TF32 and float16 both keep 10 bits."""


@dataclass(frozen=True)
class Tolerance:
    """`rtol` and `atol` hold the user's own by output name, with "" for all outputs.

    `as_a_whole` is for TF32 and half precision, whose errors have a long tail: see `_is_close_as_a_whole`.
    """

    arithmetic: Arithmetic = "float32"
    rtol: Mapping[str, float] = field(default_factory=dict)
    atol: Mapping[str, float] = field(default_factory=dict)
    as_a_whole: bool = False
    margin: float = 1.0
    """Scales every bound."""

    @classmethod
    def of(cls, options: Options, outputs: Collection[str], arithmetic: Arithmetic = "float32") -> Self:
        return cls(arithmetic, _by_name(options.rtol, outputs, "--rtol"), _by_name(options.atol, outputs, "--atol"))

    def is_given(self, name: str) -> bool:
        return any(key in given for given in (self.rtol, self.atol) for key in (name, ""))

    def at(self, name: str, scale: float) -> tuple[float, float]:
        rtol, share = DEFAULTS[self.arithmetic]
        rtol, atol = self.rtol.get(name, self.rtol.get("", rtol)), self.atol.get(name, self.atol.get("", share * scale))
        return self.margin * rtol, self.margin * atol


def coarsest(*kinds: Arithmetic) -> Arithmetic:
    return max(kinds, key=list(DEFAULTS).index)


def _by_name(texts: Sequence[str | float], outputs: Collection[str], option: str) -> dict[str, float]:
    given = {}
    for text in map(str, texts):
        name, _, number = text.rpartition(":")
        name = name if name in outputs else name.strip("'\" ")
        if name and name not in outputs:
            raise InputError(f"{option}: the model has no output {name!r}: {choices(name, outputs)}")
        given[name] = float(number)
    return given


def arithmetic_of(model: Model) -> Arithmetic:
    """Return the coarsest floating-point type in the model."""
    types = {value.dtype for node in model.graph.walk() for value in (*node, *node.outputs)}
    if dtypes.BFLOAT16 in types:
        return "bfloat16"
    return "float16" if dtypes.FLOAT16 in types else "float32"
