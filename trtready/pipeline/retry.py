"""What a failed attempt teaches the next one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from trtready.graph import Model, Node, dtypes
from trtready.graph.nms_plugins import nms_plugin_of
from trtready.outcome import Outcome
from trtready.profiles.plan import ProfilePlan
from trtready.rewrite.prepared import Prepared
from trtready.target.builder_faults import erratic_limits


@dataclass(frozen=True)
class Avoid:
    """All that one attempt hands to the next. Nodes go by their names in the user's model."""

    misread: frozenset[tuple[str, str]] = frozenset()
    """The name and operator of each node that is to be written in other operators."""
    heeded: frozenset[str] = frozenset()
    """The erratic limits that a failed build has shown to matter."""
    keep_float32: frozenset[str] = frozenset()
    unquantised: frozenset[str] = frozenset()
    """The products that the builder did not run in the quantised type."""
    notes: tuple[str, ...] = ()
    """What to tell the user about it."""
    sizes: Sequence[Sequence[Mapping[str, int]]] = ()
    """The profiles that trial runs have narrowed, as in `Narrowing`."""
    speeds_up: bool = True
    """Whether the rewrites for speed may still be used."""

    def narrowed(self, plan: ProfilePlan) -> ProfilePlan:
        """Return the plan with the sizes that trial runs found."""
        if not self.sizes:
            return plan
        symbols = plan.sizing.symbols
        return replace(plan, points=[[{s: end[s.name] for s in symbols} for end in ends] for ends in self.sizes])


def lesson(outcomes: Iterable[Outcome[object]], prepared: Prepared, narrowed: bool, known: Avoid) -> Avoid | None:
    """Return what to avoid as well as `known`, or None if another attempt would be the same.

    `narrowed` says that we chose the model's precision. A suspect then goes back to a wider type first.
    """
    outcomes = list(outcomes)
    if narrowing := next((outcome.narrowing for outcome in outcomes if outcome.narrowing), None):
        return replace(known, sizes=narrowing.sizes, notes=(*known.notes, narrowing.note))
    suspects = [node for outcome in outcomes for node in outcome.suspects]
    following = _from_suspects(outcomes, prepared.model, narrowed, known)
    rules = {speedup.rule for speedup in prepared.speedups}
    has_failed = any(outcome.result in ("blocked", "mismatch") for outcome in outcomes)
    if rules and has_failed and (following is None or any(rules.intersection(node.rules) for node in suspects)):
        note = "TensorRT failed on the model with its rewrites for speed, so they were dropped."
        return replace(known, speeds_up=False, notes=(*known.notes, note))
    return following


def _from_suspects(outcomes: Sequence[Outcome[object]], model: Model, narrowed: bool, known: Avoid) -> Avoid | None:
    suspects = [node for outcome in outcomes for node in outcome.suspects]
    if narrowed and (products := _quantised(model, suspects) - known.unquantised):
        return replace(known, unquantised=known.unquantised | products)
    if narrowed and (halves := _in_half_precision(model, suspects) - known.keep_float32):
        return replace(known, keep_float32=known.keep_float32 | halves)
    if plugins := {(node.origin[0], node.op) for node in suspects if nms_plugin_of(node)} - known.misread:
        note = "This TensorRT refused or misread an NMS plugin, so it was written in standard operators."
        return replace(known, misread=known.misread | plugins, notes=(*known.notes, note))
    refused = (node for outcome in outcomes if outcome.result == "blocked" for node in outcome.suspects)
    if erratic := {entry.name for node in refused for entry in erratic_limits(node)} - known.heeded:
        return replace(known, heeded=known.heeded | erratic)
    wrong = next((o.suspects[0] for o in outcomes if o.result == "mismatch" and o.suspects), None)
    if wrong is None:
        return None
    alike = {
        (node.origin[0], node.op) for node in model.graph.walk() if node.op == wrong.op and node.attrs == wrong.attrs
    }
    if alike <= known.misread:
        return None
    note = f"TensorRT misread {wrong.origin[0]!r} ({wrong.op}), so it was written in other operators."
    return replace(known, misread=known.misread | alike, notes=(*known.notes, note))


def _quantised(model: Model, suspects: Iterable[Node]) -> frozenset[str]:
    """Return the names of the suspects that read a dequantised operand."""
    names = {node.origin[0] for node in suspects}
    named = (node for node in model.graph.walk() if node.origin[0] in names)
    return frozenset(node.origin[0] for node in named if any(value.made_by("DequantizeLinear") for value in node))


def _in_half_precision(model: Model, suspects: Iterable[Node]) -> frozenset[str]:
    """Return the names of the suspects, and of the nodes in their subgraphs, that read a half type."""
    names = {node.origin[0] for node in suspects}
    named = [node for node in model.graph.walk() if node.origin[0] in names]
    inside = [inner for node in named for graph in node.subgraphs for inner in graph.walk()]
    halves = (dtypes.FLOAT16, dtypes.BFLOAT16)
    return frozenset(node.origin[0] for node in named + inside if any(value.dtype in halves for value in node))
