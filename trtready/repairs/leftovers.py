"""Operators that a converter or a runtime left in the file, though they are its own and not ONNX's."""

from collections.abc import Callable

from trtready.graph import Node, Value, dtypes, schemas
from trtready.repairs.shared.foreign import complementary_error, in_domains, microsoft
from trtready.repairs.shared.forms import check_foreign
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule
from trtready.shapes.solver import ShapeError

_COPIES = "MemcpyFromHost MemcpyToHost"
_TENSORFLOW: dict[str, Callable[[Ops, Value], Value]] = {
    "Erfc": complementary_error,
    "IsFinite": lambda op, x: op.Not(op.Or(op.IsNaN(x), op.IsInf(x))),
    "Rank": lambda op, x: op.constant(x.rank, dtypes.INT32),
    "Rint": lambda op, x: op.Round(x),
    "Rsqrt": lambda op, x: op.Reciprocal(op.Sqrt(x)),
    "Square": lambda op, x: op.Mul(x, x),
    **dict.fromkeys(("CheckNumerics", "EnsureShape", "Snapshot", "StopGradient"), lambda op, x: x),
}


@rule(_COPIES, microsoft(_COPIES), kind="exact", phase=Phase.MEND)
def device_copy(node: Node, op: Ops) -> Value:
    """ONNX Runtime saved the model with its copies between host and GPU, MemcpyToHost and MemcpyFromHost. They go."""
    check_foreign(node)
    return node[0]


@rule(in_domains(". ai.onnx.converters.tensorflow", " ".join(_TENSORFLOW)), kind="interpretation", phase=Phase.MEND)
def tensorflow_operator(node: Node, op: Ops) -> Value:
    """tf2onnx left one of TensorFlow's operators as it was. Standard operators replace it.

    Known are Erfc, IsFinite, Rank, Rint, Rsqrt and Square, and CheckNumerics, EnsureShape, Snapshot and StopGradient,
    which hand their operand on.
    """
    check_foreign(node)
    if len(node.inputs) != 1:
        raise ShapeError(f"has {len(node.inputs)} inputs, and TensorFlow's has one")
    return _TENSORFLOW[schemas.split(node.op)[1]](op, node[0])
