"""The in-memory graph: values that carry what is known about them, nodes, graphs and the model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import onnx

from trtready.graph import dtypes
from trtready.graph.dims import Dim, Space
from trtready.graph.dtypes import Array
from trtready.graph.tensor import Tensor

Shape: TypeAlias = tuple[Dim, ...]

MOST_ITEMS = 64
EXIT = "(outputs)"
RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


class Container(NamedTuple):
    """What a value is, when it is no tensor.

    `kind` is "sequence", "optional", "optional sequence" or "other". `element` is the shape of the
    tensors inside, with None for a size in which they may differ.
    """

    kind: str
    element: tuple[Dim | None, ...] | None = None
    length: Dim | None = None


class Claim(NamedTuple):
    """A type and shape that the file states."""

    dtype: int
    shape: tuple[int | str | None, ...] | None


class Value:
    """A tensor in the graph, and the facts about it.

    `shape` is None where the rank is unknown. `items` holds the elements of a small integer or boolean tensor.
    `span` is the least and greatest element of an index tensor. `tensor` is set for a constant, which has no node.
    `from_data` says that the contents depend on the contents of an input, and not only on its shape.
    """

    __slots__ = (
        "container",
        "depth",
        "dtype",
        "from_data",
        "items",
        "name",
        "node",
        "shape",
        "span",
        "stamp",
        "tensor",
        "uses",
    )

    def __init__(
        self, name: str = "", dtype: int = dtypes.UNKNOWN, shape: Shape | None = None, node: Node | None = None
    ) -> None:
        self.name, self.dtype, self.shape, self.node = name, dtype, shape, node
        self.items: Shape | None = None
        self.span: tuple[Dim, Dim] | None = None
        self.tensor: Tensor | None = None
        self.container: Container | None = None
        self.from_data = True
        self.uses: list[Node] = []
        self.depth = 0
        self.stamp = -1

    def __repr__(self) -> str:
        return f"<{self.name} {dtypes.name(self.dtype)}{list(self.shape) if self.shape is not None else ''}>"

    @property
    def dims(self) -> Shape:
        """The shape, for code that cannot go on without it."""
        if self.shape is None:
            raise UnknownRank(self.name)
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def const(self) -> Array | None:
        return None if self.tensor is None else self.tensor.numpy()

    @property
    def ints(self) -> list[int] | None:
        """The elements of a constant, flattened."""
        return None if self.tensor is None else [int(x) for x in self.tensor.numpy().flat]

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if every dimension is a number."""
        if self.shape is None:
            return None
        sizes = tuple([dim for dim in self.shape if type(dim) is int])
        return sizes if len(sizes) == len(self.shape) else None

    def made_by(self, *ops: str) -> Node | None:
        """The node that makes this, if it is one of these operators and is sound."""
        return self.node if self.node is not None and self.node.op in ops and not self.node.fault else None

    def consumers(self) -> list[Node]:
        """Readers at any depth. A graph's outputs are read by its `exit` node."""
        return [node for node in dict.fromkeys(self.uses) if node.alive and self in node.inputs]

    def replace_with(self, other: Value) -> None:
        for node in self.consumers():
            node.set_inputs([other if value is self else value for value in node.inputs])
        self.uses = []


class UnknownRank(Exception):
    """A shape was needed where not even the rank is known."""


class Node:
    """An operator call. `op` is "Add", or "com.microsoft::Gelu" outside the default domain.

    `version` is the opset that the node is written in; 0 means the working dialect (`schemas.OLDEST` and up).
    `origin` is the user's node that this one stands for, and `rules` are the repairs that led here.
    `dirty` asks the driver to look again. `fault` says why the node cannot run.
    `refusals` names the target's limits that it breaks, and `declined` is a rule's reason and hint for leaving it so.
    """

    __slots__ = (
        "alive",
        "attrs",
        "declined",
        "dirty",
        "extra",
        "fault",
        "inputs",
        "name",
        "op",
        "origin",
        "outputs",
        "refusals",
        "rules",
        "version",
    )

    def __init__(
        self,
        op: str,
        inputs: Iterable[Value | None],
        attrs: dict[str, Any] | None = None,
        outputs: int = 1,
        name: str = "",
    ) -> None:
        self.op, self.name = op, name
        self.attrs: dict[str, Any] = {} if attrs is None else attrs
        self.inputs: list[Value | None] = list(inputs)
        self.outputs = [Value(node=self) for _ in range(outputs)]
        self.origin = (name, op)
        self.rules: tuple[str, ...] = ()
        self.version = 0
        self.alive = self.dirty = True
        self.fault = ""
        self.refusals: tuple[str, ...] | None = None
        self.declined: tuple[str, str] | None = None
        self.extra: onnx.NodeProto | None = None
        for value in self.inputs:
            if value is not None:
                value.uses.append(self)

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op}({self.inputs}, {self.attrs})"

    def __getitem__(self, index: int) -> Value:
        """A required input."""
        value = self.inputs[index]
        if value is None:
            raise IndexError(f"input {index} is missing")
        return value

    def __iter__(self) -> Iterator[Value]:
        """The inputs that are given."""
        return (value for value in self.inputs if value is not None)

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def uses_output(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index].consumers())

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attrs.values() if type(value) is Graph] if self.attrs else []

    def set_inputs(self, inputs: Iterable[Value | None]) -> None:
        old, self.inputs = self.inputs, list(inputs)
        for index, value in enumerate(self.inputs):
            if value is not None and (index >= len(old) or old[index] is not value):
                value.uses.append(self)
        self.dirty = True

    def set_input(self, index: int, value: Value | None) -> None:
        padded = self.inputs + [None] * (index + 1 - len(self.inputs))
        self.set_inputs([*padded[:index], value, *padded[index + 1 :]])

    def discard(self) -> None:
        self.alive = False
        for graph in self.subgraphs:
            graph.discard()


