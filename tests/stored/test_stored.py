"""What earlier releases wrote opens whole. Never edit or regenerate the files beside this one.

`report-N.json` is a full report of each schema version. `90f6828/` holds what that commit made of `dense.onnx`: an
output folder and a cache, on a simulated GPU whose timings mean nothing, and the summary of `plan.toml`, without one.
The folder that they were made in was cut from the paths in the log and the summary, and the host's name replaced.
"""

import json
import shutil
from pathlib import Path

import pytest

import trtready
from tests import support
from trtready.backends.machine import installed_version
from trtready.errors import InputError
from trtready.report import SCHEMA_VERSION
from trtready.report.codec import read_report, to_json

STORED = Path(__file__).parent
RELEASE = STORED / "90f6828"
AS_THEN = ("--target", "rtx", "--dim", "batch=1:2:4", "--compute-capability", "8.9")


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A copy of the release's files in the working folder, with its cache as the user's."""
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture
def gpu_for_old_engine(old, simulated_gpu):
    """A simulated GPU cannot read a plan, so it is told that the stored one computes the stored model."""
    built_with = read_report(old / "folder/report.json").engine.version
    if installed_version("rtx") != built_with:
        pytest.skip(f"the stored engine loads only in TensorRT for RTX {built_with}")
    trtready.prepare("folder/model.onnx", output="twin", target="rtx", dim="batch=1:2:4", verify=False, benchmark=False)
    simulated_gpu.adopt(old / "folder/model.engine")
    simulated_gpu.clear_log()
    return simulated_gpu


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize(
    "name", ["90f6828/folder/report.json", *(f"report-{version + 1}.json" for version in range(SCHEMA_VERSION))]
)
def test_a_stored_report_loses_nothing(name):
    path = STORED / name
    assert holds(json.loads(to_json(read_report(path))), json.loads(path.read_text()))


def test_a_report_from_a_later_release_asks_for_an_upgrade(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps({"schema_version": SCHEMA_VERSION + 1}))
    with pytest.raises(InputError, match="upgrade"):
        read_report(tmp_path / "report.json")


def test_prepare_replaces_an_old_result_whole_and_keeps_the_users_files(old, cli):
    (old / "folder/notes.txt").write_text("mine")
    before = files_in(old / "folder")
    assert cli("prepare", support.write(support.dense(4)), "-o", "folder", *support.GRAPH_ONLY).status == 0
    after = files_in(old / "folder")
    assert set(after) == {"notes.txt", *read_report(old / "folder/report.json").files}
    assert "model.engine" not in after
    assert [name for name in after if after[name] == before.get(name)] == ["notes.txt"]


def test_verify_and_bench_take_an_old_folder_and_leave_it_alone(old, gpu_for_old_engine):
    verified = trtready.verify("folder")
    assert (verified.exit_status, verified.stage("engine_check").status) == (0, "passed")
    (change,) = trtready.bench("folder", baseline="folder/report.json").changes
    (then,) = read_report(old / "folder/report.json").benchmark.points
    assert (change.before, change.after) == (then.subject.median, gpu_for_old_engine.settings.engine_ms)
    assert files_in(old / "folder") == files_in(RELEASE / "folder")


@pytest.mark.parametrize("cards", [0, 1])
def test_an_old_cache_is_a_hit_or_a_miss(old, gpu_for_old_engine, cli, cards):
    gpu_for_old_engine.set(count=cards)
    outcome = cli("prepare", "dense.onnx", "-o", "new", *AS_THEN, "--cache", "--no-benchmark", "--json")
    assert (outcome.status, outcome.report["status"]) == (0, "ready")
    assert (old / "new/model.engine").stat().st_size == outcome.report["engine"]["bytes"]


def test_an_old_cache_keeps_its_limit_and_can_be_cleared(old, cli):
    assert "of 1.0 GiB" in cli("cache").out
    assert cli("cache", "--clear").status == 0
    assert not [name for name in files_in(old / "cache") if "model" in name]


def test_an_old_plan_builds_over_its_old_summary(old, cli, monkeypatch):
    """Nothing reads a summary back, so what must hold is that a new one has every field that the old one had."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    (old / "engines").mkdir()
    shutil.copy("summary.json", "engines")
    assert cli("build-all", "plan.toml", "-o", "engines").status == 0
    then, now = (json.loads((old / name).read_text()) for name in ("summary.json", "engines/summary.json"))
    assert now != then
    assert (now["schema_version"], then.keys() - now.keys()) == (then["schema_version"], set())
    for was, build in zip(then["builds"], now["builds"], strict=True):
        assert all(type(build[key]) is type(value) for key, value in was.items())
        assert all(build[key] == was[key] for key in ("name", "precision", "gpu", "status", "engine_checked"))
