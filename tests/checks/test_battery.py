"""Each planted rule is right on ordinary made-up inputs, and wrong on some that are usual for the input's role."""

import numpy as np
import pytest

from tests import support
from tests.support import model, normal
from trtready.checks.samples import Sampler
from trtready.graph import dtypes

KERNEL = normal(4, 3, 3, 3)
PICTURE = "(float[1, 3, 32, 32] x) => (float[] y) {{ {} c = Conv(n, w) y = Relu(c) }}"
SOUND = "(float[1, 1, 400] x) => (float[] y) {{ {} c = Conv(n, w) y = Relu(c) }}"
PHASE = model("(double[N] t) => (float[N] y) { p = Mul(t, w) s = Sin(p) y = Cast<to=1>(s) }", w=2 * np.pi / 3600)
METRES = model("(double[N, 2] xy) => (float[N, 2] y) { p = Sub(xy, o) y = Cast<to=1>(p) }", o=[5411932.0, 448251.0])


def sampler(proto, **options):
    work = support.prepared(proto, **options).work
    return Sampler(work.model, work.plan, work.original_types, {}, work.readings)


def clipped_at(limit):
    """A Relu that is wrong above the limit."""
    return lambda node, op: op.Clip(node[0], np.float32(0), np.float32(limit))


def saved(tmp_path, **arrays):
    np.savez(tmp_path / "given.npz", **arrays)
    return tmp_path / "given.npz"


@pytest.mark.parametrize(
    ("text", "kernel", "constant", "scales"),
    [
        (PICTURE.format("n = Identity(x)"), KERNEL, 0, ("normalised", "0..255", "0..1")),
        (PICTURE.format("n = Div(x, k)"), KERNEL, 255, ("0..255",)),
        (PICTURE.format("n = Sub(x, k)"), KERNEL, [[[123.7]], [[116.3]], [[103.5]]], ("0..255",)),
        (PICTURE.format("n = Sub(x, k)"), KERNEL, [[[0.485]], [[0.456]], [[0.406]]], ("0..1",)),
        (PICTURE.replace("float[1", "uint8[1").format("n = Cast<to=1>(x)"), KERNEL, 0, ()),
        (PICTURE.replace("1, 3", "1, 16").format("n = Identity(x)"), normal(4, 16, 3, 3), 0, ()),
        (SOUND.format("n = Identity(x)"), normal(4, 1, 9), 0, ("normalised", "16-bit", "-1..1")),
        (SOUND.format("n = Div(x, k)"), normal(4, 1, 9), 32768, ("16-bit",)),
        (SOUND.format("n = Mul(x, k)"), normal(4, 1, 9), 32768, ("-1..1",)),
    ],
)
def test_the_graph_rules_scales_out(text, kernel, constant, scales):
    assert sampler(model(text, w=kernel, k=np.float32(constant))).roles["x"].scales == scales


def test_an_ultralytics_header_means_pixels_in_0_to_1():
    proto = model(PICTURE.format("n = Identity(x)"), w=KERNEL)
    proto.metadata_props.add(key="author", value="Ultralytics")
    made = sampler(proto)
    pixels = made.feed(*made.ends()[0]).arrays["x"]
    assert not made.battery() and 0 <= pixels.min() < pixels.max() <= 1


def test_operators_come_before_names():
    text = """(int64[2] image_size, float[1, 4, 4] mask, float[1, 4, 4] q) => (float[] y, float[] z) {
        y = Gather(table, image_size) s = MatMul(q, q) t = Add(s, mask) z = Softmax(t) }"""
    roles = sampler(model(text, table=normal(5, 2))).roles
    assert [role.kind for role in roles.values()] == ["index", "additive mask", "plain"]


def test_a_float_with_no_role_costs_no_feed_and_several_roles_share_one():
    assert not sampler(support.dense()).battery()
    text = """(float[1, 3, 32, 32] x, float[1] step, int64[2, 6] mask) => (float[] y, float[] z, int64[] m) {
        y = Conv(x, w) z = Sin(step) m = Neg(mask) }"""
    assert [list(feed) for feed in sampler(model(text, w=KERNEL)).battery()] == [["x", "step", "mask"], ["x"]]


@pytest.mark.parametrize(
    ("proto", "limit", "guess"),
    [
        (model(PICTURE.format("n = Identity(x)"), w=KERNEL), 100, "picture 0..255"),
        (model(SOUND.format("n = Identity(x)"), w=normal(4, 1, 9)), 100, "audio 16-bit"),
        (model("(float[2] s) => (float[] y, float[] z) { z = Sin(s) y = Relu(s) }"), 500, "late timesteps"),
        (
            model("(int64[2] s) => (float[] y, float[] z) { f = Cast<to=1>(s) z = Sin(f) y = Relu(f) }"),
            500,
            "late timesteps",
        ),
        (model("(float[9] x) => (float[] y) { d = Sub(x, k) y = Relu(d) }", k=np.float32(900)), 1, "next to 900"),
        (model("(float[9] x) => (float[] y) { d = Add(x, k) y = Relu(d) }", k=np.float32(-900)), 1, "next to 900"),
    ],
)
def test_a_rule_that_fails_at_a_usual_scale_is_caught(prepare, plant, proto, limit, guess):
    assert prepare(proto, build=False).status == "prepared"
    plant("Relu", clipped_at(limit))
    report = prepare(proto, build=False)
    assert (report.status, guess in report.verdict) == ("mismatch", True)


