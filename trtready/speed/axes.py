"""Which axis of each tensor in an attention holds the queries, the keys, a head's elements or a batch.

Axes go by labels, as in an Einsum. TensorRT fuses only the order batch, queries, keys.
"""

from dataclasses import dataclass
from typing import NamedTuple

from trtready.graph import Node, Value
from trtready.graph.dims import Dim
from trtready.speed.attention import RESHAPES, Attention

Labels = tuple[str, ...]
QUERY, KEY, HEAD = "query", "key", "head"


class Labelled(NamedTuple):
    """A tensor, and a label for each of its axes."""

    value: Value
    labels: Labels

    def size(self, label: str) -> Dim:
        """Return the size of an axis, which is 1 if the tensor lacks it."""
        return self.value.dims[self.labels.index(label)] if label in self.labels else 1


@dataclass(frozen=True)
class Axes:
    """The axes of one attention."""

    batch: Labels
    queries: Labelled
    keys: Labelled
    values: Labelled
    result: Labelled
    anchors: dict[Node, Labelled]
    """For each step and for the second product, the scores as they were before any reshape that is still in force."""
    regrouped: Labels | None
    """The batch of the values and of the result, if a reshape of the batch is in force at the second product."""


def axes_of(attention: Attention) -> Axes | None:
    """Return the axes, or None if they are mixed in a way that is not followed."""
    first, second = _labels_of(attention.first), _labels_of(attention.second.node)
    followed = first and _follow(attention, first[2])
    if first is None or second is None or not followed:
        return None
    anchors, key = followed
    operands = [Labelled(value, labels) for value, labels in zip(attention.first, first, strict=False)]
    queries, keys = operands if key in first[1] else reversed(operands)
    own = [label for label in first[2] if label in queries.labels and label not in keys.labels]
    summed = {*first[0], *first[1]} - set(first[2])
    if key in queries.labels or not own or len(summed) != 1 or not summed <= set(first[0]) & set(first[1]):
        return None
    roles = {key: KEY, own[-1]: QUERY, summed.pop(): HEAD}
    batch = tuple(label for label in first[2] if label not in roles)
    anchors = {node: _renamed(anchor, roles) for node, anchor in anchors.items()}

    position, last = attention.second.position, anchors[attention.second.node]
    weights, labels = attention.second.operand, last.labels
    regrouped = second[position][:-2] if weights.dims != last.value.dims else None
    if regrouped is not None:
        if labels != (*batch, QUERY, KEY) or weights.dims[-2:] != last.value.dims[-2:]:
            return None
        labels = (*regrouped, QUERY, KEY)
    extra = set(second[1 - position]) - set(second[position])
    meanings = dict(zip(second[position], labels, strict=True)) | dict.fromkeys(extra, HEAD)
    values = _renamed(Labelled(attention.values, second[1 - position]), meanings)
    result = _renamed(Labelled(attention.second.node.output, second[2]), meanings)
    if len(extra) != 1 or KEY not in values.labels or QUERY in values.labels:
        return None
    if set(result.labels) != {*labels, HEAD} - {KEY}:
        return None
    return Axes(batch, _renamed(queries, roles), _renamed(keys, roles), values, result, anchors, regrouped)


def _renamed(tensor: Labelled, names: dict[str, str]) -> Labelled:
    return Labelled(tensor.value, tuple(names.get(label, label) for label in tensor.labels))


def _labels_of(product: Node) -> tuple[Labels, Labels, Labels] | None:
    """Return the labels of a product's two operands and of its result."""
    equation = "...ik,...kj->...ij" if product.op == "MatMul" else product.attrs["equation"].replace(" ", "")
    if "->" not in equation:
        return None
    found = []
    for term, value in zip(equation.replace("->", ",").split(","), (*product, product.output), strict=True):
        before, _, after = term.partition("...")
        count = value.rank - len(before) - len(after)
        found.append((*before, *(str(axis) for axis in range(-count, 0)), *after))
    return None if any(len(set(labels)) < len(labels) for labels in found) else (found[0], found[1], found[2])


def _follow(attention: Attention, labels: Labels) -> tuple[dict[Node, Labelled], str] | None:
    """Return the anchor at each step, and the label of the axis that the Softmax runs along."""
    anchor, anchors, key = Labelled(attention.first.output, labels), {}, ""
    for step in attention.steps:
        node, operand = step.node, step.operand
        anchors[node] = anchor
        is_reshaped = operand.dims != anchor.value.dims
        if node.op == "Softmax":
            axis = node.attrs.get("axis", -1) % operand.rank
            if is_reshaped and (axis != operand.rank - 1 or operand.dims[-1] != anchor.value.dims[-1]):
                return None
            key = anchor.labels[-1 if is_reshaped else axis]
        elif node.op == "Transpose":
            if is_reshaped:
                return None
            order = node.attrs.get("perm") or range(operand.rank - 1, -1, -1)
            anchor = Labelled(node.output, tuple(anchor.labels[axis] for axis in order))
        elif node.op not in RESHAPES and node.output.dims != operand.dims:
            if is_reshaped or node.output.rank != operand.rank:
                return None
            anchor = Labelled(node.output, anchor.labels)
    return anchors | {attention.second.node: anchor}, key
