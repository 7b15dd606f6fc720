"""Layers that move, pick or reshape elements."""

from trtready.backends.tensorrt.readback.network import Layer
from trtready.backends.tensorrt.readback.writer import Operand, Writer, axes_of, carrier, translates

_OUT_OF_BOUNDS = 2**62


@translates("SHAPE")
def shape(op: Writer, layer: Layer) -> str:
    return op.cast(op.Shape(op.input(layer)), "int64", layer.outputs[0].dtype)


@translates("SHUFFLE")
def shuffle(op: Writer, layer: Layer) -> str:
    x = _transposed(op, op.input(layer), layer["first_transpose"][: layer.input().rank])
    dims = op.indices(layer, 1) if layer.optional(1) else layer["reshape_dims"]
    if dims is not None:
        x = op.Reshape(x, dims, allowzero=not layer["zero_is_placeholder"])
    return _transposed(op, x, layer["second_transpose"][: layer.outputs[0].rank])


def _transposed(op: Writer, x: str, order: list[int]) -> str:
    return x if order == sorted(order) else op.Transpose(x, perm=order)


@translates("SQUEEZE", "UNSQUEEZE")
def squeeze(op: Writer, layer: Layer) -> str:
    if layer.input().rank == layer.outputs[0].rank:
        return op.input(layer)
    if not layer.optional(1):
        return op.Squeeze(op.input(layer), [axis for axis, size in enumerate(layer.input().shape) if size == 1])
    axes = op.shared.known.get(layer.input(1)) or op.Reshape(op.indices(layer, 1), [-1])
    return op.node(layer.kind.title(), [op.input(layer), axes])[0]


@translates("CONCATENATION")
def concatenation(op: Writer, layer: Layer) -> str:
    return op.Concat(*(op.input(layer, index) for index in range(len(layer.inputs))), axis=layer["axis"])


@translates("PADDING")
def padding(op: Writer, layer: Layer) -> str:
    return op.Pad(op.input(layer), layer["pre_padding_nd"] + layer["post_padding_nd"], None, [-2, -1])


@translates("SLICE")
def slice_(op: Writer, layer: Layer) -> str:
    """Along each axis, element i comes from start + i * stride, which may be negative, zero or out of bounds."""
    x, source = op.input(layer), layer.input()
    starts, sizes, strides = (_vector(op, layer, *place) for place in ((1, "start"), (2, "shape"), (3, "stride")))
    axes = _vector(op, layer, 5, "axes")
    if isinstance(axes, str):
        starts = op.ScatterElements([0] * source.rank, axes, starts)
        sizes = op.ScatterElements(op.Shape(x), axes, sizes)
        strides = op.ScatterElements([1] * source.rank, axes, strides)
    order = list(enumerate(axes if isinstance(axes, list) and axes else range(source.rank)))
    grows = layer["mode"] != "STRICT_BOUNDS" or isinstance(strides, str) or 0 in strides
    # A Gather along the last axis copies single elements, so it comes while the tensor is smallest.
    for at, axis in reversed(order) if grows else order:
        size: Operand = layer.outputs[0].shape[axis]
        start, stride = _element(op, starts, at), _element(op, strides, at)
        if size == -1:
            size = _element(op, sizes, at)
        elif (start, stride, size) == (0, 1, source.shape[axis]):
            continue
        places = op.count(size)
        places = places if stride == 1 else op.Mul(places, stride)
        places = places if start == 0 else op.Add(places, start)
        if layer["mode"] != "STRICT_BOUNDS":
            x = _sample(op, layer, x, places, axis)
        elif all(isinstance(number, int) and number >= 0 for number in (start, stride)):
            x = op.Gather(x, places, axis=axis)
        else:
            x = op.Gather(x, op.Where(op.Less(places, 0), _OUT_OF_BOUNDS, places), axis=axis)
    return x


def _vector(op: Writer, layer: Layer, index: int, attribute: str) -> list[int] | str:
    tensor = layer.optional(index)
    if tensor is None:
        return layer[attribute] or []
    return op.shared.known[tensor] if tensor in op.shared.known else op.indices(layer, index)


def _element(op: Writer, vector: list[int] | str, at: int) -> int | str:
    return op.Gather(vector, at) if isinstance(vector, str) else vector[at]


