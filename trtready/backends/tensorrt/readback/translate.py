"""Write a network as an ONNX model. Each tensor is computed when first needed, in the outermost graph possible."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from trtready.backends.tensorrt.compat import RENAMED
from trtready.backends.tensorrt.readback import arithmetic, movement, transformer, windows  # noqa: F401 - They register.
from trtready.backends.tensorrt.readback.network import Layer, Network, Tensor, Unreadable
from trtready.backends.tensorrt.readback.regions import Region, find_regions
from trtready.backends.tensorrt.readback.writer import DECODED, TRANSLATIONS, Shared, Writer, carrier, code
from trtready.errors import BUGS, MachineError, internal_fault

_OPSET = 21  # ONNX Runtime has no kernels for later versions of the random operators.
_IR_VERSION = 10
_FEW = 16
_PLAIN = ("int32", "int64", "float32", "float16", "bfloat16")


def write_model(network: Network, destination: Path) -> None:
    """Write a network as an ONNX file, in which tensors keep their names.

    Raise `Unreadable` for a network that has no translation, and `InternalError` for a bug in one.
    """
    try:
        model = _translate(network)
    except BUGS as error:
        raise internal_fault("the readback", error) from error
    if model.ByteSize() > onnx.checker.MAXIMUM_PROTOBUF:
        raise Unreadable("the parsed network cannot be written: it is over the 2 GB that an ONNX file holds")
    try:
        destination.write_bytes(model.SerializeToString())
    except OSError as error:
        raise MachineError(f"the parsed network cannot be written: {error.strerror or error}") from None


def _translate(network: Network) -> onnx.ModelProto:
    for tensor in network.inputs + network.outputs:
        if tensor.dtype in DECODED:
            raise Unreadable(f"ONNX Runtime cannot take '{tensor.name}', which has type {tensor.dtype}")
    makers = {tensor: layer for layer in network.layers for tensor in layer.outputs}
    for index, output in enumerate(network.outputs):
        source = makers[output].input() if output in makers and makers[output].kind == "IDENTITY" else None
        if source in network.inputs and source and source.name == RENAMED + output.name:
            source.name, network.outputs[index] = output.name, source
    shared = Shared({tensor.name for tensor in [*network.inputs, *makers]}, makers)
    for layer in network.layers:
        if layer.kind == "CONSTANT" and (weights := layer["weights"]).count <= _FEW and weights.dtype in _PLAIN:
            shared.known[layer.outputs[0]] = np.frombuffer(weights.data, weights.dtype).tolist()
    root = _Scope(_Model(network, shared), None, set(), [])
    op = root.op
    for tensor in network.inputs:
        root.values[tensor] = op.rounded(tensor.name, _outside(tensor), tensor.dtype)
    outputs = [root.need(tensor) for tensor in network.outputs]
    enclosed = set().union(*(region.inside for region in set(root.model.regions.values())))
    for layer in network.layers:
        if layer.kind == "ASSERTION" and layer not in enclosed:
            root.need(layer.input())
            root.emit(layer)
    for tensor, value in zip(network.outputs, outputs, strict=True):
        if tensor not in network.inputs:
            narrow = op.cast(value, carrier(tensor.dtype), tensor.dtype)
            op.nodes.append(helper.make_node("Cast", [narrow], [tensor.name], to=code(_outside(tensor))))
    boundary = (
        [_declared(tensor.name, _outside(tensor), tensor.shape) for tensor in network.inputs],
        [_declared(tensor.name, _outside(tensor)) for tensor in network.outputs],
    )
    graph = helper.make_graph(op.nodes, "parsed network", *boundary, shared.initializers, None, root.model.declared)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)


def _outside(tensor: Tensor) -> str:
    """ONNX Runtime takes and gives only NumPy's own types, so the others cross the boundary in float32."""
    return tensor.dtype if tensor.dtype in ("float16", "int8", "uint8") else carrier(tensor.dtype)


