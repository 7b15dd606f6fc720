import onnx
import pytest

import trtready
from tests import support
from trtready.backends.machine import is_installed
from trtready.backends.tensorrt.builder import EngineBuilder
from trtready.options import Options

MODEL = support.model(
    "(float[batch, 8] x) => (float[batch, 8] y) { h = MatMul(x, w) y = Tanh(h) }", w=support.normal(8, 8)
)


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


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def on_gpu(simulated_gpu, folder, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def prepare(model=MODEL, **options):
        source = tmp_path / "net.onnx"
        source.write_bytes(model.SerializeToString())
        return trtready.prepare(source, **{"output": folder, "target": "rtx", "dim": "batch=1:2:4"} | options)

    return prepare
