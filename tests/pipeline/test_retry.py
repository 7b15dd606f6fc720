"""A node that TensorRT gets wrong is written another way, with a GPU as without one."""

import pytest

import trtready
from tests.support import model, write

ONE = '(float[1,2,4,4] x) => (float[] y) { [only] y = SpaceToDepth<blocksize=2, mode="CRD">(x) }'
TWO = """(float[1,2,8,8] x) => (float[] y) {
    [first] a = SpaceToDepth<blocksize=2, mode="CRD">(x) \n [second] y = SpaceToDepth<blocksize=4, mode="CRD">(a) }"""

pytestmark = pytest.mark.usefixtures("without_silent_limits")


def test_a_misread_node_is_lowered_by_another_route(prepare):
    report = prepare(model(ONE, 28))
    assert (report.status, report.stage("parse_check").status, report.divergence) == ("ready", "passed", None)
    assert any("misread 'only'" in note for note in report.notes)
    assert not any(name.startswith("repro") for name in report.files)


def test_every_retry_is_reported(prepare):
    report = prepare(model(TWO, 28))
    assert report.status == "ready"
    assert [note.split("'")[1] for note in report.notes if "misread" in note] == ["first", "second"]


def test_retries_are_counted(prepare, monkeypatch):
    monkeypatch.setattr("trtready.pipeline.run.MOST_RETRIES", 1)
    report = prepare(model(TWO, 28))
    assert (report.status, report.divergence.node) == ("mismatch", "second")


def test_a_gpu_does_not_make_the_result_worse(simulated_gpu, tmp_path):
    report = trtready.prepare(write(model(ONE, 28)), output=tmp_path / "out", target="rtx", benchmark=False)
    assert (report.status, report.stage("engine_check").status) == ("ready", "passed")
    assert any("misread 'only'" in note for note in report.notes)
    assert sum(build.delivered for build in simulated_gpu.builds) == 2
