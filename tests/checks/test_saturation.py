import numpy as np
import pytest

from tests.repairs.forms import MICROSOFT
from tests.support import model, run
from trtready.checks.saturation import without_saturation
from trtready.graph.files import Source
from trtready.graph.load import load
from trtready.graph.save import save


def product(activations, operands):
    text = f"({activations}[1,4] x) => (int32[1,1] y) {{ y = MatMulInteger({operands}) }}"
    return load(Source(model(text, w=np.full((4, 1), 127, np.int8), z=np.int8(-1)), None))


@pytest.mark.parametrize(("operands", "weight"), [("x, w", 127), ("x, w, , z", 128)])
def test_the_largest_products_are_exact(operands, weight, tmp_path):
    twin = without_saturation(product("uint8", operands))
    (path,) = save(twin, tmp_path / "twin.onnx")
    assert run(path, {"x": np.full((1, 4), 255)})[0].item() == 4 * 255 * weight


def test_signed_activations_are_left_alone():
    signed = product("int8", "x, w")
    assert without_saturation(signed) is signed


def test_both_products_of_a_quantised_lstm_become_unsigned(tmp_path):
    text = """(float[2,1,2] x) => (float y) {
        y = com.microsoft.DynamicQuantizeLSTM<hidden_size=2>(x, w, w, , , , , , s, z, s, z) }"""
    weights = {"w": np.full((1, 2, 8), 127, np.int8), "s": np.float32([0.5 / 127]), "z": np.int8([0])}
    twin = without_saturation(load(Source(model(text, 21, MICROSOFT, **weights), None)))
    assert [value.tensor.numpy().dtype for value in twin.graph.nodes[0].inputs[1:3]] == [np.uint8] * 2
    exact = model(
        "(float[2,1,2] x) => (float y) { y = LSTM<hidden_size=2>(x, w, w) }", w=np.full((1, 8, 2), 0.5, np.float32)
    )
    (path,) = save(twin, tmp_path / "twin.onnx")
    feed = {"x": np.ones((2, 1, 2), np.float32)}
    np.testing.assert_allclose(run(path, feed)[0], run(exact, feed)[0], atol=1e-4)
