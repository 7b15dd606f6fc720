"""Real faults that lie next to an excuse, and that it must not cover."""

import numpy as np
import pytest

import trtready
from tests.checks.test_engine_outputs import network
from tests.support import model, normal, write
from trtready.checks.compare import compare
from trtready.checks.excuses.holding import _is_a_step_away
from trtready.checks.meaning import Meaning
from trtready.checks.tolerance import Tolerance


@pytest.fixture
def on_gpu(simulated_gpu, tmp_path):
    """Prepares a model with a right engine. With `fault`, returns what `verify` says once that is planted."""
    simulated_gpu.set(tf32=True)

    def call(proto, fault="", **options):
        defaults = {"output": tmp_path / "out", "target": "rtx", "benchmark": False}
        report = trtready.prepare(write(proto), **defaults | options)
        assert report.status == "ready", report.verdict
        simulated_gpu.set(fault=fault)
        return trtready.verify(tmp_path / "out") if fault else report

    return call


def test_little_noise_does_not_lift_the_judgement_of_logits():
    tolerance = Tolerance("float16", meaning=lambda _: Meaning(classes=1))
    want = normal(8, 200) / 4 - 30
    got = want.copy()
    got[3, want[3].argmin()] = want[3].max() + 2
    got = np.minimum(got, want + 3)
    assert not compare("y", got, want, tolerance).passed
    assert not compare("y", got, want, tolerance, np.full_like(want, 1e-3)).passed
    assert compare("y", got, want, tolerance, np.full_like(want, 3)).passed


def test_little_noise_gives_float32_no_long_tail():
    want = normal(1000)
    got = want.copy()
    got[np.abs(want).argmax()] *= 1.004
    assert not compare("y", got, want, Tolerance(), np.full_like(want, 1e-6)).passed
    assert compare("y", got, want, Tolerance(), np.full_like(want, 5e-3)).passed


@pytest.mark.parametrize("masked", [lambda x: x - 1e4, lambda x: x - 1e5, lambda x: np.full_like(x, 1e9)])
def test_a_fill_of_either_sign_or_added_to_the_scores_hides_nothing(masked):
    scores = normal(32, 32)
    is_kept = np.indices(scores.shape).sum(0) % 2 == 0
    want = np.where(is_kept, scores, masked(scores))
    assert compare("y", want * np.float32(1 + 1e-5), want, Tolerance()).passed
    assert not compare("y", np.where(is_kept, want * 1.1, want), want, Tolerance()).passed


def test_values_that_are_all_far_below_zero_are_no_fill():
    want = normal(100) - 2e4
    assert compare("y", want + 25, want, Tolerance()).passed


def test_a_quantisation_step_is_one_and_not_the_gap_between_the_levels_that_occur():
    want = np.uint8([0, 255] * 100)
    assert _is_a_step_away(np.uint8([1, *want[1:]]), want)
    assert not _is_a_step_away(np.uint8([255, *want[1:]]), want)


def test_a_given_tolerance_holds_for_an_output_that_also_feeds_a_decision(prepare):
    text = "(float[4,32] x) => (float[4,64] y, int64[4,1] label) { y = MatMul(x, w) label = ArgMax<axis=1>(y) }"
    report = prepare(model(text, w=normal(32, 64)), precision="fp16", atol="y:1e-4", rtol="y:0", build=False)
    assert max(error.max_abs for c in report.comparisons for error in c.outputs if error.name == "y") <= 1e-4


def test_an_engine_that_gives_nan_is_not_past_the_size_limit(simulated_gpu, tmp_path):
    simulated_gpu.set(fault="if len(inputs['x']) == 16: outputs['u'][:] = np.nan")
    options = {"output": tmp_path / "out", "target": "rtx", "benchmark": False, "dim": "n=4:8:16", "size_limit": 64}
    assert trtready.prepare(write(network("float[n, 64] u", "")), **options).status == "mismatch"


def test_the_last_detection_is_judged_like_the_others(on_gpu):
    ending = "s = ReduceSum<keepdims=0>(u, last) scores, at = TopK(s, k) rows = Gather(u, at)"
    proto = network("float[4] scores, float[4, 64] rows", ending, last=[1], k=[4])
    assert on_gpu(proto, "outputs['rows'][-1] = 0", dim="n=8:8:8").status == "mismatch"


def test_rows_where_the_reference_has_none_are_a_mismatch(on_gpu):
    proto = network(
        "float[m, 64] y",
        "s = ReduceMax<keepdims=0>(u, last) k = Greater(s, two) y = Compress<axis=0>(u, k)",
        last=[1],
        two=np.float32(0.99),
    )
    fault = "if not len(outputs['y']): outputs['y'] = np.ones((1, 64), 'f')"
    assert on_gpu(proto, fault, dim="n=1:8:16").status == "mismatch"


FOUND = network("int64[2, m] y", "k = Greater(u, least) y = NonZero(k)", least=np.float32(0.1))


@pytest.mark.parametrize(
    ("sizes", "fault"),
    [
        ("n=8:16:32", "outputs['y'] = outputs['y'][:, ::-1].copy()"),
        ("n=2000:3000:4000", "outputs['y'] = outputs['y'][:, ::2].copy()"),
        ("n=2000:3000:4000", "outputs['y'] = outputs['y'] * 0"),
    ],
)
def test_rows_that_nothing_sorts_keep_their_order_and_number_however_many(on_gpu, sizes, fault):
    assert on_gpu(FOUND, fault, dim=sizes).status == "mismatch"


