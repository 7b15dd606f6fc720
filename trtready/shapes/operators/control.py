"""If, Loop and Scan, whose subgraphs have been inferred already; and sequences and optionals."""

from collections.abc import Sequence
from typing import TypeAlias

from trtready.graph import Container, Node, Value, dims, dtypes
from trtready.graph.control import runs_to_the_end, scan_outputs, states, trip_count
from trtready.graph.dims import Dim
from trtready.graph.load import claim_of, container_of
from trtready.shapes.registry import Out, Unknown, axis_of, check_count, infers, known_ints, with_size
from trtready.shapes.solver import ShapeError, Solver

Loose: TypeAlias = tuple[Dim | None, ...] | None


def common(shapes: Sequence[Sequence[Dim | None] | None]) -> Loose:
    """What shapes agree on."""
    ranks = {None if shape is None else len(shape) for shape in shapes}
    if len(ranks) != 1 or None in ranks:
        return None
    resolved = [[None if dim is None else dims.resolve(dim) for dim in shape or ()] for shape in shapes]
    return tuple(column[0] if len(set(column)) == 1 else None for column in zip(*resolved, strict=True))


def either(a: Container, b: Container) -> Container:
    """A container that may be one or the other. An empty one says nothing about its elements."""
    filled = [container.element for container in (a, b) if container.length != 0]
    kind = max(a.kind, b.kind, key=len)
    return Container(kind, common(filled), a.length if a.length == b.length else None)


def _named(shape: Loose) -> list[Dim | Unknown] | None:
    return None if shape is None else [Unknown(True) if dim is None else dim for dim in shape]


def _outside(shape: Loose, solver: Solver) -> Loose:
    """Forget the sizes that mean something only inside the subgraph."""
    if shape is None:
        return None
    resolved = (None if dim is None else dims.resolve(dim) for dim in shape)
    return tuple(None if dim is None or solver.is_local(dim) else dim for dim in resolved)


def _one_of(a: Value, b: Value, data: bool, solver: Solver) -> Out:
    if a.container or b.container:
        first, second = (v.container or Container("optional", v.shape, 1) for v in (a, b))
        merged = either(first, second)
        length = merged.length if merged.length is not None and not solver.is_local(merged.length) else None
        return Out(None, a.dtype or b.dtype, container=Container(merged.kind, _outside(merged.element, solver), length))
    shape = _outside(common([a.shape, b.shape]), solver)
    if shape is None:
        return Out(None, a.dtype or b.dtype)
    sizes: list[Dim | Unknown] = []
    for dim, x, y in zip(shape, a.dims, b.dims, strict=True):
        x, y = dims.resolve(x), dims.resolve(y)
        inner = solver.is_local(x) or solver.is_local(y)
        high = max(dims.bounds(x)[1], dims.bounds(y)[1]) if inner else dims.maximum(x, y)
        sizes.append(Unknown(data or dims.from_data(x) or dims.from_data(y), 0, high) if dim is None else dim)
    agreed = a.items == b.items and a.shape == b.shape and not any(map(solver.is_local, a.items or ()))
    return Out(sizes, a.dtype or b.dtype, a.items if agreed else None)


@infers("If")
def if_(node: Node, solver: Solver) -> list[Out]:
    then, otherwise = node.attrs["then_branch"].outputs, node.attrs["else_branch"].outputs
    if len(then) != len(otherwise) or len(then) < len(node.outputs):
        raise ShapeError("has branches that give different numbers of outputs")
    return [_one_of(a, b, node[0].from_data, solver) for a, b in zip(then, otherwise, strict=True)]


def _is_outer(value: Value, solver: Solver) -> bool:
    return value.shape is not None and not any(solver.is_local(dims.resolve(dim)) for dim in value.shape)


def _final(initial: Value, last: Value, starts: bool, solver: Solver) -> Out:
    same = starts and not (initial.container or last.container) and initial.shape != last.shape
    out = _one_of(last if same and _is_outer(last, solver) else initial, last, True, solver)
    sizes = out.shape and [Unknown(True) if isinstance(n, Unknown) else n for n in out.shape]
    return out._replace(shape=sizes, items=None)


