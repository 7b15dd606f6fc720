"""What each type makes of a model: the loss on other data, and what the real builder runs."""

import numpy as np
import onnx
import pytest

from tests.quantisation.models import attention, convolutions, error_of, layers, named, pictures, rows, weight
from tests.support import model, normal
from trtready.graph import dtypes
from trtready.quantisation.formats import FP8, INT4, INT8
from trtready.quantisation.rounding import Rounder

SIZES = {"dim": ["n=1:2:4", "t=1:12:32"]}
GRAPH = {"build": False}


def types_of(report):
    return {layer.node: layer.type for layer in report.precision.quantisation.layers}


@pytest.mark.parametrize(
    ("kind", "runs_in", "most"), [("int8", "int8", 0.04), ("fp8", "fp8", 0.08), ("int4", "int4_weights", 0.2)]
)
def test_each_type_is_built_and_its_stated_loss_holds_on_other_data(prepare, tmp_path, kind, runs_in, most):
    proto = layers()
    report = prepare(proto, precision=kind, calibration=rows(), max_error=[most], **SIZES)
    figures = report.precision.quantisation
    assert (report.status, report.engine.products, figures.share) == ("ready", {runs_in: 3}, 1)
    assert (figures.samples, figures.held_back, report.coverage.gaps) == (24, 8, [])
    (loss,) = figures.losses
    assert loss.value == pytest.approx(error_of(tmp_path / "out", proto, rows(seed=1)), rel=0.2)
    assert f"relative RMS {loss.value:.3g} on 'y'" in report.verdict
    assert kind != "fp8" or min(report.engine.compute_capabilities) == 89
    page = (tmp_path / "out/report.html").read_text()
    assert all(f"{layer.error:.3f}" in page for layer in figures.layers)


def test_convolutions_with_padding_groups_and_no_bias(prepare, tmp_path):
    proto = convolutions()
    report = prepare(proto, precision="int8", calibration=pictures())
    assert (report.status, report.engine.products) == ("ready", {"int8": 4})
    assert report.precision.quantisation.losses[0].measure == "KL"
    assert error_of(tmp_path / "out", proto, pictures(8, seed=1)) < 0.02


@pytest.mark.parametrize(
    "product",
    [
        "p = MatMul(h0, w) \n qkv = Add(p, b)",
        """wide = Constant<value_ints=[-1,128]>() \n r = Reshape(h0, wide) \n p = Gemm(r, w, b) \n lead = Shape<end=2>(h0)
        last = Constant<value_ints=[384]>() \n full = Concat<axis=0>(lead, last) \n qkv = Reshape(p, full)""",
    ],
    ids=["MatMul", "Gemm"],
)
def test_a_joint_projection_stays_in_eight_bits_and_its_attention_fused(prepare, product):
    report = prepare(attention(product), precision="int8", calibration=rows(width=128), **SIZES)
    assert (report.status, report.engine.products, report.engine.fused_attentions) == ("ready", {"int8": 2}, 1)
    assert types_of(report) == {"p": "int8", "scores": "float16", "mixed": "float16", "y": "int8"}


def test_an_attention_is_rewritten_for_speed_around_its_quantised_products(prepare):
    written_out = """top = ReduceMax(scaled, last) \n low = Sub(scaled, top) \n raised = Exp(low)
        total = ReduceSum(raised, last) \n shares = Div(raised, total)"""
    report = prepare(attention(softmax=written_out), precision="int8", calibration=rows(width=128), **SIZES)
    assert (report.status, report.stage("speed").status, report.coverage.gaps) == ("ready", "passed", [])
    assert (report.engine.products, report.engine.fused_attentions) == ({"int8": 2}, 1)


@pytest.mark.parametrize("product", ["y = MatMul(h0, w)", "y = Gemm<transB=1>(h0, turned, b)"])
def test_int4_weights_with_an_odd_number_of_outputs_are_not_expanded(prepare, tmp_path, product):
    weights = {"w": weight(96, 51), "turned": weight(96, 51).T, "b": normal(51)}
    proto = model(f"(float[n,96] h0) => (float[n,51] y) {{ {product} }}", **weights)
    report = prepare(proto, precision="int4", calibration={"h0": normal(400, 96)}, max_error=[0.15])
    assert (report.status, report.engine.products) == ("ready", {"int4_weights": 1})
    assert error_of(tmp_path / "out", proto, {"h0": normal(8, 96)}) < 0.12


