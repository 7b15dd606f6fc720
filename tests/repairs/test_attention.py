import numpy as np
import pytest

from tests.repairs.forms import MICROSOFT, check, integers
from tests.support import model, normal, prepared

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


def test_flex_attention():
    text = """(float[2,4,n,8] q, float[2,2,m,8] k) => (float y) { y = ai.onnx.preview.FlexAttention(q, k, k)
        <score_mod = bend (float[?,?,?,?] s) => (float[?,?,?,?] t) { t = Tanh(s) }> }"""
    check("flex_attention", model(text, 26, {"ai.onnx.preview": 1}))
