import numpy as np
import onnx
import pytest

from tests.support import (
    assert_left_alone,
    assert_repairs,
    assert_same,
    assert_shapes_true,
    built,
    model,
    normal,
    prepared,
    run,
    runner,
)


def suppression(centred=0):
    inputs = "float[b,n,4] boxes, float[b,c,n] scores, int64[1] most, float[1] overlap, float[1] least"
    call = f"NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, least)"
    return model(f"({inputs}) => (int64[?,3] y) {{ y = {call} }}")


def candidates(random, batch, classes, count):
    """Coarse values give tied scores, boxes of no area, flipped corners and overlaps right on the threshold."""
    return {
        "boxes": random.integers(-1, 6, (batch, count, 4)).astype("f"),
        "scores": random.integers(0, 6, (batch, classes, count)).astype("f") / 5,
        "most": random.choice([0, 1, 3, 17, 100, 2**63 - 1], 1),
        "overlap": random.choice([0, 0.25, 0.5, 1], 1).astype("f"),
        "least": random.choice([-1, 0.2, 0.5, 2], 1).astype("f"),
    }


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_on_random_inputs(centred):
    proto, random = suppression(centred), np.random.default_rng(centred)
    first = candidates(random, 2, 3, 12) | {"most": np.array([5]), "least": np.float32([0.1])}
    result = assert_repairs("missing_suppression", proto, [first, candidates(random, 1, 1, 0)])
    repaired, original = runner(result.path), runner(proto)
    for _ in range(100):
        feed = candidates(random, random.integers(1, 3), random.integers(1, 4), random.integers(60))
        assert_same(repaired(feed), original(feed))
    assert_shapes_true(result.path, feed)


def first_rows(tail):
    text = f"""(float[1,n,4] boxes, float[1,1,n] scores) => (int64[?] y) {{
        picks = NonMaxSuppression(boxes, scores, all, overlap)  index = Gather<axis=1>(picks, two)  {tail} }}"""
    return model(text, all=[2**63 - 1], overlap=np.float32([0.5]), two=2, start=[0], one=[1], end=[3])


@pytest.mark.parametrize(
    ("tail", "cut"), [("y = Slice(index, start, end)", True), ("y = Slice(index, one, end)", False)]
)
def test_suppression_stops_after_the_picks_that_are_read(tail, cut):
    feed = {"boxes": normal(1, 30, 4), "scores": normal(1, 1, 30)}
    feed["scores"][0, 0, 0] = -np.inf
    assert ("Loop" not in assert_repairs("missing_suppression", first_rows(tail), feed).ops) == cut


def apart(count):
    """Boxes that do not touch, so that all are kept."""
    corners = np.arange(count, dtype="f").reshape(1, -1, 1) * 2 + np.float32([0, 0, 1, 1])
    return {"boxes": corners, "scores": normal(1, 2, count), "overlap": np.float32([0.5]), "least": np.float32([-9])}


def passes_of_the_loop(path, feed):
    """Run the model with one more state in its Loop, which counts the passes."""
    proto = onnx.load(path)
    (loop,) = (node for node in proto.graph.node if node.op_type == "Loop")
    body, counter = loop.attribute[0].g, model("(int64 count) => (int64 more) { more = Add(count, a) }", a=1, none=0)
    for target, source in ((body.input, "input"), (body.node, "node"), (body.output, "output")):
        target.extend(getattr(counter.graph, source))
    proto.graph.initializer.extend(counter.graph.initializer)
    loop.input.append("none"), loop.output.append("passes"), proto.graph.output.add(name="passes")
    return run(proto, feed)[-1]


def test_suppression_returns_to_the_host_once_for_sixteen_boxes():
    proto = suppression()
    result = prepared(proto, dim=["b=1", "c=2", "n=1:50:100"])
    assert built(result.path, result.profiles).round_trips_in_loops == 1
    for count, most, passes in [(16, 99, 1), (17, 99, 2), (64, 99, 4), (99, 32, 2), (99, 33, 3), (99, 15, 1)]:
        feed = apart(count) | {"most": np.array([most])}
        assert_same(result.run(feed), run(proto, feed))
        assert passes_of_the_loop(result.path, feed) == passes