def _stacked(value: Value, count: Dim | Unknown, axis: int, solver: Solver) -> Out:
    sizes = _named(_outside(value.shape, solver))
    if sizes is not None:
        sizes.insert(axis_of(axis, len(sizes) + 1), count)
    return Out(sizes, value.dtype)


def surely_positive(dim: Dim, solver: Solver) -> bool:
    """Given that inputs are empty only along the axes where the user said so."""
    dim = dims.resolve(dim)
    filled = [s for s in dims.symbols_of(dim) if s.origin == "input" and s.low == 0 and s not in solver.may_be_empty]
    return dims.at_least(dims.substitute(dim, {symbol: dims.lifted(symbol) + 1 for symbol in filled}), 1)


def most_passes(loop: Node) -> Dim | None:
    trips = trip_count(loop)
    return dims.maximum(dims.resolve(trips.items[0]), 0) if trips is not None and trips.items else None


def surely_starts(loop: Node, solver: Solver) -> bool:
    """Whether a Loop makes its first pass."""
    most, condition = most_passes(loop), loop.optional(1)
    allowed = trip_count(loop) is None or (most is not None and surely_positive(most, solver))
    return allowed and (condition is None or condition.items == (1,))


@infers("Loop")
def loop(node: Node, solver: Solver) -> list[Out]:
    most, starts = most_passes(node), surely_starts(node, solver)
    count = Unknown(True, 0, dims.INFINITY if most is None else most)
    finals = [_final(initial, last, starts, solver) for initial, _, last in states(node)]
    stacks = [
        _stacked(value, most if most is not None and runs_to_the_end(node) else count, 0, solver)
        for value in scan_outputs(node)
    ]
    if not starts:  # After no pass, ONNX Runtime gives 0 for every size that is not a number.
        for index, out in enumerate(stacks):
            sizes = out.shape and [out.shape[0], *(n if isinstance(n, int) else Unknown(True) for n in out.shape[1:])]
            stacks[index] = out._replace(shape=sizes)
    return finals + stacks


@infers("Scan")
def scan(node: Node, solver: Solver) -> list[Out]:
    inputs, results = list(node), node.attrs["body"].outputs
    carried = len(inputs) - node.attrs["num_scan_inputs"]
    axes = node.attrs.get("scan_input_axes") or [0] * (len(inputs) - carried)
    lengths = [
        value.dims[axis_of(axis, value.rank)] for value, axis in zip(inputs[carried:], axes, strict=True) if value.shape
    ]
    for length in lengths[1:]:
        solver.equal(lengths[0], length)
    count = lengths[0] if lengths else Unknown(True)
    axes = node.attrs.get("scan_output_axes") or [0] * (len(results) - carried)
    check_count(axes, len(results) - carried, "axes", "stacked outputs")
    for side, listed in (("input", len(inputs) - carried), ("output", len(results) - carried)):
        if directions := node.attrs.get(f"scan_{side}_directions"):
            check_count(directions, listed, "directions", f"scanned {side}s")
    finals = [_final(initial, last, False, solver) for initial, last in zip(inputs[:carried], results, strict=False)]
    return finals + [_stacked(value, count, axis, solver) for value, axis in zip(results[carried:], axes, strict=True)]


def _sequence(dtype: int, element: Loose, length: Dim | None) -> Out:
    return Out(None, dtype, container=Container("sequence", element, length))


def _held(value: Value) -> Container:
    if value.container is None:
        raise ShapeError("needs a sequence")
    return value.container


@infers("SequenceEmpty")
def sequence_empty(node: Node, solver: Solver) -> Out:
    return _sequence(node.attrs.get("dtype", dtypes.FLOAT), None, 0)


@infers("SequenceConstruct")
def sequence_construct(node: Node, solver: Solver) -> Out:
    return _sequence(node[0].dtype, common([value.shape for value in node]), len(node.inputs))


