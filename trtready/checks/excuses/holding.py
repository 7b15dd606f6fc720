"""Compare a model in stretches, with chosen tensors held at the reference's values.

Each held tensor is compared, and the thresholds that read it then get the reference's value, or else all its readers
do. So a rounding error that tips a threshold, or that the model amplifies, goes no further, while every node is still
compared. It takes a subject that gives the same values when it is cut, as one on the CPU does and an engine does not.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtready.checks import tolerance as limits
from trtready.checks.compare import compare_all, is_float
from trtready.checks.excuses.held_model import HELD, Amount, Holds, held_model, name_inside
from trtready.checks.excuses.noise import Noise
from trtready.checks.excuses.pair import Assessment, Pair
from trtready.checks.runnable import Runnable
from trtready.checks.tolerance import Tolerance
from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.operators import MOVERS, names
from trtready.graph.walk import reach, reads
from trtready.inputs import Arrays

_BYTES_AT_ONCE = 1 << 28
_ROUNDED_TYPES = (dtypes.FLOAT, dtypes.FLOAT16)
"""Only these are held. An error in float64 is a repair's narrowing, and never the model's own rounding."""

_QUANTISES_RESULT = names(
    "QLinearConv QLinearMatMul QuantizeLinear com.microsoft::QGemm com.microsoft::QLinearAdd com.microsoft::QLinearMul "
    "com.microsoft::QLinearAveragePool com.microsoft::QLinearConcat com.microsoft::QLinearGlobalAveragePool "
    "com.microsoft::QLinearLeakyRelu com.microsoft::QLinearSigmoid com.microsoft::QLinearSoftmax "
    "com.microsoft::QuantizeLinear"
)
_DECIDES = _QUANTISES_RESULT | names(
    "ArgMax ArgMin Ceil DynamicQuantizeLinear Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual Mod "
    "NonMaxSuppression NonZero Round Sign TopK com.microsoft::DynamicQuantizeMatMul"
)
_GIVES_AMOUNTS = names("Ceil Floor Mod Round")


def decides(node: Node) -> bool:
    """Whether the least change of an operand can make the node's result jump."""
    if node.op == "Cast":
        return node.attrs.get("to") not in dtypes.FLOATS and node[0].dtype in dtypes.FLOATS
    if node.op in _DECIDES:
        return node.op in _QUANTISES_RESULT or any(value.dtype in dtypes.FLOATS for value in node)
    return any(decides(inner) for graph in node.subgraphs for inner in graph.nodes)


@dataclass(frozen=True)
class Stretch:
    """Where a comparison in stretches failed."""

    tensor: str
    held: Arrays
    """The values that the subject was given for the tensors before it."""


def at_decisions(pair: Pair, tolerance: Tolerance) -> Holds:
    """Hold what feeds each threshold, sort or rounding, and what each quantised operator gives."""
    shared = _shared(pair)
    nodes = [node for node in pair.typed.model.graph.nodes if decides(node)]
    operands = [value for node in nodes for value in reads(node)]
    before = _nearest(operands, shared, _is_rounded, lambda value: reads(value.node) if value.node else [])
    results = [node.output for node in nodes if node.op in _QUANTISES_RESULT]
    after = _nearest(results, shared, lambda _: True, _same_steps)
    margin = limits.BEFORE_A_DECISION if tolerance.arithmetic == "float32" else 1.0
    jumping = (value for node in nodes for value in node.outputs[node.op == "TopK" :])  # Sorted values do not jump.
    return Holds(
        [name for name in shared if name in before or name in after],
        for_all=after,
        quantised=after,
        margin=margin,
        shared=shared,
        decided=_nearest(jumping, shared, lambda _: True, _computed_from),
        amounts={node.output.name: _amount(node) for node in nodes if node.op in _GIVES_AMOUNTS},
    )


def _amount(node: Node) -> Amount:
    return Amount(node.op, [value.tensor.numpy() if value.tensor else value.name for value in node])


def hides_errors(pair: Pair, holds: Holds, output: str) -> bool:
    """Whether the output's numbers come through a loop or branch that decides, and so gets only held operands."""
    nodes = reach([pair.typed.tensors[output].node], lambda node: (v.node for v in reads(node) if _is_rounded(v)))
    return any(node.subgraphs and decides(node) and any(v.name in holds.names for v in reads(node)) for node in nodes)


def at_every_tensor(pair: Pair, tolerance: Tolerance) -> Holds:
    decisions, tensors = at_decisions(pair, tolerance), pair.typed.tensors
    chosen = [name for name in decisions.shared if _is_rounded(tensors[name]) or name in decisions.quantised]
    return Holds(chosen, set(chosen), quantised=decisions.quantised, shared=decisions.shared)


def _shared(pair: Pair) -> dict[str, None]:
    """Return the computed tensors that all three models have and can hand back, in the subject's order."""
    sides = (pair.subject.tensors, pair.reference.tensors, pair.typed.tensors)
    computed = (name for name in sides[0] if all(name in side and side[name].node for side in sides))
    return dict.fromkeys(name for name in computed if pair.bytes_of(name) is not None)


def _is_rounded(value: Value) -> bool:
    return value.dtype in _ROUNDED_TYPES and value.from_data


def _computed_from(value: Value) -> list[Value]:
    return [result for node in value.consumers() for result in node.outputs]


def _same_steps(value: Value) -> list[Value]:
    """Return the results that hold the same quantisation steps as this value."""
    readers = [node for node in value.consumers() if node.inputs[0] is value]
    return [node.output for node in readers if node.op in MOVERS or node.op.endswith("DequantizeLinear")]


