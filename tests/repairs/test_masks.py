import pytest

from tests.support import assert_left_alone, assert_repairs, model, normal

FEEDS = [{"x": normal(3, 4)}, {"x": -abs(normal(2, 4))}]
HITS = "mask = Greater(x, zero)  hits = NonZero(mask)  at = Transpose<perm=[1,0]>(hits)  picked = GatherND(x, at)"


def masked(text, output="float[n,4] y"):
    weights = {"zero": normal() * 0, "front": [0], "back": [1], "flat": [-1]}
    return model(f"(float[n,4] x) => ({output}) {{ {text} }}", **weights)


def test_an_assignment_under_a_mask_needs_no_non_zero():
    proto = masked(HITS + "  a = Exp(picked)  b = Mul(a, picked)  y = ScatterND(x, at, b)")
    assert assert_repairs("masked_assignment", proto, FEEDS).ops == ["Greater", "Exp", "Mul", "Where"]


def test_an_assignment_of_whole_rows_as_pytorch_writes_it():
    text = """
        sums = ReduceSum<keepdims=0>(x, back)  mask = Greater(sums, zero)  hits = NonZero(mask)
        at = Transpose<perm=[1,0]>(hits)  rows = GatherND(x, at)  new = Tanh(rows)
        column = Unsqueeze(mask, back)  shape = Shape(x)  spread = Expand(column, shape)  all = NonZero(spread)
        places = Transpose<perm=[1,0]>(all)  count = Shape<end=1>(places)  line = Reshape(new, flat)
        cut = Slice(line, front, count)  y = ScatterND(x, places, cut)"""
    assert "CumSum" not in assert_repairs("masked_assignment", masked(text), FEEDS).ops


def test_work_that_mixes_the_hits_is_left_alone():
    proto = masked(HITS + "  a = Softmax(picked)  y = ScatterND(x, at, a)")
    assert_left_alone("masked_assignment", proto)


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "Min"])
def test_a_reduction_under_a_mask_needs_no_non_zero(kind):
    proto = masked(HITS + f"  a = Neg(picked)  y = Reduce{kind}(a)", "float[1] y")
    assert "CumSum" not in assert_repairs("masked_reduction", proto, FEEDS).ops


def test_a_reduction_of_two_different_selections_is_left_alone():
    other = "  low = Less(x, zero)  more = NonZero(low)  to = Transpose<perm=[1,0]>(more)  rest = GatherND(x, to)"
    proto = masked(HITS + other + "  a = Add(picked, rest)  y = ReduceSum(a)", "float[1] y")
    assert_left_alone("masked_reduction", proto)
