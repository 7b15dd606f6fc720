"""Trial runs narrow a proposed profile to what the original can serve, and never one that the user gave."""

import numpy as np
import pytest

from tests.support import model
from trtready.checks import equal_rows, refused_sizes
from trtready.checks.narrowing import last_that_works


def ints(*values):
    return np.array(values, np.int64)


CONSTANTS = {"zero": ints(0), "one": ints(1), "two": ints(2)}


def unrolled(count, name="batch", start="ConstantOfShape(size)", padded=True):
    """A loop over the rows, as traced on `count` of them. Later rows keep their `start`."""
    passes = "\n".join(
        f"r{i} = Gather(padded, at{i}) t{i} = Tanh(r{i}) p{i} = Unsqueeze(at{i}, zero) "
        f"o{i + 1} = ScatterND(o{i}, p{i}, t{i})"
        for i in range(count)
    )
    text = f"""(float[{name},20] x) => (float[{name},20] y) {{
        n = Shape<end=1>(x) spare = Sub(count, n) more = Max(spare, zero)
        pads = Concat<axis=0>(zero, zero, more, zero) padded = {"Pad(x, pads)" if padded else "Identity(x)"}
        size = Shape(padded) o0 = {start}
        {passes}
        y = Slice(o{count}, zero, n, zero) }}"""
    return model(text, count=ints(count), **CONSTANTS, **{f"at{i}": ints(i) for i in range(count)})


def with_first_row(body, output="batch,20"):
    """A model that reads row 0 by its place, which gives cause to test its batch."""
    text = f"(float[batch,20] x) => (float[{output}] y) {{ first = Gather(x, zero) {body} }}"
    return model(text, **CONSTANTS, axis=np.int64(0))


def ranges(report):
    assert report.status in ("ready", "prepared"), report.verdict
    (profile,) = report.profiles
    return list(zip(profile["x"].min, profile["x"].opt, profile["x"].max, strict=True))


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: pytest.fail("a trial run was made"))


@pytest.mark.parametrize(
    ("proto", "sizes"),
    [
        (unrolled(1), (1, 1, 1)),
        (unrolled(2), (1, 1, 2)),
        (unrolled(5, "batch_size"), (1, 1, 5)),
        (unrolled(3, start="Identity(padded)"), (1, 1, 3)),
        (unrolled(2, padded=False), (2, 2, 2)),
        (model("(float[batch,20] x) => (float[batch,20] y) { y = Slice(x, zero, two, zero) }", **CONSTANTS), (1, 1, 2)),
    ],
)
def test_a_proposed_batch_stops_where_rows_are_lost(proto, sizes, prepare):
    report = prepare(proto)
    assert report.status == "ready"
    assert ranges(report)[0] == sizes
    assert any(f"a batch only up to {sizes[2]}" in note for note in report.notes)


@pytest.mark.parametrize(
    "given", [{"dim": "batch=1:2:8"}, {"dim": "batch=8"}, {"max_shapes": "x:3x20"}, {"shapes": "x:4x20"}]
)
def test_a_larger_batch_of_the_user_is_blocked(given, prepare):
    report = prepare(unrolled(2), build=False, **given)
    assert report.status == "blocked"
    assert "--dim batch=1:1:2" in report.blockers[0].hint


def test_a_batch_within_the_export_passes(prepare):
    report = prepare(unrolled(4), build=False, dim="batch=1:2:4")
    assert ranges(report)[0] == (1, 2, 4)
    assert "rows" not in report.verdict


def test_only_an_axis_that_is_called_a_batch_is_held_to_it(prepare):
    proto = unrolled(2, "n")
    assert ranges(prepare(proto, build=False, dim="n=1:2:8"))[0] == (1, 2, 8)
    proto.metadata_props.add(key="batch", value="2")
    assert prepare(proto, build=False, dim="n=1:2:8").status == "blocked"


@pytest.mark.parametrize(
    "proto",
    [
        with_first_row("y = Add(x, first)"),
        with_first_row("s = ReduceSum(x, zero) y = Add(s, first)", "1,20"),
        with_first_row("s = Slice(x, zero, two, zero) y = Add(s, first)", "kept,20"),
        with_first_row("s = CumSum(x, axis) y = Add(s, first)"),
        with_first_row("r = RandomNormalLike(x) s = Add(x, r) y = Add(s, first)"),
        with_first_row(
            "z = Sub(first, first) all = Concat<axis=0>(z, x) n = Shape<end=1>(x) "
            "before = Slice(all, zero, n, zero) y = Sub(x, before)"
        ),
    ],
    ids=["shared row", "reduction", "first two", "running sum", "draws", "difference to the row before"],
)
def test_rows_that_differ_by_design_are_not_turned_away(proto, prepare):
    assert ranges(prepare(proto, build=False, dim="batch=1:2:8"))[0] == (1, 2, 8)


