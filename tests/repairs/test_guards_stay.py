"""What a node demands inside a branch holds only there: it never lets that node run when the branch is not taken."""

import numpy as np
import pytest

from tests.repairs.test_branches import BY_SIGN, GUARD, SELECTED, choice
from tests.support import assert_repairs, assert_same, build_faults, model, normal, prepared, run
from trtready.repairs.control import branches

SIGNS = ([-1, -1, -1, -1], [1, -1, -1, -1], [-1, 1, -1, 1], [1, 1, 1, 1])
HITS = [{"x": abs(normal(4, 4)) * np.array(signs, "f")[:, None]} for signs in SIGNS]
COUNT = "firsts0 = Gather<axis=1>(x, zero)  mask0 = Greater(firsts0, none)  ones = Cast<to=7>(mask0)"
COUNT += "  count = ReduceSum<keepdims=0>(ones)"


def assert_right(proto, feeds, builds=True):
    """The result must be right on every feed. Only where `builds` is false may the model be blocked instead."""
    result = prepared(proto, feeds)
    if builds or not result.work.blockers:
        assert not result.work.blockers
        for feed in feeds:
            assert_same(result.run(feed), run(proto, feed))
    if builds:
        assert not build_faults(result.path, result.profiles)
    return result


@pytest.mark.parametrize(
    ("test", "work", "builds"),
    [
        ("Greater(count, zero)", "a = Gather(rows, front)", True),
        ("Greater(count, zero)", "a = Gather(rows, flat)", True),
        ("Greater(count, one)", "a = Gather(rows, back)", True),
        ("Greater(count, zero)", "k = ArgMax<keepdims=0>(rows)  a = Gather(x, k)", True),
        ("Greater(count, one)", "best, k = TopK<axis=0>(rows, pair)  a = ReduceSum(best, front)", True),
        ("Equal(count, one)", "a = Reshape(rows, row)", False),
        ("Equal(count, one)", "s = Squeeze(rows, front)  a = Unsqueeze(s, front)", False),
        ("Equal(count, two)", "s = Add(rows, twins)  a = ReduceSum(s, front)", False),
        ("Equal(count, two)", "s = Concat<axis=1>(rows, twins)  a = ReduceSum(s, front)", False),
        ("Equal(count, two)", "s = Transpose(rows)  a = MatMul(s, twins)", False),
        ("Equal(count, two)", "p, q = Split<num_outputs=2>(rows)  a = Add(p, q)", False),
    ],
)
def test_work_on_the_hits_stays_guarded(test, work, builds):
    weights = {"pair": [2], "row": [1, 4], "twins": normal(2, 4)}
    before = f"{COUNT}  test = {test}"
    proto = choice(before, f"{SELECTED}  {work}", "b = ReduceMin(x, front)", inputs="float[4,4] x", **weights)
    assert_right(proto, HITS, builds)


@pytest.mark.parametrize("work", ["b = Gather(more, front)", "k = ArgMax<keepdims=0>(more)  b = Gather(x, k)"])
def test_a_guard_around_an_empty_tensor_stays_if_the_work_needs_an_element(work):
    again = "seconds = Gather<axis=1>(rows, zero)  found = NonZero(seconds)  to = Squeeze(found, front)"
    proto = choice(GUARD, "a = Neg(rows)", f"{again}  more = Gather(rows, to)  {work}", inputs="float[4,4] x")
    assert_right(proto, HITS, builds=False)


def test_a_size_that_only_its_guard_bounds_stays_in_the_branch():
    work = "steps = Range(zero, n, one)  halves = Cast<to=1>(steps)  a = ReduceSum<keepdims=0>(halves)"
    proto = choice("test = Less(n, most)", work, "b = Cast<to=1>(n)", inputs="int64 n", most=9)
    assert "data_size_in_branch" not in assert_right(proto, [{"n": np.array(n)} for n in (3, 2**40)], False).rules


def inner_choice(value):
    return f"""total = ReduceSum<keepdims=0>({value})  inner = Greater(total, none)
        b = If(inner) <then_branch = up () => (p) {{ p = Add(x, {value}) }},
                       else_branch = down () => (q) {{ q = Sub(x, {value}) }}>"""


def test_a_loop_that_makes_no_pass_keeps_its_first_shape():
    loop = """v = Loop(two, yes, x) <body = pool (int64 i, bool c, s) => (c, o) { r = ReduceSum(s, front)  o = Sin(r) }>
        row = Reshape(v, four)"""
    proto = choice(BY_SIGN, "a = Neg(x)", f"{loop}  {inner_choice('row')}", yes=True, four=[4])
    assert_right(proto, [{"x": sign * abs(normal(rows, 4))} for sign in (1, -1) for rows in (1, 3)])


