"""Files as people have them: broken ones get one line, and awkward ones just work."""

import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.support import GRAPH_ONLY, assert_same, dense, model, normal, prepared, run, write
from trtready.graph.files import open_model
from trtready.graph.load import load
from trtready.graph.tensor import Extent


def with_external_weights(folder, location="weights.data", name="model.onnx", width=64):
    proto = dense(width)
    (weight,) = proto.graph.initializer
    folder.mkdir(parents=True, exist_ok=True)
    (folder / location).write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, location, 0, len(weight.raw_data))
    weight.ClearField("raw_data")
    (folder / name).write_bytes(proto.SerializeToString())
    return folder / name


def assert_computes_dense(cli, path, width=64):
    assert cli("prepare", path, "-o", "out", *GRAPH_ONLY).status == 0
    feed = {"x": normal(2, width)}
    assert_same(run(Path("out/model.onnx"), feed), run(dense(width), feed))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (dense().SerializeToString()[:9000], "is truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html><body>Not Found</body></html>", "web page"),
        (b"ftrt\x00\x00\x00\x00" + bytes(64), "TensorRT engine"),
        (b"\x14\x00\x00\x00ORTM" + bytes(64), ".ort format"),
        (b"just some words", "not an ONNX model"),
    ],
    ids=range(7),
)
def test_what_is_no_model_is_named(cli, tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    cli("prepare", "model.onnx").assert_refused("model.onnx", cause)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_checkpoint_a_folder_a_pipe_and_a_missing_file(cli, tmp_path):
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02}.")
    os.mkfifo("pipe.onnx")
    cli("prepare", "model.pt").assert_refused("PyTorch checkpoint", "torch.onnx.export")
    cli("prepare", tmp_path).assert_refused("is a folder")
    cli("prepare", "pipe.onnx").assert_refused("not a regular file")
    cli("prepare", "none.onnx").assert_refused("No such file")


def test_weights_that_are_missing_or_short(cli, tmp_path):
    path = with_external_weights(tmp_path / "m")
    os.truncate(tmp_path / "m/weights.data", 9000)
    cli("prepare", path).assert_refused("weights.data", "too short")
    (tmp_path / "m/weights.data").unlink()
    cli("prepare", path).assert_refused("weights.data", "missing")


def test_a_model_cannot_read_files_outside_its_folder(cli, tmp_path):
    for location in ("../secret", str(tmp_path / "secret")):
        cli("prepare", with_external_weights(tmp_path / "m", location)).assert_refused("outside the model's folder")
    path = with_external_weights(tmp_path / "m")
    (tmp_path / "m/weights.data").unlink()
    (tmp_path / "m/weights.data").symlink_to(tmp_path / "secret")
    cli("prepare", path).assert_refused("outside the model's folder")


def test_a_cycle_and_a_dangling_input(cli):
    text = "(float[2] x) => (float[2] y) {{ a = Add(x, {}) \n y = Relu(a) }}"
    cli("prepare", write(model(text.format("y")))).assert_refused("cycle")
    cli("prepare", write(model(text.format("lost")))).assert_refused("'lost'", "nothing makes")


def test_a_hub_cache_links_both_files_into_one_store(cli, tmp_path):
    blob = with_external_weights(tmp_path / "blobs", name="aaaa")
    (tmp_path / "blobs/weights.data").rename(tmp_path / "blobs/bbbb")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(blob)
    (tmp_path / "snapshot/weights.data").symlink_to("../blobs/bbbb")
    assert_computes_dense(cli, "snapshot/model.onnx")


def test_hard_links_read_only_folders_and_any_script_in_paths(cli, tmp_path):
    home = tmp_path / "my models (v2) Größe 模型"
    path = with_external_weights(home, "poids é 重み.data", "modèle final.onnx", width=600)
    os.link(home / "poids é 重み.data", tmp_path / "second link")
    home.chmod(0o555)
    assert_computes_dense(cli, path, 600)
    assert Path("out/model.onnx.data").stat().st_nlink == 1


def test_large_tensors_stay_in_the_file_wherever_they_are():
    big = onnx.numpy_helper.from_array(normal(2048), "big")
    listed = helper.make_tensor("listed", TensorProto.FLOAT, [2048], normal(2048, seed=1))
    proto = model("(float[2048] x) => (float[2048] y) { y = Sum(x, big, listed) }")
    proto.graph.initializer.append(listed)
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["big"], value=big))
    _, first, second = load(open_model(write(proto))).graph.nodes[0]
    assert isinstance(first.tensor.source, Extent) and isinstance(second.tensor.source, Extent)
    assert_same([first.const, second.const], [normal(2048), normal(2048, seed=1)], 0, 0)


