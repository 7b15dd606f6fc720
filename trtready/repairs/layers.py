"""Single operators in a form that TensorRT refuses or misreads."""

from trtready.graph import Node, Value, dtypes, is_random
from trtready.repairs.shared import END, clamped, known, operands, part, plus, single, size, trailing
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule
from trtready.target import classic_parser, layers, operators

_INT32_END = 2**31 - 1


@rule(layers.default_triangle, kind="exact")
def default_triangle(node: Node, op: Ops) -> list[Value]:
    """A Trilu leaves out `upper`, and TensorRT would keep the wrong triangle. The attribute is written out."""
    return op.redo(node, upper=1)


@rule(layers.lone_axis, kind="exact")
def lone_axis(node: Node, op: Ops) -> Value:
    """Softmax, Hardmax, ArgMax and ArgMin need two axes in TensorRT, so a vector gets a second for the moment."""
    return op.Squeeze(op.redo(node, [op.Unsqueeze(node[0], [0])], axis=1)[0], [0])


@rule(layers.slice_without_axes, classic_parser.steps_without_axes, kind="exact")
def slice_without_axes(node: Node, op: Ops) -> Value | None:
    """A Slice names no axes, which TensorRT refuses if it has too few starts, and classic with steps. It gets them."""
    count = node[1].sizes
    return op.Slice(node[0], node[1], node[2], range(count[0]), node.optional(4)) if count else None


@rule(layers.endless_step, kind="exact")
def endless_step(node: Node, op: Ops) -> list[Value]:
    """A Slice has a step so long that TensorRT overflows. A step that passes any tensor's end does the same."""
    return op.redo(node, [*node.inputs[:4], clamped(op, node[4], -layers.LONGEST_STEP, layers.LONGEST_STEP)])


@rule("Slice", kind="interpretation", phase=Phase.MEND)
def backward_slice_to_the_end(node: Node, op: Ops) -> list[Value] | None:
    """A Slice steps backwards to the largest integer, which exporters write for "as far as it goes".

    ONNX Runtime reads it so, but ONNX and TensorRT would give nothing. The end becomes the smallest integer.
    """
    steps = node.optional(4)
    if steps is None or steps.ints is None or node[2].ints is None or min(steps.ints, default=0) >= 0:
        return None
    if len(node[2].ints) != len(steps.ints):
        return None
    ends = [
        -end if step < 0 and end in (END, _INT32_END) else end
        for end, step in zip(node[2].ints, steps.ints, strict=True)
    ]
    return None if ends == node[2].ints else op.multi("Slice", 1, node[0], node[1], ends, node.optional(3), steps)


@rule(layers.cropping_pad, classic_parser.negative_pads, kind="exact")
def cropping_pad(node: Node, op: Ops) -> list[Value]:
    """A Pad also crops. TensorRT would wrap or reflect past the crop, and classic refuses it. A Slice crops first."""
    x, pads, given = node[0], node[1].ints or [], node.optional(3)
    axes = range(x.rank) if given is None else known(op, given, "axes").tolist()
    starts, ends = [max(-pad, 0) for pad in pads[: len(axes)]], [pad if pad < 0 else END for pad in pads[len(axes) :]]
    return op.redo(node, [op.Slice(x, starts, ends, axes), [max(pad, 0) for pad in pads], *node.inputs[2:]])


@rule(layers.dynamic_eye, layers.half_precision_eye, kind="exact", general=True)
def dynamic_eye(node: Node, op: Ops) -> Value:
    """An EyeLike of dynamic size, or in half precision, becomes a comparison of row and column numbers."""
    rows, columns = (op.arange(size(op, node[0], axis)) for axis in (0, 1))
    return op.cast(op.Equal(trailing(op, rows, 1), op.Sub(columns, node.attrs.get("k", 0))), node.output.dtype)


@rule(layers.one_hot_types, classic_parser.computed_depth, kind="exact", general=True)
def one_hot_types(node: Node, op: Ops) -> Value:
    """A OneHot has types that ONNX Runtime lacks, or for classic TensorRT a computed depth. It becomes a comparison."""
    indices, depth = op.cast(node[0], dtypes.INT64), op.cast(op.scalar(node[1]), dtypes.INT64)
    axis = node.attrs.get("axis", -1) % (indices.rank + 1)
    indices = op.Unsqueeze(op.Where(op.Less(indices, 0), op.Add(indices, depth), indices), [axis])
    hits = op.Equal(indices, trailing(op, op.arange(depth), indices.rank - axis - 1))
    return op.Where(hits, op.Gather(node[2], 1), op.Gather(node[2], 0))


