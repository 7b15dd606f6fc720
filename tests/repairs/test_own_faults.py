"""A planted bug is reported as ours, and a malformed node as the model's."""

import dataclasses

import numpy as np
import pytest

from tests.repairs.forms import MICROSOFT
from tests.support import GRAPH_ONLY, builder, model, normal, prepared, write
from trtready.backends.tensorrt.readback import translate
from trtready.errors import InternalError, MachineError
from trtready.fold import kernels
from trtready.repairs.catalogue import all_rules
from trtready.rewrite import driver, opsets
from trtready.shapes.registry import RULES
from trtready.target import limits

RELU = model("(float[n] x) => (float[n] y) { y = Relu(x) }")
TRILU = model("(float[3,3] x) => (float[3,3] y) { y = Trilu(x) }")


def bug(*_):
    return None.atrs


def plant(monkeypatch, table, name, **fields):
    monkeypatch.setitem(table, name, dataclasses.replace(table[name], **fields))


def assert_our_fault(cli, proto, where):
    outcome = cli("prepare", write(proto), *GRAPH_ONLY)
    said = " ".join((outcome.out + outcome.err).split())
    assert outcome.status == 3 and f"internal fault in {where}" in said, outcome
    assert "export it again" not in said


def test_a_bug_in_a_limit_does_not_switch_it_off(cli, monkeypatch, internal_faults):
    plant(monkeypatch, limits(), "default_triangle", test=bug)
    assert_our_fault(cli, TRILU, "the limit default_triangle")
    assert "Traceback" in internal_faults[0]


def test_a_bug_in_a_shape_rule_is_not_blamed_on_the_model(cli, monkeypatch, internal_faults):
    monkeypatch.setitem(RULES, "Relu", bug)
    assert_our_fault(cli, RELU, "the shape rule for Relu")


def test_a_bug_in_a_rule_that_nothing_needs_is_noted(monkeypatch, internal_faults):
    plant(monkeypatch, all_rules(), "sort_then_slice", ops=("Relu",), on_node=bug)
    work = prepared(RELU).work
    assert not work.blockers and internal_faults
    assert [note for note in work.notes if "internal fault in the repair sort_then_slice" in note]


def test_a_bug_that_leaves_a_node_refused_is_no_blocker(cli, monkeypatch, internal_faults):
    plant(monkeypatch, all_rules(), "missing_non_zero", on_node=bug)
    assert_our_fault(cli, model("(float[n] x) => (int64[1,m] y) { y = NonZero(x) }"), "the repair missing_non_zero")


def test_a_bug_in_a_model_rule_ends_the_run(cli, monkeypatch, internal_faults):
    plant(monkeypatch, all_rules(), "integer_boundary", on_model=bug)
    assert_our_fault(cli, RELU, "the repair integer_boundary")


def test_a_bug_in_an_upgrade_ends_the_run(cli, monkeypatch, internal_faults):
    monkeypatch.setattr(opsets, "_upgrade_softmax", bug)
    assert_our_fault(cli, model("(float[2,3,4] x) => (float[] y) { y = Softmax(x) }", 11), "the reading of a Softmax")


def test_a_bug_in_a_folding_kernel_is_noted(monkeypatch, internal_faults):
    monkeypatch.setitem(kernels._FUNCTIONS, "Sin", bug)
    result = prepared(model("(float[3] x) => (float[3] y) { s = Sin(w) \n y = Add(x, s) }", w=normal(3)))
    assert result.ops == ["Sin", "Add"] and not result.work.blockers
    assert [note for note in result.work.notes if "internal fault in the folding of Sin" in note]


@pytest.mark.parametrize(("body", "index"), [("Gather(w, i)", [7] * 70), ("Pow(i, i)", [-2] * 70)])
def test_constants_that_have_no_result_are_left_to_the_runtimes(body, index):
    result = prepared(model(f"() => (int64[70] y) {{ y = {body} }}", w=np.arange(3), i=index))
    assert not result.work.notes and result.work.model.graph.outputs[0].tensor is None


def test_a_graph_that_does_not_settle_is_noted(monkeypatch, internal_faults):
    sweep = driver.Driver._sweep

    def restless(self, graph, outer):
        sweep(self, graph, outer)
        self.model.space.version += 1

    monkeypatch.setattr(driver.Driver, "_sweep", restless)
    assert [note for note in prepared(RELU).work.notes if "still changes after" in note]


def test_a_bug_in_the_readback_is_not_an_unreadable_network(monkeypatch, internal_faults, tmp_path):
    monkeypatch.setitem(translate.TRANSLATIONS, "ACTIVATION", lambda op, layer: len(None))
    assert not builder().parse(write(RELU)).faults
    with pytest.raises(InternalError, match="the readback of a"):
        builder().read_back(tmp_path / "parsed.onnx")


def test_a_parsed_network_that_cannot_be_written_is_the_machines_fault(tmp_path):
    assert not builder().parse(write(RELU)).faults
    with pytest.raises(MachineError, match="cannot be written"):
        builder().read_back(tmp_path / "missing" / "parsed.onnx")


@pytest.mark.parametrize(
    ("node", "opset", "reason"),
    [
        ("DepthToSpace<blocksize=0>(x)", 21, "must be above 0"),
        ("MaxPool<kernel_shape=[2,2], strides=[1]>(x)", 21, "1 strides for 2 axes"),
        ("Conv(x, two)", 21, "the rank 1 in its input 1"),
        ("Tile(x, two)", 21, "2 repeats for 4 axes"),
        ("TopK(x, two)", 21, "takes one number"),
        ('Einsum<equation="ab->a">(x)', 21, "2 labels for 4 axes"),
        ("Resize(x, , , two)", 21, "2 sizes for 4 axes"),
        ("BitwiseAnd(x, x)", 21, "the type float32"),
        ("Reshape(x)", 21, "lacks its input 'shape'"),
        ("Cast<to=99>(x)", 21, "unknown type"),
        ("Scan<num_scan_inputs=1>(x)", 21, "lacks its attribute 'body'"),
        ('Unsqueeze<axes="a">(x)', 11, "wrong kind of value"),
        ("BatchNormalization(x, x)", 9, "lacks an input"),
        ("com.microsoft.Attention(x)", 21, "lacks its input 1"),
        ("ai.onnx.ml.TreeEnsembleRegressor<n_targets=1>(x)", 21, "missing or of different lengths"),
    ],
)
def test_a_malformed_node_is_blocked_by_name(node, opset, reason):
    text = f"(float[1,4,4,4] x) => (float[] y) {{ [bad] y = {node} }}"
    blockers = prepared(model(text, opset, MICROSOFT | {"ai.onnx.ml": 3}, two=[2, 2])).work.blockers
    assert [blocker for blocker in blockers if blocker.node == "bad" and reason in blocker.reason], blockers


@pytest.mark.parametrize("node", ["BitwiseXor(t, x)", 'BitShift<direction="LEFT">(t, x)', "Cast<to=4>(t)"])
def test_an_operand_of_unknown_type_is_no_fault_of_ours(node):
    proto = model(f"(uint32[3] x) => (uint32[3] y) {{ t = my.Plugin(x) \n y = {node} }}", domains={"my": 1})
    assert "Plugin" in [blocker.op for blocker in prepared(proto).work.blockers]
