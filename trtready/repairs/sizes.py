"""Sizes that are computed from the contents of tensors."""

import math
from typing import Any

from trtready.graph import MOST_ITEMS, Graph, Model, Node, Value, dims, dtypes
from trtready.graph.control import ENDLESS
from trtready.graph.data_sizes import makes_data_size, size_operands
from trtready.graph.dims import Symbol
from trtready.graph.edit import Editor, Operand
from trtready.graph.operators import READS_ONLY_SHAPES, names
from trtready.repairs.resampling import unusual_resize
from trtready.repairs.shared import lowest
from trtready.repairs.shared.extremes import greatest
from trtready.repairs.shared.measuring import unbounded_symbols
from trtready.repairs.shared.rounding import lost_in_sum, minus_product
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, model_rule, rule
from trtready.target import selection

_ONE_FOR_EACH_AXIS = ("dilations", "kernel_shape", "output_shape", "strides")
_SIZE_ARITHMETIC = names("Add Cast Concat Div Gather Max Min Mul Neg Reshape Slice Split Squeeze Sub Unsqueeze")


# After the loops, which have a better way for a Resize whose size changes from pass to pass.
@rule(selection.data_sized_resize, kind="rounding", phase=Phase.TYPES)
def data_sized_resize(node: Node, op: Ops) -> Value:
    """TensorRT for RTX cannot resize along an axis whose length depends on the data. Gathers do it instead."""
    return unusual_resize(node, op)


@rule(selection.data_sized_signal, kind="exact")
def data_sized_signal(node: Node, op: Ops) -> Value:
    """TensorRT for RTX may fail on a 1-D convolution whose length depends on the data. It gets a height of 1."""
    attrs = {name: (1, *node.attrs[name]) for name in _ONE_FOR_EACH_AXIS if name in node.attrs}
    if "pads" in node.attrs:
        attrs["pads"] = (0, node.attrs["pads"][0], 0, node.attrs["pads"][1])
    if "output_padding" in node.attrs:
        attrs["output_padding"] = (0, *node.attrs["output_padding"])
    lifted = [op.Unsqueeze(node[0], [2]), op.Unsqueeze(node[1], [2]), node.optional(2)]
    return op.Squeeze(op.redo(node, lifted, **attrs)[0], [2])


@rule("Range", kind="rounding")
def data_sized_float_range(node: Node, op: Ops) -> Value | None:
    """A Range of floats has ends that are computed from data. It is counted in integers, so that it can be bounded."""
    start, end, step = map(op.scalar, node)
    if start.dtype not in dtypes.FLOATS or not makes_data_size(node):
        return None
    if start.dtype == dtypes.FLOAT:
        count = _exact_count(op, start, end, step)
    else:
        count = op.Ceil(op.Div(op.Sub(end, start), step))
    return op.Add(op.Mul(op.cast(op.arange(op.cast(count, dtypes.INT64)), start.dtype), step), start)


def _exact_count(op: Ops, start: Value, end: Value, step: Value) -> Value:
    """Return `ceil((end - start) / step)` as ONNX Runtime has it, which computes it in float64.

    In float32, 1.2 / 0.1 rounds to 12, though it is a little more. So the count is the nearest whole number, and one
    more if that many steps fall short.
    """
    span = op.Sub(end, start)
    nearest = op.Round(op.Div(span, step))
    rest = minus_product(op, span, nearest, step)
    lost = lost_in_sum(op, end, op.Neg(start), span)
    falls_short = op.Greater(op.Mul(op.Add(rest, lost), op.Sign(step)), 0)
    return op.Add(nearest, op.cast(falls_short, dtypes.FLOAT))


@model_rule(kind="exact", phase=Phase.SIZES)
def size_from_input(model: Model, op: Ops) -> None:
    """A size is computed from the contents of an input, so TensorRT would take that input for a shape tensor.

    It refuses a float or boolean one, and wants a range of values for an integer one. The size passes through
    a CumSum of one element, which changes nothing, but makes it a size that the engine reads as it runs.
    An integer input whose values are given with --min-shapes and --max-shapes stays a shape tensor, which is faster.
    """
    sources = _sources(model.graph)
    reached = {value for value in model.graph.inputs if value.name not in op.settings.shape_inputs}
    for node in model.graph.walk() if sources else ():
        if node.subgraphs or (node.op not in READS_ONLY_SHAPES and not reached.isdisjoint(node.inputs)):
            reached.update(node.outputs)
    with op.editor() as edit:
        for source in sources:
            if source in reached and source.shape is not None and _before_fence(source) is source:
                place = edit.after(source)
                total = place.add("CumSum", place.add("Unsqueeze", source, [0]), 0)
                edit.reroute(source, place.add("Squeeze", total, [0]), outputs=False)
                op.record(source.node or source.name)


@model_rule(kind="exact", phase=Phase.SIZES)
def unbounded_size(model: Model, op: Ops) -> None:
    """A size is computed from data, and TensorRT cannot see a bound on it.

    Where the operators before it limit the size, that bound is written out. Any other such size is held to
    `--size-limit`, if that is given. A run that passes the limit gives NaN throughout its float outputs, and the
    lowest value throughout its signed integer ones. If no float output is sure to show it, the run fails too.
    """
    with op.editor() as edit:
        excesses, limited = _bound_sizes(model, op, edit)
        excesses = [*op.excesses, *excesses]
        if excesses:
            _show_excess(model, op, edit, excesses, limited)
            op.excesses.set_inputs([])
            limit = op.settings.size_limit
            op.note(f"Sizes that depend on data are held to {limit}. A run that needs more gives NaN, or fails.")


