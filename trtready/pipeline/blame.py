"""Turn refusals into blockers in the user's own names. A fault that names no node is found by bisection."""

import bisect
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Never

from trtready.backends.tensorrt.faults import Fault
from trtready.errors import MachineError
from trtready.graph import Model, Node, Value, dims, dtypes, schemas
from trtready.graph.clone import clone
from trtready.graph.save import serialise
from trtready.graph.walk import reads, upstream
from trtready.outcome import Outcome, Repro
from trtready.pipeline.context import Context
from trtready.pipeline.source import STARTER
from trtready.profiles.cost import volume
from trtready.repairs.sizes import unbounded_sizes
from trtready.report.findings import Blocker, Profile, ShapeRange
from trtready.rewrite.findings import blocker_at
from trtready.rewrite.prepared import Prepared
from trtready.target import limits
from trtready.target.boundary import BOUNDARY_TYPES
from trtready.target.builder_faults import ERRATIC, erratic_limits

BISECTION_SECONDS = 180
_MOST_SUSPECTS = 8
_HINT = "repro/ holds the smallest part that shows it. Replace the node with --surgery, or report it."
_UNBOUNDED = re.compile("checkVolume|bound >= 0")
"""The builder's assertions on a size that has no upper bound."""


def may_build_anyway(context: Context, prepared: Prepared) -> bool:
    """Whether the blockers only predict a refusal, on which TensorRT has the last word, and it can be asked."""
    if not (context.options.build and context.options.verify and only_predict_a_refusal(prepared)):
        return False
    try:
        context.workers.machine.result()
    except MachineError:
        return False
    return True


def only_predict_a_refusal(prepared: Prepared) -> bool:
    """Whether nothing is known to be invalid, or to build into something else without a word."""
    nodes = list(prepared.model.graph.walk())
    refused = {node.origin[0] for node in nodes if node.refusals}
    if prepared.foreign_nodes or any(b.node not in refused or b.tensor is not None for b in prepared.blockers):
        return False
    for node in nodes:
        if node.fault or node.declined or any(limits()[name].silent for name in node.refusals or ()):
            return False
        if any(value.shape is None or value.dtype in (dtypes.UNKNOWN, dtypes.DOUBLE) for value in node.outputs):
            return False
    return True


def refused_by_tables(prepared: Prepared) -> Outcome[None]:
    """Return the outcome of the repair stage for a model with blockers."""
    foreign = {node.origin[0]: node for node in prepared.foreign_nodes}
    blockers = [_with_starter(blocker, foreign.get(blocker.node)) for blocker in prepared.blockers]
    at_fault = (node for node in prepared.model.graph.walk() if node.refusals or node.fault)
    first = [node for node in at_fault if node.origin[0] == blockers[0].node][:1]
    repro = _repro(prepared, prepared.plan.profiles(), first)
    return Outcome("blocked", blockers[0].reason, blockers=blockers, repro=repro, seconds=prepared.seconds["repair"])


def _with_starter(blocker: Blocker, foreign: Node | None) -> Blocker:
    if foreign is None:
        return blocker
    return replace(blocker, script=STARTER.format(op=schemas.split(foreign.op)[1], name=foreign.origin[0]))


def blame(
    context: Context, prepared: Prepared, profiles: Sequence[Profile], faults: Sequence[Fault], seconds: float
) -> Outcome[Never]:
    """Return the outcome of a build that TensorRT refused."""
    nodes = {node.name: node for node in prepared.model.graph.walk()}
    blockers: dict[tuple[str, str], Blocker] = {}
    blamed: list[Node] = []
    shown: list[Node] = []
    for fault in faults:
        if general := _about_the_whole_model(prepared, fault):
            return Outcome("blocked", general[0].reason, blockers=general, seconds=seconds)
        reason = _reason(fault)
        suspects = [nodes[name] for name in fault.nodes if name in nodes][:_MOST_SUSPECTS]
        suspects = suspects or _usual_suspects(prepared, fault)
        if not suspects and not blockers and prepared.model.graph.nodes:
            shown = isolate(context, prepared, profiles, fault)
            suspects = shown[-_MOST_SUSPECTS:][::-1]
            if len(shown) > 1:
                reason += f" (The message names no node. These are the last of {len(shown)} that still fail together.)"
        shown = shown or suspects[:1]
        blamed += suspects
        for blocker in [blocker_at(node, reason, _HINT) for node in suspects] or [Blocker("", "", reason, _HINT)]:
            blockers.setdefault((blocker.node, reason), replace(blocker, tensor=next(iter(fault.tensors), None)))
    found = list(blockers.values())
    repro = _repro(prepared, profiles, shown)
    return Outcome("blocked", found[0].reason, blockers=found, repro=repro, suspects=blamed, seconds=seconds)


def _usual_suspects(prepared: Prepared, fault: Fault) -> list[Node]:
    """Return the nodes that break an erratic limit whose message this is, which saves a search."""
    named = {entry for entry, word in ERRATIC.items() if word in fault.message}
    nodes = prepared.model.graph.nodes if named else ()
    return [node for node in nodes if named.intersection(erratic_limits(node))][:_MOST_SUSPECTS]


