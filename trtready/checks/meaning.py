"""What a tensor is, as far as the operators that make and read it show: joined parts, logits or probabilities."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from trtready.graph import Model, Node, Value
from trtready.graph.operators import MOVERS, names
from trtready.graph.walk import reach

_CARRIERS = MOVERS | names("Add Cast Clip Compress Div If Max Min Mul ScatterND Sub Where")
"""Operators through which the parts of a Concat stay apart."""
_REGROUPING = names("Cast Flatten Identity Reshape Squeeze Unsqueeze")
_MOST_NODES = 64
_MOST_PARTS = 64
_MANY_CLASSES = 100
"""A last product with at least this many results, and more than it reads, is taken for a classifier."""


@dataclass(frozen=True)
class Meaning:
    cuts: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """By axis, the indices at which one operand of a Concat ends and the next begins."""
    classes: int | None = None
    """For logits, the axis over which they are a distribution."""
    probabilities: bool = False
    """Whether a Softmax or a Sigmoid makes some of the elements."""


def meanings_in(model: Model) -> Callable[[str], Meaning]:
    """Return a function from a tensor's name to its meaning."""

    @functools.cache
    def tensors() -> dict[str, Value]:
        made = {value.name: value for node in model.graph.nodes for value in node.outputs}
        return made | dict(zip(model.output_names, model.graph.outputs, strict=True))

    @functools.cache
    def meaning(name: str) -> Meaning:
        value = tensors().get(name)
        if value is None or not value.shape:
            return Meaning()
        makers = list(itertools.islice(reach([value.node], _carried_from), _MOST_NODES))
        probabilities = any(node.op in ("Softmax", "Sigmoid") for node in makers)
        return Meaning(_cuts(value, makers), _class_axis(name, value), probabilities)

    return meaning


def _carried_from(node: Node) -> list[Node | None]:
    if node.op not in _CARRIERS:
        return []
    operands = [result for graph in node.subgraphs for result in graph.outputs] or list(node)
    return [value.node for value in operands if value.from_data and len(value.shape or ()) > 1]


def _cuts(value: Value, makers: Sequence[Node]) -> dict[int, list[int]]:
    """A Concat's axis is found again in the value by its size, which survives reshaping and selecting rows."""
    cuts: dict[int, set[int]] = {}
    for node in makers:
        if node.op != "Concat" or node.fault or not all(part.shape for part in (*node, node.output)):
            continue
        from_end = node.attrs["axis"] % node.output.rank - node.output.rank
        sizes = [size for part in node if isinstance(size := part.dims[from_end], int)]
        alike = [axis for axis, size in enumerate(value.dims) if size == sum(sizes)]
        if len(sizes) == len(node.inputs) <= _MOST_PARTS and alike:
            axis = value.rank + from_end if value.rank + from_end in alike else alike[-1]
            cuts.setdefault(axis, set()).update(itertools.accumulate(sizes[:-1]))
    return {axis: sorted(indices) for axis, indices in cuts.items() if indices}


def _class_axis(name: str, value: Value) -> int | None:
    for reader in value.consumers():
        if reader.op in ("Softmax", "LogSoftmax"):
            return int(reader.attrs.get("axis", -1)) % value.rank
    maker = _last_arithmetic(value)
    if maker is None:
        return None
    if maker.op == "LogSoftmax" and maker.output.shape == value.shape:
        return int(maker.attrs.get("axis", -1)) % value.rank
    classes = value.dims[-1]
    if maker.op not in ("Gemm", "MatMul") or not maker[0].shape or not isinstance(classes, int):
        return None
    features = maker[0].dims[-1]
    is_wide = classes >= _MANY_CLASSES and isinstance(features, int) and classes > features
    return value.rank - 1 if classes > 1 and (is_wide or "logit" in name.lower()) else None


def _last_arithmetic(value: Value) -> Node | None:
    """Return the node that computes the value, looking through a bias and changes of shape."""
    node = value.node
    while node is not None and not node.fault:
        computed = [operand for operand in node if operand.tensor is None]
        if node.op not in _REGROUPING and not (node.op == "Add" and len(computed) == 1):
            return node
        node = computed[0].node if computed else None
    return None