def test_channels_of_any_size_and_offset_cost_nothing(prepare, tmp_path):
    """One scale for such an input would round most channels to zero."""
    sizes = np.float32(10) ** np.linspace(-1, 2, 64, dtype=np.float32)
    proto = layers(1, w0=weight(64, 64) / sizes[:, None], b0=-4 * weight(64, 64).sum(axis=0))

    def samples(seed):
        return {"h0": (rows(seed=seed)["h0"] + 4) * sizes}

    assert prepare(proto, precision="int8", calibration=samples(0), **GRAPH).status == "prepared"
    assert error_of(tmp_path / "out", proto, samples(1)) < 0.025


def test_a_large_table_is_stored_in_eight_bits(prepare, tmp_path):
    text = "(int64[n,t] ids) => (float[n,t,64] y) { rows = Gather(table, ids) \n y = MatMul(rows, w) }"
    proto = named(model(text, table=normal(5000, 64), w=weight(64, 64)))
    ids = np.random.default_rng(0).integers(5000, size=(40, 12))
    report = prepare(proto, precision="int8", calibration={"ids": ids[:32]}, **SIZES)
    assert (report.status, types_of(report)) == ("ready", {"rows": "int8", "y": "int8"})
    assert report.engine.weight_bytes < 1.1 * 5000 * 64
    assert error_of(tmp_path / "out", proto, {"ids": ids[32:]}) < 0.03


def test_products_in_a_branch_and_a_loop_are_calibrated_where_samples_reach_them(prepare, tmp_path):
    text = """(float[n,t,64] h0) => (float[n,t,64] y) {
        top = ReduceMax<keepdims=0>(h0) \n usual = Less(top, far)
        a = If(usual) <then_branch = yes () => (float[n,t,64] taken) { taken = MatMul(h0, w0) },
                       else_branch = no () => (float[n,t,64] missed) { missed = MatMul(h0, w1) }>
        y = Loop(two, "", a) <body = again (int64 i, bool go, float[n,t,64] s) => (bool on, float[n,t,64] passed) {
            on = Identity(go) \n passed = MatMul(s, w2) }> }"""
    proto = model(text, far=np.float32(50), two=np.array(2), **{f"w{i}": weight(64, 64, seed=i) for i in range(3)})
    report = prepare(proto, precision="int8", calibration=rows(), **SIZES)
    reasons = sorted(layer.reason for layer in report.precision.quantisation.layers)
    assert (report.status, reasons[0], reasons[-1]) == ("ready", "", "no sample reached it")
    assert error_of(tmp_path / "out", proto, rows(seed=1)) < 0.05


def test_a_named_node_is_left_in_float32(prepare):
    report = prepare(layers(), precision="int8", calibration=rows(), keep_fp32=["p1"], **GRAPH)
    assert types_of(report) == {"p0": "int8", "p1": "float32", "p2": "int8"}


def test_a_float16_model_keeps_its_boundary(prepare, tmp_path):
    text = "(float16[n,t,64] h0) => (float16[n,t,64] y) { y = MatMul(h0, w) }"
    report = prepare(model(text, w=weight(64, 64).astype(np.float16)), precision="int8", calibration=rows(), **SIZES)
    assert (report.status, report.engine.products) == ("ready", {"int8": 1})
    assert onnx.load(tmp_path / "out/model.onnx").graph.output[0].type.tensor_type.elem_type == dtypes.FLOAT16


@pytest.mark.parametrize("kind", [INT8, FP8, INT4], ids=lambda kind: kind.name)
def test_rounding_is_that_of_the_type(kind):
    steps = np.concatenate([normal(4000) * kind.top / 2, normal(4000) / 50, np.arange(-9, 9, 0.5, dtype=np.float32)])
    whole = steps if kind.is_float else np.rint(steps)
    want = whole.clip(-kind.top - (not kind.is_float), kind.top).astype(dtypes.to_numpy(kind.dtype))
    assert np.array_equal(kind.rounded(steps), want.astype(np.float32))


def test_later_channels_make_up_for_the_errors_of_earlier_ones():
    inputs, weights, scale = normal(3000, 12) @ normal(12, 200), normal(200, 16), np.float32(0.5)
    steps = Rounder(inputs[:2000], INT4).rounded(weights, scale)

    def error(whole):
        return np.linalg.norm(inputs[2000:] @ (whole * scale - weights))

    assert np.array_equal(steps, INT4.rounded(steps))
    assert error(steps) < 0.5 * error(INT4.rounded(weights / scale))
