import functools

import numpy as np
import onnx
import pytest

import trtready
from tests.repairs.forms import check
from tests.repairs.positions import POSITIONS, check_at
from tests.support import assert_same, model, normal, prepared, run, write
from trtready.checks.stand_ins import without_plugins
from trtready.graph.save import save

EFFICIENT = {"score_threshold": 0.25, "iou_threshold": 0.25, "max_output_boxes": 9, "background_class": -1}
BATCHED = {"scoreThreshold": 0.25, "iouThreshold": 0.25, "keepTopK": 9, "topK": 30, "backgroundLabelId": -1}
MMDEPLOY = {"score_threshold": 0.25, "iou_threshold": 0.25, "keep_topk": 9, "topk": -1, "background_label_id": -1}
DEFAULTS = {
    "TRT.EfficientNMS_TRT": EFFICIENT,
    "BatchedNMS_TRT": BATCHED,
    "BatchedNMSDynamic_TRT": BATCHED,
    "mmdeploy.TRTBatchedNMS": MMDEPLOY,
}


def plugin(name, boxes="n,m,1,4", scores="n,m,3", anchors="", kind="float", **attributes):
    outputs = ["dets", "labels", "index"] if "mmdeploy" in name else ["count", "corners", "best", "labels"]
    inputs = f"{kind}[{boxes}] boxes, {kind}[{scores}] scores" + f", {kind}[{anchors}] anchors" * bool(anchors)
    call = f"{', '.join(outputs)} = {name}(boxes, scores{', anchors' * bool(anchors)})"
    proto = model(f"({inputs}) => ({', '.join(outputs)}) {{ {call} }}", 13, {"TRT": 1, "mmdeploy": 1})
    given = DEFAULTS[name] | attributes
    proto.graph.node[0].attribute.extend(onnx.helper.make_attribute(*pair) for pair in given.items())
    return proto, functools.partial(efficient if "Efficient" in name else batched, name, given)


def ordered(box):
    return np.concatenate([np.minimum(box[..., :2], box[..., 2:]), np.maximum(box[..., :2], box[..., 2:])], -1)


def overlap(a, b, extra=0):
    sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + extra
    areas = [np.prod(box[2:] - box[:2] + extra) for box in (a, b)]
    return sides.prod() / (sum(areas) - sides.prod()) if (sides > 0).all() else 0


def padded(images, rows, label):
    """Each image is a list of (score, label, index, box)."""
    filled = [[*image[:rows], *[(0, label, -1, np.zeros(4))] * (rows - len(image))] for image in images]
    scores, labels, index, boxes = (np.array([[row[i] for row in image] for image in filled]) for i in range(4))
    return np.array([[min(len(image), rows)] for image in images]), boxes, scores.astype(float), labels, index


def efficient(_, attrs, boxes, scores, anchors=None):
    """One sweep over an image's candidates, in the order of their scores."""
    boxes = boxes.reshape(*boxes.shape[:2], -1, 4).astype(np.float32)
    scores = scores.reshape(scores.shape[:3]).astype(float)
    scores = 1 / (1 + np.exp(-scores)) if attrs.get("score_activation") else scores
    if attrs.get("box_coding"):
        centre, size = boxes[..., :2], boxes[..., 2:]
        if anchors is not None:
            centre = centre * anchors[:, :, None, 2:] + anchors[:, :, None, :2]
            size = np.exp(size) * anchors[:, :, None, 2:]
        boxes = np.concatenate([centre - size / 2, centre + size / 2], -1)
    elif anchors is not None:
        boxes = ordered(boxes) + ordered(anchors)[:, :, None]
    images = []
    for image, table in zip(boxes, scores, strict=True):
        rows = [(s, c, i, image[i, c % image.shape[1]]) for (c, i), s in np.ndenumerate(table.T)]
        rows = [row for row in rows if row[0] >= attrs["score_threshold"] and row[1] != attrs["background_class"]]
        kept = []
        for row in sorted(rows, key=lambda row: -row[0])[:5000]:
            rivals = [other for other in kept if attrs.get("class_agnostic") or other[1] == row[1]]
            if all(overlap(ordered(row[3]), ordered(other[3])) < attrs["iou_threshold"] for other in rivals):
                kept.append(row)
        images.append(kept)
    return padded(images, attrs["max_output_boxes"], 0)[:4]


