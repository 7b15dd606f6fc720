"""Refuse a malformed node, so that shape rules, limits, folding and repairs may take its form for granted.

ONNX's schemas give the operands and attributes. The tables here add what its documentation says only in words.
What depends on several operands at once is for the operator's shape rule to check.
"""

import math
from functools import cache

import onnx
from onnx import AttributeProto

from trtready.graph import Graph, Node, dtypes, schemas
from trtready.graph.operators import COMPUTE_TYPE_ATTRIBUTES, RESULT_TYPE_ATTRIBUTES, names
from trtready.graph.tensor import Tensor
from trtready.shapes.solver import ShapeError

_ATTRIBUTE_KINDS: dict[int, tuple[bool, type | tuple[type, ...]]] = {
    AttributeProto.INT: (False, int),
    AttributeProto.INTS: (True, int),
    AttributeProto.FLOAT: (False, (int, float)),
    AttributeProto.FLOATS: (True, (int, float)),
    AttributeProto.STRING: (False, str),
    AttributeProto.STRINGS: (True, str),
    AttributeProto.TENSOR: (False, Tensor),
    AttributeProto.GRAPH: (False, Graph),
    AttributeProto.TYPE_PROTO: (False, onnx.TypeProto),
}
"""For each type of attribute, whether it is a list, and the class of its content."""
_POSITIVE = names(
    "blocksize dilations group hidden_size kernel_shape kv_num_heads n_targets num_groups num_scan_inputs "
    "offset_group output_height output_width p pooled_shape q_num_heads size strides targets"
)
"""Attributes that hold only numbers above 0."""
_TYPE_ATTRIBUTES = RESULT_TYPE_ATTRIBUTES | COMPUTE_TYPE_ATTRIBUTES

_OPERAND_RANKS = {
    "AffineGrid": "3 1",
    "Attention": "3-4 3-4 3-4 * 4 4 1",
    "AveragePool LpPool MaxPool": "3+",
    "CenterCropPad Tile": "* 1",
    "Col2Im": "3 1 1",
    "Compress": "1+ 1",
    "Conv ConvTranspose": "3+ 3+ 1",
    "ConvInteger GridSample": "3+ 3+",
    "CumProd CumSum": "1+ one",
    "DFT": "2+ one one",
    "DeformConv": "3+ 3+ 3+ 1 3+",
    "DepthToSpace SpaceToDepth": "4",
    "Det GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization LRN Trilu": "2+",
    "EyeLike Multinomial": "2",
    "GRU LSTM RNN": "3 3 3 2 1 3 3 2",
    "GatherElements GatherND ScatterElements ScatterND": "1+ 1+",
    "BlackmanWindow HammingWindow HannWindow": "one",
    "MaxRoiPool": "4 2",
    "MaxUnpool": "3+ 3+ 1",
    "MelWeightMatrix": "one one one one one",
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": "2+ 1+ 1",
    "NonMaxSuppression": "3 3",
    "OneHot": "* one 1",
    "Pad": "* 1 * 1",
    "QLinearConv": "3+ * * 3+",
    "Range": "one one one",
    "RoiAlign": "4 2 1",
    "RotaryEmbedding": "3-4 2-3 2-3",
    "STFT": "2-3 one 1 one",
    "SequenceAt SequenceErase": "* one",
    "TensorScatter": "2+ 2+ 1",
    "TfIdfVectorizer": "1-2",
    "TopK": "1+ one",
    "ai.onnx.preview::FlexAttention": "4 4 4",
}
"""The ranks of the first operands: `3`, `3-4`, `3+`, `*` for any, or `one` for any tensor of one element."""
_RANKS = {op: ranks.split() for ops, ranks in _OPERAND_RANKS.items() for op in ops.split()}


def check_form(node: Node) -> None:
    """Raise `ShapeError` if the node's operands or attributes are not those that its operator takes."""
    found = schemas.signature(node.op)
    if found is not None:
        _check_operands(node.op, tuple([value and value.dtype for value in node.inputs]))
        if len(node.outputs) > found.most_outputs:
            _check_outputs(node, found)
        for name in found.required_attributes:
            if name not in node.attrs:
                raise ShapeError(f"lacks its attribute {name!r}")
        if node.attrs:
            check_attribute_values(node, found)
    if node.op in _RANKS:
        check_ranks(node, _RANKS[node.op])


