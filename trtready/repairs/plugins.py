"""Operators that mmdeploy and mmcv export for their own plugins, and that have a standard equal."""

from trtready.graph import Node, Value, dtypes, schemas
from trtready.repairs.shared import doubling, fixed, operands, part, reshaped, size, trailing
from trtready.repairs.shared.foreign import adaptive_average, grid_sample, in_domains
from trtready.repairs.shared.forms import check_foreign
from trtready.repairs.shared.windows import taps
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule
from trtready.shapes.solver import ShapeError

_DOMAINS = ". mmcv mmdeploy"
_OWN = "AdaptiveAvgPool2d GatherTopk MMCVCornerPool Mark TRTBicubicInterpolate TRTInstanceNormalization "
_OWN += "MMCVInstanceNormalization adaptive_avg_pool2d grid_sampler"


@rule(in_domains(_DOMAINS, _OWN), in_domains("mmcv mmdeploy", "ScatterND"), kind="interpretation", phase=Phase.MEND)
def plugin_with_standard_equal(node: Node, op: Ops) -> Value:
    """An operator of mmdeploy or mmcv needs their plugin library, though standard operators do the same.

    These are grid_sampler, the instance normalisations, TRTBicubicInterpolate, adaptive average pooling, GatherTopk,
    MMCVCornerPool, ScatterND and Mark.
    """
    check_foreign(node)
    x, attrs = node[0], node.attrs
    match schemas.split(node.op)[1]:
        case "grid_sampler":
            options = (attrs.get(name, 0) for name in ("interpolation_mode", "padding_mode", "align_corners"))
            return grid_sample(op, x, node[1], *options)
        case "TRTInstanceNormalization" | "MMCVInstanceNormalization":
            return op.InstanceNormalization(*node, epsilon=attrs.get("epsilon"))
        case "TRTBicubicInterpolate":
            return _bicubic(op, x, attrs["scale_factor"], bool(attrs.get("align_corners")))
        case "AdaptiveAvgPool2d" | "adaptive_avg_pool2d":
            if node.optional(1) is None and "output_size" not in attrs:
                raise ShapeError("lacks its output size")
            return adaptive_average(op, x, node.optional(1) or op.constant(attrs["output_size"]), 2)
        case "GatherTopk":
            return op.GatherND(x, trailing(op, op.cast(node[1], dtypes.INT64), 1), batch_dims=node[1].rank - 1)
        case "MMCVCornerPool":
            return _corner_pool(op, x, attrs["mode"])
        case "ScatterND":
            return op.ScatterND(*node)
    return x


def _bicubic(op: Ops, x: Value, factors: tuple[float, ...], align_corners: bool) -> Value:
    """Return a cubic Resize. The plugin's factors only set the new sizes, and it samples by their ratio."""
    if len(factors) != 2:
        raise ShapeError(f"has {len(factors)} scale factors, and takes 2")
    lengths = op.Mul(op.cast(op.Shape(x, start=2), dtypes.FLOAT), factors)
    sizes = op.pack(op.Shape(x, end=2), op.cast(lengths, dtypes.INT64))
    mode = "align_corners" if align_corners else "half_pixel"
    return op.Resize(x, None, None, sizes, mode="cubic", coordinate_transformation_mode=mode)


def _corner_pool(op: Ops, x: Value, mode: int) -> Value:
    """Return the running maximum towards the top, the bottom, the left or the right."""
    if mode not in range(4):
        raise ShapeError(f"has the mode {mode!r}, and takes 0 to 3")
    axis, direction = 2 + mode // 2, -1 if mode % 2 else 1
    length = size(op, x, axis)

    def step(offset: Value, now: Value) -> list[Value]:
        return [op.Max(now, taps(op, now, axis, op.Add(op.arange(length), op.Mul(offset, direction))))]

    return doubling(op, length, [x], step)[0]


@rule(in_domains(_DOMAINS, "MMCVDeformConv2d MMCVModulatedDeformConv2d"), kind="interpretation", phase=Phase.MEND)
def plugin_deformable_convolution(node: Node, op: Ops) -> Value:
    """mmcv's deformable convolutions become the standard DeformConv."""
    check_foreign(node)
    attrs, (x, offsets, *rest) = node.attrs, operands(node, 5)
    mask, weights, bias = rest if "Modulated" in node.op else (None, rest[0], None)

    def pair(name: str, default: int) -> list[int]:
        given = attrs.get(name, default)
        return [given] * 2 if isinstance(given, int) else list(given)

    return op.DeformConv(
        x,
        weights,
        offsets,
        bias,
        mask,
        strides=pair("stride", 1),
        pads=pair("padding", 0) * 2,
        dilations=pair("dilation", 1),
        group=attrs.get("groups", attrs.get("group")),
        offset_group=attrs.get("deform_groups", attrs.get("deformable_group")),
    )


@rule(in_domains(_DOMAINS, "MMCVMultiScaleDeformableAttention"), kind="interpretation", phase=Phase.MEND)
def plugin_deformable_attention(node: Node, op: Ops) -> Value:
    """mmcv's multi-scale deformable attention becomes one GridSample for each level, and a weighted sum."""
    check_foreign(node)
    values, shapes, starts, locations, weights = list(node)[:5]
    heads, width = fixed(values, 2, "number of heads"), fixed(values, 3, "head size")
    maps, shapes = op.Transpose(values, perm=[0, 2, 3, 1]), op.cast(shapes, dtypes.INT64)
    grids = op.Sub(op.Mul(op.Transpose(locations, perm=[3, 0, 2, 1, 4, 5]), 2), 1)
    weights, points = op.Transpose(weights, perm=[3, 0, 2, 1, 4]), op.pack(size(op, weights, 1), size(op, weights, 4))
    levels = []
    for level in range(fixed(locations, 3, "number of levels")):
        shape, start = op.Gather(shapes, level), op.cast(op.Gather(starts, level), dtypes.INT64)
        image = part(op, maps, 3, start, op.Add(start, op.Mul(op.Gather(shape, 0), op.Gather(shape, 1))))
        sampled = op.GridSample(
            reshaped(op, image, -1, width, shape), reshaped(op, op.Gather(grids, level), -1, points, 2)
        )
        levels.append(
            op.ReduceSum(op.Mul(sampled, reshaped(op, op.Gather(weights, level), -1, 1, points)), [3], keepdims=0)
        )
    return op.Transpose(op.Reshape(op.Sum(*levels), [size(op, values, 0), heads * width, -1]), perm=[0, 2, 1])
