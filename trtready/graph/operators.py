"""Sets of ONNX operators and attributes that several layers need. Sets of element types are in `dtypes`."""


def names(text: str) -> frozenset[str]:
    """Return the set of the operator names in a text, where spaces separate them."""
    return frozenset(text.split())


MOVERS = names(
    "Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape ReverseSequence Slice "
    "SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze"
)
"""Operators whose results are elements of their operands."""
QUANTISERS = names("QuantizeLinear DequantizeLinear")
READS_ONLY_SHAPES = names("Shape Size")
"""Operators whose results do not depend on the contents of their operands."""
SELECTORS = names("Compress NonMaxSuppression NonZero Unique")
"""Operators whose results have a size that depends on the contents of their operands."""

RESULT_TYPE_ATTRIBUTES = names("to dtype output_datatype output_dtype")
"""Attributes that hold the element type of a node's result."""
COMPUTE_TYPE_ATTRIBUTES = names("precision softmax_precision stash_type")
"""Attributes that hold the element type in which a node computes inside."""
