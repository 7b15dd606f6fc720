import numpy as np
import pytest

from tests.repairs.forms import check, integers
from tests.support import assert_left_alone, model, normal


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(float[n] a, int32[n] b) => (float[?] y) { y = Concat<axis=0>(b, a) }", lambda a, b: np.r_[b, a]),
        ("(float[n] a, int64[n] b) => (float[n] y) { y = Mul(a, b) }", lambda a, b: a * b),
        ("(int32[n] a, int64[n] b) => (bool[n] y) { y = Less(a, b) }", lambda a, b: a < b),
        ("(float[n] a, float16[n] b) => (float[n] y) { y = Add(b, a) }", lambda a, b: a + b),
        ("(float[n] a, bool[n] b) => (float[n] y) { y = Mul(b, a) }", lambda a, b: a * b),
    ],
)
def test_mixed_types_are_promoted(text, expected):
    check("mixed_operand_types", text, expected)


def test_a_constant_follows_a_half_precision_tensor_only_if_it_fits():
    text = "(float16[n] x) => (float16[n] y) { a = Mul(x, c) y = Tanh(a) }"
    fits = check("mixed_operand_types", model(text, c=np.float32(2)), lambda x: np.tanh(x * 2), atol=2e-3)
    assert "Cast" not in fits.ops
    check("misstated_output_type", model(text, c=np.float32(1e9)), lambda x: np.sign(x))


def test_a_cast_that_a_float16_conversion_left_behind_follows_its_label():
    proto = model("(float16[n] x, bool[n] k) => (float16[n] y) <float16[n] f> { f = Cast<to=1>(k) y = Mul(x, f) }")
    assert "misstated_output_type" not in check("mixed_operand_types", proto, lambda x, k: x * k).rules


def test_operands_that_may_differ_are_left_alone():
    assert_left_alone("mixed_operand_types", model("(float[2] a, int64[2] b) => (float[2] y) { y = Pow(a, b) }"))


@pytest.mark.parametrize(
    ("text", "weights", "expected"),
    [
        ("(bool[n,4] x) => (int64[n,4] y) { y = CumSum(x, c) }", 1, lambda x: x.cumsum(1)),
        ("(bool[n,4] x) => (int64[n,1] y) { y = ReduceSum(x, c) }", [1], lambda x: x.sum(1, keepdims=True)),
        ("(uint8[n,4] x) => (int64[n,1] y) { y = ReduceSum(x, c) }", [1], lambda x: x.sum(1, np.int64)[:, None]),
        ("(bool[n,2] x) => (bool[n,2] y) { y = Add(x, c) }", [True, False], lambda x: x | [True, False]),
        ("(bool[n,2] x) => (bool[n,2] y) { y = BitwiseAnd(x, c) }", [True, False], lambda x: x & [True, False]),
        ("(bool[n,4] x) => (int64[n] y) { y = ArgMax<axis=1, keepdims=0>(x) }", 0, lambda x: x.argmax(1)),
        ("(uint8[n,4] x) => (int64[n,4] y) { y = Where(x, c, c2) }", 7, lambda x: np.where(x, 7, 2)),
        ("(float[n,4] x) => (float[?] y) { y = Reshape(x, c) }", np.int32([-1]), lambda x: x.ravel()),
        ("(float[n,4] x) => (float[n] y) { y = Gather<axis=1>(x, c) }", np.float32(2), lambda x: x[:, 2]),
        ("(int64[n,4] x) => (int64[n,4] y) { y = Floor(x) }", 0, lambda x: x),
        ("(uint8[n,4] x) => (float[n,4] y) { y = Sqrt(x) }", 0, lambda x: np.sqrt(x.astype("f"))),
        ("(float[n,2] x) => (float[n,4] y) { y = Resize(x, , c) }", np.float16([1, 2]), lambda x: x.repeat(2, 1)),
    ],
)
def test_forbidden_types_are_cast(text, weights, expected):
    check("forbidden_operand_type", model(text, c=weights, c2=2), expected)


def test_allowed_types_are_left_alone():
    assert_left_alone("forbidden_operand_type", model("(int32[2] x) => (int32[2] y) { y = CumSum(x, c) }", c=0))


