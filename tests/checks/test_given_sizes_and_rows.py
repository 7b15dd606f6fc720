"""Trial runs move only the sizes that were proposed, and a check of rows or steps counts only if it showed something."""

import numpy as np
import pytest

from tests.checks.test_steps import DECODER, steps_of
from tests.profiles.test_tiny_sizes import PICTURE, fussy_builder  # noqa: F401 - A fixture.
from tests.support import model, normal

TWO_ROWS = model(
    """(float[batch,4] x, float[a] u, float[k] v, float["a+k"] w) => (float[batch,4] y, float[] z) {
        head = Slice(x, zero, two) tail = Slice(x, two, end) none = Sub(tail, tail) y = Concat<axis=0>(head, none)
        z = Concat<axis=0>(u, v, w) }""",
    zero=[0],
    two=[2],
    end=[2**31],
)


def test_a_batch_that_is_cut_leaves_a_given_sum_as_it_is(prepare):
    report = prepare(TWO_ROWS, dim="a=1:2:8,k=1:2:8,a+k=2:4:10", build=False)
    assert report.status == "prepared"
    assert (report.profiles[0]["x"].max, report.profiles[0]["w"].max) == ([2, 4], [10])


@pytest.mark.usefixtures("fussy_builder")
def test_a_min_that_one_profile_gives_stays_though_another_proposes_it(prepare):
    report = prepare(model(PICTURE), verify=False, profile=["height=8:64,width=64", "width=64"])
    assert (report.status, report.profiles[0]["x"].min) == ("blocked", [1, 3, 8, 64])


def above(level, mixing):
    text = f"(float[1,4] x) => (float[1,4] y) {{ m = ReduceMean(x, {mixing}) d = Sub(x, m) e = Sub(d, level) y = Relu(e) }}"
    return model(text, level=np.float32(level), rows=[0, 1], columns=[1])


@pytest.mark.parametrize("level", [20, 1e4])
def test_a_freed_batch_is_compared_on_inputs_that_show_something(prepare, level):
    options = {"dynamic_batch": True, "build": False, "inputs": {"x": normal(1, 4) * level * 10}}
    report = prepare(above(level, "rows"), **options)
    assert report.status == "blocked" and "rows run singly" in report.blockers[0].reason
    report = prepare(above(level, "columns"), **options)
    assert report.status == "prepared" and "equals its rows" in report.stage("repair_check").reason


def test_a_decoder_with_a_fixed_number_of_new_tokens_takes_later_steps(prepare):
    report = prepare(DECODER, dim="batch=1:1:2,new=4,past=0:8:60", build=False)
    assert (report.status, report.coverage.gaps) == ("prepared", [])
    assert sum("step 4" in label for label in steps_of(report, "repair_check")) == 2


UNMASKED = model(
    """(float[1,new,4] x, float[1,past,4] past_key) => (float[1,new,4] y, float[1,total,4] present_key) {
        k = Tanh(x) present_key = Concat<axis=1>(past_key, k) m = ReduceMean(present_key, axis) y = Add(x, m) }""",
    axis=[1],
)


@pytest.mark.parametrize("sizes", [{"dim": "past=16"}, {"dim": "past=0"}, {"shapes": "x:1x1x4,past_key:1x8x4"}])
def test_a_cache_of_one_length_is_not_fed_back_and_the_report_says_so(prepare, sizes):
    report = prepare(UNMASKED, build=False, **sizes)
    assert report.status == "prepared"
    assert report.coverage.gaps == ["No profile holds a second step, so the state was not fed back."]


@pytest.mark.parametrize(("rows", "count"), [(4, 0), (9, 1)])
def test_inputs_that_the_given_profile_does_not_hold_are_named(prepare, rows, count):
    proto = model("(float[n,3] x) => (float[n,3] y) { y = Tanh(x) }")
    report = prepare(proto, dim="n=1:2:4", inputs={"x": normal(rows, 3)}, build=False)
    assert sum("will refuse them: x [9, 3]" in note for note in report.notes) == len(report.notes) == count
