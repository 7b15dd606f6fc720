"""Models that ONNX Runtime's tools have quantised already."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tests.quantisation.models import attention, convolutions, error_of, layers, pictures, rows
from tests.support import model, normal, run, saved, write
from trtready.graph.files import Source
from trtready.options import Options
from trtready.pipeline.graph_stage import make_target, prepare_graph


class Samples(quantization.CalibrationDataReader):
    def __init__(self, arrays):
        ((name, array),) = arrays.items()
        self._feeds = iter([{name: row[None]} for row in array])

    def get_next(self):
        return next(self._feeds, None)


def quantised(proto, samples, form, folder):
    path = folder / "quantised.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(write(proto), path, weight_type=QuantType.QUInt8)
    else:
        types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
        quantization.quantize_static(write(proto), path, Samples(samples), QuantFormat[form], **types)
    return onnx.load(path)


def float_form(proto):
    options = Options()
    return prepare_graph(Source(proto, None), options, make_target("rtx", options), dequantises=True)


MODELS = {"layers": (layers, rows), "convolutions": (convolutions, pictures)}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("form", "rule"),
    [("dynamic", "requantised_dynamic_product"), ("QDQ", "requantised_tensor"), ("QOperator", "requantised_layer")],
)
def test_each_form_is_quantised_again_and_runs_in_eight_bits(prepare, tmp_path, name, form, rule):
    make, samples = MODELS[name]
    given = quantised(make(), samples(), form, tmp_path)
    report = prepare(given, precision="int8", calibration=samples())
    assert (report.status, list(report.engine.products)) == ("ready", ["int8"])
    assert rule in [repair.rule for repair in report.repairs]
    assert any("checked as part of the loss" in note for note in report.notes)
    assert error_of(tmp_path / "out", given, samples(4, seed=1)) < 0.06


def test_without_int8_the_figure_is_given(prepare, tmp_path):
    report = prepare(quantised(layers(), rows(), "dynamic", tmp_path), build=False, verify=False)
    assert any("3 of its 3 products (100% of the multiply-adds) run in floating point" in note for note in report.notes)
    assert not any(repair.rule.startswith("requantised") for repair in report.repairs)


def test_attention_that_was_quantised_throughout_fuses(prepare, tmp_path):
    given = quantised(attention(), rows(width=128), "QDQ", tmp_path)
    report = prepare(given, precision="int8", calibration=rows(width=128), dim=["n=1:2:4", "t=1:12:32"])
    assert (report.status, report.engine.products, report.engine.fused_attentions) == ("ready", {"int8": 2}, 1)


def test_a_range_that_stands_for_a_relu_is_kept():
    text = """(float[n,1,4] x) => (float[n,1,2] y) {
        q = QuantizeLinear(x, scale, zero) \n most = MaxPool<kernel_shape=[2], strides=[2]>(q)
        y = DequantizeLinear(most, scale, zero) }"""
    work = float_form(model(text, scale=np.float32(6 / 255), zero=np.uint8(0)))
    (got,) = run(saved(work.model), {"x": [[[-3, -1, 0.001, -2]], [[9, 1, 2.345, 2]]]})
    assert np.allclose(got.ravel(), [0, 0.001, 6, 2.345])


@pytest.mark.parametrize(("divisor", "is_undone"), [("both", True), ("w_scale", False)])
def test_a_bias_that_is_quantised_as_the_model_runs(divisor, is_undone):
    text = f"""(float[n,2,5,5] x) => (float[n,3,3,3] y) {{
        q, scale, zero = DynamicQuantizeLinear(x) \n both = Mul(scale, w_scale)
        ratio = Div(b, {divisor}) \n low = Floor(ratio) \n steps = Cast<to=6>(low) \n bias = Reshape(steps, shape)
        sums = ConvInteger(q, w, zero, w_zero) \n total = Add(sums, bias) \n real = Cast<to=1>(total)
        gain = Mul(scale, w_scale) \n y = Mul(real, gain) }}"""
    weights = {"w": (128 + 30 * normal(3, 2, 3, 3)).astype(np.uint8), "w_zero": np.uint8(128), "b": normal(3)}
    proto = model(text, w_scale=np.float32(0.01), shape=np.array([1, -1, 1, 1]), **weights)
    work, feed = float_form(proto), {"x": normal(2, 2, 5, 5)}
    assert ("integer_product" not in [repair.rule for repair in work.repairs]) == is_undone
    assert np.allclose(run(saved(work.model), feed), run(proto, feed), atol=0.04)


def test_a_model_that_is_quantised_again_is_not_told_to_do_so(prepare):
    """The integer product has no float form, and stays as it is."""
    text = """(float[n,t,64] h0, uint8[n,4] more) => (float[n,t,64] y, int32[n,4] sums) {
        y = MatMul(h0, w) \n sums = MatMulInteger(more, steps) }"""
    proto = model(text, w=normal(64, 64), steps=np.eye(4, dtype=np.uint8))
    samples = rows() | {"more": np.ones((32, 4), np.uint8)}
    report = prepare(proto, precision="int8", calibration=samples, build=False)
    assert report.status == "prepared" and not any("--calibration" in note for note in report.notes)


def test_the_float_form_gets_the_profile_that_was_checked(prepare, tmp_path):
    text = """(float[1,1,64,width] x) => (float[1,16,v,w] y) { y = Conv<strides=[2,2]>(x, weights) }"""
    samples = {"x": normal(32, 1, 64, 40)}
    given = quantised(model(text, weights=normal(16, 1, 3, 3)), samples, "dynamic", tmp_path)
    plain = prepare(given, build=False, verify=False)
    assert prepare(given, precision="int8", calibration=samples, build=False).profiles == plain.profiles


def test_a_pair_with_other_scales_is_no_mere_rounding():
    text = "(float[4] x) => (float[4] y) { q = QuantizeLinear(x, one, zero) \n y = DequantizeLinear(q, other, zero) }"
    proto, feed = model(text, one=np.float32(0.1), other=np.float32(0.3), zero=np.uint8(9)), {"x": normal(4)}
    assert np.allclose(run(saved(float_form(proto).model), feed), run(proto, feed))


def coarse(step):
    text = """(float[n,t,64] h0) => (float[n,t,64] y) {
        q = QuantizeLinear(h0, step, zero) \n whole = DequantizeLinear(q, step, zero) \n y = MatMul(whole, w) }"""
    return model(text, step=np.float32(step), zero=np.uint8(100), w=normal(64, 64))


def test_the_default_limit_allows_for_the_models_own_rounding_and_a_given_one_does_not(prepare):
    options = {"precision": "int8", "calibration": rows(), "build": False}
    report = prepare(coarse(0.5), **options)
    assert report.status == "prepared" and "rounding that the model came with" in report.verdict
    assert report.precision.quantisation.losses[0].value > 0.12
    assert prepare(coarse(0.5), max_error=[0.1], **options).status == "mismatch"


def test_a_model_whose_rounding_is_its_meaning_is_a_mismatch(prepare):
    assert prepare(coarse(3), precision="int8", calibration=rows(), build=False).status == "mismatch"
