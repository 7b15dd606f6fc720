"""`--calibration` in its forms, and the options around it."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

import trtready
from tests.quantisation.models import layers, rows, weight
from tests.support import model, write
from trtready.backends.onnxruntime import Runtime, RunTimeout
from trtready.errors import InputError
from trtready.farm.plan import read_plan
from trtready.graph.files import open_model
from trtready.options import Options
from trtready.pipeline.source import calibration_samples

QUICK = {"precision": "int8", "build": False, "verify": False}


def delivered(report, tmp_path):
    assert report.status == "prepared"
    return [(tmp_path / "out" / name).read_bytes() for name in report.files if name.startswith("model.onnx")]


def test_the_result_does_not_depend_on_batches_order_or_form(prepare, tmp_path):
    samples, folder = rows()["h0"], tmp_path / "samples"
    folder.mkdir()
    for index, batch in enumerate(np.split(samples, [1, 5, 20])):
        np.save(folder / f"{index}.npy", batch)
    np.savez_compressed(tmp_path / "all.npz", h0=np.asfortranarray(samples[::-1]).astype(np.float64))
    forms = [
        {"h0": samples},
        folder,
        tmp_path / "all.npz",
        ({"h0": row[None]} for row in samples),
        {"h0": samples[:, None]},
    ]
    first, *others = (delivered(prepare(layers(), calibration=form, **QUICK), tmp_path) for form in forms)
    assert all(other == first for other in others)
    assert delivered(prepare(layers(), calibration=rows(seed=1), **QUICK), tmp_path) != first


def test_samples_may_differ_in_shape_and_say_nothing_of_the_profile(prepare):
    sets = [rows(8, length=length) for length in (1, 7, 40, 900)]
    report = prepare(layers(), calibration=sets, **QUICK | {"verify": True})
    assert (report.status, report.precision.quantisation.samples) == ("prepared", 24)
    assert report.profiles == prepare(layers(), build=False, verify=False).profiles


@pytest.mark.parametrize(("batch", "options"), [("4", {}), ("n", {"dim": ["n=4"]})])
def test_a_fixed_batch_is_filled_with_samples(prepare, batch, options):
    report = prepare(layers(batch=batch), calibration=rows(34), **QUICK, **options)
    assert report.precision.quantisation.samples + report.precision.quantisation.held_back == 8
    assert any("2 of the calibration samples were left over" in note for note in report.notes)


def test_a_folder_of_pictures_calibrates(prepare, tmp_path):
    (tmp_path / "photos").mkdir()
    for index in range(8):
        pixels = np.random.default_rng(index).integers(256, size=(20 + index, 30, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"photos/{index}.png")
    proto = model("(float[n,3,16,16] x) => (float[n,8,14,14] y) { y = Conv(x, w) }", w=weight(8, 3, 3, 3))
    report = prepare(proto, calibration=tmp_path / "photos", image_norm="unit", **QUICK | {"verify": True})
    assert (report.status, report.precision.quantisation.held_back) == ("prepared", 2)


def test_only_the_sample_in_hand_is_in_memory(tmp_path):
    np.savez(tmp_path / "many.npz", **rows(200, length=256))
    source, options = open_model(write(layers())), Options(precision="int8", calibration=tmp_path / "many.npz")
    tracemalloc.start()
    samples = calibration_samples(source, options, list, tmp_path)
    count = sum(1 for part in (samples.measured, samples.held_back) for _ in part)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200 and peak < (tmp_path / "many.npz").stat().st_size / 10


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--int8"], ["--calibration", "real samples"]),
        (["--precision", "int4"], ["--calibration"]),
        (["--fp16", "--calibration", "good.npz"], ["add --int8"]),
        (["--max-error", "0.1"], ["add --int8"]),
        (["--int8", "--calibration", "good.npz", "--max-error", "z:0.1"], ["--max-error", "'z'"]),
        (["--fp8", "--calibration", "good.npz", "--compute-capability", "8.6"], ["8.9", "--int8"]),
        (["--int4", "--calibration", "good.npz", "--compute-capability", "7.5"], ["8.0", "--int8"]),
        (["--int8", "--calibration", "same.npz"], ["1 distinct sample"]),
        (["--int8", "--calibration", "nan.npz"], ["NaN", "'h0'"]),
        (["--int8", "--calibration", "narrow.npz"], ["'h0'", "shape"]),
        (["--int8", "--calibration", "missing.npz"], ["missing.npz"]),
    ],
)
def test_bad_input_gets_one_line(cli, flags, words):
    good = rows()["h0"]
    files = {"good": good, "same": np.ones_like(good), "nan": np.where(good > 3, np.nan, good), "narrow": good[..., 1:]}
    for name, array in files.items():
        np.savez(name, h0=array)
    cli("prepare", write(layers()), "--quiet", *flags).assert_refused(*words)


def test_a_sample_that_the_model_cannot_run_is_named(prepare):
    text = "(int64[n,t] ids) => (float[n,t,64] y) { rows = Gather(table, ids) \n y = MatMul(rows, w) }"
    proto = model(text, table=weight(50, 64), w=weight(64, 64))
    with pytest.raises(InputError, match=r"does not run on .*sample \d+"):
        prepare(proto, calibration={"ids": np.arange(96).reshape(8, 12)}, **QUICK)


def test_a_run_that_takes_too_long_is_not_put_down_to_the_samples(prepare, monkeypatch):
    def too_slow(*_):
        raise RunTimeout("no answer in 1 s")

    monkeypatch.setattr(Runtime, "run", too_slow)
    report = prepare(layers(), calibration=rows(), **QUICK)
    assert report.status == "blocked" and "--timeout" in report.blockers[0].hint


def test_the_cache_knows_the_samples_by_their_contents(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path, file = write(layers()), tmp_path / "samples.npz"

    def run(seed):
        np.savez(file, **rows(seed=seed))
        options = {"output": tmp_path / "out", "cache": True, "benchmark": False}
        return trtready.prepare(path, precision="int8", calibration=file, build=False, **options)

    first, again, other = run(0), run(0), run(1)
    assert (first.cached, again.cached, other.cached) == (False, True, False)
    assert again.precision == first.precision and again.verdict == first.verdict


def test_one_plan_serves_half_precision_and_int8(tmp_path):
    (tmp_path / "m.onnx").write_bytes(layers().SerializeToString())
    np.savez(tmp_path / "samples.npz", **rows())
    text = '[[model]]\npath = "m.onnx"\nprecisions = ["fp16", "int8"]\ncalibration = ["samples.npz"]\nmax_error = [0.2]'
    (tmp_path / "plan.toml").write_text(text)
    half, eight = (build.options for build in read_plan(tmp_path / "plan.toml"))
    assert (list(half.calibration), list(eight.calibration)) == ([], [tmp_path / "samples.npz"])
