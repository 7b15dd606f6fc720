import multiprocessing
import shutil
import sys

import pytest

from trtready.output.store import Store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME moves the cache only on Linux")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "engine").write_bytes(b"e" * 400_000)
    (tmp_path / "out").mkdir()
    return Store()


def test_what_is_kept_comes_back(store, tmp_path):
    assert store.fetch("key", tmp_path / "out") is None
    store.keep("key", [tmp_path / "engine"], "report")
    assert store.fetch("key", tmp_path / "out").text == "report"
    assert (tmp_path / "out/engine").read_bytes() == (tmp_path / "engine").read_bytes()
    assert store.root == tmp_path / "cache/trtready"


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "engine").write_bytes(b"e" * 399_999 + b"f"),
        lambda entry: (entry / "engine").unlink(),
        lambda entry: (entry / "manifest.json").write_bytes(b"\xff"),
        lambda entry: (entry / "manifest.json").write_text((entry / "manifest.json").read_text().replace("ready", "x")),
        lambda entry: shutil.copytree(entry.with_name("other"), entry, dirs_exist_ok=True),
    ],
)
def test_a_damaged_entry_is_a_miss_and_leaves_nothing(store, tmp_path, damage):
    for key in ("key", "other"):
        store.keep(key, [tmp_path / "engine"], "ready")
    damage(store.root / "results/key")
    assert store.fetch("key", tmp_path / "out") is None
    assert (list((tmp_path / "out").iterdir()), store.manage(False, None).entries) == ([], 1)


def test_the_limit_drops_what_was_used_longest_ago(store, tmp_path):
    store.manage(False, 1)
    for key in ("a", "b"):
        store.keep(key, [tmp_path / "engine"], key)
    store.fetch("a", tmp_path / "out")
    store.keep("c", [tmp_path / "engine"], "c")
    store.keep("too large", [tmp_path / "engine"], "x" * 2**20)
    assert [bool(store.fetch(key, tmp_path / "out")) for key in ("a", "b", "c", "too large")] == [
        True,
        False,
        True,
        False,
    ]
    assert store.manage(True, None).bytes == 0


def churn(store, source, folder, rounds):
    folder.mkdir()
    for _ in range(rounds):
        store.keep("key", [source], "text")
        found = store.fetch("key", folder)
        assert found is None or (folder / source.name).read_bytes() == source.read_bytes()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_writers_and_a_killed_one_do_not_disturb_each_other(store, tmp_path):
    workers = [
        multiprocessing.get_context("fork").Process(
            target=churn, args=(store, tmp_path / "engine", tmp_path / n, count)
        )
        for n, count in (("killed", 10**6), ("a", 30), ("b", 30))
    ]
    for worker in workers:
        worker.start()
    workers[1].join(0.2)
    workers[0].kill()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [-9, 0, 0]
    store.keep("key", [tmp_path / "engine"], "text")
    assert [path.name for path in (store.root / "results").iterdir()] == ["key"]
