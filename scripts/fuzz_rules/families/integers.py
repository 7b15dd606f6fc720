"""Bits, and integers of every width."""

import numpy as np

from ..draft import generator
from ..values import ANY, FLOATS, INDICES, INTEGERS, WIDE, between, eighths, one_of


@generator
def bitwise_logic(g):
    g.opsets(18)
    dtype, shape = g.pick(INTEGERS), g.shape(0, 2, low=0)
    x = g.input(dtype, shape, WIDE)
    for _ in range(g.int(1, 2)):
        op = "Bitwise" + g.pick("And Or Xor Not")
        operands = [x] if op == "BitwiseNot" else [x, g.operand(dtype, g.broadcast(shape), WIDE)]
        x = g.node(op, *operands[:: g.pick([1, -1])])
    return x


@generator
def bit_shift(g):
    g.opsets(*g.pick([(11, 27), (28, 28)]))
    dtype = g.pick([name for name in INTEGERS if g.opset > 27 or name.startswith("u")])
    shape, width = g.shape(0, 2, low=0), np.iinfo(dtype).bits
    counts = between(0, width - 1)  # Longer shifts have a meaning only from opset 28 on.
    if g.opset > 27 and g.chance():
        counts = g.pick([WIDE, between(width - 2, width + 1)])
    x = g.input(dtype, shape, WIDE)
    return g.BitShift(x, g.operand(dtype, g.broadcast(shape), counts), direction=g.pick("LEFT RIGHT"))


@generator
def bit_cast(g):
    """The bits of NaN are left out: the repair gives every NaN the same ones."""
    g.opsets(26)
    width = g.pick(["int8 uint8", "int16 uint16 float16", "int32 uint32 float32", "int64 uint64"])
    source, to = g.pick(width), g.pick(width)
    fill = one_of(0, -0.0, 1e-42, 1e-7, -1.5, 65504, np.inf, -np.inf) if "float" in source and g.chance() else WIDE
    return g.BitCast(g.input(source, g.shape(0, 2, low=0), fill), to=g.element_type(to))


def _integer_step(g, x, dtype, shape):
    other = g.operand(dtype, g.broadcast(shape), WIDE)
    match op := g.pick("Add Sub Mul Div Mod Max Min Abs Neg Sign Where Relu Clip Cast"):
        case "Div" | "Mod":  # Division by 0, and of the least integer by -1, has no result.
            most = np.iinfo(dtype).max
            divisors = [1, 2, 3, 7, most, most // 2 + 2] + [-2, -5, -most] * (not dtype.startswith("u"))
            divisor = g.operand(dtype, g.broadcast(shape), one_of(*divisors))
            return g.node(op, x, divisor, fmod=g.flag() if op == "Mod" and "64" not in dtype else None)
        case "Neg" | "Relu":
            return x if dtype.startswith("u") else g.node(op, x)
        case "Abs" | "Sign":
            return g.node(op, x)
        case "Where":
            return g.Where(g.node(g.pick("Equal Less Greater LessOrEqual GreaterOrEqual"), x, other), x, other)
        case "Clip":
            return g.Clip(x, g.constant(1, dtype), g.constant(100, dtype))
        case "Cast":
            return g.cast(g.cast(x, g.pick([*INTEGERS, "bool"])), dtype)
    return g.node(op, *[x, other][:: g.pick([1, -1])])


@generator
def integer_arithmetic(g):
    g.opsets(16)
    dtype, shape = g.pick(INTEGERS), g.shape(0, 2, low=0)
    x = g.input(dtype, shape, WIDE)
    for _ in range(g.int(1, 3)):
        x = _integer_step(g, x, dtype, shape)
    return g.cast(x, g.pick([*INTEGERS, "float32", "bool"])) if g.chance(0.3) else x


@generator
def casts(g):
    """A float that is out of an integer type's range has no defined cast, so floats start small and positive."""
    g.opsets(9)
    types = [g.pick([*INTEGERS, *FLOATS, "bool"]) for _ in range(g.int(2, 4))]
    exact = not any("float" in dtype for dtype in types[:-1]) and types[-1] != "float16"
    fill = WIDE if exact else one_of(0, 1, 2, 2.75, 100)
    x = g.input(types[0], g.shape(0, 2, low=0), fill)
    for dtype in types[1:]:
        x = g.CastLike(x, g.constant(0, dtype)) if g.opset > 14 and g.chance(0.2) else g.cast(x, dtype)
    return x


@generator
def choice(g):
    dtype, shape = g.pick([*INTEGERS, *FLOATS, "bool", "bool"]), g.shape(0, 3, low=0)
    g.opsets(9)
    x = g.input(dtype, shape, ANY)
    return g.Where(g.operand("bool", g.broadcast(shape)), x, g.operand(dtype, g.broadcast(shape), ANY))


@generator
def slopes(g):
    g.opsets(9)
    dtype, shape = g.pick(FLOATS + INDICES), g.shape(1, 4, high=3)
    return g.PRelu(g.input(dtype, shape), g.operand(dtype, g.broadcast(shape)))


@generator
def timestamps(g):
    """Large integers that are cast to float64, scaled, and then brought back to small numbers."""
    g.opsets(13)
    shape, epoch = g.shape(1, 2), g.pick([1_700_000_000, 1_700_000_000_000, -(2**40)])
    unit = np.float64(g.pick([1, 1000, 60]))
    a, b = (g.Div(g.cast(g.input("int64", shape, between(epoch, epoch + 5000)), "float64"), unit) for _ in range(2))
    match g.pick("Sub Less Equal Floor Ceil Mod offset"):
        case "Floor" | "Ceil" as op:
            return g.Sub(g.node(op, a), g.node(op, b))
        case "Mod":
            return g.Mod(a, np.float64(g.pick([7, 86400])), fmod=1)
        case "offset":
            return g.Sub(a, np.float64(epoch // unit + g.pick([0, 0.25])))
        case op:
            return g.node(op, a, b)


@generator
def float64_arithmetic(g):
    shape = g.shape(0, 3, low=0)
    x = g.cast(g.input(g.pick(["float64", "float32", "int32"]), shape, eighths), "float64")
    for _ in range(g.int(1, 3)):
        x = g.node(g.pick("Add Sub Mul Max"), x, g.operand("float64", g.broadcast(shape), eighths))
    return g.cast(x, g.pick(["float64", "float32", "int64", "bool"]))
