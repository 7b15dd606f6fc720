"""The types that ONNX itself allows for operands. Every node is asked, so the answers are cached."""

from functools import cache

from trtready.graph import Node, dtypes, schemas
from trtready.graph.dtypes import PLAIN
from trtready.target.limit import limit

_INDICES = frozenset({dtypes.INT32, dtypes.INT64})


@limit("", hint="Cast the operands when you export the model.")
def ill_typed(node: Node) -> bool:
    """The operands have types that ONNX does not allow here.

    The driver asks this itself, before it infers the node.
    """
    return _is_ill_typed(node.op, types_of(node))


def types_of(node: Node) -> tuple[int, ...]:
    return tuple([value.dtype if value else 0 for value in node.inputs])


@cache
def _is_ill_typed(op: str, types: tuple[int, ...]) -> bool:
    return bool(mixed_groups(op, types) or needed_casts(op, types))


def mixed_groups(op: str, types: tuple[int, ...]) -> list[list[int]]:
    """The positions of operands that must share a type and do not."""
    found = schemas.signature(op)
    groups: dict[str, list[int]] = {}
    for index, dtype in enumerate(types):
        if found and dtype in PLAIN and len(found.allowed.get(found.input_variable(index), ())) > 1:
            groups.setdefault(found.input_variable(index), []).append(index)
    return [group for group in groups.values() if len({types[index] for index in group}) > 1]


def needed_casts(op: str, types: tuple[int, ...]) -> dict[int, int]:
    """For each operand of a forbidden type, the type to cast it to."""
    found, oldest = schemas.signature(op), schemas.signature(op, schemas.OLDEST)
    casts: dict[int, int] = {}
    for index, dtype in enumerate(types):
        allowed = found.allowed.get(found.input_variable(index)) if found and "::" not in op else None
        if not allowed or dtype not in PLAIN or dtype in allowed:
            continue
        if oldest and dtype in oldest.allowed.get(oldest.input_variable(index), ()):
            continue
        whole = (dtypes.INT64, dtypes.INT32) if dtype not in dtypes.FLOATS or allowed <= _INDICES else ()
        if choice := next((choice for choice in (*whole, dtypes.FLOAT, dtypes.BOOL) if choice in allowed), 0):
            casts[index] = choice
    return {} if "Quantize" in op and op != "DynamicQuantizeLinear" else casts
