import numpy as np
import pytest

from tests.repairs.forms import check
from tests.support import assert_left_alone, model, prepared

NOW = 1_700_000_000_123


def test_leaked_float64_is_narrowed():
    text = "(float[n] x) => (float[n] y) { d = Cast<to=11>(x) g = Mul(d, c) a = LeakyRelu(g) y = Cast<to=1>(a) }"
    assert check("float64_arithmetic", model(text, 11, c=np.sqrt(2))).ops == ["Mul", "LeakyRelu"]


def test_float64_is_narrowed_at_the_boundary_and_in_branches():
    text = """(double[n] x, bool c) => (double[n] y) { y = If(c) <
        then_branch = a () => (double[n] p) { p = Erf(x) }, else_branch = b () => (double[n] q) { q = Atan(x) }> }"""
    result = check("float64_boundary", text)
    assert "Cast" not in result.ops


@pytest.mark.parametrize(
    ("body", "c"),
    [
        ("r = Sub(a, b)", 0.0),
        ("r = Sub(a, c)", NOW - 0.25),
        ("p = Div(a, c) q = Div(b, c) r = Sub(p, q)", 1000.0),
        ("p = Mul(a, c) q = Mul(c, b) r = Sub(p, q)", 0.001),
        ("r = Mod<fmod=1>(a, c)", 86400.0),
        ("p = ReduceMean(a) r = Sub(b, p)", 0.0),
        ("p = Div(a, c) q = Floor(p) r = Sub(p, q)", 3600.0),
        ("p = Mul(a, c) r = Cos(p)", 2 * np.pi / 86_400_000),
        ("p = ReduceMin(a) r = Sub(b, p)", 0.0),
        ("p = Greater(a, b) r = Cast<to=11>(p)", 0.0),
        ("p = Div(a, c) q = Floor(p) r = Mod<fmod=1>(q, c)", 60.0),
    ],
)
def test_timestamps_stay_exact(body, c):
    text = (
        f"(int64[3] s, int64[3] t) => (float[3] y) {{ a = Cast<to=11>(s) b = Cast<to=11>(t) {body} y = Cast<to=1>(r) }}"
    )
    check("integers_in_float64", model(text, c=c), s=[NOW, NOW + 7, NOW + 9], t=[NOW + 2, NOW, NOW + 8], atol=1e-6)


def test_small_integers_are_left_alone():
    text = "(uint8[3] s) => (double[3] y) { a = Cast<to=11>(s) y = Sub(a, c) }"
    assert_left_alone("integers_in_float64", model(text, c=3.0))


def test_a_difference_of_float64_inputs_needs_real_inputs():
    proto = model("(double[2] now, double[2] then) => (double[2] y) { y = Sub(now, then) }")
    (blocker,) = prepared(proto).work.blockers
    assert "--inputs" in blocker.hint
    assert prepared(proto, [{"now": np.ones(2), "then": np.ones(2)}]).work.blockers
    assert not prepared(proto, [{"now": np.array([5.5, 20]), "then": np.array([2.0, 3])}]).work.blockers


def test_a_guard_that_float32_would_lose_blocks():
    proto = model("(float[2] x) => (double[2] y) { d = Cast<to=11>(x) a = Add(d, c) y = Log(a) }", c=1e-300)
    assert "1e-300" in prepared(proto).work.blockers[0].reason


def test_float64_constants_are_folded_first():
    proto = model("(float[2] x) => (float[2] y) { d = Sub(a, b) f = Cast<to=1>(d) y = Mul(x, f) }", a=1e12 + 3, b=1e12)
    assert list(assert_left_alone("float64_arithmetic", proto).run({"x": [1, 2]})[0]) == [3, 6]
