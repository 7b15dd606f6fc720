import numpy as np
import pytest

from tests.repairs.forms import check
from tests.support import model, normal, prepared

GAIN = normal(4)
WEIGHTS = {"g": GAIN, "width": [4], "eps": 0.01, "one": 1, "two": 2, "axes": [1], "sizes": [2, 3]}


def aten(name, operands, attributes=""):
    node = f'org.pytorch.aten.ATen<operator="{name}"{attributes}>({operands})'
    return model(f"(float[n,4,m,4] x) => (float y) {{ y = {node} }}", 11, {"org.pytorch.aten": 1}, **WEIGHTS)


def normalised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.01)


def adaptive(x):
    for axis, count in ((2, 2), (3, 3)):
        length = x.shape[axis]
        bins = [range(index * length // count, -(-(index + 1) * length // count)) for index in range(count)]
        x = np.stack([x.take(members, axis).mean(axis) for members in bins], axis)
    return x


@pytest.mark.parametrize(
    ("proto", "expected"),
    [
        (aten("layer_norm", "x, g, g", ", normalized_shape=[4], eps=0.01"), lambda x: normalised(x, -1) * GAIN + GAIN),
        (aten("layer_norm", "x, width, , , eps"), lambda x: normalised(x, -1)),
        (
            aten("group_norm", "x", ", num_groups=2, eps=0.01"),
            lambda x: normalised(x.reshape(len(x), 2, -1), -1).reshape(x.shape),
        ),
        (aten("triu", "x, one"), lambda x: np.triu(x, 1)),
        (aten("cumsum", "x", ", dim=2"), lambda x: x.cumsum(2)),
        (aten("roll", "x", ", shifts=[1, -2], dims=[2, 3]"), lambda x: np.roll(x, (1, -2), (2, 3))),
        (aten("atan2", "x, g"), lambda x: np.arctan2(x, GAIN)),
        (aten("silu", "x"), lambda x: x / (1 + np.exp(-x))),
        (aten("index_select", "x, one, sizes"), lambda x: x[:, 2:]),
        (aten("adaptive_avg_pool2d", "x, sizes"), adaptive),
    ],
)
def test_fallbacks(proto, expected):
    check("aten_fallback", proto, expected)


def test_an_unknown_fallback_is_named():
    assert "aten::unique_dim" in prepared(aten("unique_dim", "x")).work.blockers[0].reason
