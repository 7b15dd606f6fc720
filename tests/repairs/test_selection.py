import numpy as np
import pytest

from tests.support import (
    assert_left_alone,
    assert_repairs,
    assert_same,
    assert_shapes_true,
    model,
    normal,
    prepared,
    run,
    run_reference,
)

NON_ZERO = model("(float[a,3,b] x) => (int64[3,?] y) { y = NonZero(x) }")


def test_non_zero_with_some_hits_none_and_all():
    feeds = [{"x": normal(2, 3, 4) > 0}, {"x": np.zeros((1, 3, 2))}, {"x": np.ones((3, 3, 5))}]
    assert_repairs("missing_non_zero", NON_ZERO, [{"x": feed["x"].astype("f")} for feed in feeds])


def test_non_zero_of_a_large_static_tensor():
    proto = model("(bool[5000] x) => (int64[1,?] y) { y = NonZero(x) }")
    assert_repairs("missing_non_zero", proto, {"x": normal(5000) > 1})


def test_classic_tensorrt_keeps_its_non_zero():
    assert assert_left_alone("missing_non_zero", NON_ZERO, target="tensorrt").ops == ["NonZero"]


def test_non_zero_on_random_inputs():
    result, random = prepared(NON_ZERO, dim=["a=0:2:4,b=0:2:4"]), np.random.default_rng(0)
    for _ in range(40):
        shape = (random.integers(5), 3, random.integers(5))
        feed = {"x": random.choice([0, -0.0, 1, -2, np.nan, np.inf], shape)}
        assert_same(result.run(feed), run(NON_ZERO, feed))
        assert_shapes_true(result.path, feed)


@pytest.mark.parametrize(("attribute", "dims"), [("", "?"), ("<axis=0>", "?,4"), ("<axis=-1>", "?,?")])
def test_compress_with_a_condition_of_any_length(attribute, dims):
    proto = model(f"(float[n,4] x, bool[m] keep) => (float[{dims}] y) {{ y = Compress{attribute}(x, keep) }}")
    feeds = [{"x": normal(3, 4), "keep": np.array(keep, bool)} for keep in ([1, 0, 1], [0], [0, 1, 1, 1, 1, 1])]
    assert_repairs("missing_compress", proto, feeds)


def unique(kind, dims, attributes):
    outputs = f"{kind}[{dims}] y, int64[?] first, int64[?] inverse, int64[?] counts"
    return f"({kind}[n,2] x) => ({outputs}) {{ y, first, inverse, counts = Unique<{attributes}>(x) }}"


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize(("dims", "axis"), [("?", ""), ("?,2", ", axis=0"), ("?,?", ", axis=1")])
def test_unique_on_random_inputs(ordered, dims, axis):
    proto, random = model(unique("float", dims, f"sorted={ordered}{axis}")), np.random.default_rng(1)
    feeds = [{"x": random.integers(-2, 3, (count, 2)).astype("f")} for count in (7, 1, 2, 8, 33, 100)]
    result = assert_repairs("missing_unique", proto, feeds[:2])
    for feed in feeds[2:]:
        assert_same(result.run(feed), run(proto, feed))


def test_unique_is_exact_for_long_lists_of_large_integers():
    proto = model(unique("int64", "?", "sorted=1"))
    feed = {"x": 2**60 + np.random.default_rng(2).integers(0, 3000, (2500, 2))}
    assert_repairs("missing_unique", proto, feed)


def test_unique_of_nothing():
    proto, feed = model(unique("int64", "?", "sorted=1")), {"x": np.zeros((0, 2), np.int64)}
    result = prepared(proto, [feed])
    assert_same(result.run(feed), run_reference(proto, feed))
    assert_shapes_true(result.path, feed)
