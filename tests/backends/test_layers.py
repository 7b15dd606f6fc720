"""What is read from the real builder's layer list."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import builder, model, normal, write
from trtready.backends.tensorrt.layers import kernels_in, with_log
from trtready.report import Engine
from trtready.report.codec import engine_from_json, to_json
from trtready.report.findings import ShapeRange

HALF = np.float16
ATTENTION = """({0}[2,4,n,32] q, {0}[2,4,32,n] k, {0}[2,4,n,32] v) => ({0}[2,4,n,32] y) {{
    [scores] s = MatMul(q, k)
    [weights] p = Softmax(s)
    [mix] y = MatMul(p, v)
}}"""


def built(proto, profiles=()):
    assert not builder().parse(write(proto)).faults
    return builder().build(list(profiles)).engine


def lengths(most):
    def ranged(*shape):
        return ShapeRange(*([size if dim is None else dim for dim in shape] for size in (2, most, most)))

    return {"q": ranged(2, 4, None, 32), "k": ranged(2, 4, 32, None), "v": ranged(2, 4, None, 32)}


def product(stored, scale, attributes="", activations=False):
    pair = "i = QuantizeLinear(x, step, zero) \n a = DequantizeLinear(i, step, zero)"
    text = f"""(float16[64,256] x) => (float16[64,256] y) {{
        {pair if activations else "a = Identity(x)"}
        w = DequantizeLinear<{attributes or "axis=1"}>(stored, scale)
        [product] y = MatMul(a, w)
    }}"""
    weights = np.random.default_rng(0).integers(-7, 7, (256, 256)).astype(np.float32).astype(stored)
    scales = np.abs(normal(*scale, dtype=HALF)) + HALF(0.01)
    return model(text, stored=weights, scale=scales, step=HALF(0.1), zero=np.zeros((), stored))


def test_a_half_precision_attention_is_one_kernel_with_its_nodes():
    engine = built(model(ATTENTION.format("float16")), [lengths(256)])
    (fused,) = [kernel for kernel in engine.layers if kernel.kind == "attention"]
    assert (engine.fused_attentions, engine.products, engine.host_round_trips) == (1, {}, 0)
    assert (fused.runs_in, sorted(fused.nodes)) == ("float16", ["mix", "scores", "weights"])
    assert engine_from_json(to_json(engine)) == engine


def test_a_float32_attention_is_two_products_and_holds_its_scores():
    engine = built(model(ATTENTION.format("float")), [lengths(1024)])
    assert (engine.fused_attentions, engine.products) == (0, {"float32": 2})
    assert engine.activation_bytes >= 2 * 4 * 1024 * 1024 * 4


def test_of_several_profiles_the_heaviest_is_described():
    alone = built(model(ATTENTION.format("float")), [lengths(1024)])
    engine = built(model(ATTENTION.format("float")), [lengths(16), lengths(1024), lengths(32)])
    assert (engine.profile, engine.kernels, engine.products) == (1, alone.kernels, alone.products)


@pytest.mark.parametrize(
    ("proto", "runs_in"),
    [
        (product(np.int8, [256], activations=True), "int8"),
        (product(np.int8, [256], "axis=0", activations=True), "int8_weights"),
        (product(np.int8, [256]), "int8_weights"),
        (product(np.int8, [4, 256], "axis=0, block_size=64"), "expanded_weights"),
        (product(ml_dtypes.int4, [4, 256], "axis=0, block_size=64"), "int4_weights"),
        (product(ml_dtypes.float8_e4m3fn, [256], activations=True), "fp8"),
    ],
    ids=["int8", "wrong_axis", "weights_only", "int8_blocks", "int4_blocks", "fp8"],
)
def test_a_product_says_what_it_really_runs_in(proto, runs_in):
    engine = built(proto)
    (kernel,) = [kernel for kernel in engine.layers if kernel.kind == "product"]
    assert (kernel.runs_in, engine.products) == (runs_in, {runs_in: 1})
    assert "product" in kernel.nodes
    assert engine.compute_capabilities == ([89, 120, 121] if runs_in == "fp8" else [80, 86, 89, 120, 121])
    assert ("8.6" in engine.runs_on) == (runs_in != "fp8")


def test_a_loop_that_ends_on_data_returns_to_the_host_on_every_pass():
    text = """(float[8] x) => (float[8] y) <bool go = {1}, int64 most = {99}, float limit = {100}> {
        y = Loop(most, go, x) <body = b (int64 i, bool c, float[8] a) => (bool again, float[8] twice) {
            twice = Add(a, a)
            total = ReduceSum<keepdims=0>(twice)
            again = Less(total, limit)
        }>
    }"""
    engine = built(model(text))
    assert engine.round_trips_in_loops == 1 <= engine.host_round_trips


@pytest.mark.parametrize("text", ["", "Layers:\nconv1\nrelu", "Layers:\nName: a; Kind: b", "Name: a, LayerType: kgen"])
def test_an_unknown_format_gives_nulls(text):
    bare = Engine("rtx", "9", "", 1)
    assert with_log(bare, ["[I] Memory is plentiful"], text) == bare


def test_the_layers_of_classic_tensorrt_are_read():
    tensor = "[ { Name: t, Location: Device, Dimensions: [1,8,4,4], Format/Datatype: Row major linear %s format }]"
    text = (
        f"Layers:\nName: a + b, LayerType: CaskConvolution, Inputs: {tensor % 'Int8'}, Outputs: {tensor % 'FP16'}, "
        "ParameterType: Convolution, TacticName: t, StreamId: 0, Metadata: [ONNX Layer: a]\x1e[ONNX Layer: b]\n"
        f"Name: c, LayerType: NoOp, Inputs: {tensor % 'FP16'}, Outputs: {tensor % 'FP16'}, Metadata: \n\nBindings:\nt"
    )
    (kernel,) = kernels_in(text)
    assert (kernel.runs_in, kernel.nodes, kernel.outputs) == ("int8", ["a", "b"], ["float16[1,8,4,4]"])