def test_classic_tensorrt_keeps_suppression_and_puts_its_picks_in_order():
    one_class = first_rows("y = Abs(index)")
    assert "Loop" not in assert_left_alone("picks_out_of_order", one_class, target="tensorrt", dim=["n=1:9:5000"]).ops
    proto, feed = suppression(), candidates(np.random.default_rng(3), 2, 3, 9)
    feed |= {"most": np.array([4]), "least": np.float32([0])}
    result = prepared(proto, target="tensorrt", dim=["c=1:3:50", "n=1:9:100"])
    assert "picks_out_of_order" in result.rules
    assert result.ops.count("NonMaxSuppression") == 1
    assert not result.work.blockers
    (picks,) = run(proto, feed)
    assert_same(result.run(feed), [picks])

    by_score = picks[np.lexsort((-feed["scores"][tuple(picks.T)], picks[:, 0]))]
    assert not np.array_equal(by_score, picks)
    stand_in = onnx.load(result.path)
    (native,) = (node for node in stand_in.graph.node if node.op_type == "NonMaxSuppression")
    native.CopyFrom(onnx.helper.make_node("Constant", [], native.output, value=onnx.numpy_helper.from_array(by_score)))
    assert_same(run(stand_in, feed), [picks])


def roi_align(attributes):
    call = f"RoiAlign<output_height=2, output_width=3, spatial_scale=0.5, {attributes}>(x, boxes, images)"
    return model(f"(float[b,2,h,w] x, float[r,4] boxes, int64[r] images) => (float[r,2,2,3] y) {{ y = {call} }}")


def regions(random, count):
    """Some lie outside the image, and some are smaller than a pixel."""
    batch, corner = random.integers(1, 4), random.uniform(-8, 16, (count, 2))
    extent = random.choice([0, 0.3, 5, 30], (count, 2)) * random.uniform(0.5, 1, (count, 2))
    return {
        "x": random.normal(size=(batch, 2, *random.integers(1, 9, 2))).astype("f"),
        "boxes": np.hstack([corner, corner + extent]).astype("f"),
        "images": random.integers(0, batch, count),
    }


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize(("mode", "corners"), [("avg", ""), ("avg", "output_"), ("max", "output_"), ("max", "")])
def test_roi_align_on_random_inputs(ratio, mode, corners):
    proto = roi_align(f'sampling_ratio={ratio}, mode="{mode}", coordinate_transformation_mode="{corners}half_pixel"')
    random = np.random.default_rng(ratio)
    feeds = [regions(random, count) for count in (5, 0, *random.integers(1, 8, 15))]
    result = assert_repairs("missing_roi_align", proto, feeds[:2]) if not corners else prepared(proto, feeds)
    for feed in feeds:
        assert_same(result.run(feed), run(proto, feed))


def test_classic_tensorrt_keeps_roi_align_with_its_ratio_written_out():
    result = prepared(roi_align('mode="avg"'), target="tensorrt")
    assert result.rules == ["default_sampling_ratio"]
    (node,) = result.work.model.graph.nodes
    assert (node.op, node.attrs["sampling_ratio"]) == ("RoiAlign", 0)
    assert_left_alone("default_sampling_ratio", roi_align("sampling_ratio=2"), target="tensorrt")


def mmcv_roi_align(mode):
    attributes = f'aligned=1, mode="{mode}", output_height=2, output_width=3, sampling_ratio=1, spatial_scale=0.5'
    text = (
        f"(float[b,2,h,w] x, float[r,5] rois) => (float[r,2,2,3] y) {{ y = mmcv.MMCVRoiAlign<{attributes}>(x, rois) }}"
    )
    return model(text, domains={"mmcv": 1})


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_mmcv_roi_align(mode):
    """With one sample in each bin, the greatest sample is the average."""
    feed = regions(np.random.default_rng(4), 6)
    rois = np.hstack([feed["images"][:, None], feed["boxes"]]).astype("f")
    wanted = run(roi_align("sampling_ratio=1"), feed)
    assert_repairs("mmcv_roi_align", mmcv_roi_align(mode), {"x": feed["x"], "rois": rois}, lambda _: wanted)


@pytest.mark.parametrize(("offset", "kept"), [(0, [1, 0, 2]), (1, [1, 2])])
def test_mmcv_suppression_counts_the_offset_into_each_side(offset, kept):
    call = f"mmcv.NonMaxSuppression<iou_threshold=0.4, offset={offset}>(boxes, scores)"
    proto = model(f"(float[n,4] boxes, float[n] scores) => (int64[?] y) {{ y = {call} }}", domains={"mmcv": 1})
    feed = {"boxes": np.float32([[0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 11, 11]]), "scores": np.float32([0.5, 0.9, 0.1])}
    assert_repairs("mmcv_suppression", proto, feed, lambda _: [np.array(kept)])
