"""Limits on sizes, past which TensorRT builds an engine all the same, and cuts its results short."""

from collections.abc import Mapping

from trtready.graph import Node, dims
from trtready.graph.dims import Bound, Dim, Symbol

MOST_TOP_K = 3840
MOST_CANDIDATES = 5000
"""How many pairs of a box and a class classic TensorRT's NonMaxSuppression considers in one image."""

Ranges = Mapping[Symbol, tuple[int, int]]
"""The least and greatest size of input dimensions."""


def size_range(dim: Dim, ranges: Ranges) -> tuple[Bound, Bound]:
    """Return bounds on a size while the inputs keep to `ranges`."""
    dim = dims.resolve(dim)
    bounded: dict[Symbol, Dim] = {}
    for symbol in dims.symbols_of(dim):
        low, high = ranges.get(symbol, (symbol.low, symbol.high))
        if symbol.ceiling is not None:
            high = min(high, size_range(symbol.ceiling, ranges)[1])
        bounded[symbol] = int(low) if low == high else symbol.space.symbol("shape", low=low, high=high)
    return dims.bounds(dims.substitute(dim, bounded))


def most_kept(node: Node, ranges: Ranges) -> Bound:
    """Return the greatest count of elements that a TopK may keep."""
    axis = node.attrs.get("axis", -1)
    return min(size_range(value.dims[axis], ranges)[1] for value in (node[0], node.output))


def most_candidates(node: Node, ranges: Ranges) -> Bound:
    """Return the greatest count of scores in one image that a NonMaxSuppression may be given."""
    return size_range(dims.product(node[1].dims[1:]), ranges)[1]
