"""Measure what rounding does to a model, by running it with simulated rounding errors."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from trtready.checks import tolerance as limits
from trtready.checks.bounds import as_real, bounds_of, ordinary, parts, slice_sums
from trtready.checks.compare import compare, gaps_between, is_float, relative_error
from trtready.checks.runnable import Runnable
from trtready.checks.tolerance import BARS, Arithmetic, Tolerance
from trtready.graph import Model, Node, Value, dtypes
from trtready.graph.clone import clone
from trtready.graph.dtypes import Array
from trtready.graph.edit import Editor, Place
from trtready.graph.operators import names
from trtready.inputs import Arrays

RUNS = 4
"""How many runs with different errors measure a model's noise, at most."""

_LUCK = 1000
"""One run's error in a thousand is this many times smaller than the usual one."""

_PRODUCTS = names("Attention Conv ConvTranspose Einsum GRU Gemm LSTM MatMul RNN")
_INEXACT = _PRODUCTS | names(
    "BatchNormalization Cos DFT Erf Exp Gelu GlobalAveragePool GroupNormalization InstanceNormalization "
    "LayerNormalization Log LogSoftmax RMSNormalization ReduceMean Resize STFT Sigmoid Sin Softmax Softplus Tanh"
)
"""Operators whose results depend on the kernel: on its order of summation, or on its approximation."""
_QUANTISING_BITS = {"Round": 11, "QuantizeLinear": 11}
"""One rounding step that falls the other way spreads through a quantised model. These make sure that some do."""
_UNROUNDED_BITS = {"com.microsoft::DynamicQuantizeLSTM": 7}
"""Operators that quantise their activations inside, and whose repair does not. Their own error is the noise."""
_EXACT_BITS = 3
"""A value with this many bits to spare is left as it is, since sums of small whole numbers are exact."""


@dataclass
class Noise:
    """A model's outputs on one set of inputs, as they are and under simulated rounding."""

    model: Runnable
    feed: Arrays
    arithmetic: Arithmetic
    quantisation: bool = False
    """Whether rounding to a quantisation step is disturbed too."""
    lost_bits: int = 0
    """Each makes the errors twice as large as the arithmetic's."""
    _runs: list[Arrays] = field(default_factory=list)

    @functools.cached_property
    def clean(self) -> Arrays:
        return self.model.run(self.feed)

    def runs(self, count: int = RUNS) -> Iterator[Sequence[Arrays]]:
        """Yield the noisy runs so far, one more each time, so that a caller can stop as soon as it has its answer."""
        for seed in range(count):
            if seed == len(self._runs):
                noisy = with_rounding_errors(self.model.model, self.arithmetic, seed, self.quantisation, self.lost_bits)
                self._runs.append(self.model.variant(noisy).run(self.feed))
            yield self._runs[: seed + 1]

    def is_unstable(self, name: str, runs: Sequence[Arrays]) -> bool:
        """Whether the model cannot reproduce this output."""
        clean = self.clean[name]
        if not is_float(clean):
            return any(not np.array_equal(run[name], clean) for run in runs)
        return any(relative_error(run[name], clean) > limits.MOST_NOISE for run in runs)

    def may_explain(self, name: str, got: Array, want: Array, runs: Sequence[Arrays]) -> bool:
        """Whether further runs could still explain a difference that these do not. The fewer, the less they tell."""
        if not is_float(want) or got.shape != want.shape:
            return True
        spread = max(relative_error(run[name], self.clean[name]) for run in runs)
        return bool(relative_error(got, want) <= limits.NOISE_MARGIN * _LUCK ** (1 / len(runs)) * spread)

    def explains(self, name: str, got: Array, want: Array, tolerance: Tolerance, runs: Sequence[Arrays]) -> bool:
        """Whether the difference is no more than a few times what these runs show, slice by slice."""
        clean, others = self.clean[name], [run[name] for run in runs]
        if any(other.shape != clean.shape for other in others):
            return got.ndim == want.ndim and _is_alike_in_outline(got, want, clean, others)
        if not got.shape == want.shape == clean.shape:
            return False
        if not is_float(want):
            return bool((got != want).mean() <= limits.NOISE_MARGIN * max((other != clean).mean() for other in others))
        spread = max(relative_error(other, clean) for other in others)
        if spread > limits.MOST_NOISE and relative_error(got, want) > limits.UNSTABLE_MARGIN * spread:
            return False
        return compare(name, got, want, tolerance, slack_of(name, clean, others, tolerance)).passed


def _is_alike_in_outline(got: Array, want: Array, clean: Array, others: Sequence[Array]) -> bool:
    """Whether sizes and magnitude differ little more than noise changes them. Elements cannot be paired then."""

    def outline(array: Array) -> Array:
        values = as_real(array)
        magnitudes = np.abs(values[ordinary(values)])
        return np.array([*array.shape, magnitudes.mean(dtype=np.float64) if magnitudes.size else 0])

    moved = np.max([np.abs(outline(other) - outline(clean)) for other in others], axis=0)
    allowed = limits.NOISE_MARGIN * moved + limits.MOST_NOISE * outline(want)
    return bool((np.abs(outline(got) - outline(want)) <= allowed).all())