def test_a_batch_past_the_budget_is_a_gap(prepare, monkeypatch):
    monkeypatch.setattr(equal_rows, "_MOST_WORK", 1)
    report = prepare(unrolled(4), dim="batch=1:2:8")
    assert "compared only up to 2 of 8" in report.verdict


def test_an_ordinary_model_pays_nothing(prepare, monkeypatch):
    forbid(monkeypatch, equal_rows, "_Rows")
    forbid(monkeypatch, refused_sizes, "_Search")
    text = "(float[batch,seq,4] x) => (float[batch,1,2] y) { c = Gather<axis=1>(x, zero) y = Slice(c, zero, two, two) }"
    assert prepare(model(text, **CONSTANTS), build=False).status == "prepared"


def runs_between(least, most, step=1):
    """A lookup that leaves its table at other lengths, by arithmetic that shape inference does not follow."""
    text = """(float[1,seq] x) => (float[1,seq] y) {
        n = Shape<start=1>(x) f = Cast<to=1>(n) square = Mul(f, f) root = Sqrt(square)
        inside = Clip(root, least, most) over = Sub(root, inside) rest = Mod<fmod=1>(root, step)
        far = Abs(over) off = Add(far, rest) sum = ReduceSum<keepdims=0>(x) nothing = Sub(sum, sum)
        place = Add(off, nothing) index = Cast<to=7>(place) gain = Gather(table, index) y = Mul(x, gain) }"""
    bounds = {"least": least, "most": most, "step": step}
    return model(text, table=np.array([2], "f"), **{name: np.float32(size) for name, size in bounds.items()})


@pytest.mark.parametrize(
    ("proto", "sizes"),
    [
        (runs_between(1, 300), (1, 300)),
        (runs_between(37, 301), (37, 301)),
        (runs_between(1, 77), (1, 77)),
        (runs_between(1, 450, step=32), (32, 448)),
        (runs_between(640, 640), (640, 640)),
    ],
)
def test_a_proposal_is_narrowed_to_what_runs(proto, sizes, prepare):
    report = prepare(proto)
    low, _, high = ranges(report)[1]
    assert (report.status, low, high) == ("ready", *sizes)
    assert any("refused sizes that were proposed" in note for note in report.notes)
    assert "does not run" not in report.verdict or sizes == (32, 448)


def test_dimensions_that_must_be_equal_are_narrowed_together(prepare):
    text = """(float[1,3,height,width] x) => (float[1,3,height,width] y) {
        s = Shape<start=2>(x) f = Cast<to=1>(s) square = Mul(f, f) root = Sqrt(square)
        long = ReduceMax(root) short = ReduceMin(root) inside = Min(short, most) off = Sub(long, inside)
        sum = ReduceSum<keepdims=0>(x) nothing = Sub(sum, sum) place = Add(off, nothing)
        index = Cast<to=7>(place) gain = Gather(table, index) y = Mul(x, gain) }"""
    report = prepare(model(text, table=np.array([2], "f"), most=np.float32(333)), build=False)
    assert [high for _, _, high in ranges(report)[2:]] == [333, 333]


def test_a_size_that_the_user_gave_is_never_narrowed(prepare):
    assert ranges(prepare(runs_between(1, 300), build=False, dim="seq=1:128:400"))[1] == (1, 128, 400)
    low, _, high = ranges(prepare(runs_between(3, 300), build=False, max_shapes="x:1x400"))[1]
    assert (low, high) == (3, 400)


@pytest.mark.parametrize("proto", [runs_between(1, 300), unrolled(2)])
def test_nothing_is_run_without_verify(proto, prepare, monkeypatch):
    forbid(monkeypatch, equal_rows, "_Rows")
    forbid(monkeypatch, refused_sizes, "_Search")
    assert prepare(proto, build=False, verify=False).status == "prepared"


def test_bisection_finds_every_boundary_in_both_directions():
    for edge in range(1, 100):
        assert last_that_works(1, 100, lambda size, edge=edge: size <= edge) == edge
        assert last_that_works(99, 0, lambda size, edge=edge: size >= edge) == edge