@infers("SequenceInsert")
def sequence_insert(node: Node, solver: Solver) -> Out:
    held = _held(node[0])
    element = either(held, Container("sequence", node[1].shape, 1)).element
    return _sequence(node[1].dtype, element, None if held.length is None else held.length + 1)


@infers("SequenceErase")
def sequence_erase(node: Node, solver: Solver) -> Out:
    held = _held(node[0])
    return _sequence(node[0].dtype, held.element, None if held.length is None else held.length - 1)


@infers("SequenceAt")
def sequence_at(node: Node, solver: Solver) -> Out:
    return Out(_named(_held(node[0]).element), node[0].dtype)


@infers("SequenceLength")
def sequence_length(node: Node, solver: Solver) -> Out:
    length = _held(node[0]).length
    return Out((), items=None if length is None else [length])


@infers("SplitToSequence")
def split_to_sequence(node: Node, solver: Solver) -> Out:
    x, split = node[0], node.optional(1)
    if x.shape is None:
        return _sequence(x.dtype, None, None)
    axis = axis_of(node.attrs.get("axis", 0), x.rank)
    whole, head, tail = x.dims[axis], x.dims[:axis], x.dims[axis + 1 :]
    if split is None or (split.shape == () and split.ints == [1]):  # For a step of 1, ONNX Runtime heeds keepdims.
        return _sequence(x.dtype, (*head, *([1] if node.attrs.get("keepdims", 1) else []), *tail), whole)
    lengths = known_ints(split)
    if split.shape == () and lengths:
        if lengths[0] < 1:
            raise ShapeError(f"splits into parts of length {lengths[0]}")
        part = lengths[0] if whole % lengths[0] == 0 else None
        return _sequence(x.dtype, (*head, part, *tail), dims.ceil_divide(whole, lengths[0]))
    part = lengths[0] if lengths and len(set(lengths)) == 1 else None
    return _sequence(x.dtype, (*head, part, *tail), split.dims[0] if split.shape else None)


@infers("ConcatFromSequence")
def concat_from_sequence(node: Node, solver: Solver) -> Out:
    held = _held(node[0])
    sizes = _named(held.element)
    if sizes is None:
        return Out(None, node[0].dtype)
    if node.attrs.get("new_axis"):
        sizes.insert(axis_of(node.attrs["axis"], len(sizes) + 1), Unknown(True) if held.length is None else held.length)
        return Out(sizes, node[0].dtype)
    axis = axis_of(node.attrs["axis"], len(sizes))
    part = sizes[axis]
    total = Unknown(True) if held.length is None or isinstance(part, Unknown) else part * held.length
    return Out(with_size(sizes, axis, total), node[0].dtype)


@infers("SequenceMap")
def sequence_map(node: Node, solver: Solver) -> list[Out]:
    length = _held(node[0]).length
    return [_sequence(value.dtype, _outside(value.shape, solver), length) for value in node.attrs["body"].outputs]


@infers("Optional")
def optional(node: Node, solver: Solver) -> Out:
    x = node.optional(0)
    if x is None:
        if "type" not in node.attrs:
            raise ShapeError("has neither an input nor a type")
        kind = "optional sequence" if container_of(node.attrs["type"]) else "optional"
        return Out(None, claim_of(node.attrs["type"]).dtype, container=Container(kind, None, 0))
    if x.container:
        return Out(None, x.dtype, container=Container("optional sequence", x.container.element))
    return Out(None, x.dtype, container=Container("optional", x.shape, 1))


@infers("OptionalGetElement")
def optional_get_element(node: Node, solver: Solver) -> Out:
    x = node[0]
    if x.container is None:
        return Out(x.shape, x.dtype)
    if x.container.kind != "sequence" and x.made_by("Optional") and x.container.length == 0:
        raise ShapeError("reads an optional that holds nothing")
    if x.container.kind == "optional":
        return Out(_named(x.container.element), x.dtype)
    return _sequence(x.dtype, x.container.element, x.container.length if x.container.kind == "sequence" else None)


@infers("OptionalHasElement")
def optional_has_element(node: Node, solver: Solver) -> Out:
    return Out(())
