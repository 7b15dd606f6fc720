import onnx
import pytest

from trtready.backends.machine import is_installed
from trtready.backends.tensorrt.builder import EngineBuilder
from trtready.options import Options


@pytest.fixture(scope="module")
def builder():
    if not is_installed("rtx"):
        pytest.skip("TensorRT for RTX is not installed")
    with EngineBuilder("rtx", Options()) as started:
        yield started


@pytest.fixture
def saved(tmp_path):
    """Write a graph in ONNX text syntax, with large weights in a file beside it."""

    def save(text, opset=24, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 12, opset_import: ["": {opset}, "custom": 1]> {text}')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
        (tmp_path / "model.onnx.data").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="model.onnx.data")
        return tmp_path / "model.onnx"

    return save