def _bound_sizes(model: Model, op: Ops, edit: Editor) -> tuple[list[Value], set[Symbol]]:
    """Put a Min after each unbounded size.

    Return the flags that are true in a run that passes `--size-limit`, and the sizes that are held to it.
    """
    limit, sources = op.settings.size_limit, _sources(model.graph)
    loose = _unbounded_symbols(model) if sources else set()
    outermost = {*model.graph.inputs, *(value for node in model.graph.nodes for value in node.outputs)}
    excesses, limited = [], set[Symbol]()
    for source in sources:
        original = _before_fence(source)
        symbols = [dims.as_symbol(dims.resolve(item)) for item in source.items or original.items or ()]
        if loose.isdisjoint(symbols) or original.name in op.settings.shape_inputs:
            continue
        high, terms = greatest(original)
        proven = high < ENDLESS if limit is None else high <= limit and terms is None
        if not proven and (limit is None or source not in outermost):
            continue
        ceiling = math.ceil(high) if proven else limit
        most = [ceiling if symbol in loose else ENDLESS for symbol in symbols]
        place = edit.after(source)
        bound = op.constant(most if original.rank else most[0] or 0, original.dtype)
        if proven and terms is not None:
            bound = place.add("Mul", bound, place.add("Size", terms))
        source.items = original.items = None
        edit.reroute(source, place.add("Min", source, bound), outputs=False)
        if not proven:
            excesses.append(place.add("Greater", source, bound))
            limited.update(symbol for symbol in symbols if symbol)
        op.record(original.node or original.name)
    return excesses, limited


def _show_excess(model: Model, op: Ops, edit: Editor, excesses: list[Value], limited: set[Symbol]) -> None:
    """Overwrite the outputs of a run in which any of the flags in `excesses` is true."""

    def add(kind: str, *operands: Operand, **attrs: Any) -> Value:
        return edit.at_end(model.graph, ("--size-limit", kind)).add(kind, *operands, **attrs)

    def shows_nan(value: Value) -> bool:
        """Whether an output is of floats, and cannot be empty for another reason than the limit."""
        found = {symbol for dim in value.shape or () for symbol in dims.symbols_of(dims.resolve(dim))}
        return value.dtype in dtypes.FLOATS and all(s.origin != "data" or s in limited for s in found)

    flags = [add("Reshape", add("Cast", excess, to=dtypes.INT32), [-1]) for excess in excesses]
    worst = add("ReduceMax", add("Concat", *flags, axis=0))
    outputs = model.graph.outputs
    if not any(map(shows_nan, outputs)):
        # Force a Reshape to fail at run time: it makes pairs of 2 elements in a good run, and of 3 in a bad one.
        # The CumSum keeps the inputs from becoming shape tensors.
        length = add("Add", add("Cast", add("CumSum", worst, 0), to=dtypes.INT64), [2])
        pairs = add("Reshape", add("Expand", worst, length), [-1, 2])
        worst = add("ReduceMax", pairs, keepdims=0)
    over = add("Cast", add("Reshape", worst, []), to=dtypes.BOOL)
    for index, value in enumerate(outputs):
        if value.dtype in dtypes.FLOATS | dtypes.SIGNED:
            mark = math.nan if value.dtype in dtypes.FLOATS else lowest(value.dtype)
            outputs[index] = add("Where", over, op.constant(mark, value.dtype), value)
        elif value.dtype in dtypes.UNSIGNED or value.dtype == dtypes.BOOL:
            outputs[index] = add("Where", over, op.constant(0, value.dtype), value)
    model.graph.exit.set_inputs(outputs)


def unbounded_sizes(model: Model) -> list[Value]:
    """Return the values that `--size-limit` would bound. A builder that fails on a tensor's volume may need that."""
    loose = _unbounded_symbols(model)
    held = [v for v in _sources(model.graph) if any(dims.as_symbol(dims.resolve(n)) in loose for n in v.items or ())]
    return list(map(_before_fence, held))


def _unbounded_symbols(model: Model) -> set[Symbol]:
    return unbounded_symbols((value for node in model.graph.walk() for value in node.outputs), {})


def _sources(graph: Graph) -> list[Value]:
    """Return the values that sizes are computed from: the start of each chain of shape arithmetic."""
    pending = [value for node in graph.walk() for value in size_operands(node)]
    seen, found = set(pending), []
    while pending:
        value = pending.pop()
        node = value.node
        if node is not None and node.op in READS_ONLY_SHAPES:
            continue
        operands = [operand for operand in node or () if operand.tensor is None]
        passes_on = node and node.op in _SIZE_ARITHMETIC and all(map(_is_short, operands)) and not _is_lookup(node)
        if not passes_on or _before_fence(value) is not value:
            found.append(value)
        else:
            pending += [operand for operand in operands if operand not in seen]
            seen.update(operands)
    return found


def _is_short(value: Value) -> bool:
    sizes = value.sizes
    return value.dtype in (dtypes.INT32, dtypes.INT64) and sizes is not None and math.prod(sizes) <= MOST_ITEMS


def _is_lookup(node: Node) -> bool:
    return node.op in ("Gather", "Slice") and (node[0].items is None or any(v.tensor is None for v in list(node)[1:]))


def _before_fence(value: Value) -> Value:
    """Return the value that `size_from_input` passed through a CumSum to give this one, or else this one."""
    squeeze = value.made_by("Squeeze")
    total = squeeze and squeeze[0].made_by("CumSum")
    row = total and total[0].made_by("Unsqueeze")
    if squeeze and total and row and squeeze[-1].ints == total[1].ints == row[1].ints == [0]:
        return row[0]
    return value
