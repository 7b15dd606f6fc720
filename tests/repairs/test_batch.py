import numpy as np

from tests.support import assert_left_alone, assert_repairs, model, normal, prepared


def test_a_baked_batch_is_freed():
    proto = model("(float[batch,3,4] x) => (float[batch,12] y) { y = Reshape(x, to) }", to=[1, 12])
    assert_repairs("baked_batch", proto, {"x": normal(3, 3, 4)}, lambda feed: [feed["x"].reshape(-1, 12)])


def test_a_batch_merged_with_heads_is_freed():
    proto = model("(float[batch,4,6] x) => (float[?,6] y) { y = Reshape(x, to) }", to=[8, 6])
    assert_repairs("baked_batch", proto, {"x": normal(3, 4, 6)}, lambda feed: [feed["x"].reshape(-1, 6)])


def test_a_target_with_a_free_size_is_changed_only_if_the_output_would_lose_its_batch():
    text = "(float[batch,3,4] x) => (float[{},?,4] y) {{ y = Reshape(x, to) }}"
    assert_left_alone("baked_batch", model(text.format(1), to=[1, -1, 4]))
    assert_repairs(
        "baked_batch", model(text.format("batch"), to=[1, -1, 4]), {"x": normal(2, 3, 4)}, lambda f: [f["x"]]
    )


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
