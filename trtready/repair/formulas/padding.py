"""Copy a subgraph so that none of its shapes depends on the data or on the pass.

An axis whose size does is *loose*. It gets a fixed capacity, and its true length becomes a number that is computed
alongside. What lies past that length is arbitrary, and is masked wherever it could reach a result.

A tensor with a loose axis is a *view*: a function from positions along its axes to the elements there. Slices, joins
and resizes only move positions about, so they need no capacity of their own.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NoReturn

from trtready.graph import Graph, Node, Value, dims, dtypes
from trtready.graph.copy import copy_node
from trtready.graph.dims import Dim, Symbol
from trtready.graph.flow import ENDLESS, branches, from_contents, read_by, size_operands
from trtready.repair.builder import Builder
from trtready.repair.formulas import END, clamped, known, lowest, size, trailing
from trtready.repair.formulas.measuring import Ruler, upper_bound
from trtready.repair.formulas.safety import ELEMENTWISE, cannot_fail, divides_by_data
from trtready.repair.formulas.selecting import coordinates
from trtready.repair.rule import Decline
from trtready.shapes.operators.control import surely_positive
from trtready.target.limit import names

Positions = dict[int, Value]
View = Callable[[Positions], Value]

_SUMS = names("ReduceL1 ReduceL2 ReduceMean ReduceSum ReduceSumSquare")
_BY_ROW = names("AveragePool BatchNormalization Conv ConvTranspose Gemm GlobalAveragePool MaxPool")


class Padding:
    """`depth` is that of the graph which holds the subgraph's node. `outside` measures that graph's sizes."""

    def __init__(self, op: Builder, graph: Graph, depth: int, outside: Ruler) -> None:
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
        return [axis for axis, dim in enumerate(value.dims) if self._varies(dim)]

    def capacity(self, dim: Dim) -> Dim:
        found = upper_bound(dim, self.is_loose, self.capacities)
        if found is None:
            raise Decline("a size in it changes, and nothing bounds it")
        return dims.maximum(found, 0)

    def length(self, dim: Dim) -> Value:
        local = any(symbol.depth > self.depth for symbol in dims.symbols_of(dims.resolve(dim)))
        return self.inside(dim) if local else self.outside(dim)

    def bind(self, old: Value, new: Value) -> None:
        """`new` is `old`, whose shape is the same on every pass."""
        self.twins[old] = new
        self._firm.update(symbol for dim in old.shape or () for symbol in dims.symbols_of(dims.resolve(dim)))
        self.inside.read(old, new)

    def store(self, old: Value, padded: Value) -> None:
        """`padded` is `old` with each loose axis at its capacity."""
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
            ragged = any(value in self.views for value in read_by(node))
            sized = any(from_contents(self.twins.get(value, value)) for value in size_operands(node))
            items = node.output.items if len(node.outputs) == 1 else None
            if (node.op in ("Shape", "Size") and ragged and items is not None) or (
                items and not any(map(self._varies, items)) and any(map(self._holds_loose, node))
            ):
                self._count(node.output, items)
            elif ragged or sized or (node.op == "If" and any(map(self.loose_axes, node.outputs))):
                self._pad(node)
            else:
                for old, new in zip(node.outputs, self.op.emit(copy_node(node, self.twins)), strict=True):
                    self.bind(old, new)

    def _varies(self, dim: Dim) -> bool:
        return any(map(self.is_loose, dims.symbols_of(dims.resolve(dim))))

    def _holds_loose(self, value: Value) -> bool:
        return any(map(self._varies, value.items or ()))

    def _count(self, old: Value, items: Sequence[Dim]) -> None:
        op = self.op
        self.bind(old, op.cast(op.Reshape(op.pack(*map(self.length, items)), list(old.dims)), old.dtype))

    def _note_windows(self, node: Node) -> None:
        """`x[i:i+3]` is never longer than 3, wherever it is cut short."""
        if node.optional(4) and min(node[4].ints or [0]) < 1:
            return
        axes = node[3].ints if node.optional(3) else range(len(node[1].items or ()))
        for axis, start, end in zip(axes or (), node[1].items or (), node[2].items or (), strict=False):
            width, dim = dims.resolve(end - start), dims.resolve(node.output.dims[axis])
            if not self._varies(width) and self._varies(dim) and dims.at_least(start, 0) and dims.at_least(width, 0):
                self.capacities[dim] = width
            elif self._varies(dim) and isinstance(start, int) and -ENDLESS < start < 0:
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
        moves = {
            "Concat": self._concat,
            "ConstantOfShape": self._filled,
            "Gather": self._element,
            "If": self._either,
            "Pad": self._border,
            "Range": self._range,
            "Resize": self._resize,
            "Slice": self._slice,
            "Unsqueeze": self._unsqueeze,
        }
        views = moves[node.op](node) if node.op in moves else None
        if views is None:
            for old, new in zip(node.outputs, self._compute(node), strict=True):
                self.store(old, new)
            return
        for old, view in zip(node.outputs, views, strict=True):
            if self.loose_axes(old):
                self.views[old] = view
            else:
                self.bind(old, view({}))

    def _at(self, node: Node, positions: Positions, axis: int, output: int = 0) -> Value:
        return positions.get(axis) or self.every(node.outputs[output].dims[axis])

    def _matched(self, node: Node, positions: Positions, parts: Sequence[Value], output: int = 0) -> Positions:
        """Positions along every axis on which a part is not known to be as long as the output."""
        shape = node.outputs[output].dims
        odd = [axis for axis, dim in enumerate(shape) if any(value.dims[axis] != dim for value in parts)]
        return positions | {axis: self._at(node, positions, axis, output) for axis in odd}

    def _slice(self, node: Node) -> list[View]:
        op, x = self.op, node[0]
        starts, ends = (op.cast(self.take(node[index]), dtypes.INT64) for index in (1, 2))
        axes = known(op, node[3], "axes").tolist() if node.optional(3) else list(range((starts.sizes or (0,))[0]))
        strides = known(op, node[4], "steps").tolist() if node.optional(4) else [1] * len(axes)
        moves = {}
        for place, (axis, stride) in enumerate(zip(axes, strides, strict=True)):
            whole, back = self.length(x.dims[axis]), stride < 0
            first, last = (
                clamped(op, op.Add(at, op.Where(op.Less(at, 0), whole, 0)), low, op.Sub(whole, int(back)))
                for at, low in ((op.Gather(starts, place), 0), (op.Gather(ends, place), -back))
            )
            span = op.Max(op.Sub(first, last) if back else op.Sub(last, first), 0)
            self.inside.learn(node.output.dims[axis], op.Div(op.Add(span, abs(stride) - 1), abs(stride)))
            moves[axis % x.rank] = first, stride

        def view(positions: Positions) -> Value:
            shifted = {a: op.Add(op.Mul(self._at(node, positions, a), by), first) for a, (first, by) in moves.items()}
            return self.take(x, positions | shifted)

        return [view]

    def _concat(self, node: Node) -> list[View]:
        op, parts, rank = self.op, list(node), node.output.rank
        axis = node.attrs["axis"] % rank
        offsets = [op.constant(0)]
        for value in parts:
            offsets.append(op.Add(offsets[-1], self.length(value.dims[axis])))
        self.inside.learn(node.output.dims[axis], offsets[-1])

        def view(positions: Positions) -> Value:
            positions = self._matched(node, positions, parts)
            at, result = self._at(node, positions, axis), None
            for value, offset in zip(parts, offsets, strict=False):
                piece = self.take(value, positions | {axis: op.Sub(at, offset)})
                reached = trailing(op, op.GreaterOrEqual(at, offset), rank - axis - 1)
                result = piece if result is None else op.Where(reached, piece, result)
            assert result is not None
            return result

        return [view]

    def _border(self, node: Node) -> list[View]:
        op, x, fill = self.op, node[0], node.optional(2)
        if node.attrs.get("mode", "constant") != "constant":
            _refuse(node)
        axes = [a % x.rank for a in known(op, node[3], "axes").tolist()] if node.optional(3) else range(x.rank)
        pads, items, fronts = self.take(node[1]), node[1].items, {}
        for place, axis in enumerate(axes):
            if items is None or items[place :: len(axes)] != (0, 0):
                fronts[axis], back = op.Gather(pads, place), op.Gather(pads, place + len(axes))
                self.inside.learn(node.output.dims[axis], op.Add(op.Add(fronts[axis], back), self.length(x.dims[axis])))

        def view(positions: Positions) -> Value:
            shifted = {axis: op.Sub(self._at(node, positions, axis), front) for axis, front in fronts.items()}
            result = self.take(x, positions | shifted)
            for axis, at in shifted.items():
                real = op.And(op.GreaterOrEqual(at, 0), op.Less(at, self.length(x.dims[axis])))
                result = op.Where(trailing(op, real, x.rank - axis - 1), result, self.take(fill) if fill else 0)
            return result

        return [view]

    def _filled(self, node: Node) -> list[View]:
        op, shape = self.op, node.output.dims
        for axis, dim in enumerate(shape):
            self.inside.learn(dim, op.Gather(self.take(node[0]), axis))

        def view(positions: Positions) -> Value:
            sizes = [size(op, positions[i], 0) if i in positions else self.length(dim) for i, dim in enumerate(shape)]
            return op.redo(node, [op.pack(*sizes)])[0]

        return [view]

    def _range(self, node: Node) -> list[View]:
        op, dtype = self.op, node.output.dtype
        start, _, step = (op.scalar(self.take(value)) for value in node)
        return [lambda positions: op.Add(op.Mul(op.cast(self._at(node, positions, 0), dtype), step), start)]

    def _unsqueeze(self, node: Node) -> list[View]:
        op, rank = self.op, node.output.rank
        added = [axis % rank for axis in known(op, node[1], "axes").reshape(-1).tolist()]
        kept = [axis for axis in range(rank) if axis not in added]

        def view(positions: Positions) -> Value:
            inner = self.take(node[0], {kept.index(axis): at for axis, at in positions.items() if axis in kept})
            result = op.Unsqueeze(inner, added)
            for axis in (axis for axis in added if axis in positions):
                result = op.Gather(result, op.Mul(positions[axis], 0), axis=axis)
            return result

        return [view]

    def _element(self, node: Node) -> list[View] | None:
        """A Gather of one element."""
        x, axis = node[0], node.attrs.get("axis", 0) % node[0].rank
        if node[1].rank:
            return None
        index = self.op.Unsqueeze(self._index(node[1], x.dims[axis]), [0])

        def view(positions: Positions) -> Value:
            moved = {other + (other >= axis): at for other, at in positions.items()}
            return self.op.Squeeze(self.take(x, moved | {axis: index}), [axis])

        return [view]

    def _resize(self, node: Node) -> list[View]:
        op, x, get = self.op, node[0], node.attrs.get
        mode, sizes = get("coordinate_transformation_mode", "half_pixel"), node.optional(3)
        plain = get("mode") in ("linear", "cubic") and not (get("antialias") or get("exclude_outside") or get("axes"))
        if not plain or sizes is None or mode not in ("half_pixel", "pytorch_half_pixel") or x in self.views:
            _refuse(node)
        if get("keep_aspect_ratio_policy", "stretch") != "stretch" or x.dtype not in dtypes.FLOATS:
            _refuse(node)
        counts = [op.Gather(self.take(sizes), axis) for axis in range(x.rank)]
        resized = [axis for axis in range(x.rank) if x.dims[axis] != node.output.dims[axis]]
        for axis in resized:
            self.inside.learn(node.output.dims[axis], counts[axis])

        def view(positions: Positions) -> Value:
            result = self.take(x, {axis: at for axis, at in positions.items() if axis not in resized})
            for axis in resized:
                numbers = (self._at(node, positions, axis), self.length(x.dims[axis]), op.Max(counts[axis], 1))
                at, old, new = (op.cast(number, dtypes.FLOAT) for number in numbers)
                source = op.Sub(op.Div(op.Add(at, 0.5), op.Div(new, old)), 0.5)
                source = op.Where(op.Equal(new, 1), 0, source) if mode == "pytorch_half_pixel" else source
                cubic = get("cubic_coeff_a", -0.75) if get("mode") == "cubic" else None
                result = _interpolated(op, result, axis, source, cubic)
            return result

        return [view]

    def _either(self, node: Node) -> list[View]:
        """Both branches are computed, and one is chosen."""
        op, (then, otherwise) = self.op, branches(node)
        if not (cannot_fail(then) and cannot_fail(otherwise)):
            _refuse(node)
        self.run([*then.nodes, *otherwise.nodes])
        taken, pairs = op.scalar(self.take(node[0])), list(zip(then.outputs, otherwise.outputs, strict=True))
        for value, (a, b) in zip(node.outputs, pairs, strict=True):
            for dim, x, y in zip(value.dims, a.dims, b.dims, strict=True):
                self.inside.learn(dim, op.Where(taken, self.length(x), self.length(y)))

        def view(output: int, positions: Positions) -> Value:
            positions = self._matched(node, positions, pairs[output], output)
            return op.Where(taken, *(self.take(value, positions) for value in pairs[output]))

        return [partial(view, output) for output in range(len(pairs))]

    def _compute(self, node: Node) -> list[Value]:
        """Run the operator on padded operands."""
        op, x, out = self.op, node[0], node.output
        if node.op in ELEMENTWISE and not (divides_by_data(node) and node[1] in self.views):
            return op.redo(node, [value and self._broadcast(value, out.dims) for value in node.inputs])
        if node.op == "Expand":
            return [op.Expand(self._broadcast(x, out.dims), op.pack(*map(self._extent, out.dims)))]
        if node.op in ("Reshape", "Flatten"):
            return [self._reshaped(x, out)]
        if node.op == "Gather":
            index = self._index(node[1], x.dims[node.attrs.get("axis", 0)])
            return op.redo(node, [self.take(x), index])
        if node.op == "GatherND" and x not in self.views:
            return op.redo(node, [self.take(x), self._masked(node[1], range(node[1].rank), 0)])
        if node.op == "MatMul":
            return [self._product(node)]
        if node.op == "TopK" and node.attrs.get("sorted", 1):
            axis, largest = node.attrs.get("axis", -1) % x.rank, node.attrs.get("largest", 1)
            ranked = self._masked(x, [axis], lowest(x.dtype) if largest else -lowest(x.dtype) - 1)
            if dims.at_least(self.capacity(x.dims[axis]), self.capacity(out.dims[axis])):
                return op.redo(node, [ranked, op.pack(self._extent(out.dims[axis]))])
        if node.subgraphs or any(value in self.views or from_contents(value) for value in size_operands(node)):
            _refuse(node)
        if any(value in self.views for value in list(node)[1:]):
            _refuse(node)
        return self._along_axes(node, [value and self.take(value) for value in node.inputs[1:]])

    def _along_axes(self, node: Node, rest: list[Value | None]) -> list[Value]:
        """An operator of one ragged operand, which mixes its elements only along certain axes."""
        op, x = self.op, node[0]
        loose, axis = self.loose_axes(x), node.attrs.get("axis")
        if node.op.startswith("Reduce"):
            given = known(op, node[1], "axes").tolist() if node.optional(1) else []
            axes = [a % x.rank for a in given] or ([] if node.attrs.get("noop_with_empty_axes") else range(x.rank))
            fills = {"ReduceMax": lowest(x.dtype), "ReduceMin": -lowest(x.dtype) - 1, "ReduceProd": 1}
            if node.op not in _SUMS and node.op not in fills:
                _refuse(node)
            masked = self._masked(x, axes, fills.get(node.op, 0))
            if node.op != "ReduceMean" or set(axes).isdisjoint(loose):
                return op.redo(node, [masked, *rest])
            count = reduce(op.Mul, (self.length(x.dims[a]) for a in axes))
            total = op.ReduceSum(masked, list(axes), keepdims=node.attrs.get("keepdims", 1))
            return [op.Div(total, op.cast(op.Max(count, 1), x.dtype))]
        if node.op in ("Softmax", "LogSoftmax"):
            return op.redo(node, [self._masked(x, [(-1 if axis is None else axis) % x.rank], -math.inf)])
        if node.op in ("ArgMax", "ArgMin") and not node.attrs.get("select_last_index"):
            fill = lowest(x.dtype) if node.op == "ArgMax" else min(-lowest(x.dtype) - 1, END)
            return op.redo(node, [self._masked(x, [(axis or 0) % x.rank], fill)])
        if node.op == "LayerNormalization":
            apart = max(loose) < (-1 if axis is None else axis) % x.rank
        elif node.op == "Split":
            apart = (axis or 0) % x.rank not in loose
        elif node.op == "Squeeze":
            apart = bool(rest) and len(self.loose_axes(node.output)) == len(loose)
        elif node.op in _BY_ROW:
            apart = loose == [0] and node.output.dims[0] == x.dims[0] and not node.attrs.get("transA")
        else:
            apart = node.op in ("Transpose", "Trilu") or (node.op == "CumSum" and not node.attrs.get("reverse"))
        if not apart:
            _refuse(node)
        return op.redo(node, [self.take(x), *rest])

    def _product(self, node: Node) -> Value:
        a, b, shape = node[0], node[1], node.output.dims
        batches = [pair for v in (a, b) for pair in zip(v.dims[-3::-1], shape[-3::-1], strict=False)]
        inner = max(b.rank - 2, 0)
        if a.dims[-1] != b.dims[inner] or any(own not in (1, dim) and self._varies(own + dim) for own, dim in batches):
            _refuse(node)
        return self.op.MatMul(self._masked(a, [a.rank - 1], 0), self._masked(b, [inner], 0))

    def _broadcast(self, value: Value, shape: Sequence[Dim]) -> Value:
        """An axis that may turn out to be 1 long repeats its last element."""
        op, positions = self.op, {}
        for axis, (own, dim) in enumerate(zip(value.dims, shape[len(shape) - value.rank :], strict=True)):
            if own not in (1, dim) and (self._varies(own) or self._varies(dim)):
                positions[axis] = op.Min(self.every(dim), op.Sub(self.length(own), 1))
        return self.take(value, positions)

    def _masked(self, value: Value, axes: Sequence[int], fill: float) -> Value:
        op, result = self.op, self.take(value)
        for axis in (axis for axis in self.loose_axes(value) if axis in axes):
            real = op.Less(self.every(value.dims[axis]), self.length(value.dims[axis]))
            result = op.Where(trailing(op, real, value.rank - axis - 1), result, fill)
        return result

    def _index(self, indices: Value, dim: Dim) -> Value:
        """Indices that count from the front, and that are 0 in the padding."""
        op = self.op
        at = op.cast(self._masked(indices, range(indices.rank), 0), dtypes.INT64)
        return op.Where(op.Less(at, 0), op.Add(at, self.length(dim)), at)

    def _extent(self, dim: Dim) -> Value:
        """The capacity, read from a shape: inside a subgraph, TensorRT takes no size from a tensor's contents."""
        capacity = self.capacity(dim)
        return size(self.op, self.every(dim), 0) if dims.from_data(capacity) else self.length(capacity)

    def _reshaped(self, before: Value, after: Value) -> Value:
        """Where loose axes merge or split, each element is fetched from where its true flat position puts it."""
        op, padded = self.op, self.take(before)
        old, new = ([(dims.product(v.dims[:a]), v.dims[a]) for a in self.loose_axes(v)] for v in (before, after))
        if old == new:
            return op.Reshape(padded, op.pack(*map(self._extent, after.dims)), allowzero=1)
        true = op.constant(0)
        for dim in after.dims:
            true = op.Add(op.Unsqueeze(op.Mul(true, self.length(dim)), [-1]), self.every(dim))
        places = coordinates(op, true, list(map(self.length, before.dims)))
        stored = places[0]
        for place, dim in zip(places[1:], before.dims[1:], strict=True):
            stored = op.Add(op.Mul(stored, self._extent(dim)), place)
        return op.Gather(op.Reshape(padded, [-1]), clamped(op, stored, 0, op.Sub(op.Size(padded), 1)))


