"""Find each attention by its structure: a product, a Softmax and a second product, with whatever lies between."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trtready.graph import Model, Node, Value, dtypes
from trtready.graph.operators import QUANTISERS, READS_ONLY_SHAPES, names

PRODUCTS = names("MatMul Einsum")
RESHAPES = names("Flatten Reshape Squeeze Unsqueeze")
LAYOUTS = RESHAPES | {"Transpose"}
FUSED_ON_SCORES = names(
    "Abs Add Cast Ceil Clip Cos Div Exp Floor Log Max Min Mul Neg Reciprocal Round Sign Sin Sqrt Sub Tan Where"
)
"""What TensorRT's attention kernel can do to the scores."""
_BETWEEN = LAYOUTS | FUSED_ON_SCORES | QUANTISERS | names("Concat Erf LeakyRelu Pad Relu Sigmoid Slice Softplus Tanh")
_MOST_STEPS = 24


class Step(NamedTuple):
    """A node on the way from one product to the other."""

    node: Node
    position: int
    """That of the operand which holds the scores or the probabilities."""

    @property
    def operand(self) -> Value:
        return self.node[self.position]


@dataclass(frozen=True)
class Attention:
    """One attention that is written out in several nodes."""

    first: Node
    before: list[Step]
    """The steps from the first product to the Softmax."""
    softmax: Node
    after: list[Step]
    """The steps from the Softmax to the second product."""
    second: Step

    @property
    def steps(self) -> list[Step]:
        return [*self.before, Step(self.softmax, 0), *self.after]

    @property
    def values(self) -> Value:
        return self.second.node[1 - self.second.position]

    @property
    def operands(self) -> list[Value]:
        """The queries and the keys, in either order, and then the values."""
        return [*self.first, self.values]

    @property
    def is_half(self) -> bool:
        return self.first.output.dtype in dtypes.HALVES and self.first.output.dtype == self.values.dtype

    @property
    def is_quantised(self) -> bool:
        return any(step.node.op in QUANTISERS for step in self.steps) or any(map(is_dequantised, self.operands))

    @property
    def is_shared(self) -> bool:
        """Whether something else needs the scores or the probabilities, which a fused kernel never writes out."""
        tests = {node for step in self.after for node in nan_test(step)}
        return any(
            reader is not step.node and reader not in tests and reader.op not in READS_ONLY_SHAPES
            for step in (*self.steps, self.second)
            for reader in step.operand.consumers()
        )


def attentions_in(model: Model) -> Iterator[Attention]:
    return filter(None, map(attention_ending_in, model.graph.walk()))


def attention_ending_in(second: Node) -> Attention | None:
    if not _multiplies_activations(second):
        return None
    for position in (0, 1):
        if after := _way_back(second[position], lambda node: node.op == "Softmax"):
            softmax, steps = after
            if before := product_behind(softmax[0]):
                return Attention(*before, softmax, steps, Step(second, position))
    return None


def product_behind(scores: Value) -> tuple[Node, list[Step]] | None:
    """Return the product of queries and keys that the scores come from, and the steps from there on."""
    return _way_back(scores, _multiplies_activations)


def nan_test(step: Step) -> list[Node]:
    """Return the nodes with which a Where tests its own operand for NaN, if it passes all other elements on."""
    node, nodes, passes_if_true = step.node, [], step.position == 1
    if node.op != "Where":
        return []
    condition = node[0]
    while negation := condition.made_by("Not"):
        nodes.append(negation)
        condition, passes_if_true = negation[0], not passes_if_true
    test = condition.made_by("Equal" if passes_if_true else "IsNaN")
    if test is None or any(without_casts(value) is not without_casts(step.operand) for value in test):
        return []
    casts = [value.node for value in test if value is not step.operand and value.node]
    return [*nodes, test, *casts]


def without_casts(value: Value) -> Value:
    """Return the value as it was before any casts between floating-point types."""
    while (cast := value.made_by("Cast")) and {value.dtype, cast[0].dtype} <= dtypes.FLOATS:
        value = cast[0]
    return value


def number_in(value: Value) -> float:
    """Return the one element of a constant, or NaN for any other value."""
    return float(value.const.flat[0]) if value.const is not None and value.sizes in ((), (1,)) else math.nan


def is_dequantised(value: Value) -> bool:
    while node := value.made_by(*LAYOUTS):
        value = node[0]
    return value.made_by("DequantizeLinear") is not None


def _multiplies_activations(node: Node) -> bool:
    """Whether the node is a product of two tensors, of which neither is a matrix of weights."""
    if node.op not in PRODUCTS or node.fault or len(node.inputs) != 2 or node.output.shape is None:
        return False
    return all(value.shape is not None and value.rank > (1 if value.from_data else 2) for value in node)


def _way_back(value: Value, is_goal: Callable[[Node], bool]) -> tuple[Node, list[Step]] | None:
    """Return the nearest such node that the value is computed from, and the steps from it in running order."""
    pending: deque[tuple[Value, list[Step]]] = deque([(value, [])])
    seen = {value}
    while pending:
        value, steps = pending.popleft()
        node = value.node
        if node is None or node.fault or value.shape is None:
            continue
        if is_goal(node):
            return node, steps
        if node.op in _BETWEEN and len(steps) < _MOST_STEPS:
            for position, operand in enumerate(node.inputs):
                carries = operand is not None and (operand.dtype in dtypes.FLOATS or node.op in QUANTISERS)
                if operand is not None and carries and operand not in seen:
                    seen.add(operand)
                    pending.append((operand, [Step(node, position), *steps]))
    return None
