import json

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import trtready
from tests.support import assert_same, dense, model, normal, run, write
from trtready.backends.tensorrt.faults import Fault
from trtready.pipeline.blame import blame
from trtready.repairs.catalogue import all_rules
from trtready.report.codec import read_report
from trtready.speed.catalogue import RULES as SPEED_RULES
from trtready.target import limits

UNKNOWN = """(float[n,4] x) => (float[n,4] y) { h = Relu(x) \n [first] a = ext.Pool(h) \n [second] b = ext.Pool(a)
    [third] y = ext.Other(b) }"""
GRAPH_ONLY = {"target": "rtx", "build": False, "verify": False, "benchmark": False}


def test_the_whole_road(tmp_path):
    report = trtready.prepare(write(dense(600)), output=tmp_path / "out", target="rtx")
    assert (report.status, report.exit_status, report.blockers) == ("ready", 0, [])
    assert sorted(report.files) == sorted(path.name for path in (tmp_path / "out").iterdir())
    assert (tmp_path / "out/model.engine").stat().st_size == report.engine.bytes > 600 * 600 * 4
    assert report.stage("repair_check").status == report.stage("build").status == "passed"
    assert report.benchmark.on_gpu == (report.engine.gpu is not None) == ("was not run" not in report.verdict)
    assert read_report(tmp_path / "out/report.json") == report
    (tmp_path / "out").rename(tmp_path / "moved")
    assert_same(run(tmp_path / "moved/model.onnx", {"x": normal(2, 600)}), run(dense(600), {"x": normal(2, 600)}))


def test_every_blocker_is_listed_with_a_starter_script(prepare, tmp_path):
    report = prepare(model(UNKNOWN, domains={"ext": 1}))
    assert (report.status, [blocker.node for blocker in report.blockers]) == ("blocked", ["first", "second", "third"])
    assert [node.op_type for node in onnx.load(tmp_path / "out/repro/model.onnx").graph.node] == ["Pool"]
    script = report.blockers[0].script.replace("node.op == 'Pool'", "node.domain")
    (tmp_path / "edit.py").write_text(script.replace("MyPlugin", "Tanh"))
    assert prepare(model(UNKNOWN, domains={"ext": 1}), surgery=tmp_path / "edit.py").status == "ready"


def test_surgery_sees_the_weights_and_its_faults_are_one_line(prepare, tmp_path):
    script = tmp_path / "edit.py"
    script.write_text("def double(graph):\n    w = graph.tensors()['w']\n    w.values = w.values * 2\n")
    prepare(dense(), surgery=script, **GRAPH_ONLY)
    assert_same(run(tmp_path / "out/model.onnx", {"x": normal(1, 64)}), [2 * run(dense(), {"x": normal(1, 64)})[0]])
    script.write_text("def edit(graph):\n    graph.tensors()['lost']\n")
    with pytest.raises(trtready.InputError, match="line 2: KeyError"):
        prepare(dense(), surgery=script)


def test_outputs_cut_the_graph(prepare):
    report = prepare(model(UNKNOWN, domains={"ext": 1}), outputs="h")
    assert (report.status, [output.name for output in report.outputs]) == ("ready", ["h"])
    with pytest.raises(trtready.InputError, match="no tensor 'hh'"):
        prepare(model(UNKNOWN, domains={"ext": 1}), outputs="hh")


def test_models_from_memory_are_left_as_they_are(tmp_path):
    proto = dense()
    for source in (proto, gs.import_onnx(dense())):
        assert trtready.prepare(source, output=tmp_path / "out", **GRAPH_ONLY).status == "prepared"
        assert_same(run(tmp_path / "out/model.onnx", {"x": normal(1, 64)}), run(dense(), {"x": normal(1, 64)}))
    assert proto == dense()
    with pytest.raises(trtready.InputError, match="did you mean 'output'"):
        trtready.prepare(proto, ouptut="x")