def _interpolated(op: Builder, x: Value, axis: int, sources: Value, cubic: float | None) -> Value:
    """Linearly, or with this cubic coefficient. The edges repeat."""
    low, last, terms = op.Floor(sources), op.Sub(size(op, x, axis), 1), []
    for offset in (0, 1) if cubic is None else (-1, 0, 1, 2):
        gap = op.Abs(op.Sub(op.Sub(sources, low), offset))
        if cubic is None:
            weight = op.Sub(1, gap)
        elif offset in (0, 1):
            weight = op.Add(op.Mul(op.Sub(op.Mul(gap, cubic + 2), cubic + 3), op.Mul(gap, gap)), 1)
        else:
            weight = op.Mul(op.Mul(op.Sub(gap, 1), cubic), op.Mul(op.Sub(gap, 2), op.Sub(gap, 2)))
        neighbour = op.Gather(x, clamped(op, op.Add(op.cast(low, dtypes.INT64), offset), 0, last), axis=axis)
        terms.append(op.Mul(neighbour, trailing(op, op.cast(weight, x.dtype), x.rank - axis - 1)))
    return reduce(op.Add, terms)


def _refuse(node: Node) -> NoReturn:
    raise Decline(f"its {node.op} {node.origin[0]!r} meets a size that changes, and cannot work on padded tensors")
