"""The check of the loss: what it must refuse, what it gives back to float16, and what it lets pass."""

import numpy as np
import pytest

from tests.quantisation.models import convolutions, error_of, layers, named, pictures, rows, weight
from tests.support import model, normal
from trtready.checks.loss import Labels, Logits, Numbers
from trtready.checks.meaning import Meaning
from trtready.inputs import Feed
from trtready.inputs.calibration import spool_samples
from trtready.precision.sensitivity import in_order_of_return, sensitivities

INT8 = {"precision": "int8", "build": False}


def fragile(count):
    """The first layer reads the small difference between two large numbers, which rounding each of them destroys."""
    half = weight(32, 64)
    return layers(count, w0=np.concatenate([half, -half]))


def twins(seed=0):
    large = 40 * rows(width=32, seed=seed)["h0"]
    return {"h0": np.concatenate([large + rows(width=32, seed=seed + 100)["h0"], large], axis=2)}


def test_a_model_that_cannot_bear_int8_is_not_ready(cli, tmp_path):
    (tmp_path / "m.onnx").write_bytes(fragile(1).SerializeToString())
    np.savez(tmp_path / "samples.npz", **twins())
    result = cli("prepare", "m.onnx", "--int8", "--calibration", "samples.npz", "--json")
    assert (result.status, result.report["status"], result.report["engine"]) == (1, "mismatch", None)
    assert "int8 loses too much" in result.report["verdict"] and "relative RMS" in result.report["verdict"]
    assert not (tmp_path / "m.trtready/model.engine").exists()


def test_only_the_sensitive_layer_goes_back_to_float16(prepare, tmp_path):
    proto = fragile(5)
    report = prepare(proto, calibration=twins(), **INT8)
    figures = report.precision.quantisation
    assert [layer.type for layer in figures.layers] == ["float16", *["int8"] * 4]
    assert (report.status, figures.share, figures.layers[0].reason) == (
        "prepared",
        0.8,
        "the loss was too large with it",
    )
    assert error_of(tmp_path / "out", proto, twins(seed=1)) < 0.1


def test_a_limit_that_needs_over_half_in_float16_is_a_mismatch(prepare):
    whole = prepare(layers(4), calibration=rows(), **INT8).precision.quantisation.losses[0].value
    assert prepare(layers(4), calibration=rows(), max_error=[whole * 0.95], **INT8).status == "prepared"
    report = prepare(layers(4), calibration=rows(), max_error=[f"y:{whole / 3}"], **INT8)
    assert (report.status, report.precision.quantisation.share) == ("mismatch", 0.5)


def test_small_layers_leave_room_for_the_large_one_that_does_most_harm(prepare):
    """The large layer alone spoils its output. Each small one is nearly as bad for another, at far less cost."""
    body = "large = MatMul(h0, w) \n kept = MatMul(sound, v) \n"
    body += "".join(f"x{i} = Mul(h0, k{i}) \n small{i} = MatMul(x{i}, u) \n" for i in range(4))
    outputs = ", ".join(f"float[n,t,10] small{i}" for i in range(4))
    text = f"""(float[n,t,64] h0, float[n,t,64] sound) => (float[n,t,64] large, float[n,t,64] kept, {outputs}) {{
        {body} }}"""
    half, gains = weight(32, 64), {f"k{i}": np.float32(i + 2) for i in range(4)}
    fragile = np.concatenate([half, -half])
    proto = named(model(text, w=fragile, v=weight(64, 64), u=fragile[:, :10].copy(), **gains))
    limits = ["large:0.4", *(f"small{i}:1" for i in range(4))]
    report = prepare(proto, calibration=twins() | {"sound": rows()["h0"]}, max_error=limits, **INT8)
    returned = [layer.node for layer in report.precision.quantisation.layers if layer.reason]
    assert (report.status, returned) == ("prepared", ["large"])


def test_the_samples_that_judge_are_not_those_that_calibrate(prepare, tmp_path):
    """A loud sample among those held back is clipped. Ranges that had seen it would hold it."""
    proto = model("(float[n,t,64] h0) => (float[n,t,64] y) { y = MatMul(h0, w) }", w=weight(64, 64))
    samples = list(rows()["h0"][:, None])

    def held_back(arrays):
        spooled = spool_samples((Feed("", {"h0": array}) for array in arrays), tmp_path)
        return [feed.arrays["h0"] for feed in spooled.held_back]

    rest = [sample for sample in samples if not np.array_equal(sample, held_back(samples)[0])]
    louder = (30 * rows(1, seed=seed)["h0"] for seed in range(99))
    loud = next(array for array in louder if any(np.array_equal(array, held) for held in held_back([*rest, array])))
    usual = prepare(proto, calibration={"h0": np.concatenate(samples)}, **INT8)
    assert usual.status == "prepared"
    assert prepare(proto, calibration={"h0": np.concatenate([*rest, loud])}, **INT8).status == "mismatch"


def test_an_offset_does_not_hide_the_collapse_of_logits(prepare):
    """The cosine of these outputs is above 0.999."""
    text = "(float[n,t,64] h0) => (float[n,t,64] logits) { p = MatMul(h0, w) \n logits = Add(p, offset) }"
    half = weight(32, 64)
    proto = model(text, w=np.concatenate([half, -half]), offset=np.float32(-100))
    report = prepare(proto, calibration=twins(), **INT8)
    assert (report.status, report.precision.quantisation.losses[0].measure) == ("mismatch", "KL")


