"""Altered copies of a model, for checks: with fixed random draws, and with half types emulated in float32."""

import zlib
from collections import Counter
from collections.abc import Mapping

import numpy as np

from trtready.graph import Model, Node, Value, dtypes, is_random
from trtready.graph.clone import clone
from trtready.graph.edit import Editor, Place
from trtready.graph.operators import MOVERS, READS_ONLY_SHAPES, RESULT_TYPE_ATTRIBUTES
from trtready.graph.tensor import LARGE, Tensor
from trtready.graph.walk import downstream, with_inner

_DRAWS = 65521
"""The length of a table of draws. It is prime, so that the rows of a tensor do not repeat."""
_FIXABLE = frozenset({"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"})


def draw_keys(model: Model) -> dict[str, str]:
    """Return a key for each random tensor, by the user's node that draws it, so that two models can draw alike.

    The copies of one node in an unrolled loop share a key, as its passes do. The draws in one function's body do not.
    """
    counts: Counter[str] = Counter()
    keys = {}
    for node in model.graph.walk():
        if node.op in _FIXABLE:
            counts[node.origin[0]] += node.origin[1] not in _FIXABLE
            keys[node.output.name] = f"{node.origin[0]}/{counts[node.origin[0]]}"
    return keys


def has_own_draws(node: Node) -> bool:
    """Whether the node draws inside itself, as Bernoulli does, where the draws cannot be fixed."""
    return _draws(node) and not node.subgraphs and node.op not in _FIXABLE


def with_fixed_draws(model: Model, keys: Mapping[str, str]) -> Model:
    """Return a copy in which each random tensor named in `keys` is a lookup in a table seeded by its key."""
    if not keys:
        return model
    twin = clone(model).model
    with Editor(twin) as edit:
        for node in twin.graph.walk():
            if node.op in _FIXABLE and node.output.name in keys:
                edit.replace(node.output, _fixed_draw(edit.before(node), node, keys[node.output.name]))
                node.discard()
    for graph in twin.graph.graphs():
        graph.nodes = [node for node in graph.nodes if node.alive]
    return twin


def _fixed_draw(place: Place, node: Node, key: str) -> Value:
    """Add the lookup that stands for a random node, in operators that are valid from opset 11 on."""
    attrs, random = node.attrs, np.random.default_rng(zlib.crc32(key.encode()))
    if "Normal" in node.op:
        table = random.normal(attrs.get("mean", 0.0), attrs.get("scale", 1.0), _DRAWS)
    else:
        table = random.uniform(attrs.get("low", 0.0), attrs.get("high", 1.0), _DRAWS)
    dtype = attrs.get("dtype") or node.output.dtype or dtypes.FLOAT
    shape = place.add("Shape", node[0]) if node.inputs else list(attrs["shape"])
    count = place.add("ReduceProd", shape, keepdims=0)
    positions = place.add("Mod", place.add("Range", 0, count, 1), _DRAWS)
    draws = place.add("Gather", table.astype(np.float32).astype(dtypes.to_numpy(dtype)), positions)
    if place.model.opsets[""] >= 14:
        result = place.add("Reshape", draws, shape, allowzero=1)
    else:
        result = place.add("Reshape", draws, shape)
    result.dtype = dtype
    return result


def random_tensors(model: Model) -> set[str]:
    """Return the names of the main graph's tensors that depend on a draw of a standard operator."""
    drawn = [value for node in model.graph.nodes if _draws(node) for value in node.outputs]
    return {value.name for value in downstream(model.graph, drawn, lambda node: node.op not in READS_ONLY_SHAPES)}


def _draws(node: Node) -> bool:
    return any(is_random(member) and "::" not in member.op for member in with_inner(node))


def uses_type(model: Model, dtype: int) -> bool:
    return any(value.dtype == dtype for node in model.graph.walk() for value in (*node, *node.outputs))


def in_float32(model: Model, halves: frozenset[int], every_node: bool = True, casts: bool = True) -> Model:
    """Return a copy that computes the half types in float32, and rounds each result as the half type would.

    ONNX Runtime's CPU provider has few bfloat16 kernels, and keeps float16 in float32 between nodes.
    Without `every_node`, only inputs and casts round, and without `casts` only inputs.
    Types must have been inferred.
    """
    twin = clone(model).model
    twin.declared = {}
    widened: dict[Value, Value] = {}
    with Editor(twin) as edit:
        for graph in twin.graph.graphs():
            for value in graph.inputs:
                if value.dtype in halves:
                    is_passed_through = graph is twin.graph and value.name in twin.output_names
                    edit.reroute(value, _widen_and_round(edit, value), outputs=not is_passed_through)
            for node in graph.nodes:
                for value in node:
                    if value.tensor is not None and value.dtype in halves and value not in widened:
                        widened[value] = _widened_constant(edit, twin, value, value.tensor)
                node.set_inputs([value and widened.get(value, value) for value in node.inputs])
                _widen_attributes(node, halves)
                rounds = casts if node.op == "Cast" else every_node and node.op not in MOVERS
                for value in node.outputs:
                    if value.dtype in halves and rounds:
                        edit.replace(value, _widen_and_round(edit, value))
                    elif value.dtype in halves:
                        value.dtype = dtypes.FLOAT
    return twin


def _widen_and_round(edit: Editor, value: Value) -> Value:
    """Make a value float32, and return it rounded to the type that it had."""
    half, value.dtype = value.dtype, dtypes.FLOAT
    place = edit.after(value)
    return place.cast(place.cast(value, half), dtypes.FLOAT)


def _widened_constant(edit: Editor, model: Model, value: Value, tensor: Tensor) -> Value:
    """Return a constant in float32. A large one is cast as the model runs, so that it can stay in its file."""
    if tensor.nbytes < LARGE:
        return model.constant(_widened(tensor))
    return edit.before(model.graph.nodes[0]).cast(value, dtypes.FLOAT)


def _widen_attributes(node: Node, halves: frozenset[int]) -> None:
    for name, content in node.attrs.items():
        if name in RESULT_TYPE_ATTRIBUTES and content in halves:
            node.attrs[name] = dtypes.FLOAT
        elif isinstance(content, Tensor) and content.dtype in halves:
            node.attrs[name] = _widened(content)


def _widened(tensor: Tensor) -> Tensor:
    return Tensor(dtypes.FLOAT, tensor.shape, lambda: tensor.numpy().astype(np.float32))