@rule(layers.normalisation_statistics, kind="rounding", general=True)
def normalisation_statistics(node: Node, op: Ops) -> list[Value]:
    """The mean or deviation of a LayerNormalization is read, which TensorRT lacks. Both are computed beside it."""
    x = op.cast(node[0], node.attrs.get("stash_type", dtypes.FLOAT))
    mean, variance = _moments(op, x, list(range(node.attrs.get("axis", -1) % x.rank, x.rank)))
    inverse = op.Reciprocal(op.Sqrt(op.Add(variance, node.attrs.get("epsilon", 1e-5))))
    if len(node.outputs) > 1:
        return [op.LayerNormalization(*node.inputs, **node.attrs), mean, inverse]
    # The node was misread. ONNX's own body for it cannot broadcast the scale or the bias.
    normalised = op.cast(op.Mul(op.Sub(x, mean), inverse), node[0].dtype)
    return [plus(op, op.Mul(normalised, node[1]), node.optional(2))]


def _moments(op: Ops, x: Value, axes: list[int]) -> tuple[Value, Value]:
    mean = op.ReduceMean(x, axes)
    centred = op.Sub(x, mean)
    return mean, op.ReduceMean(op.Mul(centred, centred), axes)


@rule(operators.training_mode, kind="rounding")
def training_mode(node: Node, op: Ops) -> list[Value]:
    """A BatchNormalization or Dropout was exported in training mode, which TensorRT lacks. Its formula replaces it.

    The meaning is kept: the batch is normalised with its own statistics, and elements are dropped at random.
    If that was an accident, export the model again in evaluation mode.
    """
    if node.op == "Dropout":
        return _dropout(node, op)
    op.note("BatchNormalization is in training mode, so each result depends on the rest of its batch.")
    x = single(op, node[0])
    scale, bias, old_mean, old_variance = (op.cast(value, x.dtype) for value in list(node)[1:])
    mean, variance = (op.Reshape(m, [-1]) for m in _moments(op, x, [0, *range(2, x.rank)]))
    gain = op.Div(scale, op.Sqrt(op.Add(variance, node.attrs.get("epsilon", 1e-5))))
    scaled = op.Mul(op.Sub(x, trailing(op, mean, x.rank - 2)), trailing(op, gain, x.rank - 2))
    momentum = node.attrs.get("momentum", 0.9)
    running = [
        op.cast(op.Add(op.Mul(old, momentum), op.Mul(new, 1 - momentum)), node[3].dtype)
        for old, new in ((old_mean, mean), (old_variance, variance))
    ]
    return [op.cast(op.Add(scaled, trailing(op, bias, x.rank - 2)), node[0].dtype), *running]


def _dropout(node: Node, op: Ops) -> list[Value]:
    x, (_, given, training) = node[0], operands(node, 3)
    ratio = op.constant(0.5) if given is None else op.cast(given, dtypes.FLOAT)
    if training is None or not is_random(node) or (ratio.const is not None and not ratio.const.any()):
        return [x, op.full(op.Shape(x), True, dtypes.BOOL)]
    op.note("Dropout is in training mode, so the engine drops elements at random, as the original does.")
    ratio = op.Where(training, ratio, 0)
    kept = op.GreaterOrEqual(op.RandomUniformLike(op.cast(x, dtypes.FLOAT), seed=node.attrs.get("seed")), ratio)
    return [op.Where(kept, op.Div(x, op.cast(op.Sub(1, ratio), x.dtype)), 0), kept]


@rule("Multinomial", kind="exact")
def multinomial(node: Node, op: Ops) -> Value:
    """TensorRT lacks Multinomial. Each sample is the place of a uniform draw among the summed probabilities."""
    x = op.cast(node[0], dtypes.FLOAT)
    totals = op.CumSum(op.Softmax(x, axis=1), 1)
    last = op.Expand(part(op, totals, 1, -1), [1, node.attrs.get("sample_size", 1)])
    draws = op.Mul(op.RandomUniformLike(last, seed=node.attrs.get("seed")), last)
    passed = op.cast(op.Less(op.Unsqueeze(totals, [1]), trailing(op, draws, 1)), dtypes.INT32)
    return op.cast(op.ReduceSum(passed, [2], keepdims=0), node.output.dtype)
