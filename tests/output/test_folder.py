"""Nothing is lost: a folder holds the earlier result or the new one, and everything that is not ours."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import GRAPH_ONLY, dense, model, normal, write
from trtready.output import folder as publish


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def start(*arguments):
    command = [sys.executable, "-m", "trtready", "prepare", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def slow_model():
    lines = " ".join(f"m{i} = MatMul(v{i}, w) v{i + 1} = Softmax(m{i})" for i in range(600))
    return write(model(f"(float[n,64] v0) => (float[] v600) {{ {lines} }}", w=normal(64, 64)))


def children_of(process):
    return [
        int(pid) for path in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in path.read_text().split()
    ]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_the_source_is_never_overwritten(cli, tmp_path):
    for name in ("model.onnx", "other.onnx"):
        (tmp_path / name).write_bytes(dense().SerializeToString())
    before = contents(tmp_path)
    cli("prepare", "model.onnx", "-o", ".", *GRAPH_ONLY).assert_refused("part of the input")
    cli("prepare", "other.onnx", "-o", ".", *GRAPH_ONLY).assert_refused("not part of a trtready result")
    cli("prepare", "other.onnx", "-o", "model.onnx", *GRAPH_ONLY).assert_refused("is a file")
    assert contents(tmp_path) == before
    cli("prepare", "model.onnx", *GRAPH_ONLY)
    cli("prepare", "model.trtready/model.onnx", *GRAPH_ONLY).assert_refused("part of the input")


def test_the_default_folder_belongs_to_one_model(cli, tmp_path):
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "net.onnx").write_bytes(dense().SerializeToString())
    assert [cli("prepare", "a/net.onnx", *GRAPH_ONLY).status for _ in range(2)] == [0, 0]
    cli("prepare", "b/net.onnx", *GRAPH_ONLY).assert_refused("another model")
    assert cli("prepare", "b/net.onnx", "-o", "net.trtready", *GRAPH_ONLY).status == 0


def test_a_new_result_replaces_all_of_the_old_one_and_nothing_else(prepare, tmp_path):
    prepare(dense(600))
    (tmp_path / "out/notes.txt").write_text("mine")
    (tmp_path / "elsewhere").write_text("mine too")
    report = json.loads((tmp_path / "out/report.json").read_text())
    report["files"] += ["notes.txt", "../elsewhere", "repro/../../elsewhere"]
    (tmp_path / "out/report.json").write_text(json.dumps(report))
    prepare(dense(), build=False)
    assert set(contents(tmp_path / "out")) == {"model.onnx", "report.json", "report.html", "notes.txt"}
    assert (tmp_path / "elsewhere").exists()


def test_a_full_disk_leaves_the_earlier_result(cli, monkeypatch):
    cli("prepare", write(dense()), "-o", "out", *GRAPH_ONLY)
    before = contents("out")

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_text", full)
    outcome = cli("prepare", write(dense(600)), "-o", "out", *GRAPH_ONLY)
    assert outcome.status == 3 and "No space left" in outcome.err
    assert contents("out") == before


@pytest.mark.parametrize("steps", range(4))
def test_an_exchange_that_was_cut_short_shows_no_report_and_is_finished_later(cli, monkeypatch, steps):
    cli("prepare", write(dense()), "-o", "out", *GRAPH_ONLY)
    moves, replace = iter(range(steps)), Path.replace

    def dying(path, target):
        if next(moves, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", dying)
        cli("prepare", write(dense(600)), "-o", "out", *GRAPH_ONLY)
    assert not Path("out/report.json").exists()
    publish.finish_commit(Path("out"))
    report = json.loads(Path("out/report.json").read_text())
    assert set(report["files"]) == set(contents("out")) and report["inputs"][0]["shape"][1] == 600


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_the_earlier_result_and_no_process(cli, number):
    cli("prepare", write(dense()), "-o", "out", *GRAPH_ONLY)
    before = contents("out")
    process = start(slow_model(), "-o", "out", "--target", "rtx")
    while process.poll() is None and not list(Path("out").glob(".*/parsed.onnx")):
        time.sleep(0.02)
    children = children_of(process)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[0]
    assert children and process.returncode in (130, -signal.SIGKILL)
    deadline = time.monotonic() + 20
    while any(map(is_running, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, children))
    assert {
        name: data for name, data in contents("out").items() if number != signal.SIGKILL or name[0] != "."
    } == before
    cli("prepare", write(dense()), "-o", "out", *GRAPH_ONLY)
    assert not list(Path("out").glob(".*"))


def test_a_build_that_takes_too_long_is_blocked(cli):
    outcome = cli("prepare", slow_model(), "-o", "out", "--target", "rtx", "--timeout", "2", "--no-verify", "--json")
    assert outcome.status == 1 and "--timeout" in outcome.report["blockers"][0]["hint"]


def test_runs_at_once_leave_one_whole_result(tmp_path):
    processes = [start(write(dense(width)), "-o", tmp_path / "out", *GRAPH_ONLY) for width in (64, 600, 32, 700)]
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0] * 4
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert set(report["files"]) == set(contents(tmp_path / "out"))
    width = report["inputs"][0]["shape"][1]
    assert sum(len(data) for name, data in contents(tmp_path / "out").items() if "onnx" in name) // 4 // width**2 == 1
