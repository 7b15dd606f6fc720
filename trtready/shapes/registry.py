"""How a shape rule is written, and the helpers that rules share."""

from collections.abc import Callable, Sequence, Sized
from typing import NamedTuple, TypeAlias

from trtready.graph import Container, Node, Shape, Value, dims
from trtready.graph.dims import Dim
from trtready.shapes.solver import ShapeError, Solver, origin_of


class Unknown(NamedTuple):
    """A size that gets a fresh name, with what bounds it."""

    data: bool = False
    low: int = 0
    high: Dim | float = dims.INFINITY


Sizes: TypeAlias = Sequence[Dim | Unknown]


class Out(NamedTuple):
    """One output. A `dtype` of 0 leaves the type to the operator's schema."""

    shape: Sizes | None
    dtype: int = 0
    items: Sequence[Dim] | None = None
    span: tuple[Dim, Dim] | None = None
    container: Container | None = None


Rule: TypeAlias = Callable[[Node, Solver], Out | list[Out]]
RULES: dict[str, Rule] = {}


def infers(ops: str) -> Callable[[Rule], Rule]:
    """Register a rule for the operators named, separated by spaces."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


def axis_of(axis: int, rank: int) -> int:
    """Return an axis counted from the front. Raise `ShapeError` if it is out of range."""
    if not -rank <= axis < rank:
        raise ShapeError(f"has the axis {axis}, but the rank is {rank}")
    return axis % rank


def check_count(things: Sized, count: int, what: str, each: str = "axes") -> None:
    """Raise `ShapeError` unless there are `count` of the things, one for each axis or whatever `each` names."""
    if len(things) != count:
        raise ShapeError(f"has {len(things)} {what} for {count} {each}")


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    return [axis_of(axis, rank) for axis in axes]


def known_ints(value: Value) -> list[int] | None:
    """Return the elements, if all are numbers."""
    if value.items is None:
        return [] if value.sizes == (0,) else value.ints
    numbers = [item for item in value.items if isinstance(item, int)]
    return numbers if len(numbers) == len(value.items) else None


def decided_by(*values: Value | None) -> Unknown:
    """Return an unknown size that follows from the contents of these values."""
    return Unknown(origin_of(value for value in values if value is not None) == "data")


def items_of(value: Value, solver: Solver) -> Shape | None:
    """The elements of a short integer tensor. Those that are not known get a name, the same one at each use."""
    if value.items is not None:
        return value.items
    if value.tensor is not None:
        return tuple(value.ints or ())
    sizes = value.sizes
    if sizes is None or len(sizes) > 1 or (sizes and sizes[0] > 32):
        return None
    origin = origin_of([value])
    count = sizes[0] if sizes else 1
    value.items = tuple(solver.space.symbol(origin, low=-dims.INFINITY, depth=value.depth) for _ in range(count))
    return value.items


def sizes_of(value: Value, solver: Solver) -> Shape | None:
    """The elements of a tensor that the node takes as sizes, which makes them not negative."""
    items = items_of(value, solver)
    for item in items or ():
        solver.at_least(item, 0)
    return None if items is None else tuple(map(dims.resolve, items))


def broadcast_shapes(shapes: Sequence[Shape], solver: Solver) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result and shape:
            longer, shorter = (result, shape) if len(result) >= len(shape) else (shape, result)
            lead = len(longer) - len(shorter)
            result = longer[:lead] + tuple(map(solver.broadcast, longer[lead:], shorter))
    return result


def with_size(shape: Sizes, axis: int, size: Dim | Unknown) -> list[Dim | Unknown]:
    return [*shape[:axis], size, *shape[axis + 1 :]]
