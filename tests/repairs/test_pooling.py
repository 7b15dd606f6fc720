import numpy as np
import pytest

import trtready
from tests.repairs.forms import check
from tests.repairs.positions import POSITIONS, check_at, placed
from tests.support import assert_left_alone, model, write

IMAGE = "(float[n,2,m,6] x)"


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape=[2,3], dilations=[2,2], pads=[1,0,0,1], strides=[2,1]>",
        "MaxPool<kernel_shape=[2,2], strides=[3,3], pads=[0,0,1,1], ceil_mode=1>",
        "AveragePool<kernel_shape=[2,2], dilations=[2,1], pads=[1,1,1,1], strides=[2,2], ceil_mode=1>",
        "AveragePool<kernel_shape=[3,3], strides=[3,3], pads=[1,1,2,1], ceil_mode=1, count_include_pad=1>",
        'LpPool<kernel_shape=[2,2], p=3, auto_pad="SAME_LOWER">',
    ],
)
def test_unusual_poolings(node):
    check("unusual_pooling", f"{IMAGE} => (float y) {{ y = {node}(x) }}")


def test_far_apart_windows_start_at_the_edge():
    node = 'MaxPool<kernel_shape=[1,1], strides=[4,4], auto_pad="SAME_UPPER">'
    check("unusual_pooling", f"{IMAGE} => (float y) {{ y = {node}(x) }}", lambda x: x[..., ::4, ::4])


@pytest.mark.parametrize("order", [0, 1])
def test_indices_name_the_first_maximum(order):
    pool = f"MaxPool<kernel_shape=[3,2], pads=[1,1,1,0], storage_order={order}>"
    check("unusual_pooling", f"{IMAGE} => (float y, int64 k) {{ r = Round(x) y, k = {pool}(r) }}")


def test_the_usual_pooling_is_left_alone():
    node = "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>"
    assert_left_alone("unusual_pooling", model(f"{IMAGE} => (float y) {{ y, unread = {node}(x) }}"))


def test_an_odd_norm_takes_absolute_values():
    check("odd_norm", f"{IMAGE} => (float y) {{ y = GlobalLpPool<p=3>(x) }}")
    assert_left_alone("odd_norm", model(f"{IMAGE} => (float y) {{ y = GlobalLpPool(x) }}"))


@pytest.mark.parametrize(("shape", "width"), [("n,9,m,2", 17), ("n,9,3,2,2", 3)])
def test_unusual_lrn(shape, width):
    check(
        "unusual_lrn",
        f"(float[{shape}] x) => (float y) {{ y = LRN<size={width}, alpha=0.5>(x) }}",
        lambda x: _lrn(x, width),
    )
    assert_left_alone("unusual_lrn", model(f"{IMAGE} => (float y) {{ y = LRN<size=5>(x) }}"))


def _lrn(x, width):
    sums = x.copy()
    for channel in range(x.shape[1]):
        sums[:, channel] = (x[:, max(channel - width // 2, 0) : channel + width // 2 + 1] ** 2).sum(1)
    return x / (1 + 0.5 / width * sums) ** 0.75


@pytest.mark.parametrize("shape", ["", ", s"])
def test_unpooling(shape):
    window = "<kernel_shape=[1,2], strides=[1,2]>"
    check(
        "max_unpool",
        f"{IMAGE} => (float y) {{ s = Shape(x) p, k = MaxPool{window}(x) y = MaxUnpool{window}(p, k{shape}) }}",
    )


@pytest.mark.parametrize(
    ("attributes", "blocks"),
    [("", 20), ("<strides=[2,1], pads=[1,0,1,1]>", 20), ("<dilations=[2,2], strides=[2,2]>", 2)],
)
def test_col2im(attributes, blocks):
    text = f"(float[n,12,{blocks}] x) => (float y) {{ y = Col2Im{attributes}(x, image, block) }}"
    check("col2im", model(text, image=[6, 6], block=[2, 3]))


@pytest.mark.parametrize("position", POSITIONS)
def test_padding_as_wide_as_the_window(position):
    node = "AveragePool<kernel_shape=[2,1], pads=[2,0,3,0], count_include_pad=1>"

    def expected(x):
        padded = np.pad(x, [(0, 0), (0, 0), (2, 3), (0, 0)])
        return [(padded[:, :, 1:] + padded[:, :, :-1]) / 2]

    check_at(position, "padding_over_window", model(f"{IMAGE} => (float y) {{ y = {node}(x) }}"), expected)


@pytest.mark.parametrize(
    ("rule", "kind", "more", "fill"),
    [
        ("padding_over_window", "MaxPool", "", -np.inf),
        ("padding_over_window", "LpPool", ", p=1", 0),
        ("unusual_pooling", "AveragePool", "", 0),
        ("unusual_pooling", "MaxPool", ", dilations=[1,2]", -np.inf),
    ],
)
def test_windows_of_nothing_but_padding(rule, kind, more, fill):
    def expected(x):
        return np.pad(np.abs(x) if kind == "LpPool" else x, [(0, 0), (0, 0), (1, 0), (0, 2)], constant_values=fill)

    check(rule, f"{IMAGE} => (float y) {{ y = {kind}<kernel_shape=[1,1], pads=[1,0,0,2]{more}>(x) }}", expected)


def test_wide_padding_in_a_loop_has_a_reference(tmp_path):
    node = "AveragePool<kernel_shape=[2,1], pads=[2,0,3,0], count_include_pad=1>"
    source = write(placed(model(f"{IMAGE} => (y) {{ y = {node}(x) }}"), "loop"))
    assert trtready.prepare(source, output=tmp_path / "out", target="rtx", build=False).status == "prepared"
