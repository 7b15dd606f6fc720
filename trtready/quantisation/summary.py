"""What quantising did to each layer, for the report."""

from collections import Counter
from collections.abc import Collection

from trtready.graph import Node, dtypes
from trtready.quantisation.draft import Draft, Unit
from trtready.quantisation.formats import INT8
from trtready.quantisation.layers import Layer
from trtready.report.precision import LayerType

_RETURNED = "the loss was too large with it"


def layer_types(draft: Draft, quantised: Collection[Unit]) -> list[LayerType]:
    """Return every product and table, in running order."""
    work, chosen = draft.survey.work, set(quantised)
    total = sum(work.values()) or 1
    units = {node: unit for unit, fitted in draft.fitted.items() for node in fitted.weights}

    def entry(node: Node) -> LayerType:
        unit = units.get(node)
        if unit in chosen:
            kind, reason = (draft.kind if isinstance(unit, Layer) else INT8).name, ""
        else:
            is_half = node.output.dtype == dtypes.FLOAT and node not in draft.kept
            kind = dtypes.name(dtypes.FLOAT16 if is_half else node.output.dtype)
            reason = _RETURNED if unit else draft.survey.left[node]
        error = draft.fitted[unit].weights[node].error if unit else None
        return LayerType(node.origin[0], node.op, node.name, kind, work.get(node, 0) / total, error, reason)

    return [entry(node) for node in draft.model.graph.walk() if node in units or node in draft.survey.left]


def main_obstacle(draft: Draft) -> str:
    """Return the reason that keeps the most multiply-adds from being quantised."""
    reasons: Counter[str] = Counter()
    for node, reason in draft.survey.left.items():
        reasons[reason] += draft.survey.work[node]
    return reasons.most_common(1)[0][0] if reasons else "it has no convolution or matrix product"
