"""A wrong result never ends `ready`, and the report says where it starts."""

import numpy as np
import onnx

from tests.support import model, run
from trtready.repairs.catalogue import all_rules

TRILU = "(float[3,3] x) => (float[3,3] y) { e = Exp(x) \n [triangle] t = Trilu(e) \n y = Neg(t) }"


def rules_for(op):
    return [rule.name for rule in all_rules().values() if any(op in limit.ops for limit in rule.limits)]


def test_a_wrong_rule_in_a_long_model_is_named_with_a_small_repro(prepare, plant, tmp_path):
    lines = []
    for i in range(400):
        lines += [
            f"a{i} = Sin(v{i})",
            f"[scale{i}] b{i} = {'Softsign' if i == 277 else 'Mul'}(a{i}{'' if i == 277 else ', w'})",
        ]
        lines += [f"v{i + 1} = Add(b{i}, v{i})"]
    proto = model(f"(float[n,4] v0) => (float[n,4] v400) {{ {' '.join(lines)} }}", w=np.float32(0.001))
    plant("Softsign", lambda node, op: op.Tanh(node[0]))
    report = prepare(proto)
    assert (report.status, report.exit_status, report.source.nodes) == ("mismatch", 1, 1200)
    assert (report.divergence.node, report.divergence.tensor, report.divergence.rules) == (
        "scale277",
        "b277",
        ["planted"],
    )
    assert not (tmp_path / "out/model.engine").exists()
    repro = tmp_path / "out/repro"
    assert [node.op_type for node in onnx.load(repro / "model.onnx").graph.node] == ["Softsign"]
    np.testing.assert_allclose(
        run(repro / "model.onnx", np.load(repro / "inputs.npz"))[0], np.load(repro / "expected.npz")["b277"]
    )
    assert prepare(repro / "model.onnx", inputs=repro / "inputs.npz", output=tmp_path / "again").status == "mismatch"


def test_a_rule_that_is_wrong_at_one_end_of_the_profile_only(prepare, plant):
    plant(
        "Abs",
        lambda node, op: op.Mul(op.Max(node[0], op.Neg(node[0])), op.Cast(op.Less(op.dim(node[0], 0), 500), to=1)),
    )
    assert prepare(model("(float[n] x) => (float[n] y) { y = Abs(x) }"), dim="n=1:8:500").status == "mismatch"


def test_an_exact_tie_is_no_excuse_on_the_cpu(prepare, plant):
    plant(
        "ArgMax", lambda node, op: None if node.attrs.get("select_last_index") else op.redo(node, select_last_index=1)
    )
    proto = model("(float[8,64] x) => (int64[8,1] y) { r = Sign(x) \n y = ArgMax<axis=1>(r) }")
    assert prepare(proto).status == "mismatch"


def test_the_parse_check_sees_a_misread_node(prepare, tmp_path):
    report = prepare(model(TRILU), skip_rule=[*rules_for("Trilu")])
    assert (report.status, report.stage("repair_check").status) == ("mismatch", "passed")
    assert (report.stage("parse_check").status, report.divergence.node) == ("failed", "triangle")
    assert "polygraphy run" in (tmp_path / "out/repro/command.txt").read_text()
    assert prepare(model(TRILU), skip_rule=rules_for("Trilu"), parse_check=False).status == "ready"
    assert not (tmp_path / "out/repro").exists()


def test_a_comparison_that_shows_nothing_is_not_passed(prepare):
    report = prepare(model("(float[n,4] x) => (float[n,4] y) { y = Sub(x, x) }"))
    assert (report.status, report.stage("repair_check").status) == ("ready", "skipped")
    assert "not compared" in report.verdict and "not run" in report.verdict


def test_narrowing_needs_a_check_that_showed_something(prepare):
    proto = model(
        "(float[4] x) => (double[4] y) { d = Cast<to=11>(x) \n a = Abs(d) \n b = Sub(far, a) \n y = Log(b) }", far=-1.0
    )
    report = prepare(proto)
    assert report.status == "blocked" and "--inputs" in report.blockers[0].hint
    assert prepare(proto, verify=False).status == "ready"


def test_a_timestamp_that_float32_cannot_hold_is_not_ready(prepare, tmp_path):
    proto = model(
        "(int64[4] t) => (float[4] y) { d = Cast<to=11>(t) \n p = Mul(d, rate) \n s = Sin(p) \n y = Cast<to=1>(s) }",
        rate=0.37,
    )
    assert prepare(proto).status in ("mismatch", "blocked")


def test_random_draws_are_shared(prepare, plant):
    proto = model("(float[n,4] x) => (float[n,4] y) { r = RandomNormalLike(x) \n a = Softsign(r) \n y = Add(a, x) }")
    report = prepare(proto)
    assert [report.stage(name).status for name in ("repair_check", "parse_check")] == ["passed", "passed"]
    plant("Softsign", lambda node, op: op.Tanh(node[0]))
    assert prepare(proto).status == "mismatch"


def test_a_batch_that_cannot_be_freed_is_blocked(prepare):
    text = "(float[1,4] x) => (float[1,4] y) {{ {} }}"
    assert prepare(model(text.format("y = Reshape(x, to)"), to=[1, 4]), dynamic_batch=True).status == "ready"
    report = prepare(model(text.format("m = ReduceMean(x) \n y = Sub(x, m)")), dynamic_batch=True)
    assert report.status == "blocked" and "rows run singly" in report.blockers[0].reason
