import numpy as np
import pytest

from tests.support import assert_repairs, assert_same, model, normal, prepared, run

WEIGHTS = {"zero": 0, "one": 1, "two": 2, "last": -1, "parts": [1, 3], "back": [1]}
FEEDS = [{"x": normal(3, 4)}, {"x": normal(6, 4)}]


def listed(text, inputs="float[n,4] x"):
    return model(f"({inputs}) => ({'int64' if 'Length' in text else 'float'}[] y) {{ {text} }}", **WEIGHTS)


@pytest.mark.parametrize(
    "text",
    [
        "e = Exp(x)  s = SequenceConstruct(x, e)  y = ConcatFromSequence<axis=-1, new_axis=1>(s)",
        "s = SplitToSequence<axis=1>(x, parts)  y = SequenceAt(s, last)",
        "s = SplitToSequence(x, two)  y = SequenceAt(s, last)",
        "s = SplitToSequence<axis=1>(x, two)  y = ConcatFromSequence<axis=0>(s)",
        "s = SplitToSequence<keepdims=0>(x)  y = ConcatFromSequence<axis=1, new_axis=1>(s)",
        "s = SplitToSequence<keepdims=0>(x, one)  y = SequenceAt(s, one)",
        "s = SplitToSequence(x, two)  y = SequenceLength(s)",
        "s = SplitToSequence(x)  r = SequenceAt(s, zero)  t = SequenceInsert(s, r, two)  u = SequenceErase(t, one)"
        "  y = ConcatFromSequence<axis=1>(u)",
        "s = SplitToSequence<axis=1>(x, parts)  t = SequenceInsert(s, x, zero)  y = ConcatFromSequence<axis=1>(t)",
        "s = SplitToSequence<keepdims=0>(x)  m = ReduceMax<keepdims=0>(x)"
        "  t = SequenceMap(s, m) <body = each (float[4] row, float k) => (float[4] out) { out = Mul(row, k) }>"
        "  y = ConcatFromSequence<axis=0, new_axis=1>(t)",
        "s = SplitToSequence<axis=1>(x, parts)"
        "  t = SequenceMap(s) <body = each (float[?,?] part) => (float[?,?] out) { out = Softmax(part) }>"
        "  y = ConcatFromSequence<axis=1>(t)",
    ],
)
def test_sequences_become_tensors(text):
    assert_repairs("sequence", listed(text), FEEDS)


def test_a_member_chosen_at_run_time():
    proto = listed("e = Exp(x)  s = SequenceConstruct(x, e)  y = SequenceAt(s, i)", "float[n,4] x, int64 i")
    assert_repairs("sequence", proto, [{"x": normal(2, 4), "i": np.array(i)} for i in (0, -1)])


def test_random_edits_of_a_list():
    random = np.random.default_rng(0)
    for _ in range(30):
        start = random.choice(["SequenceEmpty()", "SplitToSequence<axis=1>(x)"])
        lines, length = [f"s0 = {start}  c = ReduceSum(x, back)"], 0 if "Empty" in start else 4
        for step in range(1, 7):
            grows = length < 2 or random.random() < 0.6
            lines.append(f"i{step} = Constant<value_int={random.integers(-length, length + grows)}>()")
            lines.append(f"k{step} = Constant<value_float={step}.0>()  v{step} = Mul(c, k{step})")
            place = f", i{step}" if random.random() < 0.7 else ""
            edit = f"Insert(s{step - 1}, v{step}" if grows else f"Erase(s{step - 1}"
            lines.append(f"s{step} = Sequence{edit}{place})")
            length += 1 if grows else -1
        proto = listed("  ".join(lines) + "  y = ConcatFromSequence<axis=1>(s6)")
        result = prepared(proto)
        assert not result.work.blockers
        assert_same(result.run(FEEDS[0]), run(proto, FEEDS[0]))


def test_a_sequence_output_is_blocked():
    proto = model("(float[n,4] x) => (seq(float[1,4]) y) { y = SplitToSequence(x) }")
    assert any(blocker.tensor == "y" for blocker in prepared(proto).work.blockers)


def test_an_optional_that_is_always_there():
    text = "o = Optional(x)  has = OptionalHasElement(o)  v = OptionalGetElement(o)  e = Exp(v)  y = Where(has, e, x)"
    assert assert_repairs("optional", listed(text), FEEDS).ops == ["Exp"]


def test_an_optional_input_and_output_become_tensors():
    text = """(float[n,4] x, optional(float[n,4]) mask) => (optional(float[n,4]) y) {
        has = OptionalHasElement(mask)
        z = If(has) <then_branch = some () => (a) { m = OptionalGetElement(mask)  a = Mul(x, m) },
                     else_branch = no () => (b) { b = Identity(x) }>
        y = Optional(z) }"""
    feed = {"x": normal(2, 4), "mask": normal(2, 4, seed=1)}
    assert assert_repairs("optional_port", model(text), feed, lambda f: [f["x"] * f["mask"]]).ops == ["Mul"]
