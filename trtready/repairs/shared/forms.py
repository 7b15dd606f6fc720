"""The operands and attributes of operators that ONNX does not define, as their rules read them.

No schema vouches for such a node, so its rule calls `check_foreign` first. A node in another form is left alone and
not called invalid, since it may be a plugin that happens to have the same name.
"""

from trtready.graph import Node, schemas
from trtready.graph.nms_plugins import ROW_COUNTS
from trtready.graph.operators import names
from trtready.shapes.form import check_positive, check_ranks
from trtready.shapes.solver import ShapeError

_FORMS_BY_GROUP = {
    "Attention": "3 2 1? 1+? 5?; num_heads",
    "BatchedNMS_TRT BatchedNMSDynamic_TRT": "4 3-4; backgroundLabelId topK keepTopK scoreThreshold iouThreshold",
    "BiasAdd BiasDropout BiasSoftmax ExpandDims GatherND GemmFastGelu Pad Range SimplifiedLayerNormalization": "* *",
    "CDist": "2 2",
    "Crop": "4; border",
    "DynamicQuantizeLSTM": "3 3 3 *? *? *? *? *? * * * *",
    "DynamicQuantizeMatMul SkipLayerNormalization SkipSimplifiedLayerNormalization": "1+ 1+ *",
    "EfficientNMS_TRT": "3-4 3-4 3?; score_threshold iou_threshold max_output_boxes",
    "EmbedLayerNormalization": "2 2? 2 2 2? 1 1",
    "FusedConv NhwcConv": "3+ 3+",
    "FusedGemm FusedMatMul GatherTopk TransposeMatMul": "1+ 1+",
    "GatherBlockQuantized": "1+ * 1+",
    "GridSample grid_sampler": "3+ 3+",
    "GroupNorm SkipGroupNorm": "3+ 1 1 2+?; groups",
    "GroupQueryAttention": "3 3? 3? 4? 4? * * 2? 2? *? 4?; num_heads kv_num_heads",
    "Inverse": "2+",
    "MMCVCornerPool": "4; mode",
    "MMCVDeformConv2d": "4 4 4",
    "MMCVModulatedDeformConv2d": "4 4 4 4",
    "MMCVMultiScaleDeformableAttention": "4 2 1 6 5",
    "MMCVRoiAlign": "4 2; output_height output_width",
    "MatMulBnb4": "1+ 1+ 1+; K N block_size quant_type",
    "MatMulIntegerToFloat": "1+ 1+ * *",
    "MatMulNBits": "1+ 1+ *; K N block_size",
    "MoE": "2-3 2 3 2? 3 2? 3? 2?",
    "MultiHeadAttention": "3-5 3-5? 3-4? 1? 1+? *? 4? 4?; num_heads",
    "NonMaxSuppression": "* *; iou_threshold",
    "ParametricSoftplus ScaledTanh": "*; alpha beta",
    "QAttention": "3 2 1 * * 1+? *? *? 5?; num_heads",
    "QGemm": "2 * *? 2 *",
    "QLinearAveragePool QLinearGlobalAveragePool": "3+ *",
    "QLinearConcat": "* *? * *",
    "QLinearReduceMean": "* *; axes",
    "QLinearSoftmax": "* *; opset",
    "QMoE": "2-3 2 3 2-3? 2? 3 2-3? 2? 3? 2-3? 2? 2-3? 2-3? 2-3? 2?",
    "RotaryEmbedding": "3-4 * 2 2",
    "TRTBatchedNMS": "4 3; background_label_id topk keep_topk score_threshold iou_threshold",
    "TRTBicubicInterpolate": "4; scale_factor",
}
"""The ranks of the first operands as in `shapes.form`, with `?` for an optional one; then the required attributes.

An operator that is not listed needs one operand.
"""
_FORMS = {op: form for ops, form in _FORMS_BY_GROUP.items() for op in ops.split()}

_KINDS_BY_GROUP = {
    "K N axis bits block_size gather_axis groups interpolation_mode kv_num_heads local_window_size num_heads offset "
    "opset output_height output_width quantize_axis sampling_ratio grid_sampler.padding_mode": "integer",
    "align_corners alpha beta epsilon iou_threshold mask_filter_value scale softcap spatial_scale": "number",
    "activation_params axes border qkv_hidden_sizes scale_factor Crop.scale ImageScaler.bias": "list",
    "k expert_weight_bits fc1_expert_weight_bits fc2_expert_weight_bits fc3_expert_weight_bits": "integer",
    "activation_alpha activation_beta swiglu_limit iouThreshold scoreThreshold score_threshold": "number",
    "background_class background_label_id backgroundLabelId keep_topk keepTopK max_output_boxes topk topK": "integer",
    "metric operator GridSample.mode GridSample.padding_mode": "text",
}
"""The kind of value in each attribute. Where operators differ in it, the name is given as `Operator.attribute`."""
_KINDS = {name: kind for group, kind in _KINDS_BY_GROUP.items() for name in group.split()}
_POSITIVE = names("K N bits block_size groups kv_num_heads output_height output_width") | set(ROW_COUNTS.values())


def check_foreign(node: Node) -> None:
    """Raise `ShapeError`, which declines the repair, if the node is not in the form that its rule reads."""
    operator = schemas.split(node.op)[1]
    operands, _, attributes = _FORMS.get(operator, "*").partition(";")
    for index, rank in enumerate(operands.split()):
        if not rank.endswith("?") and node.optional(index) is None:
            raise ShapeError(f"lacks its input {index}")
    check_ranks(node, operands.replace("?", "").split())
    for name in attributes.split():
        if name not in node.attrs:
            raise ShapeError(f"lacks its attribute {name!r}")
    for name, content in node.attrs.items():
        if not _is_of_kind(content, _KINDS.get(f"{operator}.{name}", _KINDS.get(name))):
            raise ShapeError(f"has the wrong kind of value in its attribute {name!r}")
        if name in _POSITIVE:
            check_positive(name, content)


def _is_of_kind(content: object, kind: str | None) -> bool:
    match kind:
        case "integer":
            return isinstance(content, int)
        case "number":
            return isinstance(content, int | float)
        case "list":
            return isinstance(content, tuple) and all(isinstance(part, int | float) for part in content)
        case "text":
            return isinstance(content, str)
    return True
