"""Fourier transforms as products with matrices of sines and cosines."""

import math

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import fixed, known, moved, operands, part, reshaped, single, size, trailing
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, rule
from trtready.target import classic_parser, layers, operators

_LONGEST_DIRECT = 1024
_LONGEST_PRIME = 4096

Complex = tuple[Value, Value | None]


@rule("DFT", kind="rounding")
def fourier_transform(node: Node, op: Ops) -> Value:
    """TensorRT lacks DFT, which becomes products with matrices of sines and cosines.

    A fixed length above 1024 is split into factors, none of which may be a prime above 4096. For a dynamic length
    the engine computes the matrices, whose memory grows with the square of that length.
    """
    x, (_, given, where) = single(op, node[0]), operands(node, 3)
    axis = (-2 if where is None else known(op, where, "axis").item()) % x.rank
    inverse, onesided = node.attrs.get("inverse", 0), node.attrs.get("onesided", 0)
    x, present = moved(op, x, axis, -2), size(op, x, axis)
    natural = op.Mul(op.Sub(present, 1), 2) if inverse and onesided else present
    length = natural if given is None else op.cast(op.scalar(given), dtypes.INT64)
    half = op.Add(op.Div(length, 2), 1)
    x = part(op, x, -2, 0, half if inverse and onesided else length)
    if inverse and onesided:  # Each bin but the first and the middle one stands for its mirror image too.
        alone = op.Equal(op.Mod(op.Mul(op.arange(size(op, x, -2)), 2), op.Max(length, 1)), 0)
        x = op.Mul(x, trailing(op, op.Where(alone, op.constant(1, x.dtype), 2), 1))
    real = op.Gather(x, 0, axis=-1)
    imaginary = op.Gather(x, 1, axis=-1) if fixed(x, -1, "last axis") == 2 else None
    parts = _transform(
        op, (real, imaginary), length, half if onesided and not inverse else length, 1 if inverse else -1
    )
    result = op.Concat(*(op.Unsqueeze(value, [-1]) for value in parts[: 1 if inverse and onesided else 2]), axis=-1)
    if inverse:
        result = op.Div(result, op.cast(length, result.dtype))
    return op.cast(moved(op, result, -2, axis), node[0].dtype)


def _transform(op: Ops, signal: Complex, length: Value, bins: Value, sign: int) -> tuple[Value, Value]:
    """Return the first bins of the DFT along the last axis. A signal that is too short is padded with zeros."""
    real, imaginary = signal
    points = length.ints[0] if length.ints else 0
    rows = max(factor for factor in range(1, math.isqrt(points) + 1) if points % factor == 0) if points else 1
    if points > _LONGEST_DIRECT and rows > 1:
        return _in_two_steps(op, signal, rows, points // rows, bins, sign)
    if points > _LONGEST_PRIME:
        raise Decline(f"its length has the prime factor {points}")
    if length.ints is None:
        op.note("A DFT has a dynamic length, and takes memory in proportion to the square of that length.")
    cosine, sine = _roots(op, size(op, real, -1), bins, length, sign, real.dtype)
    if imaginary is None:
        return op.MatMul(real, cosine), op.MatMul(real, sine)
    return (
        op.Sub(op.MatMul(real, cosine), op.MatMul(imaginary, sine)),
        op.Add(op.MatMul(real, sine), op.MatMul(imaginary, cosine)),
    )


def _in_two_steps(op: Ops, signal: Complex, rows: int, columns: int, bins: Value, sign: int) -> tuple[Value, Value]:
    """Cooley and Tukey's step: transform the columns, turn each element, and transform the rows."""
    batch, down, across = op.Shape(signal[0], end=-1), op.constant(rows), op.constant(columns)

    def folded(x: Value) -> Value:
        padded = op.Pad(x, [0, op.Sub(rows * columns, size(op, x, -1))], None, [-1])
        return moved(op, op.Reshape(padded, [-1, rows, columns]), 1, 2)

    def unfolded(x: Value) -> Value:
        return part(op, reshaped(op, moved(op, x, 1, 2), batch, rows * columns), -1, 0, bins)

    real, imaginary = _transform(op, (folded(signal[0]), signal[1] and folded(signal[1])), down, down, sign)
    cosine, sine = _roots(op, across, down, op.constant(rows * columns), sign, real.dtype)
    real, imaginary = (
        moved(op, op.Sub(op.Mul(real, cosine), op.Mul(imaginary, sine)), 1, 2),
        moved(op, op.Add(op.Mul(real, sine), op.Mul(imaginary, cosine)), 1, 2),
    )
    real, imaginary = _transform(op, (real, imaginary), across, across, sign)
    return unfolded(real), unfolded(imaginary)


def _roots(op: Ops, rows: Value, columns: Value, length: Value, sign: int, dtype: int) -> tuple[Value, Value]:
    """Return the DFT matrix, as the cosine and sine of `2 pi * row * column / length`."""
    if rows.ints and columns.ints and length.ints:
        turns = np.outer(np.arange(rows.ints[0]), np.arange(columns.ints[0])) % length.ints[0] / length.ints[0]
        roots = np.exp(2j * np.pi * sign * turns).round(15)
        return op.constant(roots.real, dtype), op.constant(roots.imag, dtype)
    steps = op.Mod(op.Mul(trailing(op, op.arange(rows), 1), op.arange(columns)), op.Max(length, 1))
    angles = op.Mul(op.Div(op.cast(steps, dtype), op.cast(length, dtype)), 2 * np.pi * sign)
    return op.Cos(angles), op.Sin(angles)


@rule(layers.complex_stft, classic_parser.no_stft, operators.computed_operand, kind="rounding")
def unusual_stft(node: Node, op: Ops) -> Value | None:
    """An STFT has a complex signal, or a window or step that is known only at run time. Its frames go through a DFT.

    So do those of any STFT for classic TensorRT before 10.5, which lacks the operator.
    """
    if node.op != "STFT":
        return None
    signal, step, (_, _, window, given) = node[0], op.cast(op.scalar(node[1]), dtypes.INT64), operands(node, 4)
    total = size(op, signal, 1)
    length = op.cast(op.scalar(given), dtypes.INT64) if given else size(op, window, 0) if window else total
    starts = op.Mul(op.arange(op.Add(op.Div(op.Sub(total, length), step), 1)), step)
    signal = trailing(op, signal, 3 - signal.rank)
    frames = op.Gather(signal, op.Add(trailing(op, starts, 1), op.arange(length)), axis=1)
    onesided = node.attrs.get("onesided", 1)
    return op.DFT(frames if window is None else op.Mul(frames, trailing(op, window, 1)), onesided=onesided)
