"""Attention and rotary embeddings, ONNX's and ONNX Runtime's."""

import numpy as np

from ..draft import generator
from ..sizes import least
from ..values import between, exactly, normal, one_of, whole_range

_SMALL = normal(0.7)


def _mostly_open(random, dtype, shape, run):
    """A mask that keeps the first key. What a row with no key gives is left open."""
    return (random.random(shape) < 0.7) | (np.arange(shape[-1]) == 0)


@generator
def standard_attention(g):
    g.opsets(23, 25)
    batch, count, keys, past = g.size(1, 2), g.size(1, 3), g.size(1, 4), g.maybe(g.size(1, 3), 0.4)
    shared, width, value_width = g.int(1, 2), g.pick([2, 4]), g.pick([2, 4])
    heads, flat = shared * g.int(1, 2), g.chance()
    attributes = {"is_causal": g.flag(), "scale": g.maybe(0.5), "softcap": g.maybe(1.5, 0.3)}
    attributes |= {"q_num_heads": heads, "kv_num_heads": shared} if flat else {}
    operands = [
        g.input("float32", [batch, tokens, number * size] if flat else [batch, number, tokens, size], _SMALL)
        for number, tokens, size in ((heads, count, width), (shared, keys, width), (shared, keys, value_width))
    ]
    sizes = [*g.pick([[], [heads], [batch, 1], [batch, heads]]), count, keys + (past or 0)]
    operands.append(
        g.pick([None, g.input("bool", sizes), g.input("float32", sizes, g.pick([_SMALL, one_of(0, -np.inf)]))])
    )
    if past:
        operands += [g.input("float32", [batch, shared, past, size], _SMALL) for size in (width, value_width)]
    return g.Attention(*operands, outputs=3 if past else 1, **attributes)


