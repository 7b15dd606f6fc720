"""Attention operators that TensorRT lacks, as the products and Softmax that TensorRT recognises and fuses."""

import math
from collections.abc import Sequence

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import clamped, fixed, operands, part, plus, reshaped, size, trailing
from trtready.repairs.shared.foreign import microsoft
from trtready.repairs.shared.forms import check_foreign
from trtready.repairs.shared.quantised import centred, note_emulation
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.shapes.solver import ShapeError
from trtready.target import layers

_MASK_FILTER = -10000.0
_SWAP = (0, 2, 1, 3)
_PLAIN_ATTRIBUTES = {"is_causal", "kv_num_heads", "q_num_heads", "scale"}
_WINDOWS = {"left_window_size", "right_window_size"}


def _refuse(node: Node, attributes: str = "", inputs: Sequence[int] = ()) -> None:
    for name in attributes.split():
        if node.attrs.get(name, 0) not in (0, -1, "NONE"):
            raise Decline(f"its attribute {name!r} has no standard equal here")
    for index in inputs:
        if node.optional(index) is not None:
            raise Decline(f"its input {index} has no standard equal here")


def _heads(op: Ops, x: Value, count: int) -> Value:
    """Turn [batch, tokens, width] into [batch, heads, tokens, width of a head]."""
    if x.rank != 3 or count < 1:
        raise ShapeError(f"cannot split {list(x.dims)} into {count} heads")
    width = x.dims[2]
    return op.Transpose(op.Reshape(x, [0, 0, count, width // count if isinstance(width, int) else -1]), perm=_SWAP)


def _scores(node: Node, op: Ops, q: Value, k: Value) -> Value:
    scale = node.attrs.get("scale") or 1 / math.sqrt(fixed(q, 3, "head size"))
    return op.MatMul(op.Mul(q, scale), op.Transpose(k, perm=[0, 1, 3, 2]))


def _only(op: Ops, allowed: Value, scores: Value) -> Value:
    return op.Where(allowed, scores, np.finfo("e" if scores.dtype == dtypes.FLOAT16 else "f").min / 2)


def _merged(op: Ops, weights: Value, v: Value) -> Value:
    return _joined(op, op.MatMul(weights, v))


def _joined(op: Ops, heads: Value) -> Value:
    heads = op.Transpose(heads, perm=_SWAP)
    width = heads.dims[2] * heads.dims[3]
    return op.Reshape(heads, [0, 0, width if isinstance(width, int) else -1])


def _attend(
    node: Node, op: Ops, q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None, past: Value | None
) -> Value:
    scores, keys = plus(op, _scores(node, op, q, k), bias), op.arange(size(op, k, 2))
    if mask is not None:
        filtered = op.constant(node.attrs.get("mask_filter_value", _MASK_FILTER), scores.dtype)
        scores = op.Add(scores, op.Where(_unmasked(op, mask, keys, q), 0, filtered))
    if node.attrs.get("unidirectional"):
        seen = op.constant(0) if past is None else size(op, past, -2)
        queries = op.Add(op.arange(size(op, q, 2)), seen)
        if k.dims[2] != q.dims[2] + (0 if past is None else past.dims[-2]):  # ONNX Runtime masks no key for the last.
            is_last = op.Equal(op.arange(size(op, q, 2)), op.Sub(size(op, q, 2), 1))
            queries = op.Where(is_last, size(op, k, 2), queries)
        scores = _only(op, op.LessOrEqual(keys, trailing(op, queries, 1)), scores)
    return _merged(op, op.Softmax(scores, axis=3), v)


def _unmasked(op: Ops, mask: Value, keys: Value, q: Value) -> Value:
    """Return which keys may be attended to. A mask holds a flag for each key, each row's end, or ends and starts."""
    if mask.rank == 4:
        raise Decline("its mask has four axes")
    if mask.rank > 1:
        return op.Unsqueeze(op.Greater(mask, 0), range(1, 5 - mask.rank))
    spare = mask.dims[0] - q.dims[0] * 3
    if spare == 2:
        raise Decline("its mask holds running totals")
    bounds = trailing(op, op.Reshape(op.cast(mask, dtypes.INT64), [-1, size(op, q, 0)]), 3)
    before_end = op.Less(keys, op.Gather(bounds, 0))
    if bounds.dims[0] == 1 or mask.dims[0] == q.dims[0]:
        return before_end
    start = op.ReduceSum(part(op, bounds, 0, 1, 2), [0], keepdims=0)
    return op.And(before_end, op.GreaterOrEqual(keys, start))


@rule(microsoft("Attention QAttention"), kind="rounding", phase=Phase.MEND)
def fused_attention(node: Node, op: Ops) -> list[Value]:
    """ONNX Runtime's Attention and QAttention become a projection, two products and a Softmax."""
    check_foreign(node)
    _refuse(node, "do_rotary past_present_share_buffer")
    if node.op.endswith("QAttention"):
        note_emulation(op)
        (*_, mask, input_zero, weight_zero, past), bias = operands(node, 9), None
        sums = op.MatMul(centred(op, node[0], input_zero), centred(op, node[1], weight_zero))
        projected = op.Mul(op.cast(sums, node[3].dtype), op.Mul(node[3], node[4]))
    else:
        *_, mask, past, bias = operands(node, 6)
        projected = op.MatMul(node[0], node[1])
    widths = node.attrs.get("qkv_hidden_sizes") or [fixed(node[1], 1, "hidden size") // 3] * 3
    parts = op.multi("Split", 3, plus(op, projected, node.optional(2)), widths, axis=2)
    q, k, v = (_heads(op, value, node.attrs["num_heads"]) for value in parts)
    if past is not None:
        k, v = (op.Concat(op.Gather(past, index), new, axis=2) for index, new in enumerate((k, v)))
    present = [op.Concat(op.Unsqueeze(k, [0]), op.Unsqueeze(v, [0]), axis=0)] if node.uses_output(1) else []
    return [_attend(node, op, q, k, v, mask, bias, past), *present]


@rule(microsoft("MultiHeadAttention"), kind="rounding", phase=Phase.MEND)
def multi_head_attention(node: Node, op: Ops) -> list[Value]:
    """ONNX Runtime's MultiHeadAttention becomes two products and a Softmax, with its masks and its cache."""
    check_foreign(node)
    _refuse(node, inputs=(8, 9))
    query, (_, key, value, biases, mask, bias, past_key, past_value) = node[0], operands(node, 8)
    given = [query, *(x for x in (key, value) if x is not None)]
    if given[-1].rank == 5:
        packed = given.pop()
        given += [op.Reshape(op.Gather(packed, index, axis=3), [0, 0, -1]) for index in range(3 - len(given))]
    if len(given) != 3:
        raise ShapeError("lacks its key or its value")
    if biases is not None:
        width = fixed(given[0], 2, "hidden size")
        shifts = part(op, biases, 0, 0, width), part(op, biases, 0, width, 2 * width), part(op, biases, 0, 2 * width)
        given = [x if x.rank == 4 else op.Add(x, shift) for x, shift in zip(given, shifts, strict=True)]
    q, k, v = (x if x.rank == 4 else _heads(op, x, node.attrs["num_heads"]) for x in given)
    if past_key is not None:
        k, v = op.Concat(past_key, k, axis=2), op.Concat(past_value, v, axis=2)
    return [_attend(node, op, q, k, v, mask, bias, past_key), k, v]


@rule(microsoft("GroupQueryAttention"), kind="interpretation", phase=Phase.MEND)
def shared_cache_buffer(node: Node, op: Ops) -> list[Value] | None:
    """With `--in-place-cache`, a GroupQueryAttention's cache of fixed length keeps what lies past each row's end.

    That is what ONNX Runtime does when past and present share a buffer. Otherwise it writes zeros there.
    """
    if not _shares_its_cache(node, op) or op.is_redoing(node):
        return None
    op.overrules_original = True
    result, *caches = op.redo(node)
    is_filled = op.Less(op.arange(size(op, node[3], 2)), op.Max(_ends(node, op), size(op, node[0], 1)))

    def with_the_rest(present: Value, past: Value) -> Value:
        is_written_out = present.node is not None and present.node.op != node.op
        return present if is_written_out else op.Where(op.Unsqueeze(is_filled, [1, 3]), present, past)

    return [result, *map(with_the_rest, caches, (node[3], node[4]))]


def _shares_its_cache(node: Node, op: Ops) -> bool:
    pasts = operands(node, 7)[3:5]
    is_fixed = all(past and past.rank == 4 and isinstance(past.dims[2], int) and past.dims[2] for past in pasts)
    return op.settings.in_place_cache and is_fixed and len(node.inputs) > 6 and len(node.outputs) <= 3


@rule(microsoft("GroupQueryAttention"), kind="rounding", phase=Phase.MEND)
def group_query_attention(node: Node, op: Ops) -> list[Value]:
    """ONNX Runtime's GroupQueryAttention becomes a cache update, a rotary embedding, two products and a Softmax."""
    check_foreign(node)
    _refuse(node, "k_quant_type v_quant_type sliding_window_cache", (12, 13, 16))
    attrs, (_, key, value, past_key, past_value, _, _, cosines, sines, given, bias) = node.attrs, operands(node, 11)
    query, heads, shared = node[0], attrs["num_heads"], attrs["kv_num_heads"]
    if key is None or value is None:
        width = fixed(node[0], 2, "hidden size") // (heads + 2 * shared)
        query, key, value = op.multi("Split", 3, node[0], [heads * width, shared * width, shared * width], axis=2)
    q, k, v = _heads(op, query, heads), _heads(op, key, shared), _heads(op, value, shared)
    q, k = _normalised(node, op, q, 14, "q_norm_epsilon"), _normalised(node, op, k, 15, "k_norm_epsilon")
    count, total = size(op, q, 2), op.cast(op.scalar(node[6]), dtypes.INT64)
    ends = _ends(node, op)
    starts = op.Max(op.Sub(ends, count), 0)
    places = op.Add(starts, op.arange(count))
    if attrs.get("do_rotary") and cosines and sines:
        positions = places
        if given is not None:  # Of a first prompt's positions, ONNX Runtime reads only the very first.
            first = op.Gather(op.Reshape(given, [-1]), 0)
            positions = op.Where(op.Equal(count, total), op.Add(first, places), given)
        q, k = (_rotated(op, x, cosines, sines, positions, attrs.get("rotary_interleaved")) for x in (q, k))
    if _shares_its_cache(node, op):
        for length in total.items or ():
            op.solver.expect_at_least(node[3].dims[2], length)
            op.solver.expect_at_least(length, q.dims[2])
        k, v = (op.TensorScatter(past, new, op.Reshape(starts, [-1])) for past, new in ((node[3], k), (node[4], v)))
    elif past_key and past_value:
        k, v = (_cached(op, *pair, starts, total) for pair in ((past_key, k), (past_value, v)))
    keys, queries = op.arange(size(op, k, 2)), op.Unsqueeze(places, [1, 3])
    allowed = op.Less(keys, trailing(op, ends, 2))
    if attrs.get("causal", 1):
        allowed = op.And(allowed, op.LessOrEqual(keys, queries))
    window = attrs.get("local_window_size", -1)
    empties = window >= 0 and _is_tiled(node)
    if window >= 0:
        newest = queries if empties else op.Min(queries, op.Sub(trailing(op, ends, 2), 1))
        allowed = op.And(allowed, op.Greater(keys, op.Sub(newest, window)))
    scores = _scores(node, op, q, _for_each_head(op, k, heads))
    if cap := attrs.get("softcap"):
        scores = op.Mul(op.Tanh(op.Div(scores, cap)), cap)
    if bias is not None:
        scores = op.Add(scores, op.Pad(bias, [0, op.Sub(size(op, k, 2), size(op, bias, 3))], None, [3]))
    result = _merged(op, _weights(node, op, _only(op, allowed, scores)), _for_each_head(op, v, heads))
    if empties:
        result = op.Where(trailing(op, op.Less(op.Sub(places, window - 1), ends), 1), result, 0)
    return [result, k, v]


def _ends(node: Node, op: Ops) -> Value:
    """Return the number of tokens in each row after the step, as a column."""
    return op.Add(op.Reshape(op.cast(node[5], dtypes.INT64), [-1, 1]), 1)


def _is_tiled(node: Node) -> bool:
    """Whether ONNX Runtime uses its tiled kernel, in which a padded token's window slides on, and gives 0 once empty.

    In its other kernel, the window stops at the row's last token.
    """
    return node[0].dtype == dtypes.FLOAT and not node.attrs.get("softcap") and not _has_a_sink(node)


def _has_a_sink(node: Node) -> bool:
    return node.optional(11) is not None or node.attrs.get("smooth_softmax") == 1


def _normalised(node: Node, op: Ops, x: Value, index: int, attribute: str) -> Value:
    """Return the heads after the RMS normalisation whose weight is the input `index`, if that is given."""
    weight = node.optional(index)
    epsilon = node.attrs.get(attribute, node.attrs.get("qk_norm_epsilon", 1e-6))
    return x if weight is None else op.RMSNormalization(x, weight, epsilon=epsilon)


def _weights(node: Node, op: Ops, scores: Value) -> Value:
    """Return the Softmax over the keys. A sink is one more score for each head, whose share is dropped."""
    if not _has_a_sink(node):
        return op.Softmax(scores, axis=3)
    sink = trailing(op, node.optional(11) or op.constant(0, scores.dtype), 2)
    column = op.Expand(sink, [op.Shape(scores, end=3), 1])
    return part(op, op.Softmax(op.Concat(scores, column, axis=3), axis=3), 3, 0, -1)


def _for_each_head(op: Ops, x: Value, heads: int) -> Value:
    """Repeat each head of keys or values for its group of queries, as exporters do."""
    shared = fixed(x, 1, "number of heads")
    if shared == heads:
        return x
    if heads % shared:
        raise ShapeError(f"cannot share {shared} heads among {heads}")
    spread = op.Expand(op.Unsqueeze(x, [2]), [1, 1, heads // shared, 1, 1])
    return reshaped(op, spread, size(op, x, 0), heads, size(op, x, 2), size(op, x, 3))


def _cached(op: Ops, past: Value, new: Value, starts: Value, total: Value) -> Value:
    """Return the new cache: the past up to each row's start, the new entries, and zeros. It grows only if full.

    Each place chooses its own source, so that one kernel writes the cache once.
    """
    batch, count = size(op, new, 0), size(op, new, 2)
    length = op.Max(total, size(op, past, 2))
    offsets = op.Sub(op.arange(length), starts)
    rows = op.Add(clamped(op, offsets, 0, op.Sub(count, 1)), trailing(op, op.Mul(op.arange(batch), count), 1))
    tokens = reshaped(op, op.Transpose(new, perm=_SWAP), op.Mul(batch, count), size(op, new, 1), size(op, new, 3))
    offsets = op.Unsqueeze(offsets, [1, 3])
    written = op.Where(op.Less(offsets, count), op.Transpose(op.Gather(tokens, rows), perm=_SWAP), 0)
    growth = op.Sub(length, size(op, past, 2))
    room = op.full([batch, size(op, new, 1), growth, size(op, new, 3)], 0, new.dtype)
    return op.Where(op.Less(offsets, 0), op.Concat(past, room, axis=2), written)


def _rotated(op: Ops, x: Value, cosines: Value, sines: Value, positions: Value, interleaved: int | None) -> Value:
    width = 2 * fixed(cosines, 1, "rotary width")
    partial = None if width == x.dims[3] else width
    return op.RotaryEmbedding(x, cosines, sines, positions, interleaved=interleaved, rotary_embedding_dim=partial)


@rule(microsoft("RotaryEmbedding"), kind="rounding", phase=Phase.MEND)
def fused_rotary_embedding(node: Node, op: Ops) -> Value:
    """ONNX Runtime's RotaryEmbedding becomes the standard one."""
    check_foreign(node)
    _refuse(node, "is_packed_batching")
    x, positions, cosines, sines = list(node)[:4]
    count = node.attrs.get("num_heads")
    heads = x
    if x.rank == 3:
        heads = _heads(op, x, count or fixed(x, 2, "hidden size") // (2 * fixed(cosines, 1, "rotary width")))
    if positions.rank < 2:
        positions = op.Add(positions, op.arange(size(op, heads, 2)))
    positions = op.Expand(positions, [size(op, heads, 0), size(op, heads, 2)])
    result = _rotated(op, heads, cosines, sines, positions, node.attrs.get("interleaved"))
    return result if x.rank == 4 else op.Reshape(op.Transpose(result, perm=_SWAP), op.Shape(x))


@rule(layers.unfused_attention, kind="rounding")
def unfused_attention(node: Node, op: Ops) -> list[Value] | None:
    """An Attention is in float32, has a cache, or has a mask, with which TensorRT gives no zeros for a row that is all
    masked. It becomes two products and a Softmax that TensorRT fuses in half precision, and such rows are zeroed after.
    """
    attrs, (*_, mask, past_key, past_value, lengths) = node.attrs, operands(node, 7)
    is_plain = {name for name, content in attrs.items() if content} <= _PLAIN_ATTRIBUTES and attrs.get("scale", 1) > 0
    if not is_plain or attrs.keys() & _WINDOWS or lengths or node.uses_output(3) or node[0].dtype != node[2].dtype:
        return None
    q, k, v = node[0], node[1], node[2]
    if q.rank == 3:
        q, k, v = (_heads(op, x, attrs[f"{kind}_num_heads"]) for x, kind in ((q, "q"), (k, "kv"), (v, "kv")))
    if past_key and past_value:
        k, v = op.Concat(past_key, k, axis=2), op.Concat(past_value, v, axis=2)
    if not all(isinstance(dim, int) for dim in (q.dims[1], q.dims[3], k.dims[1])):
        return None
    if mask and (mask.dims[-1:] != k.dims[2:3] or mask.dtype not in (dtypes.BOOL, q.dtype)):
        return None
    zero = op.constant(0, q.dtype)
    # Behind a Cast, the builder does not trace the term back to booleans, which cost a pass of seven kernels.
    bias = op.cast(op.Where(mask, 0.0, -math.inf), q.dtype) if mask and mask.dtype == dtypes.BOOL else mask
    if attrs.get("is_causal"):
        places = op.Add(op.arange(size(op, q, 2)), size(op, past_key, 2) if past_key else 0)
        bias = op.Where(op.LessOrEqual(op.arange(size(op, k, 2)), trailing(op, places, 1)), bias or zero, -math.inf)
    keys, values = (_for_each_head(op, x, fixed(q, 1, "number of heads")) for x in (k, v))
    result = op.MatMul(op.Softmax(plus(op, _scores(node, op, q, keys), bias), axis=3), values)
    if mask and bias:
        is_empty = op.Equal(op.ReduceMax(bias, [-1]), -math.inf)
        result = result if is_empty.const is not None and not is_empty.const.any() else op.Where(is_empty, 0, result)
    return [result if node[0].rank == 4 else _joined(op, result), k, v]


@rule("Exp", kind="rounding", phase=Phase.PATTERN)
def exponential_of_log_softmax(node: Node, op: Ops) -> Value | None:
    """Exp of a LogSoftmax becomes a Softmax, which needs no guard against underflow and fuses into an attention."""
    logarithm = node[0].made_by("LogSoftmax")
    return op.Softmax(logarithm[0], axis=logarithm.attrs.get("axis", -1)) if logarithm else None


@rule("ai.onnx.preview::FlexAttention", kind="rounding", phase=Phase.MEND)
def flex_attention(node: Node, op: Ops) -> Value:
    """TensorRT lacks FlexAttention, which becomes two products and a Softmax, with its modifiers inlined."""
    q, k, v = node
    k, v = (_for_each_head(op, x, fixed(q, 1, "number of heads")) for x in (k, v))

    def modified(x: Value, name: str) -> Value:
        return op.inline(node.attrs[name], [x])[0] if name in node.attrs else x

    precision = node.attrs.get("softmax_precision", dtypes.DOUBLE if q.dtype == dtypes.DOUBLE else dtypes.FLOAT)
    scores = modified(op.cast(_scores(node, op, q, k), precision), "score_mod")
    weights = modified(op.Softmax(scores, axis=3), "prob_mod")
    return op.cast(op.MatMul(weights, op.cast(v, precision)), q.dtype)
