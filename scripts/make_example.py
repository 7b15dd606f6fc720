"""Write docs/example.onnx: a small image model with three faults that real exports have.

Its PRelu slope is per channel but has one axis, a float64 constant drags a LeakyRelu into float64,
and a Reshape holds the batch size of the export.
"""

from pathlib import Path

import numpy as np
import onnx

GRAPH = """
<ir_version: 7, opset_import: ["": 11]>
example (float[batch,3,16,16] image) => (float[batch,10] scores) {
    [conv] features = Conv<pads=[1,1,1,1], strides=[2,2]>(image, kernel)
    [prelu] active = PRelu(features, slope)
    [widen] wide = Cast<to=11>(active)
    [gain] scaled = Mul(wide, root_two)
    [leaky] leaky = LeakyRelu<alpha=0.2>(scaled)
    [narrow] narrow = Cast<to=1>(leaky)
    [flatten] flat = Reshape(narrow, baked)
    [head] scores = MatMul(flat, classes)
}
"""

random = np.random.default_rng(0)
weights = {
    "kernel": random.normal(0, 0.3, (4, 3, 3, 3)).astype(np.float32),
    "slope": np.float32([0.1, 0.2, 0.3, 0.4]),
    "root_two": np.array(2**0.5),
    "baked": np.array([1, 256], np.int64),
    "classes": random.normal(0, 0.1, (256, 10)).astype(np.float32),
}
model = onnx.parser.parse_model(GRAPH)
model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
onnx.save(model, Path(__file__).parent.parent / "docs/example.onnx")
