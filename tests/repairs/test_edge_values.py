"""Repairs at the values and sizes that ordinary inputs do not reach. ONNX Runtime on the original gives the answers."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.repairs.forms import MICROSOFT, check
from tests.support import assert_left_alone, assert_repairs, assert_same, build_faults, model, normal, prepared, run

ML = {"ai.onnx.ml": 3}
WIDE = [2**31 + 5, 3, -(2**31) - 5, 2**32 + 1, 2**32 + 2**31, -7, 2**33 - 1, 2**33 - 2**31 - 1]


def assert_agrees(proto, feeds, **options):
    result = prepared(proto, **options)
    assert not result.work.blockers
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    original, repaired = (onnxruntime.InferenceSession(s, settings) for s in (proto.SerializeToString(), result.path))
    for feed in feeds:
        assert_same(repaired.run(None, feed), original.run(None, feed), atol=1e-4)
    return result


def prelus(*widths):
    inputs = ", ".join(f"float[1,3,3,{width}] x{i}" for i, width in enumerate(widths))
    outputs = ", ".join(f"float[1,3,3,{width}] y{i}" for i, width in enumerate(widths))
    body = " ".join(f"c{i} = Conv(x{i}, w) y{i} = PRelu(c{i}, s)" for i in range(len(widths)))
    return model(f"({inputs}) => ({outputs}) {{ {body} }}", 9, s=normal(3), w=np.eye(3, dtype="f")[..., None, None])


def test_slopes_that_run_move_only_on_evidence_of_the_exporter():
    assert not assert_left_alone("channel_slope", prelus(3)).work.overrules_original
    assert_left_alone("channel_slope", prelus("w"))
    assert "channel_slope" in prepared(prelus("w"), dim=["w=4:8:16"]).rules
    feed = {"x0": normal(1, 3, 3, 3), "x1": normal(1, 3, 3, 5)}
    wanted = [np.where(x < 0, x * normal(3)[:, None, None], x) for x in feed.values()]
    assert_same(prepared(prelus(3, 5)).run(feed), wanted)


@pytest.mark.parametrize("opset", [7, 11])
@pytest.mark.parametrize("read", ["", ", float[3] a, float[3] b", ", float[3] c, float[3] d"])
def test_an_old_batch_normalization_with_five_outputs_trains(opset, read):
    text = f"(float[n,3,2] x) => (float[n,3,2] y{read}) {{ y, a, b, c, d = BatchNormalization(x, s, s, m, v) }}"
    proto = model(text, opset, s=normal(3), m=normal(3, seed=1), v=np.float32([1, 2, 3]))
    assert_agrees(proto, [{"x": normal(4, 3, 2)}])


def test_an_old_batch_normalization_that_says_is_test_does_not_train():
    text = "(float[n,3,2] x) => (float[n,3,2] y) { y, a, b, c, d = BatchNormalization<is_test=1>(x, s, s, s, s) }"
    assert_left_alone("training_mode", model(text, 6, s=np.ones(3, "f")))


def test_an_old_nearest_resize_with_computed_scales_rounds_by_their_size():
    text = """(float[1,1,h,w] x) => (float[1,1,?,?] y) { s = Shape(x) f = Cast<to=1>(s) q = Div(t, f)
        y = Resize<mode="nearest">(x, q) }"""
    feeds = [{"x": normal(1, 1, h, w)} for h, w in itertools.product((5, 16, 24, 37), repeat=2)]
    result = assert_agrees(model(text, 10, t=np.float32([1, 1, 16, 16])), feeds, dim=["h=5:16:37", "w=5:16:37"])
    assert not build_faults(result.path, result.profiles)


COORDINATES = "align_corners asymmetric half_pixel half_pixel_symmetric pytorch_half_pixel tf_crop_and_resize"


@pytest.mark.parametrize("coordinates", [*COORDINATES.split(), "tf_half_pixel_for_nn"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_resize_at_every_size(coordinates, rounding):
    call = f'Resize<coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}", axes=[1]>'
    region, rows = np.float32([0.1, 0.9]), [np.arange(n, dtype=np.int32)[None] for n in range(4, 100)]
    by_scale = model(f"(int32[1,n] x, float[1] s) => (int32[1,?] y) {{ y = {call}(x, r, s) }}", r=region)
    cases = [(x, s) for x in rows for s in (0.3, 0.6, 0.75, 1.1, 1.2, 2.5)]
    if (coordinates, rounding) == ("half_pixel_symmetric", "round_prefer_floor"):
        # One position is within 1e-14 of the middle between 7 and 8, and may take either. The others must agree.
        tied = {"x": np.arange(66)[None], "s": np.float32([0.6])}
        (got,), (wanted,) = prepared(by_scale).run(tied)[0], run(by_scale, tied)[0]
        assert got[4] in (7, 8) and np.array_equal(np.delete(got, 4), np.delete(wanted, 4))
        cases = [(x, s) for x, s in cases if (x.size, s) != (66, 0.6)]
    assert_agrees(by_scale, [{"x": x, "s": np.float32([s])} for x, s in cases])
    by_size = model(f"(int32[1,n] x) => (int32[1,7] y) {{ y = {call}(x, r, , s) }}", r=region, s=[7])
    assert_agrees(by_size, [{"x": x} for x in rows])


def test_tensorflows_nearest_resize_to_given_sizes_builds():
    call = 'Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, , , s)'
    check("unusual_resize", model(f"(float[1,1,1,m] x) => (float[1,1,1,24] y) {{ y = {call} }}", s=[1, 1, 1, 24]))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("form", ['"half_pixel_symmetric"', '"tf_crop_and_resize"', '"half_pixel", antialias=1'])
def test_interpolation_along_an_axis_that_keeps_its_size(mode, form):
    call = f'Resize<mode="{mode}", coordinate_transformation_mode={form}>(x, r, s)'
    region = np.float32([0, 0, 0.1, 0.2, 1, 1, 0.9, 0.7])
    proto = model(f"(float[1,1,6,7] x, float[4] s) => (float[?,?,?,?] y) {{ y = {call} }}", r=region)
    scales = itertools.product((1, 1.1, 0.7, 2), repeat=2)
    assert_agrees(proto, [{"x": normal(1, 1, 6, 7), "s": np.float32([1, 1, *pair])} for pair in scales])


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_an_inverse_does_not_need_its_determinant_to_fit(scale):
    proto = model("(float[1,12,12] x) => (float[1,12,12] y) { y = com.microsoft.Inverse(x) }", domains=MICROSOFT)
    x = (np.eye(12, dtype="f") + normal(1, 12, 12) / 10) * np.float32(scale)
    result = prepared(proto)
    assert_same([result.run({"x": x})[0] * scale], [np.linalg.inv(x) * scale])
    assert np.isnan(result.run({"x": np.ones_like(x)})[0]).all()


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("layer", "gates", "extra"), [("RNN", 1, ""), ("GRU", 3, ""), ("LSTM", 4, ", clip=2.0")])
def test_a_row_of_length_0_ends_in_a_zero_state(direction, layer, gates, extra):
    count, cell = 1 + (direction == "bidirectional"), layer == "LSTM"
    call = f'{layer}<hidden_size=2, direction="{direction}"{extra}>(x, w, r, , lengths, s{", s" * cell})'
    inputs = f"float[4,3,2] x, int32[3] lengths, float[{count},3,2] s"
    text = f"({inputs}) => (float y, float h{', float c' * cell}) {{ y, h{', c' * cell} = {call} }}"
    weights = {"w": normal(count, 2 * gates, 2), "r": normal(count, 2 * gates, 2, seed=1)}
    check("empty_sequence", model(text, **weights), lengths=[4, 0, 2])


def test_a_layer_that_starts_at_zero_needs_no_mask():
    text = "(float[4,3,2] x, int32[3] lengths) => (float y, float h) { y, h = RNN<hidden_size=2>(x, w, w, , lengths) }"
    assert_left_alone("empty_sequence", model(text, w=normal(1, 2, 2)))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("Max(a, low)", lambda t: np.maximum(t, 4)),
        ("Min(a, low)", lambda t: np.minimum(t, 4)),
        ("Clip(a, low, high)", lambda t: t.clip(4, 2**32 + 9)),
        ("ReduceMax<keepdims=0>(a, axes)", lambda t: t.max(1)),
        ("ReduceMin(a, axes)", lambda t: t.min(1, keepdims=True)),
    ],
)
def test_wide_integers_keep_their_order(call, expected):
    text = f"(int64[n,m] t) => (int64 y) {{ a = Cast<to=11>(t) r = {call} y = Cast<to=7>(r) }}"
    proto, t = model(text, low=4.0, high=2.0**32 + 9, axes=[1]), np.tile(np.reshape(WIDE, (4, 2)), 8)
    result = prepared(proto, [{"t": t}])
    assert "wide_integer_order" in result.rules
    assert_same(result.run({"t": t}), [expected(t)])
    assert not build_faults(result.path, result.profiles)


def test_a_scatter_orders_wide_integers():
    text = '(int64[8] x, int64[8] u) => (int64[8] y) { y = ScatterElements<reduction="max">(x, places, u) }'
    feed = {"x": np.full(8, 4), "u": np.array(WIDE)}
    assert_repairs("wide_integer_order", model(text, places=np.arange(8) // 2), feed)


def test_sizes_keep_their_min_and_max():
    text = "(float[1,1,n] x) => (float y) { y = MaxPool<kernel_shape=[2], dilations=[2]>(x) }"
    assert "unusual_pooling" in assert_left_alone("wide_integer_order", model(text)).rules


def stump(name, prefix, ids, weights, outputs, **attributes):
    """One split at 0. The first half of the votes belong to the left leaf."""
    half = len(ids) // 2
    attributes = {key: content for key, content in attributes.items() if content != []}
    attributes |= {f"{prefix}_ids": ids, f"{prefix}_weights": weights, f"{prefix}_treeids": [0] * len(ids)}
    attributes |= {f"{prefix}_nodeids": [1] * half + [2] * half, "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"]}
    attributes |= {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0] * 3}
    attributes |= {"nodes_values": [0.0] * 3, "nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]}
    proto = model(f"(float[n,1] x) => ({outputs}) {{ }}", 21, ML)
    results = [output.name for output in proto.graph.output]
    proto.graph.node.append(onnx.helper.make_node(name, ["x"], results, domain="ai.onnx.ml", **attributes))
    return proto


TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
BOTH_SIDES = [{"x": np.float32([[-1], [1]])}]


@pytest.mark.parametrize(
    ("ids", "weights", "labels"),
    [
        *(([one, one], weights, [5, 8]) for one in (0, 1) for weights in ([0.2, 0.7], [-0.2, 0.3])),
        ([0, 1, 0, 1], [0.7, 0.2, 0.1, 0.4], [5, 8]),
        ([0, 1, 0, 1], [0.1, -0.2, 0.6, 0.0], [5, 8]),
        ([0, 1], [0.7, 0.2], [5, 8]),
        ([0, 1, 1, 1], [0.7, 0.2, 0.1, -0.3], [5, 8]),
        ([2, 1], [-0.2, -0.3], [5, 8, 9]),
    ],
)
def test_classifiers_give_onnx_runtimes_labels_and_scores(ids, weights, labels):
    bases = ([], [0.01], [0.01, 0.03]) if len(labels) == 2 else ([], [0.0, 0.1, -0.1])
    for transform, base in itertools.product(TRANSFORMS, bases):
        options = {"classlabels_int64s": labels, "post_transform": transform, "base_values": base}
        proto = stump("TreeEnsembleClassifier", "class", ids, weights, "int64[n] label, float[n,?] y", **options)
        if ids == [0, 1] and len(base) == 1:  # ONNX Runtime leaves a score unwritten.
            assert "no runtime defines" in prepared(proto).work.blockers[0].reason
        else:
            assert_agrees(proto, BOTH_SIDES)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 2])
def test_regressors_transform_as_onnx_runtime_does(transform, targets):
    ids, weights = [*range(targets)] * 2, [0.2, -0.7, 0.4, 0.1][: 2 * targets]
    options = {"n_targets": targets, "post_transform": transform}
    assert_agrees(stump("TreeEnsembleRegressor", "target", ids, weights, "float[n,?] y", **options), BOTH_SIDES)
    call = f'LinearRegressor<coefficients={weights[:targets]}, targets={targets}, post_transform="{transform}">'
    assert_agrees(model(f"(float[n,1] x) => (float[n,?] y) {{ y = ai.onnx.ml.{call}(x) }}", 21, ML), BOTH_SIDES)


def test_the_first_of_equal_keys_counts():
    call = "ai.onnx.ml.LabelEncoder<keys_int64s=[2, 1, 2], values_int64s=[7, 8, 9]>(x)"
    assert_agrees(model(f"(int64[n] x) => (int64[n] y) {{ y = {call} }}", 21, ML), [{"x": np.array([1, 2, 3])}])


def sort_of_dynamic_length(largest=1, most=5000):
    body = f"n = Shape<start=1>(x) k = Min(n, most) y, i = TopK<largest={largest}>(x, k)"
    return model(f"(float[2,samples] x) => (float[2,?] y, int64[2,?] i) {{ {body} }}", most=[most])


@pytest.mark.parametrize("largest", [0, 1])
def test_a_dynamic_top_k_past_the_limit_is_repaired(largest):
    proto = sort_of_dynamic_length(largest)
    feeds = [{"x": np.where(normal(2, n) > 2, -np.inf, normal(2, n).round(1))} for n in (1, 3840, 4500, 6000)]
    result = assert_agrees(proto, feeds, dim=["samples=1:4000:6000"])
    assert all(node[1].ints[0] <= 3840 for node in result.work.model.graph.nodes if node.op == "TopK")
    assert not build_faults(result.path, result.profiles)


def test_a_dynamic_top_k_blocks_only_if_its_profile_passes_the_limit():
    proto = sort_of_dynamic_length(most=10**9)
    assert not assert_left_alone("long_top_k", proto, dim=["samples=1:100:3840"]).work.blockers
    (blocker,) = prepared(proto).work.blockers
    assert "3840" in blocker.reason and "--dim" in blocker.hint


@pytest.mark.parametrize(("classes", "boxes", "kept"), [(1, 5000, True), (1, 5001, False), (3, 2000, False)])
def test_classic_suppression_is_kept_only_within_its_limit(classes, boxes, kept):
    text = f"""(float[1,{boxes},4] boxes, float[1,{classes},{boxes}] scores) => (int64[?,3] y) {{
        y = NonMaxSuppression(boxes, scores, most, overlap) }}"""
    proto = model(text, most=[5], overlap=np.float32([0.5]))
    feed = {"boxes": normal(1, boxes, 4), "scores": normal(1, classes, boxes)}
    result = prepared(proto, target="tensorrt")
    assert ("NonMaxSuppression" in result.ops) == kept
    assert kept or "too_many_candidates" in result.rules
    assert not result.work.blockers
    assert_same(result.run(feed), run(proto, feed))


def in_float64(dtype, body, c):
    text = f"({dtype}[n,2] x) => (float y) {{ a = Cast<to=11>(x) {body} y = Cast<to=1>(r) }}"
    return model(text, c=np.float64(c), d=np.float64([2e4, 3e4]))


VARIANCE = "s = Mul(a, a) p = ReduceMean(s) m = ReduceMean(a) q = Mul(m, m) r = Sub(p, q)"


@pytest.mark.parametrize(
    ("dtype", "body", "c"),
    [
        ("double", "r = Sub(a, c)", [5411932, 448251]),
        ("double", "p = Sub(a, c) r = Mul(p, d)", 48.85),
        ("double", "p = Mul(a, c) r = Sin(p)", 2 * np.pi / 3600),
        ("double", "p = Mul(a, c) q = Add(p, c) r = Cos(q)", 2 * np.pi / 60),
        ("double", "p = Div(a, c) r = Floor(p)", 86400),
        ("double", "p = Floor(a) r = Sub(a, p)", 0),
        ("int64", "p = Mul(a, c) r = Sin(p)", 0.0123),
        ("int64", "r = Mod<fmod=1>(a, c)", 0.3),
        ("double", VARIANCE, 0),
        ("float", VARIANCE, 0),
    ],
)
def test_float64_that_needs_every_digit_needs_real_inputs(dtype, body, c):
    (blocker, *_) = prepared(in_float64(dtype, body, c)).work.blockers
    assert "--inputs" in blocker.hint


@pytest.mark.parametrize(
    ("dtype", "body", "c"),
    [
        ("double", "p = Sub(a, c) r = Div(p, d)", [5e4, 1e5]),
        ("double", "r = Sub(a, c)", 273.15),
        ("double", "p = Mul(a, c) r = Sin(p)", np.pi / 180),
        ("double", "p = Mul(a, c) r = Round(p)", 100),
        ("int64", "p = Mul(a, c) r = Sin(p)", [1, 0.01]),
        ("float", "p = Sub(a, c) r = Sin(p)", 5e6),
    ],
)
def test_ordinary_float64_is_narrowed(dtype, body, c):
    assert not prepared(in_float64(dtype, body, c)).work.blockers


def foreign(call, dtype="float", **weights):
    text = f"({dtype}[n,2,m,5] x) => (float y) {{ y = {call} }}"
    constants = {"one": [1], "none": np.zeros(0, np.int64), "zero": 0, "six": 6, "two": [2], "pair": [1, 2]}
    return model(text, 17, {"aten": 1, "mmdeploy": 1, "mmcv": 1}, **constants, **weights)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("aten.roll(x, one, none)", lambda x: np.roll(x, 1)),
        ("aten.roll(x, two)", lambda x: np.roll(x, 2)),
        ("aten.index_select(x, one, zero)", lambda x: x[:, :1]),
        ("aten.adaptive_avg_pool2d(x, one)", lambda x: x.mean((2, 3), keepdims=True)),
    ],
)
def test_aten_defaults(call, expected):
    check("aten_fallback", foreign(call), expected)


def test_aten_promotes_integers():
    x = np.full((1, 2, 1, 5), 200, np.uint8)
    for call, expected in [
        ("aten.cumsum(x, one)", x.cumsum(1, dtype=np.float32)),
        ("aten.cumsum(x, one, six)", x.cumsum(1, dtype=np.float32)),
        ("aten.atan2(x, x)", np.full(x.shape, np.pi / 4)),
    ]:
        assert_same(prepared(foreign(call, "uint8")).run({"x": x}), [expected])


def test_atan2_of_zeros_and_infinities():
    y, x = np.float32([*itertools.product((0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan), repeat=2)]).T
    proto = model("(float[n] a, float[n] b) => (float[n] y) { y = aten.atan2(a, b) }", domains={"aten": 1})
    assert_same(prepared(proto).run({"a": y, "b": x}), [np.arctan2(y, x)])


def test_the_bicubic_plugin_samples_by_the_ratio_of_sizes():
    x = normal(1, 2, 3, 5)
    plugin = foreign("mmdeploy.TRTBicubicInterpolate<scale_factor=[1.5, 1.5]>(x)")
    wanted = run(foreign('Resize<mode="cubic">(x, , , sizes)', sizes=[1, 2, 4, 7]), {"x": x})
    assert_same(prepared(plugin).run({"x": x}), wanted)


@pytest.mark.parametrize(
    "call",
    [
        "aten.roll(x, pair, one)",
        "aten.adaptive_avg_pool1d(x, pair)",
        "mmcv.MMCVRoiAlign<aligned_height=2, aligned_width=2>(x, rois)",
        "mmcv.NonMaxSuppression<dist_threshold=0.5>(boxes, scores)",
        "mmcv.NonMaxSuppression<iou_threshold=0.5, score_threshold=0.5>(boxes, scores)",
    ],
)
def test_a_foreign_node_in_an_unknown_form_blocks(call):
    (blocker,) = prepared(foreign(call, rois=normal(2, 5), boxes=normal(3, 4), scores=normal(3))).work.blockers
    assert "Not repaired" in blocker.reason
