"""Inputs that Python code makes, dicts for ranges, and the bound on what a run keeps."""

import itertools
import json
import sys
import weakref

import numpy as np
import pytest

import trtready
from tests.support import model, write
from trtready.errors import InputError
from trtready.farm.plan import read_plan
from trtready.graph import Claim, dtypes
from trtready.inputs import Feed, selection
from trtready.inputs.reader import Reader
from trtready.inputs.signature import Signature
from trtready.options import Options

RELU = "(float[n] x) => (float[] y) { y = Relu(x) }"


def feeds(**options):
    return Reader(Options(**options), Signature({"x": Claim(dtypes.FLOAT, ("n",))})).feeds()


def read(**options):
    return [feed.arrays["x"].tolist() for feed in feeds(**options)]


def test_each_form_in_python(tmp_path):
    class Tensor:
        def detach(self):
            return self

        cpu = detach

        def numpy(self):
            return np.array([2.0])

    def reusing_its_buffer():
        buffer = np.zeros(1, np.float32)
        for _ in range(2):
            buffer += 1
            yield {"x": buffer}

    np.save(tmp_path / "a", [1.0])
    sets = [{"x": [1]}, {"x": Tensor()}]
    assert read(inputs=sets[0]) == read(inputs=tmp_path.glob("*.npy")) == [[1]]
    for given in (sets, iter(sets), dict(enumerate(sets)).values(), [tmp_path / "a.npy", sets[1]]):
        assert read(inputs=given) == [[1], [2]]
    assert [feed.arrays["x"][0] for feed in list(feeds(inputs=reusing_its_buffer()))] == [1, 2]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (np.zeros((9, 9)), "a dict of arrays by input name"),
        (iter([]), "used up"),
        (iter([(1, 2)]), "set 1 is a tuple"),
        ({"x": [[1], [1, 2]]}, "'x' is no array"),
        ({"z": [1]}, "no input 'z'"),
        ({}, "no value for the input 'x'"),
    ],
)
def test_other_objects_get_one_line(given, words):
    with pytest.raises(InputError, match=words) as caught:
        read(inputs=given)
    assert "\n" not in str(caught.value)


def test_a_generator_reaches_the_build_and_the_report(tmp_path):
    sets = ({"x": np.linspace(-1, 1, n)} for n in (3, 5000))
    report = trtready.prepare(model(RELU), inputs=sets, output=tmp_path / "out", target="rtx", benchmark=False)
    assert report.status == "ready" and report.profiles[0]["x"].max[0] >= 5000
    stored = json.loads((tmp_path / "out/report.json").read_text())
    assert stored["options"]["inputs"] == ["<arrays>"] and "given/<arrays>" in stored["hashes"]


def test_the_cache_tells_arrays_apart(prepare, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = write(model(RELU))
    runs = [prepare(path, inputs={"x": [-1, value]}, cache=True, build=False) for value in (1, 1, 2)]
    assert [report.cached for report in runs] == [False, True, False]
    assert len({report.hashes["given/<arrays>"] for report in runs}) == 2


def test_a_data_loader_as_polygraphy_runs_it(tmp_path, capsys):
    (tmp_path / "beside_it.py").write_text("VALUE = 7")
    script = tmp_path / "loader.py"
    script.write_text(
        "def load_data():\n    print('hello')\n    import beside_it\n    yield {'x': [beside_it.VALUE], 'label': 1}\n"
        "def other():\n    return [{'image': [1]}, {'image': [2]}]\n"
        "if __name__ == '__main__':\n    raise SystemExit\n"
    )
    assert read(data_loader_script=script) == [[7]]
    assert capsys.readouterr() == ("", "hello\n") and "beside_it" not in sys.modules
    assert read(data_loader_script=f"{script}:other") == [[1], [2]]
    assert read(data_loader_script=script, data_loader_func_name="other") == [[1], [2]]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def load_data():\n    yield {'x': [1]}\n    raise KeyError('a')", "loader.py, line 3: KeyError"),
        ("def load_data():\n    raise ValueError('a\\nb')", "ValueError: a b"),
        ("def load():\n    pass", "define load_data()"),
        ("def load_data():\n    pass", "gives a NoneType"),
        ("def load_data(:", "SyntaxError"),
        ("def load_data():\n    open(__file__, 'a').write('#')\n    return {'x': [1]}", "changed during the run"),
    ],
)
def test_a_loaders_fault_is_one_line(cli, tmp_path, code, words):
    (tmp_path / "loader.py").write_text(code)
    done = cli("check", write(model(RELU)), "--data-loader-script", "loader.py:load_data")
    assert done.status == 2 and words in done.err and len(done.err.splitlines()) == 1


