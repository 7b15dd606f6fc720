import numpy as np
import pytest

from tests.repairs.forms import MICROSOFT, check, integers
from tests.support import model, normal, prepared

PARAMETERS = {"s": np.float32(0.021), "z": np.uint8(120), "t": np.float32(0.033), "u": np.uint8(90)}


@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd(q, s, z, q, t, u, t, u)",
        "QLinearMul(q, s, z, q, t, u, t, u)",
        "QLinearLeakyRelu<alpha=0.2>(q, s, z, t, u)",
        "QLinearSigmoid(q, s, z, t, u)",
        "QLinearConcat<axis=1>(t, u, q, s, z, q, t, u)",
        "QLinearGlobalAveragePool<channels_last=1>(q, s, z, t, u)",
        "QLinearAveragePool<kernel_shape=[3,3]>(q, s, z, t, u)",
        "QLinearSoftmax<opset=13, axis=1>(q, s, z, t, u)",
    ],
)
def test_quantised_operators(node):
    text = f"(float[n,3,4,4] x) => (float y) {{ q = com.microsoft.QuantizeLinear(x, s, z) r = com.microsoft.{node}"
    check(
        "quantised_operator", model(text + " y = DequantizeLinear(r, t, u) }", 21, MICROSOFT, **PARAMETERS), atol=0.034
    )


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, b)",
        "q, qs, qz = DynamicQuantizeLinear(x) y = com.microsoft.MatMulIntegerToFloat(q, w, qs, ws, qz, wz, b)",
        "q = QuantizeLinear(x, s, z) y = com.microsoft.QGemm<alpha=0.5>(q, s, z, w, ws, wz, c)",
        "q = QuantizeLinear(x, s, z) r = com.microsoft.QGemm(q, s, z, w, ws, wz, c, t, u) y = DequantizeLinear(r,t,u)",
    ],
)
def test_quantised_products(body):
    weights = {"w": integers(0, 256, 8, 3, dtype=np.uint8), "ws": np.float32([0.01, 0.02, 0.005]), "b": normal(3)}
    weights |= {"wz": np.uint8([128, 100, 3]), "c": np.int32([500, -20, 3])}
    check(
        "quantised_product", model(f"(float[n,8] x) => (float y) {{ {body} }}", 21, MICROSOFT, **PARAMETERS, **weights)
    )


def test_a_quantised_lstm():
    text = """(float[m,2,3] x) => (float y) {
        y = com.microsoft.DynamicQuantizeLSTM<hidden_size=4>(x, w, r, , , , , , s, z, s, z) }"""
    weights = {name: integers(0, 256, 1, rows, 16, dtype=np.uint8) for name, rows in (("w", 3), ("r", 4))}
    check("quantised_lstm", model(text, 21, MICROSOFT, s=np.float32([0.004]), z=np.uint8([128]), **weights), atol=0.02)


@pytest.mark.parametrize(("bits", "zeros"), [(4, ""), (4, ", z"), (8, ", z")])
def test_packed_weights(bits, zeros):
    text = f"""(float[n,2,80] x) => (float y) {{
        y = com.microsoft.MatMulNBits<K=80, N=6, bits={bits}, block_size=32>(x, w, s{zeros}) }}"""
    packed, z = (integers(0, 256, *shape, dtype=np.uint8) for shape in ((6, 3, 4 * bits), (6, -(-3 * bits // 8))))
    result = check("packed_weights", model(text, 21, MICROSOFT, w=packed, z=z, s=normal(6, 3) / 20), atol=1e-3)
    assert "DequantizeLinear" in result.ops


@pytest.mark.parametrize("zeros", ["", ", z"])
def test_a_packed_table(zeros):
    text = f"(int64[3] k) => (float y) {{ y = com.microsoft.GatherBlockQuantized<block_size=16>(w, k, s{zeros}) }}"
    weights = {"w": integers(0, 256, 5, 16, dtype=np.uint8), "z": integers(0, 256, 5, 1, dtype=np.uint8)}
    check("packed_table", model(text, 21, MICROSOFT, s=normal(5, 2), **weights), k=[4, 0, 2])


def test_reordered_weights_are_declined():
    text = "(float[1,32] x) => (float y) { y = com.microsoft.MatMulNBits<K=32, N=1, block_size=32>(x, w, s, , g) }"
    proto = model(text, 21, MICROSOFT, w=np.zeros((1, 1, 16), np.uint8), s=normal(1, 1), g=np.zeros(32, np.int32))
    assert "reordered" in prepared(proto).work.blockers[0].reason
