"""One conversion to a half type: what is known to need float32, and the model for any further choice."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from trtready.graph import Model, Node, Value, dtypes, schemas
from trtready.graph.collector import free_recent_copies
from trtready.graph.dtypes import HALVES
from trtready.precision import is_real, layout, masks, needs, reals
from trtready.precision.needs import Format, Reasons
from trtready.precision.ranges import Ranges
from trtready.precision.retype import Converted, retyped
from trtready.rewrite.opsets import opset_to_save
from trtready.target import Target
from trtready.target.cpu_kernels import NO_KERNEL_AFTER_OLDEST


def widened(model: Model, target: Target) -> Model:
    """Return a copy that computes in float32, apart from nodes that exist only in a half type. Its boundary stays."""
    nodes = [node for node in model.graph.walk() if reals(node) or node.subgraphs]
    if not any(value.dtype in HALVES for node in nodes for value in reals(node)):
        return retyped(model, {}, {})
    able = (node for node in nodes if node.subgraphs or needs.can_compute(node, dtypes.FLOAT, schemas.NEWEST, target))
    return retyped(model, dict.fromkeys(able, dtypes.FLOAT), {})


def boundary_types(model: Model, dtype: int | None, names: Collection[str]) -> dict[Value, int]:
    """Return `dtype` for the named inputs and outputs. An input used only as a size or a coordinate is left."""
    if dtype is None:
        return {}
    exact = set(needs.coordinates(list(model.graph.walk()))) if dtype in HALVES else set()

    def keeps_its_type(value: Value) -> bool:
        readers = value.consumers()
        return bool(readers) and all(_is_exact(value, reader, exact) for reader in readers)

    inputs = [value for value in model.graph.inputs if value.name in names and not keeps_its_type(value)]
    outputs = [value for name, value in zip(model.output_names, model.graph.outputs, strict=True) if name in names]
    return {value: dtype for value in (*inputs, *outputs) if is_real(value)}


def _is_exact(value: Value, reader: Node, exact: set[Node]) -> bool:
    return value not in reals(reader) or (reader in exact and (reader.op != "GridSample" or reader[1] is value))


def _has_a_choice(node: Node) -> bool:
    """Whether a node computes with reals and may take either type. One that `widened` left half has no float32 form."""
    values = reals(node)
    return bool(values) and (node.op == "Cast" or all(value.dtype not in HALVES for value in values))


class Conversion:
    """The choice of a type for each node of a model, and the converted model for any such choice.

    `model` comes from `widened`, and its masks are changed in place. `ranges` is None if nothing was measured.
    """

    def __init__(
        self, model: Model, dtype: int, ranges: Ranges | None, target: Target, patterns: Sequence[str]
    ) -> None:
        self.model, self._dtype = model, dtype
        half, known = Format.of(dtype), Ranges() if ranges is None else ranges
        masks.spread_fills(model, known, half.limit)
        self.masks = masks.fit_masks(model, known, half.limit, half.floor)
        everything = list(model.graph.walk())
        nodes = list(filter(_has_a_choice, everything))
        oldest = any(node.op in NO_KERNEL_AFTER_OLDEST for node in everything)
        opset = max(model.opsets[""], schemas.OLDEST if oldest else schemas.NEWEST)
        self.unmatched = [pattern for pattern in patterns if not needs.asked_for(everything, pattern)]
        self.groups = layout.patterns(nodes)
        self.needed: Reasons = {}
        self._need((node, f"--keep-fp32 {text} names it") for text in patterns for node in needs.asked_for(nodes, text))
        self._need(needs.by_structure(model, nodes, known, half))
        by_structure = len(self.needed)
        self._need(needs.by_range(nodes, known, half, ranges is not None))
        self.is_out_of_range = len(self.needed) > by_structure
        """Whether a node needs float32 only because of the ranges."""
        lacking = (n for n in nodes if n not in self.needed and not needs.can_compute(n, dtype, opset, target))
        self._need((node, f"there is no {dtypes.name(dtype)} form of it") for node in lacking)
        members = set(nodes)
        self.needed = {node: reason for node, reason in self.needed.items() if node in members}
        self._converted: Converted = {}

    def exclude(self, names: Collection[str], reason: str) -> None:
        """Keep in float32 whatever stands for the user's nodes of these names."""
        self._need((node, reason) for group in self.groups for node in group if node.origin[0] in names)

    def kept(self, more: Reasons) -> Reasons:
        """Return all nodes to keep in float32, given `more` beside those that are known to need it."""
        return layout.settled(self.groups, self.needed | more)

    def result(self, kept: Reasons, boundary: Mapping[Value, int], only: Collection[str] | None = None) -> Model:
        """Return the model, or what makes some tensors, with the `kept` nodes in float32 and the others in half."""
        free_recent_copies()
        types = {node: dtypes.FLOAT if node in kept else self._dtype for group in self.groups for node in group}
        model = retyped(self.model, types, boundary, self._converted, only)
        model.opsets[""] = opset_to_save(model)
        return model

    def _need(self, reasons: Iterable[tuple[Node, str]]) -> None:
        for node, reason in reasons:
            self.needed.setdefault(node, reason)