def slack_of(name: str, clean: Array, others: Sequence[Array], tolerance: Tolerance) -> Array:
    """Return how far each element may be off, given the same tensor from runs with other rounding.

    A few runs say little about one element, so it gets at least the noise of the quietest slice that it lies in.
    """
    clean = as_real(clean)
    bounds = bounds_of(name, clean, tolerance)[0]
    moved = functools.reduce(np.maximum, (gaps_between(as_real(other), clean) for other in others))
    with np.errstate(all="ignore"):
        squares = np.square(np.nan_to_num(moved / bounds, posinf=0), dtype=np.float64)
    for index in parts(clean.shape, tolerance.meaning(name).cuts):
        part = squares[index]
        means = (sums / (part.size // sums.size) for sums in slice_sums(part))
        quietest = np.sqrt(functools.reduce(np.minimum, means, np.asarray(part.mean())))
        moved[index] = np.maximum(moved[index], quietest * bounds[index])
    slack: Array = limits.NOISE_MARGIN * np.nan_to_num(moved, posinf=0)
    return slack


def with_rounding_errors(
    model: Model, arithmetic: Arithmetic, seed: int, quantisation: bool = False, lost_bits: int = 0
) -> Model:
    """Return a copy that makes errors of the size that a kernel in this arithmetic makes. Types must be inferred.

    float64 is left exact, so that the noise never excuses a repair that narrows it.
    """
    operand_bits = BARS[arithmetic].bits - lost_bits
    result_bits = BARS["float32" if arithmetic == "tf32" else arithmetic].bits - lost_bits
    special = _UNROUNDED_BITS | (_QUANTISING_BITS if quantisation else {})
    twin, random = clone(model).model, np.random.default_rng(seed)
    with Editor(twin) as edit:
        for node in twin.graph.walk():
            if not any(value.from_data for value in node):
                continue
            for index, bits in _rounded_operands(node, operand_bits, special).items():
                if arithmetic != "float32" or node[index].tensor is None:  # float32 leaves weights as they are.
                    node.set_input(index, _rounded(edit.before(node), node[index], bits, random))
            if node.op in _INEXACT and _is_rounded(value := node.output):
                rounding = _OWN_ROUNDINGS.get(node.op, _rounded)
                edit.replace(value, rounding(edit.after(value), value, result_bits, random))
    return twin


def _rounded_spectrum(place: Place, value: Value, bits: int, random: np.random.Generator) -> Value:
    """Round each bin as if it were as large as its whole spectrum, since a small bin is a difference of such terms."""
    assert value.node
    given = value.node.optional(2) if value.node.op == "DFT" else None
    axis = -2 if given is None or given.const is None else int(given.const.item())
    norm = place.add("ReduceL2", value, [axis, -1], keepdims=1)
    lifted = place.add_like(value, "Add", value, norm)
    error = place.add("Sub", _rounded(place, lifted, bits, random), lifted)
    return place.add_like(value, "Add", value, error)


def _rounded_sigmoid(place: Place, value: Value, bits: int, random: np.random.Generator) -> Value:
    """Round, and move by float32's step below 1: ONNX Runtime adds a half last, so small results are that coarse."""
    if value.dtype != dtypes.FLOAT:
        return _rounded(place, value, bits, random)
    step = np.float32(random.choice((-1, 1)) * 2.0**-24)
    is_moved = place.add("Greater", value, np.float32(2.0**-24))
    moved = place.add_like(value, "Add", rounded := _rounded(place, value, bits, random), step)
    return place.add_like(value, "Where", is_moved, moved, rounded)


_OWN_ROUNDINGS = {"DFT": _rounded_spectrum, "STFT": _rounded_spectrum, "Sigmoid": _rounded_sigmoid}


def _rounded_operands(node: Node, bits: int, special: dict[str, int]) -> dict[int, int]:
    """Return the positions of the operands to round, each with the bits that it keeps."""
    chosen = {0: special[node.op]} if node.op in special else {0: bits, 1: bits} if node.op in _PRODUCTS else {}
    return {index: kept for index, kept in chosen.items() if (value := node.optional(index)) and _is_rounded(value)}


def _is_rounded(value: Value) -> bool:
    return value.dtype in (dtypes.FLOAT, dtypes.FLOAT16) and not value.container


def _rounded(place: Place, value: Value, bits: int, random: np.random.Generator) -> Value:
    """Round to `bits` significant bits, on a grid that a random factor has shifted."""

    def nearest(x: Value, kept: int) -> Value:
        """Veltkamp's split, which gives NaN where it overflows."""
        scaled = place.add("Mul", x, np.float32(2 ** (24 - kept) + 1))
        return place.add("Sub", scaled, place.add("Sub", scaled, x))

    x = value if value.dtype == dtypes.FLOAT else place.cast(value, dtypes.FLOAT)
    factor = np.float32(random.uniform(1, 2))
    moved = place.add("Div", nearest(place.add("Mul", x, factor), bits), factor)
    spare = place.add("Abs", place.add("Sub", nearest(x, bits - _EXACT_BITS), x))
    is_inexact = place.add(
        "And", place.add("Greater", spare, np.float32(0)), place.add("Not", place.add("IsNaN", moved))
    )
    result = place.add_like(x, "Where", is_inexact, moved, x)
    return result if value.dtype == dtypes.FLOAT else place.cast(result, value.dtype)
