"""The same nodes at the top level, in a branch and in a loop's body."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.repairs.forms import check
from tests.support import run

POSITIONS = ["top", "branch", "loop"]
_PASSES = 2


def _copy(proto, suffix, first):
    """Return the graph's nodes and outputs under new names. They read `first` for the first input."""
    graph = onnx.GraphProto()
    graph.CopyFrom(proto.graph)
    renamed = {name: name + suffix for node in graph.node for name in node.output} | {graph.input[0].name: first}
    _rename(graph, renamed)
    return list(graph.node), [onnx.ValueInfoProto(name=renamed[info.name]) for info in graph.output]


def _rename(graph, renamed):
    for node in graph.node:
        node.input[:], node.output[:] = ([renamed.get(n, n) for n in names] for names in (node.input, node.output))
        for attribute in node.attribute:
            _rename(attribute.g, renamed)


def placed(proto, position):
    """The other branch, and the second pass, get the first input doubled."""
    result, first = onnx.ModelProto(), proto.graph.input[0].name
    result.CopyFrom(proto)
    graph, names = result.graph, [info.name for info in proto.graph.output]
    if position == "top":
        return result
    del graph.node[:], graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    if position == "branch":
        sides = {"then_branch": _copy(proto, "_then", first), "else_branch": _copy(proto, "_else", "doubled")}
        branches = {name: helper.make_graph(nodes, name, [], ends) for name, (nodes, ends) in sides.items()}
        graph.input.append(helper.make_tensor_value_info("taken", TensorProto.BOOL, []))
        graph.node.append(helper.make_node("Add", [first, first], ["doubled"]))
        graph.node.append(helper.make_node("If", ["taken"], names, **branches))
        return result
    nodes, ends = _copy(proto, "_pass", "now")
    nodes += [helper.make_node("Add", ["now", "now"], ["next"]), helper.make_node("Identity", ["going"], ["still"])]
    slots = [("turn", TensorProto.INT64, []), ("going", TensorProto.BOOL, [])]
    slots.append(("now", proto.graph.input[0].type.tensor_type.elem_type, None))
    results = [onnx.ValueInfoProto(name="still"), onnx.ValueInfoProto(name="next"), *ends]
    body = helper.make_graph(nodes, "body", [helper.make_tensor_value_info(*slot) for slot in slots], results)
    graph.initializer.append(helper.make_tensor("passes", TensorProto.INT64, [], [_PASSES]))
    graph.initializer.append(helper.make_tensor("always", TensorProto.BOOL, [], [True]))
    graph.node.append(helper.make_node("Loop", ["passes", "always", first], ["last", *names], body=body))
    return result


def check_at(position, rule, proto, expected=None, **options):
    """`check` for the model in that position. `expected` is for the model as it is given."""
    first = proto.graph.input[0].name
    plain = expected or (lambda **feed: run(proto, feed))

    def wanted(taken=True, **feed):
        once, doubled = (plain(**feed | {first: feed[first] * factor}) for factor in (1, 2))
        if position == "loop":
            return [np.stack(pair) for pair in zip(once, doubled, strict=True)]
        return list(once if taken else doubled)

    return check(rule, placed(proto, position), wanted, **options)