def _reason(fault: Fault) -> str:
    if fault.stage in ("crash", "timeout"):
        return fault.message
    return f"TensorRT's {'parser' if fault.stage == 'parse' else 'builder'} refuses it: {fault.message}"


def _about_the_whole_model(prepared: Prepared, fault: Fault) -> list[Blocker]:
    """Return the blockers for a fault that an option cures, and that is not worth a search."""
    if fault.stage == "timeout":
        return [Blocker("", "", _reason(fault), "Allow more time with --timeout, or narrow the profile.")]
    if not _UNBOUNDED.search(fault.message):
        return []
    reason = "The builder needs a bound for this size, which is computed from data, and the graph gives none."
    hint = "Give one with --size-limit N. A run that passes it gives NaN, or fails."
    return [at_port(size.name, size.node, reason, hint) for size in unbounded_sizes(prepared.model)]


def at_port(name: str, node: Node | None, reason: str, hint: str) -> Blocker:
    """Return a blocker for a tensor, shown at the node that makes or reads it."""
    blocker = blocker_at(node, reason, hint) if node and node.outputs else Blocker(name, "", reason, hint)
    return replace(blocker, tensor=name)


def isolate(context: Context, prepared: Prepared, profiles: Sequence[Profile], fault: Fault) -> list[Node]:
    """Return the fewest nodes that fail in the same way. The graph is cut from its end, then from its start."""
    deadline = time.monotonic() + min(BISECTION_SECONDS, context.options.timeout or BISECTION_SECONDS)

    def fails(nodes: Sequence[Node]) -> bool:
        if time.monotonic() > deadline:
            return False
        context.listener(f"Looking for the nodes at fault, among {len(nodes)}", None)
        part = _part_of(prepared, nodes)
        ranges = None if fault.stage == "parse" else _profiles_of(prepared, part, profiles)
        return any(_gist(other) == _gist(fault) for other in build_part(context, part, ranges))

    nodes = prepared.model.graph.nodes
    if len(nodes) > 1:
        nodes = nodes[: 1 + bisect.bisect_left(range(1, len(nodes)), True, key=lambda count: fails(nodes[:count]))]
        needed = upstream(nodes[-1].outputs)
        if len(needed) < len(nodes) and fails(line := [node for node in nodes if node in needed]):
            nodes = line
        nodes = nodes[bisect.bisect_left(range(1, len(nodes)), True, key=lambda start: not fails(nodes[start:])) :]
    return nodes


def build_part(
    context: Context, part: Model, profiles: Sequence[Profile] | None, engine: Path | None = None
) -> list[Fault]:
    """Build a part of the model, or without `profiles` only parse it, and return TensorRT's complaints."""
    serialised = serialise(part, context.scratch, annotate=True)
    if not serialised.folder.is_relative_to(context.staging):
        return [Fault("parse", "tracing it takes new engines: run `trtready prepare` on this machine")]
    path = serialised.folder / "part.onnx"
    path.write_bytes(serialised.content)
    builder = context.workers.builder
    faults = builder.parse(path).faults
    return faults if faults or profiles is None else builder.build(list(profiles), engine).faults


def _gist(fault: Fault) -> str:
    """Return a message without its numbers and names, which change as the graph is cut."""
    return " ".join(word for word in fault.message.split() if re.fullmatch(r"[A-Za-z]+[.,:]?", word))[:80]


def _repro(prepared: Prepared, profiles: Sequence[Profile], nodes: Sequence[Node]) -> Repro | None:
    """A node inside a subgraph is shown with the whole of its outermost owner."""
    wanted = set(nodes)
    owners = [
        node
        for node in prepared.model.graph.nodes
        if node in wanted or any(not wanted.isdisjoint(graph.walk()) for graph in node.subgraphs)
    ]
    if not owners:
        return None
    part = _part_of(prepared, owners)
    return Repro(part, "trtexec", _profiles_of(prepared, part, profiles))


def _part_of(prepared: Prepared, nodes: Sequence[Node]) -> Model:
    """Return these nodes of the main graph as a model. What they read from the others becomes its inputs."""
    inside = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in reads(node))
    ends = [value.name for node in nodes for value in node.outputs if value not in read and _can_cross(value)]
    starts = {value.name for value in read if value.node not in inside and _can_cross(value) and value.items is None}
    part = clone(prepared.model, ends or [nodes[-1].output.name], starts).model
    part.input_dims = {}
    return part


def _profiles_of(prepared: Prepared, part: Model, given: Sequence[Profile]) -> list[Profile]:
    """Return the first profile, carried over to the part's inputs."""
    profile: Profile = dict(given[0]) if given else {}
    points = prepared.plan.points
    for value in part.graph.inputs:
        if value.name not in profile and value.shape and value.sizes is None and points:
            low, best, high = ([volume((dims.resolve(dim),), point) for dim in value.dims] for point in points[0])
            profile[value.name] = ShapeRange(low, best, high)
    names = {value.name for value in part.graph.inputs}
    return [{name: ranges for name, ranges in profile.items() if name in names}]


def _can_cross(value: Value) -> bool:
    """Whether the tensor can be an engine's input or output."""
    return value.dtype in BOUNDARY_TYPES - {dtypes.INT8} and value.shape is not None and not value.container
