import shutil
import sys

import numpy as np
import pytest

from trtready.api.cache import cache
from trtready.api.prepare import run_prepare
from trtready.backends.machine import is_installed
from trtready.errors import InputError
from trtready.options import Options
from trtready.output.store import digest_of
from trtready.pipeline.workers import Workers

pytestmark = pytest.mark.skipif(not is_installed("rtx") or sys.platform != "linux", reason="needs RTX on Linux")


@pytest.fixture
def prepare(models):
    with Workers("rtx", Options()) as workers:

        def prepare(name="dense", **options):
            chosen = Options(**{"output": models / "out", "target": "rtx", "cache": True, "benchmark": False} | options)
            report = run_prepare(models / f"{name}.onnx", chosen, workers=workers)
            assert all(digest_of(models / "out" / n) == report.hashes[n] for n in report.files if n.startswith("model"))
            return report

        yield prepare


def test_a_hit_has_the_same_files_and_checks_but_no_timings(prepare):
    first, second = prepare(benchmark=True), prepare(benchmark=True)
    assert (first.cached, second.cached, second.status) == (False, True, "ready")
    assert (second.hashes, second.comparisons) == (first.hashes, first.comparisons)
    assert (bool(first.benchmark), second.benchmark, second.stage("benchmark").status) == (True, None, "skipped")
    assert "came from the cache" in second.notes[-1]


def test_content_decides_and_paths_do_not(prepare, models):
    np.savez(models / "in.npz", x=np.ones((2, 64), np.float32))
    (models / "helper.py").write_text("Relu")
    (models / "edit.py").write_text(f"def edit(graph): graph.nodes[1].op = open({str(models / 'helper.py')!r}).read()")
    options = {"inputs": models / "in.npz", "surgery": models / "edit.py"}
    assert {"given/in.npz", "given/edit.py", "source/dense.data"} <= prepare(**options).hashes.keys()
    (models / "dense.onnx").rename(models / "moved.onnx")
    assert prepare("moved", **options).cached
    np.savez(models / "in.npz", x=np.full((2, 64), 2, np.float32))
    assert not prepare("moved", **options).cached
    (models / "helper.py").write_text("Tanh")
    assert not prepare("moved", **options).cached


def test_one_changed_byte_of_the_weights_is_a_miss(prepare, models):
    before = prepare().hashes["model.engine"]
    with (models / "dense.data").open("r+b") as file:
        file.write(b"\x55")
    after = prepare()
    assert (after.cached, after.hashes["model.engine"] == before) == (False, False)


def test_a_check_that_was_skipped_runs_now_on_the_same_engine(prepare):
    unchecked, checked = prepare(verify=False), prepare()
    assert [report.stage("repair_check").status for report in (unchecked, checked)] == ["skipped", "passed"]
    assert "The engine came from the cache." in checked.notes


def test_a_damaged_engine_is_built_again(prepare, models):
    prepare()
    shutil.rmtree(models / "out")
    (engine,) = (models / "cache").rglob("model.engine")
    engine.write_bytes(engine.read_bytes()[:-1] + b"?")
    assert [(report.status, report.cached) for report in (prepare(), prepare())] == [("ready", False), ("ready", True)]


def test_a_hit_mends_a_damaged_output_and_leaves_no_links(prepare, models):
    prepare()
    engine = models / "out/model.engine"
    engine.write_bytes(engine.read_bytes()[:-1] + b"?")
    assert prepare().cached
    assert {path.stat().st_nlink for path in (models / "out").iterdir()} == {1}


def test_a_failure_is_not_kept(prepare):
    assert (prepare("broken").status, cache().entries) == ("blocked", 0)


def test_a_cache_that_cannot_be_written_costs_only_a_note(prepare, models):
    (models / "cache").write_text("a file")
    report = prepare()
    assert (report.status, "was not used" in report.notes[-1]) == ("ready", True)


def test_triton_is_refused_before_any_work(prepare, models):
    with pytest.raises(InputError, match="classic TensorRT"):
        prepare(triton=models / "repository")
    assert not (models / "out").exists()


def test_checks_that_had_a_time_limit_do_not_stand_for_those_without(prepare):
    assert [prepare(timeout=600).cached, prepare(timeout=600).cached, prepare().cached] == [False, True, False]
