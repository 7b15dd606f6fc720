"""Each hard model is first shown to break under a plain conversion, in arithmetic that really rounds."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests import support
from tests.support import normal
from trtready.api.prepare import run_prepare
from trtready.backends.onnxruntime import RunTimeout
from trtready.checks.compare import cosine
from trtready.checks.excuses import holding
from trtready.checks.variants import in_float32
from trtready.graph import dtypes
from trtready.graph.dtypes import HALVES
from trtready.graph.naming import assign_names
from trtready.graph.save import serialise
from trtready.graph.walk import upstream
from trtready.options import Options
from trtready.precision import reals
from trtready.precision.retype import retyped

W = {"w": normal(32, 32) / 6, "v": normal(32, 32, seed=1) / 6}
LAST = np.array([-1])


def dense(body, inputs="", **constants):
    """`body` turns h into t, between two products."""
    text = f"(float[4, 32] x{inputs}) => (float[4, 32] y) {{ [first] h = MatMul(x, w) {body} [last] y = MatMul(t, v) }}"
    return support.model(text, **W | {k: np.float32(c) if np.isscalar(c) else c for k, c in constants.items()})


NORMALISE = "[square] q = Mul(r, r) m = ReduceMean(q, last) [guard] e = Add(m, eps) s = Sqrt(e) t = Div(r, s)"
X = {"x": normal(4, 32)}
HARD = {
    "overflowing variance": (dense(f"r = Mul(h, k) {NORMALISE}", k=400, eps=1e-3, last=LAST), X),
    "huge residual stream": (
        dense(
            "[wide] o = MatMul(h, big) r = Add(h, o) t = LayerNormalization(r, one)",
            big=normal(32, 32, seed=2) * 1e4,
            one=np.ones(32, np.float32),
        ),
        X,
    ),
    "float32-minimum mask": (
        dense(
            "f = Cast <to = 1> (mask) n = Sub(one, f) b = Mul(n, low) [masked] s = Add(h, b) [softmax] t = Softmax(s)",
            ", int64[4, 32] mask",
            one=1,
            low=np.finfo(np.float32).min,
        ),
        X | {"mask": (normal(4, 32, seed=3) > 0).astype(np.int64) * np.array([[1], [1], [1], [0]])},
    ),
    "tiny epsilon": (
        dense("a = Abs(h) m = ReduceMax(a, last) [guard] e = Add(m, eps) t = Div(h, e)", eps=1e-12, last=LAST),
        {"x": X["x"] * np.float32([[1], [0], [1], [1]])},
    ),
}


@pytest.fixture
def prepare(workers, tmp_path):
    def prepare(proto, feed=None, precision="fp16", **options):
        if feed:
            np.savez(tmp_path / "real.npz", **feed)
            options["inputs"] = tmp_path / "real.npz"
        chosen = Options(output=tmp_path / "out", target="rtx", benchmark=False, precision=precision, **options)
        return run_prepare(support.write(proto), chosen, workers=workers)

    prepare.path = tmp_path / "out" / "model.onnx"
    return prepare


def really(proto, feed, plain=None):
    """Run a model with real rounding. With `plain`, first turn every node to that type."""
    model = support.folded(proto).work.model
    if plain:
        model = retyped(model, {node: plain for node in model.graph.walk() if reals(node)}, {})
    assign_names(model)
    content = serialise(in_float32(model, HALVES), Path()).content
    return support.run(onnx.load_from_string(content), feed)[0]


def kept(report):
    return {entry.node: entry.reason for entry in report.precision.kept}


def types(path):
    graph = onnx.load(path).graph
    return {info.name: info.type.tensor_type.elem_type for info in (*graph.input, *graph.value_info, *graph.output)}


@pytest.mark.parametrize("name", HARD)
def test_what_breaks_under_a_plain_conversion_comes_out_right(prepare, name):
    proto, feed = HARD[name]
    (want,) = support.run(proto, feed)
    assert not (cosine(really(proto, feed, dtypes.FLOAT16), want) or 0) > 0.9
    report = prepare(proto)
    assert (report.status, report.stage("precision").status, report.precision.inputs) == ("ready", "passed", "made-up")
    assert report.precision.half_share >= 2 / 3
    assert cosine(really(onnx.load(prepare.path), feed), want) > 0.9999
    assert cosine(support.run(prepare.path, feed)[0], want) > 0.9999


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_mask_is_made_to_fit_and_the_softmax_stays_half(prepare, precision):
    report = prepare(*HARD["float32-minimum mask"], precision)
    assert (report.status, report.precision.masks, report.precision.casts) == ("ready", 1, 3)
    assert {types(prepare.path)[name] for name in "hst"} <= HALVES


@pytest.mark.parametrize(
    ("dtype", "kind", "large"), [(dtypes.FLOAT16, np.float16, 7e4), (dtypes.BFLOAT16, ml_dtypes.bfloat16, 3.4e38)]
)
def test_the_check_really_rounds_and_overflows(dtype, kind, large):
    proto = support.model("(float[3] x, float[3] k) => (float[3] y) { a = Mul(x, k) y = Div(a, k) }")
    feed = {"x": np.float32([large / 4, 1.2345678, 3]), "k": np.float32([4, 1.7, 1e-42])}
    with np.errstate(all="ignore"):
        x, k = (feed[name].astype(kind) for name in "xk")
        np.testing.assert_array_equal(really(proto, feed, dtype), (x * k / k).astype(np.float32))
    assert np.isinf(really(proto, feed, dtype)[0])


def test_real_inputs_decide_and_leave_headroom(prepare):
    proto = dense("t = Tanh(h)")
    assert not kept(prepare(proto, X, build=False))
    report = prepare(proto, {"x": X["x"] * 5000}, build=False)
    assert (report.precision.inputs.startswith("real"), "reaches" in kept(report)["first"]) == (True, True)


def test_the_search_finds_the_nodes_that_lose_too_much(prepare):
    layers = " ".join(f"r{i + 1} = MatMul(r{i}, w)" for i in range(6))
    report = prepare(
        dense(f"[up] a = Add(h, k) [down] b = Sub(a, z) r0 = Relu(b) {layers} t = Relu(r6)", ", float[1] z", k=2000),
        X | {"z": np.float32([2000])},
    )
    assert (report.status, report.precision.half_share) == ("ready", 1)
    assert (list(kept(report)), kept(report)["up"]) == (["up", "down"], "the error was too large without it")


def test_a_tolerance_that_nothing_meets_is_a_mismatch(prepare):
    report = prepare(dense("t = Relu(h)"), None, None, io_precision="fp16", rtol=0, atol=1e-9)
    assert (report.status, report.stage("precision").status) == ("mismatch", "failed")


def test_a_check_that_shows_nothing_blocks(prepare):
    proto = dense("a = Abs(h) n = Neg(a) t = Relu(n)")
    assert "--inputs" in prepare(proto, build=False).blockers[0].hint
    waived = prepare(proto, build=False, verify=False)
    assert (waived.status, waived.stage("precision").status, waived.precision.half_share) == ("prepared", "skipped", 1)


def test_the_user_keeps_nodes_by_name_or_operator(prepare):
    report = prepare(dense("t = Tanh(h)"), keep_fp32=["la*", "Tanh", "Absent"], build=False)
    assert (report.precision.half_share, len(kept(report))) == (0.5, 2)
    assert "--keep-fp32 Absent matches no node's name or operator." in report.notes


def test_sizes_scales_and_coordinates_are_never_narrowed(prepare):
    text = """(float[1, 2, H, 8] x, float[1, 3, 3, 2] shift) => (float[1, 2, 3, 3] y, float[1, 2, A, B] boxes) {
        c = Conv(x, w)
        big = Resize(c, , scales)
        d = Conv(big, w)
        size = Shape <start = 2, end = 3> (x) real = Cast <to = 1> (size) step = Reciprocal(real)
        grid = Mul(shift, step)
        y = GridSample(d, grid)
        unit = Sigmoid(d) boxes = Mul(unit, pixels) }"""
    proto = support.model(text, w=normal(2, 2, 1, 1), scales=np.float32([1, 1, 2, 2]), pixels=np.float32(640))
    report = prepare(proto, dim="H=4:8:5000")
    found = types(prepare.path)
    assert (report.status, found["c"], found["big"], found["d"]) == ("ready", *[dtypes.FLOAT16] * 3)
    assert {found[name] for name in ("real", "step", "grid")} == {dtypes.FLOAT}
    assert any(reason == "it may compute box coordinates" for reason in kept(report).values())


LOOPING = """(float[4, 32] x, bool c) => (float[4, 32] y) <int64 n = {3}, bool go = {1}> {
    y = Loop(n, go, x) <body = step (int64 i, bool on, float[4, 32] a) => (bool more, float[4, 32] b) {
        more = Identity(on)
        [inner] h = MatMul(a, w)
        b = If(c) <then_branch = t () => (float[4, 32] p) { [huge] m = MatMul(h, big) p = Softsign(m) },
                   else_branch = e () => (float[4, 32] q) { [plain] o = MatMul(x, v) q = Add(o, h) }> }> }"""


def test_loops_and_branches_are_measured_and_converted(prepare, tmp_path):
    proto = support.model(LOOPING, **W, big=W["v"] * 3e4)
    np.savez(tmp_path / "other.npz", **X, c=np.array(False))
    np.savez(tmp_path / "taken.npz", **X, c=np.array(True))
    report = prepare(proto, inputs=[tmp_path / "other.npz", tmp_path / "taken.npz"], rtol=1, atol=1)
    assert (report.status, "reaches" in kept(report)["huge"]) == ("ready", True)
    assert kept(report).keys().isdisjoint({"inner", "plain"})


def test_a_node_that_the_builder_refuses_in_half_goes_back_to_float32(prepare):
    text = """(float[4, 32] h, float[3, 4, 32] x) => (float[4, 32] y) {
        first = MatMul(h, v)
        y = Scan(first, x) <num_scan_inputs = 1, body = b (float[4, 32] p, float[4, 32] r) => (float[4, 32] q) {
            m = MatMul(p, w) [sum] q = Add(m, r) }> }"""
    report = prepare(support.model(text, **W))
    assert (report.status, kept(report)["sum"]) == ("ready", "TensorRT failed on it in half precision")


def test_a_branch_that_never_ran_is_left_alone(prepare):
    report = prepare(support.model(LOOPING, **W, big=W["v"]), X | {"c": np.array(False)}, build=False)
    assert ("never" in kept(report)["huge"], "plain" in kept(report)) == (True, False)


@pytest.mark.parametrize(
    ("precision", "io", "inside", "boundary"),
    [
        ("fp32", None, dtypes.FLOAT, dtypes.FLOAT16),
        ("bf16", "fp32", dtypes.BFLOAT16, dtypes.FLOAT),
        (None, "fp32", dtypes.FLOAT16, dtypes.FLOAT),
        ("bf16", "bf16", dtypes.BFLOAT16, dtypes.BFLOAT16),
    ],
)
def test_a_half_model_changes_type_inside_and_at_the_boundary(prepare, precision, io, inside, boundary):
    text = "(float16[4, 32] x) => (float16[4, 32] y) { h = MatMul(x, w) y = Tanh(h) }"
    report = prepare(support.model(text, w=W["w"].astype(np.float16)), None, precision, io_precision=io)
    found = types(prepare.path)
    assert (report.status, found["h"], found["x"], found["y"]) == ("ready", inside, boundary, boundary)
    assert report.inputs[0].original_type == ("float16" if io else None)


def test_each_input_may_have_a_culprit_of_its_own(prepare):
    body = "[up] a = Add(h, z) [down] b = Sub(a, z2) m = MatMul(b, w) [up2] c = Add(m, u) [down2] t = Sub(c, u2)"
    proto = dense(body, ", float[1] z, float[1] z2, float[1] u, float[1] u2")
    large, small = np.float32([2000]), np.float32([0.5])
    feeds = [X | {"z": one, "z2": one, "u": other, "u2": other} for one, other in ((large, small), (small, large))]
    report = prepare(proto, inputs=feeds, build=False)
    assert (report.status, report.precision.half_share) == ("prepared", 1)
    assert list(kept(report)) == ["up", "down", "up2", "down2"]


@pytest.mark.parametrize(
    ("others", "ending"),
    [
        (", int64[4, 1] i", "y = Sub(c, big) i = ArgMax<axis=1>(c)"),
        ("", "t = Sub(c, big) g = Greater(c, big) y = Where(g, t, zero)"),
        ("", "top, at = TopK(c, all) y = Sub(top, big)"),
        ("", "top, at = TopK(c, all) again, at2 = TopK(top, all) y = Sub(again, big)"),
        ("", "y = Mod<fmod=1>(c, seven)"),
        ("", "y = Mod<fmod=1>(huge, c)"),
    ],
)
def test_a_decision_does_not_excuse_an_error_that_is_amplified_beside_or_after_it(prepare, others, ending):
    text = f"(float[4, 32] x) => (float[4, 32] y{others}) {{ h = MatMul(x, w) a = Add(h, big) c = MatMul(a, eye) {ending} }}"
    numbers = {"big": np.float32(500), "zero": np.float32(0), "seven": np.float32(7), "all": np.array([32])}
    proto = support.model(text, w=W["w"], eye=np.eye(32, dtype=np.float32), huge=np.float32(1e5), **numbers)
    report = prepare(proto, X, build=False)
    errors = [c.outputs[0] for c in report.comparisons if c.stage == "precision"]
    assert (report.status, max(error.outside for error in errors) < 0.02) == ("prepared", True)


def test_a_rounding_hides_no_error_of_several_steps(prepare):
    text = """(float[64, 32] x) => (float[64, 32] y) {
        h = MatMul(x, w) a = Add(h, big) c = MatMul(a, eye) whole = Floor(c) y = Sub(whole, big) }"""
    proto = support.model(text, w=W["w"], eye=np.eye(32, dtype=np.float32), big=np.float32(5000))
    report = prepare(proto, {"x": normal(64, 32)}, build=False)
    assert (report.status, report.precision.max_abs <= 1) == ("prepared", True)


def test_labels_that_mostly_change_are_no_near_ties(prepare):
    text = """(float[256, 32] x) => (int64[256, 1] y) {
        h = MatMul(x, w) a = Add(h, big) c = MatMul(a, eye) y = ArgMax<axis=1>(c) }"""
    proto = support.model(text, w=W["w"], eye=np.eye(32, dtype=np.float32), big=np.float32(5000))
    report = prepare(proto, {"x": normal(256, 32)}, build=False)
    assert (report.status, report.comparisons[-1].outputs[0].outside < 0.02) == ("prepared", True)


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [
        ("int64[8, 1] y, float[8, 32] s", "y = ArgMax<axis=1>(s)"),
        ("float[8, 1, 32] y", "best = ArgMax<axis=1>(s) y = Gather(v, best)"),
    ],
)
def test_a_few_near_ties_do_not_cost_the_half_precision(prepare, outputs, ending):
    feed = {"x": normal(8, 32)}
    feed["x"][:2, :2] = 9, 9.001
    text = f"(float[8, 32] x) => ({outputs}) {{ s = MatMul(x, eye) {ending} }}"
    report = prepare(support.model(text, eye=np.eye(32, dtype=np.float32), v=W["v"]), feed, build=False)
    assert (report.precision.half_share, "near tie" in report.comparisons[-1].outputs[0].note) == (1, True)


def test_the_search_mends_the_scores_of_the_first_of_two_decisions(prepare):
    text = """(float[4, 32] x, float[1] z) => (float[4, 32] y) {
        h = MatMul(x, w) [up] a = Add(h, k) [down] s = Sub(a, z) g = Greater(s, zero) m = Where(g, x, zero)
        t = MatMul(m, v) g2 = Greater(t, zero) y = Where(g2, x, zero) }"""
    proto = support.model(text, **W, k=np.float32(2000), zero=np.float32(0))
    report = prepare(proto, X | {"z": np.float32([2000])}, build=False)
    assert (report.status, report.precision.half_share, {"up", "down"} <= kept(report).keys()) == ("prepared", 1, True)


def test_no_held_output_is_computed_from_its_own_stand_in(prepare, monkeypatch):
    real, circular = holding.Piece.holding, []

    def watched(piece, model):
        part = real(piece, model)
        for name, value in zip(part.model.output_names, part.model.graph.outputs, strict=True):
            circular.append(any(operand.name == holding.HELD + name for node in upstream([value]) for operand in node))
        return part

    monkeypatch.setattr(holding.Piece, "holding", watched)
    text = """(float[4000, 32] x) => (float[4000, 32] y, float[4000, 32] r) {
        h = MatMul(x, w) r = Sign(h) g = Greater(r, zero) y = Where(g, h, x) }"""
    assert prepare(support.model(text, w=W["w"], zero=np.float32(0)), build=False).status == "prepared"
    assert circular and not any(circular)


def test_a_guard_that_tips_does_not_cost_the_half_precision(prepare):
    text = """(float[4000, 32] x) => (float[4000, 32] y) {
        h = MatMul(x, w) g = Greater(h, zero) r = Sqrt(h) s = Add(r, one) y = Where(g, s, zero) }"""
    report = prepare(support.model(text, w=W["w"], zero=np.float32(0), one=np.float32(1)), build=False)
    assert (report.status, report.precision.half_share) == ("prepared", 1)


def test_a_loop_with_a_threshold_that_may_hide_an_error_is_a_gap(prepare):
    text = """(float[4, 32] x) => (float[4, 32] y) { h = MatMul(x, w) a = Add(h, big) c = MatMul(a, eye)
        y = Loop(two, yes, x) <body = b (int64 i, bool go, float[4, 32] p) => (bool on, float[4, 32] q) {
            on = Identity(go) t = Sub(c, big) g = Greater(t, p) q = Where(g, t, p) }> }"""
    numbers = {"big": np.float32(500), "two": np.array(1000), "yes": np.array(True)}
    report = prepare(support.model(text, w=W["w"], eye=np.eye(32, dtype=np.float32), **numbers), X, build=False)
    assert "before and after a loop" in report.verdict


def test_a_selection_that_is_empty_only_in_float32_is_mended(prepare):
    text = "(float[4, 32] x) => (int64[2, k] i, float[4, 32] y) { g = GreaterOrEqual(x, h) i = NonZero(g) y = MatMul(x, w) }"
    feeds = [{"x": np.minimum(X["x"], np.float32(0.49999))}, X]
    report = prepare(support.model(text, w=W["w"], h=np.float32(0.5)), inputs=feeds, build=False)
    assert (report.status, report.precision.half_share) == ("prepared", 1)


def test_a_trial_that_takes_too_long_blocks(prepare, monkeypatch):
    def too_slow(*_):
        raise RunTimeout("no answer in 1 s")

    monkeypatch.setattr("trtready.precision.screen._run", too_slow)
    proto = dense("a = Add(h, k) t = Sub(a, z)", ", float[1] z", k=2000)
    report = prepare(proto, X | {"z": np.float32([2000])}, build=False)
    assert (report.status, "no answer" in report.blockers[0].reason) == ("blocked", True)


def test_a_part_is_converted_as_the_whole_is():
    model = support.prepared(dense("t = Tanh(h)")).work.model
    assign_names(model)
    halves = dict.fromkeys(model.graph.nodes, dtypes.FLOAT16)
    for name, ops, dtype in (
        ("t", "Cast MatMul Tanh", dtypes.FLOAT16),
        ("y", "Cast MatMul Tanh MatMul Cast", dtypes.FLOAT),
    ):
        part = retyped(model, halves, {}, only=[name]).graph
        assert ([node.op for node in part.nodes], part.outputs[0].dtype) == (ops.split(), dtype)


def test_the_conversion_is_checked_on_inputs_that_it_has_not_seen(prepare):
    report = prepare(dense("t = Tanh(h)"), build=False)
    measured = {comparison.inputs for comparison in report.comparisons if comparison.stage == "repair_check"}
    assert {comparison.inputs for comparison in report.comparisons if comparison.stage == "precision"} > measured


@pytest.mark.parametrize(
    ("ending", "constants"),
    [
        ("hit = Greater(s, limit) y = Cast<to=1>(hit)", {"limit": np.float32(0.3)}),
        ("best = ArgMax<axis=1>(s) y = Cast<to=1>(best)", {}),
        ("top, at = TopK<axis=0>(s, k) y = GatherElements(h, at)", {"k": np.array([300])}),
    ],
)
def test_a_decision_at_the_end_does_not_cost_the_half_precision(prepare, ending, constants):
    text = f"(float[4000, 32] x) => (float[] y) {{ h = MatMul(x, w) t = Tanh(h) s = MatMul(t, v) {ending} }}"
    report = prepare(support.model(text, **W, **constants), build=False)
    assert (report.status, report.precision.half_share) == ("prepared", 1)
    assert any("near tie" in error.note for comparison in report.comparisons for error in comparison.outputs)


def test_a_decision_does_not_hide_scores_that_half_precision_ruins(prepare):
    text = """(float[400, 32] x, float[1] z) => (bool[400, 32] y) {
        h = MatMul(x, w) [up] a = Add(h, k) [down] b = Sub(a, z) s = MatMul(b, v) y = Greater(s, zero) }"""
    proto = support.model(text, **W, k=np.float32(2000), zero=np.float32(0))
    report = prepare(proto, {"x": normal(400, 32), "z": np.float32([2000])}, build=False)
    assert (report.status, list(kept(report))) == ("prepared", ["up", "down"])


def test_boxes_do_not_hide_the_scores_beside_them(prepare):
    text = """(float[300, 32] x) => (float[300, 5] y) {
        raw = MatMul(x, for_boxes) unit = Sigmoid(raw) boxes = Mul(unit, side)
        [lifted] h = Gemm(x, w, offset) logit = Gemm(h, for_score, back) score = Sigmoid(logit)
        y = Concat<axis=1>(boxes, score) }"""
    offset, for_score = np.full(32, 600, np.float32), normal(32, 1)
    weights = {"for_boxes": normal(32, 4), "for_score": for_score, "offset": offset, "back": -(offset @ for_score)}
    proto, feed = support.model(text, **W, **weights, side=np.float32(640)), {"x": normal(300, 32)}
    assert prepare(proto, feed, build=False).status == "prepared"
    scores = really(onnx.load(prepare.path), feed)[:, -1]
    np.testing.assert_allclose(scores, support.run(proto, feed)[0][:, -1], atol=0.02)
