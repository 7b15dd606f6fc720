"""Round off the set of float32 nodes, so that TensorRT's fused patterns stay whole and few casts are needed."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from trtready.graph import Node, Value
from trtready.graph.operators import names
from trtready.precision import PRODUCTS, benefits_from_half, is_real, reals
from trtready.precision.needs import Reasons

_FUSED = names(
    "Abs Add Clip Div Erf Exp Log Max Min Mul Neg Pow Reciprocal ReduceMax ReduceMean ReduceSum Relu Sigmoid Softplus "
    "Sqrt Sub Tanh"
)
_IN_ATTENTION = names("Add Cast Div Max Mul Reshape Sub Tanh Transpose Where")
_ATTENTION_DEPTH = 8


def patterns(nodes: Sequence[Node]) -> list[list[Node]]:
    """Return the groups of nodes that TensorRT fuses: an attention, or a spelled-out function such as GELU."""
    owners = {member: node for node in nodes if node.op == "Softmax" for member in _attention(node)}
    sources: dict[Value, Value] = {}
    groups: dict[Value | Node, list[Node]] = {}
    for node in nodes:
        computed = [value for value in node if value.tensor is None]
        roots = {sources.get(value, value) for value in computed}
        is_bias = len(computed) == 1 and computed[0].made_by(*PRODUCTS) and len(computed[0].consumers()) == 1
        if node in owners:
            groups.setdefault(owners[node], []).append(node)
        elif node.op in _FUSED and len(roots) == 1 and not is_bias:
            sources[node.output] = root = roots.pop()
            groups.setdefault(root, []).append(node)
        else:
            groups[node] = [node]
    return list(groups.values())


def _attention(softmax: Node) -> list[Node]:
    """Return the two products around a Softmax and the nodes between. The builder fails if they mix types."""

    def path(node: Node, step: Callable[[Node], Iterable[Node | None]], depth: int) -> list[Node]:
        for other in step(node) if depth else ():
            if other and other.op in ("MatMul", "Einsum"):
                return [other]
            if other and other.op in _IN_ATTENTION and (rest := path(other, step, depth - 1)):
                return [other, *rest]
        return []

    before = path(softmax, lambda node: (value.node for value in node if is_real(value)), _ATTENTION_DEPTH)
    after = path(softmax, lambda node: node.output.consumers(), _ATTENTION_DEPTH)
    tests = [reader for reader in softmax.output.consumers() if reader.op == "IsNaN"]
    return [*before, softmax, *tests, *after] if before and after else []


def settled(groups: Sequence[list[Node]], needed: Reasons) -> Reasons:
    """Return the nodes to keep in float32: those `needed`, those fused with them, and those that save casts.

    `groups` holds every node that computes with reals.
    """
    kept = dict(needed)
    for group in groups:
        if first := next((node for node in group if node in needed), None):
            kept |= {n: f"it is fused with {first.origin[0]!r}" for n in group if n not in needed}
    free = {node: group for group in groups for node in group if node not in kept}
    for island in _islands(free):
        if not any(map(benefits_from_half, island)) and any(_borders(node, kept) for node in island):
            kept |= dict.fromkeys(island, "it lies between nodes in float32")
    pending = deque(free[other] for node in kept for other in _neighbours(node) if other in free)
    while pending:
        group = pending.popleft()
        if group[0] not in kept and not any(map(benefits_from_half, group)) and _saves_casts(group, kept, free):
            kept |= dict.fromkeys(group, "that takes fewer casts")
            pending += (free[other] for node in group for other in _neighbours(node) if other in free)
    return kept


def _borders(node: Node, kept: Reasons) -> bool:
    """Whether a node is next to one in float32, or is inside a branch or loop, whose boundary is float32."""
    return any(other in kept for other in _neighbours(node)) or any(v.depth for v in node.outputs)


def _ends(value: Value) -> list[Node | None]:
    return [value.node, *value.consumers()]


def _computed(node: Node) -> list[Value]:
    return [value for value in reals(node) if value.tensor is None]


def _neighbours(node: Node) -> list[Node]:
    makers = [value.node for value in node if is_real(value) and value.node]
    return makers + [reader for value in node.outputs if is_real(value) for reader in value.consumers()]


def _islands(free: dict[Node, list[Node]]) -> list[list[Node]]:
    """Return the connected parts of the graph of nodes that are free to be half."""
    islands, seen = [], set()
    for start in free:
        island = [] if start in seen else [start]
        seen.add(start)
        for node in island:
            for other in (*_neighbours(node), *free[node]):
                if other in free and other not in seen:
                    seen.add(other)
                    island.append(other)
        if island:
            islands.append(island)
    return islands


def _saves_casts(group: list[Node], kept: Reasons, free: dict[Node, list[Node]]) -> bool:
    """Whether moving a group to float32 takes fewer casts. A value needs one if its maker and readers differ."""
    change = 0
    for value in {value for node in group for value in _computed(node)}:
        ends = _ends(value)
        is_half = [end in free and end not in kept for end in ends]
        stays_half = [half and end not in group for end, half in zip(ends, is_half, strict=True)]
        change += len(set(stays_half)) - len(set(is_half))
    return change < 0
