"""Operators that TensorRT does not have, and what it asks of every node."""

from functools import cache

from trtready.graph import Node, Value, is_random, schemas
from trtready.graph.operators import QUANTISERS, names
from trtready.target.boundary import MOST_RANK
from trtready.target.control import changing_rank
from trtready.target.limit import ANY, limit

REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
REDUCTIONS += "ReduceSumSquare"
CONSTANT_OPERANDS = {
    **dict.fromkeys(names(REDUCTIONS + " CumSum Squeeze Unsqueeze"), (1,)),
    "Pad": (3,),
    "Slice": (3,),
    "STFT": (1, 2, 3),
}
"""The positions of the operands that TensorRT must know when it builds."""

_OUTSIDE = "Do this step outside the engine: cut the graph with --outputs, or rewrite the node with --surgery edit.py."
_WITHOUT_IMPORTER = """
    AffineGrid Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CausalConvWithState CenterCropPad
    Col2Im ConvInteger CumProd DFT DequantizePacked Det DynamicQuantizeLinear Expm1 GeGLU GroupedMatMul ImageDecoder
    LinearAttention Log1p LogCumSumExp MatMulInteger MaxRoiPool MaxUnpool MelWeightMatrix Multinomial
    NegativeLogLikelihoodLoss Pack QLinearConv QLinearMatMul SoftmaxCrossEntropyLoss SwiGLU TfIdfVectorizer Unpack
    ai.onnx.preview::FlexAttention
"""
_PLUGIN = "Load a library that has it with --plugin, or replace it with --surgery edit.py."
_DROPPED_PLUGINS = names("""
    BatchTilePlugin_TRT BatchedNMSDynamic_TRT BatchedNMS_TRT Clip_TRT CoordConvAC CropAndResize CustomGeluPluginDynamic
    EfficientNMS_ONNX_TRT LReLU_TRT NMSDynamic_TRT NMS_TRT Normalize_TRT Proposal ProposalDynamic SpecialSlice_TRT
""")
"""The plugins that TensorRT's own library had until release 11.0."""
_SHIPPED_PLUGINS = _DROPPED_PLUGINS | names("""
    CropAndResizeDynamic CustomEmbLayerNormPluginDynamic CustomFCPluginDynamic CustomQKVToContextPluginDynamic
    CustomSkipLayerNormPluginDynamic DecodeBbox3DPlugin DetectionLayer_TRT DisentangledAttention_TRT DistCollective
    EfficientNMS_Explicit_TF_TRT EfficientNMS_Implicit_TF_TRT EfficientNMS_TRT FlattenConcat_TRT GenerateDetection_TRT
    GridAnchorRect_TRT GridAnchor_TRT GroupNormalizationPlugin InstanceNormalization_TRT ModulatedDeformConv2d
    MultilevelCropAndResize_TRT MultilevelProposeROI_TRT MultiscaleDeformableAttnPlugin_TRT PillarScatterPlugin
    PriorBox_TRT ProposalLayer_TRT PyramidROIAlign_TRT ROIAlign_TRT RPROI_TRT Region_TRT Reorg_TRT ResizeNearest_TRT
    TopkLastDim VoxelGeneratorPlugin
""")
"""The operators beyond ONNX's that some release of classic TensorRT has, in its parser or its library of plugins."""


@limit(_WITHOUT_IMPORTER, hint=_OUTSIDE)
def no_importer(node: Node) -> bool:
    """TensorRT does not have this operator."""
    return True


@limit("Swish", hint="Write it as a Mul and a Sigmoid.", onnxruntime=True)
def no_kernel(node: Node) -> bool:
    """ONNX Runtime has no kernel for this operator, and inlines it in only one opset."""
    return True


@limit("DeformConv", only="rtx", hint="Build with --target tensorrt, which has the plugin.")
def missing_plugin(node: Node) -> bool:
    """TensorRT for RTX lacks the plugin that runs this operator."""
    return True


@limit(ANY, only="rtx", hint=_PLUGIN)
def unknown_operator(node: Node) -> bool:
    """TensorRT for RTX has neither this operator nor a plugin for it."""
    return _is_foreign(node.op)


@limit(ANY, only="tensorrt", hint=_PLUGIN)
def unknown_plugin(node: Node) -> bool:
    """TensorRT has neither this operator nor a plugin for it."""
    return _is_foreign(node.op) and schemas.split(node.op)[1] not in _SHIPPED_PLUGINS


@limit(ANY, only="tensorrt", since="11.0", hint=_PLUGIN)
def dropped_plugin(node: Node) -> bool:
    """TensorRT no longer has the plugin for this operator."""
    return schemas.split(node.op)[1] in _DROPPED_PLUGINS


@limit(ANY, only="tensorrt", before="11.0", hint=_PLUGIN)
def later_plugin(node: Node) -> bool:
    """TensorRT does not yet have the plugin for this operator."""
    return schemas.split(node.op)[1] == "TopkLastDim"


NEED_A_PLUGIN = frozenset(entry.name for entry in (unknown_operator, unknown_plugin, dropped_plugin, later_plugin))
"""The limits that `--plugin` lifts."""


@cache
def _is_foreign(op: str) -> bool:
    """Whether the parser has to find this operator among the plugins."""
    domain, name = schemas.split(op)
    if domain == "trt" and name in QUANTISERS:  # As NVIDIA's Model Optimizer writes them.
        return False
    return not name.startswith("TRT_") and (domain not in ("", "ai.onnx.preview") or schemas.signature(op) is None)


@limit(ANY, hint="Merge neighbouring axes, or give the operand that sets the rank a fixed length, in the export.")
def unusable_rank(node: Node) -> bool:
    """TensorRT needs each tensor's rank when it builds, and allows 8 axes at most."""
    if node.op == "Squeeze" and changing_rank.test(node):  # That limit names the cause.
        return False
    if any(len(value.shape or ()) > MOST_RANK for value in node):
        return True
    for value in node.outputs:
        if value.shape is not None:
            if len(value.shape) > MOST_RANK:
                return True
        elif not (value.container or node.subgraphs or _is_foreign(node.op) or schemas.signature(node.op) is None):
            return all(operand.shape is not None for operand in node)
    return False


def computed_operands(node: Node) -> list[Value]:
    operands = map(node.optional, CONSTANT_OPERANDS[node.op])
    return [value for value in operands if value is not None and value.tensor is None]


@limit(" ".join(CONSTANT_OPERANDS), hint="Make that operand a constant in the export, or with --surgery edit.py.")
def computed_operand(node: Node) -> bool:
    """TensorRT must know this node's axes, or its window and step, when it builds."""
    return bool(computed_operands(node))


@limit("BatchNormalization Dropout", hint="Export the model in evaluation mode.")
def training_mode(node: Node) -> bool:
    """TensorRT has no training mode."""
    if node.op == "Dropout":
        return is_random(node) or len(node.outputs) > 1
    return bool(node.attrs.get("training_mode"))
