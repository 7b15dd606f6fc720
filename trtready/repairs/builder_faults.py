"""Ways around the faults of TensorRT's builder. None changes a value."""

from collections.abc import Iterator

from trtready.graph import Graph, Model, Node, Value, dtypes
from trtready.graph.clone import copy_facts, copy_graph
from trtready.graph.operators import QUANTISERS
from trtready.graph.walk import reads, upstream
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, model_rule, rule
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


@rule(builder_faults.input_as_condition, kind="exact", phase=Phase.TYPES)
def input_as_condition(node: Node, op: Ops) -> list[Value]:
    """An input is a Loop's condition, and TensorRT's parser would rename it. The Loop reads `And(c, c)` instead."""
    return op.redo(node, [node.optional(0), op.And(node[1], node[1]), *node.inputs[2:]])


@model_rule(kind="exact", phase=Phase.SIZES, misread=True)
def unread_result_in_branch(model: Model, op: Ops) -> None:
    """In a branch, nothing reads a loop's result or a recurrent layer's steps, which TensorRT for RTX fails on.

    The result that is read passes through a Where, which would give the unread one's sum if that were below itself.
    """
    if op.settings.target.name != "rtx":
        return
    branches = [graph for node in model.graph.walk() if node.op == "If" for graph in node.subgraphs]
    with op.editor() as edit:
        for node in dict.fromkeys(inner for graph in branches for inner in graph.walk()):
            unread = _dead_results(node)
            read = next((value for value in node.outputs if value.consumers()), None) if unread else None
            if read is None:
                continue
            place, tied = edit.after(read), read
            for value in unread:
                total = place.add("ReduceSum", place.add("Cast", value, to=dtypes.FLOAT), keepdims=0)
                tied = place.add(
                    "Where", place.add("Less", total, total), place.add("Cast", total, to=read.dtype), tied
                )
            edit.reroute(read, tied)
            op.record(node)


def _dead_results(node: Node) -> list[Value]:
    """Return the unread outputs for whose sake alone a loop or a recurrent layer computes something."""
    if node.op in ("GRU", "LSTM", "RNN"):
        return [] if node.uses_output(0) else [node.output]
    if node.op not in ("Loop", "Scan") or any(value.container for value in node.outputs):
        return []
    body: Graph = node.attrs["body"]
    if node.op == "Loop":
        states, results, needed = body.inputs[2:], body.outputs[1:], body.outputs[:1]
    else:
        states, results, needed = body.inputs[: -node.attrs["num_scan_inputs"]], body.outputs, []
    live: set[int] = set()
    found = {index for index in range(len(node.outputs)) if node.uses_output(index)}
    while found - live:
        live |= found
        needed += [results[index] for index in found]
        used = {*needed, *(value for inner in upstream(needed, within=body) for value in reads(inner))}
        found = {index for index, state in enumerate(states) if state in used}
    return [value for index, value in enumerate(node.outputs) if index not in live]


@model_rule(kind="exact", phase=Phase.SIZES)
def quantised_weights_in_two_branches(model: Model, op: Ops) -> None:
    """Quantised weights are read in a branch and elsewhere too, as in a merged decoder, which TensorRT refuses.

    Each branch gets an initializer of its own. Large ones still lie only once in the weights' file.
    """
    copies: dict[Value, dict[Graph, Value]] = {}
    for node, branch in _with_branches(model.graph, model.graph):
        for index in (0, 2) if node.op in QUANTISERS else ():
            weights = node.optional(index)
            if weights is None or weights.tensor is None:
                continue
            own = copies.setdefault(weights, {branch: weights})
            if branch not in own:
                own[branch] = copy_facts(weights, Value())
            if own[branch] is not weights:
                node.set_input(index, own[branch])
                op.record(node)


def _with_branches(graph: Graph, branch: Graph) -> Iterator[tuple[Node, Graph]]:
    """Yield every node with the nearest branch that holds it, or else with `branch`."""
    for node in graph.nodes:
        yield node, branch
        for inner in node.subgraphs:
            yield from _with_branches(inner, inner if node.op == "If" else branch)
