import ml_dtypes
import numpy as np
import pytest

from tests.repairs.forms import check, integers
from tests.support import assert_left_alone, assert_same, built, model, normal, prepared, run

PAIR = "(float[n,4] x) => (float y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
STEP = np.float32(0.01)


def test_uint8_about_its_middle_becomes_int8():
    result = check("centred_unsigned_quantisation", model(PAIR, s=STEP, z=np.uint8(128)))
    assert result.ops == ["QuantizeLinear", "DequantizeLinear"]


@pytest.mark.parametrize(
    ("scale", "zero"),
    [
        (STEP, np.uint8(3)),
        (STEP, np.int8(-128)),
        (STEP / 300, np.uint16(9)),
        (np.full(4, STEP), np.uint8([0, 9, 128, 255])),
    ],
)
def test_other_zero_points_round_and_saturate(scale, zero):
    result = check("asymmetric_quantisation", model(PAIR, s=scale, z=zero), rtol=0, atol=0)
    assert "Cast" not in result.ops and "int8 speed" in result.work.notes[-1]


def test_symmetric_int8_is_left_alone():
    for rule in ("centred_unsigned_quantisation", "asymmetric_quantisation"):
        assert_left_alone(rule, model(PAIR, s=STEP, z=np.int8(0)))


def test_int4_scales_of_both_signs_stay_as_they_are_only_for_rtx():
    text = "(float[n,64] x) => (float y) { w = DequantizeLinear<axis=0, block_size=32>(q, s) y = MatMul(x, w) }"
    proto, feed = model(text, q=integers(-8, 8, 64, 16).astype(ml_dtypes.int4), s=normal(2, 16)), {"x": normal(3, 64)}
    result = assert_left_alone("asymmetric_quantisation", proto)
    assert built(result.path, result.profiles).products == {"int4_weights": 1}
    classic = prepared(proto, target="tensorrt")
    assert "asymmetric_quantisation" in classic.rules
    assert_same(classic.run(feed), run(proto, feed))


def test_an_int32_bias_is_stored_as_floats():
    text = "(float[n,4] x) => (float y) { b = DequantizeLinear(q, s) y = Add(x, b) }"
    assert check("asymmetric_quantisation", model(text, q=np.int32([1, -70000, 3, 4]), s=STEP)).ops == ["Add"]


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.uint4])
def test_large_weights_stay_small(dtype):
    text = "(float[n,512] x) => (float y) { w = DequantizeLinear<axis=0, block_size=64>(q, s, z) y = MatMul(x, w) }"
    q, z = integers(0, 16, 512, 600).astype(dtype), integers(0, 16, 8, 600).astype(dtype)
    result = check("asymmetric_quantisation", model(text, q=q, z=z, s=normal(8, 600) ** 2 / 50), atol=1e-3)
    assert result.path.stat().st_size < 1.2 * q.size


@pytest.mark.parametrize("given", [{}, {"x": np.zeros((2, 4))}, {"x": np.full((2, 4), -3)}])
def test_dynamic_quantisation(given):
    text = "(float[n,4] x) => (uint8 y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    check("dynamic_quantisation", text, **given)


def test_long_integer_sums_are_exact():
    text = "(uint8[2,3000] x) => (int32 y) { y = MatMulInteger(x, w, a, b) }"
    proto = model(text, w=integers(200, 256, 3000, 3, dtype=np.uint8), a=np.uint8(2), b=np.uint8([0, 1, 2]))
    check("integer_product", proto, x=integers(200, 256, 2, 3000))


def test_an_integer_convolution():
    text = "(uint8[n,2,5,5] x) => (float y) { c = ConvInteger<pads=[1,1,1,1]>(x, w, a, b) y = Cast<to=1>(c) }"
    check(
        "integer_product", model(text, w=integers(0, 256, 3, 2, 3, 3, dtype=np.uint8), a=np.uint8(9), b=np.uint8(100))
    )


@pytest.mark.parametrize(("zero", "native"), [(np.uint8(7), False), (np.uint8(128), True), (np.int8(0), True)])
@pytest.mark.parametrize(
    "node", ["QLinearConv(q, s, z, w, ws, wz, t, z, b)", "QLinearMatMul(q, s, z, v, ws, wz, t, z)"]
)
def test_quantised_layers(zero, native, node):
    text = f"(float[n,2,4,4] x) => (float y) {{ q = QuantizeLinear(x, s, z) c = {node} y = DequantizeLinear(c, t, z) }}"
    weights = {"w": integers(-60, 60, 3, 2, 2, 2, dtype=np.int8), "v": integers(-60, 60, 4, 3, dtype=np.int8)}
    weights |= {"ws": np.float32([0.011, 0.02, 0.013]), "wz": np.zeros(3, np.int8), "b": np.int32([900, -50, 7])}
    result = check("quantised_layer", model(text, s=STEP * 2, t=STEP * 3, z=zero, **weights))
    assert ("QuantizeLinear" in result.ops) == native and "Cast" not in result.ops


def test_a_float8_zero_point_is_declined():
    assert prepared(model(PAIR, s=STEP, z=np.array(1, ml_dtypes.float8_e4m3fn))).work.blockers


@pytest.mark.parametrize(
    ("name", "length"),
    [("q4_0", 18), ("q4_1", 20), ("q5_0", 22), ("q5_1", 24), ("q8_0", 34), ("iq4_nl", 18), ("mxfp4", 17)],
)
def test_gguf_blocks_are_decoded(name, length):
    node = f'DequantizePacked<format="gguf:{name}", shape=[2,32], output_dtype=1>(x)'
    blocks = integers(0, 256, 2, length)
    blocks[:, :4] = blocks[:, :4] % 16 + 104
    check("packed_input", model(f"(uint8[{2 * length}] x) => (float y) {{ y = {node} }}", 29), x=blocks.ravel(), atol=0)
