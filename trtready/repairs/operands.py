"""Operands of a type or shape that ONNX forbids. No runtime gives these nodes a meaning, so the rules choose one."""

import numpy as np

from trtready.graph import Graph, Model, Node, Value, dims, dtypes
from trtready.graph.dtypes import PLAIN
from trtready.graph.load import claim_of
from trtready.graph.operators import names
from trtready.repairs.shared.squeezing import axes_to_squeeze
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, model_rule, rule
from trtready.shapes.bodies import slot_of
from trtready.target.operands import ill_typed, mixed_groups, needed_casts, types_of
from trtready.target.operators import REDUCTIONS
from trtready.target.sizes import size_range

_LOGIC = {"BitwiseAnd": "And", "BitwiseNot": "Not", "BitwiseOr": "Or", "BitwiseXor": "Xor"}
_LOGIC |= {"Add": "Or", "Max": "Or", "Min": "And", "Mul": "And"}
_SELECTING = names("Abs Clip GlobalMaxPool MaxPool Neg PRelu ReduceMax ReduceMin Relu Sign TopK")
_CHANNELS_FIRST = ("BatchNormalization", "Conv", "ConvTranspose", "InstanceNormalization")
_KEEPS_LAYOUT = ("Add", "AveragePool", "Concat", "MaxPool", "Mul", "Sub", "Sum")
_VECTORS = names(REDUCTIONS + " Reshape Slice Squeeze Tile TopK")


@rule(ill_typed, kind="interpretation", phase=Phase.MEND)
def mixed_operand_types(node: Node, op: Ops) -> list[Value] | None:
    """Operands that must share a type do not, as after a missing Cast or a half-finished float16 conversion.

    Where the file states one type for all of them, they get it. Otherwise floats win over integers and the wider
    type over the narrower, as in PyTorch. A float constant takes the type of the float tensor beside it if it fits.
    """
    groups = mixed_groups(node.op, types_of(node))
    if not groups:
        return None
    inputs = list(node.inputs)
    for group in groups:
        dtype = _common_type([node[index] for index in group], op.model)
        for index in group:
            inputs[index] = op.force(op.cast(node[index], dtype))
    return op.redo(node, inputs)


def _common_type(values: list[Value], model: Model) -> int:
    types = {value.dtype for value in values}
    if len(types) == 1:
        return types.pop()
    if not types & dtypes.FLOATS:
        promoted = dtypes.from_numpy(np.result_type(*map(dtypes.to_numpy, types)))
        return promoted if promoted in dtypes.INTEGERS else dtypes.INT64
    floats = [value for value in values if value.dtype in dtypes.FLOATS]
    computed = [value for value in floats if value.tensor is None] or floats
    stated = {claim.dtype if (claim := model.claims.get(value.name)) else value.dtype for value in computed}
    for choice in (stated & types, {value.dtype for value in computed}):
        if len(choice) == 1 and choice <= dtypes.FLOATS and all(_survives(value, *choice) for value in values):
            return choice.pop()
    return dtypes.DOUBLE if dtypes.DOUBLE in types else dtypes.FLOAT


def _survives(value: Value, dtype: int) -> bool:
    """Whether no element of a constant overflows, and a lone one does not vanish."""
    before = value.const
    if before is None or value.dtype == dtype:
        return True
    with np.errstate(over="ignore"):
        after = before.astype(dtypes.to_numpy(dtype))
    return bool((np.isinf(after) == np.isinf(before)).all()) and (before.size != 1 or after.any() == before.any())


@rule(ill_typed, kind="interpretation", phase=Phase.MEND)
def forbidden_operand_type(node: Node, op: Ops) -> list[Value] | None:
    """An operand has a type that ONNX does not allow there, such as a uint8 condition or float16 scales.

    Indices, sizes and conditions are cast. On booleans, a sum counts, Add is Or and Mul is And, as in PyTorch.
    A function of floats gives float32 for integers.
    """
    casts = needed_casts(node.op, types_of(node))
    if not casts:
        return None
    x, stated = node[0], op.model.claims.get(node.output.name)
    if 0 in casts and x.dtype == dtypes.BOOL and node.op in _LOGIC and (not stated or stated.dtype == dtypes.BOOL):
        return op.multi(_LOGIC[node.op], 1, *node)
    if 0 in casts and x.dtype not in dtypes.FLOATS and node.op in ("Ceil", "Floor", "Round"):
        return [x]
    results = op.redo(
        node, [value and op.cast(value, casts.get(i, value.dtype)) for i, value in enumerate(node.inputs)]
    )
    return [op.cast(results[0], x.dtype), *results[1:]] if node.op in _SELECTING else results


