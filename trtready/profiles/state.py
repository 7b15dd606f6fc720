"""Recognise a model's state: the inputs that take what its outputs gave one step earlier."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from trtready.graph import Model, Node, Value, dims, dtypes
from trtready.graph.load import claim_of

_PASSING = ("Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_CARRIED = {
    "Attention": ((4, 1), (5, 2)),
    "GRU": ((5, 1),),
    "LSTM": ((5, 1), (6, 2)),
    "RNN": ((5, 1),),
    "com.microsoft::GroupQueryAttention": ((3, 1), (4, 2)),
    "com.microsoft::MultiHeadAttention": ((6, 1), (7, 2)),
}
"""By operator, the positions of each operand that holds a state, and of the result that holds the next."""

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")
_STEP_WORDS = frozenset(
    {"in", "input", "n", "new", "next", "old", "out", "output", "past", "present", "prev", "updated"}
)
_STATE_WORDS = frozenset({"c", "cache", "caches", "cell", "h", "hidden", "memory", "past", "state", "states"})
"""Guesses from names: the words that tell a state's two ends apart, and those that suggest a state at all."""


@dataclass(frozen=True)
class State:
    input: str
    output: str
    axis: int | None
    """The axis along which a cache grows. None for a recurrent state, or a cache that keeps its size."""


def states_of(model: Model) -> list[State]:
    """Pair inputs with outputs, by the operators between them, and else by name. Shapes need not be inferred yet."""
    inputs = {value: None for value in model.graph.inputs if value.dtype in dtypes.FLOATS and not value.container}
    outputs = dict(zip(model.output_names, model.graph.outputs, strict=True))
    pairs: dict[str, str] = {}
    for name, value in outputs.items():
        source = next((source for source in _carried_from(value) if source in inputs), None)
        if source and source.name not in pairs and _fit(model, source, name, value):
            pairs[source.name] = name
    unpaired = {_stem(name): name for name in outputs if name not in pairs.values()}
    for value in inputs:
        name = unpaired.get(_stem(value.name), value.name)
        is_candidate = value.name not in pairs and name != value.name and _suggests_state(value.name)
        if is_candidate and _fit(model, value, name, outputs[name]):
            pairs[value.name] = unpaired.pop(_stem(value.name))
    paired = [(value, pairs[value.name]) for value in inputs if value.name in pairs]
    return [State(value.name, name, _growing_axis(model, value, name, outputs[name])) for value, name in paired]


def _behind(value: Value) -> Value:
    while value.node is not None and value.node.op in _PASSING and value.node.optional(0):
        value = value.node[0]
    return value


def _carried_from(output: Value) -> Iterator[Value]:
    """Yield what the output is the next value of: a layer's first state, or a Concat's head that the graph reads on."""
    value = _behind(output)
    node = value.node
    if node is None:
        return
    for operand, result in _CARRIED.get(node.op, ()):
        if node.outputs.index(value) == result and (first := node.optional(operand)):
            yield _behind(first)
    if node.op == "Concat" and len(node.inputs) == 2 and _extends_a_cache(node):
        yield _behind(node[0])


def _extends_a_cache(concat: Node) -> bool:
    return concat[1].node is not None and any(reader.outputs for reader in concat.output.consumers())


def _stem(name: str) -> tuple[str, ...]:
    """Return the words that a state's input and output have in common, as ("0", "key") for past_key_values.0.key."""
    words = [word.lower() for word in _WORDS.findall(name.replace("key_values", ""))]
    stem = tuple(word for word in words if word not in _STEP_WORDS)
    is_first_or_last = (len(stem) == 1 and re.fullmatch("[hc]n", stem[0])) or stem in (("h", "0"), ("c", "0"))
    return (stem[0][0],) if is_first_or_last else stem


def _suggests_state(name: str) -> bool:
    return not _STATE_WORDS.isdisjoint(word.lower() for word in _WORDS.findall(name))


_Stated = tuple[int | str | None, ...] | None


def _stated(model: Model, value: Value, name: str) -> tuple[_Stated, _Stated]:
    """Return the shapes that the file states for an input and an output."""
    infos = model.declared.get(value.name), model.declared_outputs.get(name)
    before, after = (info and claim_of(info.type).shape for info in infos)
    return before, after


def _fit(model: Model, value: Value, name: str, output: Value) -> bool:
    """Whether the output could be fed to the input."""
    before, after = _stated(model, value, name)
    for shape in (after, output.shape):
        if before is None or shape is None:
            continue
        sizes = zip(before, shape, strict=False)
        if len(before) != len(shape) or any(type(a) is int and type(b) is int and a != b for a, b in sizes):
            return False
    return output.dtype in dtypes.FLOATS | {dtypes.UNKNOWN}


def _growing_axis(model: Model, value: Value, name: str, output: Value) -> int | None:
    before, after = _stated(model, value, name)
    if before is None:
        return None
    dynamic = [axis for axis, size in enumerate(before) if not isinstance(size, int)]
    maker = output.node
    if maker is not None and maker.op == "Concat" and maker[0] is value:
        axis = int(maker.attrs.get("axis", 0)) % len(before)
        return axis if axis in dynamic else None
    if maker is not None and maker.op in _CARRIED and len(before) == 4:
        return 2 if 2 in dynamic else None
    if value.shape and output.shape:
        longer = (
            axis
            for axis in dynamic
            if not dims.from_data(output.dims[axis]) and _adds_to(output.dims[axis], value.dims[axis])
        )
        if (first := next(longer, None)) is not None:
            return first
    renamed = [
        axis
        for axis in dynamic
        if axis and after and None not in (before[axis], after[axis]) and before[axis] != after[axis]
    ]
    is_cache = "past" in value.name.lower() or "cache" in value.name.lower()
    return renamed[0] if is_cache and len(renamed) == 1 else None


def _adds_to(after: dims.Dim, before: dims.Dim) -> bool:
    """Whether `after` is `before` and something more."""
    after, before = dims.resolve(after), dims.resolve(before)
    symbol = dims.as_symbol(before)
    return symbol is not None and after != before and symbol in dims.symbols_of(after) and dims.at_least(after, before)
