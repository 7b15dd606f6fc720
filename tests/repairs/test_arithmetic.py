import numpy as np
import pytest

from tests.repairs.forms import check
from tests.support import assert_left_alone, assert_same, build_faults, model, prepared, run, run_parsed

SPECIAL = [0.0, 1e-9, -3e-5, 0.2, -0.24, 0.26, -0.9, 3.0, 80.0, np.inf]


@pytest.mark.parametrize(("name", "function"), [("Log1p", np.log1p), ("Expm1", np.expm1)])
def test_small_inputs_keep_their_digits(name, function):
    proto = model(f"(float[10] x) => (float y) {{ y = {name}(x) }}", 29)
    check("near_zero_function", proto, lambda x: function(x), x=SPECIAL, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "node", ["LogSoftmax<axis=0>(x)", "ReduceLogSumExp<keepdims=0>(x, axes)", "ReduceLogSumExp(x)"]
)
def test_wide_gaps_do_not_overflow(node):
    """Whether the original overflows depends on the release and its kernels, which cannot be shown here."""
    proto, feed = model(f"(float[2,2] x) => (float y) {{ y = {node} }}", axes=[1]), {"x": [[0, 300], [-200, 1]]}
    result = prepared(proto, target="tensorrt")
    assert "unguarded_exponential" in result.rules and not build_faults(result.path, result.profiles)
    assert_same(run_parsed(result.path, feed), run(proto, feed))


@pytest.mark.parametrize("name", ["ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum"])
def test_a_reduction_over_nothing_keeps_its_function(name):
    check("reduction_over_nothing", f"(float[m] x) => (float y) {{ y = {name}<noop_with_empty_axes=1>(x) }}")
    assert_left_alone("reduction_over_nothing", model(f"(float[2] x) => (float y) {{ y = {name}(x) }}"))


def test_a_float_modulo_takes_the_sign_of_the_divisor():
    check("float_modulo", "(float[n,m] a, float[m] b) => (float y) { y = Mod(a, b) }", lambda a, b: a % b)
    assert_left_alone("float_modulo", model("(float[2] a, float[2] b) => (float y) { y = Mod<fmod=1>(a, b) }"))


def test_crossed_bounds_give_the_upper_one():
    text = "(float[m] x) => (float y) { y = Clip(x, a, b) }"
    check("crossed_bounds", model(text, a=np.float32(2), b=np.float32(1)))
    assert_left_alone("crossed_bounds", model(text, a=np.float32(1), b=np.float32(2)))


def test_a_vector_multiplies_a_batch():
    check("vector_times_batch", "(float[4] a, float[n,4,3] b) => (float y) { y = MatMul(a, b) }")
    assert_left_alone("vector_times_batch", model("(float[4] a, float[4,3] b) => (float y) { y = MatMul(a, b) }"))


def test_einsum_labels_become_lower_case():
    text = '(float[n,2,3] a, float[3,4] b) => (float y) {{ y = Einsum<equation="{}">(a, b) }}'
    check("unusual_einsum_labels", text.format("...aA,Ab->b...a"))
    check("unusual_einsum_labels", text.format("...c,...cd->...d"), lambda a, b: a @ b)
    assert_left_alone("unusual_einsum_labels", model(text.format("...ac,cb")))


def test_an_einsum_of_integers_is_exact():
    text = '({0}[2,3] a, {0}[3,2] b) => ({0} y) {{ y = Einsum<equation="ij,jk->ki">(a, b) }}'
    check("integer_einsum", text.format("int64"), a=[[2**30 + 1, 2, 3], [4, 5, 6]], b=[[3, 1], [-2, 5], [7, 9]])
    assert_left_alone("integer_einsum", model(text.format("float")))


@pytest.mark.parametrize("attributes", ["", "<reverse=1>", "<exclusive=1>", "<exclusive=1, reverse=1>"])
@pytest.mark.parametrize("length", ["m", 5])
def test_running_products(attributes, length):
    check(
        "running_product", model(f"(float[n,{length},2] x) => (float y) {{ y = CumProd{attributes}(x, a) }}", 26, a=1)
    )


@pytest.mark.parametrize("rows", [1, 3, 6])
def test_determinants(rows):
    check("determinant", f"(float[n,{rows},{rows}] x) => (float y) {{ y = Det(x) }}")


def test_a_singular_matrix_has_the_determinant_zero():
    check("determinant", "(float[3,3] x) => (float y) { y = Det(x) }", x=[[0, 1, 2], [0, 3, 4], [0, 5, 6]])


def test_a_large_determinant_is_declined():
    assert "32 rows" in prepared(model("(float[40,40] x) => (float y) { y = Det(x) }")).work.blockers[0].reason


def test_a_log_probability_near_zero_keeps_its_digits():
    proto = model("(float[3] x) => (float y) { y = LogSoftmax(x) }")
    tail = np.exp(-18.0) + np.exp(-20.0)
    check("unguarded_exponential", proto, lambda x: x.astype("d") - 18 - tail, x=[18, 0, -2], atol=0)
