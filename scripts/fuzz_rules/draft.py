"""What a generator writes on: random choices, tensors and nodes."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtready.graph import schemas

from .sizes import RUNS, Size, at, is_static, least
from .values import between, exactly, ordinary

GENERATORS = {}
"""By name. Each takes a `Draft`, and returns the name of its output, or a list of them."""


def generator(function):
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
    GENERATORS[name] = function
    return function


@dataclass
class Input:
    """One input of the model."""

    dtype: np.dtype
    shape: list
    fill: Callable


class Draft:
    """A graph in the making. `g.Relu(x)` adds a node, and a tensor is its name.

    Numbers and arrays among a node's operands become constants, and attributes that are None are left out.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numpy = np.random.default_rng(self.random.getrandbits(64))
        self.opset = self.random.randint(schemas.OLDEST, schemas.NEWEST)
        self.domains = {}
        self.nodes = []
        self.inputs = {}
        self.constants = {}
        self.options = {}
        """Options of `prepare` that the model needs."""
        self.twin = None
        """For nodes that no runtime has: the tensors that compute the same in standard operators."""
        self.formula = None
        """Or else a NumPy function that computes it, and the tensors that it takes."""
        self.targets = ["rtx", "rtx", "rtx", "rtx", "tensorrt", "tensorrt:11.1"]
        self.spoil = None
        """A function that edits the finished model. The nodes then stay at the top level."""
        self.stacks = False
        """Whether a Loop stacks a result from each pass."""
        self._numbers = itertools.count()
        self._size_names = {}
        self._dynamic_share = self.pick([0, 0.3, 0.6, 1])

    def pick(self, choices):
        """Return one of a list, or one of the words of a string."""
        return self.random.choice(choices.split() if isinstance(choices, str) else list(choices))

    def int(self, low, high):
        return self.random.randint(low, high)

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def chance(self, share=0.5):
        return self.random.random() < share

    def maybe(self, content, share=0.6):
        return content if self.chance(share) else None

    def flag(self):
        """Return a switch that is off, on or left out."""
        return self.pick([None, 0, 1, 1])

    def opsets(self, oldest, newest=schemas.NEWEST):
        """Choose the model's opset."""
        self.opset = self.int(oldest, max(oldest, newest))

    def size(self, low=1, high=5):
        """Return a number or a dynamic size. If `low` is 0, that is rare."""

        def draw():
            return 0 if low == 0 and self.chance(0.1) else self.int(max(low, 1), high)

        return Size(tuple(draw() for _ in range(RUNS))) if self.chance(self._dynamic_share) else draw()

    def dynamic(self, low, high):
        return Size(tuple(self.ints(RUNS, low, high)))

    def shape(self, fewest=1, most=4, low=1, high=5):
        return [self.size(low, high) for _ in range(self.int(fewest, most))]

    def broadcast(self, shape):
        """Return a shape that broadcasts to this one."""
        return [self.pick([1, size, size]) for size in shape[self.int(0, len(shape)) :]]

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def axes(self, rank, fewest=1):
        chosen = self.random.sample(range(rank), self.int(min(fewest, rank), rank))
        return [axis - self.pick([0, rank]) for axis in chosen]

    def name(self, prefix="t"):
        return f"{prefix}{next(self._numbers)}"

    def size_name(self, size):
        return self._size_names.setdefault(size, f"n{len(self._size_names)}")

    def input(self, dtype, shape, fill=ordinary):
        """Add an input. The first is the one that changes from pass to pass in a loop."""
        name = self.name("x")
        self.inputs[name] = Input(np.dtype(dtype), list(shape), fill)
        return name

    def constant(self, content, dtype=None):
        array = np.asarray(content, dtype)
        if dtype is None and not isinstance(content, np.ndarray | np.generic) and array.dtype.kind == "f":
            array = array.astype(np.float32 if array.size else np.int64)
        name = self.name("c")
        self.constants[name] = array
        return name

    def weight(self, dtype, shape, fill=ordinary):
        return self.constant(self.draw(Input(np.dtype(dtype), shape, fill), 0))

    def operand(self, dtype, shape, fill=ordinary):
        """Add a constant or an input."""
        return (self.weight if is_static(shape) and self.chance() else self.input)(dtype, shape, fill)

    def indices(self, shape, length, dtype="int64", negative=True):
        """Add a constant or an input of positions along an axis of this length."""
        if is_static(shape) and self.chance():
            return self.weight(dtype, shape, between(-least(length) * negative, least(length) - 1))
        return self.input(dtype, shape, between(length * -negative, length - 1))

    def sizes(self, sizes):
        """Return an int64 vector of these sizes. Dynamic ones are read from a shape, or from an input's contents."""
        if is_static(sizes):
            return self.constant(sizes, np.int64)
        if self.chance(0.2):
            return self.input("int64", [len(sizes)], exactly(sizes))
        parts = [self.Shape(self.input("float32", [size])) if isinstance(size, Size) else [size] for size in sizes]
        return self.Concat(*parts, axis=0)

    def draw(self, port, run):
        shape = tuple(at(port.shape, run))
        numbers = np.asarray(port.fill(self.numpy, port.dtype, shape, run))
        if port.dtype == np.float64:  # Narrowing may round an input. That must not be what flips a comparison.
            numbers = numbers.astype(np.float32)
        return numbers.astype(port.dtype)

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **attributes: self.node(op, *operands, **attributes)

    def node(self, op, /, *operands, outputs=None, **attributes):
        """Add a node, whose operator may be `domain::name`. With `outputs`, return a list of that many."""
        domain, op = schemas.split(op)
        if domain:
            self.domains.setdefault(domain, 1)
        names = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in operands]
        while names and not names[-1]:
            names.pop()
        results = [self.name() for _ in range(outputs or 1)]
        given = {
            key: numpy_helper.from_array(content) if isinstance(content, np.ndarray) else content
            for key, content in attributes.items()
            if not (content is None or (isinstance(content, list) and not content))
        }
        self.nodes.append(helper.make_node(op, names, results, self.name(op), domain=domain, **given))
        return results if outputs else results[0]

    def cast(self, x, dtype):
        return self.Cast(x, to=self.element_type(dtype))

    @staticmethod
    def element_type(dtype):
        return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def subgraph(self, body, *types):
        """Return the graph that `body` writes. Each of its inputs has a type, or a pair of a type and a shape."""
        outer, self.nodes = self.nodes, []
        inputs = [self.describe(self.name("s"), *(kind if isinstance(kind, tuple) else [kind])) for kind in types]
        results = [self.Identity(result) for result in as_list(body(*(info.name for info in inputs)))]
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, self.name("g"), inputs, [onnx.ValueInfoProto(name=name) for name in results])

    def branch(self, condition, then, otherwise):
        """Add an If whose branches the two functions write, and return its outputs."""
        first, second = self.subgraph(then), self.subgraph(otherwise)
        return self.If(condition, then_branch=first, else_branch=second, outputs=len(first.output))

    def loop(self, trips, condition, state, body):
        """Add a Loop. `state` pairs each first value with its type, and `body(index, going, *state)` is as in ONNX."""
        graph = self.subgraph(body, ("int64", []), ("bool", []), *(kind for _, kind in state))
        self.stacks |= len(graph.output) > len(state) + 1
        first = [value for value, _ in state]
        return self.Loop(trips, condition, *first, body=graph, outputs=len(graph.output) - 1)

    def describe(self, name, dtype, shape=None):
        if isinstance(dtype, onnx.TypeProto):
            return helper.make_value_info(name, dtype)
        dims = shape and [self.size_name(size) if isinstance(size, Size) else size for size in shape]
        return helper.make_tensor_value_info(name, self.element_type(dtype), dims)

    def model(self, outputs, types=()):
        """Return the model that computes these tensors, which may be given their types."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(name for inner in with_inner([node]) for name in inner.input)
        graph = helper.make_graph(
            nodes[::-1],
            "main",
            [self.describe(name, port.dtype, port.shape) for name, port in self.inputs.items() if name in needed],
            list(map(self.describe, outputs, types)) or [onnx.ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in needed],
        )
        opsets = [helper.make_opsetid(*pair) for pair in {"": self.opset, **self.domains}.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=schemas.ir_version(schemas.NEWEST))


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def with_inner(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from with_inner(attribute.g.node)
