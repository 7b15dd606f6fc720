"""Valid graphs that TensorRT's parser takes, and on which its builder then crashes or goes wrong."""

from trtready.graph import Node, Value
from trtready.graph.control import branches, scan_outputs
from trtready.graph.walk import reads, with_inner
from trtready.target.limit import Limit, limit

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


@limit("If", only="rtx", hint="Move the Loop out of the branch in the export.")
def loop_in_branch(node: Node) -> bool:
    """TensorRT for RTX has failed on this If, in which a Loop reads values from outside its body."""
    loops = (inner for graph in branches(node) for inner in graph.nodes if inner.op == "Loop" and not inner.fault)
    return any(loop.attrs["body"].captured() and not scan_outputs(loop) for loop in loops)


ERRATIC = {loop_in_branch: "mScopedOp2Scopes"}
"""Limits that many a node breaks and still builds, each with a word from the builder's usual message.

One applies only after a build has failed on such a node.
"""


def erratic_limits(node: Node) -> list[Limit]:
    """Return the erratic limits that the node, or one in its subgraphs, breaks."""
    return [
        entry for entry in ERRATIC if any(inner.op in entry.ops and entry.test(inner) for inner in with_inner(node))
    ]
