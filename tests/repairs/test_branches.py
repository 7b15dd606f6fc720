import numpy as np
import pytest

from tests.support import assert_left_alone, assert_repairs, assert_same, model, normal, prepared, run

WEIGHTS = {"zero": 0, "one": 1, "two": 2, "front": [0], "back": [1], "flat": [-1], "none": np.float32(0)}
BY_SIGN = "sum = ReduceSum<keepdims=0>(x)  test = Greater(sum, none)"
BY_WIDTH = "width = Shape<start=1>(x)  test = Equal(width, back)"
BOTH_SIGNS = [{"x": abs(normal(3, 4))}, {"x": -abs(normal(2, 4))}]
SELECTED = """firsts = Gather<axis=1>(x, zero)  mask = Greater(firsts, none)  hits = NonZero(mask)
    at = Squeeze(hits, front)  rows = Gather(x, at)"""
GUARD = SELECTED + "  size = Size(rows)  test = Equal(size, zero)"


def choice(before, then, otherwise, after="y = Identity(z)", inputs="float[n,4] x", outputs="float[] y", **weights):
    """The branches make `a` and `b`, and the If `z`."""
    branches = f"then_branch = yes () => (a) {{ {then} }}, else_branch = no () => (b) {{ {otherwise} }}"
    return model(f"({inputs}) => ({outputs}) {{ {before}  z = If(test) <{branches}>  {after} }}", **WEIGHTS, **weights)


def squeeze_or_not(after, **weights):
    return choice(BY_WIDTH, "a = Squeeze(x, back)", "b = Identity(x)", after, "float[n,m] x", **weights)


def test_readers_move_into_branches_of_different_rank():
    proto = choice(BY_SIGN, "a = Unsqueeze(x, back)", "b = Tanh(x)", "e = Exp(z)  f = Add(e, z)  y = Reshape(f, flat)")
    assert_repairs("branches_disagree", proto, BOTH_SIGNS)


def test_squeeze_or_not_before_readers_of_the_shape():
    proto = squeeze_or_not("s = Shape(z)  n = Gather(s, front)  to = Concat<axis=0>(n, flat)  y = Reshape(z, to)")
    assert_repairs("branches_disagree", proto, [{"x": normal(2, 3)}, {"x": normal(3, 1)}])


def test_a_branch_whose_reader_could_never_run_is_dropped():
    proto = squeeze_or_not("y = Transpose<perm=[1,0]>(z)")
    assert "If" not in assert_repairs("branches_disagree", proto, {"x": normal(2, 3)}).ops


def test_an_output_of_either_rank_is_blocked_unless_the_ranges_decide():
    proto = squeeze_or_not("y = Relu(z)")
    (blocker,) = prepared(proto, dim=["m=1:2:4"]).work.blockers
    assert "different ranks" in blocker.reason
    assert_repairs("branch_never_taken", proto, {"x": normal(2, 3)}, dim=["m=2:3:4"])


def test_branches_that_agree_are_left_alone():
    assert not prepared(choice(BY_SIGN, "a = Neg(x)", "b = Tanh(x)")).rules


SUPPRESS = """top = ReduceMax<keepdims=0>(rows)  moved = Add(rows, top)  boxes = Unsqueeze(moved, front)
    score = Gather<axis=1>(rows, one)  scores = Unsqueeze(score, both)  picks = NonMaxSuppression(boxes, scores, many)
    b = Gather<axis=1>(picks, two)"""


def test_a_guard_goes_when_the_work_is_right_for_nothing_too():
    proto = choice(GUARD, "a = Constant<value=int64[0]{}>()", SUPPRESS, outputs="int64[?] y", both=[0, 1], many=[9])
    assert "If" not in assert_repairs("guard_around_empty", proto, BOTH_SIGNS).ops
    classic = prepared(proto, target="tensorrt", dim=["n=1:4:9"]).ops
    assert {"NonZero", "NonMaxSuppression"} <= set(classic)
    assert "If" not in classic


def test_a_guard_with_a_result_of_its_own_stays():
    proto = choice(GUARD, "a = Constant<value=int64[1]{-1}>()", SUPPRESS, outputs="int64[?] y", both=[0, 1], many=[9])
    assert "If" in assert_repairs("guard_around_empty", proto, BOTH_SIGNS).ops


def test_work_that_would_fail_on_nothing_stays_behind_its_guard():
    work = """head = Gather(rows, zero)  score = MatMul(rows, head)  near = Greater(score, none)  found = NonZero(near)
        index = Squeeze(found, front)  b = Gather(rows, index)"""
    proto = choice(GUARD, "a = Constant<value=float[1,4]{1,2,3,4}>()", work)
    result = assert_repairs("data_size_kept_in_branch", proto, [*BOTH_SIGNS, {"x": normal(9, 4)}])
    assert "guard_around_empty" not in result.rules


def test_a_selection_moves_out_of_its_branch():
    proto = choice(BY_SIGN, SELECTED + "  a = Exp(rows)", "b = Neg(x)")
    assert_repairs("data_size_in_branch", proto, [*BOTH_SIGNS, {"x": normal(9, 4) + 0.5}])


