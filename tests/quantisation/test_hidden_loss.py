"""Losses that a mean, a Softmax, a mask or an untaken branch could hide."""

import numpy as np
import pytest

from tests.quantisation.models import layers, named, rows, weight
from tests.quantisation.test_loss import INT8, twins
from tests.support import model, normal
from trtready.checks.loss import Logits
from trtready.inputs import Feed
from trtready.inputs.calibration import spool_samples

FRAGILE = np.concatenate([weight(32, 64), -weight(32, 64)])
AXES = {"one": np.array([1]), "two": np.array([2])}


def losses_of(report):
    return {loss.measure: loss.value for loss in report.precision.quantisation.losses}


def padding(dtype=np.int64, length=12, real=8):
    return np.tile(np.arange(length) < real, (32, 1)).astype(dtype)


def test_loud_samples_do_not_hide_that_the_quiet_ones_are_lost(prepare):
    samples = rows()
    samples["h0"][::4] *= 255
    report = prepare(layers(1, last="y = Identity(p0)"), calibration=samples, **INT8)
    assert report.status == "mismatch" and losses_of(report)["relative RMS"] < 2


def test_a_wide_output_with_one_large_channel_is_not_judged_as_logits_alone(prepare):
    text = "(float[n,t,64] h0) => (float[n,t,128] y) { p = MatMul(h0, w) \n y = Add(p, b) }"
    proto = model(text, w=np.tile(FRAGILE, 2), b=20 * np.eye(128, dtype=np.float32)[0])
    report = prepare(proto, calibration=twins(), **INT8)
    assert report.status == "mismatch" and losses_of(report)["KL"] < 0.02
    assert prepare(proto, calibration=rows(), max_error=[0.001], **INT8).status == "prepared"


@pytest.mark.parametrize(
    "ending",
    [
        "logits = Mul(p, gain)",
        """top = ReduceMax<keepdims=0>(h0) \n usual = Less(gain, top)
        logits = If(usual) <then_branch = yes () => (float[n,t,64] a) { a = Mul(p, gain) },
                            else_branch = no () => (float[n,t,64] b) { b = Mul(gain, p) }>""",
    ],
    ids=["scaled", "branch"],
)
def test_logits_that_no_product_gives_directly_are_still_logits(prepare, ending):
    """Their RMS error is small against their large spread, and still moves the distribution."""
    text = f"(float[n,t,64] h0) => (float[n,t,64] logits) {{ p = MatMul(h0, w) \n {ending} }}"
    large = 4 * rows(width=32)["h0"]
    samples = {"h0": np.concatenate([large + rows(width=32, seed=1)["h0"], large], axis=2)}
    report = prepare(model(text, w=FRAGILE, gain=np.float32(15)), calibration=samples, **INT8)
    assert losses_of(report)["KL"] > 0.02 and losses_of(report)["relative RMS"] < 0.1
    assert report.status == "mismatch"


def test_a_vocabulary_is_judged_by_its_distribution_alone(prepare):
    text = "(int64[n,t] ids) => (float[n,t,1000] logits) { h = Gather(e, ids) \n p = MatMul(h, w) \n logits = Tanh(p) }"
    samples = {"ids": np.random.default_rng(0).integers(1000, size=(32, 8))}
    report = prepare(model(text, e=weight(1000, 64), w=weight(64, 1000)), calibration=samples, **INT8)
    assert losses_of(report).keys() == {"KL"}


def test_wide_logits_that_score_no_tokens_are_judged_as_numbers_too(prepare):
    text = "(float[n,t,64] h0) => (float[n,t,1000] logits) { p = MatMul(h0, w) \n logits = Tanh(p) }"
    assert len(losses_of(prepare(model(text, w=weight(64, 1000)), calibration=rows(), **INT8))) == 2


def test_pixels_are_amounts_and_not_labels(prepare):
    text = """(float[n,t,64] h0) => (uint8[n,t,64] y) {
        p = MatMul(h0, w) \n s = Sigmoid(p) \n m = Mul(s, top) \n y = Cast<to=2>(m) }"""
    proto = model(text, w=FRAGILE, top=np.float32(255))
    assert prepare(proto, calibration=rows(), **INT8).status == "prepared"
    assert prepare(proto, calibration=twins(), **INT8).status == "mismatch"


