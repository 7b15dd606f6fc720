"""Every threshold that decides whether two outputs agree, with its reason."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from trtready.checks.meaning import Meaning, meanings_in
from trtready.errors import InputError, choices
from trtready.graph import Model, dtypes
from trtready.options import Options

Arithmetic = Literal["float32", "tf32", "float16", "bfloat16"]


@dataclass(frozen=True)
class Bar:
    """The default tolerance for one arithmetic. An element's bound is `rtol * |want| + share * scale`."""

    rtol: float
    share: float
    """A share of the element's scale, which is the mean magnitude of its channel or part."""
    most_divergence: float
    """For logits: the largest KL divergence of one row's distribution, in nats."""
    least: float
    """An absolute error that always passes, because the type holds nothing finer."""
    bits: int
    """The significant bits that an operand of a product keeps, for a run with simulated rounding."""


BARS: dict[Arithmetic, Bar] = {
    # Another order of summation costs a few of float32's 24 bits. A lowered formula may cost more.
    "float32": Bar(rtol=1e-3, share=5e-4, most_divergence=1e-4, least=1e-37, bits=21),
    # Rounding every product's operands to 11 bits moves real models by 0.03% to 0.2% (relative RMS).
    "tf32": Bar(rtol=2e-3, share=4e-3, most_divergence=1e-3, least=1e-37, bits=11),
    # Half precision also rounds what lies between the products, and is asked for as a trade of accuracy for speed.
    "float16": Bar(rtol=1e-2, share=2e-2, most_divergence=1e-2, least=2.0**-22, bits=11),
    "bfloat16": Bar(rtol=5e-2, share=1e-1, most_divergence=1e-1, least=1e-37, bits=8),
}

FEW = 16
"""A slice with fewer elements than this says too little about its own scale, or about its error as a whole."""
NO_SCALE = 1e-3
"""The scale of an output that is all zeros."""
LEAST_SLICE = 1e-6
"""No slice's scale is below this share of its part's, since float32 cannot tell such values from cancellation."""
FILL = 1e4
"""A value of this magnitude that is the lowest, or the highest and repeated, and far from all others,
is a mask's fill and no part of the scale."""
WHOLE_NUMBERS, WHOLE_BOUND = 256, 0.25
"""A part that holds only whole numbers below the first, such as class ids, may be off by no more than the second."""
LOGIT_SPAN = 4
"""A probability's relative error is its logit's absolute one. It is bounded as for a logit of this magnitude."""

TAIL_RATIO, TAIL_SHARE = 5, 0.01
"""Errors of coarse arithmetic have a long tail: this share of the elements may be up to this many bounds off."""
WHOLE_RMS, SLICE_RMS = 0.5, 1.0
"""The most that the errors may be in RMS, counted in bounds: over the output, and over each slice and part."""

NOISE_MARGIN = 6
"""How many times its own movement under simulated rounding a model may be off."""
MOST_NOISE = 0.05
"""An output that simulated rounding moves by more than this (relative RMS) cannot be reproduced: that is a gap."""
UNSTABLE_MARGIN = 3
"""Such an output's error varies less from run to run, and in RMS may be only this many times its movement."""
BEFORE_A_DECISION = 0.05
"""In float32, what feeds a threshold must agree this much more closely than an output, for a flip to be rounding."""
ROUNDING_ALONE = 2e-4
"""This share of float32's tolerance is a few of its last bits. A tensor that close, or within its noise, is right."""
TIE_SHARE, TIE_ERRORS = 0.05, 3
"""Near ties excuse a change in this share of a tensor's labels, plus this many standard errors for a small one."""
STEP_SHARE = 0.02
"""The share of a quantised tensor's elements that may lie one step away, given equal operands."""


@dataclass(frozen=True)
class Tolerance:
    arithmetic: Arithmetic = "float32"
    rtol: Mapping[str, float] = field(default_factory=dict)
    """The user's own, by output name, with "" for all outputs."""
    atol: Mapping[str, float] = field(default_factory=dict)
    margin: float = 1.0
    """Scales every bound."""
    meaning: Callable[[str], Meaning] = lambda _: Meaning()
    """Returns what the graph says about a tensor."""

    @classmethod
    def of(cls, options: Options, model: Model) -> Self:
        rtol, atol = given_tolerances(options, model.output_names)
        return cls(arithmetic_of(model), rtol, atol, meaning=meanings_in(model))

    @property
    def bar(self) -> Bar:
        return BARS[self.arithmetic]

    def given(self, name: str) -> tuple[float | None, float | None]:
        """Return the user's rtol and atol for an output."""
        return self.rtol.get(name, self.rtol.get("")), self.atol.get(name, self.atol.get(""))

    def is_given(self, name: str) -> bool:
        return self.given(name) != (None, None)


def coarsest(*kinds: Arithmetic) -> Arithmetic:
    return max(kinds, key=list(BARS).index)


def arithmetic_of(model: Model) -> Arithmetic:
    """Return the coarsest floating-point type in the model."""
    types = {value.dtype for node in model.graph.walk() for value in (*node, *node.outputs)}
    if dtypes.BFLOAT16 in types:
        return "bfloat16"
    return "float16" if dtypes.FLOAT16 in types else "float32"


def given_tolerances(options: Options, outputs: Collection[str]) -> tuple[dict[str, float], dict[str, float]]:
    """Return --rtol and --atol by output name. Raises InputError for a name that no output has."""
    return by_output(options.rtol, outputs, "--rtol"), by_output(options.atol, outputs, "--atol")


def by_output(texts: Sequence[str | float], outputs: Collection[str], option: str) -> dict[str, float]:
    """Return an option's numbers by output name, with "" for all outputs."""
    given = {}
    for text in map(str, texts):
        name, _, number = text.rpartition(":")
        name = name if name in outputs else name.strip("'\" ")
        if name and name not in outputs:
            raise InputError(f"{option}: the model has no output {name!r}: {choices(name, outputs)}")
        given[name] = float(number)
    return given
