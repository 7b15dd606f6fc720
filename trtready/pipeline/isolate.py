"""Find the smallest part of the graph on which TensorRT fails in the same way, for faults that name no node."""

import bisect
import re
import time
from collections.abc import Sequence

from trtready.backends.tensorrt.faults import Fault
from trtready.graph import Model, Node, Value, dims, dtypes
from trtready.graph.clone import clone
from trtready.graph.save import serialise
from trtready.graph.walk import reads, upstream
from trtready.pipeline.graph_stage import Work
from trtready.pipeline.job import Job
from trtready.profiles.cost import volume
from trtready.report.findings import Profile, ShapeRange
from trtready.target.boundary import BOUNDARY_TYPES

SECONDS = 180


def part_of(work: Work, nodes: Sequence[Node]) -> Model:
    """These nodes of the main graph as a model. What they read from the others becomes its inputs."""
    inside = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in reads(node))
    ends = [value.name for node in nodes for value in node.outputs if value not in read and _can_cross(value)]
    starts = {value.name for value in read if value.node not in inside and _can_cross(value) and value.items is None}
    part = clone(work.model, ends or [nodes[-1].output.name], starts).model
    part.input_dims = {}
    return part


def profiles_of(work: Work, part: Model, given: Sequence[Profile]) -> list[Profile]:
    """The first profile, carried over to the part's inputs."""
    profile: Profile = dict(given[0]) if given else {}
    for value in part.graph.inputs:
        if value.name not in profile and value.shape and value.sizes is None and work.plan.points:
            low, best, high = ([volume((dims.resolve(d),), at) for d in value.dims] for at in work.plan.points[0])
            profile[value.name] = ShapeRange(low, best, high)
    names = {value.name for value in part.graph.inputs}
    return [{name: ranges for name, ranges in profile.items() if name in names}]


def _can_cross(value: Value) -> bool:
    return value.dtype in BOUNDARY_TYPES - {dtypes.INT8} and value.shape is not None and not value.container


def isolate(job: Job, work: Work, fault: Fault) -> list[Node]:
    """Shorten the graph from the end, then from the start, for as long as the time allows."""
    deadline = time.monotonic() + min(SECONDS, job.options.timeout or SECONDS)
    builder = job.workers.builder

    def fails(nodes: Sequence[Node]) -> bool:
        if time.monotonic() > deadline:
            return False
        job.listener(f"Looking for the nodes at fault, among {len(nodes)}", None)
        part = part_of(work, nodes)
        source = serialise(part, job.scratch, annotate=True)
        path = source.folder / "part.onnx"
        path.write_bytes(source.content)
        faults = builder.parse(path).faults
        if not faults and fault.stage != "parse":
            faults = builder.build(profiles_of(work, part, job.report.profiles)).faults
        return any(_gist(other) == _gist(fault) for other in faults)

    nodes = work.model.graph.nodes
    if len(nodes) > 1:
        nodes = nodes[: 1 + bisect.bisect_left(range(1, len(nodes)), True, key=lambda count: fails(nodes[:count]))]
        needed = upstream(nodes[-1].outputs)
        if len(needed) < len(nodes) and fails(line := [node for node in nodes if node in needed]):
            nodes = line
        nodes = nodes[bisect.bisect_left(range(1, len(nodes)), True, key=lambda start: not fails(nodes[start:])) :]
    return nodes


def _gist(fault: Fault) -> str:
    """A message without its numbers and names, which change as the graph is cut."""
    return " ".join(word for word in fault.message.split() if re.fullmatch(r"[A-Za-z]+[.,:]?", word))[:80]
