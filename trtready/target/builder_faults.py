"""Valid graphs that TensorRT's parser takes, and on which its builder then crashes or goes wrong."""

from trtready.graph import Node, Value
from trtready.graph.walk import reads
from trtready.target.limit import limit

_VIEWS = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
"""Operators that the builder may find to do nothing, alone or together, and remove."""


def _source(x: Value) -> Value:
    while maker := x.made_by(*_VIEWS):
        x = maker[0]
    return x


@limit("Attention", only="rtx", hint="Put any operator between the query and the key in the export.")
def query_is_key(node: Node) -> bool:
    """TensorRT for RTX crashes on an Attention whose query and key are one tensor."""
    query, key = node[0], node[1]
    return query.dims == key.dims and _source(query) is _source(key)


@limit("Attention", only="rtx", hint="Write the attention as two MatMuls and a Softmax in the export.")
def attention_in_subgraph(node: Node) -> bool:
    """TensorRT for RTX cannot build an Attention in a branch or in a loop's body."""
    return node.output.depth > 0


@limit("Loop Scan", only="rtx", hint="Put any operator between the two in the export.")
def loop_reads_attention(node: Node) -> bool:
    """TensorRT for RTX fails on a loop that reads the result of an Attention."""
    return bool(results_of_attention(node))


def results_of_attention(loop: Node) -> list[Value]:
    """Return the values that the loop reads and an Attention has made."""
    return [value for value in dict.fromkeys(reads(loop)) if _source(value).made_by("Attention")]


@limit("Loop", silent=True, hint="Put any operator between the input and the Loop in the export.")
def input_as_condition(node: Node) -> bool:
    """TensorRT's parser renames an input that is a Loop's condition, so the engine has no input of that name."""
    condition = node.optional(1)
    return condition is not None and condition.node is None and condition.tensor is None and not condition.depth
