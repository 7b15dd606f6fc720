import pytest

from tests.repairs.forms import check
from tests.support import assert_left_alone, model, normal, run_reference


def test_a_template_of_dynamic_size_is_correlated():
    text = """(float[2,4,m,9] x, float[6,2,n,n] w) => (float y) {
        y = Conv<group=2, pads=[1,0,0,1], strides=[2,1]>(x, w, b) }"""
    check("unusual_kernel", model(text, b=normal(6)))


def test_a_stated_kernel_shape_fixes_the_kernel():
    text = "(float[1,2,m,5] x, float[3,2,h,v] w) => (float y) { y = Conv<kernel_shape=[3,2]>(x, w) }"
    assert "Conv" in check("unusual_kernel", text, h=3, v=2).ops
    assert_left_alone("unusual_kernel", model(text.replace("h,v", "3,2")))


def test_a_convolution_over_four_axes():
    check("unusual_kernel", model("(float[n,2,3,4,3,3] x) => (float y) { y = Conv(x, w) }", w=normal(2, 2, 2, 2, 2, 2)))


@pytest.mark.parametrize(
    "attributes",
    ["output_shape=[8,8]", 'auto_pad="VALID", output_padding=[1,1]', 'auto_pad="SAME_UPPER", output_shape=[7,8]'],
)
def test_implied_padding_is_written_out(attributes):
    text = f"(float[n,2,4,4] x) => (float y) {{ y = ConvTranspose<strides=[2,2], {attributes}>(x, w, b) }}"
    check("implied_padding", model(text, w=normal(2, 3, 3, 3), b=normal(3)))


def test_strides_with_dilations():
    text = (
        "(float[n,2,m,4] x) => (float y) {{ y = ConvTranspose<strides=[{}], dilations=[2,3], pads=[1,0,0,1]>(x, w) }}"
    )
    check("strided_and_dilated", model(text.format("2,2"), w=normal(2, 3, 3, 2)))
    for rule in ("strided_and_dilated", "implied_padding"):
        assert_left_alone(rule, model(text.format("1,1"), w=normal(2, 3, 3, 2)))


def test_a_deformable_convolution():
    text = """(float[n,4,6,5] x, float[n,24,3,4] offsets, float[n,12,3,4] mask) => (float y) {
        y = DeformConv<group=2, offset_group=2, strides=[2,1], pads=[1,0,1,0]>(x, w, offsets, b, mask) }"""
    proto = model(text, w=normal(6, 2, 3, 2), b=normal(6))
    check("deformable_convolution", proto, lambda **inputs: run_reference(proto, inputs))
    assert_left_alone("deformable_convolution", proto, target="tensorrt")
