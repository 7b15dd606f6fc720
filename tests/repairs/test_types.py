import numpy as np
import pytest

from tests.repairs.forms import check, integers
from tests.support import assert_left_alone, assert_repairs, model, normal

NARROW = ["int8", "uint8", "int16", "uint16", "uint32", "uint64"]


def as_carried(result):
    return result.view(np.int64) if result.dtype == np.uint64 else result


@pytest.mark.parametrize("name", NARROW)
def test_arithmetic_wraps_around(name):
    proto = model(
        f"({name}[n,9] a, {name}[n,9] b) => ({name}[n,9] y, {name}[n,9] z, bool[n,9] less, float[n,9] real) {{"
        "s = Add(a, b) p = Mul(s, a) y = Sub(p, b) d = Max(b, three) q = Div(s, d) r = Mod(a, three) z = Add(q, r)"
        " less = Less(s, b) real = Cast<to=1>(s) }",
        three=np.array(3, name),
    )

    def expected(a, b):
        s, d = a + b, np.maximum(b, 3)
        quotient = (s - np.fmod(s, d)) // d
        return as_carried(s * a - b), as_carried(quotient + a % 3), s < b, s.astype("f")

    check("narrow_integers", proto, expected)


def test_a_cast_through_a_narrow_type_wraps():
    check("narrow_integers", "(int64[n] x) => (int32[n] y) { a = Cast<to=4>(x) b = Cast<to=3>(a) y = Cast<to=6>(b) }")


def test_moving_an_image_about_needs_no_wrapping():
    proto = model(
        "(uint8[n,4,3] x) => (float[3,4,n] y) { g = Gather<axis=2>(x, k) t = Transpose(g) y = Cast<to=1>(t) }",
        k=[2, 1, 0],
    )
    assert "Mod" not in check("narrow_integers", proto).ops


def test_narrow_state_passes_through_a_loop_and_an_if():
    text = """(uint8[n] x, bool c) => (uint8[n] y) {
        y = Loop(trips, , x) <body = pass (int64 i, bool go, uint8[n] old) => (bool on, uint8[n] new) {
            on = Constant<value = bool {1}>()
            new = If(c) <then_branch = a () => (uint8[n] p) { p = Add(old, x) },
                         else_branch = b () => (uint8[n] q) { q = Mul(old, x) }> }> }"""
    check("narrow_integers", model(text, trips=20))


def test_a_large_table_stays_eight_bits_wide():
    table = integers(-128, 128, 4000, 64, dtype=np.int8)
    proto = model("(int64[n] k) => (float[n,64] y) { g = Gather(t, k) y = Cast<to=1>(g) }", t=table)
    assert check("narrow_integers", proto, k=[0, 3999]).path.stat().st_size < 1.1 * table.nbytes


def test_what_tensorrt_takes_is_left_alone():
    assert_left_alone(
        "narrow_integers", model("(uint8[2] x) => (uint8[2] y) { f = Cast<to=1>(x) a = Abs(f) y = Cast<to=2>(a) }")
    )
    assert_left_alone("integer_boundary", model("(int8[2,3] x) => (int8[3,2] y) { y = Transpose(x) }"))


def test_the_boundary_is_widened():
    text = "(int16[n,2] a, uint32[n] b) => (int16[2,n] y, uint32[1,n] z) { y = Transpose(a) z = Flatten<axis=0>(b) }"
    assert check("integer_boundary", text).ops == ["Transpose", "Flatten"]


@pytest.mark.parametrize(("left", "right"), [("2,2,3", "3,4"), ("3", "2,3,4"), ("2,3", "3")])
def test_a_product_of_integers_is_exact(left, right):
    text = f"(int64[{left}] a, int64[{right}] b) => (int64 y) {{ y = MatMul(a, b) }}"
    a, b = (integers(-(2**25), 2**25, *map(int, shape.split(","))) for shape in (left, right))
    check("missing_kernel", text, a=a, b=b)


def test_an_image_is_pooled_and_resized():
    body = "p = MaxPool<kernel_shape=[2,2]>(x) y = Resize(p, , scales)"
    result = check(
        "narrow_integers", model(f"(uint8[n,1,4,4] x) => (uint8 y) {{ {body} }}", scales=np.float32([1, 1, 2, 2]))
    )
    assert result.ops == ["Cast", "MaxPool", "Resize", "Cast"]


@pytest.mark.parametrize(
    "text",
    [
        "(bool[n,4] a, bool[n,4] b, bool[4] c) => (bool[n,4] y) { y = Where(a, b, c) }",
        "(bool[n,2] x) => (bool[n,1] y, bool[n,1] z) { y = ReduceMax(x, last) z = ReduceMin(x, last) }",
        "(int64[n] x) => (int64[n] y) { y = Relu(x) }",
        "(int32[n] x) => (int32[n] y) { y = Relu(x) }",
        "(int32[n,3] x) => (int32[n,3] y) { y = PRelu(x, slope) }",
        "(bool[n,4,2,2] x) => (bool[n,1,4,4] y) { y = DepthToSpace<blocksize=2>(x) }",
        "(float16[n] x) => (float16[n] y) { y = Celu(x) }",
    ],
)
def test_missing_kernels_are_worked_around(text):
    check("missing_kernel", model(text, 28, last=[-1], slope=np.int32([1, 0, -1])), atol=1e-3)


def test_a_half_precision_range_is_made_in_float32():
    text = "(float16[n] x) => (float16[n] y) { s = Size(x) e = Cast<to=10>(s) r = Range(z, e, o) y = Add(x, r) }"
    x = normal(5, dtype="e")
    assert_repairs(
        "missing_kernel",
        model(text, 17, z=np.float16(0), o=np.float16(1)),
        {"x": x},
        lambda _: [x + np.arange(5, dtype="e")],
    )


def test_a_kernel_that_exists_is_left_alone():
    assert_left_alone("missing_kernel", model("(bool[2] a, int64[2] b) => (int64[2] y) { y = Where(a, b, b) }"))


@pytest.mark.parametrize("node", ["Mean(x, x, n)", "GRU<hidden_size=3>(x, w, w, , lengths)"])
def test_faulty_half_precision_is_avoided(node):
    text = f"(float16[m,2,3] x) => (float16 y) {{ n = Abs(x) y = {node} }}"
    check("faulty_in_half_precision", model(text, w=normal(1, 9, 3, dtype="e"), lengths=np.int32([2, 5])), atol=5e-3)


def test_a_half_precision_gru_without_lengths_is_left_alone():
    text = "(float16[4,2,3] x) => (float16 y) { y = GRU<hidden_size=3>(x, w, w) }"
    assert_left_alone("faulty_in_half_precision", model(text, w=normal(1, 9, 3, dtype="e")))
