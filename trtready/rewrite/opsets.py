"""Bring a node of any opset into the one dialect that shapes, folding and rules know; and choose the opset to save.

An attribute that later became an input moves whatever the opset says, so a relabelled file is read too.
"""

from typing import TYPE_CHECKING

import numpy as np

from trtready.graph import Model, Node, Value, dtypes, schemas
from trtready.shapes.form import check_attribute_values
from trtready.shapes.solver import ShapeError

if TYPE_CHECKING:
    from trtready.rewrite.ops import Ops

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_NOW_INPUTS: dict[str, tuple[str, ...]] = {
    **{f"Reduce{kind}": ("axes",) for kind in _REDUCTIONS.split()},
    "Clip": ("min", "max"),
    "DFT": ("", "axis"),
    "Dropout": ("ratio",),
    "Pad": ("pads", "value"),
    "Reshape": ("shape",),
    "Slice": ("starts", "ends", "axes"),
    "Split": ("split",),
    "Squeeze": ("axes",),
    "TopK": ("k",),
    "Unsqueeze": ("axes",),
    "Upsample": ("scales",),
}
_OPSETS_WITH_ATTRIBUTES = (9, 17)
_OPERANDS_READ = {"BatchNormalization": 5, "CastLike": 2, "GroupNormalization": 3, "PRelu": 2}
"""How many operands an upgrade reads, where that is more than one."""
_GONE = ("consumed_inputs", "is_test", "output_sequence")
_REMOVED_OPS = {"Upsample": "Resize", "Scatter": "ScatterElements"}
_OLD_BROADCASTING = frozenset(
    {"Add", "And", "Div", "Equal", "Gemm", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"}
)
_CHANGED = frozenset(
    {*_NOW_INPUTS, *_REMOVED_OPS, "BatchNormalization", "CastLike", "GridSample", "GroupNormalization", "Hardmax"}
    | {"HammingWindow", "LogSoftmax", "Resize", "RoiAlign", "Softmax"}
)


def needs_upgrade(node: Node) -> bool:
    return node.op in _CHANGED or (node.version < 7 and "::" not in node.op)


def is_outdated(node: Node) -> bool:
    """Whether the change is one that users should hear of: TensorRT documents opsets from 9 on."""
    return node.version < 9 or (node.op in _REMOVED_OPS and node.version > 10)


def may_train_by_its_outputs(node: Node) -> bool:
    """Whether this is a BatchNormalization from before opset 14, where listing the statistics meant training mode."""
    return node.op == "BatchNormalization" and 0 < node.version < 14


def upgrade(node: Node, version: int, op: "Ops") -> list[Value] | None:
    """Edit the node in place, or return what replaces it. Raise `ShapeError` if it is malformed."""
    attrs = node.attrs
    if attrs.get("is_test") and not any(map(node.uses_output, range(1, len(node.outputs)))):
        del node.outputs[1:]
    for name in _GONE:
        attrs.pop(name, None)
    _check_old_form(node, version)
    if version < 7:
        _upgrade_earliest(node, version, op)
    if node.op == "DFT" and version < 20:
        attrs.setdefault("axis", 1)
    for index, name in enumerate(_NOW_INPUTS.get(node.op, ()), 1):
        if name in attrs:
            node.set_input(index, _as_input(node, name, op))
    match node.op:
        case "Upsample" | "Resize" if node.op == "Upsample" or len(node.inputs) == 2:
            _upgrade_resize(node, op)
        case "Resize":
            node.set_inputs(
                None if index and value and value.sizes == (0,) else value for index, value in enumerate(node.inputs)
            )
        case "Scatter":
            node.op = "ScatterElements"
        case "CastLike" if node[1].dtype:
            node.op, attrs["to"] = "Cast", node[1].dtype
            node.set_inputs([node[0]])
        case "Split" if node.optional(1) is None:
            attrs["num_outputs"] = len(node.outputs)
        case "GridSample" if attrs.get("mode") in ("bilinear", "bicubic"):
            attrs["mode"] = attrs["mode"].removeprefix("bi")
        case "HammingWindow" if version > schemas.NEWEST:
            node.attrs = {"alpha": 0.54, "beta": 0.46} | attrs
        case "RoiAlign" if version < 16:
            attrs.setdefault("coordinate_transformation_mode", "output_half_pixel")
        case "Softmax" | "LogSoftmax" | "Hardmax" if version < 13:
            return _upgrade_softmax(node, op)
        case "BatchNormalization":
            return _upgrade_batch_norm(node, version, op)
        case "GroupNormalization" if version < 21:
            _upgrade_group_norm(node, op)
    return None


def _check_old_form(node: Node, version: int) -> None:
    """Refuse what an upgrade could not read. The rest of the form is checked afterwards, in the working opset."""
    least = _OPERANDS_READ.get(node.op, 1 if node.op in _CHANGED else 0)
    if node.op in _OLD_BROADCASTING:
        least = 2
    if len(node.inputs) < least or None in node.inputs[:least]:
        raise ShapeError(f"lacks an input: it takes at least {least}")
    # The file may be relabelled, so an attribute that has become an input is held to the opsets that had it.
    for opset in _OPSETS_WITH_ATTRIBUTES if node.op in _NOW_INPUTS else (version, schemas.LATEST):
        if node.op != "Cast" and (found := schemas.signature(node.op, opset)):  # `to` was a name, then a number.
            check_attribute_values(node, found)


def _as_input(node: Node, name: str, op: "Ops") -> Value:
    content = node.attrs.pop(name)
    if name in ("min", "max", "value"):
        dtype = node[0].dtype or dtypes.FLOAT
        if dtype in dtypes.INTEGERS:
            limits = np.iinfo(dtypes.to_numpy(dtype))
            content = int(min(max(content, limits.min), limits.max))
        return op.constant(content, dtype)
    return op.constant(
        [content] if name == "k" else content, dtypes.FLOAT if name in ("ratio", "scales") else dtypes.INT64
    )


def _upgrade_earliest(node: Node, version: int, op: "Ops") -> None:
    attrs = node.attrs
    if node.op in _OLD_BROADCASTING:
        broadcast, axis = attrs.pop("broadcast", 0), attrs.pop("axis", None)
        if broadcast and isinstance(axis, int) and node[0].rank:
            missing = node[0].rank - node[1].rank - axis % node[0].rank
            if missing > 0:
                node.set_input(1, op.Unsqueeze(node[1], range(-missing, 0)))
    elif node.op == "PRelu" and node[1].rank == 1 and node[0].rank > 2:
        node.set_input(1, op.Unsqueeze(node[1], range(1, node[0].rank - 1)))
    elif node.op == "Pad" and "paddings" in attrs:
        attrs["pads"] = attrs.pop("paddings")
    elif node.op == "Upsample" and {"height_scale", "width_scale"} <= attrs.keys():
        attrs["scales"] = (1.0, 1.0, attrs.pop("height_scale"), attrs.pop("width_scale"))
    elif node.op == "Cast" and isinstance(attrs.get("to"), str):
        attrs["to"] = dtypes.BY_SCHEMA_NAME.get(f"tensor({attrs['to'].lower()})", dtypes.UNKNOWN)
    elif node.op == "Concat" and version < 4:
        attrs.setdefault("axis", 1)


def _upgrade_resize(node: Node, op: "Ops") -> None:
    """Before opset 11, runtimes round a nearest neighbour down when they enlarge, and up when they shrink.

    So a node that may do both, along different axes or at different sizes, becomes one Resize for each.
    """
    scales, attrs = node.optional(1), node.attrs
    if scales is None or scales.dtype == dtypes.STRING or 0 in (scales.shape or ()):
        raise ShapeError("has no scales")
    may_shrink = node.op == "Resize"
    node.op = "Resize"
    attrs["mode"] = attrs.get("mode", "nearest").removeprefix("bi")
    attrs.setdefault("coordinate_transformation_mode", "asymmetric")
    if attrs["mode"] == "nearest" and "nearest_mode" not in attrs:
        numbers = scales.const
        shrinks = may_shrink if numbers is None else numbers.min() < 1
        enlarges = numbers is None or numbers.max() > 1
        if shrinks and enlarges:
            node.set_input(0, op.Resize(node[0], None, op.Min(scales, 1), nearest_mode="ceil", **attrs))
            scales = op.Max(scales, 1)
        attrs["nearest_mode"] = "ceil" if shrinks and not enlarges else "floor"
    node.set_inputs([node[0], None, scales])


def _upgrade_softmax(node: Node, op: "Ops") -> list[Value] | None:
    """Before opset 13 the operator took all axes from `axis` on as one."""
    x, axis = node[0], node.attrs.setdefault("axis", 1)
    if axis == -1 or (x.shape is not None and all(dim == 1 for dim in x.dims[axis:][1:])):
        return None
    return [op.Reshape(op.multi(node.op, 1, op.Flatten(x, axis=axis), axis=1)[0], op.Shape(x), allowzero=1)]


def _upgrade_batch_norm(node: Node, version: int, op: "Ops") -> list[Value] | None:
    """`spatial=0` has statistics for each position, but MXNet wrote it with ordinary ones."""
    node.attrs.pop("spatial", None)
    x, scale, bias, mean, variance = list(node)[:5]
    is_spatial = scale.shape is None or scale.rank < 2
    if version < 14 and len(node.outputs) > 1:
        if not is_spatial:
            raise ShapeError("is in training mode with statistics for each position, which no runtime computes")
        return _training_batch_norm(node, op)
    if is_spatial:
        return None
    spread = op.Sqrt(op.Add(variance, node.attrs.get("epsilon", 1e-5)))
    return [op.Add(op.Mul(op.Sub(x, mean), op.Div(scale, spread)), bias)]


def _training_batch_norm(node: Node, op: "Ops") -> list[Value]:
    """Return the old five outputs. ONNX Runtime saves the batch's mean and inverse deviation in the last two."""
    results = op.multi("BatchNormalization", 3, *node.inputs, **(node.attrs | {"training_mode": 1}))
    if any(map(node.uses_output, range(3, len(node.outputs)))):
        x, axes = node[0], [0, *range(2, node[0].rank)]
        centred = op.Sub(x, op.ReduceMean(x, axes))
        variance = op.ReduceMean(op.Mul(centred, centred), axes, keepdims=0)
        deviation = op.Sqrt(op.Add(variance, node.attrs.get("epsilon", 1e-5)))
        results += [op.ReduceMean(x, axes, keepdims=0), op.Reciprocal(deviation)]
    return results


def _upgrade_group_norm(node: Node, op: "Ops") -> None:
    """Scale and bias were for each group, and are now for each channel."""
    groups = node.attrs.get("num_groups")
    for index in (1, 2):
        if node[index].shape == (groups,):
            spread = op.Expand(op.Unsqueeze(node[index], [1]), [groups, op.Div(op.dim(node[0], 1), groups)])
            node.set_input(index, op.Reshape(spread, [-1]))


def opset_to_save(model: Model) -> int:
    """Return the lowest opset, from the working one on, that has every form used.

    Older parsers read that, and ONNX Runtime has the most kernels for it.
    """
    forms = {
        (node.op, tuple(node.attrs), tuple([value.dtype if value else 0 for value in node.inputs]), node.output.dtype)
        for node in model.graph.walk()
        if "::" not in node.op
    }
    opset = schemas.OLDEST
    for form in forms:
        opset = max(opset, next((v for v in range(opset, schemas.NEWEST + 1) if _fits(v, *form)), opset))
    return opset


def _fits(opset: int, op: str, attrs: tuple[str, ...], inputs: tuple[int, ...], output: int) -> bool:
    found = schemas.signature(op, opset)
    if found is None or not set(attrs) <= set(found.attributes) or any(inputs[found.most_inputs :]):
        return False
    typed = [(found.input_variable(index), dtype) for index, dtype in enumerate(inputs)]
    typed.append((found.output_variable(0), output))
    return all(not dtype or not found.allowed.get(name) or dtype in found.allowed[name] for name, dtype in typed)
