"""References whose own results come in steps: a small sigmoid, and a chain of quantised layers."""

import numpy as np

from tests.support import model, normal, prepared


def test_a_small_sigmoid_may_move_by_a_step_and_no_more(prepare, plant):
    proto = model(
        "(float[64,64] x) => (float[64,64] y) { s = Softsign(x) z = Sub(s, far) y = Sigmoid(z) }", far=np.float32(13)
    )
    shift = 0.0

    def shifted(node, op):
        return None if node.rules else op.Add(op.Div(node[0], op.Add(op.Abs(node[0]), 1)), shift)

    plant("Softsign", shifted)
    shift = 2e-6
    assert prepare(proto, build=False).status == "prepared"
    shift = 0.5
    assert prepare(proto, build=False).status == "mismatch"


def test_a_quantised_tensor_that_is_carried_in_float_keeps_its_name():
    proto = model(
        """(float[4,8] x) => (float[] y) { q = QuantizeLinear(x, scale, zero)
        middle = QLinearMatMul(q, scale, zero, w, scale, zero, scale, zero)
        last = QLinearMatMul(middle, scale, zero, w, scale, zero, scale, zero)
        y = DequantizeLinear(last, scale, zero) }""",
        scale=np.float32(0.05),
        zero=np.uint8(100),
        w=(normal(8, 8) * 5 + 100).astype(np.uint8),
    )
    result = prepared(proto).work.model
    assert "middle" in [value.name for node in result.graph.nodes for value in node.outputs]
