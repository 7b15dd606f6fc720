import json

import numpy as np
import onnx
import pytest
from polygraphy.json import load_json, save_json

from tests.support import model, normal, prepared
from trtready.checks.samples import Sampler
from trtready.errors import InputError
from trtready.graph import Claim, dtypes
from trtready.inputs.arrays import to_polygraphy
from trtready.inputs.reader import Reader
from trtready.inputs.signature import Signature
from trtready.options import Options

WANTED = {"x": Claim(dtypes.FLOAT, ("n", 2)), "ids": Claim(dtypes.INT64, (2,))}
FEED = {"x": np.float32([[0.5, -1]]), "ids": np.array([3, 4])}


def read(*paths, wanted=WANTED):
    return [feed.arrays for feed in Reader(Options(inputs=paths), Signature(wanted)).feeds()]


def assert_is_feed(found):
    (arrays,) = found
    assert all(arrays[name].dtype == want.dtype and np.array_equal(arrays[name], want) for name, want in FEED.items())


def test_npz_with_the_types_that_people_save(tmp_path):
    np.savez_compressed(
        tmp_path / "a.npz", x=np.asfortranarray(FEED["x"].astype(">f8")), ids=FEED["ids"].astype(np.int32)
    )
    np.savez(tmp_path / "b.npz", *FEED.values())
    assert_is_feed(read(tmp_path / "a.npz"))
    assert_is_feed(read(tmp_path / "b.npz"))


def test_npy_files(tmp_path):
    for name, array in FEED.items():
        np.save(tmp_path / name, array)
    assert_is_feed(read(tmp_path / "ids.npy", tmp_path / "x.npy"))
    assert list(read(tmp_path / "x.npy", wanted={"only": WANTED["x"]})[0]) == ["only"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_json(tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps({name: a.tolist() for name, a in FEED.items()}), encoding)
    assert_is_feed(read(tmp_path / "a.json"))


def test_polygraphys_json_both_ways(tmp_path):
    save_json([FEED], str(tmp_path / "theirs.json"))
    assert_is_feed(read(tmp_path / "theirs.json"))
    (tmp_path / "ours.json").write_text(to_polygraphy(FEED))
    assert_is_feed(load_json(str(tmp_path / "ours.json")))


def test_a_test_data_set(tmp_path):
    for index, array in enumerate(FEED.values()):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), tmp_path / f"input_{index}.pb")
    assert_is_feed(read(tmp_path))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"idz": FEED["ids"]}, "did you mean 'ids'"),
        ({"ids": np.array([1.5, 2])}, "holds 1.5"),
        ({"ids": np.uint64([2**63, 2])}, "cannot hold"),
        ({"x": np.array([[1e300, 0]])}, "cannot hold"),
        ({"x": np.array([[2**24 + 1, 0]])}, "cannot hold"),
        ({"x": normal(2, 3)}, r"has the shape \[2, 3\]"),
        ({"x": np.array([{"a": 1}])}, "Python objects"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, changes, words):
    np.savez(tmp_path / "a.npz", **FEED | changes)
    with pytest.raises(InputError, match=words):
        read(tmp_path / "a.npz")


def test_made_up_inputs_are_valid_and_seeded():
    text = """(int64[b,s] ids, int64[b,s] attention_mask, int64[b] counts) => (float[] y, bool[] z, int64[] m) {
        flat = Flatten(ids) \n y = Gather(table, flat) \n m = Neg(attention_mask) \n shape = Shape(ids)
        n = Gather(shape, one) \n all = Range(zero, n, one) \n each = Unsqueeze(counts, axis) \n z = Less(all, each) }"""
    work = prepared(model(text, table=normal(5, 2), zero=0, one=1, axis=[1]), dim=["b=4:4:5", "s=30:30:31"]).work
    sampler = Sampler(work.model, work.plan, work.original_types, {})
    first, again = (sampler.feed(*sampler.ends()[0]).arrays for _ in range(2))
    assert set(first["ids"].flat) == set(range(5))
    assert first["counts"].max() == 30 and first["counts"].min() >= 1
    assert first["attention_mask"][0].all() and (np.diff(first["attention_mask"]) <= 0).all()
    assert not first["attention_mask"].all()
    assert all(np.array_equal(first[name], again[name]) for name in first)