def _nearest(
    start: Iterable[Value],
    shared: Collection[str],
    admits: Callable[[Value], bool],
    step: Callable[[Value], list[Value]],
) -> set[str]:
    """Return the first shared tensors on the way from `start`."""
    pending, seen, found = list(start), set(), set()
    while pending:
        value = pending.pop()
        if value in seen or not admits(value):
            continue
        seen.add(value)
        if value.name in shared:
            found.add(value.name)
        else:
            pending += step(value)
    return found


@dataclass(frozen=True)
class Piece:
    """As many held tensors and outputs as fit in memory at once, with the reference's values."""

    want: Arrays
    given: Arrays
    """The held tensors from which they are computed."""
    feed: Arrays
    tolerances: dict[str, Tolerance]
    holds: Holds

    def holding(self, model: Runnable) -> Runnable:
        part = held_model(model, list(self.want), self.holds)
        for value in part.graph.inputs:
            if (name := value.name.removeprefix(HELD)) in self.given:
                claim = part.claims.get(name)
                value.dtype = value.dtype or (claim and claim.dtype) or dtypes.from_numpy(self.given[name].dtype)
                value.shape = self.given[name].shape if value.shape is None else value.shape
        return model.variant(part)

    def assess(self, got: Arrays) -> Assessment:
        errors = (compare_all(got, {name: array}, self.tolerances[name]) for name, array in self.want.items())
        found = Assessment([error for some in errors for error in some])
        for name in found.wrong:
            if name in self.holds.quantised and _is_a_step_away(got[name], self.want[name]):
                found.excuse(name, "")
        return found


def pieces(pair: Pair, holds: Holds, outputs: Sequence[str], tolerance: Tolerance) -> Iterator[Piece]:
    """Yield the held tensors that the outputs depend on, and then the outputs."""
    inner = replace(tolerance, rtol={}, atol={}, margin=tolerance.margin * holds.margin)
    needed = _upstream_names(pair.subject, outputs)
    reached = [name for name in holds.names if name_inside(pair.subject, name, holds) in needed]
    holds = replace(holds, names=reached)
    held = dict.fromkeys(holds.names)
    for targets in _in_pieces(pair, list(dict.fromkeys([*held, *outputs]))):
        read = {v.name for side in (pair.subject, pair.typed) for v in held_model(side, targets, holds).graph.inputs}
        frontier = [name for name in held if HELD + name in read]
        values = pair.reference.probe(dict.fromkeys([*targets, *frontier]), pair.feed.arrays)
        given = {name: values[name] for name in frontier}
        feed = pair.feed.arrays | {HELD + name: array for name, array in given.items()}
        tolerances = {name: tolerance if name in outputs and name not in held else inner for name in targets}
        yield Piece({name: values[name] for name in targets}, given, feed, tolerances, holds)


def first_wrong_stretch(
    pair: Pair, holds: Holds, outputs: Sequence[str], tolerance: Tolerance, allows_noise: bool
) -> Stretch | None:
    """Return None if the held tensors and then the outputs all agree."""
    for piece in pieces(pair, holds, outputs, tolerance):
        got = piece.holding(pair.subject).run(piece.feed | pair.own_state)
        found = piece.assess(got)
        if found.wrong and allows_noise:
            noise = Noise(piece.holding(pair.typed), piece.feed, tolerance.arithmetic)
            _allow_noise(found, noise, got, piece.want, piece.tolerances)
        for name, array in piece.want.items():  # A held output answers to the user's tolerance too.
            if name in outputs and name in holds.names and tolerance.is_given(name):
                found.errors += compare_all(got, {name: array}, tolerance)
        if found.wrong:
            first = found.wrong[0]
            return Stretch(first, {name: array for name, array in piece.given.items() if name != first})
    return None


def agrees_up_to_rounding(pair: Pair, holds: Holds, outputs: Sequence[str], tolerance: Tolerance) -> bool:
    """Whether the held tensors differ by rounding alone, and the outputs agree once every reader gets them."""
    whole = replace(holds, for_all=set(holds.names), margin=limits.ROUNDING_ALONE)
    return first_wrong_stretch(pair, whole, outputs, tolerance, allows_noise=True) is None


def _allow_noise(found: Assessment, noise: Noise, got: Arrays, want: Arrays, tolerances: dict[str, Tolerance]) -> None:
    for runs in noise.runs():
        for name in found.wrong:
            if tolerances[name].is_given(name) or noise.is_unstable(name, runs):
                continue
            if noise.explains(name, got[name], want[name], tolerances[name], runs):
                found.excuse(name, "")
        if not found.wrong or not all(noise.may_explain(name, got[name], want[name], runs) for name in found.wrong):
            return


def _upstream_names(model: Runnable, outputs: Iterable[str]) -> set[str]:
    nodes = reach((model.tensors[name].node for name in outputs), lambda node: (v.node for v in reads(node)))
    return {value.name for node in nodes for value in node.outputs}


def _in_pieces(pair: Pair, tensors: Sequence[str]) -> Iterator[list[str]]:
    piece: list[str] = []
    size = 0
    for name in tensors:
        size += pair.bytes_of(name) or 0
        piece.append(name)
        if size > _BYTES_AT_ONCE:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


def _is_a_step_away(got: Array, want: Array) -> bool:
    """Whether a few elements lie one quantisation step from the reference's, as near ties do."""
    levels = np.unique(want.astype(np.float64))
    if got.shape != want.shape or len(levels) < 2:
        return False
    step = np.diff(levels).min() if is_float(want) else 1
    steps = np.abs(got.astype(np.float64) - want) / step
    moved = np.count_nonzero(steps > limits.WHOLE_BOUND)
    return bool(steps.max() < 1 + limits.WHOLE_BOUND and moved <= max(limits.STEP_SHARE * want.size, 1))
