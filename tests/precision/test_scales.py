"""Half precision holds at every usual scale without real inputs, and answers only to those when it has them."""

import numpy as np
import onnx
import pytest

import trtready
from tests import support
from tests.precision.test_conversion import really, types
from tests.support import model, normal
from trtready.graph import dtypes

CUBED = """(float[1, 3, H, 32] x) => (float[] y) {{
    {} a = Conv(n, w) r = Relu(a) q = Pow(r, three) y = Conv(q, v) }}"""
WEIGHTS = {"w": normal(8, 3, 3, 3) / 5, "v": normal(8, 8, 3, 3) / 5, "three": np.float32(3)}
RAW = model(CUBED.format("n = Identity(x)"), **WEIGHTS)
PIXELS = np.random.default_rng(0).uniform(0, 255, (1, 3, 32, 32)).astype(np.float32)
LEFT_PADDED = np.where(np.tril(np.ones((1, 6, 6))) * (np.arange(6) > 1), 0, np.finfo("f").min).astype(np.float32)
LOUD = {
    "pixels": (RAW, {"x": PIXELS}),
    "audio": (
        model("(float[1, 1, 800] x) => (float[] y) { a = Conv(x, w) p = Mul(a, a) y = Sqrt(p) }", w=normal(4, 1, 32)),
        {"x": normal(1, 1, 800) * 3000},
    ),
    "timestep": (
        model(
            "(float[2, 1] t) => (float[] y) { a = Mul(t, f) s = Sin(a) y = MatMul(s, w) }",
            f=np.geomspace(1, 1e-2, 32, dtype=np.float32),
            w=normal(32, 32),
        ),
        {"t": np.float32([[999], [731.3]])},
    ),
    "additive mask": (
        model(
            """(float[1, 6, 8] x, float[1, 6, 6] bias) => (float[] y) {
            k = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, k) t = Add(s, bias) p = Softmax(t) y = MatMul(p, x) }"""
        ),
        {"x": normal(1, 6, 8), "bias": LEFT_PADDED},
    ),
}


@pytest.fixture
def convert(prepare, tmp_path):
    def call(proto, feed=None, **options):
        if feed:
            np.savez(tmp_path / "real.npz", **feed)
            options["inputs"] = tmp_path / "real.npz"
        return prepare(proto, **{"precision": "fp16", "build": False} | options)

    return call


@pytest.mark.parametrize("name", LOUD)
def test_without_inputs_every_usual_scale_holds(convert, tmp_path, name):
    proto, feed = LOUD[name]
    assert convert(proto).status == "prepared"
    (want,) = support.run(proto, feed)
    got = really(onnx.load(tmp_path / "out/model.onnx"), feed)
    np.testing.assert_allclose(got, want, atol=0.02 * np.abs(want).mean(), rtol=0.01)


def test_the_verdict_names_a_small_share_and_that_inputs_may_help(convert):
    verdict = convert(RAW).verdict
    assert "of the multiply-adds are in fp16" in verdict and "--inputs may help" in verdict
    verdict = convert(RAW, {"x": PIXELS}).verdict
    assert "of the multiply-adds are in fp16" in verdict and "--inputs" not in verdict


def test_a_scale_that_the_graph_rules_out_costs_nothing(convert):
    report = convert(model(CUBED.format("n = Sub(x, mean)"), **WEIGHTS, mean=np.float32(0.45)))
    assert (report.precision.half_share, "multiply-adds" in report.verdict) == (1, False)


def test_with_real_inputs_no_guess_counts_and_they_cover_the_other_sizes(convert):
    report = convert(RAW, {"x": PIXELS / 255}, dim="H=16:32:64")
    assert (report.precision.half_share, report.precision.inputs) == (1, "real")
    labels = [comparison.inputs for comparison in report.comparisons if comparison.stage == "precision"]
    assert all(label.startswith("real.npz") for label in labels) and any("H=64" in label for label in labels)


def test_dummy_inputs_do_not_stand_for_real_ones(convert):
    report = convert(RAW, {"x": np.ones_like(PIXELS)})
    assert report.precision.inputs == "made-up" and report.precision.half_share < 0.5


@pytest.mark.parametrize("pattern", ["scores", "softmax", "mix"])
def test_an_attention_keeps_one_type(convert, tmp_path, pattern):
    text = """(float[1, 2, 16, 32] x, float[1, 1, 16, 16] bias) => (float[] y) {
        q = MatMul(x, w) k = Transpose<perm=[0, 1, 3, 2]>(q) [scores] s = MatMul(q, k) d = Mul(s, scale)
        t = Add(d, bias) [softmax] p = Softmax(t) [mix] o = MatMul(p, q) y = MatMul(o, w) }"""
    proto = model(text, w=normal(32, 32) / 6, scale=np.float32(0.18))
    assert convert(proto).status == "prepared"
    assert {types(tmp_path / "out/model.onnx")[name] for name in "sdtpo"} == {dtypes.FLOAT16}
    assert convert(proto, keep_fp32=[pattern]).status == "prepared"
    assert {types(tmp_path / "out/model.onnx")[name] for name in "sdtpo"} == {dtypes.FLOAT}


@pytest.mark.parametrize(("weight", "share"), [(1, 1), (1e-8, 0)])
def test_a_tiny_bias_keeps_a_product_in_float32_only_if_its_result_is_tiny(convert, weight, share):
    text = "(float[4, 32] x) => (float[4, 32] y) { y = Gemm(x, w, b) }"
    proto = model(text, w=normal(32, 32) * np.float32(weight), b=normal(32) * np.float32(1e-8))
    assert convert(proto).precision.half_share == share


def test_the_engine_runs_real_inputs_at_every_end_and_meets_no_loud_guess(simulated_gpu, tmp_path):
    np.savez(tmp_path / "real.npz", x=PIXELS / 255)
    options = {"inputs": tmp_path / "real.npz", "dim": "H=16:32:64", "target": "rtx", "benchmark": False}
    report = trtready.prepare(support.write(RAW), output=tmp_path / "out", precision="fp16", **options)
    assert (report.status, report.stage("engine_check").status) == ("ready", "passed")
    assert {run.shapes["x"][2] for run in simulated_gpu.runs} == {16, 32, 64}
    again = trtready.verify(tmp_path / "out")
    labels = [each.inputs for each in (*report.comparisons, *again.comparisons) if each.stage == "engine_check"]
    assert again.exit_status == 0 and not any("0..255" in label for label in labels)
