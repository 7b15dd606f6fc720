import numpy as np
import pytest

from tests.repairs.forms import check, integers
from tests.support import assert_left_alone, build_faults, model, normal, prepared, run_reference

QKV = "{0}[n,4,m,16] q, {0}[n,2,m,16] k, {0}[n,2,m,16] v"


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        (f"({QKV.format('float')}) => (float y) {{ y = Attention<softcap=2.0>(q, k, v) }}", 23),
        (f"({QKV.format('float16')}) => (float16 y) {{ y = Attention<left_window_size=2>(q, k, v) }}", 25),
        ('(float[n,2,4,4] x) => (float y) { y = SpaceToDepth<blocksize=2, mode="CRD">(x) }', 28),
        ("(float[n,4,m] x) => (float y) { y = GroupNormalization<num_groups=1>(x, w, w) }", 21),
        ("(float[n,4,3,m] x) => (float y) { y = MeanVarianceNormalization<epsilon=0.5>(x) }", 29),
        ("(float[n,4] a, float[n,4] b) => (float y) { y = SwiGLU(a, b) }", 28),
    ],
)
def test_function_bodies_are_inlined(text, opset):
    check(
        "refused_function",
        model(text, opset, w=normal(4)),
        atol=5e-3 if "16 y" in text else 1e-5,
    )


def test_a_loss_is_inlined():
    proto = model("(float[6,5] x, int64[6] k) => (float y) { y = SoftmaxCrossEntropyLoss<ignore_index=1>(x, k) }")
    check("refused_function", proto, k=integers(0, 5, 6))


def test_attention_that_tensorrt_fuses_is_kept():
    proto = model(f"({QKV.format('float16')}) => (float16 y) {{ y = Attention<is_causal=1>(q, k, v) }}", 23)
    result = assert_left_alone("refused_function", proto)
    assert result.ops == ["Attention"] and not build_faults(result.path, result.profiles)


def test_recent_operators_are_inlined_only_for_classic_tensorrt():
    proto = model("(float[2,4] x) => (float y) { y = RMSNormalization(x, w) }", 23, w=normal(4))
    assert prepared(proto).ops == ["RMSNormalization"]
    assert "refused_function" in prepared(proto, target="tensorrt").rules


def test_a_batched_gemm_becomes_a_matmul():
    text = "(float[{}] x) => (float y) {{ y = Gemm<alpha=2.0, transB=1>(x, w, b) }}"
    check("batched_gemm", model(text.format("n,m,4"), 29, w=normal(3, 4), b=normal(3)))
    assert_left_alone("batched_gemm", model(text.format("2,4"), 29, w=normal(3, 4), b=normal(3)))


def test_axes_behind_a_large_constant_are_worked_out():
    text = "(float[n,4] x) => (float y) { big = Expand(one, wide) axes = ReduceMax(big) y = ReduceSum(x, axes) }"
    proto = model(text, one=1, wide=[1 << 18])
    check("computed_operand", proto)


def test_axes_from_an_input_block():
    proto = model("(float[2,4] x, int64[1] axes) => (float y) { y = ReduceSum(x, axes) }")
    assert "'axes' depends on" in assert_left_alone("computed_operand", proto).work.blockers[0].reason


def test_packed_weights_are_stored():
    blocks = np.hstack([np.full((16384, 1), 0.5, "e").view(np.uint8), integers(0, 256, 16384, 16, dtype=np.uint8)])
    node = 'DequantizePacked<format="gguf:q4_0", shape=[512,1024], output_dtype=1>(p)'
    proto = model(f"(float[n,512] x) => (float y) {{ w = {node} y = MatMul(x, w) }}", 29, p=blocks.ravel())
    check("packed_constant", proto, lambda x: run_reference(proto, {"x": x}), atol=1e-3)