@rule("If Loop", kind="interpretation", phase=Phase.PATTERN)
def mixed_subgraph_types(node: Node, op: Ops) -> list[Value] | None:
    """The branches of an If give different types, or a Loop's state changes type, as after a float16 conversion.

    Branches are cast to a common type, and a Loop's state back to the type that it started with.
    """
    if node.op == "If":
        pairs = zip(*(graph.outputs for graph in node.subgraphs), strict=True)
        wanted = [_common_type([a, b], op.model) if {a.dtype, b.dtype} <= PLAIN else 0 for a, b in pairs]
    else:
        wanted = [0, *(value.dtype if value.dtype in PLAIN else 0 for value in node.attrs["body"].inputs[2:])]

    def casts(outputs: list[Value]) -> dict[int, int]:
        pairs = enumerate(zip(outputs, wanted, strict=False))
        return {i: to for i, (value, to) in pairs if to and value.dtype not in (0, to) and not value.container}

    def mended(graph: Graph) -> Graph:
        def body(*inputs: Value) -> list[Value]:
            outputs, needed = op.inline(graph, inputs), casts(graph.outputs)
            return [op.cast(value, needed.get(index, value.dtype)) for index, value in enumerate(outputs)]

        return op.subgraph(list(map(slot_of, graph.inputs)), body)

    wrong = {name: graph for name, graph in node.attrs.items() if isinstance(graph, Graph) and casts(graph.outputs)}
    return op.redo(node, **{name: mended(graph) for name, graph in wrong.items()}) if wrong else None


@rule("Pow", kind="interpretation", phase=Phase.MEND)
def fractional_power_of_integers(node: Node, op: Ops) -> Value | None:
    """A power of integers is declared a float, as in PyTorch, but ONNX would cut it to an integer. The base is cast."""
    name, declared = node.output.name, op.model.declared_outputs
    stated = claim_of(declared[name].type) if name in declared else op.model.claims.get(name)
    if node[0].dtype not in dtypes.INTEGERS or stated is None or stated.dtype not in dtypes.FLOATS:
        return None
    return op.Pow(op.cast(node[0], stated.dtype), node[1])


@model_rule(kind="interpretation", phase=Phase.PATTERN)
def misstated_output_type(model: Model, op: Ops) -> None:
    """An output is computed in another type than the file declares, and is cast to the declared one.

    A float is never cut down to a declared integer, nor a number to a declared boolean: the output keeps its type.
    """
    graph = model.graph
    with op.editor() as edit:
        for index, (name, value) in enumerate(zip(model.output_names, graph.outputs, strict=True)):
            stated = claim_of(model.declared_outputs[name].type).dtype if name in model.declared_outputs else 0
            holds = dtypes.FLOATS if value.dtype in dtypes.FLOATS else PLAIN - {dtypes.BOOL}
            if value.dtype in PLAIN and stated in holds and stated != value.dtype and not value.container:
                graph.exit.set_input(index, edit.at_end(graph).add("Cast", value, to=stated, name=f"{name}/Cast"))
                op.record(name)


