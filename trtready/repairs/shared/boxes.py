"""Suppression of overlapping boxes, and pooling over boxes."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from trtready.graph import Value, dtypes
from trtready.repairs.shared import clamped, part, reshaped, single, size, trailing
from trtready.repairs.shared.selecting import coordinates, flat, placed, running_total, steps
from trtready.rewrite.ops import Operand, Ops

_OPEN, _STRUCK = -1, 0
_PICKS_IN_A_PASS = 16
"""Asking whether a box is still open is a round trip to the host, so a loop asks only after this many picks."""


def suppress(
    op: Ops, boxes: Value, scores: Value, most: Value, overlap: Value, least: Value | None, centred: bool
) -> Value:
    """Return NonMaxSuppression's picks. Each takes every class's best open box, and strikes out its overlaps.

    A box that is picked gets its rank, from 1 on. One spare box, never open, keeps every tensor from being empty.
    """
    sizes = [size(op, scores, axis) for axis in range(3)]
    quota = clamped(op, op.scalar(most), 0, sizes[2])
    last_rank, spare = op.cast(quota, dtypes.INT32), op.cast(sizes[2], dtypes.INT32)
    sizes[2] = op.Add(sizes[2], 1)
    scores = single(op, scores)
    wanted = op.GreaterOrEqual(scores, -math.inf) if least is None else op.Greater(scores, op.scalar(least))
    ranks = op.Pad(op.Neg(op.cast(wanted, dtypes.INT32)), [0, 0, 0, 0, 0, 1])
    scores = op.Pad(scores, [0, 0, 0, 0, 0, 1])
    edges = _edges(op, op.Pad(single(op, boxes), [0, 0, 0, 0, 1, 0]), centred)
    here = steps(op, sizes[2])

    def pick(rank: Operand, ranks: Value) -> Value:
        is_open = op.Equal(ranks, _OPEN)
        top = op.ReduceMax(op.Where(is_open, scores, -math.inf), [2])
        best = op.ReduceMin(op.Where(op.And(is_open, op.Equal(scores, top)), here, spare), [2], keepdims=0)
        chosen = [trailing(op, op.GatherElements(edge, best, axis=1), 1) for edge in edges]
        under = op.Greater(_overlap(op, chosen, [op.Unsqueeze(edge, [1]) for edge in edges]), op.scalar(overlap))
        marked = op.Where(op.Equal(here, trailing(op, best, 1)), rank, op.Where(under, _STRUCK, ranks))
        return op.Where(is_open, marked, ranks)

    def one_pass(_: Value, __: Value, ranks: Value, taken: Value) -> list[Value]:
        for step in range(_PICKS_IN_A_PASS):
            ranks = pick(op.Add(taken, step + 1), ranks)
        taken = op.Add(taken, _PICKS_IN_A_PASS)
        return [op.And(op.Equal(op.ReduceMin(ranks, keepdims=0), _OPEN), op.Less(taken, last_rank)), ranks, taken]

    if most.ints is not None and most.ints[0] <= _PICKS_IN_A_PASS:
        for step in range(most.ints[0]):
            ranks = pick(step + 1, ranks)
    else:
        ranks = op.loop(None, op.constant(True), [ranks, op.constant(0, dtypes.INT32)], one_pass)[0]
    ranks = op.Where(op.Greater(ranks, last_rank), _STRUCK, op.Max(ranks, _STRUCK))
    totals = running_total(op, flat(op, op.ReduceMax(ranks, [2])))
    before = reshaped(op, part(op, totals, 0, 0, -1), sizes[0], sizes[1], 1)
    slots = op.Where(op.Greater(ranks, 0), op.Add(ranks, before), 0)
    count = op.Gather(totals, op.Mul(sizes[0], sizes[1]))
    positions = placed(op, flat(op, slots), count, reduce(op.Mul, [*sizes[:2], quota]))
    return op.Concat(*(op.Unsqueeze(column, [1]) for column in coordinates(op, positions, sizes)), axis=1)


def _edges(op: Ops, boxes: Value, centred: bool) -> list[Value]:
    """Return the two low edges of each box, then the two high ones."""
    first, second = part(op, boxes, 2, 0, 2), part(op, boxes, 2, 2)
    if centred:
        low, high = op.Sub(first, op.Mul(second, 0.5)), op.Add(first, op.Mul(second, 0.5))
    else:
        low, high = op.Min(first, second), op.Max(first, second)
    return [op.Gather(corner, axis, axis=2) for corner in (low, high) for axis in (0, 1)]


def _overlap(op: Ops, a: list[Value], b: list[Value]) -> Value:
    """Return the intersection over union, and 0 for boxes that do not meet."""
    shared = op.Mul(*(op.Max(op.Sub(op.Min(a[i + 2], b[i + 2]), op.Max(a[i], b[i])), 0) for i in (0, 1)))
    areas = [op.Mul(op.Sub(box[2], box[0]), op.Sub(box[3], box[1])) for box in (a, b)]
    return op.Where(op.Greater(shared, 0), op.Div(shared, op.Sub(op.Add(*areas), shared)), 0)


class _Span(NamedTuple):
    """Each box along one axis of the image: where it starts, the size of a bin, and the samples in a bin."""

    start: Value
    bin: Value
    samples: Value
    bins: int
    length: Value


@dataclass
class RoiPooling:
    """RoiAlign written in gathers and sums.

    `mode` is "avg", "max" (of the weighted corners, as ONNX has it) or "peak" (of the interpolated samples).
    """

    op: Ops
    height: int
    width: int
    scale: float
    ratio: int
    aligned: bool
    mode: str

    def __call__(self, x: Value, boxes: Value, images: Value) -> Value:
        """Pool the boxes, on the axes [box, bin row, sample row, bin column, sample column, channel]."""
        op = self.op
        count, channels = size(op, boxes, 0), size(op, x, 1)
        pixels = op.Flatten(op.Transpose(x, perm=[0, 2, 3, 1]), axis=3)
        boxes = op.Sub(op.Mul(op.cast(boxes, dtypes.FLOAT), self.scale), 0.5 if self.aligned else 0)
        rows = self._span(boxes, 1, self.height, size(op, x, 2))
        columns = self._span(boxes, 0, self.width, size(op, x, 3))
        origin = trailing(op, op.cast(op.Mul(op.cast(images, dtypes.INT64), rows.length), dtypes.INT32), 4)
        if self.ratio > 0:
            offsets = op.constant(list(range(self.ratio)), dtypes.FLOAT)
            samples = self._sample(pixels, origin, rows, columns, offsets, offsets)
            pooled = (op.ReduceMean if self.mode == "avg" else op.ReduceMax)(samples, [2, 4], keepdims=0)
        else:
            pooled = self._adaptive(pixels, origin, rows, columns, op.pack(count, self.height, self.width, channels))
        return op.cast(op.Transpose(pooled, perm=[0, 3, 1, 2]), x.dtype)

    def _span(self, boxes: Value, column: int, bins: int, length: Value) -> _Span:
        op = self.op
        start, end = (trailing(op, op.Gather(boxes, at, axis=1), 2) for at in (column, column + 2))
        extent = op.Sub(end, start) if self.aligned else op.Max(op.Sub(end, start), 1)
        each = op.Div(extent, bins)
        samples = op.constant(float(self.ratio)) if self.ratio > 0 else op.Max(op.Ceil(each), 0)
        return _Span(start, each, samples, bins, length)

    def _adaptive(self, pixels: Value, origin: Value, rows: _Span, columns: _Span, shape: Value) -> Value:
        """Return the pooled bins for a sampling ratio of 0, from a Loop that takes one sample of each on a pass."""
        op, average = self.op, self.mode == "avg"
        tall, wide = (
            op.cast(op.ReduceMax(op.Concat([1.0], flat(op, span.samples), axis=0), keepdims=0), dtypes.INT64)
            for span in (rows, columns)
        )

        def add(index: Value, going: Value, total: Value) -> list[Value]:
            row, column = (op.cast(op.pack(at), dtypes.FLOAT) for at in coordinates(op, index, [tall, wide]))
            sample = op.Squeeze(self._sample(pixels, origin, rows, columns, row, column), [2, 4])
            counts = trailing(op, op.And(op.Less(row, rows.samples), op.Less(column, columns.samples)), 1)
            return [going, op.Where(counts, (op.Add if average else op.Max)(total, sample), total)]

        start = op.full(shape, 0 if average else -math.inf, dtypes.FLOAT)
        total = op.loop(op.Mul(tall, wide), op.constant(True), [start], add)[0]
        taken = trailing(op, op.Mul(rows.samples, columns.samples), 1)
        return op.Div(total, op.Max(taken, 1)) if average else op.Where(op.Greater(taken, 0), total, 0)

    def _sample(self, pixels: Value, origin: Value, rows: _Span, columns: _Span, down: Value, across: Value) -> Value:
        op, corners = self.op, []
        pitch = op.cast(columns.length, dtypes.INT32)
        for row, row_weight in self._neighbours(rows, down):
            line = op.Mul(op.Add(origin, trailing(op, row, 2)), pitch)
            for column, column_weight in self._neighbours(columns, across):
                weight = op.Mul(trailing(op, row_weight, 2), op.Unsqueeze(column_weight, [1, 2]))
                values = op.Gather(pixels, op.Add(line, op.Unsqueeze(column, [1, 2])))
                corners.append(op.Mul(op.cast(values, dtypes.FLOAT), trailing(op, weight, 1)))
        return reduce(op.Max if self.mode == "max" else op.Add, corners)

    def _neighbours(self, span: _Span, offsets: Value) -> list[tuple[Value, Value]]:
        """Return the pixel on each side of every sample, and its weight: 0 beyond a pixel outside the image."""
        op = self.op
        bins = op.constant([[index] for index in range(span.bins)], dtypes.FLOAT)
        inside_bin = op.Div(op.Mul(op.Add(offsets, 0.5), span.bin), op.Max(span.samples, 1))
        at = op.Add(op.Add(span.start, op.Mul(bins, span.bin)), inside_bin)
        length = op.cast(span.length, dtypes.FLOAT)
        near = op.And(op.GreaterOrEqual(at, -1), op.LessOrEqual(at, length))
        at = clamped(op, op.Where(near, at, 0), 0, op.Sub(length, 1))
        low = op.Floor(at)
        high, share = op.Min(op.Add(low, 1), op.Sub(length, 1)), op.Sub(at, low)
        pairs = ((low, op.Sub(1, share)), (high, share))
        return [(op.cast(pixel, dtypes.INT32), op.Where(near, weight, 0)) for pixel, weight in pairs]
