from dataclasses import replace

import numpy as np
import pytest

from tests.support import folded, model, normal
from trtready.checks.compare import compare
from trtready.checks.meaning import Meaning
from trtready.checks.tolerance import BARS, Tolerance, given_tolerances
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
    tolerance = Tolerance("float32", *given_tolerances(Options(atol=["0.5", "out:0:0"], rtol=0), ["out:0", "other"]))
    got, want = np.float32([1, 2.25]), np.float32([1, 2])
    assert compare("other", got, want, tolerance).passed and not compare("out:0", got, want, tolerance).passed
    with pytest.raises(InputError, match="did you mean 'other'"):
        given_tolerances(Options(atol="othr:1"), ["other"])


@pytest.mark.parametrize(
    ("arithmetic", "passes", "fails"),
    [("float32", 1e-3, 2e-3), ("tf32", 2e-3, 4e-3), ("float16", 1e-2, 1.8e-2), ("bfloat16", 5e-2, 9e-2)],
)
def test_how_large_an_error_of_scale_may_be(arithmetic, passes, fails):
    want = normal(64, 64)
    assert compare("y", want * np.float32(1 + passes), want, Tolerance(arithmetic)).passed
    assert not compare("y", want * np.float32(1 + fails), want, Tolerance(arithmetic)).passed


@pytest.mark.parametrize(
    ("count", "by", "passes"), [(5, 0.05, True), (5, 0.2, False), (200, 0.05, False), (1, np.nan, False)]
)
def test_a_few_stray_elements_pass_but_no_wild_or_many(count, by, passes):
    want = normal(10000)
    got = want + np.where(np.arange(10000) < count, by, 0)
    assert compare("y", got, want, Tolerance("float16")).passed is passes
    assert not compare("y", got, want, Tolerance("float16", atol={"": 0.01})).passed


def uniform(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


def changed(array, index, edit):
    result = array.copy()
    result[index] = edit(array[index])
    return result


DENSE_HEAD = np.concatenate([uniform(0, 640, 1, 4, 2000), uniform(0, 1e-3, 1, 20, 2000)], axis=1)
ROWS = np.hstack([uniform(0, 640, 100, 4), uniform(0, 1, 100, 1), uniform(0, 3, 100, 1) // 1])
LOGITS = normal(1, 200, 300) * 2 - 30
DEPTH = 5 + normal(1, 1, 200, 200) / 10
CLASS_MAPS = normal(1, 150, 8, 8) * 2 - 8
HIDDEN = {
    "scores beside boxes": (DENSE_HEAD, np.s_[:, 4:], lambda scores: 0 * scores),
    "one class's scores": (DENSE_HEAD, np.s_[:, 7], lambda scores: 1.2 * scores),
    "a column of scores": (ROWS, np.s_[:, 4], lambda scores: scores + 0.2),
    "a column of class ids": (ROWS, np.s_[:, 5], lambda ids: (ids + 1) % 3),
    "the last token": (LOGITS, np.s_[0, -1], lambda row: row[::-1] * 2 + 30),
    "a border": (DEPTH, np.s_[..., 0], lambda edge: 0.8 * edge),
    "a shifted class": (CLASS_MAPS, np.s_[0, 7], lambda logits: logits + 1.9),
}


@pytest.mark.parametrize("arithmetic", BARS)
@pytest.mark.parametrize("name", HIDDEN)
def test_a_fault_in_one_slice_is_not_hidden_by_the_rest(name, arithmetic):
    want, index, edit = HIDDEN[name]
    # With 8 bits, numbers near -30 are too coarse to show this fault, unless they are known to be logits.
    meaning = Meaning(classes=2) if want is LOGITS and arithmetic == "bfloat16" else Meaning()
    tolerance = Tolerance(arithmetic, meaning=lambda _: meaning)
    rounding = 1 + 2.0 ** -BARS[arithmetic].bits * normal(*want.shape, seed=1)
    assert compare("y", (want * rounding).astype(np.float32), want, tolerance).passed
    assert not compare("y", changed(want, index, edit), want, tolerance).passed


def tolerance_for(text, arithmetic, **weights):
    return replace(Tolerance.of(Options(), folded(model(text, **weights)).work.model), arithmetic=arithmetic)


def test_the_parts_of_a_concat_have_their_own_scales_however_few_the_rows():
    text = """(float[n,4] box, float[n,1] score, float[n,1] id, int64[k] keep) => (float[1,k,6] y) {
        rows = Concat<axis=1>(box, score, id) kept = Gather(rows, keep) y = Unsqueeze(kept, zero) }"""
    tolerance = tolerance_for(text, "float16", zero=[0])
    want = np.float32([[[100, 200, 300, 400, 0.9, 61], [50, 60, 70, 80, 0.4, 62]]])
    assert compare("y", changed(want, np.s_[..., :5], lambda values: values * 1.002), want, tolerance).passed
    assert not compare("y", changed(want, (0, 1, 4), lambda score: score + 0.05), want, tolerance).passed
    assert not compare("y", changed(want, (0, 1, 5), lambda label: label + 1), want, tolerance).passed


def test_logits_are_judged_by_their_distribution():
    head = "(float[n,8] x) => (float[n,300] y) {{ {} }}"
    weights = {"w": normal(8, 300), "b": normal(300)}
    logits = tolerance_for(head.format("h = MatMul(x, w) y = Add(h, b)"), "float16", **weights)
    plain = tolerance_for(head.format("h = MatMul(x, w) y = Tanh(h)"), "float16", **weights)
    want = LOGITS[0, :4] - 70
    got = want + normal(4, 300, seed=1) / 2
    assert compare("y", got, want, plain).passed
    assert "KL divergence" in compare("y", got, want, logits).note
    assert compare("y", want + 0.5 + normal(4, 300, seed=1) / 50, want, logits).passed


def test_the_top_choice_may_change_only_in_a_near_tie():
    tolerance = tolerance_for("(float[n,8] x) => (float[n,300] y) { y = MatMul(x, w) }", "float16", w=normal(8, 300))
    for lead, passes in ((0.01, True), (0.1, False)):
        want = uniform(-1, 0.8, 1, 300)
        want[0, :2] = 1, 1 - lead
        assert compare("y", changed(want, np.s_[0, :2], lambda two: two[::-1]), want, tolerance).passed is passes


def test_a_probability_has_its_logits_tolerance_and_no_long_tail():
    tolerance = tolerance_for("(float[n,m] x) => (float[n,m] y) { y = Sigmoid(x) }", "float16")
    logits = normal(50, 50) * 3 - 6
    logits[0, 0] = 0

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    assert compare("y", sigmoid(logits + normal(50, 50, seed=1) / 50), sigmoid(logits), tolerance).passed
    assert not compare("y", changed(sigmoid(logits), (0, 0), lambda p: p + 0.04), sigmoid(logits), tolerance).passed