@pytest.mark.parametrize(
    ("name", "axis", "mask"),
    [
        ("encoder_attention_mask", "s", padding(length=20)),
        ("attention_mask", "s", padding(length=20)),
        ("padding_mask", "t", padding(real=0)),
    ],
)
def test_a_mask_of_other_tokens_or_of_unknown_sense_leaves_nothing_out(prepare, name, axis, mask):
    text = f"""(float[n,t,64] h0, int64[n,t] ids, int64[n,{axis}] {name}) => (float[n,t,64] y, float[n,{axis}] other) {{
        p = MatMul(h0, w) \n i = Cast<to=1>(ids) \n u = Unsqueeze(i, two) \n y = Mul(p, u)
        other = Cast<to=1>({name}) }}"""
    samples = twins() | {"ids": padding(real=12), name: mask}
    report = prepare(model(text, w=FRAGILE, two=AXES["two"]), calibration=samples, **INT8)
    assert (report.status, report.precision.quantisation.losses[0].tensor) == ("mismatch", "y")


@pytest.mark.parametrize("dtype", ["int64", "bool"])
def test_padded_tokens_do_not_thin_out_the_loss(prepare, dtype):
    text = f"""(float[n,t,64] h0, {dtype}[n,t] attention_mask) => (float[n,t,64] logits) {{
        m = Cast<to=1>(attention_mask) \n u = Unsqueeze(m, two) \n x = Mul(h0, u) \n logits = MatMul(x, w) }}"""
    proto, samples = model(text, w=FRAGILE, two=AXES["two"]), twins()
    whole, padded = (
        losses_of(prepare(proto, calibration=samples | {"attention_mask": padding(dtype, real=real)}, **INT8))["KL"]
        for real in (12, 3)
    )
    assert padded > 0.6 * whole


def test_one_label_for_each_masked_sample(prepare):
    text = """(float[n,t,64] h0, int64[n,t] attention_mask, float[n] more) => (int64[n] y) {
        p = MatMul(h0, w) \n m = Cast<to=1>(attention_mask) \n u = Unsqueeze(m, two) \n q = Mul(p, u)
        r = ReduceMean<keepdims=0>(q, one) \n g = Unsqueeze(more, one) \n s = Add(r, g)
        y = ArgMax<axis=1, keepdims=0>(s) }"""
    samples = rows() | {"attention_mask": padding(), "more": normal(32)}
    assert prepare(model(text, w=weight(64, 64), **AXES), calibration=samples, **INT8).status == "prepared"


def test_a_branch_that_no_held_back_sample_takes_is_not_quantised(prepare, tmp_path):
    text = """(float[n,t,64] h0) => (float[n,t,64] y) {
        top = ReduceMax<keepdims=0>(h0) \n usual = Less(top, far)
        y = If(usual) <then_branch = yes () => (float[n,t,64] a) { p = MatMul(h0, w) \n a = MatMul(p, w) },
                       else_branch = no () => (float[n,t,64] rare) { rare = MatMul(h0, fragile) }> }"""
    proto = named(model(text, far=np.float32(20), w=weight(64, 64), fragile=FRAGILE))
    usual = list(rows()["h0"][:, None])

    def is_measured(array):
        spooled = spool_samples((Feed("", {"h0": sample}) for sample in [*usual, array]), tmp_path)
        return any(np.array_equal(feed.arrays["h0"], array) for feed in spooled.measured)

    rare = next(filter(is_measured, twins()["h0"][:, None]))
    report = prepare(proto, calibration={"h0": np.concatenate([*usual, rare])}, **INT8)
    reasons = sorted(layer.reason for layer in report.precision.quantisation.layers)
    assert (report.status, reasons) == ("prepared", ["", "", "no held-back sample reached it"])


def test_an_output_without_numbers_is_named(prepare):
    text = "(float[n,t,64] h0) => (float[n,t,64] y, float[n,t,64] z) { y = MatMul(h0, w) \n z = Div(y, zero) }"
    report = prepare(model(text, w=weight(64, 64), zero=np.float32(0)), calibration=rows(), **INT8)
    assert "'z' held no number on the held-back samples" in report.verdict


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_huge_samples_are_named_as_the_cause(prepare, kind):
    report = prepare(layers(1), calibration={"h0": rows()["h0"] * 1e25}, precision=kind, build=False)
    assert report.status == "mismatch" and "huge or not finite" in report.verdict


def test_a_loss_that_overflows_is_endless():
    meter, want = Logits(1), np.array([[200, 0, 1]], np.float32)
    with np.errstate(all="ignore"):
        meter.add(np.array([[3e38, -3e38, 0]], np.float32), want)
    assert meter.figures() == [("KL", np.inf)]
