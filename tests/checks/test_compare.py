import numpy as np
import pytest

from tests.support import folded, model, normal
from trtready.checks import ties
from trtready.checks.compare import compare
from trtready.checks.tolerance import Tolerance
from trtready.errors import InputError
from trtready.options import Options

DEFAULT = Tolerance()


def test_the_figures_of_an_error():
    want = np.float32([[1, 2], [3, 4]])
    error = compare("y", np.float32([[1, 2], [3.3, 4]]), want, DEFAULT)
    assert (error.passed, error.outside, error.worst) == (False, 0.25, [1, 0])
    assert (error.max_abs, error.max_rel) == pytest.approx((0.3, 0.1), rel=1e-5)
    assert 0.99 < error.cosine < 1


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_tolerance_follows_the_scale(scale):
    want = normal(1000) * np.float32(scale)
    assert compare("y", want + np.float32(1e-5 * scale), want, DEFAULT).passed
    assert not compare("y", want + np.float32(1e-2 * scale), want, DEFAULT).passed


def test_a_masks_fill_value_hides_nothing():
    want = np.float32([1, 2, -3.4e38, -3.4e38, -3.4e38])
    assert not compare("y", want + np.float32([0.5, 0, 0, 0, 0]), want, DEFAULT).passed


def test_nan_and_infinity_must_be_where_the_reference_has_them():
    want = np.float32([1, np.inf, np.nan])
    assert compare("y", want, want, DEFAULT).passed
    for got in ([np.nan, np.inf, np.nan], [1, -np.inf, np.nan], [1, np.inf, 0], [1, 3e38, np.nan]):
        assert not compare("y", np.float32(got), want, DEFAULT).passed


def test_integers_are_exact():
    want = np.array([2**60, 5])
    assert not compare("y", want + [1, 0], want, Tolerance(rtol={"": 1}, atol={"": 9})).passed  # noqa: RUF005
    assert compare("y", np.int32([7, 5]), np.uint16([7, 5]), DEFAULT).passed


@pytest.mark.parametrize(("array", "why"), [([], "empty"), ([2, 2], "constant"), ([np.nan], "NaN"), ([1, 2], "")])
def test_agreement_that_shows_nothing(array, why):
    vacuous = compare("y", np.float32(array), np.float32(array), DEFAULT).vacuous
    assert why in vacuous and bool(why) == bool(vacuous)


def test_tolerances_for_one_output():
    tolerance = Tolerance.of(Options(atol=["0.5", "out:0:0"], rtol=0), ["out:0", "other"])
    got, want = np.float32([1, 2.25]), np.float32([1, 2])
    assert compare("other", got, want, tolerance).passed and not compare("out:0", got, want, tolerance).passed
    with pytest.raises(InputError, match="did you mean 'other'"):
        Tolerance.of(Options(atol="othr:1"), ["other"])


def test_true_ties_are_recognised():
    graph = folded(
        model("(float[4] x) => (int32[] y) { v, i = TopK(x, k) \n y = Cast<to=6>(i) }", k=[2])
    ).work.model.graph
    node, scores, want = ties.chooser(graph.outputs[0]), np.float32([5, 1, 5, 3]), np.array([0, 2])
    assert ties.is_tie(node, scores, np.array([2, 0]), want, DEFAULT)
    assert not ties.is_tie(node, scores, np.array([0, 0]), want, DEFAULT)
    assert not ties.is_tie(node, scores, np.array([0, 3]), want, DEFAULT)


def test_only_detections_with_equal_scores_may_change_places():
    text = "(float[n] x, bool[n] keep) => (float[] s, float[] b) { s = Compress<axis=0>(x, keep) \n b = Neg(s) }"
    detector = folded(model(text)).work.model
    want = {"s": np.float32([0.9, 0.5, 0.5]), "b": np.float32([1, 2, 3])}
    assert ties.reorder_rows(detector, {**want, "b": np.float32([1, 3, 2])}, want, DEFAULT)["b"].tolist() == [1, 2, 3]
    assert ties.reorder_rows(detector, {name: array[[1, 0, 2]] for name, array in want.items()}, want, DEFAULT) is None