@generator
def standard_rotary_embedding(g):
    g.opsets(23)
    batch, count, heads, width = g.size(1, 2), g.size(1, 3), g.int(1, 2), g.pick([4, 8])
    flat, turned = g.chance(), g.maybe(g.pick([2, 4]))
    x = g.input("float32", [batch, count, heads * width] if flat else [batch, heads, count, width])
    positions = g.maybe(g.input("int64", [batch, count], between(0, 5)))
    tables = [g.operand("float32", [*([6] if positions else [batch, count]), (turned or width) // 2]) for _ in range(2)]
    attributes = {"interleaved": g.flag(), "rotary_embedding_dim": turned, "num_heads": heads if flat else None}
    return g.RotaryEmbedding(x, *tables, positions, **attributes)


@generator
def fused_rotary_embedding(g):
    batch, count, heads, width = g.size(1, 2), g.size(1, 3), g.int(1, 2), g.pick([4, 8])
    turned = g.maybe(g.pick([2, 4]))
    x = g.input("float32", g.pick([[batch, count, heads * width], [batch, heads, count, width]]))
    positions = g.input("int64", g.pick([[batch, count], [1]]), between(0, 5))
    tables = [g.operand("float32", [9, (turned or width) // 2]) for _ in range(2)]
    attributes = {"interleaved": g.flag(), "rotary_embedding_dim": turned, "num_heads": heads if turned else None}
    return g.node("com.microsoft::RotaryEmbedding", x, positions, *tables, **attributes)


def _key_mask(g, batch, count, total):
    match g.pick("none ends spans keys pairs"):
        case "ends":
            return g.input("int32", [batch], between(1, total))
        case "spans":
            ends, starts = (
                g.input("int32", [batch], between(total, total)),
                g.input("int32", [batch], between(0, count * -1 + total)),
            )
            return g.Concat(ends, starts, axis=0)
        case "keys" | "pairs" as kind:
            return g.input("int32", [batch, *[count] * (kind == "pairs"), total], _mostly_open)
    return None


def _attention_attributes(g, heads):
    return {"num_heads": heads, "unidirectional": g.flag(), "scale": g.maybe(0.3), "mask_filter_value": g.maybe(-3e4)}


@generator
def fused_attention(g):
    batch, count, heads, past = g.size(1, 2), g.size(1, 3), g.int(1, 2), g.maybe(g.size(1, 3), 0.4)
    hidden, total, attributes = heads * 2, count + (past or 0), _attention_attributes(g, heads)
    quantised = g.chance(0.3)
    x = g.input("uint8", [batch, count, 3], whole_range) if quantised else g.input("float32", [batch, count, 3], _SMALL)
    cache = past and g.input("float32", [2, batch, heads, past, 2], _SMALL)
    mask, outputs = _key_mask(g, batch, count, total), 2 if past else 1
    if quantised:
        operands = [g.weight("int8", [3, 3 * hidden], whole_range), g.weight("float32", [3 * hidden], _SMALL)]
        operands += [0.01, g.weight("float32", g.pick([[], [3 * hidden]]), between(0.002, 0.005)), mask]
        operands += [g.maybe(np.uint8(120)), None, cache]
        return g.node("com.microsoft::QAttention", x, *operands, outputs=outputs, **attributes)
    widths = [hidden, hidden, hidden if past else hidden * g.int(1, 2)]
    weights = [g.operand("float32", shape, _SMALL) for shape in ([3, sum(widths)], [sum(widths)])]
    bias = None if past else g.maybe(g.input("float32", [g.pick([1, batch]), g.pick([1, heads]), count, total]))
    attributes["qkv_hidden_sizes"] = widths if widths[2] != hidden else None
    return g.node("com.microsoft::Attention", x, *weights, mask, cache, bias, outputs=outputs, **attributes)


@generator
def multi_head_attention(g):
    batch, count, heads, past = g.size(1, 2), g.size(1, 3), g.int(1, 2), g.maybe(g.size(1, 3), 0.4)
    keys, split = g.pick([count, g.size(1, 4)]), not past and g.chance(0.3)
    total = keys + (past or 0)
    operands = [g.input("float32", [batch, count, heads * 2], _SMALL)]
    operands += [
        g.input("float32", [batch, heads, keys, 2] if split else [batch, keys, heads * 2], _SMALL) for _ in "kv"
    ]
    operands += [g.maybe(g.operand("float32", [heads * 6], _SMALL)), _key_mask(g, batch, count, total)]
    operands.append(g.maybe(g.input("float32", [g.pick([1, batch]), g.pick([1, heads]), count, total]), 0.3))
    operands += [past and g.input("float32", [batch, heads, past, 2], _SMALL) for _ in "kv"]
    attributes = _attention_attributes(g, heads)
    return g.node("com.microsoft::MultiHeadAttention", *operands, outputs=3 if past else 1, **attributes)


@generator
def group_query_attention(g):
    """A first prompt, which may be padded; one further token for rows of different lengths; or a further prompt."""
    kind, shared, width = g.pick("first first token token further"), g.int(1, 2), 16
    batch, count = 1 if kind == "further" else g.size(1, 2), 1 if kind == "token" else g.size(1, 4)
    past = 0 if kind == "first" else g.size(1, 4)
    heads, total = shared * g.int(1, 2), count + past
    room = g.pick([past, past, 8])  # A cache of fixed length has room for the new tokens already.
    sizes = g.pick([[heads + 2 * shared], [heads, shared, shared]])
    operands = [g.input("float32", [batch, count, number * width], normal(0.4)) for number in sizes]
    operands += [None] * (3 - len(operands)) + [g.input("float32", [batch, shared, room, width], _SMALL) for _ in "kv"]
    shortest = total - 1 if kind == "further" else g.pick([0, least(total) - 1])
    operands += [g.input("int32", [batch], between(shortest, total - 1))]
    operands += [g.input("int32", g.pick([[], [1]]), exactly(total))]
    attributes = {"scale": g.maybe(0.3), "softcap": g.maybe(1.5, 0.3), "local_window_size": g.maybe(g.int(1, 3), 0.3)}
    if g.chance():
        operands += [g.operand("float32", [12, width // 2], _SMALL) for _ in range(2)]
        operands.append(g.maybe(g.input("int64", [batch, count], between(0, 3)), 0.3))
        attributes |= {"do_rotary": 1, "rotary_interleaved": g.flag()}
    operands += [None] * (10 - len(operands))
    operands.append(g.maybe(g.input("float32", [g.pick([1, batch]), g.pick([1, heads]), count, total], _SMALL), 0.2))
    operands.append(g.maybe(g.operand("float32", [heads], _SMALL), 0.2))
    attributes |= {"num_heads": heads, "kv_num_heads": shared, "smooth_softmax": g.maybe(1, 0.15)}
    results = g.node("com.microsoft::GroupQueryAttention", *operands, outputs=3, **attributes)
    if room is past or g.chance():  # Past and present can only share a buffer that has room.
        return results
    g.options = {"in_place_cache": True}  # What lies past a row's end then stays, so the caches are not compared.
    return results[0]


@generator
def flex_attention(g):
    batch, count, keys, shared = g.size(1, 2), g.size(1, 3), g.size(1, 4), g.int(1, 2)
    q = g.input("float32", [batch, shared * g.int(1, 2), count, 4], _SMALL)
    k, v = (g.input("float32", [batch, shared, keys, 4], _SMALL) for _ in "kv")
    scale = g.maybe(0.3)
    g.opsets(23, 25)
    g.twin = g.Attention(q, k, v, scale=scale)
    return g.node("ai.onnx.preview::FlexAttention", q, k, v, scale=scale)
