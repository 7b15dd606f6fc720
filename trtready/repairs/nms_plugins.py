"""The NMS plugins of TensorRT and mmdeploy, as NonMaxSuppression and a TopK that fills their padded outputs."""

import math
from typing import NamedTuple

import numpy as np

from trtready.graph import Node, Value, dims, dtypes
from trtready.graph.nms_plugins import EFFICIENT, MMDEPLOY, ROW_COUNTS, STATIC, nms_plugin_of
from trtready.repairs.shared import clamped, part, reshaped, single, size, trailing
from trtready.repairs.shared.foreign import in_domains
from trtready.repairs.shared.forms import check_foreign
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.shapes.solver import ShapeError
from trtready.target.limit import ANY

_MOST_CANDIDATES = 5000
"""EfficientNMS_TRT looks at this many of an image's best scores, on every GPU that TensorRT 10 supports."""
_LOWEST = float(np.finfo(np.float32).min)


class _Detections(NamedTuple):
    """Each image's detections, best first. Where `is_real` is false, boxes and scores are 0 and the rest arbitrary."""

    is_real: Value
    boxes: Value
    scores: Value
    classes: Value
    places: Value
    """Each box's position among its image's boxes, which are listed class by class."""


@rule(in_domains(ANY, " ".join(ROW_COUNTS)), kind="interpretation", phase=Phase.MEND)
def nms_plugin(node: Node, op: Ops) -> list[Value] | None:
    """The target lacks an NMS plugin. NonMaxSuppression and a TopK give the same padded outputs.

    These are EfficientNMS_TRT, BatchedNMS_TRT, BatchedNMSDynamic_TRT and mmdeploy's TRTBatchedNMS. A plugin that
    classic TensorRT ships, or that `--plugin` may supply, is kept unless the parser refuses it, and this formula is
    then the reference. Of equal scores, the earlier class and box come first.
    """
    if not op.settings.target.refusals(node):
        op.note(f"{nms_plugin_of(node)} is kept as a plugin. On ONNX Runtime, standard operators stand in for it.")
        return None
    check_foreign(node)
    name, boxes, scores = nms_plugin_of(node), node[0], node[1]
    if boxes.dtype not in dtypes.FLOATS or scores.dtype != boxes.dtype:
        raise ShapeError("takes boxes and scores of one float type")
    boxes = op.Unsqueeze(boxes, [2]) if boxes.rank == 3 else boxes
    scores = op.Squeeze(scores, [3]) if scores.rank == 4 else scores
    is_shared = boxes.dims[2] == 1
    pairs = zip(boxes.dims, [*scores.dims[:2], 1 if is_shared else scores.dims[2], 4], strict=True)
    if any(dims.differ(given, wanted) for given, wanted in pairs):
        raise ShapeError("has boxes that do not fit its scores")
    boxes, scores = op.Transpose(single(op, boxes), perm=[0, 2, 1, 3]), op.Transpose(single(op, scores), perm=[0, 2, 1])
    found = (_efficient if name == EFFICIENT else _batched)(node, op, boxes, scores)
    return _outputs(node, op, found)


def _outputs(node: Node, op: Ops, found: _Detections) -> list[Value]:
    name, real = nms_plugin_of(node), node[0].dtype
    classes = op.Where(found.is_real, op.cast(found.classes, dtypes.INT32), 0 if name == EFFICIENT else -1)
    if name == MMDEPLOY:
        rows = op.cast(op.Concat(found.boxes, trailing(op, found.scores, 1), axis=2), real)
        return [rows, classes, op.Where(found.is_real, op.cast(found.places, dtypes.INT32), -1)]
    count = op.ReduceSum(op.cast(found.is_real, dtypes.INT32), [1], keepdims=name != STATIC)
    classes = classes if name == EFFICIENT else op.cast(classes, real)
    return [count, op.cast(found.boxes, real), op.cast(found.scores, real), classes]


def _efficient(node: Node, op: Ops, boxes: Value, scores: Value) -> _Detections:
    """Both of this plugin's thresholds count a value that equals them."""
    attrs, rows = node.attrs, node.attrs["max_output_boxes"]
    least, are_logits = attrs["score_threshold"], attrs.get("score_activation")
    if are_logits:
        least = _LOWEST if least <= 0 else math.inf if least >= 1 else math.log(least / (1 - least))
    boxes = _decoded(op, boxes, node.optional(2), bool(attrs.get("box_coding")))
    candidates = _candidates(op, scores, op.GreaterOrEqual(scores, least), attrs.get("background_class", -1))
    together = _best(op, op.Flatten(candidates, axis=1), _MOST_CANDIDATES)
    overlap = float(np.nextafter(np.float32(attrs["iou_threshold"]), np.float32(0)))
    if attrs.get("class_agnostic"):
        every = op.Expand(boxes, [1, size(op, scores, 1), 1, 1])
        every = reshaped(op, every, size(op, scores, 0), 1, size(op, together, 1), 4)
        kept = _survivors(op, every, op.Unsqueeze(together, [1]), rows, overlap)
    else:
        kept = _survivors(op, boxes, reshaped(op, together, op.Shape(scores)), rows, overlap)
    found = _listed(op, boxes, reshaped(op, kept, op.Shape(scores)), rows)
    return found._replace(scores=op.Where(found.is_real, op.Sigmoid(found.scores), 0)) if are_logits else found


