"""One conversion to a half type: what is known to need float32, and the model for any further choice."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from trtready.graph import Model, Node, Value, dtypes, schemas
from trtready.graph.dtypes import HALVES
from trtready.precision import is_real, layout, masks, needs, reals
from trtready.precision.needs import Format, Reasons
from trtready.precision.ranges import Ranges
from trtready.precision.retype import Converted, retyped
from trtready.rewrite.opsets import opset_to_save
from trtready.target import Target
from trtready.target.cpu_kernels import NO_KERNEL_AFTER_OLDEST


def widened(model: Model, target: Target) -> Model:
    """The model in float32 inside, apart from nodes that only exist in a half type. Its boundary stays."""
    nodes = [node for node in model.graph.walk() if reals(node) or node.subgraphs]
    if not any(value.dtype in HALVES for node in nodes for value in reals(node)):
        return retyped(model, {}, {})
    able = (node for node in nodes if node.subgraphs or needs.can_compute(node, dtypes.FLOAT, schemas.NEWEST, target))
    return retyped(model, dict.fromkeys(able, dtypes.FLOAT), {})


def boundary_types(model: Model, dtype: int | None) -> dict[Value, int]:
    """An input that is only used as a size or a coordinate keeps its type."""
    if dtype is None:
        return {}
    exact = set(needs.coordinates(list(model.graph.walk()))) if dtype in HALVES else set()
    inputs = [
        v for v in model.graph.inputs if not v.consumers() or not all(_is_exact(v, n, exact) for n in v.consumers())
    ]
    return {value: dtype for value in (*inputs, *model.graph.outputs) if is_real(value)}


def _is_exact(value: Value, reader: Node, exact: set[Node]) -> bool:
    return value not in reals(reader) or (reader in exact and (reader.op != "GridSample" or reader[1] is value))


class Conversion:
    """`model` comes from `widened`, and its masks are changed in place. `ranges` is None if nothing was measured."""

    def __init__(
        self, model: Model, dtype: int, ranges: Ranges | None, target: Target, patterns: Sequence[str]
    ) -> None:
        self.model, self._dtype = model, dtype
        half, known = Format.of(dtype), Ranges() if ranges is None else ranges
        masks.spread_fills(model, known, half.limit)
        self.masks = masks.fit_masks(model, known, half.limit, half.floor)
        everything = list(model.graph.walk())
        # A node that is still in a half type has no other.
        nodes = [n for n in everything if reals(n) and (n.op == "Cast" or all(v.dtype not in HALVES for v in reals(n)))]
        oldest = any(node.op in NO_KERNEL_AFTER_OLDEST for node in everything)
        opset = max(model.opsets[""], schemas.OLDEST if oldest else schemas.NEWEST)
        self.unmatched = [pattern for pattern in patterns if not needs.asked_for(everything, pattern)]
        self.groups = layout.patterns(nodes)
        self.needed: Reasons = {}
        self._need((node, f"--keep-fp32 {text} names it") for text in patterns for node in needs.asked_for(nodes, text))
        self._need(needs.by_structure(model, nodes, known, half))
        self._need(needs.by_range(nodes, known, half, ranges is not None))
        lacking = (n for n in nodes if n not in self.needed and not needs.can_compute(n, dtype, opset, target))
        self._need((node, f"there is no {dtypes.name(dtype)} form of it") for node in lacking)
        members = set(nodes)
        self.needed = {node: reason for node, reason in self.needed.items() if node in members}
        self._converted: Converted = {}

    def exclude(self, names: Collection[str], reason: str) -> None:
        self._need((node, reason) for group in self.groups for node in group if node.origin[0] in names)

    def kept(self, more: Reasons) -> Reasons:
        return layout.settled(self.groups, self.needed | more)

    def result(self, kept: Reasons, boundary: Mapping[Value, int]) -> Model:
        types = {node: dtypes.FLOAT if node in kept else self._dtype for group in self.groups for node in group}
        model = retyped(self.model, types, boundary, self._converted)
        model.opsets[""] = opset_to_save(model)
        return model

    def _need(self, reasons: Iterable[tuple[Node, str]]) -> None:
        for node, reason in reasons:
            self.needed.setdefault(node, reason)
