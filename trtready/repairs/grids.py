"""GridSample in the forms that classic TensorRT refuses or misreads."""

import itertools
from functools import reduce
from typing import NamedTuple

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import clamped, moved, reshaped, size, trailing
from trtready.repairs.shared.windows import inside
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import rule
from trtready.target import classic_parser

_CUBIC = -0.75
_FARTHEST = 2.0**30
"""Positions are held to this, so that they can be cast to integers."""


class _Tap(NamedTuple):
    """One neighbour of every sample along one axis."""

    position: Value
    weight: Value
    is_inside: Value


@rule(classic_parser.renamed_sampling_mode, kind="exact")
def linear_sampling_mode(node: Node, op: Ops) -> list[Value] | None:
    """Classic TensorRT reads GridSample's mode `linear` as `nearest`. The mode is left out, which means the same."""
    return op.redo(node, mode=None) if node.attrs["mode"] == "linear" else None


@rule(classic_parser.renamed_sampling_mode, classic_parser.sampled_volume, kind="rounding", general=True)
def gathered_samples(node: Node, op: Ops) -> Value:
    """Classic TensorRT reads a cubic GridSample as `nearest`, and samples no volumes.

    The neighbours of each sample are gathered, weighted and summed.
    """
    x, grid = op.cast(node[0], dtypes.FLOAT), op.cast(node[1], dtypes.FLOAT)
    axes = x.rank - 2
    lengths = [size(op, x, axis) for axis in range(2, x.rank)]
    pixels = op.Flatten(moved(op, x, 1, -1), axis=-1)
    images = reshaped(op, op.arange(size(op, x, 0)), size(op, x, 0), *[1] * axes)
    # The grid's last axis goes from the input's last axis to its first.
    along = [_taps(node, op, op.Gather(grid, -1 - axis, axis=-1), length) for axis, length in enumerate(lengths)]
    terms = []
    for taps in itertools.product(*along):
        place = images
        for tap, length in zip(taps, lengths, strict=True):
            place = op.Add(op.Mul(place, length), tap.position)
        term = op.Mul(op.Gather(pixels, place), trailing(op, reduce(op.Mul, (tap.weight for tap in taps)), 1))
        if node.attrs.get("padding_mode", "zeros") == "zeros":
            term = op.Where(trailing(op, reduce(op.And, (tap.is_inside for tap in taps)), 1), term, 0)
        terms.append(term)
    return op.cast(moved(op, reduce(op.Add, terms), -1, 1), node[0].dtype)


def _taps(node: Node, op: Ops, coordinates: Value, length: Value) -> list[_Tap]:
    """Return the neighbours along one axis, given coordinates in which the image spans -1 to 1."""
    aligned, mode = node.attrs.get("align_corners", 0), node.attrs.get("mode", "linear")
    span, shifted = op.cast(length, dtypes.FLOAT), op.Add(coordinates, 1)
    at = op.Mul(op.Div(shifted, 2), op.Sub(span, 1)) if aligned else op.Div(op.Sub(op.Mul(shifted, span), 1), 2)
    at = clamped(op, at, -_FARTHEST, _FARTHEST)
    first = op.Round(at) if mode == "nearest" else op.Floor(at)
    taps = []
    for offset in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
        index = bounded = op.Add(op.cast(first, dtypes.INT64), offset)
        if node.attrs.get("padding_mode") == "reflection":
            period = op.Max(op.Mul(op.Sub(length, aligned), 2), 1)
            phase = op.Mod(index, period)
            bounded = op.Where(op.Less(phase, length), phase, op.Sub(op.Sub(period, 1 - aligned), phase))
        weight = _weight(op, mode, op.Abs(op.Sub(op.Sub(at, first), offset)), offset in (0, 1))
        taps.append(_Tap(clamped(op, bounded, 0, op.Sub(length, 1)), weight, inside(op, index, length)))
    return taps


def _weight(op: Ops, mode: str, gap: Value, is_adjacent: bool) -> Value:
    if mode != "cubic":
        return op.Sub(1, gap) if mode == "linear" else op.constant(1.0)
    if is_adjacent:
        return op.Add(op.Mul(op.Sub(op.Mul(gap, _CUBIC + 2), _CUBIC + 3), op.Mul(gap, gap)), 1)
    return op.Mul(op.Mul(op.Sub(gap, 1), _CUBIC), op.Mul(op.Sub(gap, 2), op.Sub(gap, 2)))
