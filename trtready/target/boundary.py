"""What an engine can have as an input or an output."""

from onnx import TensorProto

from trtready.graph import Value, dtypes

BOUNDARY_TYPES = frozenset(
    {dtypes.FLOAT, dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.INT8, dtypes.UINT8, dtypes.INT32, dtypes.INT64, dtypes.BOOL}
    | {TensorProto.FLOAT8E4M3FN}
)
MOST_RANK = 8


def boundary_refusal(value: Value, side: str) -> tuple[str, str] | None:
    """Why an "input" or "output" cannot be one, as the end of a sentence, and a hint."""
    outside = "Do that step outside the engine: cut the graph with --outputs or --surgery."
    if value.container:
        return "is a sequence, an optional or a map, and an engine takes only tensors", outside
    if side == "input" and not value.dtype:
        return "has no type", "Export the model again."
    if side == "input" and value.shape is None:
        return "has no shape, so its rank is unknown", "Give one with --shapes, or an example with --inputs."
    if value.dtype and value.dtype not in BOUNDARY_TYPES:
        return f"has the type {dtypes.name(value.dtype)}, which an engine cannot take or give", outside
    if value.shape is not None and value.rank > MOST_RANK:
        return f"has {value.rank} axes, and TensorRT allows {MOST_RANK}", "Merge neighbouring axes in the export."
    return None