def _decoded(op: Ops, boxes: Value, anchors: Value | None, is_centred: bool) -> Value:
    """Return the boxes as corners. With anchors, the boxes that were given are offsets from those."""

    def halves(x: Value) -> list[Value]:
        first, second = part(op, x, 3, 0, 2), part(op, x, 3, 2)
        return [first, second] if is_centred else [op.Min(first, second), op.Max(first, second)]

    anchors = anchors and op.Unsqueeze(single(op, anchors), [1])
    if not is_centred:
        return op.Concat(*map(op.Add, halves(boxes), halves(anchors)), axis=3) if anchors else boxes
    centre, extent = halves(boxes)
    if anchors:
        origin, scale = halves(anchors)
        centre, extent = op.Add(op.Mul(centre, scale), origin), op.Mul(op.Exp(extent), scale)
    return op.Concat(op.Sub(centre, op.Mul(extent, 0.5)), op.Add(centre, op.Mul(extent, 0.5)), axis=3)


def _batched(node: Node, op: Ops, boxes: Value, scores: Value) -> _Detections:
    """The two families differ in how their attributes are spelled, and in how they measure a box."""
    attrs = {name.replace("_", "").lower(): content for name, content in node.attrs.items()}
    low, high = part(op, boxes, 3, 0, 2), part(op, boxes, 3, 2)
    if nms_plugin_of(node) == MMDEPLOY:  # A box that ends before it starts overlaps nothing.
        measured = op.Concat(low, op.Max(low, high), axis=3)
    elif attrs.get("isnormalized", 1):
        measured = boxes
    elif attrs.get("caffesemantics", 1):  # The last pixel counts.
        measured = op.Concat(op.Min(low, high), op.Add(op.Max(low, high), 1), axis=3)
    else:
        hint = "Set isNormalized=1, which measures plain boxes at any scale."
        raise Decline("it counts the last pixel in a box's area and not in an overlap", hint)
    is_high = op.Greater(scores, attrs["scorethreshold"])
    candidates = _candidates(op, scores, is_high, attrs["backgroundlabelid"])
    candidates = _best(op, candidates, attrs["topk"]) if attrs["topk"] > 0 else candidates
    kept = _survivors(op, measured, candidates, attrs["keeptopk"], attrs["iouthreshold"])
    found = _listed(op, boxes, kept, attrs["keeptopk"])
    return found._replace(boxes=clamped(op, found.boxes, 0, 1)) if attrs.get("clipboxes", 1) else found


def _candidates(op: Ops, scores: Value, is_high: Value, background: int) -> Value:
    """Return the scores, as [image, class, box]. Here and below, one that is out of the running is -inf."""
    if background >= 0:
        is_high = op.And(is_high, trailing(op, op.Not(op.Equal(op.arange(size(op, scores, 1)), background)), 1))
    return op.Where(is_high, scores, -math.inf)


def _top(op: Ops, scores: Value, count: int) -> list[Value]:
    """Return a TopK along the last axis, which is padded unless it is known to be long enough."""
    padded = scores if dims.at_least(scores.dims[-1], count) else op.Pad(scores, [0, count], -math.inf, [-1])
    return op.multi("TopK", 2, padded, [count])


def _best(op: Ops, scores: Value, count: int) -> Value:
    """Keep only the best scores along the last axis, in their places."""
    if dims.at_least(count, scores.dims[-1]):
        return scores
    least = op.ReduceMin(_top(op, scores, count)[0], [-1])
    is_above, is_level = op.Greater(scores, least), op.Equal(scores, least)
    room = op.Sub(count, op.ReduceSum(op.cast(is_above, dtypes.INT32), [-1]))
    fits = op.LessOrEqual(op.CumSum(op.cast(is_level, dtypes.INT32), -1), room)
    return op.Where(op.Or(is_above, op.And(is_level, fits)), scores, -math.inf)


def _survivors(op: Ops, boxes: Value, scores: Value, most: int, overlap: float) -> Value:
    """Keep only the scores whose box no better one of its class overlaps. `boxes` is [image, 1 or class, box, 4]."""
    groups, count = op.Mul(size(op, boxes, 0), size(op, boxes, 1)), size(op, boxes, 2)
    grouped = scores if boxes.dims[1] == 1 else reshaped(op, scores, groups, 1, count)
    limits = [most], [min(max(overlap, 0.0), 1.0)], [_LOWEST]
    picks = op.NonMaxSuppression(reshaped(op, boxes, groups, count, 4), grouped, *limits)
    kept = op.ScatterND(op.full(op.Shape(grouped), -math.inf, dtypes.FLOAT), picks, op.GatherND(grouped, picks))
    return reshaped(op, kept, op.Shape(scores))


def _listed(op: Ops, boxes: Value, scores: Value, rows: int) -> _Detections:
    best, places = _top(op, op.Flatten(scores, axis=1), rows)
    is_real, count = op.Greater(best, -math.inf), size(op, scores, 2)
    places = op.Where(is_real, places, 0)
    classes = op.Div(places, op.Max(count, 1))
    places = op.Sub(places, op.Mul(classes, count)) if boxes.dims[1] == 1 else places
    every = reshaped(op, boxes, size(op, boxes, 0), op.Mul(size(op, boxes, 1), count), 4)
    every = every if dims.at_least(every.dims[1], 1) else op.Pad(every, [0, 1], None, [1])
    chosen = op.GatherND(every, trailing(op, places, 1), batch_dims=1)
    return _Detections(
        is_real, op.Where(trailing(op, is_real, 1), chosen, 0), op.Where(is_real, best, 0), classes, places
    )
