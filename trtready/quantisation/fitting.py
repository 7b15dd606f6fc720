"""The quantised form of each layer and table. Weights are read, rounded and written to disk a piece at a time."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.tensor import LARGE, Extent, Tensor
from trtready.quantisation.activations import Activation, choose_activation
from trtready.quantisation.formats import INT8, Format
from trtready.quantisation.layers import Layer, Product, Table, block_for
from trtready.quantisation.rounding import Rounder, block_scales, channel_scales
from trtready.quantisation.statistics import Statistics

_PIECE = 1 << 22
"""How many weights are in memory as floats at once."""
_SAMPLED_OUTPUTS, _SAMPLED_ROWS = 128, 256
"""Errors are estimated on this many of a product's output channels, and of its input's rows."""
_ALIGNMENT = 64


@dataclass(frozen=True)
class Weights:
    """One quantised tensor of weights, as DequantizeLinear takes it."""

    steps: Tensor
    scales: Array
    axis: int
    block: int = 0
    bias: Array | None = None
    """What to add to each output channel, for the shift of the input and the mean error of the rounding."""
    error: float = 0.0
    """The relative RMS error of the node's own output, if nothing before it were quantised."""
    is_padded: bool = False
    """Whether it has one more output channel, of zeros. TensorRT expands int4 weights that have an odd number."""


@dataclass(frozen=True)
class Fitted:
    """A layer or a table in quantised form."""

    activation: Activation | None
    weights: Mapping[Node, Weights]

    @property
    def error(self) -> float:
        return float(np.sqrt(np.mean([weights.error**2 for weights in self.weights.values()])))


