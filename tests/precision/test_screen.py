"""The screen judges the scores before a decision, and not which way a near tie fell."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from tests import support
from trtready.checks.excuses import Pair
from trtready.checks.runnable import Runnable
from trtready.checks.tolerance import Tolerance
from trtready.graph.save import save
from trtready.inputs import Feed
from trtready.precision.screen import Screen

TEXT = "(float[65] x) => (float[65] y) { s = Mul(x, gain) c = Greater(s, limit) n = Neg(x) y = Where(c, x, n) }"
RAMP = Feed("ramp", {"x": np.linspace(-1, 1, 65, dtype=np.float32)})


@pytest.fixture
def with_gain(tmp_path):
    def opened(part):
        save(part, tmp_path / "part.onnx")
        run, names = support.runner(tmp_path / "part.onnx"), part.output_names
        return nullcontext(SimpleNamespace(run=lambda feed: dict(zip(names, run(feed), strict=True))))

    return lambda gain: Runnable("the model", prepared(gain).model, opened)


def prepared(gain):
    return support.prepared(support.model(TEXT, gain=np.float32(gain), limit=np.float32(1))).work


def screen_of(subject, reference):
    return Screen.of(Pair(subject, reference, lambda: reference, prepared(2), RAMP), ["y"], Tolerance("float16"))


def test_wrong_scores_are_turned_down_and_a_near_tie_is_not(with_gain):
    screen, tipped = screen_of(with_gain(3), with_gain(2)), with_gain(2.001)
    assert not np.array_equal(tipped.run(RAMP.arrays)["y"], with_gain(2).run(RAMP.arrays)["y"])
    assert (screen.shows_the_fault, screen.passes(with_gain(2.5)), screen.passes(tipped)) == (True, False, True)


def test_the_harm_is_the_square_of_the_error(with_gain):
    screen = screen_of(with_gain(3), with_gain(2))
    assert screen.harm(with_gain(2.5)) == pytest.approx(screen.whole / 4, rel=1e-3)
    assert screen.harm(with_gain(np.inf)) > 1e6 * screen.whole


def test_a_screen_says_so_if_it_does_not_show_the_fault(with_gain):
    assert not screen_of(with_gain(2.001), with_gain(2)).shows_the_fault