def batched(name, attrs, boxes, scores):
    """One sweep for each class, and then the best of all classes."""
    attrs = {key.replace("_", "").lower(): value for key, value in attrs.items()}
    measure = (lambda box: box) if "mmdeploy" in name else ordered
    extra = int("mmdeploy" not in name and not attrs.get("isnormalized", 1))
    images = []
    for image, table in zip(boxes, scores.reshape(scores.shape[:3]), strict=True):
        found = []
        for label in set(range(table.shape[1])) - {attrs["backgroundlabelid"]}:
            own, kept = label % image.shape[1], []
            for i in np.argsort(-table[:, label], kind="stable")[: attrs["topk"] if attrs["topk"] > 0 else None]:
                shares = [overlap(measure(image[i, own]), measure(other[3]), extra) for other in kept]
                if table[i, label] > attrs["scorethreshold"] and max(shares, default=0) <= attrs["iouthreshold"]:
                    kept.append((table[i, label], label, own * len(image) + i, image[i, own]))
            found += kept
        images.append(sorted(found, key=lambda row: -row[0]))
    count, corners, best, labels, index = padded(images, attrs["keeptopk"], -1)
    corners = corners.clip(0, 1) if attrs.get("clipboxes", 1) else corners
    if "mmdeploy" in name:
        return np.concatenate([corners, best[..., None]], -1), labels, index
    return count[:, 0] if name == "BatchedNMS_TRT" else count, corners, best, labels.astype(float)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("TRT.EfficientNMS_TRT", {"boxes": "n,m,4", "background_class": 1, "score_activation": 1}),
        ("TRT.EfficientNMS_TRT", {"boxes": "n,m,3,4", "scores": "n,m,3,1", "box_coding": 1}),
        ("TRT.EfficientNMS_TRT", {"anchors": "1,m,4", "class_agnostic": 1}),
        ("TRT.EfficientNMS_TRT", {"anchors": "n,m,4", "box_coding": 1, "max_output_boxes": 40}),
        ("BatchedNMS_TRT", {"topK": 3, "backgroundLabelId": 0}),
        ("BatchedNMSDynamic_TRT", {"boxes": "n,m,3,4", "clipBoxes": 0, "isNormalized": 0, "iouThreshold": 0.5}),
        ("mmdeploy.TRTBatchedNMS", {"boxes": "n,m,3,4", "clip_boxes": 0, "topk": 4, "is_normalized": 0}),
    ],
)
def test_variants(name, options):
    check("nms_plugin", *plugin(name, **options))


@pytest.mark.parametrize("position", POSITIONS)
def test_positions(position):
    check_at(position, "nms_plugin", *plugin("mmdeploy.TRTBatchedNMS", topk=5))


def test_half_precision():
    check("nms_plugin", *plugin("TRT.EfficientNMS_TRT", kind="float16"), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("name", "best"), [("TRT.EfficientNMS_TRT", [0.9, 0.25]), ("BatchedNMS_TRT", [0.9, 0.8])])
def test_values_that_equal_a_threshold(name, best):
    proto, expected = plugin(name, scores="n,m,1")
    boxes = np.array([[0, 0, 1, 1], [0, 0, 0.5, 0.5], [2, 2, 3, 3]], np.float32).reshape(1, 3, 1, 4)
    feed = {"boxes": boxes, "scores": np.array([0.9, 0.8, 0.25], np.float32).reshape(1, 3, 1)}
    got = prepared(proto).run(feed)
    assert_same(got, expected(**feed))
    assert got[2][0, :3].tolist() == pytest.approx([*best, 0])


@pytest.mark.parametrize("name", DEFAULTS)
@pytest.mark.parametrize("score", [0.0, 0.5])
def test_no_detections_and_equal_scores(name, score):
    proto, expected = plugin(name)
    boxes = (np.arange(5.0)[:, None] / 5 + [0, 0, 0.1, 0.1]).astype(np.float32).reshape(1, 5, 1, 4)
    feed = {"boxes": boxes, "scores": np.full((1, 5, 3), score, np.float32)}
    assert_same(prepared(proto).run(feed), expected(**feed))


