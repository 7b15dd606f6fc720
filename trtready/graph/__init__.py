"""The in-memory graph: values that carry what is known about them, nodes, graphs and the model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import onnx

from trtready.errors import InternalError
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
    """The type of a value that is a sequence, an optional or a map, and no tensor."""

    kind: str
    """One of "sequence", "optional", "optional sequence" and "other"."""
    element: tuple[Dim | None, ...] | None = None
    """The shape of the tensors inside, with None for a size in which they may differ."""
    length: Dim | None = None


class Claim(NamedTuple):
    """A type and shape that the file states."""

    dtype: int
    shape: tuple[int | str | None, ...] | None


class Value:
    """A tensor in the graph, and the facts about it."""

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
        self.name, self.dtype = name, dtype
        self.shape = shape
        """None where not even the rank is known."""
        self.node = node
        """The node that makes it. Inputs and constants have none."""
        self.items: Shape | None = None
        """The elements of a small integer or boolean tensor, as numbers or expressions."""
        self.span: tuple[Dim, Dim] | None = None
        """The least and greatest element of an index tensor."""
        self.tensor: Tensor | None = None
        """The contents of a constant."""
        self.container: Container | None = None
        self.from_data = True
        """Whether the contents depend on the contents of an input, and not only on its shape."""
        self.uses: list[Node] = []
        """The nodes that have ever read it. `consumers` gives those that still do."""
        self.depth = 0
        """How many subgraphs deep it is made."""
        self.stamp = -1
        """The version of the solver's knowledge that the facts are up to date with."""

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
        """Return the nodes that read it, at any depth. A graph's outputs are read by its `exit` node."""
        return [node for node in dict.fromkeys(self.uses) if node.alive and self in node.inputs]

    def replace_with(self, other: Value) -> None:
        for node in self.consumers():
            node.set_inputs([other if value is self else value for value in node.inputs])
        self.uses = []


class UnknownRank(Exception):
    """A shape was needed where not even the rank is known."""


class Node:
    """One call of an operator."""

    __slots__ = (
        "alive",
        "attrs",
        "crash",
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
        "waived",
    )

    def __init__(
        self,
        op: str,
        inputs: Iterable[Value | None],
        attrs: dict[str, Any] | None = None,
        outputs: int = 1,
        name: str = "",
    ) -> None:
        self.op = op
        """Such as "Add", or "com.microsoft::Gelu" outside the default domain."""
        self.name = name
        self.attrs: dict[str, Any] = {} if attrs is None else attrs
        self.inputs: list[Value | None] = list(inputs)
        self.outputs = [Value(node=self) for _ in range(outputs)]
        self.origin = (name, op)
        """The name and operator of the user's node that this one stands for."""
        self.rules: tuple[str, ...] = ()
        """The repairs that led here."""
        self.waived: tuple[str, ...] = ()
        """The limits that the node may break, because one of those repairs has made up for them."""
        self.version = 0
        """The opset that the node is written in. 0 means the working one (`schemas.OLDEST` and up)."""
        self.alive = True
        self.dirty = True
        """Whether the driver has to examine the node again."""
        self.fault = ""
        """Why the node is invalid, as the rest of a sentence that starts with "The node"."""
        self.refusals: tuple[str, ...] | None = None
        """The target's limits that it breaks, or None if it has not been tested."""
        self.declined: tuple[str, str] | None = None
        """A rule's reason and hint for leaving it unrepaired."""
        self.crash: InternalError | None = None
        """The bug that stopped a rule or a folding kernel on this node."""
        self.extra: onnx.NodeProto | None = None
        """The file's doc string and metadata for the node."""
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
    """A graph's inputs, nodes and outputs. The nodes are in running order.

    Constants belong to no graph: any node may read any of them.
    """

    __slots__ = ("exit", "inputs", "name", "nodes")

    def __init__(
        self, inputs: Sequence[Value] = (), nodes: Iterable[Node] = (), outputs: Iterable[Value] = (), name: str = ""
    ) -> None:
        self.name, self.inputs, self.nodes = name, list(inputs), list(nodes)
        self.exit = Node(EXIT, outputs, outputs=0)

    @property
    def outputs(self) -> list[Value]:
        """A copy of the list of outputs. Change them with `graph.exit.set_inputs`."""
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
    """A graph with the file's other contents."""

    graph: Graph
    opsets: dict[str, int]
    header: onnx.ModelProto = field(default_factory=onnx.ModelProto)
    """The file's metadata, and nothing of the graph."""
    output_names: list[str] = field(default_factory=list)
    declared: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)
    """The file's own entries for the inputs, in order."""
    declared_outputs: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)
    """The file's own entries for the outputs, in order."""
    input_dims: dict[str, Shape] = field(default_factory=dict)
    """Each input's shape as it was before anything was learned."""
    claims: dict[str, Claim] = field(default_factory=dict)
    """The types and shapes that the file states for other tensors, which may be stale."""
    functions: dict[str, onnx.FunctionProto] = field(default_factory=dict)
    mended: dict[str, list[str]] = field(default_factory=dict)
    """Each fault that loading mended, with the nodes or tensors that had it."""
    space: Space = field(default_factory=Space)
    _constants: dict[object, Value] = field(default_factory=dict)

    def constant(self, content: Tensor | Array, name: str = "") -> Value:
        """Return a constant's value. Equal small constants share one."""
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


def is_invalid(node: Node) -> bool:
    """Whether inference has found a fault in the node, or in a node of its subgraphs."""
    return bool(node.fault) or any(inner.fault for graph in node.subgraphs for inner in graph.walk())


def is_random(node: Node) -> bool:
    """Whether two runs may differ. Nothing is assumed of an operator from another domain."""
    if node.op == "Dropout":
        training = node.optional(2)
        return training is not None and training.items != (0,)
    return node.op in RANDOM_OPS or ("::" in node.op and not node.op.startswith("ai.onnx"))
