"""What the search knows beforehand about the nodes that it may return to float32."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from trtready.graph import Node
from trtready.graph.operators import MOVERS, READS_ONLY_SHAPES, names
from trtready.precision import PRODUCTS, benefits_from_half
from trtready.precision.needs import Reasons
from trtready.precision.summary import work_of
from trtready.profiles.cost import volume
from trtready.profiles.sizing import Point

_ELEMENT_COST = 20
"""Writing one element, or reading one weight, takes about as long as this many multiply-adds."""
_FOLLOWERS = MOVERS | READS_ONLY_SHAPES
_EXACT = MOVERS | names("Abs Cast Clip Max MaxPool Min Neg ReduceMax ReduceMin Relu Where")
_EXACT_ROUNDINGS, _PRODUCT_ROUNDINGS = 0.05, 3
"""An exact operator rounds only an operand that comes in float32. A product rounds two operands and its result."""


@dataclass(frozen=True)
class Unit:
    """Nodes that keep one type."""

    kind: Hashable
    """Is equal for the same operators on the same sizes, as in each block of a transformer."""
    worth: float
    """What half precision saves here."""
    roundings: float
    """How many tensors it rounds."""
    is_costly: bool
    """Whether it has a product or a large table."""


def units_of(groups: Sequence[list[Node]], kept: Reasons, point: Point) -> dict[str, Unit]:
    """Return the groups that are in half precision, by their first nodes' names. Movers follow their neighbours."""
    free = (group for group in groups if group[0] not in kept)
    return {g[0].name: _unit(g, point) for g in free if g[0].op not in _FOLLOWERS or benefits_from_half(g[0])}


def _unit(group: list[Node], point: Point) -> Unit:
    weights = sum(value.tensor.size for node in group for value in node if value.tensor)
    elements = weights + sum(volume(node.output.shape or (), point) for node in group)
    return Unit(
        kind=tuple((node.op, *(value.tensor.shape for value in node if value.tensor)) for node in group),
        worth=1 + sum(work_of(node, point) for node in group) + _ELEMENT_COST * elements,
        roundings=sum(map(_roundings, group)),
        is_costly=any(map(benefits_from_half, group)),
    )


def _roundings(node: Node) -> float:
    return _PRODUCT_ROUNDINGS if node.op in PRODUCTS else _EXACT_ROUNDINGS if node.op in _EXACT else 1