@pytest.mark.parametrize("past", [2, 0])
def test_a_decoder_merged_with_its_cached_form(past):
    inputs = "float[n,2,s,4] x, float[n,2,p,4] past, bool[1] test"
    proto = choice("", "k = Tanh(x)  a = Concat<axis=2>(past, k)", "b = Tanh(x)", inputs=inputs)
    feeds = [
        {"x": normal(2, 2, 1, 4), "past": normal(2, 2, 3, 4), "test": np.array([True])},
        {"x": normal(1, 2, 5, 4), "past": normal(1, 2, past, 4), "test": np.array([False])},
    ]
    assert_repairs("branch_sizes_differ", proto, feeds)
    assert_left_alone("branch_sizes_differ", proto, target="tensorrt")


def test_results_that_differ_along_several_axes():
    proto = choice(BY_SIGN, "a = Tile(x, twice)", "b = Neg(x)", inputs="float[n,4,m] x", twice=[1, 2, 2])
    assert_repairs("branch_sizes_differ", proto, [{"x": abs(normal(2, 4, 3))}, {"x": -abs(normal(3, 4, 1))}])


def test_lists_of_one_length_leave_an_if_as_tensors():
    then, otherwise = "e = Exp(x)  a = SequenceConstruct(x, e)", "m = Neg(x)  b = SequenceConstruct(m, m)"
    proto = choice(BY_SIGN, then, otherwise, "p = SequenceAt(z, zero)  q = SequenceAt(z, one)  y = Mul(p, q)")
    assert assert_repairs("lists_from_branches", proto, BOTH_SIGNS).ops.count("If") == 1


def test_lists_of_different_lengths():
    proto = choice(
        BY_SIGN, "a = SequenceConstruct(x)", "b = SequenceConstruct(x, x)", "y = ConcatFromSequence<axis=0>(z)"
    )
    assert_repairs("branches_disagree", proto, BOTH_SIGNS)


def test_an_optional_from_an_if():
    use = """has = OptionalHasElement(z)  y = If(has) <then_branch = some () => (p) { p = OptionalGetElement(z) },
        else_branch = no () => (q) { q = Neg(x) }>"""
    proto = choice(BY_SIGN, "e = Exp(x)  a = Optional(e)", "b = Optional<type=float[n,4]>()", use)
    assert_repairs("branches_disagree", proto, BOTH_SIGNS)


def test_a_random_branch_is_never_copied():
    then = "r = RandomNormalLike(x)  a = Unsqueeze(r, front)"
    proto = choice(BY_SIGN, then, "b = Neg(x)", "p = Reshape(z, flat)  q = ReduceSum<keepdims=0>(z)  y = Sub(p, q)")
    assert assert_left_alone("branches_disagree", proto).work.blockers


def test_an_unread_result_of_an_if_does_not_block():
    branches = """then_branch = yes () => (a, c) { a = Unsqueeze(x, front)  c = Exp(x) },
        else_branch = no () => (b, d) { b = Neg(x)  d = Abs(x) }"""
    proto = model(f"(float[n,4] x) => (float[] y) {{ {BY_SIGN}  z, y = If(test) <{branches}> }}", **WEIGHTS)
    result = prepared(proto)
    assert not result.work.blockers
    for feed in BOTH_SIGNS:
        assert_same(result.run(feed), run(proto, feed))


def test_ifs_within_ifs_become_a_row():
    def nest(level):
        if level == 5:
            return "r5 = MatMul(x, w)"
        return f"""k{level} = Constant<value_float={level}.0>()  c{level} = Greater(sum, k{level})
            r{level} = If(c{level}) <then_branch = a{level} () => (r{level + 1}) {{ {nest(level + 1)} }},
                else_branch = b{level} () => (e{level}) {{ e{level} = Add(x, k{level}) }}>"""

    proto = model(f"(float[n,4] x) => (float[n,4] r0) {{ sum = ReduceSum<keepdims=0>(x)  {nest(0)} }}", w=normal(4, 4))
    assert_repairs("nested_control", proto, [{"x": np.full((n, 4), 0.4, "f")} for n in (1, 2, 4)] + BOTH_SIGNS[1:])
    assert_left_alone("nested_control", proto, dim=["n=3"])


def test_an_inner_branch_that_would_fail_runs_only_when_taken():
    inner = """count = Shape<end=1>(x)  long = Greater(count, back)
        a = If(long) <then_branch = deep () => (p) { second = Gather(x, one)  p = Add(x, second) },
                      else_branch = flat () => (q) { q = Exp(x) }>"""
    assert_repairs("nested_control", choice(BY_SIGN, inner, "b = Neg(x)"), [*BOTH_SIGNS, {"x": abs(normal(1, 4))}])


def test_a_size_that_an_if_chooses():
    before = "rows = Shape<end=1>(x)  test = Greater(rows, pair)"
    proto = choice(before, "a = Add(rows, back)", "b = Identity(rows)", "y = ConstantOfShape(z)", pair=[2])
    assert_repairs("size_from_input", proto, BOTH_SIGNS)


TWO_LOOPS = """
    u = Loop(two, yes, x) <body = first (int64 i, bool c, float[] s) => (bool d, t) { d = Identity(c)  t = Sin(s) }>
    a = Loop(two, yes, x) <body = then (int64 j, bool e, float[] v) => (bool f, w) { f = Identity(e)  w = Add(v, u) }>"""


def test_a_loop_that_reads_an_earlier_one():
    assert_repairs(
        "loop_reads_loop", model(f"(float[n,4] x) => (float[n,4] a) {{ {TWO_LOOPS} }}", two=2, yes=True), BOTH_SIGNS
    )


def test_loops_that_feed_each_other_in_a_branch():
    assert_repairs("nested_control", choice(BY_SIGN, TWO_LOOPS, "b = Neg(x)", yes=True), BOTH_SIGNS)
