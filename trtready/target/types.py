"""Element types that TensorRT lacks, everywhere or for one operator."""

from trtready.graph import Node, Value, dtypes, schemas
from trtready.graph.dtypes import HALVES
from trtready.graph.operators import MOVERS, QUANTISERS, READS_ONLY_SHAPES, names
from trtready.target.cpu_kernels import NO_KERNEL
from trtready.target.limit import ANY, limit
from trtready.target.operators import no_importer

BYTES = frozenset({dtypes.INT8, dtypes.UINT8})
NARROW = dtypes.INTEGERS - {dtypes.INT32, dtypes.INT64}
QUANTISED = dtypes.KNOWN - dtypes.INTEGERS - dtypes.FLOATS - {dtypes.BOOL, dtypes.STRING}

_FLOATS_ONLY = names("Einsum Erf Gemm GridSample MatMul MaxPool PRelu ReduceL2 ReduceLogSum Resize")
_NO_HALF = names("Celu MeanVarianceNormalization Range")
_NO_BFLOAT16 = names("GlobalLpPool HardSwish LpNormalization LpPool Mish RandomNormalLike RandomUniformLike Shrink")
REFUSED = {
    dtypes.BOOL: names("DepthToSpace GridSample ReduceMax ReduceMin Resize SpaceToDepth"),
    dtypes.INT32: _FLOATS_ONLY | {"Relu"},
    dtypes.INT64: _FLOATS_ONLY,
    dtypes.FLOAT16: _NO_HALF,
    dtypes.BFLOAT16: _NO_HALF | _NO_BFLOAT16,
}
"""What ONNX allows and TensorRT refuses, by the type of the first operand."""

_NO_KERNEL = {dtype: frozenset(ops) - {"BitCast", "Col2Im", "Unique"} for dtype, ops in NO_KERNEL.items()}
_NO_KERNEL_OR_REFUSED = frozenset[str]().union(*REFUSED.values(), *_NO_KERNEL.values())


def data_of(node: Node) -> Value:
    return node[1 if node.op == "Where" else 0]


@limit(ANY, types=[dtypes.DOUBLE], silent=True, hint="Export the model in float32.")
def float64(node: Node) -> bool:
    """TensorRT has no float64, and would compute this in float32 without a word."""
    if node.op in no_importer.ops:
        return False
    return node.op != "Cast" or (node[0].dtype == dtypes.DOUBLE and not _is_blocked_before(node[0]))


@limit(ANY, types=NARROW, hint="Cast to int32 or int64 before this node when you export the model.")
def narrow_integers(node: Node) -> bool:
    """TensorRT computes with no integers but int32 and int64."""
    if node.op in QUANTISERS or node.op in no_importer.ops or schemas.signature(node.op) is None:
        return False
    if node.op == "Cast" or node.op in READS_ONLY_SHAPES:
        return node[0].dtype in NARROW and not _is_native(node[0]) and not _is_blocked_before(node[0])
    if node.op in MOVERS:
        return any(value.dtype in NARROW and not (value.dtype == dtypes.INT8 and _is_native(value)) for value in node)
    return True


def _is_blocked_before(value: Value) -> bool:
    """The node that makes it is the one to repair or to name, and its readers are looked at again afterwards."""
    return value.node is not None and value.node.op != "Cast" and bool(value.node.refusals)


def _is_native(value: Value) -> bool:
    """An 8-bit input, or a quantised activation."""
    return value.dtype in BYTES and value.tensor is None and not value.made_by("Cast")


@limit(
    " ".join(_NO_KERNEL_OR_REFUSED),
    types=REFUSED,
    hint="Cast the operands to float32 when you export the model.",
    onnxruntime=True,
)
def operand_type(node: Node) -> bool:
    """TensorRT or ONNX Runtime has no kernel for this operator on this type."""
    dtype = data_of(node).dtype
    return node.op in REFUSED.get(dtype, ()) or node.op in _NO_KERNEL.get(dtype, ())


@limit("ConvTranspose GRU LSTM Mean RNN", types=HALVES, silent=True, hint="Keep this node in float32.")
def faulty_in_half_precision(node: Node) -> bool:
    """TensorRT misreads a Mean in half precision, and cannot build some recurrent and transposed layers in it."""
    return is_misbuilt_in(node, dtypes.BFLOAT16 if node[0].dtype == dtypes.BFLOAT16 else dtypes.FLOAT16)


def is_misbuilt_in(node: Node, dtype: int) -> bool:
    """Whether TensorRT would misread the node, or fail to build it, if it computed in this type."""
    if dtype not in HALVES:
        return False
    if node.op in ("GRU", "LSTM", "RNN") and node.optional(4) is not None:  # It has sequence lengths.
        return True
    return node.op == "Mean" or (dtype == dtypes.BFLOAT16 and node.op in ("ConvTranspose", "GRU"))


@limit(ANY, types=[dtypes.STRING], hint="Turn the strings into numbers outside the engine, and cut the graph there.")
def strings(node: Node) -> bool:
    """TensorRT has no strings."""
    return True


@limit(ANY, types=QUANTISED, hint="Keep this type between QuantizeLinear and DequantizeLinear, or export in float.")
def storage_type(node: Node) -> bool:
    """TensorRT does not compute with complex numbers, or with types of under 16 bits outside quantisation."""
    if node.op == "Cast":
        return node[0].dtype in QUANTISED and dtypes.bits(node[0].dtype) != 8
    return node.op not in QUANTISERS and node.op not in MOVERS and schemas.signature(node.op) is not None
