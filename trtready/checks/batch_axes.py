"""Find the axes that are called a batch, and the nodes that could treat some of their rows differently."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from trtready.graph import Model, Node, Value, dims, schemas
from trtready.graph.dims import Dim, Symbol
from trtready.graph.load import claim_of
from trtready.rewrite.prepared import Prepared

_BATCH = re.compile(r"((dynamic|num|n)[_ ]?)?batch([_ ]?(size|sz|dim|axis))?|bs?", re.IGNORECASE)
"""A name such as `batch*frames` is no batch: its rows may differ by design."""
_INDEXING = frozenset({"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"})
_PICKING = _INDEXING | {"Slice", "Split"}
_MAY_HIDE_A_PICK = _PICKING | {"Scatter", "If", "Loop", "Scan", "SplitToSequence", "SequenceAt", "SequenceInsert"}


@dataclass(frozen=True)
class Batch:
    """The batch of a model's inputs."""

    name: str
    """What --dim calls it."""
    axes: dict[str, int]
    """Its axis in each input that has it."""
    symbols: list[Symbol]
    """It has none if --dim fixed it."""
    sizes: Collection[Dim]


def batch_of(prepared: Prepared) -> Batch | None:
    """Return the dynamic axis that the file calls a batch, with the axes that must have the same size."""
    model = prepared.model
    called = list(_called_a_batch(model))
    if not called:
        return None
    sizes = {dims.resolve(model.input_dims[name][axis]) for name, axis, _ in called}
    axes = {name: axis for name, axis, _ in called}
    symbols = []
    for name, shape in model.input_dims.items():
        for axis, dim in enumerate(shape):
            symbol = dims.as_symbol(dim)
            if symbol and {dims.resolve(dim), prepared.plan.sizing.follows.get(symbol)} & sizes:
                axes.setdefault(name, axis)
                symbols.append(symbol)
    return Batch(called[0][2], axes, list(dict.fromkeys(symbols)), sizes)


def _called_a_batch(model: Model) -> Iterator[tuple[str, int, str]]:
    """Yield the input, the axis and its name, going by that name, ONNX's denotation, or a `batch` in the metadata."""
    states_a_batch = any(entry.key == "batch" for entry in model.header.metadata_props)
    for index, (name, info) in enumerate(model.declared.items()):
        stated = claim_of(info.type).shape or ()
        for axis, (dim, entry) in enumerate(zip(stated, info.type.tensor_type.shape.dim, strict=False)):
            is_named = _BATCH.fullmatch(entry.dim_param) or entry.denotation == "DATA_BATCH"
            if not isinstance(dim, int) and (is_named or (states_a_batch and index == axis == 0)):
                yield name, axis, entry.dim_param or f"{name}_{axis}"
                break


def has_a_batch(model: Model, output: str, axis: int) -> bool:
    """Whether the file calls this axis of an output a batch."""
    stated = model.declared_outputs[output].type.tensor_type.shape.dim if output in model.declared_outputs else []
    return axis < len(stated) and bool(_BATCH.fullmatch(stated[axis].dim_param))


def node_that_picks_rows(model: Model, batch: Batch) -> Node | None:
    """Return a node that reads or writes chosen places of an axis that may hold the batch."""
    return next((node for node in model.graph.walk() if _picks_rows(node, batch)), None)


def _picks_rows(node: Node, batch: Batch) -> bool:
    if node.op not in _PICKING or node[0].tensor is not None or _is_part_of_a_formula(node):
        return False
    data = node[0]
    if data.shape is None or any(value.shape is None for value in node.outputs):
        return True
    if node.op in ("Slice", "Split"):
        pairs = (pair for value in node.outputs for pair in zip(data.dims, value.dims, strict=False))
        return any(_may_hold(whole, batch) and dims.resolve(whole) != dims.resolve(part) for whole, part in pairs)
    return _are_fixed_places(node[1], batch) and any(_may_hold(dim, batch) for dim in _indexed_sizes(node))


def _is_part_of_a_formula(node: Node) -> bool:
    """Whether a repair wrote the node for a standard operator that treats all rows alike."""
    written_for = node.origin[1]
    return written_for not in _MAY_HIDE_A_PICK and schemas.signature(written_for) is not None


def _are_fixed_places(indices: Value, batch: Batch) -> bool:
    """Places that the data chooses are the model's design, and those that grow with the batch reach all of it."""
    if indices.from_data and not indices.depth:
        return False
    return not any(set(dims.symbols_of(dims.resolve(dim))) & set(batch.symbols) for dim in indices.shape or ())


def _indexed_sizes(node: Node) -> Collection[Dim]:
    shape = node[0].dims
    if not node.op.endswith("ND"):
        return [shape[node.attrs.get("axis", 0)]] if shape else []
    first, count = node.attrs.get("batch_dims", 0), (node[1].shape or [None])[-1]
    return shape[first : first + count] if isinstance(count, int) else shape


def _may_hold(dim: Dim, batch: Batch) -> bool:
    dim = dims.resolve(dim)
    if isinstance(dim, int):
        return any(isinstance(size, int) and dim == size for size in batch.sizes)
    return any(symbol in batch.symbols or symbol.origin not in ("input", "data") for symbol in dims.symbols_of(dim))
