"""Attention masks. Their fill, such as -3.4e38, only has to be far below every score, so it can be made to fit."""

import numpy as np

from trtready.graph import Model, Node, Value, dtypes
from trtready.precision.ranges import Range, Ranges
from trtready.target.limit import names
from trtready.target.types import MOVERS

_CARRIERS = MOVERS | names("Add Cast Max Min Mul Where")
_APPLIERS = {"Add": (0, 1), "Max": (0, 1), "Where": (1, 2)}
_MOST_MASKS = 4
_SCORE_ROOM = 16


def spread_fills(model: Model, ranges: Ranges, limit: float) -> None:
    """A tensor that can hold a fill value gets it into its range, even if the inputs happened to mask nothing."""
    fills: dict[Value, float] = {}
    for node in model.graph.walk():
        if node.op == "ConstantOfShape" and "value" in node.attrs:
            held = [float(node.attrs["value"].numpy().flat[0])]
        elif node.op in _CARRIERS and node.output.dtype == node[-1 if node.op == "Where" else 0].dtype:
            same = [value for value in node if value.dtype == node.output.dtype]
            held = [span.low if value.tensor and (span := ranges.of(value)) else fills.get(value, 0) for value in same]
        else:
            continue
        if -np.inf < (fill := min(held)) < -limit and node.output.dtype == dtypes.FLOAT:
            for value in node.outputs:
                span = ranges.of(value) or Range(0, 0)
                fills[value], ranges[value] = fill, Range(min(span.low, fill), span.high)


def fit_masks(model: Model, ranges: Ranges, limit: float, floor: float) -> int:
    """Raise each mask that is applied just before a Softmax to `floor`, and return how many there were.

    The masked scores then get the range of the bare ones, since nothing can push them out of the type.
    A fill that is added swallows its score, so that a row that is all masked is uniform. One more Max keeps that so.
    """
    raised: dict[tuple[Value, int], Value] = {}
    for graph in model.graph.graphs():
        before: dict[Node, list[Node]] = {}
        for softmax in (node for node in graph.nodes if node.op == "Softmax"):
            found = _chain(softmax[0], ranges, limit, set(graph.nodes) if graph is not model.graph else None)
            if found is None:
                continue
            scores, steps = found
            sites = [(node, index) for node, index in steps if index is not None]
            if not 0 < len(sites) <= _MOST_MASKS or scores.top * _SCORE_ROOM * len(sites) > -floor:
                continue
            absorbs = any(node.op == "Add" and (span := ranges.of(node[i])) and span.low < floor for node, i in sites)
            for node, index in sites:
                mask, key = node[index], (node[index], len(sites))
                if key not in raised or (graph is not model.graph and not mask.tensor):
                    raised[key] = _raise(model, mask, floor / len(sites), before.setdefault(node, []))
                    ranges[raised[key]] = Range(-1, 1)
                node.set_input(index, raised[key])
            if absorbs:
                softmax.set_input(0, _raise(model, softmax[0], floor / len(sites) / 2, before.setdefault(softmax, [])))
            bare = Range(-max(scores.top, 1), max(scores.top, 1))
            ranges.update(dict.fromkeys([softmax[0], *(node.output for node, _ in steps)], bare))
        graph.nodes = [made for node in graph.nodes for made in (*before.get(node, ()), node)]
    return len(raised)


def _chain(
    value: Value, ranges: Ranges, limit: float, own: set[Node] | None, depth: int = 12
) -> tuple[Range, list[tuple[Node, int | None]]] | None:
    """The range of the bare scores behind this value, and the nodes on the way, each with the place of its mask."""
    span, node = ranges.of(value), value.node
    if span is None or span.high > limit or value.tensor:
        return None
    if span.top <= limit:
        return span, []
    if node is None or not depth or len(value.consumers()) > 1 or (own is not None and node not in own):
        return None
    if node.op in ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"):
        found = _chain(node[0], ranges, limit, own, depth - 1)
        return found and (found[0], [*found[1], (node, None)])
    places = _APPLIERS.get(node.op, ()) if len(node.inputs) <= 3 - (node.op != "Where") else ()
    for at, other in zip(places, reversed(places), strict=True):
        mask = ranges.of(node[other])
        if mask and (found := _chain(node[at], ranges, limit, own, depth - 1)):
            bare = mask.high if mask.top > limit else mask.top
            return Range(0, found[0].top + bare), [*found[1], (node, other if mask.top > limit else None)]
    return None


def _raise(model: Model, mask: Value, floor: float, nodes: list[Node]) -> Value:
    if (content := mask.const) is not None:
        return model.constant(np.asarray(np.maximum(content, np.float32(floor))), mask.name)
    node = Node("Max", [mask, model.constant(np.array(floor, np.float32))])
    node.origin, node.dirty = (mask.node.origin if mask.node else (mask.name, "Max")), False
    node.output.dtype, node.output.shape, node.output.from_data = mask.dtype, mask.shape, mask.from_data
    nodes.append(node)
    return node.output
