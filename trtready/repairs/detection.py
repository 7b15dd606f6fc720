"""NonMaxSuppression and RoiAlign, ONNX's and mmcv's."""

from trtready.graph import Node, Value, dims, dtypes
from trtready.graph.control import ENDLESS
from trtready.repairs.shared import operands, part, size
from trtready.repairs.shared.boxes import RoiPooling, suppress
from trtready.repairs.shared.foreign import in_domains
from trtready.repairs.shared.forms import check_foreign
from trtready.repairs.shared.selecting import running_total
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.target import selection
from trtready.target.sizes import MOST_CANDIDATES, most_candidates


@rule(selection.no_suppression, kind="exact")
def missing_suppression(node: Node, op: Ops) -> Value:
    """TensorRT for RTX cannot build NonMaxSuppression. A Loop picks the best box and strikes out those under it.

    All images and classes go at once, and memory is linear in the boxes. Each pass picks 16 boxes for each class and
    returns to the host once. A fixed limit of up to 16 needs no Loop. Of equal scores the first box wins.
    """
    return _suppression_in_a_loop(node, op)


@rule("NonMaxSuppression", kind="exact")
def too_many_candidates(node: Node, op: Ops) -> Value | None:
    """Classic TensorRT's NonMaxSuppression drops all but an image's best 5,000 candidates, and this one may get more.

    Every box counts once for each class. Unless the model or the given profiles keep to that limit, the node becomes
    the Loop that TensorRT for RTX gets, which has none. A TopK before the node keeps TensorRT's faster operator.
    """
    if op.settings.target.name != "tensorrt" or most_candidates(node, op.settings.ranges) <= MOST_CANDIDATES:
        return None
    return _suppression_in_a_loop(node, op)


def _suppression_in_a_loop(node: Node, op: Ops) -> Value:
    _, _, most, overlap, least = operands(node, 5)
    most = most or op.constant(0)
    if node[1].dims[:2] == (1, 1) and (read := _rows_read(node.output)) is not None:
        most = op.Min(most, read)
    centred = bool(node.attrs.get("center_point_box"))
    return suppress(op, node[0], node[1], most, overlap or op.constant(0.0), least, centred)


def _rows_read(picks: Value) -> int | None:
    """Return how many leading rows are read, if every reader keeps only the first few."""
    counts = []
    for reader in picks.consumers():
        count = None
        if reader.inputs[0] is not picks or picks in reader.inputs[1:]:
            return None
        if reader.op == "Slice":
            starts, ends, axes, strides = (value and value.ints for value in operands(reader, 5)[1:])
            plain = all(value.tensor for value in list(reader)[1:]) and strides in (None, [1])
            if plain and starts == [0] and ends and axes in (None, [0]) and 0 <= ends[0] < ENDLESS:
                count = ends[0]
            elif plain and axes == [1]:
                count = _rows_read(reader.output)
        elif (reader.op == "Gather" and reader.attrs.get("axis") == 1) or (
            reader.op == "Squeeze" and len(reader.inputs) > 1 and reader[1].ints == [1]
        ):
            count = _rows_read(reader.output)
        if count is None:
            return None
        counts.append(count)
    return max(counts, default=None)


@rule(selection.picks_by_score, kind="exact", waives=True)
def picks_out_of_order(node: Node, op: Ops) -> Value:
    """Classic TensorRT lists an image's picks by score, and ONNX class by class. They are put in ONNX's order."""
    picks, classes = op.redo(node)[0], size(op, node[1], 1)
    group = op.Add(op.Mul(part(op, picks, 1, 0, 1), classes), part(op, picks, 1, 1, 2))
    member = op.cast(op.Equal(group, op.arange(op.Mul(size(op, node[1], 0), classes))), dtypes.INT32)
    before = part(op, running_total(op, op.ReduceSum(member, [0], keepdims=0)), 0, 0, -1)
    slots = op.ReduceSum(op.Mul(member, op.Add(op.CumSum(member, 0), op.Sub(before, 1))), [1])
    return op.ScatterElements(picks, op.Expand(slots, [1, 3]), picks)


@rule(selection.no_roi_align, kind="rounding")
def missing_roi_align(node: Node, op: Ops) -> Value:
    """TensorRT for RTX has no RoiAlign. The four pixels around each sample are gathered, weighted and pooled.

    With a sampling ratio of 0 the count of samples depends on the box, and a Loop takes one on each pass.
    """
    aligned = node.attrs.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    return _pooling(node, op, aligned, node.attrs.get("mode", "avg"))(node[0], node[1], node[2])


def _pooling(node: Node, op: Ops, aligned: bool, mode: str) -> RoiPooling:
    get = node.attrs.get
    height, width = get("output_height", 1), get("output_width", 1)
    return RoiPooling(op, height, width, get("spatial_scale", 1.0), get("sampling_ratio", 0), aligned, mode)


@rule(selection.default_sampling_ratio, kind="exact")
def default_sampling_ratio(node: Node, op: Ops) -> list[Value]:
    """Classic TensorRT takes a RoiAlign without a sampling ratio to have 1. ONNX's default of 0 is written out."""
    return op.redo(node, sampling_ratio=0)


@rule(in_domains(". mmcv mmdeploy", "MMCVRoiAlign"), kind="interpretation", phase=Phase.MEND)
def mmcv_roi_align(node: Node, op: Ops) -> Value:
    """mmcv's RoiAlign needs its plugin library. It becomes the standard one, or in max mode a formula."""
    check_foreign(node)
    x, rois = node[0], node[1]
    boxes, images = part(op, rois, 1, 1), op.cast(op.Gather(rois, 0, axis=1), dtypes.INT64)
    pooling = _pooling(node, op, bool(node.attrs.get("aligned", 1)), "peak")
    mode = node.attrs.get("mode", "avg")
    if mode not in ("avg", "max"):
        raise Decline(f"its mode {mode!r} is not one of mmcv's")
    if mode == "max":
        return pooling(x, boxes, images)
    return op.RoiAlign(
        x,
        boxes,
        images,
        coordinate_transformation_mode="half_pixel" if pooling.aligned else "output_half_pixel",
        output_height=pooling.height,
        output_width=pooling.width,
        sampling_ratio=pooling.ratio,
        spatial_scale=pooling.scale,
    )


@rule("mmcv::NonMaxSuppression", kind="interpretation", phase=Phase.MEND)
def mmcv_suppression(node: Node, op: Ops) -> Value:
    """mmcv's NonMaxSuppression over one list of boxes needs its plugin library. It becomes the standard one."""
    check_foreign(node)
    boxes, scores, offset = node[0], node[1], node.attrs.get("offset", 0)
    if boxes.rank != 2 or dims.differ(boxes.dims[1], 4):
        raise Decline("this form of it pads its output as only its plugin does", "Export for ONNX Runtime instead.")
    if others := node.attrs.keys() - {"iou_threshold", "offset"}:
        raise Decline(f"mmcv defines no attribute {min(others)!r} for one list of boxes")
    boxes = op.Add(boxes, [0, 0, offset, offset]) if offset else boxes
    overlap = node.attrs["iou_threshold"]
    picks = op.NonMaxSuppression(op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0, 1]), [ENDLESS], [overlap])
    return op.Gather(picks, 2, axis=1)
