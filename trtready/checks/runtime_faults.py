"""Where each of the two runtimes is known to depart from ONNX's definition of an operator."""

from collections.abc import Callable, Iterable, Mapping

from trtready.graph import Model, Node, dtypes
from trtready.graph.control import scan_outputs


def _is_wide(node: Node) -> bool:
    return node.output.dtype == dtypes.INT64


def _is_dilated_and_same(node: Node) -> bool:
    return max(node.attrs.get("dilations", (1,))) > 1 and str(node.attrs.get("auto_pad")).startswith("SAME")


def _has_a_fill_or_a_causal_past(node: Node) -> bool:
    mask = node.optional(3)
    is_additive = mask is not None and mask.dtype in dtypes.FLOATS
    return is_additive or (bool(node.attrs.get("is_causal")) and node.optional(4) is not None)


def _is_real_inverse_of_a_given_length(node: Node) -> bool:
    return bool(node.attrs.get("inverse") and node.attrs.get("onesided")) and node.optional(1) is not None


_ONNX_RUNTIME_FAULTS: Mapping[str, tuple[Callable[[Node], bool], str]] = {
    "Attention": (
        _has_a_fill_or_a_causal_past,
        "aligns the causal mask of an Attention with a past differently, and zeroes rows that a finite fill masks",
    ),
    **dict.fromkeys(
        ("AveragePool", "LpPool", "MaxPool"),
        (_is_dilated_and_same, "leaves the dilation out of a pooling's SAME padding"),
    ),
    "Col2Im": (
        lambda node: node.output.rank != 4 and max(node.attrs.get("dilations", (1,))) > 1,
        "misplaces the dilated blocks of a Col2Im that is not two-dimensional",
    ),
    "DFT": (_is_real_inverse_of_a_given_length, "pads and cuts the bins of an inverse real DFT wrongly"),
    "MeanVarianceNormalization": (lambda _: True, "divides by a variance of 0 in MeanVarianceNormalization"),
    **dict.fromkeys(
        ("LogSoftmax", "SoftmaxCrossEntropyLoss"), (lambda _: True, "rounds a log-probability near 0 to nothing")
    ),
    **dict.fromkeys(
        ("Clip", "Max", "Min", "ReduceMax", "ReduceMin", "Sign"),
        (_is_wide, "orders int64 values wrongly when they first differ in bit 31"),
    ),
}
"""By operator: which nodes the CPU provider gets wrong, and how. Only these are ever put to onnx.reference."""


def known_faults(model: Model) -> dict[str, str]:
    """Return what ONNX Runtime gets wrong in a model with inferred types, by the user's name for the node."""
    found = {}
    for node in model.graph.walk():
        if node.op in _ONNX_RUNTIME_FAULTS and not node.fault:
            applies, fault = _ONNX_RUNTIME_FAULTS[node.op]
            if applies(node):
                found[node.origin[0]] = fault
    return found


def _is_not_last(node: Node) -> bool:
    return 0 < node.version < 13 and node.attrs.get("axis", 1) != -1 and len(node[0].shape or (0, 0, 0)) != 2


def _has_more_than_the_plain_cell(node: Node) -> bool:
    extras = ("activations", "clip", "input_forget")
    return node.optional(4) is not None or any(node.attrs.get(name) for name in extras)


def _stacks_more_than_vectors(node: Node) -> bool:
    """onnx.reference joins the passes' results with `vstack`, which adds the right axis only to vectors."""
    return "body" in node.attrs and any(len(value.shape or ()) != 1 for value in scan_outputs(node))


_EVALUATOR_IGNORES: Mapping[str, Callable[[Node], bool]] = {
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _is_not_last),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _has_more_than_the_plain_cell),
    "BatchNormalization": lambda node: 0 < node.version < 14,
    "GroupNormalization": lambda node: 0 < node.version < 21,
    "Loop": _stacks_more_than_vectors,
    "Resize": lambda node: 0 < node.version < 11,
    "RoiAlign": lambda node: 0 < node.version < 16,
    "DFT": lambda node: 0 < node.version < 20 and "axis" not in node.attrs,
}
"""onnx.reference gives these nodes their newest meaning, leaves out an operand or an attribute, or errs."""


def evaluator_knows(nodes: Iterable[Node]) -> bool:
    """Whether onnx.reference gives every node the meaning that it has in its own opset."""
    for node in nodes:
        if 0 < node.version < 7 and "::" not in node.op:  # Broadcasting was an attribute then.
            return False
        if node.inputs and node.op in _EVALUATOR_IGNORES and _EVALUATOR_IGNORES[node.op](node):
            return False
    return True