def test_a_stand_in_for_a_result_has_no_negative_size():
    work = f"c = Conv(x, kernel)  m = ReduceMean(c, flat)  {inner_choice('m')}"
    work = work.replace("b = If", "e = If") + "  k = ReduceMax(c, flat)  b = Add(e, k)"
    before = "length = Shape<start=2>(x)  test = Less(length, five)"
    proto = choice(before, "a = Neg(x)", work, inputs="float[1,1,n] x", kernel=normal(1, 1, 5), five=[5])
    assert_right(proto, [{"x": normal(1, 1, length)} for length in (2, 7)], builds=False)


APPEND = "r = ReduceSum(s, front)  o = Concat<axis=0>(s, r)"
GROWING = (
    f"n = Clip(count, zero, four)  b = Loop(n, yes, x) <body = grow (int64 i, bool c, s) => (c, o) {{ {APPEND} }}>"
)
COUNTS = [{"x": sign * abs(normal(2, 4)), "count": np.array(count)} for sign in (1, -1) for count in (0, 3)]


def growing(work):
    return choice(BY_SIGN, "a = Neg(x)", work, inputs="float[n,4] x, int64 count", yes=True, four=4)


@pytest.mark.parametrize(
    "work",
    [
        GROWING,
        GROWING.replace("b = Loop", "v = Loop") + "  b = Tanh(v)",
        GROWING.replace("b = Loop", "v = Loop") + "  b = ReduceMean(v, front)",
    ],
)
def test_a_loop_that_grows_leaves_its_branch(work):
    assert_repairs("growing_loop_in_branch", growing(work), COUNTS)


def test_a_loop_that_grows_two_branches_deep():
    inner = GROWING.replace("b = Loop", "g = Loop")
    work = f"""more = Greater(count, one)
        b = If(more) <then_branch = on () => (g) {{ {inner} }}, else_branch = off () => (h) {{ h = Abs(x) }}>"""
    assert_right(growing(work), COUNTS, builds=False)


def test_a_loop_in_a_branch_stacks_a_count_of_rows_that_depends_on_data():
    work = """n = Clip(count, one, four)  v, rows = Loop(n, yes, x) <body = go (int64 i, bool c, s) => (c, o, r) {
        o = Sin(s)  r = ReduceSum<keepdims=0>(o, front) }>  b = Tanh(rows)"""
    assert_right(growing(work), COUNTS, builds=False)


@pytest.mark.parametrize("has_own_guard", [True, False])
def test_padding_that_does_not_help_ends_in_a_blocker(has_own_guard, monkeypatch):
    if not has_own_guard:
        monkeypatch.setattr(branches.Ops, "is_redoing", lambda self, node: False)
    blockers = prepared(growing(GROWING), COUNTS, skip_rule=["growing_loop_in_branch"]).work.blockers
    assert "If" in [blocker.op for blocker in blockers]


@pytest.mark.parametrize("step", [0.1, 0.3, 0.01, -0.1, 1 / 3, 1e-4])
@pytest.mark.parametrize("step_is_input", [False, True])
def test_a_range_of_floats_counts_as_onnx_runtime_does(step, step_is_input):
    text = "(float a, float b{}) => (float[?] y) {{ y = Range(a, b, step) }}"
    given = {"step": np.float32(step)}
    proto = model(text.format(", float step")) if step_is_input else model(text.format(""), **given)
    result = prepared(proto)
    for start, tenths in [(start, tenths) for start in (0, 0.7) for tenths in range(-2, 25)]:
        feed = {"a": start, "b": start + np.sign(step) * tenths / 10} | (given if step_is_input else {})
        assert_same(result.run(feed), run(proto, feed), atol=2e-3)


@pytest.mark.parametrize("ends", [(0.7, 1.7, 0.1), (0.7, -0.4, -0.1), (0, 1.2, 0.1)])
def test_a_constant_range_of_floats_counts_as_onnx_runtime_does(ends):
    weights = dict(zip(("a", "b", "step"), np.array(ends, "f"), strict=True))
    proto = model(
        "(float x) => (y) { r = Range(a, b, step)  n = Size(r)  f = Cast<to=1>(n)  y = Mul(f, x) }", **weights
    )
    assert_same(prepared(proto).run({"x": 1}), run(proto, {"x": 1}))


def test_a_size_leaves_a_branch_whose_guard_only_skips_zero():
    work = "steps = Range(zero, n, one)  floats = Cast<to=1>(steps)  a = ReduceSum<keepdims=0>(floats)"
    proto = choice("test = Greater(n, zero)", work, "b = Cast<to=1>(n)", inputs="int64 n")
    assert "data_size_in_branch" in assert_right(proto, [{"n": np.array(n)} for n in (3, 0, -2)]).rules
