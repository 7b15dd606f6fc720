"""The untouched file has the first word, and onnx.reference overrules ONNX Runtime only for listed faults."""

import numpy as np
import onnx
import pytest

from tests.support import folded, model, normal, run
from trtready.checks.runtime_faults import _ONNX_RUNTIME_FAULTS, evaluator_knows, known_faults
from trtready.graph.files import Source
from trtready.graph.load import load
from trtready.rewrite import opsets
from trtready.rewrite.rule import Phase


def references_of(report):
    return {comparison.reference for comparison in report.comparisons if comparison.stage == "repair_check"}


def test_a_repair_may_not_reinterpret_a_node_that_runs(prepare, plant):
    plant("Erf", lambda node, op: op.Tanh(node[0]), kind="interpretation", phase=Phase.MEND)
    report = prepare(model("(float[n,4] x) => (float[n,4] y) { y = Erf(x) }"), build=False)
    assert (report.status, references_of(report)) == ("mismatch", {"the original on ONNX Runtime (CPU)"})


def test_a_fault_of_the_loaders_is_not_shared_by_the_reference(prepare, monkeypatch):
    from trtready.graph.load import Reader

    attribute = Reader.attribute
    monkeypatch.setattr(Reader, "attribute", lambda self, proto, scope: 2 * attribute(self, proto, scope))
    proto = model("(float[n,4] x) => (float[n,4] y) { y = LeakyRelu<alpha=0.1>(x) }")
    assert prepare(proto, build=False).status == "mismatch"


def test_the_file_itself_is_run_with_its_weights_where_they_lie(prepare, monkeypatch, tmp_path):
    def no_other(*_):
        raise AssertionError("the file itself did not run")

    monkeypatch.setattr("trtready.checks.originals.Originals.with_repairs", no_other)
    monkeypatch.setattr("trtready.checks.runnable.serialise", no_other)
    proto = model(
        "(float[n,64] x) => (float[n,64] y) { h = MatMul(x, w) y = Add(h, b) }", w=normal(64, 64), b=normal(64)
    )
    onnx.save(proto, tmp_path / "inside.onnx")
    onnx.save(proto, tmp_path / "beside.onnx", save_as_external_data=True, size_threshold=0)
    for name in ("inside", "beside"):
        assert prepare(tmp_path / f"{name}.onnx", build=False).stage("repair_check").status == "passed"


OLD_SOFTMAX = """(float[2,3,4] x, int64[2,3,4] k) => (float[2,3,4] y) {
    [mixed] a = Mul(x, k) \n [old] y = Softmax<axis=1>(a) }"""


def test_an_old_opset_keeps_its_meaning_beside_an_invalid_node(prepare):
    assert prepare(model(OLD_SOFTMAX, 11), build=False).stage("repair_check").status == "passed"


def test_a_fault_of_the_upgrade_is_caught_though_the_original_does_not_run(prepare, monkeypatch):
    monkeypatch.setattr(opsets, "upgrade", lambda node, version, op: None)
    assert prepare(model(OLD_SOFTMAX, 11), build=False).status == "mismatch"


@pytest.mark.parametrize(
    ("text", "opset", "knows"),
    [
        ("y = Softmax<axis=1>(x)", 11, False),
        ("y = Softmax<axis=1>(x)", 13, True),
        ("y = Softmax<axis=-1>(x)", 11, True),
        ("y = LSTM<hidden_size=1, clip=1.0>(x, x, x)", 14, False),
        ("y = Add<broadcast=1>(x, x)", 6, False),
    ],
)
def test_what_onnx_reference_is_not_asked(text, opset, knows):
    loaded = load(Source(model(f"(float[2,3,4] x) => (float[] y) {{ {text} }}", opset), None))
    assert evaluator_knows(loaded.graph.walk()) is knows


@pytest.mark.parametrize("pool", ["AveragePool", "LpPool", "MaxPool"])
def test_a_listed_fault_of_onnx_runtimes_is_overruled(prepare, pool):
    call = f'{pool}<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(x)'
    text = f"(float[1,1,9] x) => (float[] y) {{ y = {call} }}"
    assert run(model(text), {"x": normal(1, 1, 9)})[0].shape != (1, 1, 9)  # SAME padding must keep the length.
    assert known_faults(folded(model(text)).work.model)
    report = prepare(model(text), build=False)
    assert report.stage("repair_check").status == "passed" and any("dilation" in note for note in report.notes)


def test_onnx_reference_overrules_no_other_node_even_beside_a_listed_one(prepare, monkeypatch):
    """The two runtimes differ on the pooling. With that fault off the list, a repair must follow ONNX Runtime."""
    monkeypatch.delitem(_ONNX_RUNTIME_FAULTS, "AveragePool")
    text = """(float[1,1,9] x) => (float[] y) {
        p = AveragePool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(x) y = LogSoftmax(p) }"""
    assert prepare(model(text), build=False).status == "mismatch"


def test_draws_in_an_unrolled_loop_are_those_of_the_originals_passes(prepare):
    text = """(float[1,4] x) => (float[] y) { y = Loop(n, go, x) <body = b (int64 i, bool on, float[] v) => (bool more, float[] w) {
        more = Identity(on) r = RandomNormalLike(x) w = Concat<axis=0>(v, r) }> }"""
    report = prepare(model(text, n=np.int64(3), go=np.bool_(True)), build=False)
    assert report.stage("repair_check").status == "passed"