def test_a_file_in_a_folder_is_watched(tmp_path):
    (tmp_path / "sets").mkdir()
    np.save(tmp_path / "sets/a", [1.0])

    def meanwhile():
        yield {"x": [1]}
        np.save(tmp_path / "sets/a", [1.0, 2.0])

    with pytest.raises(InputError, match=r"a\.npy changed during the run"):
        trtready.check(model(RELU), inputs=[tmp_path / "sets", meanwhile()])


def test_sets_are_let_go_as_they_are_read(tmp_path):
    for index in range(20):
        np.save(tmp_path / str(index), [float(index)])
    seen = []
    for feed in feeds(inputs=tmp_path):
        seen.append(weakref.ref(feed.arrays["x"]))
        assert sum(reference() is not None for reference in seen) == 1
    assert len(seen) == 20


def test_a_run_keeps_the_first_sets_and_the_extreme_ones(monkeypatch):
    values = [[1, 1]] * 100 + [[1], [1, -1e9], [1, 1, 1], [1, 1, 1, 1], [2, 2]]
    given = [Feed(str(index), {"x": np.float32(value)}) for index, value in enumerate(values)]
    chosen = selection.select(given)
    assert [int(feed.label) for feed in chosen.feeds] == [*range(64), 100, 101, 103]
    assert {"x": [3]} in chosen.left_out and "67 of the 105 sets" in chosen.notes[0]
    monkeypatch.setattr(selection, "MOST_KEPT_BYTES", 16)
    assert len(selection.select(given).feeds) == 5
    monkeypatch.setattr(selection, "MOST_READ", 500)
    with pytest.raises(InputError, match="more than 500 sets"):
        selection.select(itertools.repeat(given[0]))


def test_sets_past_the_bound_still_shape_the_model_and_its_profile():
    proto = model("(float[a,b] x, float gain) => (float[] y) { y = Mul(x, gain) }", gain=np.float32(1))
    sets = [{"x": np.ones((2, 2)), "gain": 1}] * 70
    sets += [{"x": np.ones((1, 9000))}, {"x": np.ones((100, 100))}, {"x": np.ones((2, 2)), "gain": 0.5}]
    report = trtready.check(proto, inputs=sets)
    assert [port.name for port in report.inputs] == ["x", "gain"]
    assert report.profiles[0]["x"].max[1] >= 9000
    assert any("of the 73 sets" in note for note in report.notes)


def test_ranges_as_dicts():
    options = Options(dim={"b": (1, 8, 32), "h": np.int64(4)}, profile=[{"s": 1, "p": np.array([1, 9])}, "s=2"])
    assert options.changed() == {"dim": ["b=1:8:32", "h=4"], "profile": ["s=1,p=1:9", "s=2"]}
    report = trtready.check(model(RELU), profile=[{"n": (1, 2, 3)}, {"n": (4, 5)}])
    assert report.dims == [{"n": [1, 2, 3]}, {"n": [4, 5, 5]}]
    with pytest.raises(InputError, match="whole numbers for 'b'"):
        Options(dim={"b": 1.5})


def test_a_plan_takes_tables_and_a_loader(tmp_path):
    plan = tmp_path / "plan.toml"
    plan.write_text(
        '[[model]]\npath = "a.onnx"\nprofile = { n = [1, 2, 3] }\ndata-loader-script = "load.py:f"\n'
        '[[model]]\npath = "b.onnx"\n[[model.profile]]\nn = 1\n[[model.profile]]\nn = [2, 4]\nm = 3\n'
    )
    first, second = (job.options for job in read_plan(plan))
    assert first.profile == ("n=1:2:3",) and first.data_loader_script == tmp_path / "load.py:f"
    assert second.profile == ("n=1", "n=2:4,m=3")
    plan.write_text('[[model]]\npath = "a.onnx"\ninputs = { x = "a.npy" }')
    with pytest.raises(InputError, match="`inputs` takes paths"):
        read_plan(plan)
