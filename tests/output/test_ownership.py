"""Only what trtready provably made is ever deleted."""

import errno
import os
import sys
from pathlib import Path

import pytest

import trtready
from tests.support import GRAPH_ONLY, dense, write
from trtready.output import store as store_module
from trtready.output.scratch import MARKER, clear_abandoned, scratch_folder
from trtready.output.store import Store, digest_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs links, locks and XDG_CACHE_HOME")


def users_file(folder):
    folder.mkdir(parents=True)
    (folder / "mine.txt").write_text("mine")
    return folder / "mine.txt"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "engine").write_bytes(b"engine")
    (tmp_path / "out").mkdir()
    return Store()


@pytest.mark.parametrize("name", [".trtready-venv", ".trtready-0123456789ab", ".trtready.entry-old"])
def test_a_users_folder_survives_whatever_its_name(cli, tmp_path, name):
    files = [users_file(tmp_path / name), users_file(tmp_path / "old" / name)]
    assert [cli("prepare", write(dense()), "-o", out, *GRAPH_ONLY).status for out in ("new", "old")] == [0, 0]
    assert all(file.exists() for file in files)
    assert not list(tmp_path.rglob(MARKER))


def test_only_an_abandoned_folder_under_its_own_name_is_cleared(tmp_path):
    for name in (".trtready-abandoned", ".trtready-copy", "elsewhere"):
        users_file(tmp_path / name)
    (tmp_path / ".trtready-abandoned" / MARKER).write_text(".trtready-abandoned")
    (tmp_path / ".trtready-copy" / MARKER).write_text(".trtready-abandoned")
    (tmp_path / "elsewhere" / MARKER).write_text(".trtready-link")
    (tmp_path / ".trtready-link").symlink_to("elsewhere")
    with scratch_folder(tmp_path) as in_use:
        clear_abandoned(tmp_path)
        assert in_use.is_dir()
    assert sorted(path.name for path in tmp_path.iterdir()) == [".trtready-copy", ".trtready-link", "elsewhere"]
    assert (tmp_path / "elsewhere/mine.txt").exists()


def test_only_our_own_committed_folder_is_finished(cli, tmp_path):
    cli("prepare", write(dense()), "-o", "good", *GRAPH_ONLY)
    Path("linked").mkdir()
    Path("linked/.trtready.committed").symlink_to(tmp_path / "good")
    mine = users_file(tmp_path / "filled/.trtready.committed")
    for folder in ("linked", "filled"):
        cli("prepare", write(dense()), "-o", folder, *GRAPH_ONLY).assert_refused("not part of a trtready result")
    assert mine.exists() and Path("good/model.onnx").exists()


def test_clearing_a_linked_cache_leaves_what_else_is_there(store, tmp_path):
    files = [users_file(tmp_path / "disk" / name) for name in ("photos", "partial", "0" * 64)]
    (files[-1].parent / "manifest.json").write_text("{}\n")
    store.root.mkdir(parents=True)
    (store.root / "results").symlink_to(tmp_path / "disk")
    store.keep("1" * 64, [tmp_path / "engine"], "report")
    assert (trtready.cache().entries, trtready.cache(clear=True).entries) == (1, 0)
    assert all(file.exists() for file in files) and not (tmp_path / "disk" / ("1" * 64)).exists()


def test_a_full_output_disk_does_not_cost_the_cache_entry(store, tmp_path, monkeypatch):
    store.keep("key", [tmp_path / "engine"], "report")

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(store_module, "digest_of", full)
        store.fetch("key", tmp_path / "out")
    assert store.fetch("key", tmp_path / "out").text == "report"


def test_a_pipe_is_not_hashed(tmp_path):
    os.mkfifo(tmp_path / "model.engine")
    with pytest.raises(OSError, match="not a regular file"):
        digest_of(tmp_path / "model.engine")


def test_the_junit_file_replaces_only_our_own(cli, tmp_path):
    Path("plan.toml").write_text(f'[[model]]\npath = "{write(dense())}"\nbuild = false\nverify = false\ncache = false')
    Path("pytest.xml").write_text('<testsuites><testsuite name="pytest" time="1"/></testsuites>')
    os.mkfifo("pipe")
    for name in ("pytest.xml", "pipe"):
        cli("build-all", "plan.toml", "--junit", name).assert_refused("no result of build-all")
        assert Path(name).exists()
    cli("build-all", "plan.toml", "-o", "o", "--junit", "o/summary.json").assert_refused("--junit")
    assert [cli("build-all", "plan.toml", "--junit", "ours.xml").status for _ in range(2)] == [0, 0]