@rule("PRelu", kind="interpretation", phase=Phase.MEND)
def channel_slope(node: Node, op: Ops) -> Value | None:
    """A PRelu has one slope for each channel in a flat list, as MXNet writes it, which ONNX lays along the width.

    The slopes move to the channel axis. Where the map is as wide as it has channels, the node runs as it is. It is
    then left alone, unless the file says that it is from MXNet, or has another such PRelu that cannot run.
    """
    x, slope = node
    if x.rank < 2 or [dim for dim in slope.dims if dim != 1] != [x.dims[1]]:
        return None
    moved = [x.dims[1], *[1] * (x.rank - 2)]
    if slope.rank <= x.rank and list(slope.dims[1 - x.rank :]) == moved:
        return None
    facing = [(own, other) for own, other in zip(slope.dims[::-1], x.dims[::-1], strict=False) if own != 1]
    if slope.rank > x.rank or any(dims.differ(own, other) for own, other in facing):
        _note_misplaced_slopes(op)
    elif slope.rank != 1 or not _is_channels_first(x):
        return None
    elif _is_from_mxnet(op.model):
        op.overrules_original = True
    elif not op.has_misplaced_slopes and not _has_other_widths(op, x):
        return None
    return op.PRelu(x, op.Reshape(slope, [-1, *[1] * (x.rank - 2)]))


def _is_from_mxnet(model: Model) -> bool:
    return "mxnet" in f"{model.header.producer_name} {model.graph.name}".lower()


def _has_other_widths(op: Ops, x: Value) -> bool:
    """Whether the user's profile gives `x` several widths. A flat slope could run at only one of them."""
    least, most = size_range(x.dims[-1], op.settings.ranges)
    return least < most < dims.INFINITY


def _note_misplaced_slopes(op: Ops) -> None:
    """Record that the exporter misplaces slopes, and have the PRelus that were left alone examined again."""
    if not op.has_misplaced_slopes:
        op.has_misplaced_slopes = True
        for node in op.model.graph.walk():
            node.dirty |= node.op == "PRelu"


def _is_channels_first(x: Value, steps: int = 3) -> bool:
    node = x.made_by(*_KEEPS_LAYOUT) if steps else None
    return bool(x.made_by(*_CHANNELS_FIRST)) or any(_is_channels_first(value, steps - 1) for value in node or ())


@rule("Clip Concat " + " ".join(_VECTORS), kind="interpretation", phase=Phase.MEND)
def misshapen_operand(node: Node, op: Ops) -> Value | list[Value] | None:
    """A scalar stands where ONNX wants a vector, as for a TopK's count, or a Clip has a bound for each element.

    The scalar becomes a vector of one element, and the Clip a Max and a Min.
    """
    if node.op == "Clip":
        x, low, high = node[0], node.optional(1), node.optional(2)
        if all(bound is None or bound.shape in (None, (), (1,)) for bound in (low, high)):
            return None
        x = op.Max(x, low) if low else x
        return op.Min(x, high) if high else x
    inputs, places = list(node.inputs), range(node.op != "Concat", len(node.inputs))
    scalars = [place for place in places if (value := inputs[place]) and value.shape == ()]
    if not scalars or (node.op == "Concat" and any(value.rank > 1 for value in node)):
        return None
    for place in scalars:
        inputs[place] = op.Reshape(node[place], [1])
    return op.redo(node, inputs)


@rule("Squeeze", kind="interpretation", phase=Phase.MEND)
def squeeze_without_axes(node: Node, op: Ops) -> Value | None:
    """A Squeeze has no axes, so its rank would change whenever a dynamic size happens to be 1.

    An engine's ranks are fixed. The axes that are 1 throughout the profiles are dropped, and the others stay.
    If a size is 1 in some runs only, and the model computes something else there, it is blocked.
    """
    x, given = node[0], node.optional(1)
    if (given is not None and given.sizes != (0,)) or x.shape is None or x.sizes is not None:
        return None
    axes = axes_to_squeeze(node, op)
    return op.Squeeze(x, axes) if axes else x


@rule("Gemm", kind="interpretation", phase=Phase.MEND)
def unflattened_gemm(node: Node, op: Ops) -> list[Value] | None:
    """A Gemm reads a feature map that is not flattened, as Caffe's fully connected layer does. It gets a Flatten."""
    a, b = node[0], node[1]
    if a.rank <= 2 or b.rank != 2 or node.attrs.get("transA") or a.dims[-1] == b.dims[bool(node.attrs.get("transB"))]:
        return None
    return op.redo(node, [op.Flatten(a), *node.inputs[1:]]) if isinstance(a.dims[-1], int) else None
