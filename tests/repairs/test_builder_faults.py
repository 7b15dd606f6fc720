import numpy as np
import onnx
import pytest

import trtready
from tests.repairs.forms import check, feed, integers
from tests.support import assert_left_alone, assert_same, build_faults, model, normal, prepared, run, run_parsed, write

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


STEP = "<body = step (int64 i, bool go, float[n,4] h) => (bool on, float[n,4] g) { on = Identity(go) \n g = Tanh(h) }>"


@pytest.mark.parametrize(
    "text",
    [
        f"y = Loop(three, refine, x) {STEP}",
        f"""y = If(refine) <then_branch = a () => (float[n,4] o) {{ o = Loop(three, refine, x) {STEP} }},
            else_branch = b () => (float[n,4] p) {{ p = Relu(x) }}>""",
    ],
)
@pytest.mark.parametrize("refine", [False, True])
def test_an_input_that_is_a_condition_keeps_its_name(text, refine):
    proto = model(f"(float[n,4] x, bool refine) => (float[n,4] y) {{ {text} }}", three=np.int64(3))
    given = feed(proto, n=2, refine=refine)
    result = prepared(proto, [given])
    assert "input_as_condition" in result.rules and not build_faults(result.path, result.profiles)
    assert_same(run_parsed(result.path, given), run(proto, given))
    with pytest.raises(KeyError, match="refine"):
        run_parsed(write(proto), given)


def test_a_computed_condition_is_left_alone():
    text = f"(float[n,4] x, bool skip) => (float[n,4] y) {{ c = Not(skip) \n y = Loop(three, c, x) {STEP} }}"
    assert_left_alone("input_as_condition", model(text, three=np.int64(3)))


def in_branch(text):
    weights = {name: normal(1, 4 * gates, 4) for name, gates in (("rnn", 1), ("gru", 3), ("lstm", 4))}
    graph = f"""(float[m,n,4] x, bool c) => (float y) {{ first = ReduceMean(x, front) \n
        y = If(c) <then_branch = a () => (o) {{ {text} }}, else_branch = b () => (p) {{ p = Relu(first) }}> }}"""
    return model(graph, **weights, front=[0], three=np.int64(3), yes=np.True_)


def looping(carried, results, body):
    return f"""<body = step (int64 i, bool go, {carried}) => (bool on, {results}) {{ on = Identity(go) \n {body} }}>"""


@pytest.mark.parametrize(
    "text",
    [
        "steps, o = RNN<hidden_size=4>(x, rnn, rnn)",
        'steps, o = GRU<hidden_size=4, direction="reverse">(x, gru, gru)',
        "steps, h, o = LSTM<hidden_size=4>(x, lstm, lstm)",
        "steps, o = LSTM<hidden_size=4, clip=0.5>(x, lstm, lstm)",
        "o, all = Loop(three, yes, first)" + looping("float h", "float g, float s", "g = Tanh(h) \n s = Relu(h)"),
        "o = Loop(three, yes, first)"
        + looping(
            "float h", "float g", "u = Concat<axis=0>(h, h) \n steps, g = GRU<hidden_size=4>(u, gru, gru, , , h)"
        ),
        """o, all = Scan(first, x) <num_scan_inputs = 1,
            body = step (float h, float u) => (float g, float s) { g = Add(h, u) \n s = Relu(u) }>""",
    ],
)
def test_an_unread_result_in_a_branch(text):
    check("unread_result_in_branch", in_branch(text), c=True)


def test_state_that_feeds_a_read_result_is_left_alone():
    body = looping("float h", "float g, float s", "g = Tanh(h) \n s = Relu(h)")
    proto = in_branch(f"last, all = Loop(three, yes, first) {body} \n o = ReduceSum<keepdims=0>(all, front)")
    result = assert_left_alone("unread_result_in_branch", proto, feed(proto, n=2, m=3))
    assert not build_faults(result.path, result.profiles)


@pytest.mark.parametrize(
    ("text", "going"),
    [
        ("g = Mul(h, deep)", "on = Identity(go)"),
        ("e = Exp(first) \n t = Sin(e) \n g = Mul(h, t)", "on = Less(i, one)"),
    ],
)
def test_a_loop_in_a_branch_that_reads_outer_values(text, going, tmp_path):
    start = "one = Constant<value_int=1>() \n near = Exp(first) \n deep = Tanh(near) \n o = Loop(three, yes, first)"
    source = write(in_branch(start + looping("h", "g", text).replace("on = Identity(go)", going)))
    report = trtready.prepare(source, output=tmp_path / "out", target="rtx", benchmark=False)
    assert report.status == "ready" and "nested_control" in [repair.rule for repair in report.repairs]


def test_a_loop_stays_in_its_branch_until_a_build_fails():
    proto = in_branch("o = Loop(three, yes, first)" + looping("h", "g", "g = Mul(h, first)"))
    assert_left_alone("nested_control", proto, feed(proto, n=2, m=3))


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_weights_that_two_branches_share(kind):
    def product(x, y):
        return f"{y}_w = DequantizeLinear<axis=1>(w, scales, zeros) \n {y} = MatMul({x}, {y}_w)"

    text = f"""(float[n,8] x, bool c) => (y) {{ t = Tanh(x) \n y = If(c)
        <then_branch = a () => (o) {{ {product("x", "o")} }}, else_branch = b () => (p) {{ {product("t", "p")} }}> }}"""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper()))
    weights = {"w": integers(-8, 8, 8, 8).astype(dtype), "zeros": np.zeros(8, dtype), "scales": np.abs(normal(8))}
    check("quantised_weights_in_two_branches", model(text, **weights), c=True)
