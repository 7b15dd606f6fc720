"""What an input is for, as far as the operators that read it show."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from trtready.graph import Model, Node, Value, dtypes
from trtready.graph.dims import Dim

_CARRIERS = frozenset(
    {"Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"}
    | {"Unsqueeze"}
)
_COMPARISONS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual"})


@dataclass
class Role:
    """`below` holds the sizes of the tables that the input indexes. `length_of` is the size that it counts up to.

    `to_float` says that it is cast to a float, and `subtracted` that another input is taken from it.
    """

    mask: bool = False
    length: bool = False
    below: list[Dim] = field(default_factory=list)
    length_of: Dim | None = None
    to_float: bool = False
    subtracted: bool = False


def roles_of(model: Model) -> dict[str, Role]:
    return {value.name: _role(value) for value in model.graph.inputs}


def _role(value: Value) -> Role:
    name = value.name.lower()
    role = Role(mask="mask" in name, length=bool(re.search(r"len(gth)?s?($|[^a-z])", name)))
    for node, operand in _readers(value):
        position = node.inputs.index(operand)
        table = node[0].shape
        if node.op in ("Gather", "GatherElements", "ScatterElements") and position == 1 and table:
            role.below.append(table[node.attrs.get("axis", 0) % len(table)])
        elif node.op in ("GatherND", "ScatterND") and position == 1 and table and operand.shape:
            depth, start = operand.dims[-1], node.attrs.get("batch_dims", 0)
            role.below += table[start : start + depth] if isinstance(depth, int) else ()
        elif node.op in ("LSTM", "GRU", "RNN") and position == 4 and table:
            role.length, role.length_of = True, table[0]
        elif node.op in _COMPARISONS and (span := node[1 - position].span):
            role.length, role.length_of = True, span[1] + 1
        elif node.op in ("Range", "Loop", "TopK"):
            role.length = True
        elif node.op == "Cast" and node.attrs["to"] in dtypes.FLOATS and value.dtype in dtypes.INTEGERS:
            role.to_float = True
        elif node.op == "Sub" and _is_input(node[1 - position]):
            role.subtracted = True
    return role


def _readers(value: Value) -> Iterator[tuple[Node, Value]]:
    """Every node that reads the input's elements, after they have only been moved about."""
    pending, seen = [value], {value}
    while pending:
        operand = pending.pop()
        for node in operand.consumers():
            if node.fault or not node.outputs:
                continue
            yield node, operand
            carries = (node.op in _CARRIERS and node.inputs[0] is operand) or node.op == "Concat"
            if carries or (node.op == "Where" and node.inputs[0] is not operand):
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def _is_input(value: Value) -> bool:
    while value.node is not None and value.node.op in _CARRIERS:
        value = value.node[0]
    return value.node is None and value.tensor is None
