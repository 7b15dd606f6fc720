"""Infer the facts about one node's outputs from those about its inputs."""

from collections.abc import Sequence
from functools import cache

from trtready.errors import BUGS, internal_fault
from trtready.graph import MOST_ITEMS, Model, Node, Shape, UnknownRank, Value, dims, dtypes, is_random, schemas
from trtready.graph.dims import Dim, Expr
from trtready.graph.operators import READS_ONLY_SHAPES
from trtready.shapes import fallback
from trtready.shapes.form import check_form
from trtready.shapes.operators import control, elementwise, indexing, layout, linear, making, windows
from trtready.shapes.registry import RULES, Out, Sizes, Unknown
from trtready.shapes.solver import ShapeError, Solver

FAMILIES = (control, elementwise, indexing, layout, linear, making, windows)
HEAVIEST = 48
"""An expression with more atoms than this gets a plain name, which keeps the cost of a node constant."""


def has_rule(op: str) -> bool:
    return op in RULES


def infer(node: Node, solver: Solver, model: Model, given: list[Out] | None = None) -> None:
    """Set the facts about the outputs, or `node.fault` if it is invalid. `given` replaces the shape rule's result."""
    solver.node, node.fault = node, ""
    results: list[Out] = []
    try:
        check_form(node)
        rule = RULES.get(node.op)
        found = given or (rule(node, solver) if rule else fallback.infer(node, model))
        results = found if isinstance(found, list) else [found]
    except UnknownRank:
        pass
    except ShapeError as error:
        node.fault = str(error)
    except BUGS as error:
        raise internal_fault(f"the shape rule for {node.op}", error) from error

    if node.op in READS_ONLY_SHAPES and not node.fault:
        from_data = node[0].shape is None or any(map(dims.from_data, node[0].dims))
    else:
        from_data = any(value.from_data for value in node) or is_random(node) or bool(node.subgraphs)
    for index, value in enumerate(node.outputs):
        out = results[index] if index < len(results) else Out(None)
        before = value.dtype, value.shape, value.items, value.container
        dtype = out.dtype or _schema_type(node, index) or model.claims.get(value.name, (dtypes.UNKNOWN,))[0]
        _set(value, out, dtype, from_data, solver)
        if before != (value.dtype, value.shape, value.items, value.container):
            for consumer in value.uses:
                consumer.dirty = True


def inherit(old: Value, new: Value, solver: Solver) -> None:
    """`new` takes the place of `old`, so what was known of one's shape holds for the other."""
    if old.shape is None or old.shape == new.shape or new.container or old.container:
        return
    if new.shape is None:
        new.shape = old.shape
    elif len(new.shape) == len(old.shape):
        for a, b in zip(old.shape, new.shape, strict=True):
            if any((symbol := dims.as_symbol(dim)) and symbol.origin != "input" for dim in (a, b)):
                solver.learn_equal(a, b)


def _set(value: Value, out: Out, dtype: int, from_data: bool, solver: Solver) -> None:
    shape = None if out.shape is None else _name_unknowns(out.shape, value.shape, value.node, solver)
    items = out.items
    if items is not None and not (len(items) <= MOST_ITEMS and all(map(_is_light, items))):
        items = None
    if items is not None:
        from_data = any(map(dims.from_data, items))
        items = tuple(items)
    elif shape == value.shape and dtype == value.dtype and value.items is not None:
        items = value.items
    elif dtype == dtypes.INT64 and shape in ((), (1,)):
        items = (solver.fresh("data" if from_data else "shape", -dims.INFINITY),)
    value.dtype, value.shape, value.items, value.span, value.container = dtype, shape, items, out.span, out.container
    value.from_data, value.depth, value.stamp = from_data, solver.depth, -1 if solver.space.version else 0


def _is_light(dim: Dim) -> bool:
    return dim.weight <= HEAVIEST if isinstance(dim, Expr) else -(2**63) <= dim < 2**63


def _name_unknowns(sizes: Sizes, earlier: Shape | None, node: Node | None, solver: Solver) -> Shape:
    """A size that is still unknown keeps the name that it had, and one that is now known teaches that name."""
    before: Sequence[Dim | None] = earlier if earlier and len(earlier) == len(sizes) else [None] * len(sizes)
    shape = []
    for size, old in zip(sizes, before, strict=True):
        if isinstance(size, Expr) and size.weight > HEAVIEST:
            size = Unknown(dims.from_data(size))
        if isinstance(size, Unknown):
            data = size.data or any(dims.from_data(dim) for value in node or () for dim in value.shape or ())
            size = solver.fresh("data" if data else "shape", size.low, size.high) if old is None else dims.resolve(old)
        elif old is not None and old != size and (symbol := dims.as_symbol(old)) and symbol.origin != "input":
            solver.learn_equal(old, size)
        shape.append(size)
    return tuple(shape)


def _schema_type(node: Node, index: int) -> int:
    positions, fixed = _type_sources(node.op, index)
    for position in positions:
        if (value := node.optional(position)) is not None and value.dtype:
            return value.dtype
    return fixed


@cache
def _type_sources(op: str, index: int) -> tuple[tuple[int, ...], int]:
    """The inputs that share an output's type, and the type itself where there is only one."""
    found = schemas.signature(op)
    if found is None or not found.outputs or found.mixed:
        return (), dtypes.UNKNOWN
    variable = found.output_variable(index)
    allowed = found.allowed[variable]
    if len(allowed) == 1:
        return (), next(iter(allowed))
    return tuple(i for i, name in enumerate(found.inputs) if name == variable), dtypes.UNKNOWN