def test_a_fault_that_names_no_node_is_narrowed_down(prepare, monkeypatch, tmp_path):
    """The builder's real refusal of a long TopK, with the node's name taken out of it."""

    def without_names(context, prepared, profiles, faults, seconds):
        return blame(context, prepared, profiles, [Fault(fault.stage, fault.message) for fault in faults], seconds)

    monkeypatch.setattr("trtready.pipeline.build.blame", without_names)
    monkeypatch.setattr("trtready.target.Target.refusals", lambda self, node: ())
    monkeypatch.setattr("trtready.pipeline.graph_stage.blockers_in_profiles", lambda *_: [])
    lines = [f"v{i + 1} = Sin(v{i})" for i in range(12)]
    lines[7] = "[sort] v8, order = TopK(v7, k)"
    proto = model(f"(float[6000] v0) => (float[] v12) {{ {' '.join(lines)} }}", k=[5000])
    report = prepare(proto, verify=False, skip_rule="long_top_k")
    assert (report.status, [blocker.node for blocker in report.blockers]) == ("blocked", ["sort"])
    assert len(onnx.load(tmp_path / "out/repro/model.onnx").graph.node) == 1


def test_tensorrt_has_the_last_word_on_a_predicted_refusal(prepare, monkeypatch):
    name = next(name for name, limit in limits().items() if not limit.silent and "TopK" in limit.ops)
    monkeypatch.setattr("trtready.target.Target.refusals", lambda self, node: (name,))
    skipped = {"skip_rule": [rule.name for rule in all_rules().values() if rule.family != "files"]}
    text = "(float[6000] x) => (float[] y) { y, order = TopK(x, k) }"
    assert prepare(model(text, k=[5]), **skipped).status == "ready"
    assert prepare(model(text, k=[5000]), **skipped).blockers[0].reason == limits()[name].reason


def test_a_machine_that_cannot_build_still_prepares(cli, monkeypatch):
    monkeypatch.setattr("trtready.backends.machine.is_installed", lambda target: False)
    outcome = cli("prepare", write(dense()), "-o", "out", "--target", "tensorrt", "--no-benchmark", "--json")
    assert (outcome.status, outcome.report["status"]) == (3, "prepared")
    assert "pip install" in outcome.report["verdict"] and "model.engine" not in outcome.report["files"]
    outcome = cli("prepare", write(dense()), "-o", "out", "--target", "tensorrt", "--no-build", "--no-benchmark")
    assert outcome.status == 0 and "trtexec --stronglyTyped --onnx=model.onnx" in outcome.out


def test_real_inputs_are_used(prepare, tmp_path):
    np.save(tmp_path / "real.npy", normal(3, 64, dtype=np.float64))
    report = prepare(dense(), inputs=tmp_path / "real.npy")
    assert report.comparisons[0].inputs == "real.npy" and report.dims == [{"batch": [1, 3, 8]}]


def test_verify_notices_files_that_do_not_belong(prepare, tmp_path):
    prepare(dense(32), output=tmp_path / "other")
    prepare(dense())
    report = tmp_path / "out/report.json"
    stored = json.loads(report.read_text())
    report.write_text(json.dumps(stored | {"engine": stored["engine"] | {"version": "1.0.0.1"}}))
    with pytest.raises(trtready.MachineError, match=r"built with TensorRT for RTX 1\.0\.0\.1"):
        trtready.verify(tmp_path / "out")
    (tmp_path / "other/model.engine").replace(tmp_path / "out/model.engine")
    with pytest.raises(trtready.InputError, match=r"model\.engine does not belong"):
        trtready.verify(tmp_path / "out")


def test_every_rule_has_a_page():
    assert [rule.name for rule in trtready.rules()] == [*all_rules(), *SPEED_RULES]
    assert not [rule.name for rule in trtready.rules() if not rule.summary.endswith(".")]


LENGTH = """(float[1,1,n] x) => (float[] y) { e = Exp(x) \n s = ReduceSum<keepdims=0>(e) \n [count] c = Cast<to=7>(s)
    r = Range(zero, c, one) \n f = Cast<to=1>(r) \n y = Sin(f) }"""


def test_inputs_that_pass_the_size_limit_are_no_mismatch(prepare, tmp_path):
    proto = model(LENGTH, zero=0, one=1)
    report = prepare(proto, size_limit=64)
    assert report.status == "ready" and any("passes --size-limit" in note for note in report.notes)
    np.save(tmp_path / "long.npy", np.ones((1, 1, 100), np.float32))
    report = prepare(proto, size_limit=64, inputs=tmp_path / "long.npy")
    assert report.status == "blocked" and report.blockers[0].hint == "Raise --size-limit."