def test_only_the_best_5000_candidates_count():
    proto, expected = plugin("TRT.EfficientNMS_TRT", boxes="1,5002,4", scores="1,5002,1")
    boxes = np.tile(np.array([0, 0, 1, 1], np.float32), (1, 5002, 1))
    boxes[0, 4999:] += [[2], [4], [6]]
    feed = {"boxes": boxes, "scores": np.linspace(1, 0.5, 5002, dtype=np.float32).reshape(1, -1, 1)}
    got = prepared(proto).run(feed)
    assert_same(got, expected(**feed))
    assert got[0].item() == 2


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("BatchedNMS_TRT", {"isNormalized": 0, "caffeSemantics": 0}, "last pixel"),
        ("BatchedNMS_TRT", {"boxes": "n,m,2,4"}, "do not fit"),
        ("TRT.EfficientNMS_TRT", {"max_output_boxes": 0}, "max_output_boxes"),
        ("mmdeploy.TRTBatchedNMS", {"kind": "int32"}, "float"),
    ],
)
def test_what_is_declined(name, options, reason):
    assert reason in prepared(plugin(name, **options)[0]).work.blockers[0].reason


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_kept_plugin_has_shapes_and_a_stand_in(name, tmp_path):
    proto, expected = plugin(name)
    kept = prepared(proto, target="tensorrt", plugin=[__file__])
    assert not kept.work.blockers and kept.ops == [name.replace(".", "::")]
    random = np.random.default_rng(0)
    feed = {"boxes": random.random((2, 20, 1, 4), np.float32), "scores": random.random((2, 20, 3), np.float32)}
    save(without_plugins(kept.work.model), tmp_path / "standard.onnx")
    got = run(tmp_path / "standard.onnx", feed)
    assert_same(got, expected(**feed))
    for value, array in zip(kept.work.model.graph.outputs, got, strict=True):
        assert (value.dims[1:], value.dtype) == (array.shape[1:], onnx.helper.np_dtype_to_tensor_dtype(array.dtype))


def test_a_model_with_a_kept_plugin_is_checked(tmp_path):
    source, out = write(plugin("TRT.EfficientNMS_TRT", boxes="n,20,4", scores="n,20,3")[0]), tmp_path / "out"
    report = trtready.prepare(source, output=out, target="tensorrt", build=False)
    assert report.status == "prepared"
    assert "EfficientNMS_TRT" in [node.op_type for node in onnx.load(out / "model.onnx").graph.node]


def test_a_plugin_that_the_parser_lacks_is_lowered_on_the_retry(tmp_path):
    library = np.random.mtrand  # Any shared library that has no such plugin.
    source = write(plugin("TRT.EfficientNMS_TRT", boxes="1,20,4", scores="1,20,3")[0])
    report = trtready.prepare(source, output=tmp_path / "out", target="rtx", plugin=[library.__file__], benchmark=False)
    assert report.status == "ready"
    assert "nms_plugin" in [repair.rule for repair in report.repairs]


@pytest.mark.parametrize("target", ["rtx", "tensorrt"])
def test_the_layers_before_a_plugin_keep_their_half_precision(target, tmp_path):
    proto, _ = plugin("TRT.EfficientNMS_TRT", boxes="1,1800,4", scores="1,1800,3", max_output_boxes=20)
    head = model("(float[1,1800,32] x) => (scores) { z = MatMul(x, w) \n scores = Sigmoid(z) }", w=normal(32, 3) / 4)
    proto.graph.input[1].CopyFrom(head.graph.input[0])
    proto.graph.initializer.extend(head.graph.initializer)
    for node in reversed(head.graph.node):
        proto.graph.node.insert(0, node)
    options = {"precision": "fp16", "build": False, "inputs": {"boxes": normal(1, 1800, 4), "x": normal(1, 1800, 32)}}
    report = trtready.prepare(write(proto), output=tmp_path / "out", target=target, **options)
    assert report.status == "prepared" and report.precision.half_share == 1


@pytest.mark.parametrize("name", ["BatchedNMSDynamic_TRT", "mmdeploy.TRTBatchedNMS"])
def test_a_classic_release_without_the_plugin(name):
    proto, expected = plugin(name, boxes="2,20,1,4", scores="2,20,3")
    result = prepared(proto, target="tensorrt:11.0")
    assert not result.work.blockers and "NonMaxSuppression" in result.ops
    feed = {"boxes": normal(2, 20, 1, 4), "scores": normal(2, 20, 3)}
    assert_same(result.run(feed), expected(**feed))
