import numpy as np
import pytest

from tests.repairs.forms import check
from tests.support import assert_left_alone, build_faults, model, normal, prepared, run_parsed

END = 2**63 - 1
WEIGHTS = {"one": [1], "three": [3], "back": [-1], "end": [END], "w": normal(4), "v": normal(4) ** 2, "depth": 5}
WEIGHTS |= {"crop": [0, -1, 0, 3], "grow": [0, 1, 0, 3], "pair": np.int32([2, 7]), "flags": np.float32([0, 1])}
WEIGHTS |= {"mean": normal(4, seed=1), "var": normal(4, seed=2) ** 2}


@pytest.mark.parametrize(
    ("rule", "signature", "broken", "sound"),
    [
        ("default_triangle", "(float[n,m] x) => (float y)", "y = Trilu(x)", "y = Trilu<upper=0>(x)"),
        ("lone_axis", "(float[m] x) => (float y)", "y = Softmax(x)", "u = Unsqueeze(x, one) y = Softmax(u)"),
        ("lone_axis", "(float[m] x) => (int64 y)", "y = ArgMax<keepdims=0>(x)", "u = Unsqueeze(x, one) y = ArgMax(u)"),
        (
            "slice_without_axes",
            "(float[m,3] x) => (float y)",
            "y = Slice(x, one, three)",
            "y = Slice(x, one, three, one)",
        ),
        (
            "backward_slice_to_the_end",
            "(float[n,m] x) => (float y)",
            "y = Slice(x, back, end, one, back)",
            "y = Slice(x, back, one, one, back)",
        ),
        (
            "cropping_pad",
            "(float[n,5] x) => (float y)",
            'y = Pad<mode="wrap">(x, crop)',
            'y = Pad<mode="wrap">(x, grow)',
        ),
        (
            "endless_step",
            "(float[n,m] x) => (float y)",
            "y = Slice(x, one, end, one, end)",
            "y = Slice(x, one, end, one, three)",
        ),
        ("dynamic_eye", "(float[n,m] x) => (float y)", "y = EyeLike<k=1>(x)", "r = ReduceSum(x) y = EyeLike(r)"),
        (
            "normalisation_statistics",
            "(float[n,4] x) => (float y, float a, float b)",
            "y, a, b = LayerNormalization(x, w, v)",
            "y, c, d = LayerNormalization(x, w, v) a = Abs(x) b = Neg(x)",
        ),
        (
            "training_mode",
            "(float[n,4,m] x) => (float y)",
            "y, a, b = BatchNormalization<training_mode=1>(x, w, v, mean, var)",
            "y = BatchNormalization(x, w, v, w, v)",
        ),
    ],
)
def test_a_form_is_repaired_and_its_neighbour_is_not(rule, signature, broken, sound):
    check(rule, model(f"{signature} {{ {broken} }}", **WEIGHTS))
    assert_left_alone(rule, model(f"{signature} {{ {sound} }}", **WEIGHTS))


def test_one_hot_takes_any_types():
    proto = model("(int32[2,2] x) => (int32 y) { y = OneHot<axis=1>(x, depth, pair) }", **WEIGHTS)
    check("one_hot_types", proto, x=[[0, 4], [-2, 9]])
    assert_left_alone("one_hot_types", model("(int64[2] x) => (float y) { y = OneHot(x, depth, flags) }", **WEIGHTS))


def test_dropout_in_training_mode_still_drops():
    proto = model("(float[4000] x) => (float y) { y = Dropout(x, ratio, on) }", 22, ratio=np.float32(0.25), on=True)
    result = prepared(proto)
    assert "training_mode" in result.rules and not build_faults(result.path, result.profiles)
    for (y,) in (result.run({"x": np.ones(4000)}), run_parsed(result.path, {"x": np.ones(4000)})):
        assert np.allclose(np.unique(y), [0, 4 / 3]) and 0.2 < np.mean(y == 0) < 0.3


def test_multinomial_follows_its_probabilities():
    result = prepared(model("(float[1,3] x) => (int32 y) { y = Multinomial<sample_size=4000>(x) }"))
    assert "multinomial" in result.rules and not build_faults(result.path, result.profiles)
    (draws,) = result.run({"x": np.log([[0.1, 0.6, 0.3]])})
    np.testing.assert_allclose(np.bincount(draws[0]) / 4000, [0.1, 0.6, 0.3], atol=0.05)
