import math

import numpy as np
import pytest

from tests.repairs.forms import MICROSOFT, check
from tests.support import model, normal, prepared, run

ODD = [np.nan, np.inf, -np.inf, -2.5, 0.0, 1.5]


def test_copies_between_host_and_gpu():
    text = "(float[n,4] x) => (float[n,4] y) { h = MemcpyToHost(x) \n r = Relu(h) \n y = MemcpyFromHost(r) }"
    assert check("device_copy", text, lambda x: np.maximum(x, 0)).ops == ["Relu"]


def test_erfc_keeps_its_tail():
    x = [*np.linspace(-5, 9, 57), np.inf, -np.inf, np.nan]
    text = "(float[60] x) => (float[60] y) { y = Erfc(x) }"
    check("tensorflow_operator", text, lambda x: np.vectorize(math.erfc)(x), x=x, rtol=2e-5, atol=0)


@pytest.mark.parametrize(
    ("name", "kind", "function"),
    [
        ("IsFinite", "bool", np.isfinite),
        ("Rank", "int32", np.ndim),
        ("Rint", "float", np.rint),
        ("Rsqrt", "float", lambda x: x**-0.5),
        ("Square", "float", np.square),
        ("StopGradient", "float", np.copy),
    ],
)
def test_tensorflow_operators(name, kind, function):
    with np.errstate(all="ignore"):
        x = [value for value in ODD if name != "Rsqrt" or value != -np.inf]
        check(
            "tensorflow_operator", f"(float[{len(x)}] x) => ({kind} y) {{ y = {name}(x) }}", lambda x: function(x), x=x
        )


def test_a_namesake_with_other_operands_is_declined():
    result = prepared(model("(float[3] x) => (float[3] y) { y = Rank(x, x) }"))
    assert "TensorFlow's has one" in result.work.blockers[0].reason


@pytest.mark.parametrize(
    ("call", "replacements"),
    [
        ("aten.nan_to_num(x)", {}),
        ("aten.nan_to_num(x, one, , low)", {"nan": 1, "neginf": -9}),
        ('ATen<operator="nan_to_num", posinf=4.0>(x)', {"posinf": 4}),
    ],
)
@pytest.mark.parametrize("kind", ["float", "float16"])
def test_nan_to_num(call, replacements, kind):
    text = f"({kind}[6] x) => ({kind}[6] y) {{ y = {call} }}"
    proto = model(text, 17, {"aten": 1}, one=np.float64(1), low=np.int64(-9))
    check("aten_fallback", proto, lambda x: np.nan_to_num(x, **replacements), x=ODD)


def test_a_recurrent_state_that_only_a_loops_body_reads():
    text = """(float[1,n,4] x) => (float[1,n,4] y) { y = Loop(three, , x) <body = step (int64 i, bool go, float h) =>
        (bool on, float g) { on = Identity(go) \n steps, g = GRU<hidden_size=4>(x, w, w, , , h) }> }"""
    assert "GRU" in check("omitted_loop_operand", model(text, three=np.int64(3), w=normal(1, 12, 4))).ops


def test_a_second_output_that_only_a_taken_branch_reads():
    node = "first, present = com.microsoft.Attention<num_heads=2>(x, w, b, , past) \n o = Add(present, one)"
    text = f"""(float[2,n,8] x, float[2,2,2,m,4] past) => (float y) {{ y = If(yes) <then_branch = a () => (float o) {{ {node} }},
        else_branch = e () => (float p) {{ p = Relu(x) }}> }}"""
    weights = {"yes": np.True_, "w": normal(8, 24), "b": normal(24), "one": np.float32(1)}
    plain = model(f"(float[2,n,8] x, float[2,2,2,m,4] past) => (float o) {{ {node} }}", 21, MICROSOFT, **weights)
    check("fused_attention", model(text, 21, MICROSOFT, **weights), lambda **given: run(plain, given))
