"""A result stands for one version of each file that went into it."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import trtready
from tests.support import model
from trtready.api.prepare import run_prepare
from trtready.options import Options

FAST = {"build": False, "verify": False, "benchmark": False, "target": "rtx"}


def times(k):
    return model("(float[n,2048] x) => (float[n,2048] y) { y = Mul(x, k) }", k=np.full(2048, k, np.float32))


def factor(folder):
    return numpy_helper.to_array(onnx.load(Path(folder, "model.onnx")).graph.initializer[0]).max()


@pytest.fixture(autouse=True)
def _own_folder_and_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def export(folder, k):
    """A model, its weights, inputs and a script, each of which differs with k."""
    Path(folder, "data/test_data_set_0").mkdir(parents=True)
    proto = times(k)
    proto.producer_name = "exporter" * k
    onnx.save(proto, f"{folder}/m.onnx", save_as_external_data=True, location="m.data")
    array = np.full((1, 2048), k, np.float32)
    np.savez(f"{folder}/in.npz", x=array)
    onnx.save_tensor(numpy_helper.from_array(array, "x"), f"{folder}/data/test_data_set_0/input_0.pb")
    Path(folder, "edit.py").write_text(f"def edit(graph): return {k}")
    Path(folder, "plugin.so").write_text(str(k))


CHANGES = {
    "renamed over": lambda new, old: new.replace(old),
    "overwritten": lambda new, old: old.write_bytes(new.read_bytes()),
    "emptied": lambda new, old: old.write_bytes(b""),
    "deleted": lambda new, old: old.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.onnx", {}),
        ("m.data", {}),
        ("in.npz", {"inputs": "old/in.npz"}),
        ("data/test_data_set_0/input_0.pb", {"inputs": "old/data"}),
        ("edit.py", {"surgery": "old/edit.py"}),
        ("plugin.so", {"plugin": "old/plugin.so"}),
    ],
)
def test_a_file_that_changes_during_a_run_ends_it_and_nothing_is_kept(name, options, change):
    export("old", 3)
    export("new", 7)
    trtready.prepare(times(2), output="out", **FAST)

    def listener(activity, _):
        if activity == "Writing the prepared model":
            CHANGES[change](Path("new", name), Path("old", name))

    with pytest.raises(trtready.InputError, match=f"{name} changed during the run"):
        run_prepare("old/m.onnx", Options(output="out", cache=True, **FAST, **options), listener)
    assert (factor("out"), trtready.cache().entries) == (2, 0)


def test_each_surgery_script_imports_its_own_helper(monkeypatch):
    callers = type(sys)("helpers")
    callers.__file__ = "/application/helpers.py"
    monkeypatch.setitem(sys.modules, "helpers", callers)
    for folder, k in (("a", 3), ("b", 7), ("a", 5)):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "helpers.py").write_text(f"K = {k}")
        Path(folder, "edit.py").write_text(
            "import helpers\ndef edit(graph):\n    k = graph.nodes[0].inputs[1]\n    k.values = k.values * helpers.K"
        )
        trtready.prepare(times(1), output="out", surgery=f"{folder}/edit.py", **FAST)
        assert (factor("out"), sys.modules["helpers"]) == (k, callers)


def test_the_file_of_a_sparse_weight_is_a_source_too():
    values = onnx.TensorProto(name="k", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    values.external_data.add(key="location", value="k.bin")
    proto = model("(float[4] x) => (float[4] y) { y = Mul(x, k) }")
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([0])), [4])
    )
    Path("m.onnx").write_bytes(proto.SerializeToString())
    for k in (2, 5):
        np.float32([k]).tofile("k.bin")
        assert "source/k.bin" in trtready.prepare("m.onnx", output="out", cache=True, **FAST).hashes
        assert factor("out") == k
