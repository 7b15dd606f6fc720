"""Which nodes need float32, and why."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import ml_dtypes
import numpy as np

from trtready.graph import Model, Node, Value, dtypes, is_random, schemas
from trtready.graph.clone import copy_facts
from trtready.graph.nms_plugins import ROW_COUNTS
from trtready.graph.operators import MOVERS, QUANTISERS, names
from trtready.graph.walk import reach
from trtready.precision import PRODUCTS, benefits_from_half, has_compute_type, is_real, reals
from trtready.precision.ranges import Ranges
from trtready.target import Target
from trtready.target.types import is_misbuilt_in

HEADROOM = 8
"""How many times larger than measured a tensor may grow before it overflows."""

COORDINATES = "it computes sizes, indices or coordinates"
Reasons = dict[Node, str]

_SUMS_OF_POWERS = names(
    "GlobalLpPool LpNormalization LpPool MeanVarianceNormalization ReduceL2 ReduceLogSumExp ReduceProd ReduceSumSquare"
)
# These are repaired into float32 arithmetic that is exact, or that only works with all of its bits.
_EXACT = names(
    "BitCast ConvInteger DFT Det DynamicQuantizeLinear MatMulInteger MatMulIntegerToFloat DynamicQuantizeMatMul "
    "QLinearConv QLinearMatMul STFT"
)
_COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
_BOXES = names("NonMaxSuppression RoiAlign MaxRoiPool") | set(ROW_COUNTS)
_COORDINATE_OPERANDS = {"Resize": (1, 2), "GridSample": (1,), "Range": (0, 1, 2), "OneHot": (0, 1), "DeformConv": (2,)}
_LARGE_OFFSET = 16
"""A guess from detection models: an offset or scale this large, after the last product, places a box."""


@dataclass(frozen=True)
class Format:
    """The range of a half type."""

    dtype: int
    limit: float
    """The largest magnitude that leaves headroom."""
    least: float
    """The smallest normal number."""
    floor: float
    """The fill for attention masks."""

    @classmethod
    def of(cls, dtype: int) -> "Format":
        facts = ml_dtypes.finfo(dtypes.to_numpy(dtype))  # type: ignore[no-untyped-call]
        return cls(dtype, float(facts.max) / HEADROOM, float(facts.smallest_normal), -(2.0 ** (int(facts.maxexp) - 1)))


def can_compute(node: Node, dtype: int, opset: int, target: Target) -> bool:
    """Whether ONNX, up to that opset, and TensorRT both take the node with all its real operands in this type."""
    found = schemas.signature(node.op, opset)
    if found is None or is_misbuilt_in(node, dtype):
        return False
    variables = [found.input_variable(index) for index in range(len(node.inputs)) if has_compute_type(node, index)]
    variables += [found.output_variable(index) for index, value in enumerate(node.outputs) if is_real(value)]
    if any(dtype not in found.allowed.get(name, (dtype,)) for name in variables):
        return False
    return set(target.refusals(_stand_in(node, dtype))) <= set(node.refusals or ())


def _stand_in(node: Node, dtype: int) -> Node:
    """Return a node outside the graph that is like this one, with its real operands and results in `dtype`."""
    operands = [value and copy_facts(value, Value(node=value.node)) for value in node.inputs]
    twin = Node(node.op, operands, node.attrs, len(node.outputs))
    for old, new in zip(node.outputs, twin.outputs, strict=True):
        copy_facts(old, new)
    for value in filter(is_real, (*twin, *twin.outputs)):
        value.dtype = dtype
    return twin


def asked_for(nodes: Iterable[Node], pattern: str) -> list[Node]:
    """Return the nodes whose name or operator matches a pattern of `--keep-fp32`."""
    return [
        n for n in nodes if any(pattern == text or fnmatchcase(text, pattern) for text in (n.name, n.op, *n.origin))
    ]


def by_structure(model: Model, nodes: Sequence[Node], ranges: Ranges, half: Format) -> Iterator[tuple[Node, str]]:
    """Yield the nodes that need float32 whatever the inputs were, each with a reason. A node may come again."""
    for node in nodes:
        if node.subgraphs:
            yield node, "what enters and leaves a branch or loop stays float32"
        elif is_random(node):
            yield node, "it draws random numbers" if "::" not in node.op else "its operator is not standard"
        elif node.op in QUANTISERS or (node.op in PRODUCTS and any(_is_dequantised(value) for value in node)):
            yield node, "it is quantised"
        elif schemas.split(node.origin[1])[1] in _EXACT:
            yield node, f"it is part of a {node.origin[1]}, which needs every bit"
        elif node.op in _SUMS_OF_POWERS or _is_summed_square(node):
            yield node, "it sums or multiplies powers, which overflow first"
        elif node.op in _COMPARISONS and not all(_fits(value, half) for value in node):
            yield node, "its threshold would move"
    counted = _counted(nodes)
    yield from ((node, "it computes from sizes, positions or other whole numbers") for node in counted)
    yield from ((node, COORDINATES) for node in coordinates(nodes))
    yield from ((node, "it may compute box coordinates") for node in _placed_boxes(model, nodes, counted, ranges))
    yield from ((node, "it relies on an epsilon that would vanish") for node in _guarded(nodes, ranges, half))


def by_range(nodes: Sequence[Node], ranges: Ranges, half: Format, measured: bool) -> Iterator[tuple[Node, str]]:
    """Yield the nodes whose measured values would overflow or vanish in the half type, each with a reason."""
    for node in nodes:
        for value in reals(node):
            span = ranges.of(value)
            what = "a constant" if value.tensor else "its result" if value.node is node else "an operand"
            if span is None:
                if measured and value.dtype == dtypes.FLOAT:  # A Cast at a half boundary is judged by its other side.
                    yield node, "the inputs never gave it anything to compute"
            elif span.top > half.limit * (HEADROOM if value.tensor else 1):
                yield node, f"{what} reaches {span.top:.3g}"
            elif 0 < span.top < half.least * (1 if value.tensor else HEADROOM) and not _is_bias(node, value):
                yield node, f"{what} stays below {span.top:.3g}"


def _is_bias(node: Node, value: Value) -> bool:
    """A bias that vanishes matters only if the result is tiny too, and that has its own range."""
    return node.op in ("Conv", "ConvTranspose", "Gemm") and value is node.optional(2) and value not in node.inputs[:2]


def _fits(value: Value, half: Format) -> bool:
    """Whether the half type holds the value exactly, if it is a lone constant."""
    if value.tensor is None or value.tensor.size != 1 or not is_real(value):
        return True
    number = value.tensor.numpy()
    with np.errstate(over="ignore"):
        return bool(number.astype(dtypes.to_numpy(half.dtype)).astype(number.dtype) == number)


def _is_dequantised(value: Value) -> bool:
    while node := value.made_by("Transpose", "Reshape"):
        value = node[0]
    return value.made_by("DequantizeLinear") is not None


def _is_summed_square(node: Node) -> bool:
    squares = node.op == "Pow" or (node.op == "Mul" and node[0] is node[1])
    return squares and any(reader.op in ("ReduceMean", "ReduceSum") for reader in node.output.consumers())


def _mixes(node: Node) -> bool:
    """Whether a node sums products. An outer product, as of positions and frequencies, does not."""
    return node.op in PRODUCTS and not (node.op in ("MatMul", "Einsum") and (node[0].shape or (0,))[-1] == 1)


def _counted(nodes: Sequence[Node]) -> dict[Node, None]:
    """Return the nodes whose real operands all come from whole numbers. A lookup in a table of weights is not one."""
    found: dict[Node, None] = {}
    for node in nodes:
        operands = [value for value in node if is_real(value)]
        computed = [value for value in operands if value.tensor is None]
        if computed:
            counts = all(value.node in found for value in computed) and not _mixes(node)
        else:
            counts = not operands or not (benefits_from_half(node) or any(value.from_data for value in node))
        if counts:
            found[node] = None
    return found


def coordinates(nodes: Sequence[Node]) -> Iterator[Node]:
    """Yield the nodes that turn reals into sizes, indices or coordinates, and those back to the last product."""
    seeds: list[Value] = []
    for node in nodes:
        places = [value for index in _COORDINATE_OPERANDS.get(node.op, ()) if (value := node.optional(index))]
        if schemas.split(node.origin[1])[1] in _BOXES or (node.op == "Cast" and node.output.dtype in dtypes.INTEGERS):
            places = list(node)
        if places := [value for value in places if is_real(value) and value.tensor is None]:
            seeds += places
            if node.op != "Resize":
                yield node
    makers = (value.node for value in seeds)
    yield from reach(makers, lambda node: (value.node for value in node if is_real(value)), lambda n: not _mixes(n))


def _placed_boxes(model: Model, nodes: Sequence[Node], counted: dict[Node, None], ranges: Ranges) -> Iterator[Node]:
    """Yield the nodes that decode boxes: those after the last product, from a large offset or scale on."""
    products = (node for node in model.graph.walk() if _mixes(node) or node.subgraphs)
    early = set(reach(products, lambda node: (value.node for value in node)))
    placing = (
        node
        for node in nodes
        if node.op in ("Add", "Sub", "Mul")
        and node not in early
        and any(
            (value.tensor or value.node in counted) and (span := ranges.of(value)) and span.top >= _LARGE_OFFSET
            for value in filter(is_real, node)
        )
    )
    return reach(placing, _real_readers)


def _guarded(nodes: Sequence[Node], ranges: Ranges, half: Format) -> Iterator[Node]:
    """Yield each node with a tiny constant, and those after it up to the division or logarithm that it protects."""
    passing = MOVERS | names("Sqrt Pow Reciprocal")
    guards = {
        node: None
        for node in nodes
        if node.op in ("Add", "Max", "Clip", "Where")
        and any(v.tensor and (span := ranges.of(v)) and 0 < span.top < half.least for v in filter(is_real, node))
    }
    return reach(guards, lambda node: _real_readers(node) if node in guards or node.op in passing else (), _is_cheap)


def _is_cheap(node: Node) -> bool:
    return node.op not in PRODUCTS


def _real_readers(node: Node) -> Iterator[Node]:
    return (reader for value in node.outputs if is_real(value) for reader in value.consumers() if reader.outputs)
