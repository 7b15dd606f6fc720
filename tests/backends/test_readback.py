import itertools
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from trtready.backends.tensorrt.readback.network import Layer, Network, Tensor, Unreadable
from trtready.backends.tensorrt.readback.translate import write_model
from trtready.report.findings import ShapeRange

FUZZER = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "fuzz_parser.py"))
MISREAD_SOMETIMES = {
    *("MaxPool", "AveragePool", "LpPool", "GlobalLpPool", "ConvTranspose", "Pad", "Slice", "Squeeze", "Clip", "LRN"),
    *("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "RNN", "GRU", "LSTM", "GroupNormalization", "Resize"),
}
X = np.random.default_rng(0).normal(size=(2, 4, 6, 6)).astype(np.float32)


def run(path, feed):
    return FUZZER["on_runtime"](path, feed)


def read_back(builder, model):
    assert not builder.parse(model).faults
    builder.read_back(model.with_name("parsed.onnx"))
    return model.with_name("parsed.onnx")


def agrees(builder, model, feed):
    return FUZZER["agree"](run(read_back(builder, model), feed), run(model, feed))


def image(body):
    return f"g (float[N, 4, H, W] x) => (float[] y) {{ {body} }}"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", sorted(FUZZER["OPERATORS"].keys() - MISREAD_SOMETIMES))
def test_random_attributes_raise_no_false_alarm(builder, tmp_path, op):
    verdicts = set()
    for turn in range(12):
        FUZZER["random"].seed(f"0 {op} {turn}")
        model, feed = FUZZER["random_model"](op)
        onnx.save(model, tmp_path / "model.onnx")
        verdicts.add(FUZZER["verdict"](builder, tmp_path, feed))
    assert verdicts - {"refused"} == {"agrees"}


def ints(name, values):
    return f"{name} = Constant <value_ints = {values}> ()"


@pytest.mark.parametrize(
    ("misread", "near_miss"),
    [
        ("y = Trilu(x)", "y = Trilu <upper = 1> (x)"),
        ("y = GlobalLpPool <p = 3> (x)", "y = GlobalLpPool <p = 2> (x)"),
        (
            "y = MaxPool <kernel_shape = [1, 1], strides = [3, 3], ceil_mode = 1> (x)",
            "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)",
        ),
        (
            "y = AveragePool <kernel_shape = [2, 2], strides = [3, 3], ceil_mode = 1, pads = [0, 0, 1, 1]> (x)",
            "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, pads = [1, 1, 1, 1]> (x)",
        ),
        ("y = ReduceL1 <noop_with_empty_axes = 1> (x)", "y = ReduceL1(x)"),
        (
            ints("p", [0, 0, 0, 2, 0, 0, 0, -1]) + ' y = Pad <mode = "wrap"> (x, p)',
            ints("p", [0, 0, 0, 2, 0, 0, 0, 1]) + ' y = Pad <mode = "wrap"> (x, p)',
        ),
        (
            "s = Constant <value_floats = [1., 2., 3., 4.]> () y = GroupNormalization <num_groups = 1> (x, s, s)",
            "s = Constant <value_floats = [1., 2., 3., 4.]> () y = GroupNormalization <num_groups = 2> (x, s, s)",
        ),
        (
            'w = Transpose <perm = [1, 0, 2, 3]> (x) y = ConvTranspose <auto_pad = "VALID", strides = [2, 2], '
            "output_padding = [1, 1]> (x, w)",
            "w = Transpose <perm = [1, 0, 2, 3]> (x) y = ConvTranspose <strides = [2, 2], "
            "output_padding = [1, 1]> (x, w)",
        ),
    ],
)
def test_a_misread_node_shows_and_its_near_miss_does_not(builder, saved, misread, near_miss):
    shaped = "float[2, 4, 6, 6]" if "ConvTranspose" in misread else "float[N, 4, H, W]"
    for body, expected in ((misread, False), (near_miss, True)):
        assert agrees(builder, saved(image(body).replace("float[N, 4, H, W]", shaped), 21), {"x": X}) is expected


@pytest.mark.parametrize(
    "body",
    [
        ints("p", [0, 0, 3, 2, 0, 0, 1, 4]) + ' y = Pad <mode = "reflect"> (x, p)',
        ints("p", [0, 1, -2, 2, 0, 0, 1, 0]) + ' y = Pad <mode = "edge"> (x, p)',
        ints("p", [1, 0, -2, 2, 0, 0, 1, 0]) + " v = ReduceMax <keepdims = 0> (x) y = Pad(x, p, v)",
        ints("s", [-1, 1]) + ints("e", [-99, 0]) + ints("a", [3, 1]) + ints("t", [-2, 1]) + " y = Slice(x, s, e, a, t)",
        's = Constant <value_floats = [1., 1., 1.5, 0.7]> () y = Resize <mode = "linear"> (x, , s)',
        "y = LRN <size = 3, alpha = 0.5> (x)",
        "k = Constant <value_float = 900.> () z = Mul(x, k) y = LogSoftmax(z)",
    ],
)
def test_sampling_layers(builder, saved, body):
    assert agrees(builder, saved(image(body)), {"x": X})


WHILE_WITH_BRANCHES = """g (float[3] x, int64 n) => (float[3] y, float[3] z) <bool go = {1}, float cap = {40}> {
    y = Loop(n, go, x) <body = step (int64 i, bool c, float[3] a) => (bool more, float[3] b) {
        total = ReduceSum <keepdims = 0> (a)
        two = Constant <value_int = 2> ()
        late = Greater(i, two)
        b = If(late) <then_branch = t () => (float[3] u) { u = Add(a, a) },
                      else_branch = e () => (float[3] v) { v = Add(a, x) }>
        more = Less(total, cap) }>
    z = Neg(y) }"""
NESTED_SCANS = """g (float[T, 2, 3] x, float[3] h) => (float[3] last, float[3, T] all) {
    last, all = Scan(h, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
                            scan_output_directions = [1],
        body = outer (float[3] s, float[2, 3] rows) => (float[3] t, float[3] shown) {
            t = Scan(s, rows) <num_scan_inputs = 1, body = inner (float[3] p, float[3] row) => (float[3] q) {
                m = Mul(p, row)
                q = Add(m, h) }>
            shown = Tanh(t) }> }"""


@pytest.mark.parametrize("passes", [0, 2, 100])
def test_a_while_loop_around_a_conditional(builder, saved, passes):
    assert agrees(builder, saved(WHILE_WITH_BRANCHES), {"x": np.float32([1, 2, 0.5]), "n": np.array(passes)})


def test_nested_and_reversed_scans(builder, saved):
    assert agrees(builder, saved(NESTED_SCANS), {"x": X[0, :, :2, :3], "h": X[1, 0, 0, :3]})


def test_a_branch_that_is_not_taken_does_not_run(builder, saved):
    text = """g (float[3] x, int64[1] i, bool c) => (float[1] y) {
        y = If(c) <then_branch = t () => (float[1] u) { u = Gather(x, i) },
                   else_branch = e () => (float[1] v) { v = ReduceSum(x) }> }"""
    assert agrees(builder, saved(text), {"x": X[0, 0, 0, :3], "i": np.array([99]), "c": np.array(False)})


def test_a_bidirectional_lstm_with_lengths(builder, saved):
    text = """g (float[T, 2, 6] x, int32[2] n) => (float[T, 2, 2, 3] y, float[2, 2, 3] h) {
        y, h = LSTM <hidden_size = 3, direction = "bidirectional"> (x, w, r, , n) }"""
    model = saved(text, w=X.reshape(2, -1, 6)[:, :12].copy(), r=X.reshape(2, -1, 3)[:, :12].copy())
    assert agrees(builder, model, {"x": X[0, :, :2].copy(), "n": np.int32([4, 2])})


@pytest.mark.parametrize("attributes", ["interleaved = 0", "interleaved = 1, rotary_embedding_dim = 6"])
def test_rotary_embedding_into_a_cache(builder, saved, attributes):
    text = f"""g (float[2, 4, 2, 6] x, int64[2, 2] at, float[2, 4, 6, 6] cache, int64[2] start) => (float[] y) {{
        turned = RotaryEmbedding <{attributes}> (x, cos, sin, at) y = TensorScatter(cache, turned, start) }}"""
    model = saved(text, cos=X[0, 0, :, :3].copy(), sin=X[1, 0, :, :3].copy())
    feed = {"x": X[:, :, :2].copy(), "at": np.array([[0, 1], [5, 2]]), "cache": -X, "start": np.array([0, 3])}
    assert agrees(builder, model, feed)


def test_nms_orders_its_picks_by_score(builder, saved):
    text = """g (float[1, 2, 4] boxes, float[1, 2, 2] scores) => (int64[K, 3] y) <int64[1] most = {2}> {
        y = NonMaxSuppression(boxes, scores, most) }"""
    feed = {"boxes": np.float32([[[0, 0, 1, 1], [5, 5, 6, 6]]]), "scores": np.float32([[[0.9, 0.1], [0.2, 0.8]]])}
    assert run(read_back(builder, saved(text)), feed)[0].tolist() == [[0, 0, 0], [0, 1, 1], [0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(("dtype", "code"), [(np.float32, 1), (np.float16, 10), (ml_dtypes.bfloat16, 16)])
def test_weights_stay_in_their_file(builder, saved, dtype, code):
    text = f"""g (float[2, 4, 6, 6] x) => (float[2, 64, 4, 256] y) {{
        h = Cast <to = {code}> (x) c = Conv(h, k) m = MatMul(c, w) y = Cast <to = 1> (m) }}"""
    random = np.random.default_rng(1)
    weights = {"k": random.normal(size=(64, 4, 3, 3)).astype(dtype), "w": random.normal(size=(4, 256)).astype(dtype)}
    model = saved(text, **weights)
    parsed = read_back(builder, model)
    assert parsed.stat().st_size < 2000
    expected = ReferenceEvaluator(str(model)).run(None, {"x": X})[0]
    np.testing.assert_allclose(run(parsed, {"x": X})[0], expected, atol=4 * float(ml_dtypes.finfo(dtype).eps) * 60)


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e4m3fn", "float4_e2m1fn"])
def test_quantised_weights(builder, saved, dtype):
    text = """g (float[2, 64] x) => (float[2, 64] y) {
        d = DequantizeLinear <axis = 0, block_size = 16> (w, s) y = MatMul(x, d) }"""
    weights, scales = np.resize(X * 2, (64, 64)).astype(dtype), np.abs(np.resize(X, (4, 64))) + 1
    x = np.resize(X, (2, 64))
    (y,) = run(read_back(builder, saved(text, w=weights, s=scales)), {"x": x})
    np.testing.assert_allclose(y, x @ (weights.astype(np.float32) * scales.repeat(16, 0)), atol=1e-4)


def test_a_cast_to_half_precision_rounds(builder, saved):
    text = "g (float[1] x) => (float[1] y) { h = Cast <to = 10> (x) y = Cast <to = 1> (h) }"
    assert run(read_back(builder, saved(text)), {"x": np.float32([2049])})[0] == 2048


def test_tensor_names_survive_and_random_values_stay_random(builder, saved):
    text = """g (float[N] x) => (float[N] y) {
        inner = Relu(x) noise = RandomNormalLike <mean = 5., scale = 2.> (inner) y = Add(inner, noise) }"""
    parsed = read_back(builder, saved(text))
    makers = {node.output[0]: node.op_type for node in onnx.load(parsed).graph.node}
    assert (makers["inner"], makers["noise"]) == ("Max", "RandomNormalLike")
    (y,) = run(parsed, {"x": np.zeros(20000, np.float32)})
    assert (y.mean(), y.std()) == pytest.approx((5, 2), abs=0.2)


def test_an_input_that_is_also_an_output_keeps_its_name_and_range(builder, saved):
    model = saved("g (float[N] x) => (float[N] x, float[N] y) { y = Relu(x) }")
    assert agrees(builder, model, {"x": X[0, 0, 0]})
    assert builder.build([{"x": ShapeRange([1], [2], [6])}]).engine


def test_a_slice_end_between_31_and_32_bits(builder, saved):
    body = ints("s", [1]) + ints("e", [3014088003]) + ints("a", [2]) + " y = Slice(x, s, e, a)"
    assert agrees(builder, saved(image(body)), {"x": X})


def test_a_failed_assertion_stops_the_model(tmp_path):
    condition = Tensor("condition", "bool", [2])
    layer = Layer("ASSERTION", "guard", [condition], [], {"message": "sizes must match"})
    write_model(Network([condition], [condition], [layer]), tmp_path / "parsed.onnx")
    assert run(tmp_path / "parsed.onnx", {"condition": np.array([True, True])})[0].all()
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match="sizes must match"):
        run(tmp_path / "parsed.onnx", {"condition": np.array([True, False])})


def test_a_plugin_is_refused_by_name(tmp_path):
    x, y = Tensor("x", "float32", [1]), Tensor("y", "float32", [1])
    with pytest.raises(Unreadable, match=r"layer 'align'.*plugin"):
        write_model(Network([x], [y], [Layer("PLUGIN_V3", "align", [x], [y], {})]), tmp_path / "parsed.onnx")


def test_a_network_deeper_than_the_python_stack(tmp_path):
    tensors = [Tensor(f"t{index}", "float32", [1]) for index in range(3002)]
    layers = [Layer("UNARY", a.name, [a], [b], {"op": "NEG"}) for a, b in itertools.pairwise(tensors)]
    write_model(Network(tensors[:1], tensors[-1:], layers), tmp_path / "parsed.onnx")
    assert run(tmp_path / "parsed.onnx", {"t0": np.float32([3])})[0] == -3