def _declared(name: str, dtype: str, shape: list[int] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, code(dtype), shape and [None if size < 0 else size for size in shape])


class _Model:
    def __init__(self, network: Network, shared: Shared) -> None:
        self.shared = shared
        self.regions = find_regions(network)
        self.places = {tensor: index for index, layer in enumerate(network.layers) for tensor in layer.outputs}
        self.used = {"", *(tensor.name for tensor in network.inputs + network.outputs)}
        self.declared: list[onnx.ValueInfoProto] = []


class _Scope:
    """The values of one graph: the main one, a branch, or one evaluation of a loop's body or condition."""

    def __init__(self, model: _Model, parent: "_Scope | None", inside: set[Layer], nodes: list[onnx.NodeProto]) -> None:
        self.model = model
        self.parent = parent
        self.inside = inside
        self.values: dict[Tensor, str] = {}
        self.op = Writer(model.shared, nodes, lambda tensor: self.home(tensor).values[tensor])

    def home(self, tensor: Tensor) -> "_Scope":
        scope, maker = self, self.model.shared.makers.get(tensor)
        while scope.parent and maker not in scope.inside:
            scope = scope.parent
        return scope

    def need(self, wanted: Tensor) -> str:
        """Depth first, on a stack of its own: networks are deeper than Python's."""
        stack, opened = [wanted], set()
        while stack:
            tensor = stack[-1]
            home = self.home(tensor)
            if tensor in home.values:
                stack.pop()
                continue
            layer = self.model.shared.makers[tensor]
            region = self.model.regions.get(layer)
            inputs = filter(None, region.needs if region else layer.inputs)
            missing = [other for other in inputs if other not in self.home(other).values]
            if missing and tensor not in opened:
                opened.add(tensor)
                # In the parser's order, so that a large constant is made just before it is read.
                stack += sorted(missing, key=self.model.places.__getitem__, reverse=True)
            elif missing or (region and layer in region.inside):
                raise layer.unreadable("it depends on itself, or is used outside its loop or branch")
            elif region is None:
                home.emit(layer)
            elif region.of_kind("CONDITION"):
                home.conditional(region)
            else:
                home.loop(region)
        return self.op.value(wanted)

    def emit(self, layer: Layer) -> None:
        if layer.kind not in TRANSLATIONS:
            raise layer.unreadable("a plugin's code is not known" if "PLUGIN" in layer.kind else "its kind is unknown")
        self.op.label, before = layer.name, len(self.op.nodes)
        try:
            results = TRANSLATIONS[layer.kind](self.op, layer)
        except BUGS as error:
            raise internal_fault(f"the readback of a {layer.kind} layer", error) from error
        last = self.op.nodes[-1] if len(self.op.nodes) > before else None
        self.define(layer.outputs, [results] if isinstance(results, str) else results, last)

    def define(self, tensors: Iterable[Tensor], values: Iterable[str], last: onnx.NodeProto | None = None) -> None:
        """Give values their tensors' names. `last` is the newest node, which nothing uses yet."""
        for tensor, value in zip(tensors, values, strict=True):
            self.values[tensor] = value
            if self.parent or tensor.name in self.model.used or tensor.name.startswith(("(Unnamed", "ONNXTRT_")):
                continue
            if last and last.output == [value]:
                last.output[0] = tensor.name
            elif self.model.shared.makers[tensor].kind != "CONSTANT":
                self.op.nodes.append(helper.make_node("Identity", [value], [tensor.name]))
            else:
                continue
            self.values[tensor] = tensor.name
            self.model.used.add(tensor.name)
            self.model.declared.append(_declared(tensor.name, carrier(tensor.dtype)))

    def graph(self, inputs: list[onnx.ValueInfoProto], results: list[tuple[str, Tensor]]) -> onnx.GraphProto:
        outputs = [_declared(self.op.Identity(value), carrier(like.dtype), like.shape) for value, like in results]
        return helper.make_graph(self.op.nodes, self.model.shared.fresh(), inputs, outputs)

    def conditional(self, region: Region) -> None:
        exits, branches = region.of_kind("CONDITIONAL_OUTPUT"), []
        for side in (0, 1):
            branch = _Scope(self.model, self, region.inside, [])
            for entry in region.of_kind("CONDITIONAL_INPUT"):
                branch.values[entry.outputs[0]] = self.op.input(entry)
            branches.append(branch.graph([], [(branch.need(end.input(side)), end.outputs[0]) for end in exits]))
        condition = self.op.input(region.of_kind("CONDITION")[0])
        results = self.op.node("If", [condition], len(exits), then_branch=branches[0], else_branch=branches[1])
        self.define([end.outputs[0] for end in exits], results)

    def loop(self, region: Region) -> None:
        """TensorRT tests its condition before each pass, and ONNX after: so it is computed here and in the body."""
        op, carried = self.op, region.of_kind("RECURRENCE")
        limits = {limit["kind"]: limit.input() for limit in region.of_kind("TRIP_LIMIT")}
        count = op.held_as(limits["COUNT"], "int64") if "COUNT" in limits else None
        stacked = [end for end in region.of_kind("LOOP_OUTPUT") if end["kind"] != "LAST_VALUE"]

        def enter(nodes: list[onnx.NodeProto], states: list[str], step: str | int | None) -> _Scope:
            scope = _Scope(self.model, self, region.inside, nodes)
            scope.values.update(zip((layer.outputs[0] for layer in carried), states, strict=True))
            for iterator in region.of_kind("ITERATOR") if step is not None else []:
                source, axis = op.input(iterator), iterator["axis"]
                at = step
                if iterator["reverse"]:
                    at = scope.op.Sub(scope.op.Sub(count or scope.op.size(source, axis), 1), step)
                scope.values[iterator.outputs[0]] = scope.op.Gather(source, at, axis=axis)
            return scope

        def goes_on(nodes: list[onnx.NodeProto], states: list[str]) -> str:
            return enter(nodes, states, None).need(limits["WHILE"]) if "WHILE" in limits else op.constant(True, "bool")

        step, going, *states = (self.model.shared.fresh() for _ in range(len(carried) + 2))
        body = enter([], states, step)
        following = [body.need(layer.input(1)) for layer in carried]
        results = [(goes_on(body.op.nodes, following), Tensor("", "bool", []))]
        results += [(value, layer.outputs[0]) for value, layer in zip(following, carried, strict=True)]
        results += [(body.need(end.input()), end.input()) for end in stacked]
        inputs = [_declared(step, "int64", []), _declared(going, "bool", [])]
        for name, layer in zip(states, carried, strict=True):
            inputs.append(_declared(name, carrier(layer.outputs[0].dtype), layer.outputs[0].shape))
        first = [op.input(layer) for layer in carried]
        operands = [count, goes_on(op.nodes, first), *first]
        finals = op.node("Loop", operands, len(results) - 1, body=body.graph(inputs, results))
        after = enter(op.nodes, finals[: len(carried)], None)
        stacks = dict(zip(stacked, finals[len(carried) :], strict=True))
        for end in region.of_kind("LOOP_OUTPUT"):
            self.define(end.outputs, [_laid_out(op, end, stacks[end]) if end in stacks else after.need(end.input())])


def _laid_out(op: Writer, end: Layer, stack: str) -> str:
    """A concatenated output has the length that the network states, however many passes there were."""
    if end["kind"] == "REVERSE":
        stack = op.Slice(stack, [-1], [-(2**62)], [0], [-1])
    missing = op.Sub(op.Reshape(op.indices(end, 1), [1]), op.Shape(stack, end=1))
    stack = op.Pad(stack, op.Concat([0], missing, axis=0), None, [0])
    order = list(range(1, end.outputs[0].rank))
    order.insert(end["axis"], 0)
    return op.Transpose(stack, perm=order)
