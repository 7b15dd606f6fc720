import numpy as np
import pytest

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
