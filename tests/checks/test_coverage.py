"""Every change needs evidence: both sides of an If, outputs that vary, and some reference that runs."""

from xml.etree import ElementTree

import numpy as np
import pytest

import trtready
from tests.support import folded, model, normal, run, write
from trtready.checks.branches import branch_probe, branches_in
from trtready.graph.save import save


@pytest.fixture
def check(prepare):
    return lambda proto, **options: prepare(proto, build=False, **options)


@pytest.fixture
def drop_erf(plant):
    plant("Erf", lambda node, op: node[0])


def branching(inputs, condition, then="a = Erf(x)", **constants):
    text = f"""(float[n,4] x{inputs}) => (float[n,4] y) {{ {condition}
        [choice] y = If(c) <then_branch = t () => (float[n,4] a) {{ {then} }}, else_branch = e () => (float[n,4] b) {{ b = Relu(x) }}> }}"""
    return model(text, **constants)


SELDOM = {
    "loud": branching("", "m = ReduceMax<keepdims=0>(x) c = Greater(m, k)", k=np.float32(300)),
    "quiet": branching("", "s = Abs(x) m = ReduceMax<keepdims=0>(s) c = Less(m, k)", k=np.float32(0.05)),
    "a rate": branching(", int64 rate", "c = Equal(rate, k)", k=np.int64(16000)),
    "a flag": branching(", bool c", ""),
    "one size": branching("", "s = Shape<end=1>(x) r = Squeeze(s) c = Equal(r, k)", k=np.int64(6)),
}


@pytest.mark.parametrize("name", SELDOM)
def test_both_sides_of_an_if_are_run(check, plant, name):
    report = check(SELDOM[name])
    assert (report.status, report.coverage.branches, report.coverage.gaps) == ("prepared", 2, [])
    assert report.coverage.branches_missed == report.coverage.branches_forced == []
    plant("Erf", lambda node, op: op.Add(node[0], 1))
    assert check(SELDOM[name]).status == "mismatch"


HASHED = "s = ReduceSum<keepdims=0>(x) w = Sin(s) c = Equal(w, k)"
"""No guess meets this condition."""


def test_a_side_that_no_input_takes_is_forced_and_named(check, plant):
    proto = branching("", HASHED, k=np.float32(0.123))
    report = check(proto)
    assert (report.status, report.coverage.branches_forced) == ("prepared", ["the then branch of 'choice'"])
    assert "The then branch of 'choice' ran only when forced to" in report.verdict
    plant("Erf", lambda node, op: node[0])
    assert check(proto).status == "mismatch"


def test_a_side_that_cannot_be_reached_is_a_gap(check):
    proto = branching("", "s = Shape<end=1>(x) r = Squeeze(s) c = Greater(r, k)", k=np.int64(5000))
    report = check(proto)
    assert (report.status, report.coverage.branches_missed) == ("prepared", ["the then branch of 'choice'"])
    assert "No input took the then branch of 'choice'." in report.verdict


def test_narrowing_in_a_side_that_no_input_takes_is_blocked(check):
    proto = branching("", HASHED, "d = Cast<to=11>(x) [wide] e = Exp(d) a = Cast<to=1>(e)", k=np.float32(0.123))
    report = check(proto)
    assert report.status == "blocked" and "no input took the then branch" in report.blockers[0].reason
    assert ("float64_arithmetic", "wide") in {(entry.rule, entry.node) for entry in report.coverage.uncovered}
    assert check(proto, verify=False).status == "prepared"


def test_branches_are_counted_inside_branches_and_loops(tmp_path):
    text = """(bool p, int64 n) => (float y) {
        y = If(p) <then_branch = t () => (float a) {
            a = Loop(n, go, one) <body = l (int64 i, bool on, float v) => (bool more, float w) {
                more = Identity(on) late = Greater(i, first)
                w = If(late) <then_branch = u () => (float c) { c = Exp(v) }, else_branch = z () => (float d) { d = Sin(v) }> }> },
            else_branch = e () => (float b) { b = Cast<to=1>(n) }> }"""
    whole = folded(model(text, go=np.bool_(True), one=np.float32(1), first=np.int64(0))).work.model
    save(branch_probe(whole), tmp_path / "probe.onnx")
    assert [branch.is_then for branch in branches_in(whole.graph)] == [True, True, False, False]
    for feed, counts in (((True, 3), [1, 2, 1, 0]), ((True, 0), [1, 0, 0, 0]), ((False, 3), [0, 0, 0, 1])):
        assert run(tmp_path / "probe.onnx", dict(zip("pn", feed, strict=True)))[0].tolist() == counts


