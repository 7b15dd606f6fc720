import numpy as np
import pytest

from tests.support import assert_left_alone, assert_repairs, assert_same, build_faults, model, normal, prepared, run
from trtready.repairs.sizes import unbounded_sizes

WEIGHTS = {"zero": 0, "one": 1, "front": [0], "lead": [1, 2], "none": np.float32(0), "unit": np.float32(1)}
COUNT = "total = ReduceSum<keepdims=0>(x)  count = Cast<to=7>(total)  steps = Range(zero, count, one)"
SIGNAL = (
    COUNT
    + """  ramp = Cast<to=1>(steps)  length = Shape(ramp)  shape = Concat<axis=0>(lead, length)
    wave = Expand(ramp, shape)"""
)


def sized(outputs, text, inputs="float[2] x", **weights):
    return model(f"({inputs}) => ({outputs}) {{ {text} }}", **WEIGHTS, **weights)


def counts(*totals):
    return [{"x": np.float32([total - 1, 1])} for total in totals]


def test_a_length_from_a_float_input():
    assert_repairs("size_from_input", sized("int64[?] steps", COUNT), counts(5, 0, 90))


def test_a_length_picked_from_a_large_static_tensor():
    text = "ones = Cast<to=7>(x)  sums = CumSum(ones, zero)  count = Gather(sums, last)  y = Range(zero, count, one)"
    assert_repairs("size_from_input", sized("int64[?] y", text, "bool[500] x", last=499), {"x": normal(500) > 0})


def test_an_integer_input_needs_no_values_but_stays_a_shape_tensor_with_them():
    proto = sized("float[?,?] y", "y = Reshape(x, to)", "float[12] x, int64[2] to")
    assert_repairs("size_from_input", proto, [{"x": normal(12), "to": np.array(to)} for to in ([3, 4], [-1, 2])])
    assert_left_alone("size_from_input", proto, min_shapes=["to:2x2"], max_shapes=["to:6x6"])


def test_sizes_from_shapes_are_left_alone():
    text = "size = Size(x)  real = Cast<to=1>(size)  root = Sqrt(real)  n = Cast<to=7>(root)  y = Range(zero, n, one)"
    assert not prepared(sized("int64[?] y", text, "float[n] x")).rules


def test_a_float_range_from_data():
    proto = sized("float[?] y", "y = Range(none, x, half)", "float x", half=np.float32(0.5))
    assert_repairs("data_sized_float_range", proto, [{"x": np.float32(end)} for end in (3.2, 3, -1)])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_along_a_length_from_data(mode):
    proto = sized("float[1,2,?] y", SIGNAL + f'  y = Resize<mode="{mode}">(wave, , by)', by=np.float32([1, 1, 2.5]))
    assert_repairs("data_sized_resize", proto, counts(7, 1))
    assert_left_alone("data_sized_resize", proto, target="tensorrt")


@pytest.mark.parametrize(
    "call",
    ["Conv<pads=[2,1], strides=[2], dilations=[2]>", "ConvTranspose<pads=[0,1], strides=[2], output_padding=[1]>"],
)
def test_a_convolution_along_a_length_from_data(call):
    proto = sized("float[1,2,?] y", SIGNAL + f"  y = {call}(wave, w, b)", w=normal(2, 2, 3), b=normal(2))
    result, (feed,) = prepared(proto), counts(9)
    assert "data_sized_signal" in result.rules
    assert not build_faults(result.path, result.profiles)
    assert_same(result.run(feed), run(proto, feed))


def test_a_run_past_the_size_limit_shows_it_in_every_output():
    proto = sized("float[1,2,?] wave, float mean, int64[?] steps", SIGNAL + "  mean = ReduceMean<keepdims=0>(wave)")
    assert [value.name for value in unbounded_sizes(prepared(proto).work.model)] == ["count"]
    result = assert_repairs("unbounded_size", proto, counts(8, 3), size_limit=8)
    assert not unbounded_sizes(result.work.model)
    wave, mean, steps = result.run(counts(9)[0])
    assert wave.size
    assert np.isnan(wave).all()
    assert np.isnan(mean)
    assert (steps == np.iinfo(np.int64).min).all()


def test_a_run_past_the_size_limit_fails_where_no_output_can_show_it():
    proto = sized("bool[?] y", COUNT + "  y = Greater(steps, one)")
    result = assert_repairs("unbounded_size", proto, counts(8), size_limit=8)
    with pytest.raises(Exception, match="Reshape"):
        result.run(counts(9)[0])


@pytest.mark.parametrize("inputs", ["float[6] raw", "float[n] raw"])
def test_a_bound_that_the_graph_has_is_written_out(inputs):
    proto = sized("int64[?] steps", "share = Sigmoid(raw)  x = Mul(share, five)  " + COUNT, inputs, five=np.float32(5))
    result, feed = prepared(proto), {"raw": np.full(6, 99, "f")}
    assert "unbounded_size" in result.rules
    assert not build_faults(result.path, result.profiles)
    assert_same(result.run(feed), run(proto, feed))
    assert not unbounded_sizes(result.work.model)
    assert "Where" not in result.ops


def test_the_size_limit_leaves_bounded_sizes_alone():
    proto = sized("int64[1,?] y", "y = NonZero(x)", "float[n] x")
    feed = {"x": np.ones(9)}
    assert_same(assert_left_alone("unbounded_size", proto, size_limit=2).run(feed), run(proto, feed))
