"""Files that are malformed as a whole. The nodes give the right results before the file is spoilt."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..draft import generator


def _shuffled(g, model):
    nodes = g.random.sample(list(model.graph.node), len(model.graph.node))
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def _one_node_name(g, model):
    for node in model.graph.node:
        node.name = "same"


def _one_tensor_name(g, model):
    """Each node but the last writes the tensor that it has read."""
    names = {node.output[0] for node in model.graph.node[:-1]}
    for node in model.graph.node:
        for ports in (node.input, node.output):
            ports[:] = ["same" if name in names else name for name in ports]


def _without_opset(g, model):
    del model.opset_import[:]


def _from_the_future(g, model):
    model.ir_version, model.opset_import[0].version = g.pick([1, 99]), g.pick([21, 29, 40])


def _weights_as_inputs(g, model):
    model.ir_version = 3
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def _sparse_weights(g, model):
    for tensor in model.graph.initializer:
        dense = numpy_helper.to_array(tensor)
        places = np.argwhere(dense) if g.chance() else np.flatnonzero(dense)
        values = numpy_helper.from_array(dense[dense != 0], tensor.name)
        sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(places), dense.shape)
        model.graph.sparse_initializer.append(sparse)
    del model.graph.initializer[:]


def _in_a_function(g, model):
    graph = model.graph
    inputs, outputs = [entry.name for entry in (*graph.input, *graph.initializer)], [graph.output[0].name]
    model.functions.append(helper.make_function("own", "Work", inputs, outputs, graph.node, model.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    del graph.node[:]
    graph.node.append(helper.make_node("Work", inputs, outputs, domain="own"))


def _stale_shapes(g, model):
    name = model.graph.node[0].output[0]
    model.graph.value_info.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [7, 7, 7, 7]))


def _optional_output(g, model):
    output = model.graph.output[0]
    model.graph.node.append(helper.make_node("Optional", [output.name], ["held"]))
    output.CopyFrom(helper.make_value_info("held", helper.make_optional_type_proto(output.type)))


_FAULTS = [
    _from_the_future,
    _in_a_function,
    _one_node_name,
    _one_tensor_name,
    _optional_output,
    _shuffled,
    _sparse_weights,
    _stale_shapes,
    _weights_as_inputs,
    _without_opset,
]


@generator
def malformed_file(g):
    g.opset, width = 21, g.int(1, 3)
    x = g.input("float32", [g.size(), width])
    for _ in range(g.int(2, 4)):
        op = g.pick("Add MatMul Max Sub")
        x = g.node(op, x, g.weight("float32", [width] * (1 + (op == "MatMul"))))
    fault = g.pick(_FAULTS)
    g.spoil = lambda model: fault(g, model)
    return x


@generator
def misstated_output(g):
    """The file declares a float, as PyTorch would compute one."""
    x, exponent = g.input("int64", g.shape()), np.float32(g.pick([2, -1]))
    is_power = g.chance()
    g.twin = g.Pow(g.cast(g.Add(g.Abs(x), 1), "float32"), exponent) if is_power else g.cast(g.Abs(x), "float32")
    g.spoil = lambda model: None
    return g.Pow(g.Add(g.Abs(x), 1), exponent) if is_power else g.Abs(x)


@generator
def baked_batch(g):
    """The model runs only at the batch size of its export, which a Reshape's target holds."""
    exported, (rows, columns) = g.int(1, 3), g.ints(2, 2, 4)
    x = g.input("float32", [g.dynamic(1, 4), rows, columns])
    rest = g.pick([[rows * columns], [columns, rows], [1, rows, columns]])
    g.twin = g.Reshape(x, [-1, *rest])
    g.spoil = lambda model: None
    return g.Reshape(x, [exported, *rest])
