import pytest

from trtready.backends.tensorrt.loaded import Interface
from trtready.benchmark import sweep
from trtready.errors import InputError
from trtready.report.findings import ShapeRange


def profile(low, best, high):
    sizes = ShapeRange([1, low], [4, best], [8, high])
    return {"ids": sizes, "x": sizes, "k": ShapeRange([1], [3], [5], values=True)}


ENGINE = Interface(
    {"ids": "int64", "x": "bfloat16", "k": "int64"},
    {"ids": [-1, -1], "x": [-1, -1], "k": []},
    [profile(1, 1, 1), profile(2, 64, 128)],
)
NAMES = {"ids": ["batch", "length"], "x": ["batch", "length"], "k": []}


def points(shapes=(), dim=(), names=NAMES):
    feeds = sweep.feeds_for(ENGINE, names, sweep.read_points(shapes, ENGINE), sweep.read_sweep(dim))
    return {label: (feed["ids"].shape, feed["x"].shape, feed["k"].tolist()) for label, feed in feeds.items()}


def test_the_default_is_what_the_engine_was_tuned_for():
    assert points() == {"": ((4, 1), (4, 1), 3)}


@pytest.mark.parametrize("dim", [["batch=1,2", "length=1, 64"], ["batch=1,2,length=1,64"], ["batch=1,2 length=1,64"]])
def test_a_sweep_has_every_combination_across_profiles(dim):
    assert {label: shapes[1] for label, shapes in points(dim=dim).items()} == {
        "batch=1 length=1": (1, 1),
        "batch=1 length=64": (1, 64),
        "batch=2 length=1": (2, 1),
        "batch=2 length=64": (2, 64),
    }


def test_a_shape_carries_over_to_dimensions_of_the_same_name():
    assert points(["ids:2x9", "k:5", "ids:3x9"]) == {"ids:2x9 k:5": ((2, 9), (2, 9), 5), "ids:3x9": ((3, 9), (3, 9), 3)}


def test_a_bare_engine_has_a_batch():
    assert points(dim=["batch=2"], names=sweep.leading_batch(ENGINE)) == {"batch=2": ((2, 1), (2, 1), 3)}


def test_a_stored_point_is_timed_again_at_its_shapes():
    feed = sweep.feed_like(ENGINE, {"ids": [2, 9], "x": [2, 9], "k": []})
    assert (feed["x"].shape, feed["x"].dtype.name, feed["x"].std() > 0, feed["k"]) == ((2, 9), "bfloat16", True, 3)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"dim": ["bacth=1"]}, "did you mean 'batch'"),
        ({"dim": ["batch=1:4:8"]}, "name=1,2,4,8"),
        ({"dim": ["batch=999999999"]}, "outside the engine's profile"),
        ({"shapes": ["ids:-1x4"]}, "cannot have the shape"),
        ({"shapes": ["k:1x2"]}, "takes 1 values"),
    ],
)
def test_a_point_that_cannot_be_timed_is_refused(asked, message):
    with pytest.raises(InputError, match=message):
        points(**asked)
