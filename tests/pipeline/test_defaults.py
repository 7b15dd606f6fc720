"""An input that has a default is a constant, unless the user gives it another value."""

import numpy as np
import pytest

from tests.support import assert_same, model, normal, run

X, GAIN = normal(2, 3), np.array([1, 2, 3], "f")


def scaled(shape="3"):
    return model(f"(float[n,3] x, float[{shape}] gain) => (float[n,3] y) {{ y = Mul(x, gain) }}", gain=GAIN)


def saved(folder, *feeds):
    paths = [folder / f"{index}.npz" for index in range(len(feeds))]
    for path, feed in zip(paths, feeds, strict=True):
        np.savez(path, **feed)
    return paths


def input_names(report):
    assert report.status == "ready"
    return [port.name for port in report.inputs]


@pytest.mark.parametrize("feed", [{"x": X}, {"x": X, "gain": GAIN}, {"x": X, "gain": GAIN.astype("d")}])
def test_the_default_itself_stays_a_constant(feed, prepare, tmp_path):
    assert input_names(prepare(scaled(), inputs=saved(tmp_path, feed))) == ["x"]


def test_another_value_keeps_the_input_and_a_feed_without_it_gets_the_default(prepare, tmp_path):
    feed = {"x": X, "gain": -GAIN}
    report = prepare(scaled(), inputs=saved(tmp_path, {"x": X}, feed))
    assert input_names(report) == ["x", "gain"]
    assert_same(run(tmp_path / "out" / "model.onnx", feed), [X * -GAIN])


def test_each_input_may_come_in_a_file_of_its_own(prepare, tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "gain.npy", -GAIN)
    assert input_names(prepare(scaled(), inputs=[tmp_path / "x.npy", tmp_path / "gain.npy"])) == ["x", "gain"]


@pytest.mark.parametrize("shape", [1, 3])
def test_a_shape_option_keeps_the_input(shape, prepare):
    assert input_names(prepare(scaled("m"), shapes=f"x:2x3,gain:{shape}")) == ["x", "gain"]


def test_a_range_of_values_keeps_a_shape_input(prepare):
    proto = model("(float[9] x, int64[1] k) => (float[?] y) { y, at = TopK(x, k) }", k=[3])
    assert input_names(prepare(proto, min_shapes="k:1", opt_shapes="k:3", max_shapes="k:5")) == ["x", "k"]


def test_a_lone_input_needs_no_name_beside_weights_that_are_listed(prepare):
    assert input_names(prepare(scaled(), shapes="2x3")) == ["x"]
