import numpy as np
import pytest

from tests.repairs.forms import check, integers
from tests.support import assert_left_alone, assert_repairs, build_faults, model, normal, prepared

REDUCTIONS = ["add", "mul", "max", "min", "mean"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_rows_are_combined(reduction):
    text = (
        f'(float[n,3] x, int64[m,1] k, float[m,3] u) => (float y) {{ y = ScatterND<reduction="{reduction}">(x, k, u) }}'
    )
    feeds = [{"x": normal(n, 3), "k": integers(-n, n, m, 1), "u": normal(m, 3)} for n, m in [(1, 1), (4, 9), (8, 32)]]
    assert_repairs("reducing_scatter", model(text, 29 if reduction == "mean" else 21), feeds)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_elements_are_combined(axis):
    text = f"""(int32[3,4,3] x, int64[2,3,3] k, int32[2,3,3] u) => (int32 y) {{
        y = ScatterElements<axis={axis}, reduction="max">(x, k, u) }}"""
    check("reducing_scatter", text, k=integers(-3, 3, 2, 3, 3))
    assert_left_alone("reducing_scatter", model(text.replace("[2,3,3]", "[3,4,3]")), target="tensorrt")


def test_a_scatter_of_real_size_builds_and_runs():
    text = """(float[50000,8] x, int64[200000,1] k, float[200000,8] u) => (float y) {
        y = ScatterND<reduction="add">(x, k, u) }"""
    x, k, u = normal(50000, 8), integers(0, 500, 200000, 1) ** 2 % 50000, normal(200000, 8)
    result = prepared(model(text))
    assert result.ops.count("Loop") == 2 and not build_faults(result.path, result.profiles)
    (got,) = result.run({"x": x, "k": k, "u": u})
    np.add.at(x, k[:, 0], u)
    np.testing.assert_allclose(got, x, atol=1e-3)


def test_int32_coordinates_are_widened():
    text = "(float[n,3] x, {}[2,1] k) => (float y) {{ y = GatherND(x, k) }}"
    check("int32_coordinates", model(text.format("int32"), 29), k=[[1], [0]])
    assert_left_alone("int32_coordinates", model(text.format("int64")))


def test_a_circular_cache_is_updated():
    text = (
        '(float[2,2,5,3] x, float[2,2,n,3] u, int64[2] k) => (float y) { y = TensorScatter<mode="circular">(x, u, k) }'
    )
    check("circular_cache_update", model(text, 24), k=[4, 1])
    check("cache_update", model(text.replace("circular", "linear").replace("5,3", "m,3"), 24), k=[4, 1])


def test_a_sort_that_is_sliced_keeps_only_the_slice():
    text = "(float[n,5000] x) => (float y, int64 k) { v, i = TopK(x, all) y = Slice(v, a, b, c) k = Slice(i, a, b, c) }"
    assert check("sort_then_slice", model(text, all=[5000], a=[0], b=[50], c=[1])).ops == ["TopK"]
    assert_left_alone("sort_then_slice", model(text, all=[3000], a=[0], b=[50], c=[1]))


@pytest.mark.parametrize("largest", [0, 1])
def test_a_long_sort_keeps_its_ties_in_order(largest):
    text = (
        f"(float[9000,n] x) => (float y, int64 k) {{ r = Round(x) y, k = TopK<axis=0, largest={largest}>(r, count) }}"
    )
    check("long_top_k", model(text, count=[8000]))
    assert_left_alone("long_top_k", model(text, count=[3840]))
