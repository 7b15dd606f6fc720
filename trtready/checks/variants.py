"""Altered copies of a model, for checks: with fixed random draws, with other rounding, and without bfloat16."""

import zlib
from collections import Counter
from collections.abc import Mapping

import numpy as np

from trtready.graph import Model, Node, Value, dtypes, is_random
from trtready.graph.cut import cut
from trtready.graph.tensor import LARGE, Tensor
from trtready.target.types import MOVERS

_DRAWS = 65521
_TAMEABLE = frozenset({"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"})
_ROUNDS = frozenset(
    {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "Softmax", "ReduceMean", "Resize"}
    | {"BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "STFT", "DFT"}
)


def draw_keys(model: Model) -> dict[str, str]:
    """A key for each random tensor, by the user's node that draws it, so that two models can be given equal draws."""
    counts: Counter[str] = Counter()
    keys = {}
    for node in model.graph.walk():
        if node.op in _TAMEABLE:
            counts[node.origin[0]] += 1
            keys[node.output.name] = f"{node.origin[0]}/{counts[node.origin[0]]}"
    return keys


def with_fixed_draws(model: Model, keys: Mapping[str, str]) -> Model:
    """Each random tensor becomes a lookup in a seeded table. The operators used are valid from opset 11 on."""
    if not keys:
        return model
    twin = cut(model)
    for graph in list(twin.graph.graphs()):
        nodes: list[Node] = []
        for node in graph.nodes:
            if node.op in _TAMEABLE and node.output.name in keys:
                _draw(node, keys[node.output.name], twin, nodes)
            else:
                nodes.append(node)
        graph.nodes = nodes
    return twin


def _draw(node: Node, key: str, model: Model, nodes: list[Node]) -> None:
    def call(op: str, *operands: Value | int, **attrs: object) -> Value:
        inputs = [v if isinstance(v, Value) else model.constant(np.array(v, np.int64)) for v in operands]
        nodes.append(Node(op, inputs, attrs))
        return nodes[-1].output

    attrs, random = node.attrs, np.random.default_rng(zlib.crc32(key.encode()))
    if "Normal" in node.op:
        table = random.normal(attrs.get("mean", 0.0), attrs.get("scale", 1.0), _DRAWS)
    else:
        table = random.uniform(attrs.get("low", 0.0), attrs.get("high", 1.0), _DRAWS)
    dtype = attrs.get("dtype") or node.output.dtype or dtypes.FLOAT
    shape = call("Shape", node[0]) if node.inputs else model.constant(np.array(attrs["shape"], np.int64))
    places = call("Mod", call("Range", 0, call("ReduceProd", shape, keepdims=0), 1), _DRAWS)
    draws = call("Gather", model.constant(table.astype(np.float32).astype(dtypes.to_numpy(dtype))), places)
    result = call("Reshape", draws, shape, **({"allowzero": 1} if model.opsets[""] >= 14 else {}))
    result.name, result.dtype, nodes[-1].origin = node.output.name, dtype, node.origin
    node.output.replace_with(result)


def random_tensors(model: Model) -> set[str]:
    """The main graph's tensors that depend on a draw of a standard operator."""
    tainted: set[Value] = set()
    for node in model.graph.nodes:
        family = [node, *(inner for graph in node.subgraphs for inner in (*graph.walk(), graph.exit))]
        draws = any(is_random(member) and "::" not in member.op for member in family)
        if draws or (tainted and node.op not in ("Shape", "Size") and any(v in tainted for n in family for v in n)):
            tainted.update(node.outputs)
    return {value.name for value in tainted}


def with_other_rounding(model: Model, step: float) -> Model:
    """Nudge each sum of products by a relative `step`, as another kernel's rounding would. Types must be inferred."""
    twin = cut(model)
    nodes: list[Node] = []
    for node in twin.graph.nodes:
        nodes.append(node)
        value = node.output
        if node.op in _ROUNDS and value.dtype in (dtypes.FLOAT, dtypes.FLOAT16):
            size = max(step, float(np.finfo(dtypes.to_numpy(value.dtype)).eps))
            factor = np.array(1 + size * (1, -1)[len(nodes) // 2 % 2], dtypes.to_numpy(value.dtype))
            nudge = Node("Mul", [])
            nudge.output.name, nudge.output.dtype, value.name = value.name, value.dtype, ""
            value.replace_with(nudge.output)
            nudge.set_inputs([value, twin.constant(factor)])
            nodes.append(nudge)
    twin.graph.nodes = nodes
    return twin


def uses_type(model: Model, dtype: int) -> bool:
    return any(value.dtype == dtype for node in model.graph.walk() for value in (*node, *node.outputs))


def in_float32(model: Model, halves: frozenset[int], every_node: bool = True) -> Model:
    """Compute the half types in float32, and round each result as the half type would. Types must be inferred.

    ONNX Runtime's CPU provider has few bfloat16 kernels, and keeps float16 in float32 between nodes.
    Without `every_node`, only casts round.
    """
    types = [value.dtype for graph in model.graph.graphs() for node in graph.nodes for value in node.outputs]
    twin = cut(model)
    if sum(len(node.outputs) for node in twin.graph.walk()) != len(types):
        raise ValueError("the model has dead nodes")
    kinds = iter(types)
    widened: dict[Value, Value] = {}
    casts: list[Node] = []
    for graph in list(twin.graph.graphs()):
        nodes: list[Node] = []
        for value in graph.inputs:
            if value.dtype in halves:
                name, nodes = value.name, nodes + _rounding(value, value.dtype)
                value.name, nodes[-1].output.name = name, ""
        for node in graph.nodes:
            nodes.append(node)
            for value in node:
                if value.tensor is None or value.dtype not in halves or value in widened:
                    continue
                if value.tensor.nbytes < LARGE:
                    widened[value] = twin.constant(_widened(value.tensor))
                else:  # The weights stay in their file.
                    casts.append(Node("Cast", [value], {"to": dtypes.FLOAT}))
                    widened[value] = casts[-1].output
                    widened[value].dtype, widened[value].shape = dtypes.FLOAT, value.shape
            node.set_inputs([widened.get(value, value) if value else None for value in node.inputs])
            for name, content in node.attrs.items():
                if name in ("to", "dtype", "output_dtype", "output_datatype") and content in halves:
                    node.attrs[name] = dtypes.FLOAT
                elif isinstance(content, Tensor) and content.dtype in halves:
                    node.attrs[name] = _widened(content)
            for value in node.outputs:
                if (dtype := next(kinds)) in halves:
                    value.dtype = dtypes.FLOAT
                    if node.op == "Cast" or (every_node and node.op not in MOVERS):
                        nodes += _rounding(value, dtype)
        graph.nodes = nodes
    twin.graph.nodes[:0] = casts
    twin.declared = {}
    return twin


def _widened(tensor: Tensor) -> Tensor:
    return Tensor(dtypes.FLOAT, tensor.shape, lambda: tensor.numpy().astype(np.float32))


def _rounding(value: Value, dtype: int) -> list[Node]:
    down = Node("Cast", [], {"to": dtype})
    up = Node("Cast", [down.output], {"to": dtypes.FLOAT})
    value.dtype = up.output.dtype = dtypes.FLOAT
    up.output.name, up.output.shape, value.name = value.name, value.shape, ""
    value.replace_with(up.output)
    down.set_inputs([value])
    return [down, up]
