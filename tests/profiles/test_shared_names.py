"""Inputs that share a dimension's name share its size only where the operators make them."""

import numpy as np
import pytest

from tests.support import assert_same, assert_shapes_true, model, normal, prepared, run

PAIR = "float[batch,seq,4] a, float[batch,seq,4] b"
MEANS = """n = Shape<start=1,end=2>(b)  f = Cast<to=1>(n)  s = ReduceSum<keepdims=0>(b, one)  m = Div(s, f)
    t = ReduceSum<keepdims=0>(a, one)  y = Mul(t, m)"""
UNEQUAL = {"a": normal(2, 3, 4), "b": normal(2, 5, 4)}


def pair(body, inputs=PAIR):
    return model(f"({inputs}) => (y) {{ {body} }}", one=[1], two=[2], zero=[0], end=[99])


def names(result):
    return list(result.work.plan.ranges()[0])


@pytest.mark.parametrize(
    "body",
    [
        MEANS,
        "c = Concat<axis=1>(a, b)  n = Shape(c)  y = Cast<to=1>(n)",
        "t = Transpose<perm=[0,2,1]>(b)  p = MatMul(a, t)  y = Shape(p)",
        """m = Shape<start=1,end=2>(a)  n = Shape<start=1,end=2>(b)  same = Equal(m, n)  y = If(same) <
            then_branch = yes () => (p) { p = Add(a, b) },
            else_branch = no () => (q) { r = ReduceMax(b, one)  q = Sub(a, r) }>""",
    ],
)
def test_sizes_that_no_operator_joins_may_differ(body):
    proto = pair(body)
    result = prepared(proto)
    assert names(result) == ["batch", "a_1", "b_1"]
    assert any("'seq'" in note for note in result.work.notes)
    assert_same(result.run(UNEQUAL), run(proto, UNEQUAL))
    assert_shapes_true(result.path, UNEQUAL)


def test_sizes_that_meet_only_after_rounding_may_differ():
    proto = pair("p = Slice(a, zero, end, one, two)  q = Slice(b, zero, end, one, two)  r = Add(p, q)  y = Shape(b)")
    proto.graph.output.add(name="r")
    feed = {"a": normal(2, 3, 4), "b": normal(2, 4, 4)}
    assert_same(prepared(proto).run(feed), run(proto, feed))


def test_two_towers_have_a_batch_each():
    proto = pair("y = Gemm<transB=1>(a, b)", "float[batch,4] a, float[batch,4] b")
    result = prepared(proto)
    assert result.work.plan.ranges() == [{"a_0": [1, 1, 8], "b_0": [1, 1, 8]}]
    assert_shapes_true(result.path, {"a": normal(2, 4), "b": normal(3, 4)})


@pytest.mark.parametrize("body", ["y = Add(a, b)", "y = Concat<axis=2>(a, b)"])
def test_sizes_that_meet_keep_their_one_name(body):
    result = prepared(pair(body))
    assert names(result) == ["batch", "seq"]
    assert not result.work.notes


def test_a_mask_that_is_looked_up_keeps_the_names():
    body = "m = Gather<axis=1>(mask, zero)  s = ReduceSum(m)  y = Mul(a, s)"
    assert names(prepared(pair(body, "float[batch,seq,4] a, float[batch,seq] mask"))) == ["batch", "seq"]


def test_the_caches_of_all_layers_keep_their_names():
    inputs = "float[batch,1,4] x, float[batch,past,4] past_0, float[batch,past,4] past_1"
    body = "k = Concat<axis=1>(past_0, x)  h = ReduceMean(k, one)  y = Concat<axis=1>(past_1, h)"
    assert names(prepared(pair(body, inputs))) == ["batch", "past"]


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, (4096, 4096)),
        ({"dim": "seq=2:4:9"}, (9, 9)),
        ({"dim": "a_1=2:4:9,b_1=2:4:30"}, (9, 30)),
        ({"shapes": "a:2x7x4"}, (7, 7)),
    ],
)
def test_the_shared_name_still_sets_every_range(options, most):
    (profile,) = prepared(pair(MEANS), **options).profiles
    assert (profile["a"].max[1], profile["b"].max[1]) == most


def test_the_shared_name_still_fixes_every_size():
    assert [value.dims[1] for value in prepared(pair(MEANS), dim="seq=6").work.model.graph.inputs] == [6, 6]


def test_the_whole_run_checks_unequal_sizes(prepare):
    report = prepare(pair(MEANS))
    assert report.status == "ready"
    assert [port.shape for port in report.inputs] == [["batch", "a_1", 4], ["batch", "b_1", 4]]
    assert np.any(["a_1=4, b_1=6" in str(comparison) for comparison in report.comparisons])
