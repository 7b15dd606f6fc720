import numpy as np
import onnx
import pytest


@pytest.fixture
def models(tmp_path, monkeypatch):
    """A folder with `dense.onnx`, whose weights are in a file, and `broken.onnx`. The cache is the test's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    header = '<ir_version: 10, opset_import: ["": 18, "custom": 1]>'
    for name, body in {"dense": "h = MatMul(x, w) y = Relu(h)", "broken": "[odd] y = custom.Odd(x)"}.items():
        model = onnx.parser.parse_model(f"{header} g (float[batch, 64] x) => (float[batch, 64] y) {{ {body} }}")
        weights = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(model, tmp_path / f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    return tmp_path