class Graph:
    """Nodes in running order. Constants belong to no graph: any node may read any of them."""

    __slots__ = ("exit", "inputs", "name", "nodes")

    def __init__(
        self, inputs: Sequence[Value] = (), nodes: Iterable[Node] = (), outputs: Iterable[Value] = (), name: str = ""
    ) -> None:
        self.name, self.inputs, self.nodes = name, list(inputs), list(nodes)
        self.exit = Node(EXIT, outputs, outputs=0)

    @property
    def outputs(self) -> list[Value]:
        """A copy. Change them with `graph.exit.set_inputs`."""
        return list(self.exit)

    def walk(self) -> Iterator[Node]:
        """Every node, each before those of its subgraphs."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()

    def graphs(self) -> Iterator[Graph]:
        yield self
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.graphs()

    def captured(self) -> list[Value]:
        """The values of outer graphs that are read in here, constants apart."""
        graphs = list(self.graphs())
        own = {value for graph in graphs for value in graph.inputs}
        own.update(value for graph in graphs for node in graph.nodes for value in node.outputs)
        read = (value for graph in graphs for node in (*graph.nodes, graph.exit) for value in node)
        return [value for value in dict.fromkeys(read) if value not in own and value.tensor is None]

    def discard(self) -> None:
        self.exit.alive = False
        for node in self.nodes:
            node.discard()

    def prune(self, needed: set[Value | None] | None = None) -> None:
        """Drop the nodes that no output depends on."""
        needed = set() if needed is None else needed
        needed.update(self.exit.inputs)
        kept = []
        for node in reversed(self.nodes):
            if not node.alive or needed.isdisjoint(node.outputs):
                node.discard()
                continue
            kept.append(node)
            if node.op == "If" and not node.fault and not needed.issuperset(node.outputs):
                _keep_outputs(node, [index for index, value in enumerate(node.outputs) if value in needed])
            needed.update(node.inputs)
            for graph in node.subgraphs:
                graph.prune(needed)
        self.nodes = kept[::-1]


def _keep_outputs(node: Node, positions: list[int]) -> None:
    if all(len(graph.exit.inputs) == len(node.outputs) for graph in node.subgraphs):
        for graph in node.subgraphs:
            graph.exit.set_inputs([graph.exit.inputs[index] for index in positions])
        node.outputs, node.dirty = [node.outputs[index] for index in positions], True


@dataclass
class Model:
    """A graph with the file's other contents. `header` holds the metadata, and nothing of the graph.

    `declared` and `declared_outputs` are the file's own entries for the inputs and outputs, in order.
    `input_dims` holds each input's shape as it was before anything was learned.
    `mended` maps each fault that loading mended to the nodes or tensors that had it.
    """

    graph: Graph
    opsets: dict[str, int]
    header: onnx.ModelProto = field(default_factory=onnx.ModelProto)
    output_names: list[str] = field(default_factory=list)
    declared: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)
    declared_outputs: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)
    input_dims: dict[str, Shape] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    functions: dict[str, onnx.FunctionProto] = field(default_factory=dict)
    mended: dict[str, list[str]] = field(default_factory=dict)
    space: Space = field(default_factory=Space)
    _constants: dict[object, Value] = field(default_factory=dict)

    def constant(self, content: Tensor | Array, name: str = "") -> Value:
        """Equal small constants are one value."""
        tensor = content if isinstance(content, Tensor) else Tensor.of(content)
        key = tensor.fingerprint()
        value = self._constants.get(key)
        if value is None:
            value = Value(name, tensor.dtype, tensor.shape)
            value.tensor, value.from_data = tensor, False
            if tensor.dtype in (dtypes.INT64, dtypes.INT32, dtypes.BOOL) and tensor.size <= MOST_ITEMS:
                value.items = tuple(map(int, tensor.numpy().reshape(-1).tolist()))
            if key is not tensor:
                self._constants[key] = value
        return value


def is_random(node: Node) -> bool:
    """Whether two runs may differ. Nothing is assumed of an operator from another domain."""
    if node.op == "Dropout":
        training = node.optional(2)
        return training is not None and training.items != (0,)
    return node.op in RANDOM_OPS or ("::" in node.op and not node.op.startswith("ai.onnx"))
