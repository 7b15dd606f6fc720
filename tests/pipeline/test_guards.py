"""What must keep a run from ending `ready`, or must show in its verdict."""

import dataclasses

import numpy as np
import pytest

import trtready
from tests.support import dense, model, write
from trtready.backends.tensorrt.builder import EngineBuilder
from trtready.backends.tensorrt.readback import translate
from trtready.repairs.catalogue import all_rules
from trtready.shapes.registry import RULES, Out
from trtready.target import limits

NO_RULES = [rule.name for rule in all_rules().values() if rule.on_node or rule.on_model]
EXP = "(float[3] x) => (float[3] y) { [only] y = Exp(x) }"


def test_a_bug_in_the_readback_is_our_fault_and_never_ready(prepare, monkeypatch, internal_faults, tmp_path):
    monkeypatch.setitem(translate.TRANSLATIONS, "UNARY", lambda op, layer: None + 1)
    report = prepare(model(EXP))
    assert (report.status, report.exit_status, report.stage("parse_check").skip) == ("prepared", 3, "fault")
    assert "internal fault" in report.verdict and "TypeError" in internal_faults[0]
    assert not (tmp_path / "out/model.engine").exists()


def test_the_verdict_names_a_parse_check_that_did_not_run(prepare, monkeypatch):
    assert "What TensorRT parsed" not in prepare(model(EXP)).verdict
    assert "What TensorRT parsed was not checked (--no-parse-check" in prepare(model(EXP), parse_check=False).verdict
    monkeypatch.delitem(translate.TRANSLATIONS, "UNARY")
    report = prepare(model(EXP))
    assert (report.status, report.stage("parse_check").skip) == ("ready", "unreadable")
    assert "What TensorRT parsed was not checked" in report.verdict


def test_a_parsed_network_that_crashes_is_a_mismatch(prepare, monkeypatch):
    def out_of_range(op, layer):
        return op.Gather(op.input(layer), [0, 1, 99], axis=0)

    monkeypatch.setitem(translate.TRANSLATIONS, "UNARY", out_of_range)
    report = prepare(
        model("(float[n] x) => (float[n] y) { a = Relu(x) \n [broken] b = Exp(a) \n y = Tanh(b) }"), dim="n=3:4:5"
    )
    assert (report.status, report.divergence.node) == ("mismatch", "broken")
    assert "parsed network fails" in report.verdict


def test_inferred_shapes_are_held_to_the_real_ones(prepare, monkeypatch):
    monkeypatch.setitem(RULES, "Exp", lambda node, solver: Out([node[0].dims[0] + 1]))
    report = prepare(model("(float[n] x) => (float[] y) { y = Exp(x) }"), build=False)
    assert report.status == "mismatch" and "was inferred as" in report.verdict


@pytest.mark.parametrize(
    ("change", "words"),
    [({"dtype": "float16"}, "type float16"), ({"shape": [4]}, "shape [4]"), ({"name": "other"}, "no output 'y'")],
)
def test_tensorrts_boundary_must_be_the_models(prepare, monkeypatch, change, words):
    parse = EngineBuilder.parse

    def misread(builder, path):
        parsed = parse(builder, path)
        return dataclasses.replace(parsed, outputs=[dataclasses.replace(port, **change) for port in parsed.outputs])

    monkeypatch.setattr(EngineBuilder, "parse", misread)
    report = prepare(model(EXP), verify=False)
    assert report.status == "blocked" and words in report.blockers[0].reason


@pytest.fixture
def refuse(monkeypatch):
    """Makes the tables refuse every node, for a limit that is silent or is not."""

    def plant(silent):
        name = next(name for name, limit in limits().items() if limit.silent == silent and limit.ops)
        monkeypatch.setattr("trtready.target.Target.refusals", lambda self, node: (name,))
        return limits()[name].reason

    return plant


def test_only_passed_checks_overrule_the_tables(prepare, refuse):
    reason = refuse(silent=False)
    assert prepare(model(EXP), skip_rule=NO_RULES).status == "ready"
    for unchecked in ({"parse_check": False}, {"verify": False}, {"build": False}):
        report = prepare(model(EXP), skip_rule=NO_RULES, **unchecked)
        assert (report.status, report.blockers[0].reason) == ("blocked", reason)


def test_a_silent_limit_is_no_mere_prediction(prepare, refuse):
    reason = refuse(silent=True)
    report = prepare(model(EXP), skip_rule=NO_RULES)
    assert (report.status, report.blockers[0].reason) == ("blocked", reason)


def test_require_gpu_refuses_an_engine_that_was_not_compared(simulated_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr("trtready.checks.engine._references", lambda setup: iter(()))
    source, options = write(model(EXP)), {"target": "rtx", "benchmark": False}
    report = trtready.prepare(source, output=tmp_path / "strict", require_gpu=True, **options)
    assert (report.status, report.exit_status) == ("prepared", 3) and "--require-gpu" in report.verdict
    report = trtready.prepare(source, output=tmp_path / "lenient", **options)
    assert (report.status, report.stage("parse_check").status) == ("ready", "passed")
    assert "The engine itself was not checked" in report.verdict


def test_an_engine_for_another_profile_is_not_taken_from_the_cache(prepare, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = write(dense())
    narrow, wide = (prepare(source, cache=True, dim=sizes) for sizes in ("batch=1:2:4", "batch=1:2:64"))
    assert narrow.hashes["model.onnx"] == wide.hashes["model.onnx"]
    assert not any("cache" in note for note in wide.notes)


def test_a_time_out_is_paid_once_and_blocks(tmp_path, monkeypatch):
    from trtready.backends.onnxruntime import Runtime

    text = """(float[4] x) => (float[4] y) { y = Loop(n, go, x) <body = b (int64 i, bool on, float[4] v) => (bool more, float[4] w) {
        more = Identity(on) t = Tanh(v) w = Add(t, x) }> }"""
    runs, run = [], Runtime.run
    monkeypatch.setattr(Runtime, "run", lambda *arguments: runs.append(1) or run(*arguments))
    proto = model(text, n=np.int64(2**31 - 2), go=np.bool_(True))
    report = trtready.prepare(proto, output=tmp_path / "out", target="rtx", build=False, timeout=2)
    assert (report.status, len(runs)) == ("blocked", 1) and "--timeout" in report.blockers[0].hint


def test_half_precision_takes_a_random_operator(prepare):
    proto = model("(float[1,4] x) => (float[1,4] y) { r = RandomNormalLike(x) \n y = Add(x, r) }")
    assert prepare(proto, precision="fp16", build=False).stage("precision").status == "passed"
