"""Forms that exporters really write, which the checks of form and the guards must let through."""

import numpy as np
import pytest

from tests.repairs.forms import MICROSOFT
from tests.support import assert_left_alone, assert_repairs, assert_same, build_faults, model, normal, prepared, run


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_onnx_runtimes_grid_sample_names_its_padding(padding):
    call = f'com.microsoft.GridSample<padding_mode="{padding}">(x, grid)'
    text = f"(float[n,1,3,4] x, float[n,2,2,2] grid) => (float y) {{ y = {call} }}"
    proto, feed = model(text, domains=MICROSOFT), {"x": normal(2, 1, 3, 4), "grid": normal(2, 2, 2, 2)}
    result = prepared(proto)
    assert not result.work.blockers
    assert_same(result.run(feed), run(proto, feed))


def test_mmcvs_deformable_convolution_as_it_is_exported():
    attributes = "stride=[1,1], padding=[0,0], dilation=[1,1], groups=1, deform_groups=1, bias=0, im2col_step=32"
    text = "(float[1,2,4,4] x, float[1,8,3,3] offsets) => (float y) {{ y = {}(x, {}) }}"
    weights, feed = normal(3, 2, 2, 2), {"x": normal(1, 2, 4, 4), "offsets": normal(1, 8, 3, 3)}
    plugin = model(text.format(f"mmcv.MMCVDeformConv2d<{attributes}>", "offsets, w"), domains={"mmcv": 1}, w=weights)
    result = prepared(plugin)
    assert not result.work.blockers
    assert_same(result.run(feed), run(model(text.format("DeformConv", "w, offsets"), w=weights), feed))


@pytest.mark.parametrize(
    "call",
    [
        'ImageScaler<bias="none">(x)',
        "com.microsoft.GridSample<padding_mode=1>(x, x)",
        'mmcv.grid_sampler<padding_mode="zeros">(x, x)',
    ],
)
def test_an_attribute_of_another_operators_kind_blocks(call):
    proto = model(f"(float[1,2,2,2] x) => (float y) {{ y = {call} }}", domains=MICROSOFT | {"mmcv": 1})
    (blocker,) = prepared(proto).work.blockers
    assert "wrong kind" in blocker.reason


@pytest.mark.parametrize("target", ["rtx", "tensorrt"])
def test_quantisers_in_tensorrts_own_domain_are_left_to_its_parser(target):
    text = "(float[2,4] x) => (float[2,3] y) <float[4,3] d> {{ d = trt.{}(w, s) y = MatMul(x, d) }}"
    weights = {"w": np.ones((4, 3), np.int8), "s": np.float32(0.5)}
    result = prepared(model(text.format("DequantizeLinear"), domains={"trt": 1}, **weights), target=target)
    assert not result.work.blockers
    assert not build_faults(result.path, result.profiles)
    assert prepared(model(text.format("Unheard"), domains={"trt": 1}, **weights), target=target).work.blockers


@pytest.mark.parametrize(
    ("state", "is_zero"),
    [
        ("ConstantOfShape(shape)", True),
        ("Expand(zero, shape)", True),
        ("ConstantOfShape<value=float[1]{1}>(shape)", False),
        ("Expand(half, shape)", False),
    ],
)
def test_a_zero_state_for_a_dynamic_batch_needs_no_mask(state, is_zero):
    text = f"""(float[4,n,2] x, int32[n] lengths) => (float h) {{ shape = Shape(x) all = {state}
        s = Slice(all, start, end) y, h = RNN<hidden_size=2>(x, w, w, , lengths, s) }}"""
    proto = model(text, w=normal(1, 2, 2), zero=np.float32(0), half=np.float32(0.5), start=[0], end=[1])
    if is_zero:
        assert_left_alone("empty_sequence", proto)
    else:
        assert "empty_sequence" in prepared(proto).rules


def test_a_count_of_frames_that_is_rounded_up_in_float64_is_exact():
    text = "(int64[n] x) => (int64[n] y) { a = Cast<to=11>(x) q = Div(a, hop) r = Ceil(q) y = Cast<to=7>(r) }"
    feed = {"x": np.array([0, 1, 320, 321, -319, -320, 320 * 2**30 + 1])}
    assert_repairs("integers_in_float64", model(text, hop=np.float64(320)), feed)


@pytest.mark.parametrize("attributes", ["", "<reverse=1>", "<exclusive=1>"])
@pytest.mark.parametrize("length", ["m", 6])
def test_a_running_product_stays_in_range_where_its_parts_do_not(attributes, length):
    rows = [
        [0, 1e30, 1e30, 1e-30, 1e-30, 1],
        [1e-30, 1e30, -1e30, 1e-30, 1e-30, 1e30],
        [1e30, 1e-30, 1e-30, 1e30, 3, 0],
        [1e-30, 1e-30, 1e-30, 1e-30, 1e-30, 2],
        [1e30, 1e30, 1e30, 1e30, -1e30, 2],
        [2, np.inf, -1, np.nan, 1, 1],
    ]
    feed = {"x": np.float32(rows)[:, :: -1 if "reverse" in attributes else 1].copy()}
    proto = model(f"(float[n,{length}] x) => (float y) {{ y = CumProd{attributes}(x, axis) }}", 26, axis=1)
    np.testing.assert_allclose(prepared(proto).run(feed)[0], run(proto, feed)[0], rtol=1e-6)


@pytest.mark.parametrize(("scale", "is_tested"), [(0.5, False), (1.1, True), (2, False)])
def test_a_resize_tests_for_a_kept_length_only_where_its_scale_allows_one(scale, is_tested):
    text = '(int32[m] x) => (int32[?] y) { y = Resize<nearest_mode="ceil">(x, , scales) }'
    proto = model(text, scales=np.float32([scale]))
    result = prepared(proto)
    assert ("Equal" in result.ops) == is_tested
    for length in (2, 6, 30):
        feed = {"x": np.arange(length)}
        assert_same(result.run(feed), run(proto, feed))
