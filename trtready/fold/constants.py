"""Replace a node on constants by its result, within a budget on growth."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtready.errors import BUGS
from trtready.fold import kernels
from trtready.graph import Model, Node, Value, dtypes, is_random, schemas
from trtready.graph.dims import bounds
from trtready.graph.dtypes import Array
from trtready.graph.operators import QUANTISERS
from trtready.graph.tensor import LARGE, Extent, Tensor

MOST_GROWTH = 1 << 20
MOST_TOTAL_GROWTH = 1 << 26
MOST_FORCED = 1 << 30
_DEFERRED_BYTES = 1 << 20
_DEEPEST_RECIPE = 4


@dataclass(frozen=True)
class _Recipe:
    """A large result that is computed only as it is saved, so that only one is in memory at a time."""

    kernel: Callable[..., Any]
    operands: list[Tensor | None]
    dtype: int
    depth: int

    def __call__(self) -> Array:
        return kernels.run_quick(self.kernel, [t.numpy() if t else None for t in self.operands], self.dtype)


class Constants:
    """Constant folding for one model."""

    def __init__(
        self, model: Model, being_replaced: Container[Node], on_bug: Callable[[Node, str, Exception], None]
    ) -> None:
        self.model = model
        self.grown = 0
        """The bytes that folding has added to the model so far."""
        self._being_replaced = being_replaced
        """The nodes that rules are at work on, whose use of a weight no longer counts."""
        self._on_bug = on_bug
        """Is told when one of our own kernels crashes. The node then stays as it is."""

    def from_items(self, node: Node) -> list[Value] | None:
        """Return the outputs as constants if shape inference has worked out all their elements."""
        for value in node.outputs:
            if value.items is None or not value.dtype or not all(type(item) is int for item in value.items):
                return None
        return [
            self.model.constant(np.array(v.items).astype(dtypes.to_numpy(v.dtype)).reshape(v.sizes), v.name)
            for v in node.outputs
        ]

    def evaluate(self, node: Node, force: bool = False) -> list[Value] | None:
        """Return the outputs of a node on constants, or None. `force` lifts the budget, and folds quantisation too."""
        for value in node.inputs:
            if value is not None and value.tensor is None:
                return None
        if node.subgraphs or is_random(node) or (node.op in QUANTISERS and not force):
            return None
        if any(value.container or not value.dtype for value in node.outputs) or not _is_well_typed(node):
            return None
        read = sum(value.tensor.nbytes for value in node if value.tensor)
        written = sum(map(_most_bytes, node.outputs))
        if not (written <= MOST_FORCED if force else self._affords(node, written)):
            return None
        try:
            tensors = self._compute(node, read, written, force)
        except BUGS as error:
            self._on_bug(node, f"the folding of {node.op}", error)
            return None
        if not tensors or any(
            t.dtype == dtypes.STRING and not all(type(x) is str for x in t.numpy().flat) for t in tensors
        ):
            return None
        if any(v.sizes not in (None, t.shape) for v, t in zip(node.outputs, tensors, strict=True)):
            return None
        return [self.model.constant(tensor, value.name) for value, tensor in zip(node.outputs, tensors, strict=True)]

    def _affords(self, node: Node, written: float) -> bool:
        if written <= LARGE:
            return True
        growth = written - sum(v.tensor.nbytes for v in set(node) if v.tensor and self._is_freed(v, node))
        if growth > 0 and (growth > MOST_GROWTH or self.grown + growth > MOST_TOTAL_GROWTH):
            return False
        self.grown += max(int(growth), 0)
        return True

    def _is_freed(self, value: Value, node: Node) -> bool:
        assert value.tensor
        if value.tensor.nbytes < LARGE:
            return False
        return all(reader is node or reader in self._being_replaced for reader in value.consumers())

    def _compute(self, node: Node, read: int, written: float, force: bool) -> list[Tensor] | None:
        output, operands = node.output, [value.tensor if value else None for value in node.inputs]
        kernel = kernels.quick_kernel(node)
        if not kernels.is_defined(node):
            return None
        if kernel is None:
            if read > (MOST_FORCED if force else _DEFERRED_BYTES) or kernels.is_left_to_the_runtimes(node.op):
                return None
            results = kernels.run_reference(node, self.model.opsets)
            return None if results is None else list(map(Tensor.of, results))
        assert output.sizes is not None
        if node.op in kernels.RESHAPES and operands[0] and isinstance(operands[0].source, Extent):
            return [Tensor(output.dtype, output.sizes, operands[0].source)]
        depth = 1 + max((t.source.depth for t in operands if t and isinstance(t.source, _Recipe)), default=0)
        recipe = _Recipe(kernel, operands, output.dtype, depth)
        if written >= _DEFERRED_BYTES and depth <= _DEEPEST_RECIPE and node.op not in ("Gather", "Pow"):
            return [Tensor(output.dtype, output.sizes, recipe)]
        return [Tensor.of(recipe())]


def _most_bytes(value: Value) -> float:
    if value.shape is None:
        return math.inf
    highs = [bounds(dim)[1] for dim in value.shape]
    return 0 if 0 in highs else math.prod(highs) * dtypes.bits(value.dtype) / 8


def _is_well_typed(node: Node) -> bool:
    """Whether the operands that should share a type do. If not, a repair has to settle the type first."""
    found = schemas.signature(node.op)
    if found is None:
        return False
    seen: dict[str, int] = {}
    return all(
        not (variable := found.input_variable(index)) or seen.setdefault(variable, value.dtype) == value.dtype
        for index, value in enumerate(node.inputs)
        if value is not None
    )
