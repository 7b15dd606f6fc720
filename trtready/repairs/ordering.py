"""The order of int64 values, which ONNX Runtime gets wrong when two of them first differ in bit 31."""

import numpy as np

from trtready.graph import Node, Value, dims, dtypes
from trtready.graph.operators import MOVERS, READS_ONLY_SHAPES, SELECTORS, names
from trtready.repairs.shared import floor_divide
from trtready.repairs.shared.integers import range_of
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule

_WORD = 1 << 32
_HALF_WORD = 1 << 31
_POSITIONS = READS_ONLY_SHAPES | (SELECTORS - {"Compress", "Unique"}) | names("ArgMax ArgMin")
_NO_WIDER = MOVERS | names("Abs Add Clip Max Min Neg Range ReduceMax ReduceMin Sub Where")
"""Operators whose results are taken to fit in 32 bits if their operands do."""
_DEEPEST = 12


@rule("Clip Max Min ReduceMax ReduceMin Sign", kind="exact", phase=Phase.SIZES, last=True)
def wide_integer_order(node: Node, op: Ops) -> Value | None:
    """Another repair wrote an int64 Max, Min, Clip or Sign, which ONNX Runtime gets wrong for values above 2^31.

    Comparisons replace it, so that the prepared model is right there too. A reduction takes the high words first,
    and then the low ones.
    """
    x = node[0]
    if not node.rules or x.dtype != dtypes.INT64:
        return None
    seen: dict[Value, bool] = {}
    operands = [value for value in node if value.tensor or not _bounds_a_size(node)]
    if not any(_may_be_wide(op, value, _DEEPEST, seen) for value in operands):
        return None
    if node.op == "Sign":
        return op.Sub(op.cast(op.Greater(x, 0), x.dtype), op.cast(op.Less(x, 0), x.dtype))
    if node.op.startswith("Reduce"):
        return _reduced_by_words(node, op)
    for index, other in enumerate(node.inputs[1:]):
        if other is not None:
            raises = node.op == "Max" or (node.op == "Clip" and index == 0)
            x = op.Where(op.Less(x, other) if raises else op.Greater(x, other), other, x)
    return x


def _bounds_a_size(node: Node) -> bool:
    """Whether this is the Min or Max of a count in another operator's formula. The builder has to see such bounds."""
    return node.op in ("Max", "Min") and node.output.items is not None and node.origin[1] not in ("Clip", "Max", "Min")


def _may_be_wide(op: Ops, x: Value, steps: int, seen: dict[Value, bool]) -> bool:
    """Whether `x` may hold numbers that int32 does not. Sizes and positions never do."""
    if x.dtype != dtypes.INT64:
        return False
    if x.const is not None:
        # A constant that is larger still differs from any narrow operand in its high word, and is ordered rightly.
        sizes = np.maximum(x.const, ~x.const)
        return bool(((sizes >= _HALF_WORD) & (sizes < _WORD)).any())
    if x not in seen:
        low, high = range_of(op, x)
        if _is_size_or_position(x) or -_HALF_WORD <= low <= high < _HALF_WORD:
            seen[x] = False
        elif steps and (maker := x.made_by(*_NO_WIDER)):
            seen[x] = any(_is_large(value) or _may_be_wide(op, value, steps - 1, seen) for value in maker)
        else:
            seen[x] = True
    return seen[x]


def _is_size_or_position(x: Value) -> bool:
    """Whether `x` is a size or an index. So is a cast from float32, whose whole numbers are exact only to 2^24."""
    cast = x.made_by("Cast")
    if not x.from_data or x.made_by(*_POSITIONS) or (cast and cast[0].dtype in dtypes.FLOATS - {dtypes.DOUBLE}):
        return True
    return x.items is not None and all(symbol.low >= 0 for item in x.items for symbol in dims.symbols_of(item))


def _is_large(x: Value) -> bool:
    return x.dtype == dtypes.INT64 and x.const is not None and bool((np.maximum(x.const, ~x.const) >= _HALF_WORD).any())


def _reduced_by_words(node: Node, op: Ops) -> Value:
    def reduced(words: Value, **attrs: int) -> Value:
        return op.redo(node, [words, *node.inputs[1:]], **attrs)[0]

    high = op.cast(floor_divide(op, node[0], _WORD), dtypes.INT32)
    low = op.cast(op.Sub(op.Mod(node[0], _WORD), _HALF_WORD), dtypes.INT32)
    worst = -_HALF_WORD if node.op == "ReduceMax" else _HALF_WORD - 1
    contenders = op.Where(op.Equal(high, reduced(high, keepdims=1)), low, worst)
    best_high, best_low = (op.cast(reduced(words), dtypes.INT64) for words in (high, contenders))
    return op.Add(op.Mul(best_high, _WORD), op.Add(best_low, _HALF_WORD))
