"""What ONNX says about its operators, in a form that is quick to ask."""

from dataclasses import dataclass
from functools import cache

import onnx
from onnx import defs

from trtready.graph import dtypes

OLDEST = 21
"""The prepared model's opset is at least this, so that shapes, folding and rules know one form of each operator."""
NEWEST = 28
"""The newest opset that ONNX Runtime loads."""
LATEST: int = defs.onnx_opset_version()


@dataclass(frozen=True)
class Signature:
    """One operator's schema, as of one opset."""

    schema: defs.OpSchema
    inputs: tuple[str, ...]
    """The type variable of each operand."""
    outputs: tuple[str, ...]
    """The type variable of each result."""
    allowed: dict[str, frozenset[int]]
    """The element types that each variable takes."""
    required_inputs: tuple[int, ...]
    most_inputs: int
    most_outputs: int
    optional_outputs: frozenset[int]
    attributes: dict[str, int]
    required_attributes: tuple[str, ...]
    variadic: bool
    """Whether the last operand may be repeated."""
    mixed: bool
    """Whether the repeats may differ in type."""

    def input_variable(self, index: int) -> str:
        """Return an operand's type variable, or "" for a variadic operand whose members may differ in type."""
        last = len(self.inputs) - 1
        return "" if last < 0 or (index >= last and self.mixed) else self.inputs[min(index, last)]

    def output_variable(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)]


def split(op: str) -> tuple[str, str]:
    """Return an operator's domain and its bare name."""
    domain, _, name = op.rpartition("::")
    return domain, name


@cache
def signature(op: str, version: int = LATEST) -> Signature | None:
    """Return an operator's signature, or None if ONNX does not define it at that opset."""
    domain, name = split(op)
    try:
        schema = defs.get_schema(name, version, domain)
    except (defs.SchemaError, TypeError):
        return None
    options = defs.OpSchema.FormalParameterOption
    inputs, outputs, attributes = schema.inputs, schema.outputs, schema.attributes
    return Signature(
        schema,
        tuple(formal.type_str for formal in inputs),
        tuple(formal.type_str for formal in outputs),
        {
            formal.type_str: frozenset(dtypes.BY_SCHEMA_NAME[t] for t in formal.types if t in dtypes.BY_SCHEMA_NAME)
            for formal in (*inputs, *outputs)
        },
        tuple(i for i, formal in enumerate(inputs) if formal.option != options.Optional and i < schema.min_input),
        schema.max_input,
        schema.max_output,
        frozenset(i for i, formal in enumerate(outputs) if formal.option == options.Optional),
        {key: int(attribute.type) for key, attribute in attributes.items()},  # type: ignore[call-overload]
        tuple(key for key, attribute in attributes.items() if attribute.required),
        bool(inputs) and inputs[-1].option == options.Variadic,
        bool(inputs) and not inputs[-1].is_homogeneous,
    )


def ir_version(opset: int) -> int:
    """Return the oldest IR version that goes with an opset."""
    known = onnx.helper.OP_SET_ID_VERSION_MAP
    return max(4, known.get(("ai.onnx", min(opset, NEWEST)), 4))
