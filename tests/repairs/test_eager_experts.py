"""Loops that find each expert's tokens with NonZero, and scatter its results back."""

import pytest

from tests.repairs.forms import check
from tests.repairs.positions import check_at
from tests.support import assert_same, model, normal, prepared, run

ROWS = "at = Transpose(hits) \n rows = GatherND(x, at) \n out = MatMul(rows, w)"
ELEMENTS = """at = Transpose(hits) \n wide = Expand(at, four) \n rows = GatherElements(x, wide)
    out = MatMul(rows, w)"""
BODIES = [
    f"{ROWS} \n next = ScatterND(sum, at, out)",
    f'{ROWS} \n next = ScatterND<reduction="add">(sum, at, out)',
    f'{ROWS} \n count = Shape<end=1>(x) \n back = Sub(at, count) \n next = ScatterND<reduction="max">(sum, back, out)',
    f'{ELEMENTS} \n next = ScatterElements<reduction="add">(sum, wide, out)',
    f"{ELEMENTS} \n next = ScatterElements(sum, wide, out)",
]


def experts(body, used="used = Unique(who)"):
    text = f"""(float[m,4] x) => (float y) {{
        r = MatMul(x, gate) \n who = ArgMax<axis=1, keepdims=0>(r) \n {used} \n trips = Size(used)
        y = Loop(trips, yes, x) <body = pass (int64 j, bool go, float sum) => (bool on, float next) {{
            on = Identity(go) \n e = Gather(used, j) \n mine = Equal(who, e) \n hits = NonZero(mine)
            w = Gather(stack, e) \n {body} }}> }}"""
    return model(text, gate=normal(4, 3), stack=normal(3, 4, 4), yes=True, four=[1, 4])


@pytest.mark.parametrize("body", BODIES)
def test_scatters(body):
    check("changing_shapes", experts(body))


def test_in_another_loop():
    check_at("loop", "changing_shapes", experts(BODIES[0]))


@pytest.mark.parametrize("body", BODIES[:2])
def test_every_expert_in_a_branch(body):
    check_at("branch", "data_size_kept_in_branch", experts(body, "used = Constant<value_ints=[0,1,2]>()"))


@pytest.mark.parametrize("body", [BODIES[0], BODIES[3]])
def test_classic_tensorrt_has_no_non_zero_in_a_loop_either(body):
    proto, feed = experts(body), {"x": normal(9, 4)}
    result = prepared(proto, target="tensorrt")
    assert not result.work.blockers
    assert_same(result.run(feed), run(proto, feed))