def _sample(op: Writer, layer: Layer, x: str, places: str, axis: int) -> str:
    size = op.size(x, axis)
    match layer["mode"]:
        case "WRAP":
            places = op.Mod(places, op.Max(size, 1))
        case "CLAMP":
            places = op.Max(op.Min(places, op.Sub(size, 1)), 0)
        case "REFLECT":
            period = op.Max(op.Mul(op.Sub(size, 1), 2), 1)
            places = op.Mod(places, period)
            places = op.Where(op.Less(places, size), places, op.Sub(period, places))
        case "FILL":
            dtype, filler = layer.input().dtype, layer.optional(4)
            value = op.held_as(filler, dtype) if filler else op.constant(0, dtype)
            edge = op.Expand(value, op.ScatterElements(op.Shape(x), [axis], [1]))
            x = op.Concat(x, edge, axis=axis)
            places = op.Where(op.Less(places, 0), size, op.Min(places, size))
        case mode:
            raise layer.unreadable(f"the mode {mode} is unknown")
    return op.Gather(x, places, axis=axis)


@translates("GATHER")
def gather(op: Writer, layer: Layer) -> str:
    x, indices, shared = op.input(layer), op.indices(layer, 1), layer["num_elementwise_dims"]
    if layer["mode"] == "ND":
        return op.GatherND(x, indices, batch_dims=shared)
    if shared:
        raise layer.unreadable("it gathers with element-wise dimensions")
    return op.node({"DEFAULT": "Gather", "ELEMENT": "GatherElements"}[layer["mode"]], [x, indices], axis=layer["axis"])[
        0
    ]


@translates("SCATTER")
def scatter(op: Writer, layer: Layer) -> str:
    operands = op.input(layer), op.indices(layer, 1), op.input(layer, 2)
    return op.ScatterND(*operands) if layer["mode"] == "ND" else op.ScatterElements(*operands, axis=layer["axis"])


@translates("ONE_HOT")
def one_hot(op: Writer, layer: Layer) -> str:
    indices, depth, rank = op.indices(layer, 0), op.indices(layer, 2), layer.outputs[0].rank
    axis = layer["axis"] % rank
    indices = op.Where(op.Less(indices, 0), op.Add(indices, depth), indices)
    hot = op.Equal(op.Unsqueeze(indices, [axis]), op.along(op.count(depth), axis, rank))
    return op.Gather(op.input(layer, 1), op.cast(hot, "bool", "int64"))


@translates("REVERSE_SEQUENCE")
def reverse_sequence(op: Writer, layer: Layer) -> str:
    x, lengths = op.input(layer), op.indices(layer, 1)
    return op.ReverseSequence(x, lengths, batch_axis=layer["batch_axis"], time_axis=layer["sequence_axis"])


@translates("TOPK")
def top_k(op: Writer, layer: Layer) -> list[str]:
    k = op.Reshape(op.indices(layer, 1), [1]) if layer.optional(1) else [layer["k"]]
    axis = axes_of(layer["axes"])[0]
    values, indices = op.node("TopK", [op.input(layer), k], 2, axis=axis, largest=layer["op"] == "MAX")
    return [values, op.cast(indices, "int64", layer.outputs[1].dtype)]


@translates("NON_ZERO")
def non_zero(op: Writer, layer: Layer) -> str:
    return op.cast(op.NonZero(op.input(layer)), "int64", layer.outputs[0].dtype)


@translates("NMS")
def nms(op: Writer, layer: Layer) -> list[str]:
    """Unlike ONNX, the layer looks only at the best boxes of an image, and orders its picks by score across classes."""
    if layer.input().rank != 3:
        raise layer.unreadable("it has boxes for each class")
    scores = op.Transpose(op.input(layer, 1), perm=[0, 2, 1])
    flat = op.Flatten(scores)
    best, places = op.node("TopK", [flat, op.Min(op.Shape(flat, start=1), [layer["topk_box_limit"]])], 2)
    kept = op.ScatterElements(op.Expand(float("-inf"), op.Shape(flat)), places, best, axis=1)
    thresholds = [op.input(layer, index) if layer.optional(index) else 0.0 for index in (3, 4)]
    picks = op.NonMaxSuppression(
        op.input(layer),
        op.Reshape(kept, op.Shape(scores), allowzero=1),
        op.indices(layer, 2),
        *thresholds,
        center_point_box=layer["bounding_box_format"] == "CENTER_SIZES",
    )
    count = op.Shape(picks, end=1)
    picks = op.Gather(picks, op.node("TopK", [op.GatherND(scores, picks), count], 2)[1])
    picks = op.Gather(picks, op.node("TopK", [op.Gather(picks, 0, axis=1), count], 2, largest=0)[1])
    results = (picks, op.Squeeze(count))
    return [op.cast(value, "int64", carrier(to.dtype)) for value, to in zip(results, layer.outputs, strict=True)]


@translates("ASSERTION")
def assertion(op: Writer, layer: Layer) -> list[str]:
    """An engine stops when the condition is false. So does the model, by reading past the end of a vector."""
    op.label = f"{layer.name}: {layer['message']}"
    op.Gather([0], op.cast(op.Not(op.input(layer)), "bool", "int64"))
    return []
