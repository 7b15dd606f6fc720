"""The NMS plugins, which no runtime here has. They are held to a greedy search, written from their definitions."""

import numpy as np

from ..draft import generator


def _corners(random, dtype, shape, run):
    """Boxes on a grid of eighths, so that overlaps often equal the threshold, and some pass the image's edge."""
    low = random.integers(-1, 6, (*shape[:-1], 2))
    return np.concatenate([low, low + random.integers(1, 5, low.shape)], -1) / 8


def _untied(random, dtype, shape, run):
    """Scores that all differ, since the plugins settle no ties."""
    count = int(np.prod(shape))
    return (random.permutation(count).reshape(shape) + 1) / 64


def _overlap(a, b):
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def _detections(boxes, scores, rows, *, is_high, is_close, background, most=None, agnostic=False):
    """Return each image's count, boxes, scores and classes. Unused rows are 0, with the class -1."""
    found = np.tile(np.float32([0, 0, 0, 0, 0, -1]), (len(scores), rows, 1))
    for image, (own, table) in enumerate(zip(boxes, scores, strict=True)):
        candidates = [
            (*own[box, label % own.shape[1]], table[box, label], label)
            for label in range(table.shape[1])
            for box in np.argsort(-table[:, label])[:most]
            if label != background and is_high(table[box, label])
        ]
        kept = []
        for row in map(np.float32, sorted(candidates, key=lambda row: -row[4])):
            rivals = (other for other in kept if agnostic or other[5] == row[5])
            if len(kept) < rows and not any(is_close(_overlap(row[:4], other[:4])) for other in rivals):
                found[image, len(kept)] = row
                kept.append(row)
    return (found[..., 5] >= 0).sum(1, np.int32, keepdims=True), found[..., :4], found[..., 4], found[..., 5]


@generator
def nms_plugin(g):
    images, count, classes = g.size(1, 2), g.size(1, 8), g.int(1, 3)
    boxes = g.input("float32", [images, count, g.pick([1, classes]), 4], _corners)
    scores = g.input("float32", [images, count, classes], _untied)
    least, overlap, rows, background = g.int(0, 8) / 64, g.pick([0.25, 0.5]), g.int(1, 20), g.pick([-1, -1, 0])
    most, clips, agnostic = g.int(1, 9), g.int(0, 1), g.int(0, 1)

    def efficient(boxes, scores):
        tests = {"is_high": lambda score: score >= least, "is_close": lambda share: share >= overlap}
        *rest, labels = _detections(boxes, scores, rows, background=background, agnostic=agnostic, **tests)
        return [*rest, labels.clip(0).astype(np.int32)]

    def batched(boxes, scores):
        tests = {"is_high": lambda score: score > least, "is_close": lambda share: share > overlap}
        counts, picked, *rest = _detections(boxes, scores, rows, background=background, most=most, **tests)
        return [counts, picked.clip(0, 1) if clips else picked, *rest]

    def mmdeploy(boxes, scores):
        _, picked, best, labels = batched(boxes, scores)
        return [np.concatenate([picked, best[..., None]], 2), labels.astype(np.int32)]

    g.targets = ["rtx"]  # Classic TensorRT keeps a plugin that it has.
    match g.pick("efficient batched mmdeploy"):
        case "efficient":
            g.formula = efficient, boxes, scores
            attributes = {"score_threshold": least, "iou_threshold": overlap, "max_output_boxes": rows}
            attributes |= {"background_class": background, "class_agnostic": agnostic}
            return g.node("TRT::EfficientNMS_TRT", boxes, scores, outputs=4, **attributes)
        case "batched":
            g.formula, g.targets = (batched, boxes, scores), ["rtx", "tensorrt:11.1"]
            attributes = {"scoreThreshold": least, "iouThreshold": overlap, "keepTopK": rows, "topK": most}
            attributes |= {"backgroundLabelId": background, "clipBoxes": clips, "isNormalized": 1}
            return g.BatchedNMSDynamic_TRT(boxes, scores, outputs=4, **attributes)
    g.formula, g.targets = (mmdeploy, boxes, scores), ["rtx", "tensorrt"]
    attributes = {"score_threshold": least, "iou_threshold": overlap, "keep_topk": rows, "topk": most}
    attributes |= {"background_label_id": background, "clip_boxes": clips, "is_normalized": 0}
    return g.node("mmdeploy::TRTBatchedNMS", boxes, scores, outputs=2, **attributes)