def nested_ifs(depth):
    def branch(level):
        inner = (
            f"If(c) <then_branch = {branch(level + 1)}, else_branch = e{level} () => (float[2] n{level}) {{ n{level} = Neg(x) }}>"
            if level < depth
            else "Relu(x)"
        )
        return f"t{level} () => (float[2] r{level}) {{ r{level} = {inner} }}"

    return f"(float[2] x, bool c) => (float[2] y) {{ y = If(c) <then_branch = {branch(1)}, else_branch = e () => (float[2] n) {{ n = Abs(x) }}> }}"


def test_deep_ifs_work_and_deeper_ones_are_refused(cli):
    feed = {"x": normal(2), "c": np.array(True)}
    assert_same(prepared(model(nested_ifs(25))).run(feed), [np.maximum(feed["x"], 0)])
    proto = onnx.ModelProto(ir_version=10)
    graph = proto.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.name = "bottom"
    cli("prepare", write(proto)).assert_refused("past the limit")


def calling_functions(calls, levels):
    proto = model("(float[2] x) => (float[2] y) { y = lib.f0(x) }", domains={"lib": 1})
    for level in range(levels):
        callee = f"f{(level + 1) % levels}" if calls == 1 or level + 1 < levels else "Relu"
        domain = "" if callee == "Relu" else "lib"
        nodes = [helper.make_node(callee, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(calls)]
        proto.functions.append(
            helper.make_function("lib", f"f{level}", ["v0"], [f"v{calls}"], nodes, proto.opset_import)
        )
    return write(proto)


def test_functions_that_recurse_or_expand_without_end_are_refused(cli):
    cli("prepare", calling_functions(1, 2)).assert_refused("recurse")
    cli("prepare", calling_functions(10, 12)).assert_refused("2,000,000 nodes")
    report = cli("check", calling_functions(3, 3), "--json").report
    assert (report["source"]["prepared_nodes"], report["repairs"][0]["rule"]) == (27, "local_function")


def test_a_tensor_that_is_written_twice_is_read_as_last_written():
    result = prepared(model("(float[2] x) => (float[2] y) { h = Exp(x) \n h = Neg(h) \n y = Add(h, x) }"))
    assert result.rules == ["duplicate_tensor_names"]
    assert_same(result.run({"x": normal(2)}), [normal(2) - np.exp(normal(2))])


def test_huge_tensors_are_refused(cli):
    cli("prepare", write(model("(float[99999999,99999999] x) => (float[] y) { y = Relu(x) }"))).assert_refused("limit")
    proto = model("(float[1] x) => (float[] y) { y = Add(x, w) }")
    parts = [onnx.numpy_helper.from_array(a, "w") for a in (np.ones(1, np.float32), np.zeros(1, np.int64))]
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [10**6, 10**6]))
    cli("prepare", write(proto)).assert_refused("limit")


def test_untidy_files_are_mended():
    proto = model(
        "(float[3] x, float[3] w) => (float[3] y) { y = Add(b, s) \n b = Relu(a) \n a = Mul(x, w) }", w=normal(3)
    )
    parts = [onnx.numpy_helper.from_array(a, "s") for a in (np.float32([5]), np.array([1]))]
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3]))
    for node in proto.graph.node:
        node.name = "same"
    proto.ir_version, proto.producer_name = 99, "an exporter"
    helper.set_model_props(proto, {"labels": "cat,dog"})
    del proto.opset_import[:]
    result = prepared(proto)
    faults = "unsorted_nodes duplicate_node_names unknown_ir_version opset_import_missing sparse_weights"
    assert set(result.rules) == {*faults.split(), "weights_listed_as_inputs"}
    assert_same(result.run({"x": normal(3)}), [np.maximum(normal(3) ** 2, 0) + np.float32([0, 5, 0])])
    saved = onnx.load(result.path)
    onnx.checker.check_model(saved, full_check=True)
    assert (saved.producer_name, saved.metadata_props[0].value, len(saved.graph.input)) == ("an exporter", "cat,dog", 1)


def test_outputs_that_are_inputs_constants_or_one_tensor_keep_their_names():
    text = "(float[2] x) => (float[2] a, float[2] b, float[2] c, float[2] d) { a = Relu(x) \n b = Relu(x) \n c = Identity(x) \n d = Neg(w) }"
    proto = model(text, w=normal(2))
    result = prepared(proto)
    assert [output.name for output in onnx.load(result.path).graph.output] == list("abcd")
    assert_same(result.run({"x": normal(2)}), run(proto, {"x": normal(2)}))


def test_the_same_input_gives_the_same_bytes(cli):
    path = write(dense(600))
    for folder in ("one", "two"):
        cli("prepare", path, "-o", folder, *GRAPH_ONLY)
    assert all(Path("one", n).read_bytes() == Path("two", n).read_bytes() for n in ("model.onnx", "model.onnx.data"))
