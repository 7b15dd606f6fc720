"""The layers of a model that can be quantised, and why the other products cannot."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from trtready.graph import Graph, Model, Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.precision.summary import work_of
from trtready.profiles.cost import multiply_adds
from trtready.profiles.sizing import Point

_LARGE_TABLE, _WIDE_ROW = 1 << 18, 32
"""A table of fewer elements saves too little, and narrower rows are more often coordinates than embeddings."""


@dataclass(frozen=True, eq=False)
class Product:
    """A Conv, Gemm or MatMul with constant weights."""

    node: Node
    work: int
    """Its multiply-adds, at the sizes that the engine is tuned for."""

    @property
    def is_conv(self) -> bool:
        return self.node.op == "Conv"

    @property
    def output_axis(self) -> int:
        """The axis of the weights that counts output channels."""
        return 0 if self.is_conv or self.node.attrs.get("transB") else 1

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights."""
        assert self.node[1].tensor
        return self.node[1].tensor.shape

    @property
    def groups(self) -> int:
        return int(self.node.attrs.get("group", 1))

    @property
    def channels(self) -> int:
        """The number of input channels."""
        return self.shape[1 - self.output_axis] * self.groups

    @property
    def pads(self) -> bool:
        """Whether it reads zeros from outside its input, which would not be shifted along with it."""
        attrs = self.node.attrs
        pads_itself = attrs.get("auto_pad", "NOTSET").startswith("SAME") and any(size > 1 for size in self.shape[2:])
        return pads_itself or any(attrs.get("pads", ()))

    def weights(self) -> Array:
        """Return a view of the weights as [output channel, input channel of the group, tap]."""
        weights = self.node[1].const
        assert weights is not None
        return weights.reshape(*weights.shape[:2], -1) if self.output_axis == 0 else weights.T[:, :, None]


@dataclass(eq=False)
class Layer:
    """The products of one graph that read one tensor, and so share its quantisation."""

    operand: Value
    graph: Graph
    products: list[Product] = field(default_factory=list)

    @property
    def work(self) -> int:
        return sum(product.work for product in self.products)

    @property
    def size(self) -> int:
        """The number of weights."""
        return sum(math.prod(product.shape) for product in self.products)

    @property
    def is_conv(self) -> bool:
        return self.products[0].is_conv

    @property
    def channels(self) -> int:
        return self.products[0].channels


@dataclass(eq=False)
class Table:
    """An embedding table, and the Gather nodes that read its rows."""

    value: Value
    readers: list[Node]

    @property
    def size(self) -> int:
        """The number of weights."""
        assert self.value.tensor
        return self.value.tensor.size


@dataclass
class Survey:
    """What a model offers for quantisation."""

    layers: list[Layer]
    tables: list[Table]
    left: dict[Node, str]
    """The other products, each with the reason."""
    work: dict[Node, int]
    """The multiply-adds of every product."""


def survey(model: Model, point: Point, blocks: Collection[int], excluded: Mapping[Node, str]) -> Survey:
    """`blocks` are the block sizes that weights may have, for a type that needs them."""
    layers: dict[tuple[Value, Graph, bool], Layer] = {}
    left, work = {}, {}
    for graph, loops in _graphs(model.graph):
        for node in filter(multiply_adds, graph.nodes):
            product = Product(node, work_of(node, point))
            work[node] = product.work
            if reason := excluded.get(node) or _obstacle(product, blocks, loops):
                left[node] = reason
            else:
                layers.setdefault((node[0], graph, product.is_conv), Layer(node[0], graph)).products.append(product)
    tables: dict[Value, Table] = {}
    for node in model.graph.walk():
        if _is_lookup(node) and node not in excluded:
            tables.setdefault(node[0], Table(node[0], [])).readers.append(node)
    return Survey(list(layers.values()), list(tables.values()), left, work)


def block_for(product: Product, blocks: Collection[int]) -> int:
    """Return the largest block size that fits, or 0. With only one block, TensorRT would expand the weights."""
    return max((size for size in blocks if product.channels % size == 0 and size < product.channels), default=0)


def _graphs(graph: Graph, loops: int = 0) -> Iterator[tuple[Graph, int]]:
    """Yield each graph with the number of loops around it. A Scan counts as two, since nothing is measured in one."""
    yield graph, loops
    for node in graph.nodes:
        for inner in node.subgraphs:
            yield from _graphs(inner, loops + {"If": 0, "Loop": 1}.get(node.op, 2))


def _obstacle(product: Product, blocks: Collection[int], loops: int) -> str:
    node = product.node
    if node.op not in ("Conv", "Gemm", "MatMul"):
        return "it is attention, which stays fused" if node.op == "Attention" else f"TensorRT runs {node.op} in float"
    if not node[1].tensor or node[0].tensor:
        if node[1].from_data:
            return "its second operand is no weight, as in attention"
        return "its weights are computed, or quantised already"
    if node.output.dtype != dtypes.FLOAT or node[0].made_by("DequantizeLinear"):
        return "it is not in floating point"
    if not product.is_conv and (len(product.shape) != 2 or node.attrs.get("transA") or node[0].rank < 2):
        return "it is no plain product of rows and a matrix"
    if node.attrs.get("alpha", 1) != 1 or node.attrs.get("beta", 1) != 1:
        return "it scales its result"
    if not node[0].from_data or 0 in product.shape:
        return "it does not depend on the inputs' values"
    if loops > 1:
        return "it lies in a Scan or in nested loops"
    if blocks and product.is_conv:
        return "TensorRT has no int4 convolution"
    if blocks and not block_for(product, blocks):
        return f"its {product.channels} input channels are not two or more blocks of {min(blocks)}"
    return ""


def _is_lookup(node: Node) -> bool:
    table = node[0].tensor if node.op == "Gather" else None
    if table is None or table.dtype != dtypes.FLOAT or len(table.shape) != 2 or node.attrs.get("axis", 0) % 2:
        return False
    return table.size >= _LARGE_TABLE and table.shape[1] >= _WIDE_ROW and node[1].from_data