@cache
def _check_operands(op: str, inputs: tuple[int | None, ...]) -> None:
    """Check the operands, given as their types, with None for one that is left out. Forms that pass are cached."""
    found = schemas.signature(op)
    assert found is not None
    if any(dtype is not None for dtype in inputs[found.most_inputs :]):
        raise ShapeError(f"has {len(inputs)} inputs, and takes {found.most_inputs}")
    for index in found.required_inputs:
        if index >= len(inputs) or inputs[index] is None:
            raise ShapeError(f"lacks its input {found.schema.inputs[index].name!r}")
    if found.variadic and None in inputs[len(found.inputs) - 1 :]:
        raise ShapeError(f"lacks one of its inputs {found.schema.inputs[-1].name!r}")
    for index, dtype in enumerate(inputs):
        if dtype and dtype in _unreadable_types(found, index):
            raise ShapeError(f"has the type {dtypes.name(dtype)} in its input {index}, which it does not take")


def _check_outputs(node: Node, found: schemas.Signature) -> None:
    # Before opset 14, a BatchNormalization in training mode had two more outputs.
    most_outputs = 5 if node.op == "BatchNormalization" else found.most_outputs
    if any(map(node.uses_output, range(most_outputs, len(node.outputs)))):
        raise ShapeError(f"has {len(node.outputs)} outputs, and gives {most_outputs}")


def _unreadable_types(found: schemas.Signature, index: int) -> frozenset[int]:
    """Return the types that make no sense for an operand: strings for numbers, and anything else for integers.

    Other types that ONNX forbids are left to the repairs and to the runtimes.
    """
    allowed = found.allowed.get(found.input_variable(index))
    if not allowed or dtypes.STRING in allowed:
        return frozenset()
    return dtypes.KNOWN - dtypes.INTEGERS if allowed <= dtypes.INTEGERS else frozenset({dtypes.STRING})


def check_attribute_values(node: Node, found: schemas.Signature) -> None:
    """Raise `ShapeError` if an attribute that the signature knows holds the wrong kind of value."""
    for name, content in node.attrs.items():
        if found.attributes.get(name) not in _ATTRIBUTE_KINDS:
            continue
        is_list, kinds = _ATTRIBUTE_KINDS[found.attributes[name]]
        parts = content if isinstance(content, tuple) else (content,)
        if is_list != isinstance(content, tuple) or (parts and not isinstance(parts[0], kinds)):
            raise ShapeError(f"has the wrong kind of value in its attribute {name!r}")
        if name in _POSITIVE:
            check_positive(name, *parts)
        if name in _TYPE_ATTRIBUTES and isinstance(content, int) and content and content not in dtypes.KNOWN:
            raise ShapeError(f"has an unknown type ({content}) in its attribute {name!r}")


def check_positive(name: str, *numbers: int) -> None:
    """Raise `ShapeError` if an attribute holds a number below 1."""
    if min(numbers, default=1) < 1:
        raise ShapeError(f"has {min(numbers)} in its attribute {name!r}, which must be above 0")


def check_ranks(node: Node, ranks: list[str]) -> None:
    """Raise `ShapeError` if an operand is known to have another rank than its entry, written as in the table above."""
    for index, (value, wanted) in enumerate(zip(node.inputs, ranks, strict=False)):
        if value is None or value.shape is None:
            continue
        if wanted == "one":
            if value.sizes is not None and math.prod(value.sizes) != 1:
                raise ShapeError(f"has the shape {list(value.dims)} in its input {index}, which takes one number")
        elif value.rank not in _rank_range(wanted):
            allowed = wanted.replace("+", " or more").replace("-", " to ")
            raise ShapeError(f"has the rank {value.rank} in its input {index}, which takes {allowed}")


@cache
def _rank_range(text: str) -> range:
    least, _, most = text.replace("*", "0+").replace("+", f"-{1 << 30}").partition("-")
    return range(int(least), int(most or least) + 1)
