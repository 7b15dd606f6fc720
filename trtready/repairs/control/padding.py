"""Copy a subgraph so that none of its shapes depends on the data or on the pass.

An axis whose size does is *loose*. It gets a fixed capacity, and its true length becomes a number that is computed
alongside. What lies past that length is arbitrary, and is masked wherever it could reach a result.

A tensor with a loose axis is a *view*: a function from positions along its axes to the elements there. Slices, joins
and resizes only move positions about, so they need no capacity of their own.
"""

from collections.abc import Sequence
from functools import partial

from trtready.graph import Graph, Node, Value, dims
from trtready.graph.clone import copy_node
from trtready.graph.control import ENDLESS
from trtready.graph.data_sizes import from_contents, size_operands
from trtready.graph.dims import Dim, Symbol
from trtready.graph.operators import READS_ONLY_SHAPES
from trtready.graph.walk import reads
from trtready.repairs.control.padded_operators import compute
from trtready.repairs.control.padded_views import VIEWS, Positions, View
from trtready.repairs.shared import clamped, size
from trtready.repairs.shared.measuring import Ruler, upper_bound
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline
from trtready.shapes.operators.control import surely_positive


class Padding:
    """Rewrites a subgraph so that each size that varies is padded to a fixed capacity.

    `depth` is that of the graph which holds the subgraph's node. `outside` measures that graph's sizes.
    """

    def __init__(self, op: Ops, graph: Graph, depth: int, outside: Ruler) -> None:
        self.op, self.depth, self.outside = op, depth, outside
        self.twins: dict[Value, Value] = {}
        self.views: dict[Value, View] = {}
        self.inside = Ruler(op, graph.captured())
        self.capacities: dict[Dim, Dim] = {}
        self._firm: set[Symbol] = set()
        self._ranges: dict[Dim, Value] = {}
        for node in graph.nodes:
            if node.op == "Slice":
                self._note_windows(node)

    def is_loose(self, symbol: Symbol) -> bool:
        return symbol.depth > self.depth and symbol.origin == "data" and symbol not in self._firm

    def loose_axes(self, value: Value) -> list[int]:
        return [axis for axis, dim in enumerate(value.dims) if self.varies(dim)]

    def capacity(self, dim: Dim) -> Dim:
        found = upper_bound(dim, self.is_loose, self.capacities)
        if found is None:
            raise Decline("a size in it changes, and nothing bounds it")
        return dims.maximum(found, 0)

    def length(self, dim: Dim) -> Value:
        local = any(symbol.depth > self.depth for symbol in dims.symbols_of(dims.resolve(dim)))
        return self.inside(dim) if local else self.outside(dim)

    def bind(self, old: Value, new: Value) -> None:
        """Record that `new` stands for `old`, whose shape is the same on every pass."""
        self.twins[old] = new
        self._firm.update(symbol for dim in old.shape or () for symbol in dims.symbols_of(dims.resolve(dim)))
        self.inside.read(old, new)

    def store(self, old: Value, padded: Value) -> None:
        """Record that `padded` stands for `old`, with each varying axis padded to its capacity."""
        if self.loose_axes(old):
            self.views[old] = partial(self._gather, old, padded)
        else:
            self.bind(old, padded)

    def take(self, value: Value, positions: Positions | None = None) -> Value:
        """The elements at these positions, and along other loose axes at every position up to the capacity."""
        positions = dict(positions or {})
        if value not in self.views:
            return self._gather(value, self.twins.get(value, value), positions)
        for axis in self.loose_axes(value):
            positions[axis] = positions.get(axis) or self.every(value.dims[axis])
        return self.views[value](positions)

    def every(self, dim: Dim) -> Value:
        capacity = self.capacity(dim)
        if capacity not in self._ranges:
            self._ranges[capacity] = self.op.arange(self.length(capacity))
        return self._ranges[capacity]

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            ragged = any(value in self.views for value in reads(node))
            sized = any(from_contents(self.twins.get(value, value)) for value in size_operands(node))
            items = node.output.items if len(node.outputs) == 1 else None
            if (node.op in READS_ONLY_SHAPES and ragged and items is not None) or (
                items and not any(map(self.varies, items)) and any(map(self._holds_loose, node))
            ):
                self._count(node.output, items)
            elif ragged or sized or (node.op in ("If", "NonZero") and any(map(self.loose_axes, node.outputs))):
                self._pad(node)
            else:
                for old, new in zip(node.outputs, self.op.emit(copy_node(node, self.twins)), strict=True):
                    self.bind(old, new)

    def varies(self, dim: Dim) -> bool:
        return any(map(self.is_loose, dims.symbols_of(dims.resolve(dim))))

    def _holds_loose(self, value: Value) -> bool:
        return any(map(self.varies, value.items or ()))

    def _count(self, old: Value, items: Sequence[Dim]) -> None:
        op = self.op
        self.bind(old, op.cast(op.Reshape(op.pack(*map(self.length, items)), list(old.dims)), old.dtype))

    def _note_windows(self, node: Node) -> None:
        """Record the bound on a slice of fixed length: `x[i:i+3]` is never longer than 3, wherever it is cut short."""
        if node.optional(4) and min(node[4].ints or [0]) < 1:
            return
        axes = node[3].ints if node.optional(3) else range(len(node[1].items or ()))
        for axis, start, end in zip(axes or (), node[1].items or (), node[2].items or (), strict=False):
            width, dim = dims.resolve(end - start), dims.resolve(node.output.dims[axis])
            steady = not self.varies(width) and not dims.at_least(width, ENDLESS // 2)
            if steady and self.varies(dim) and dims.at_least(start, 0) and dims.at_least(width, 0):
                self.capacities[dim] = width
            elif self.varies(dim) and isinstance(start, int) and -ENDLESS < start < 0:
                self.capacities[dim] = -start

    def _gather(self, old: Value, padded: Value, positions: Positions) -> Value:
        op = self.op
        for axis, at in positions.items():
            capacity = self.capacity(old.dims[axis])
            if at is self._ranges.get(capacity):
                continue
            if not surely_positive(capacity, op.solver):
                spare = op.full([1 if i == axis else size(op, padded, i) for i in range(padded.rank)], 0, padded.dtype)
                padded = op.Concat(padded, spare, axis=axis)
            padded = op.Gather(padded, clamped(op, at, 0, op.Sub(size(op, padded, axis), 1)), axis=axis)
        return padded

    def _pad(self, node: Node) -> None:
        views = VIEWS[node.op](self, node) if node.op in VIEWS else None
        if views is None:
            for old, new in zip(node.outputs, compute(self, node), strict=True):
                self.store(old, new)
            return
        for old, view in zip(node.outputs, views, strict=True):
            if self.loose_axes(old):
                self.views[old] = view
            else:
                self.bind(old, view({}))