class Fitter:
    def __init__(self, kind: Format, blocks: Collection[int], types: Mapping[Node, int], file: Path) -> None:
        """`types` has the floating-point type around each node. The weights go to `file`."""
        self._kind, self._blocks, self._types, self._file = kind, blocks, types, file.resolve()
        file.write_bytes(b"")

    def layer(self, layer: Layer, seen: Statistics) -> Fitted:
        kind, rows, mean, activation = self._kind, seen.rows(), seen.mean, None
        noise = np.zeros_like(rows[:: -(-len(rows) // _SAMPLED_ROWS)])
        if not kind.weights_only:
            sample = _joined([_sample(product) for product in layer.products])
            may_shift = not any(product.pads for product in layer.products)
            dtype = min((self._types[product.node] for product in layer.products), key=dtypes.bits)
            activation = choose_activation(seen, rows, sample, kind, dtype, may_shift)
            rows, mean = activation.moved(rows), activation.moved(mean)
            noise = activation.rounding_error(rows[:: -(-len(rows) // _SAMPLED_ROWS)], kind)
        # A new bias costs a kernel where the product is in floating point. Without one, rounding must mind the mean.
        corrects = not kind.weights_only or all(bias_of(product.node) for product in layer.products)
        mean = mean if corrects else np.zeros_like(mean)
        rows -= mean
        given = _Input(activation, mean, Rounder(rows, kind), rows[:: -(-len(rows) // _SAMPLED_ROWS)].copy(), noise)
        del rows
        return Fitted(activation, {product.node: self._product(product, given) for product in layer.products})

    def table(self, table: Table) -> Fitted:
        """A table gets int8 with a scale for each row, whatever the type: its size is all that there is to gain."""
        assert table.value.tensor
        shape, dtype = table.value.tensor.shape, min((self._types[node] for node in table.readers), key=dtypes.bits)
        steps, scales, errors = np.empty(shape, np.int8), np.empty(shape[0], np.float32), np.zeros(2)
        for part in _parts(shape[0], shape[1]):
            rows = np.nan_to_num(table.value.tensor.numpy()[part])
            scales[part] = channel_scales(rows, INT8, dtype)
            steps[part] = INT8.rounded(rows / scales[part, None])
            errors += np.square(steps[part] * scales[part, None] - rows).sum(), np.square(rows).sum()
        weights = Weights(self._stored(steps), scales, 0, error=_ratio(*errors))
        return Fitted(None, dict.fromkeys(table.readers, weights))

    def _product(self, product: Product, given: "_Input") -> Weights:
        kind, dtype, activation = self._kind, self._types[product.node], given.activation
        outputs, width, taps = product.weights().shape
        block = block_for(product, self._blocks)
        is_padded = bool(block and outputs % 2)
        steps = np.zeros((outputs + is_padded, width, taps), dtypes.to_numpy(kind.dtype))
        scales = np.ones((len(steps), width // block) if block else outputs, np.float32)
        bias, errors = np.zeros(outputs, np.float32), np.zeros(2)
        for part in _parts(outputs, width * taps):
            channels = _channels_read(product, part)
            exact = np.array(product.weights()[part])
            if activation:
                exact /= activation.factors[channels][..., None]
            whole, scales[part] = _round(exact, given.rounder if product.groups == 1 else None, kind, dtype, block)
            steps[part] = whole
            each = np.repeat(scales[part], block, axis=1) if block else scales[part, None]
            error = whole * each[..., None] - exact
            bias[part] = -(error.sum(axis=2) * given.mean[channels]).sum(axis=1)
            if activation:
                bias[part] -= (exact.sum(axis=2) * activation.shifts[channels]).sum(axis=1, dtype=np.float64)
            errors += given.squared_errors(exact, error, channels)
        is_turned = product.output_axis == 1
        tensor = self._stored(steps[:, :, 0].T if is_turned else steps.reshape(-1, *product.shape[1:]))
        axis = 1 - product.output_axis if block else product.output_axis
        return Weights(tensor, scales.T if is_turned else scales, axis, block, bias, _ratio(*errors), is_padded)

    def _stored(self, steps: Array) -> Tensor:
        tensor = Tensor.of(steps)
        if tensor.nbytes >= LARGE:
            with self._file.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                start = file.tell()
                file.write(tensor.raw())
            tensor.source = Extent(self._file, start)
        return tensor


@dataclass(frozen=True)
class _Input:
    """A layer's input as its products see it: after the activation's shift and smoothing."""

    activation: Activation | None
    mean: Array
    rounder: Rounder
    rows: Array
    """A few, less the mean."""
    noise: Array
    """What rounding adds to those rows."""

    def squared_errors(self, exact: Array, error: Array, channels: Array) -> tuple[float, float]:
        """Return the squared error of some output channels, and their variance. Taps count as independent."""
        chosen = slice(None, None, -(-len(exact) // _SAMPLED_OUTPUTS))
        exact, error = (
            _dense(weights[chosen], channels if len(channels) == 1 else channels[chosen], len(self.mean))
            for weights in (exact, error)
        )
        exact, error = _columns(exact), _columns(error)
        return float(np.square(self.noise @ exact + self.rows @ error).sum()), float(np.square(self.rows @ exact).sum())


def bias_of(product: Node) -> tuple[Node, int] | None:
    """Return where a product's constant bias is an operand: in the product itself, or in an Add that alone reads it."""
    if product.op != "MatMul":
        return (product, 2) if (bias := product.optional(2)) and bias.tensor else None
    readers = product.output.consumers()
    if len(readers) != 1 or readers[0].op != "Add" or readers[0].output.depth != product.output.depth:
        return None
    return next(((readers[0], index) for index in (0, 1) if _is_bias(readers[0][index], product)), None)


def _is_bias(value: Value, product: Node) -> bool:
    return value.tensor is not None and value.tensor.shape[-1:] == (value.tensor.size,) == product.output.dims[-1:]


def _round(exact: Array, rounder: Rounder | None, kind: Format, dtype: int, block: int) -> tuple[Array, Array]:
    """Return the whole steps and the scales of weights of [output channel, input channel, tap]."""
    columns = _columns(exact)
    if block and rounder:
        scales = block_scales(columns, rounder.powers, block, kind, dtype)
        return rounder.rounded(columns, np.repeat(scales, block, axis=0)).T[:, :, None], scales.T
    scales = channel_scales(exact, kind, dtype)
    if rounder is None:
        return kind.rounded(exact / scales[:, None, None]), scales
    whole = rounder.rounded(columns, np.repeat(scales, exact.shape[2]))
    return whole.reshape(exact.shape[1], len(exact), -1).transpose(1, 0, 2), scales


def _columns(weights: Array) -> Array:
    """Return weights as [input channel, column], with a column for each tap of each output channel."""
    return np.ascontiguousarray(weights.transpose(1, 0, 2)).reshape(weights.shape[1], -1)


def _parts(count: int, size: int) -> list[slice]:
    step = max(_PIECE // size, 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _channels_read(product: Product, outputs: slice) -> Array:
    """Return the input channels that each of these output channels reads. Without groups, one row stands for all."""
    count, width = product.shape[product.output_axis], product.channels // product.groups
    groups = np.arange(count)[outputs] // (count // product.groups) if product.groups > 1 else np.zeros(1, int)
    return groups[:, None] * width + np.arange(width)


def _dense(weights: Array, channels: Array, count: int) -> Array:
    """Return a grouped convolution's weights over all input channels, with zeros for the other groups."""
    if weights.shape[1] == count:
        return weights
    dense = np.zeros((len(weights), count, weights.shape[2]), np.float32)
    dense[np.arange(len(weights))[:, None], channels] = weights
    return dense


def _sample(product: Product) -> Array:
    """Return the weights of some output channels, evenly spread, and at least one of each group."""
    weights = product.weights()
    chosen = slice(None, None, min(-(-len(weights) // _SAMPLED_OUTPUTS), len(weights) // product.groups))
    return _dense(np.array(weights[chosen]), _channels_read(product, chosen), product.channels)


def _joined(samples: list[Array]) -> Array:
    """Join weights along their output channels. Those with fewer taps get zeros."""
    if len(samples) == 1:
        return samples[0]
    taps = max(sample.shape[2] for sample in samples)
    return np.concatenate([np.pad(sample, ((0, 0), (0, 0), (0, taps - sample.shape[2]))) for sample in samples])


def _ratio(squared_error: float, power: float) -> float:
    return float(np.sqrt(squared_error / power)) if power else 0.0