def test_a_scalar_that_is_always_zero_shows_nothing(prepare, plant):
    plant("Softplus", lambda node, op: op.Relu(node[0]))
    text = """(float[4,8] x) => (float y) {
        s = Softplus(x) t = Tanh(s) d = Mul(t, tiny) f = Floor(d) y = ReduceSum<keepdims=0>(f) }"""
    assert prepare(model(text, tiny=np.float32(0.5)), build=False).status == "mismatch"


def test_a_gap_outlives_a_first_comparison_that_showed_nothing(prepare, tmp_path):
    text = "(int64[4] i) => (float[4,8] y) { e = Gather(w, i) t = Tanh(e) d = Abs(t) y = Floor(d) }"
    np.save(tmp_path / "i.npy", np.int64([1, 2, 3, 99]))
    report = prepare(model(text, w=normal(16, 8) / 4), inputs=tmp_path / "i.npy", build=False)
    assert "The reference does not run on" in report.verdict


def test_the_verdict_counts_the_silent_outputs_that_it_does_not_name(prepare):
    outputs = ", ".join(f"float[4,8] y{i}" for i in range(5))
    body = " ".join(f"d{i} = Mul(t, k{i}) y{i} = Floor(d{i})" for i in range(5))
    factors = {f"k{i}": np.float32(0.1 * (i + 1)) for i in range(5)}
    report = prepare(model(f"(float[4,8] x) => ({outputs}) {{ t = Sigmoid(x) {body} }}", **factors), build=False)
    assert "2 more outputs" in report.verdict


@pytest.mark.parametrize(
    ("output", "call"),
    [("float[n,64]", "Bernoulli(s)"), ("int32[n,1]", "Multinomial(s)"), ("float[n,64]", "Dropout(s, ratio, training)")],
)
def test_a_node_with_draws_of_its_own_is_a_gap_and_the_rest_is_compared(prepare, plant, output, call):
    proto = network(f"{output} y, float[n,64] s", f"s = Sigmoid(u) y = {call}", ratio=np.float32(0.5), training=True)
    report = prepare(proto)
    assert report.status == "ready" and "draws random numbers, and was not compared" in report.verdict
    plant("Sigmoid", lambda node, op: op.HardSigmoid(node[0]))
    assert prepare(proto).status == "mismatch"


def test_a_coin_that_falls_alike_twice_is_still_random(on_gpu):
    ending = "r = RandomUniform<shape=[1], seed=1.0>() y = Greater(r, least)"
    proto = network("bool[1] y, float[n,64] u", ending, least=np.float32(0.7))
    report = on_gpu(proto, "outputs['y'][:] = True", dim="n=4:4:4")
    assert report.status == "ready" and "'y' depends on random draws" in report.verdict


def test_an_output_whose_shape_is_empty_does_not_block_half_precision(prepare):
    proto = network("float[n,0] y, float[n,64] u", "y = Slice(u, zero, zero, one)", zero=[0], one=[1])
    assert prepare(proto, precision="fp16").verdict.startswith("Ready")


def test_a_tie_beyond_the_last_row_may_be_cut_anywhere(on_gpu):
    text = """(float[6, 4] x) => (float[4] scores, float[4, 4] rows) {
        t = Tanh(x) m = ReduceMax<keepdims=0>(t, last) a = Mul(m, gate) s = Add(a, base)
        scores, at = TopK(s, k) rows = Gather(x, at) }"""
    gate, base = np.float32([0.1, 0.1, 0.1, 0, 0, 0]), np.float32([9, 8, 7, 1, 1, 0])
    proto = model(text, last=[1], k=[4], gate=gate, base=base)
    assert on_gpu(proto, "outputs['rows'][-1] = inputs['x'][4]").status == "ready"


def test_the_noise_of_a_bin_that_cancels_follows_its_own_spectrum(prepare, plant):
    text = """(float[1,400,1] x) => (float[1,77,11] y) {
        s = STFT(x, step, window) part = Gather<axis=3>(s, one) up = Greater(part, zero) y = Where(up, part, less) }"""
    weights = {"step": 5, "one": 1, "zero": np.float32(0), "less": np.float32(-1)}
    proto = model(text, window=np.hanning(21)[:20].astype("f"), **weights)
    assert prepare(proto).status == "ready"
    plant("Gather", lambda node, op: None if node.rules else op.Add(op.Gather(*node, axis=3), 1e-3))
    assert prepare(proto).status == "mismatch"


def test_half_precision_for_real_inputs_is_not_held_to_the_loud_ones_that_steering_makes(
    on_gpu, simulated_gpu, tmp_path
):
    text = """(float[4,32] x) => (float[4,64] y, bool[4,32] clipped) {
        h = MatMul(x, w) t = Tanh(h) g = MatMul(t, v) y = Add(g, h) clipped = Greater(x, most) }"""
    proto = model(text, w=normal(32, 64) / 6, v=normal(64, 64) / 8, most=np.float32(60000))
    np.save(tmp_path / "x.npy", normal(4, 32))
    simulated_gpu.set(half=True)
    report = on_gpu(proto, precision="fp16", inputs=tmp_path / "x.npy")
    assert report.precision.half_share == 1 and len(simulated_gpu.builds) == 1
    assert "'clipped' was always constant in the engine check" in report.verdict


def test_an_input_that_is_an_output_too_may_be_in_half_precision(prepare):
    proto = model("(float[2,8] x) => (float[2,8] x, float[2,8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    assert prepare(proto, precision="fp16", io_precision="fp16").status == "ready"


def test_an_engine_whose_outputs_are_all_random_runs_only_at_the_ends_of_its_profile(on_gpu, simulated_gpu):
    report = on_gpu(network("float[n,64] y", "r = RandomNormalLike(u) y = Add(u, r)"), dim="n=2:4:8")
    assert "it has no output that can be compared" in report.verdict
    assert [run.shapes["x"][0] for run in simulated_gpu.runs] == [2, 4, 8]
