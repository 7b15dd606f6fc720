"""Attention masks. Their fill, such as -3.4e38, only has to be far below every score, so it can be made to fit."""

import numpy as np

from trtready.graph import Model, Node, Value, dtypes
from trtready.graph.edit import Editor, origin_of
from trtready.graph.operators import MOVERS, names
from trtready.graph.walk import reach
from trtready.precision.ranges import Range, Ranges

_CARRIERS = MOVERS | names("Add Cast Max Min Mul Where")
_APPLIERS = {"Add": (0, 1), "Max": (0, 1), "Where": (1, 2)}
"""The operators that apply a mask, with the positions that the mask and the scores may have."""
_TO_A_PRODUCT = names("Add Cast Div Flatten Mul Reshape Transpose")
_MOST_MASKS = 4
_SCORE_ROOM = 16
"""How many times larger than measured the scores may grow before a raised mask stops hiding them."""


def spread_fills(model: Model, ranges: Ranges, limit: float) -> None:
    """Widen the range of each tensor that can hold a mask's fill, even if the inputs happened to mask nothing."""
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
    fitted: list[Value] = []

    def at_least(edit: Editor, value: Value, least: float, reader: Node) -> Value:
        if (content := value.const) is not None:
            return model.constant(np.asarray(np.maximum(content, np.float32(least))), value.name)
        return edit.before(reader, origin_of(value, "Max")).add_like(value, "Max", value, np.float32(least))

    def fit(edit: Editor, softmax: Node, own: set[Node] | None) -> None:
        found = _chain(softmax[0], ranges, limit, own)
        if found is None:
            return
        scores, steps = found
        sites = [(node, index) for node, index in steps if index is not None]
        if not 0 < len(sites) <= _MOST_MASKS or scores.top * _SCORE_ROOM * len(sites) > -floor:
            return
        added = (ranges.of(node[index]) for node, index in sites if node.op == "Add")
        swallows = any(span and span.low < floor for span in added)
        share = floor / len(sites)
        for node, index in sites:
            mask = node[index]
            key = mask, len(sites)
            # What was computed for another graph may be out of scope in this subgraph.
            if key not in raised or (own is not None and not mask.tensor):
                raised[key] = at_least(edit, mask, share, node)
                fitted.append(raised[key])
            node.set_input(index, raised[key])
        if swallows:
            softmax.set_input(0, at_least(edit, softmax[0], share / 2, softmax))
        bare = Range(-max(scores.top, 1), max(scores.top, 1))
        ranges.update(dict.fromkeys([softmax[0], *(node.output for node, _ in steps)], bare))

    with Editor(model) as edit:
        for graph in model.graph.graphs():
            own = None if graph is model.graph else set(graph.nodes)
            for softmax in graph.nodes:
                if softmax.op == "Softmax":
                    fit(edit, softmax, own)
    # Only now, since a fill that needs no raising is the very constant that the next layer's mask is known by.
    ranges.update(dict.fromkeys(fitted, Range(-1, 1)))
    return len(raised)


def _holds_scores(value: Value) -> bool:
    """Whether the value comes from a product. Scores that are all far below zero look like a mask by their range."""
    makers = reach([value.node], lambda node: (x.node for x in node) if node.op in _TO_A_PRODUCT else ())
    return any(node.op in ("MatMul", "Einsum") for node in makers)


def _chain(
    value: Value, ranges: Ranges, limit: float, own: set[Node] | None, depth: int = 12
) -> tuple[Range, list[tuple[Node, int | None]]] | None:
    """Return the range of the unmasked scores behind a value, and the nodes on the way, each with its mask's position.

    In a subgraph, `own` holds its nodes, which the search does not leave.
    """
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
    places = _APPLIERS.get(node.op, ()) if node.op == "Where" or len(node.inputs) <= 2 else ()
    for at, other in zip(places, reversed(places), strict=True):
        mask = ranges.of(node[other])
        if mask and mask.top > limit and _holds_scores(node[other]):
            continue
        if mask and (found := _chain(node[at], ranges, limit, own, depth - 1)):
            bare = mask.high if mask.top > limit else mask.top
            return Range(0, found[0].top + bare), [*found[1], (node, other if mask.top > limit else None)]
    return None
