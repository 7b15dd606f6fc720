import numpy as np
import pytest

from tests.repairs.forms import MICROSOFT, check, integers
from tests.support import built, model, normal, prepared, run_reference

ANGLES = normal(32, 8)
WEIGHTS = {"w": normal(8, 24) / 2, "b": normal(24), "cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
FLAGS = [[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]]


def fused(inputs, outputs, node, **weights):
    typed = ", ".join(f"float {name}" for name in outputs.split(", "))
    return model(f"({inputs}) => ({typed}) {{ {outputs} = com.microsoft.{node} }}", 21, MICROSOFT, **WEIGHTS, **weights)


@pytest.mark.parametrize(
    ("shape", "mask"), [("2", [5, 2]), ("4", [5, 4, 0, 2]), ("2,5", FLAGS), ("2,5,5", np.tril(np.ones((2, 5, 5))))]
)
def test_attention_with_a_mask(shape, mask):
    proto = fused(f"float[2,5,8] x, int32[{shape}] mask", "y", "Attention<num_heads=2>(x, w, b, mask)")
    check("fused_attention", proto, mask=mask)


def test_causal_attention_with_a_past():
    node = "Attention<num_heads=2, unidirectional=1, scale=0.3>(x, w, b, , past)"
    check("fused_attention", fused("float[2,n,8] x, float[2,2,2,m,4] past", "y, present", node))


def test_quantised_attention():
    weights = {"q": integers(0, 256, 8, 24, dtype=np.uint8), "s": np.float32(0.01), "z": np.uint8(128)}
    check("fused_attention", fused("uint8[n,m,8] x", "y", "QAttention<num_heads=2>(x, q, b, s, s, , z, z)", **weights))


def test_multi_head_attention():
    inputs = "float[2,n,8] q, float[2,5,8] k, float[2,5,8] v, int32[2,5] mask, float[1,2,n,5] bias"
    check(
        "multi_head_attention",
        fused(inputs, "y", "MultiHeadAttention<num_heads=2>(q, k, v, b, mask, bias)"),
        mask=FLAGS,
    )


def test_multi_head_attention_with_a_past():
    node = "MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, , , , past, past)"
    check("multi_head_attention", fused("float[2,n,8] x, float[2,2,m,4] past", "y, keys, values", node))


@pytest.mark.parametrize(
    "attributes", ["", ", do_rotary=1, local_window_size=3", ", do_rotary=1, rotary_interleaved=1, softcap=2.0"]
)
@pytest.mark.parametrize(("new", "past", "lengths"), [(4, 0, [4, 4]), (1, 5, [6, 6]), (1, 9, [6, 3])])
def test_group_query_attention(attributes, new, past, lengths):
    inputs = f"float[2,{new},64] q, float[2,{new},32] k, float[2,{new},32] v, float[2,2,{past},16] past, int32[2] last"
    rotary = ", cos, sin" if attributes else ""
    node = f"GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>(q, k, v, past, past, last, total{rotary})"
    proto = fused(inputs, "y, keys, values", node, total=np.int32(max(lengths)))
    check("group_query_attention", proto, last=np.subtract(lengths, 1))


@pytest.mark.parametrize(("shape", "places"), [("2,3,32", [[3, 4, 5], [0, 1, 9]]), ("2,2,3,16", [7])])
def test_rotary_embeddings(shape, places):
    inputs = f"float[{shape}] x, int64{list(np.shape(places))} places"
    check("fused_rotary_embedding", fused(inputs, "y", "RotaryEmbedding(x, places, cos, sin)"), places=places)


def test_an_option_with_no_equal_is_named():
    proto = fused("float[2,5,8] x", "y", "Attention<num_heads=2, do_rotary=1>(x, w, b)")
    assert "do_rotary" in prepared(proto).work.blockers[0].reason


@pytest.mark.parametrize(
    ("rest", "call"),
    [
        ("", "y = Attention<is_causal=1>(q, k, v)"),
        (", bool[2,1,n,m] mask", "y = Attention<scale=0.3>(q, k, v, mask)"),
        (", bool[n,m] mask", "y = Attention<is_causal=1>(q, k, v, mask)"),
        (", float[4,n,m] mask", "y = Attention<is_causal=1>(q, k, v, mask)"),
        (", float[2,2,3,16] past", "y, a, b = Attention<is_causal=1>(q, k, v, , past, past)"),
        (", float[2,n,64] x, float[2,m,32] z", "y = Attention<q_num_heads=4, kv_num_heads=2>(x, z, z)"),
    ],
)
def test_the_standard_attention(rest, call):
    outputs = ", ".join(f"float {name}" for name in call.partition(" =")[0].split(", "))
    inputs = "float[2,4,n,16] q, float[2,2,m,16] k, float[2,2,m,16] v"
    proto = model(f"({inputs}{rest}) => ({outputs}) {{ {call} }}", 23)
    check("unfused_attention", proto, lambda **feed: run_reference(proto, feed))


@pytest.mark.parametrize("kind", ["bool", "float16"])
def test_a_masked_attention_stays_fused_and_zeroes_rows_that_are_all_masked(kind):
    inputs = f"float16[2,4,n,16] q, float16[2,4,7,16] k, float16[2,4,7,16] v, {kind}[2,1,3,7] mask"
    proto = model(f"({inputs}) => (float16 y) {{ y = Attention(q, k, v, mask) }}", 23)
    allowed = np.broadcast_to(np.tri(3, 7, -1, bool), (2, 1, 3, 7))
    mask = allowed if kind == "bool" else np.where(allowed, 0, -np.inf)
    result = check("unfused_attention", proto, n=3, mask=mask, atol=5e-3)
    assert built(result.path, result.profiles).fused_attentions == 1


def test_flex_attention():
    text = """(float[2,4,n,8] q, float[2,2,m,8] k) => (float y) { y = ai.onnx.preview.FlexAttention(q, k, k)
        <score_mod = bend (float[?,?,?,?] s) => (float[?,?,?,?] t) { t = Tanh(s) }> }"""
    check("flex_attention", model(text, 26, {"ai.onnx.preview": 1}))