def test_an_output_that_stays_constant_gets_inputs_from_the_graphs_constants(check, drop_erf):
    text = "(float[n,4] x) => (float[n,4] y, float[n,4] z) { s = Sub(x, k) r = Relu(s) y = Erf(r) z = Tanh(x) }"
    assert check(model(text, k=np.float32(900))).status == "mismatch"


NEVER = "(float[n,4] x) => (float[n,4] y, float[n,4] z) {{ {} t = Tanh(e) s = Sub(t, k) y = Relu(s) z = Sin(x) }}"


def test_before_an_output_that_never_varies_the_last_tensor_that_does_is_compared(check, plant):
    proto = model(NEVER.format("[early] e = Erf(x)"), k=np.float32(2))
    report = check(proto)
    assert (report.status, report.coverage.silent_outputs) == ("prepared", {"y": "constant"})
    assert "'y' was always constant, so it was compared only up to the last tensors that vary." in report.verdict
    plant("Erf", lambda node, op: op.Sin(node[0]))
    assert check(proto).divergence.node == "early"


def test_the_scores_behind_a_label_are_compared_too(check, plant):
    text = "(float[1,8] x) => (int64[1] y) { h = MatMul(x, w) e = Erf(h) y = ArgMax<axis=1, keepdims=0>(e) }"
    plant("Erf", lambda node, op: op.Tanh(node[0]))
    assert check(model(text, w=normal(8, 4) / 4)).status == "mismatch"


def test_an_output_that_cannot_vary_is_no_gap(check):
    report = check(
        model(
            "(float[2,4] x) => (float[2,4] y, float[0,4] none) { s = Shape(x) y = ConstantOfShape(s) none = Slice(x, zero, zero) }",
            zero=[0],
        )
    )
    assert (report.stage("repair_check").status, report.coverage.gaps) == ("passed", [])


def test_an_index_with_an_offset_is_found(check, drop_erf):
    text = "(int64[n] day) => (float[n,4] y) { k = Sub(day, first) e = Gather(table, k) y = Erf(e) }"
    assert check(model(text, first=np.int64(19000), table=normal(30, 4))).status == "mismatch"


UNGUESSABLE = model(
    "(int64[4] key) => (float[4,4] y) { m = Mul(key, odd) k = Sub(m, start) [lookup] y = Gather(table, k) }",
    odd=np.int64([7, 11, 13, 17]),
    start=np.int64([7, 11, 13, 17]) * 123456,
    table=normal(30, 4),
)


def test_a_model_that_no_reference_runs_is_blocked_at_the_node_that_fails(check, tmp_path):
    report = check(UNGUESSABLE)
    assert (report.status, report.blockers[0].node) == ("blocked", "lookup")
    assert "--inputs" in report.blockers[0].hint and "--no-verify" in report.blockers[0].hint
    np.save(tmp_path / "keys.npy", np.int64([0, 1, 2, 1]) + 123456)
    assert check(UNGUESSABLE, inputs=tmp_path / "keys.npy").status == "prepared"
    assert check(UNGUESSABLE, verify=False).status == "prepared"


def test_build_all_names_a_gap_in_its_table_and_in_junit(cli, tmp_path):
    source = write(model(NEVER.format("e = Erf(x)"), k=np.float32(2)))
    (tmp_path / "plan.toml").write_text(
        f"[[model]]\npath = '{source}'\nbuild = false\nbenchmark = false\ncache = false\n"
    )
    outcome = cli("build-all", "plan.toml", "--junit", "results.xml")
    assert (
        outcome.status == 0 and "'y' was always constant" in outcome.out and "left something unchecked" in outcome.out
    )
    assert "'y' was always constant" in ElementTree.parse(tmp_path / "results.xml").findtext(".//system-out")


def test_the_engine_runs_both_sides_too(simulated_gpu, tmp_path):
    options = {"output": tmp_path / "out", "target": "rtx", "benchmark": False}
    assert trtready.prepare(write(SELDOM["loud"]), **options).coverage.gaps == []
    simulated_gpu.set(fault="outputs['y'] += inputs['x'].max() > 300")
    assert trtready.verify(tmp_path / "out").status == "mismatch"
