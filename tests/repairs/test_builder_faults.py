import numpy as np
import pytest

from tests.repairs.forms import check, feed
from tests.support import assert_left_alone, model

HEADS = "float16[n,2,m,32]"
HALF = {"rtol": 2e-2, "atol": 1e-2}


def attending(text):
    head = f"({HEADS} x, bool c) => ({HEADS} y) {{ q = Tanh(x) \n k = Neg(x) \n v = Abs(x) \n {text} }}"
    return model(head, 23, three=np.int64(3))


def loop(state, body):
    return f"""wanted = And(c, c) \n y = Loop(three, wanted, {state}) <body = step (int64 i, bool go, {HEADS} z) => (bool on, {HEADS} o) {{
        on = Identity(go) \n {body} }}>"""


@pytest.mark.parametrize(
    "text",
    [
        "y = Attention(q, q, q)",
        "y = Attention<is_causal=1>(x, x, v)",
        "s = Shape(x) \n f = Flatten(q) \n r = Reshape(f, s) \n y = Attention(q, r, v)",
    ],
)
def test_a_query_that_is_the_key_stays_one_attention(text):
    assert "Attention" in check("query_is_key", attending(text), **HALF).ops


@pytest.mark.parametrize("operands", ["q, k, k", "q, k, q"])
def test_a_value_may_be_the_query_or_the_key(operands):
    proto = attending(f"y = Attention({operands})")
    assert "Attention" in assert_left_alone("query_is_key", proto, feed(proto, n=2, m=4)).ops


@pytest.mark.parametrize(
    "text",
    [
        loop("x", "o = Attention(z, k, v)"),
        loop("x", "o = Attention(z, z, z)"),
        f"""y = If(c) <then_branch = a () => ({HEADS} o) {{ o = Attention(q, k, v) }},
            else_branch = b () => ({HEADS} p) {{ p = Relu(x) }}>""",
    ],
)
def test_attention_in_a_subgraph(text):
    check("attention_in_subgraph", attending(text), c=True, **HALF)


@pytest.mark.parametrize("text", [loop("w", "o = Mul(z, x)"), loop("x", "o = Mul(z, w)")])
def test_a_loop_that_reads_an_attention(text):
    assert (
        "Attention" in check("loop_reads_attention", attending(f"w = Attention(q, k, v) \n {text}"), c=True, **HALF).ops
    )


def test_a_loop_further_from_the_attention_is_left_alone():
    proto = attending("w = Attention(q, k, v) \n r = Relu(w) \n" + loop("q", "o = Mul(z, r)"))
    assert_left_alone("loop_reads_attention", proto, feed(proto, n=2, m=4))
