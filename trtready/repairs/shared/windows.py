"""Windows along one axis, gathered into an axis of their own."""

from typing import NamedTuple

from trtready.graph import Node, Value
from trtready.repairs.shared import clamped, size, trailing
from trtready.rewrite.ops import Operand, Ops


class Slide(NamedTuple):
    """The windows along one axis. `positions` has a row for each, and the padded input ends at `padded_end`."""

    positions: Value
    padded_end: Value


def per_axis(node: Node, name: str, count: int, default: int) -> list[int]:
    return list(node.attrs.get(name) or [default] * count)


def slide(op: Ops, node: Node, axis: int, length: Value, kernel: Value, axes: int) -> Slide:
    """Return where the windows of a convolution or a pooling lie along one of its spatial axes."""
    stride, dilation = (per_axis(node, name, axes, 1)[axis] for name in ("strides", "dilations"))
    reach, auto = op.Add(op.Mul(op.Sub(kernel, 1), dilation), 1), node.attrs.get("auto_pad", "NOTSET")
    if auto.startswith("SAME"):
        last = op.Div(op.Sub(length, 1), stride)
        end = op.Add(op.Mul(last, stride), reach)
        before = op.Div(op.Add(op.Max(op.Sub(end, length), 0), int(auto == "SAME_LOWER")), 2)
        end = op.Sub(end, before)
    else:
        pads = [0] * 2 * axes if auto == "VALID" else per_axis(node, "pads", 2 * axes, 0)
        before, end = op.constant(pads[axis]), op.Add(length, pads[axis + axes])
        room = op.Sub(op.Add(before, end), reach)
        last = op.Div(room, stride)
        if node.attrs.get("ceil_mode"):
            last = op.Div(op.Min(op.Add(room, stride - 1), op.Add(length, pads[axis] - 1)), stride)
    starts = op.Sub(op.Mul(op.arange(op.Add(last, 1)), stride), before)
    return Slide(op.Add(trailing(op, starts, 1), op.Mul(op.arange(kernel), dilation)), end)


def inside(op: Ops, positions: Value, length: Value) -> Value:
    return op.And(op.GreaterOrEqual(positions, 0), op.Less(positions, length))


def taps(op: Ops, x: Value, axis: int, positions: Value, fill: Operand = None) -> Value:
    """Gather along an axis. A position outside gives `fill`, or without one the nearest element."""
    length = size(op, x, axis)
    taken = op.Gather(x, clamped(op, positions, 0, op.Sub(length, 1)), axis=axis)
    valid = None if fill is None else inside(op, positions, length)
    if valid is None or (valid.const is not None and valid.const.all()):
        return taken
    return op.Where(trailing(op, valid, x.rank - axis - 1), taken, fill)