def test_a_float_is_not_cut_to_a_declared_integer():
    assert_left_alone("misstated_output_type", model("(float[2] x) => (int64[2] y) { y = Relu(x) }"))


@pytest.mark.parametrize("width", [5, 3, "m"])
def test_slopes_move_to_the_channels(width):
    slope = normal(3)
    text = f"(float[n,3,4,{width}] x) => (float[n,3,4,{width}] y) {{ c = Conv(x, w) y = PRelu(c, s) }}"
    proto = model(text, 9, s=slope, w=np.eye(3, dtype="f")[..., None, None])
    proto.producer_name = "mxnet"
    check("channel_slope", proto, lambda x: np.where(x < 0, x * slope[:, None, None], x))


def test_slopes_that_fit_channels_last_are_left_alone():
    assert_left_alone("channel_slope", model("(float[1,3,3,3] x) => (float y) { y = PRelu(x, s) }", 9, s=normal(3)))


def test_a_gemm_on_a_feature_map_flattens_it():
    w = integers(-3, 3, 5, 12).astype("f")
    proto = model("(float[n,3,2,2] x) => (float[n,5] y) { y = Gemm<transB=1>(x, w) }", 9, w=w)
    check("unflattened_gemm", proto, lambda x: x.reshape(-1, 12) @ w.T)
    assert_left_alone("unflattened_gemm", model("(float[1,3,12] x) => (float y) { y = Gemm<transB=1>(x, w) }", 29, w=w))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y, k = TopK(x, two)", lambda x: -np.sort(-x)[:, :2]),
        ("y = Clip(x, lows)", lambda x: np.maximum(x, [0, -1, 1, 0])),
        ("s = Concat<axis=0>(two, rest) y = Reshape(x, s)", lambda x: x.reshape(2, -1)),
    ],
)
def test_misshapen_operands(body, expected):
    proto = model(f"(float[n,4] x) => (float y) {{ {body} }}", two=2, rest=[-1], lows=np.float32([0, -1, 1, 0]))
    check("misshapen_operand", proto, expected)


def test_scalar_bounds_are_left_alone():
    assert_left_alone("misshapen_operand", model("(float[4] x) => (float y) { y = Clip(x, a) }", a=np.float32(0)))


def test_slopes_with_too_many_axes_move_to_the_channels():
    slope = normal(1, 4, 1, 1)
    proto = model("(float[n,4] x) => (float y) { y = PRelu(x, s) }", s=slope)
    check("channel_slope", proto, lambda x: np.where(x < 0, x * slope.ravel(), x))
    assert_left_alone("channel_slope", model("(float[2,4,4,4] x) => (float y) { y = PRelu(x, s) }", s=slope))


@pytest.mark.parametrize(
    "body",
    [
        """y = If(c) <then_branch = a () => (float16[n] p) { p = Abs(x) },
            else_branch = b () => (float16[n] q) { f = Cast<to=TYPE>(x) q = Abs(f) }>""",
        """y = Loop(trips, on, x) <body = pass (int64 i, bool go, float16[n] old) => (bool again, float16[n] new) {
            again = Identity(go) f = Cast<to=TYPE>(old) new = Abs(f) }>""",
    ],
)
def test_subgraphs_get_one_type(body):
    text = f"(float16[n] x, bool c) => (float16[n] y) {{ {body} }}"
    check("mixed_subgraph_types", model(text.replace("TYPE", "1"), trips=500, on=True), lambda x, c: abs(x))
    assert_left_alone("mixed_subgraph_types", model(text.replace("TYPE", "10"), trips=500, on=True))


def test_a_root_of_integers_is_a_float_where_the_file_says_so():
    text = "(uint8[n] x) => ({} y) {{ k = Cast<to=7>(x) y = Pow(k, half) }}"
    check("fractional_power_of_integers", model(text.format("float"), half=np.float32(0.5)), lambda x: x**0.5)
    assert_left_alone("fractional_power_of_integers", model(text.format("int64"), half=np.float32(0.5)))
