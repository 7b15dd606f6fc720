"""Ways around the faults of TensorRT's builder. None changes a value."""

from trtready.graph import Graph, Node, Value
from trtready.graph.clone import copy_graph
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule
from trtready.target import builder_faults


@rule(builder_faults.attention_in_subgraph, kind="rounding")
def attention_in_subgraph(node: Node, op: Ops) -> list[Value] | None:
    """TensorRT for RTX cannot build an Attention in an If or a loop, so two products and a Softmax replace it."""
    return op.function_body(node)


@rule(builder_faults.query_is_key, kind="exact", phase=Phase.TYPES)
def query_is_key(node: Node, op: Ops) -> list[Value]:
    """An Attention has one tensor as query and key, which crashes TensorRT for RTX. The key becomes `Max(x, x)`."""
    return op.redo(node, [node[0], op.Max(node[1], node[1]), *node.inputs[2:]])


@rule(builder_faults.loop_reads_attention, kind="exact", phase=Phase.TYPES)
def loop_reads_attention(node: Node, op: Ops) -> list[Value]:
    """A loop reads the result of an Attention, which TensorRT for RTX fails on. `Max(x, x)` goes between."""
    known = {value: op.Max(value, value) for value in builder_faults.results_of_attention(node)}
    body: Graph = node.attrs["body"]
    return op.redo(node, [value and known.get(value, value) for value in node.inputs], body=copy_graph(body, known))