def test_labels_are_judged_with_the_scores_behind_them(prepare):
    ending = {"last": "y = ArgMax<axis=2, keepdims=0>(p0)", "output": "int64[n,t] y"}
    report = prepare(layers(1, **ending), calibration=rows(), **INT8)
    assert {loss.measure for loss in report.precision.quantisation.losses} == {"KL", "changed share"}
    assert report.status == "prepared"
    half = weight(32, 64)
    assert (
        prepare(layers(1, w0=np.concatenate([half, -half]), **ending), calibration=twins(), **INT8).status == "mismatch"
    )


def test_selected_rows_are_compared_at_the_references_choice(prepare):
    text = """(float[1,t,64] h0) => (float[5,64] y) {
        p = MatMul(h0, w) \n all = Squeeze(p, first) \n scores = ReduceMean<keepdims=0>(all, last)
        top, best = TopK(scores, five) \n y = Gather(all, best) }"""
    constants = {"first": np.array([0]), "last": np.array([1]), "five": np.array([5])}
    report = prepare(
        model(text, w=weight(64, 64), **constants), calibration=rows(length=200), dim=["t=5:200:200"], **INT8
    )
    losses = {loss.tensor: loss.value for loss in report.precision.quantisation.losses}
    assert report.status == "prepared" and losses.keys() == {"y", "scores"} and max(losses.values()) < 0.03


def test_samples_on_which_nothing_is_found_prove_nothing(prepare):
    text = "(float[n,t,64] h0) => (float[n,t,0] y) { p = MatMul(h0, w) \n y = Slice(p, zero, zero, two) }"
    report = prepare(model(text, w=weight(64, 64), zero=np.array([0]), two=np.array([2])), calibration=rows(), **INT8)
    assert report.status in ("mismatch", "blocked")


def test_inputs_unlike_the_samples_are_a_mismatch(prepare):
    proto = model("(float[n,t,64] h0) => (float[n,t,64] y) { y = MatMul(h0, w) }", w=weight(64, 64))
    alike = {"h0": rows(2, seed=1)["h0"] + 3}
    samples = {"h0": rows()["h0"] + 3}
    assert prepare(proto, calibration=samples, inputs=alike, **INT8).status == "prepared"
    report = prepare(proto, calibration=samples, inputs={"h0": alike["h0"] * 20}, **INT8)
    assert report.status == "mismatch" and "unlike --inputs" in report.verdict


def test_where_float16_is_the_cause_the_rest_stays_in_float32(prepare, tmp_path):
    text = """(float[n,t,64] h0) => (float[n,t,64] y) {
        raised = Add(h0, far) \n bent = Abs(raised) \n back = Sub(bent, far) \n y = MatMul(back, w) }"""
    proto = named(model(text, far=np.float32(1000), w=weight(64, 64)))
    report = prepare(proto, calibration=rows(), **INT8)
    assert (report.status, report.precision.quantisation.share) == ("prepared", 1)
    assert error_of(tmp_path / "out", proto, rows(seed=1)) < 0.03


def test_a_type_that_suits_under_half_of_the_work_is_a_mismatch(prepare):
    report = prepare(convolutions(), precision="int4", calibration=pictures())
    assert report.status == "mismatch" and "TensorRT has no int4 convolution" in report.verdict


def test_the_verdict_says_when_the_loss_is_unknown_or_rests_on_little(prepare):
    assert "the loss was not measured" in prepare(layers(), calibration=rows(), verify=False, **INT8).verdict
    assert "few samples" in prepare(layers(), calibration=rows(8), **INT8).verdict


def figure(meter, got, want):
    meter.add(got, want)
    return meter.figures()[0][1]


def test_the_divergence_is_in_nats_and_ignores_an_offset():
    want = np.log(np.array([[0.9, 0.09, 0.01]], np.float32))
    got = np.log(np.array([[0.5, 0.25, 0.25]], np.float32))
    assert figure(Logits(1), got + 7, want) == pytest.approx((np.exp(want) * (want - got)).sum(), rel=1e-4)


def test_plain_outputs_are_held_to_their_spread_too():
    want = normal(500, 40)
    assert figure(Numbers(Meaning(), 1), want * 1.05, want) == pytest.approx(0.05, rel=1e-3)
    assert figure(Numbers(Meaning(), 1), np.full_like(want, 100), want + 100) > 0.3


@pytest.mark.parametrize("meter", [Labels, lambda: Logits(1), lambda: Numbers(Meaning(), 1)])
def test_a_nan_or_another_shape_is_an_endless_loss(meter):
    want = normal(4, 5)
    assert figure(meter(), np.where(want > 1, np.nan, want), want) == figure(meter(), want[1:], want) == np.inf


def test_coordinates_from_a_sigmoid_are_not_judged_as_scores_alone():
    def figures(logits):
        meter, want = Numbers(Meaning(probabilities=True), 1), 1 / (1 + np.exp(-logits))
        meter.add(want * 0.85, want)
        return dict(meter.figures())

    boxes = figures(normal(100, 4))
    assert boxes["KL"] < 0.02 and boxes["relative RMS"] > 0.1
    assert figures(normal(100, 4) - 6).keys() == {"KL"}


def test_a_small_mask_that_vanishes_is_a_large_loss():
    want = np.arange(10_000) < 100
    assert figure(Labels(), np.zeros_like(want), want) > 0.4


def test_few_trials_find_the_few_harmful_units():
    harms, runs = [50 if unit in (7, 41) else 0.1 for unit in range(64)], []

    def harm(units):
        runs.append(units)
        return sum(harms[unit] for unit in units)

    found = sensitivities(range(64), lambda _: 1, harm, 24)
    assert len(runs) <= 24
    assert set(in_order_of_return(found, lambda _: 1, lambda _: 1, 2)) == {7, 41}
