"""Walking, copying and editing a graph."""

import numpy as np

from tests.support import assert_same, folded, model, normal, run
from trtready.checks.variants import in_float32
from trtready.graph import Node, Value, dtypes
from trtready.graph.clone import clone
from trtready.graph.edit import Editor
from trtready.graph.save import save
from trtready.graph.walk import downstream, tensors_of, upstream

BRANCHING = """(float[n,3] x, bool c, float[1] unused) => (float[n,3] y) { a = Relu(x) \n b = Add(a, w)
    y = If(c) <then_branch = t () => (float[] u) { s = Sin(b) \n u = Mul(s, w) },
               else_branch = e () => (float[] v) { v = Neg(a) }> }"""
FEED = {"x": normal(2, 3), "c": np.array(True), "unused": normal(1)}


def branching():
    return folded(model(BRANCHING, w=normal(3))).work.model


def saved(graph, tmp_path):
    save(graph, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def values_of(graph):
    return {value for node in graph.walk() for value in (*node, *node.outputs)} | set(graph.inputs)


def test_walks_follow_what_subgraphs_read():
    original = branching()
    tensors = tensors_of(original)
    assert {node.op for node in upstream([tensors["y"]])} == {"Relu", "Add", "If"}
    assert {node.op for node in upstream([tensors["y"]], stop={"a"})} == {"Add", "If"}
    assert {value.name for value in downstream(original.graph, [tensors["b"]])} == {"b", "y"}
    branch = tensors["y"].node.attrs["then_branch"]
    assert {node.op for node in upstream(branch.outputs, within=branch)} == {"Sin", "Mul"}


def test_a_clone_shares_no_value_and_keeps_every_fact_at_any_depth(tmp_path):
    original = branching()
    copy, twins = clone(original)
    assert set(twins) == values_of(original.graph)
    assert values_of(copy.graph).isdisjoint(twins)
    for old, new in twins.items():
        for fact in set(Value.__slots__) - {"node", "uses"}:
            assert getattr(new, fact) == getattr(old, fact), fact
        for fact in set(Node.__slots__) - {"inputs", "outputs", "attrs"} if old.node else ():
            assert getattr(new.node, fact) == getattr(old.node, fact), fact
    assert saved(copy, tmp_path).read_bytes() == saved(original, tmp_path).read_bytes()


def test_a_cut_takes_new_inputs_and_overrides(tmp_path):
    part = clone(branching(), ["y"], inputs={"b"}, overrides={"a": normal(2, 3)}).model
    assert [value.name for value in part.graph.inputs] == ["c", "b"]
    assert_same(run(saved(part, tmp_path), {"c": np.array(False), "b": normal(2, 3, seed=1)}), [-normal(2, 3)])


def test_the_editor_reroutes_readers_in_subgraphs_and_spares_its_own_nodes(tmp_path):
    edited = branching()
    tensors = tensors_of(edited)
    with Editor(edited) as edit:
        edit.replace(tensors["b"], edit.after(tensors["b"]).add_like(tensors["b"], "Cos", tensors["b"]))
    assert tensors_of(edited)["b"].node.op == "Cos"
    want = np.sin(np.cos(FEED["x"].clip(0) + normal(3))) * normal(3)
    assert_same(run(saved(edited, tmp_path), FEED), [want])


def test_half_types_are_emulated_in_a_model_with_dead_nodes(tmp_path):
    half = folded(model("(float16[n] x) => (float16[n] y) { y = Exp(x) }")).work.model
    half.graph.nodes.insert(0, Node("Neg", half.graph.inputs))
    x = normal(50, dtype=np.float16)
    (got,) = run(saved(in_float32(half, frozenset({dtypes.FLOAT16})), tmp_path), {"x": x})
    assert got.dtype == np.float32
    assert np.array_equal(got, np.exp(x.astype(np.float32)).astype(np.float16))
