"""Old forms of operators mean the same after they are brought up to date."""

import numpy as np
import onnx
import pytest

from tests.support import assert_same, model, normal, prepared, run

X = normal(2, 4, 5, 6)


@pytest.mark.parametrize(
    ("opset", "body", "weights"),
    [
        (11, "y = Softmax(x)", {}),
        (11, "y = LogSoftmax<axis=2>(x)", {}),
        (11, "y = Softmax<axis=3>(x)", {}),
        (11, "a = ReduceSum<axes=[1,-1]>(x) \n b = Squeeze<axes=[1]>(a) \n y = Unsqueeze<axes=[0]>(b)", {}),
        (11, "a, y = Split<axis=1, split=[1,3]>(x)", {}),
        (13, "a, y = Split<axis=3>(x)", {}),
        (9, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)", {}),
        (9, "y = Clip<min=-0.5>(x)", {}),
        (9, "y = Pad<pads=[0,0,1,2,0,0,1,0], value=3.0>(x)", {}),
        (9, "y, i = TopK<k=2>(x)", {}),
        (9, "y, m = Dropout<ratio=0.5>(x)", {}),
        (7, 'y = Upsample<scales=[1.0,1.0,1.5,2.0], mode="linear">(x)', {}),
        (9, "y = Upsample(x, s)", {"s": np.float32([1, 1, 1.5, 2.5])}),
        (10, "y = Resize(x, s)", {"s": np.float32([1, 1, 0.6, 1.5])}),
        (11, "y = Resize(x, e, e, s)", {"e": np.float32([]), "s": [2, 4, 7, 3]}),
        (9, "y = Scatter<axis=3>(x, i, u)", {"i": [[[[3, 1]]]], "u": normal(1, 1, 1, 2)}),
        (16, 'y = GridSample<mode="bicubic">(x, g)', {"g": normal(2, 3, 3, 2)}),
        (7, "y = BatchNormalization<spatial=0>(x, w, w, w, w)", {"w": np.abs(normal(4, 5, 6))}),
        (18, "y = GroupNormalization<num_groups=2>(x, w, w)", {"w": normal(2)}),
    ],
)
def test_an_old_form_keeps_its_meaning(opset, body, weights):
    proto = model(f"(float[2,4,5,6] x) => (float[] y) {{ {body} }}", opset, **weights)
    result = prepared(proto)
    if "GroupNorm" in body:
        groups = X.reshape(2, 2, -1)
        normalised = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
        want = [(normalised * weights["w"][:, None] + weights["w"][:, None]).reshape(X.shape)]
    else:
        want = run(proto, {"x": X})
    assert_same(result.run({"x": X}), want)
    onnx.checker.check_model(result.path, full_check=True)


def test_broadcasting_along_an_axis_before_opset_7():
    result = prepared(model("(float[2,4,5,6] x) => (float[] y) { y = Add<broadcast=1, axis=1>(x, w) }", 6, w=normal(4)))
    assert result.rules == ["old_opset"]
    assert_same(result.run({"x": X}), [X + normal(4)[:, None, None]])


@pytest.mark.parametrize("given", [9, 23, 40])
def test_the_saved_opset(given):
    result = prepared(model("(float[2] x) => (float[2] y) { y = Relu(x) }", given))
    assert onnx.load(result.path).opset_import[0].version == 21
    assert ("opset_too_new" in result.rules) == (given > 28)