def test_a_rule_that_assumes_right_padding_is_caught(prepare, plant):
    text = "(int64[2, 8] mask) => (float[2, 8] y) { f = Cast<to=1>(mask) y = CumSum(f, axis) }"
    positions = np.arange(1, 9, dtype=np.float32)
    plant("CumSum", lambda node, op: op.Min(positions, op.ReduceSum(node[0], [1])))
    assert "left padding" in prepare(model(text, axis=1), build=False).verdict


def test_a_rule_that_loses_a_masks_fill_is_caught(prepare, plant):
    text = "(float[1, 6, 6] q, float[1, 6, 6] b) => (float[] y) { s = MatMul(q, q) t = Add(s, b) y = Softmax(t) }"

    def floored(node, op):
        return None if node[1].node else op.Add(node[0], op.Max(node[1], np.float32(-8)))

    plant("Add", floored)
    assert "padding" in prepare(model(text), build=False).verdict


def test_lengths_reach_zero_and_never_pass_their_axis():
    text = '(float[T, N, 3] x, int32[N] n) => (float[] h) { "", h = GRU<hidden_size=4>(x, w, r, "", n) }'
    made = sampler(model(text, w=normal(1, 12, 3), r=normal(1, 12, 4)), dim=["T=1:4:8", "N=1:8:16"])
    feeds = [made.feed(*at, guesses=guesses).arrays for at in made.affordable() for guesses in [{}, *made.battery()]]
    assert all(feed["n"].max() <= len(feed["x"]) for feed in feeds)
    assert min(feed["n"].min() for feed in feeds) == 0


def test_a_count_that_depends_on_rounding_is_caught(prepare, plant):
    def short(node, op):
        if node[1].dtype != dtypes.FLOAT:
            return None
        count = op.Ceil(op.Sub(op.Div(node[1], node[2]), np.float32(1e-4)))
        return op.Mul(op.cast(op.Range(0, op.cast(count, dtypes.INT64), 1), dtypes.FLOAT), node[2])

    text = "(float s) => (float[] y) { c = Clip(s, zero, two) y = Range(zero, c, step) }"
    plant("Range", short)
    report = prepare(model(text, zero=np.float32(0), two=np.float32(2), step=np.float32(0.1)), build=False)
    assert (report.status, "its shape is" in report.verdict) == ("mismatch", True)


def test_sizes_are_odd_unequal_both_ways_and_in_ratio_to_the_graphs_own():
    text = '(float[1, 1, H, W] x) => (float[] y) { y = Resize(x, "", "", sizes) }'
    made = sampler(model(text, sizes=[1, 1, 32, 32]), dim=["H=16:32:64", "W=16:32:64"])
    sizes = [tuple(point.values()) for _, point in [*made.affordable(), *made.awkward()]]
    assert (48, 48) in sizes and any(h % 2 and w % 2 for h, w in sizes)
    assert any(h < w for h, w in sizes) and any(h > w for h, w in sizes)
    assert all(16 <= size <= 64 for pair in sizes for size in pair)


def test_an_input_that_gives_sizes_gets_valid_ones(prepare):
    text = """(float[1, 1, 8, 8] low, float[2] hw) => (float[] y) {
        whole = Cast<to=7>(hw) sizes = Concat<axis=0>(lead, whole) y = Resize<mode="linear">(low, "", "", sizes) }"""
    made = sampler(model(text, lead=[1, 1]), target="tensorrt")
    assert made.feed(*made.ends()[0]).arrays["hw"].min() > 1


@pytest.mark.parametrize(("proto", "shape"), [(PHASE, [3]), (METRES, [3, 2])])
def test_narrowing_needs_real_inputs_and_dummies_do_not_vouch(prepare, tmp_path, proto, shape):
    name = proto.graph.input[0].name
    report = prepare(proto, build=False)
    assert report.status in ("mismatch", "blocked")
    assert any("--inputs" in text for text in [*report.notes, *(blocker.hint for blocker in report.blockers)])
    for dummy in (np.zeros(shape), np.ones(shape), normal(*shape)):
        assert prepare(proto, inputs=saved(tmp_path, **{name: dummy}), build=False).status in ("mismatch", "blocked")


def test_a_guessed_magnitude_never_overrules_real_inputs_on_narrowing(prepare, tmp_path):
    report = prepare(PHASE, inputs=saved(tmp_path, t=np.array([20.5, 900, 3100])), build=False)
    assert (report.status, [note for note in report.notes if "guess" in note]) == ("prepared", [])


def test_a_guess_still_finds_the_fault_of_an_exact_repair_beside_real_inputs(prepare, plant, tmp_path):
    plant("Relu", clipped_at(100))
    proto = model(PICTURE.format("n = Identity(x)"), w=KERNEL)
    assert prepare(proto, inputs=saved(tmp_path, x=normal(1, 3, 32, 32)), build=False).status == "mismatch"


def test_angles_in_float64_are_not_taken_for_timestamps(prepare):
    proto = model("(double[8] a) => (double[8] y) { r = Mul(a, k) y = Sin(r) }", k=np.pi / 180)
    assert prepare(proto, build=False).status == "prepared"


def test_rows_that_a_finite_fill_masks_wholly_do_not_turn_a_right_attention_away(prepare):
    text = """(float[2, 3, 4, 8] q, float[2, 3, 6, 8] k, float[2, 3, 6, 8] v, float[2, 3, 4, 6] m) => (float[] y) {
        y = Attention<is_causal=1>(q, k, v, m) }"""
    report = prepare(model(text, opset=23), build=False)
    assert report.status == "prepared" and any("left padding" in each.inputs for each in report.comparisons)
