"""A Squeeze without axes means what ONNX Runtime makes of it, at every size where the original runs."""

import numpy as np
import pytest

from tests.support import assert_left_alone, assert_repairs, assert_same, model, normal, prepared, run

RULE = "squeeze_without_axes"


def squeezing(rest, shape="n,4,1", **weights):
    return model(f"(float[{shape}] x) => (y) {{ s = Squeeze(x)  {rest} }}", front=[0], last=[-1], **weights)


@pytest.mark.parametrize(("dim", "batch"), [("n=1:1:1", 1), ("n=2:2:8", 2), ("n=2:2:8", 5)])
def test_the_profile_decides_which_axes_go(dim, batch):
    low, best, high = dim[2:].split(":")
    shapes = {"min_shapes": f"{low}x4x1", "opt_shapes": f"{best}x4x1", "max_shapes": f"{high}x4x1"}
    proto, feed = squeezing("y = Softmax<axis=0>(s)"), {"x": normal(batch, 4, 1)}
    result = prepared(proto, **shapes)
    assert RULE in result.rules and not result.work.blockers
    assert_same(result.run(feed), run(proto, feed))


@pytest.mark.parametrize(
    "rest",
    [
        "y = Softmax<axis=0>(s)",
        "t = Tanh(s)  k = ArgMax(t)  y = ReduceMax<keepdims=0>(k)",
        "t = ReduceSum(s, front)  y = ReduceMax<keepdims=0>(t)",
        "y = Tanh(s)",
    ],
)
def test_a_rank_that_changes_the_result_within_the_profile_blocks(rest):
    blockers = prepared(squeezing(rest)).work.blockers
    (hint,) = (blocker.hint for blocker in blockers if blocker.op == "Squeeze")
    assert "always 1, or never" in hint


def test_a_single_hit_that_changes_the_result_blocks():
    text = """(float[9,4] x, bool[9] keep) => (y) { hits = NonZero(keep)  at = Squeeze(hits)  rows = Gather(x, at)
        sums = ReduceSum(rows, front)  y = ReduceMax<keepdims=0>(sums) }"""
    assert "Squeeze" in [blocker.op for blocker in prepared(model(text, front=[0])).work.blockers]


def test_an_axis_stays_where_the_original_cannot_run_without_it():
    w = normal(4, 3)
    feeds = [{"x": normal(batch, 4, 1)} for batch in (1, 3)]
    assert_repairs(RULE, squeezing("y = Gemm(s, w)", w=w), feeds, lambda feed: [feed["x"][..., 0] @ w])


@pytest.mark.parametrize("rest", ["t = Softmax(s)  y = Reshape(t, last)", "y = ReduceSum<keepdims=0>(s)"])
def test_an_axis_stays_where_the_outputs_are_the_same_either_way(rest):
    assert_repairs(RULE, squeezing(rest), [{"x": normal(batch, 4, 1)} for batch in (1, 3)])


def test_a_static_shape_needs_no_repair():
    assert_left_alone(RULE, squeezing("y = Tanh(s)", "1,4,1"))


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceSumSquare", "ReduceLogSumExp", "ReduceMean"])
def test_a_scalar_is_reduced_as_a_vector(op):
    assert_repairs("reduced_scalar", model(f"(float x) => (float y) {{ y = {op}(x) }}"), {"x": np.float32(-1.5)})
