"""Classic TensorRT cannot build without a GPU, so the plans here are stand-in bytes. The schema is Triton's own."""

import importlib.util
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from google.protobuf import text_format

import trtready
from tests import support
from trtready.backends import machine
from trtready.errors import InputError
from trtready.farm import worker
from trtready.farm.plan import read_plan
from trtready.options import Options
from trtready.output.triton import check_triton, deliver
from trtready.output.triton_config import config_text, server_notes
from trtready.report import Engine, Report
from trtready.report.findings import Boundary, ShapeRange

# By path, because the package around it imports gRPC.
PACKAGE = Path(importlib.util.find_spec("tritonclient").submodule_search_locations[0])
SCHEMA = runpy.run_path(str(PACKAGE / "grpc" / "model_config_pb2.py"))

BATCHED = Report(
    inputs=[Boundary("ids", "int64", ["batch", "length"])],
    outputs=[Boundary("y", "bfloat16", ["batch", "length", 8])],
    profiles=[{"ids": ShapeRange([1, 1], [4, 8], [32, 64])}],
    dims=[{"batch": [1, 4, 32], "length": [1, 8, 64]}],
    hashes={"model.onnx": "1"},
)


def parsed(text):
    return text_format.Parse(text, SCHEMA["ModelConfig"]())


def built(capability, **changes):
    return replace(BATCHED, engine=Engine("tensorrt", "10.16.1", "", 1, "card", [capability]), **changes)


@pytest.fixture
def send(tmp_path):
    def send(report, plan):
        (tmp_path / "model.engine").write_text(plan)
        entry = deliver(report, tmp_path / "model.engine", tmp_path / "repository", "net")
        config = parsed((entry / "config.pbtxt").read_text())
        plans = {key: (entry / "1" / name).read_text() for key, name in config.cc_model_filenames.items()}
        assert len(list((entry / "1").iterdir())) == len(plans) + 1
        return config, (entry / "1" / "model.plan").read_text(), plans

    return send


def test_triton_is_given_no_batch_to_fill_unless_asked():
    config = parsed(config_text(BATCHED, {}))
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (0, [-1, -1], [-1, -1, 8])
    assert not config.HasField("dynamic_batching")


def test_on_request_a_shared_first_dimension_becomes_the_batch():
    config = parsed(config_text(replace(BATCHED, options={"triton_batching": True}), {}))
    assert config.HasField("dynamic_batching")
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 32)
    assert (config.input[0].dims, config.output[0].dims) == ([-1], [-1, 8])
    assert config.output[0].data_type == SCHEMA["TYPE_BF16"]


@pytest.mark.parametrize(
    "change",
    [
        {"outputs": [Boundary("y", "float32", ["count", 4])]},
        {"outputs": [Boundary("y", "float32", ["batch", "batch"])]},
        {"dims": [{"batch": [2, 4, 32], "length": [1, 8, 64]}]},
    ],
)
def test_batching_is_refused_without_a_batch(change):
    with pytest.raises(InputError, match="--triton-batching needs"):
        config_text(replace(BATCHED, options={"triton_batching": True}, **change), {})


@pytest.mark.parametrize(
    ("graph", "problem"),
    [
        ("(float[2] x, float k) => (float[2] y) { y = Mul(x, k) }", "input 'k', which is a scalar"),
        ("(float[2] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }", "output 'y', which is a scalar"),
        ("(float[2, 0] x) => (float[2, 0] y) { y = Neg(x) }", "dimension of 0"),
    ],
)
def test_what_triton_cannot_load_is_refused_before_the_build(graph, problem, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "choose_target", lambda _: "tensorrt")
    monkeypatch.setattr("trtready.pipeline.attempt.Build", None)
    model = support.write(support.model(graph))
    with pytest.raises(InputError, match=problem):
        trtready.prepare(model, output=tmp_path / "out", triton=tmp_path / "repository")
    (tmp_path / "plan.toml").write_text(f"[[models]]\npath = '{model}'\n")
    (job,) = read_plan(tmp_path / "plan.toml")
    with pytest.raises(InputError, match=problem):
        worker._prepare(job, replace(job.options, output=tmp_path / "out", triton=tmp_path / "repository"))
    assert not (tmp_path / "repository").exists()


def test_the_server_options_that_a_plan_needs_are_named():
    setting = "--backend-config=tensorrt,version-compatible=true"
    assert setting in config_text(replace(BATCHED, options={"version_compatible": True}), {})
    notes = server_notes(Options(triton="repository", version_compatible=True, plugin=["a.so", "b.so"]))
    assert setting in notes[0] and "'--backend-config=tensorrt,plugins=a.so;b.so'" in notes[1]
    assert not server_notes(Options(version_compatible=True))


def test_shape_inputs_profiles_and_awkward_names():
    name = 'a"}\n# \\ é'
    ranges = {name: ShapeRange([1], [2], [3], values=True)}
    report = replace(
        BATCHED, inputs=[Boundary(name, "int64", [1])], profiles=[ranges] * 2, dims=[{"batch": [4] * 3}] * 2
    )
    config = parsed(config_text(report, {}))
    (port,) = config.input
    assert (port.name, port.is_shape_tensor, port.dims) == (name, True, [1])
    assert (config.output[0].dims, config.instance_group[0].profile) == ([4, -1, 8], ["0", "1"])


def test_plans_for_several_cards_add_up_until_the_model_changes(send):
    send(built(89), "for L4")
    assert send(built(90), "for H100")[1:] == ("for H100", {"8.9": "for L4", "9.0": "for H100"})
    assert send(built(90, hashes={"model.onnx": "2"}), "retrained")[1:] == ("retrained", {"9.0": "retrained"})


def test_an_edited_config_is_never_overwritten(send, tmp_path):
    send(built(89), "first")
    with (tmp_path / "repository/net/config.pbtxt").open("a") as file:
        file.write("dynamic_batching {}\n")
    for hashes in ({"model.onnx": "1"}, {"model.onnx": "retrained"}):
        config, plan, plans = send(built(89, hashes=hashes), "again")
        assert (config.HasField("dynamic_batching"), plan, plans) == (True, "again", {"8.9": "again"})
    with pytest.raises(InputError, match="was edited"):
        send(built(89, dims=[{"batch": [2, 2, 2]}]), "other")
    assert (tmp_path / "repository/net/1/model.plan").read_text() == "again"


def test_an_entry_of_someone_else_is_left_alone(send, tmp_path):
    (tmp_path / "repository/net/1").mkdir(parents=True)
    with pytest.raises(InputError, match="not written by trtready"):
        send(built(89), "plan")


def test_an_rtx_engine_is_refused():
    with pytest.raises(InputError, match="Triton cannot load an engine of TensorRT for RTX"):
        check_triton("rtx", Options(triton="repository"))


def test_a_plan_and_a_folder_of_the_users_are_left_alone(send, tmp_path):
    send(built(80), "old")
    mine = tmp_path / "repository/net/1/model_sm75.plan"
    mine.write_text("mine")
    (tmp_path / "repository/.trtready.entry-notes").mkdir()
    deliver(built(89, hashes={"model.onnx": "2"}), tmp_path / "model.engine", tmp_path / "repository", "net")
    assert sorted(path.name for path in mine.parent.iterdir()) == ["model.plan", "model_sm75.plan", "model_sm89.plan"]
    with pytest.raises(InputError, match="not written by trtready"):
        deliver(built(75), tmp_path / "model.engine", tmp_path / "repository", "net")
    assert mine.read_text() == "mine" and (tmp_path / "repository/.trtready.entry-notes").is_dir()
