import numpy as np
import pytest

from tests.support import assert_left_alone, assert_repairs, assert_same, model, normal, prepared, run


def test_a_baked_batch_is_freed():
    proto = model("(float[batch,3,4] x) => (float[batch,12] y) { y = Reshape(x, to) }", to=[1, 12])
    assert_repairs("baked_batch", proto, {"x": normal(3, 3, 4)}, lambda feed: [feed["x"].reshape(-1, 12)])


def test_a_batch_merged_with_heads_is_freed():
    proto = model("(float[batch,4,6] x) => (float[?,6] y) { y = Reshape(x, to) }", to=[8, 6])
    assert_repairs("baked_batch", proto, {"x": normal(3, 4, 6)}, lambda feed: [feed["x"].reshape(-1, 6)])


@pytest.mark.parametrize("declared", [1, "batch"])
def test_a_target_with_a_free_size_keeps_its_meaning_where_the_original_runs(declared):
    text = (
        f"(float[batch,4] x) => (float[{declared},4] y) {{ r = Reshape(x, to)  y = ReduceMean<keepdims=0>(r, axes) }}"
    )
    x = normal(3, 4)
    result = assert_left_alone("baked_batch", model(text, to=[1, -1, 4], axes=[1]))
    assert_same(result.run({"x": x}), [x.mean(0, keepdims=True)])


@pytest.mark.parametrize(("frames", "options"), [(4, {}), (5, {"dim": "n=5:10:20"}), (160, {})])
def test_frames_that_are_stacked_are_no_batch(frames, options):
    text = "(float[n,8] x) => (float[?,?] y) { r = Reshape(x, clip)  s = Softmax<axis=1>(r)  y = Reshape(s, stacks) }"
    proto, feed = model(text, clip=[1, -1, 8], stacks=[-1, 8 * frames]), {"x": normal(2 * frames, 8)}
    assert_same(assert_left_alone("baked_batch", proto, **options).run(feed), run(proto, feed))


def test_a_free_size_is_freed_with_a_fixed_target_beside_it():
    text = "(float[batch,12] x) => (float[batch,?] y) { r = Reshape(x, fixed)  t = Tanh(r)  y = Reshape(t, free) }"
    proto = model(text, fixed=[1, 3, 4], free=[1, -1])
    assert_repairs("baked_batch", proto, {"x": normal(3, 12)}, lambda feed: [np.tanh(feed["x"])])


@pytest.mark.parametrize("target", [[1, 12], [1, -1]])
def test_a_batch_that_is_baked_behind_the_second_input_is_freed(target):
    text = "(float[n,12] a, float[n,3,4] b) => (float[n,24] y) { r = Reshape(b, to)  y = Concat<axis=1>(a, r) }"
    feed = {"a": normal(3, 12), "b": normal(3, 3, 4)}
    assert_repairs("baked_batch", model(text, to=target), feed, lambda f: [np.c_[f["a"], f["b"].reshape(3, 12)]])


def test_a_batch_beside_computed_sizes_is_freed():
    text = """(float[batch,n,6] x) => (float[] y) { n = Shape<start=1,end=2>(x) \n to = Concat<axis=0>(one, n, heads)
        y = Reshape(x, to) }"""
    proto = model(text, one=[1], heads=[2, 3])
    assert_repairs("baked_batch", proto, {"x": normal(3, 5, 6)}, lambda feed: [feed["x"].reshape(3, 5, 2, 3)])


def test_a_free_size_that_would_pin_the_batch_is_freed():
    proto = model("(float[batch,n,4] x) => (float[] y) { r = Reshape(x, to) \n y = Add(x, r) }", to=[1, -1, 4])
    assert_repairs("baked_batch", proto, {"x": normal(2, 3, 4)}, lambda feed: [2 * feed["x"]])


def test_a_baked_batch_can_be_fixed_at_another_size(prepare):
    text = "(float[{},3,4] x) => (float[] y) {{ y = Reshape(x, to) }}"
    for batch, options in (("batch", {}), (1, {"dynamic_batch": True})):
        report = prepare(model(text.format(batch), to=[1, 12]), dim="batch=4", **options)
        assert (report.status, report.profiles[0]["x"].min) == ("ready", [4, 3, 4])


def test_dynamic_batch_frees_a_static_model():
    proto = model("(float[1,2,3] x) => (float[1,6] y) { y = Reshape(x, to) }", to=[1, -1])
    x = normal(5, 2, 3)
    np.testing.assert_array_equal(prepared(proto, dynamic_batch=True).run({"x": x})[0], x.reshape(5, 6))
