"""Caches that are updated in place."""

from trtready.graph import EXIT, Model, Node, Value, dtypes
from trtready.graph.operators import READS_ONLY_SHAPES
from trtready.repairs.shared import size
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import rule
from trtready.target import layers

_LENGTH_AXIS = 2


def writes_a_cache(node: Node) -> bool:
    """Whether the node is a repaired linear TensorScatter in the one form that TensorRT runs in place."""
    if "cache_update" not in node.rules or node.fault or node.attrs.get("axis") != _LENGTH_AXIS:
        return False
    cache, readers = node[0], node.output.consumers()
    if cache.node or cache.tensor or node.output.depth or cache.rank != 4:
        return False
    if not isinstance(cache.dims[_LENGTH_AXIS], int) or cache.dtype not in dtypes.HALVES | {dtypes.FLOAT}:
        return False
    is_only_reader = all(reader is node or reader.op in READS_ONLY_SHAPES for reader in cache.consumers())
    outputs = [value for reader in readers if reader.op == EXIT and not reader.outputs for value in reader]
    return is_only_reader and outputs.count(node.output) == 1


@rule("ScatterElements", kind="exact")
def copied_cache(node: Node, op: Ops) -> Value | None:
    """With `--in-place-cache`, a step writes only its new entries, and does not copy the cache.

    The caller must then give the input and the output one buffer. The cache needs four axes and a fixed length,
    and must go from an input to an output in one type. It may be a TensorScatter's or a GroupQueryAttention's.
    """
    if not writes_a_cache(node):
        return None
    spread = node[1].made_by("Expand")
    places = spread[0] if spread else node[1]
    axes = range(-min(places.rank, 3), 0)
    first = op.Slice(places, [0] * len(axes), [1] * len(axes), axes)
    starts = op.Expand(op.Reshape(first, [-1]), [size(op, node[0], 0)])
    native = Node("TensorScatter", [node[0], node[2], starts], name=node.name)
    native.origin, native.waived = node.origin, (layers.cache_update.name,)
    return op.emit(native)[0]


def shared_buffers(model: Model) -> dict[str, str]:
    """Return the name of each output that must share its buffer with an input, by that input's name."""
    outputs = zip(model.output_names, model.graph.outputs, strict=True)
    return {node[0].name: name for name, value in outputs if (node := value.made_by("TensorScatter"))}
