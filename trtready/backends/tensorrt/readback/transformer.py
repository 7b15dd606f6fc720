"""Normalisation, attention and their companions."""

from trtready.backends.tensorrt.readback.network import Layer
from trtready.backends.tensorrt.readback.writer import Writer, axes_of, translates


@translates("NORMALIZATION")
def normalization(op: Writer, layer: Layer) -> str:
    """With groups, the first version scales each group, and the second each channel."""
    x, scale, bias = (op.input(layer, index) for index in range(3))
    axes, groups, y = axes_of(layer["axes"]), layer["num_groups"], x
    if groups > 1:
        y = op.Reshape(x, op.Concat([0, groups, -1], op.Shape(x, start=2), axis=0))
        axes = [2, *(axis + 1 for axis in axes if axis > 1)]
    y = op.Sub(y, op.ReduceMean(y, axes))
    y = op.Div(y, op.Sqrt(op.Add(op.ReduceMean(op.Mul(y, y), axes), layer["epsilon"])))
    if groups > 1 and not layer["is_v2"]:
        return op.Reshape(op.Add(op.Mul(y, op.Unsqueeze(scale, [2])), op.Unsqueeze(bias, [2])), op.Shape(x))
    return op.Add(op.Mul(op.Reshape(y, op.Shape(x)) if groups > 1 else y, scale), bias)


@translates("ATTENTION_INPUT")
def attention(op: Writer, layer: Layer) -> str:
    """The layer does not scale. Its output layer only passes the result on."""
    if layer["normalization_quantize_scale"] or "PACKED_NHD" in (layer["query_form"], layer["key_value_form"]):
        raise layer.unreadable("it is quantised or packed")
    query, key, value = (op.input(layer, index) for index in range(3))
    heads = op.size(query, 1)
    owners = op.Div(op.count(heads), op.Div(heads, op.size(key, 1)))
    key, value = op.Gather(key, owners, axis=1), op.Gather(value, owners, axis=1)
    scores = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
    queries, keys = op.size(query, 2), op.size(key, 2)
    allowed = []
    if mask := layer["mask"]:
        if mask.dtype == "bool":
            allowed.append(op.value(mask))
        else:
            scores = op.Add(scores, op.value(mask))
    lengths = keys
    if layer["key_value_lengths"]:
        lengths = op.along(op.held_as(layer["key_value_lengths"], "int64"), 0, 4)
        allowed.append(op.Less(op.count(keys), lengths))
    if layer["causal_kind"] != "NONE":
        lead = op.Sub(lengths, queries) if layer["causal_kind"] == "LOWER_RIGHT" else 0
        allowed.append(op.LessOrEqual(op.count(keys), op.Add(op.Unsqueeze(op.count(queries), [1]), lead)))
    for condition in allowed:
        scores = op.Where(condition, scores, float("-inf"))
    return op.MatMul(op.Softmax(scores) if layer["norm_op"] == "SOFTMAX" else scores, value)


@translates("ROTARY_EMBEDDING")
def rotary_embedding(op: Writer, layer: Layer) -> str:
    x, cos, sin = (op.input(layer, index) for index in range(3))
    if layer.optional(3):
        cos, sin = (op.Gather(table, op.indices(layer, 3)) for table in (cos, sin))
    cos, sin = op.Unsqueeze(cos, [1]), op.Unsqueeze(sin, [1])
    width = layer["rotary_embedding_dim"] or op.size(x, 3)
    pairs = op.count(op.Div(width, 2))
    first = op.Mul(pairs, 2) if layer["interleaved"] else pairs
    second = op.Add(first, 1 if layer["interleaved"] else op.Div(width, 2))
    a, b = op.Gather(x, first, axis=3), op.Gather(x, second, axis=3)
    turned = op.Concat(op.Sub(op.Mul(a, cos), op.Mul(b, sin)), op.Add(op.Mul(a, sin), op.Mul(b, cos)), axis=3)
    return op.ScatterElements(x, op.Expand(op.Concat(first, second, axis=0), op.Shape(turned)), turned, axis=3)


@translates("KV_CACHE_UPDATE")
def cache_update(op: Writer, layer: Layer) -> str:
    if layer["cache_mode"] != "LINEAR" or layer["update_form"] == "PACKED_NHD":
        raise layer.unreadable("its cache is not linear and padded")
    update = op.input(layer, 1)
    places = op.Add(op.along(op.indices(layer, 2), 0, 4), op.along(op.count(op.size(update, 2)), 2, 4))
    return op.ScatterElements(op.input(layer), op.Expand(places, op.Shape(update)), update, axis=2)
