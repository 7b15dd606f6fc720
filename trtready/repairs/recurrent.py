"""RNN, GRU and LSTM in forms that TensorRT refuses or misreads."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import clamped, fixed, operands, part, plus, size, trailing
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, rule
from trtready.target import classic_parser, layers

Function = Callable[[Value], Value]

_USUAL = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_PARAMETERS: dict[str, dict[str, float]] = {
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Relu": {},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "Sigmoid": {},
    "Softplus": {},
    "Softsign": {},
    "Tanh": {},
    "ThresholdedRelu": {"alpha": 1.0},
}
_SPELLINGS = {name.lower(): name for name in _PARAMETERS}


@rule(layers.batch_first, kind="exact")
def batch_first(node: Node, op: Ops) -> list[Value]:
    """A recurrent layer has `layout=1`, which TensorRT ignores. Its operands are transposed around layout 0."""
    inputs = [op.Transpose(v, perm=[1, 0, 2]) if v and index in (0, 5, 6) else v for index, v in enumerate(node.inputs)]
    whole, *states = op.redo(node, inputs, layout=None)
    return [op.Transpose(whole, perm=[2, 0, 1, 3]), *(op.Transpose(state, perm=[1, 0, 2]) for state in states)]


@rule(layers.empty_sequence, kind="exact", waives=True)
def empty_sequence(node: Node, op: Ops) -> list[Value]:
    """A recurrent layer has initial states, and lengths that may be 0. The last states of such a row are set to zero.

    That is what ONNX Runtime gives, where TensorRT would hand the initial states on.
    """
    whole, *states = op.redo(node)
    is_empty = trailing(op, op.Equal(node[4], 0), 1)
    return [whole, *(op.Where(is_empty, 0, state) for state in states)]


@rule(layers.unusual_cell, classic_parser.activation_parameters, kind="rounding", general=True)
def unusual_cell(node: Node, op: Ops) -> list[Value]:
    """A recurrent layer has coupled gates, a clip or activations that TensorRT refuses or misreads.

    It becomes a Loop over its own formulas, which is also what TensorRT makes of the usual ones.
    """
    functions = _activations(node, op)
    directions = {"reverse": [True], "bidirectional": [False, True]}.get(node.attrs.get("direction", ""), [False])
    passes = [
        _run(node, op, index, backwards, [next(functions) for _ in _USUAL[node.op]])
        for index, backwards in enumerate(directions)
    ]
    outputs, *states = zip(*passes, strict=True)
    return [_stacked(op, outputs, 1), *(_stacked(op, state, 0) for state in states)]


def _stacked(op: Ops, values: Sequence[Value], axis: int) -> Value:
    return op.Concat(*(op.Unsqueeze(value, [axis]) for value in values), axis=axis)


def _activations(node: Node, op: Ops) -> Iterator[Function]:
    given = {name: iter(node.attrs.get(f"activation_{name}", ())) for name in ("alpha", "beta")}

    def function(name: str, attrs: dict[str, Any]) -> Function:
        return lambda x: op.multi(name, 1, x, **attrs)[0]

    for written in node.attrs.get("activations") or _USUAL[node.op] * 2:
        if written.lower() not in _SPELLINGS:
            raise Decline(f"its activation {written!r} is not one that ONNX defines")
        name = _SPELLINGS[written.lower()]
        yield function(name, {key: next(given[key], default) for key, default in _PARAMETERS[name].items()})


def _run(node: Node, op: Ops, index: int, backwards: bool, functions: list[Function]) -> list[Value]:
    """Run one direction of the layer. Return every step's output, and the last states."""
    x, lengths, width = node[0], node.optional(4), fixed(node[2], 2, "hidden size")
    own = [
        op.Gather(value, index) if value and place not in (0, 4) else None
        for place, value in enumerate(operands(node, 8))
    ]
    _, weights, recurrence, biases, _, *states, peepholes = own
    assert weights is not None and recurrence is not None
    bias, state_bias = op.multi("Split", 2, biases, num_outputs=2) if biases else (None, None)
    projected, steps = plus(op, op.MatMul(x, op.Transpose(weights)), bias), size(op, x, 0)
    zeros = op.full([size(op, x, 1), width], 0, x.dtype)
    cell = _Cell(node, op, width, functions, op.Transpose(recurrence), state_bias, peepholes)

    def body(count: Value, _: Value, *old: Value) -> list[Value]:
        going = op.constant(True)
        time = op.Sub(op.Sub(steps, 1), count) if backwards else count
        new = cell.step(op.Gather(projected, time), *old)
        if lengths is None:
            return [going, *new, new[0]]
        live = trailing(op, op.Less(time, op.cast(lengths, dtypes.INT64)), 1)
        return [going, *(op.Where(live, a, b) for a, b in zip(new, old, strict=True)), op.Where(live, new[0], 0)]

    *last, outputs = op.loop(steps, None, [state or zeros for state in states[: 1 + (node.op == "LSTM")]], body)
    return [op.Slice(outputs, [-1], [-(2**63)], [0], [-1]) if backwards else outputs, *last]


class _Cell:
    """One time step of one direction, by the formulas in ONNX's definition of the layer."""

    def __init__(
        self,
        node: Node,
        op: Ops,
        width: int,
        functions: list[Function],
        recurrence: Value,
        bias: Value | None,
        peepholes: Value | None,
    ) -> None:
        self.node, self.op, self.width, self.functions = node, op, width, functions
        self.recurrence, self.bias, self.peepholes = recurrence, bias, peepholes

    def step(self, given: Value, hidden: Value, memory: Value | None = None) -> list[Value]:
        op, attrs = self.op, self.node.attrs
        echo = plus(op, op.MatMul(hidden, self.recurrence), self.bias)
        total = op.Add(given, echo)
        if self.node.op == "RNN":
            return [self._apply(0, total)]
        if memory is None:
            update, reset = self._apply(0, self._gate(total, 0)), self._apply(0, self._gate(total, 1))
            if attrs.get("linear_before_reset"):
                recalled = op.Mul(reset, self._gate(echo, 2))
            else:
                recalled = op.MatMul(op.Mul(reset, hidden), self._gate(self.recurrence, 2))
                recalled = plus(op, recalled, self.bias and self._gate(self.bias, 2))
            candidate = self._apply(1, op.Add(self._gate(given, 2), recalled))
            return [op.Add(op.Mul(op.Sub(1, update), candidate), op.Mul(update, hidden))]
        admit = self._peeping(total, 0, memory)
        keep = op.Sub(1, admit) if attrs.get("input_forget") else self._peeping(total, 2, memory)
        memory = op.Add(op.Mul(keep, memory), op.Mul(admit, self._apply(1, self._gate(total, 3))))
        return [op.Mul(self._peeping(total, 1, memory), self.functions[2](memory)), memory]

    def _gate(self, x: Value, index: int) -> Value:
        return part(self.op, x, -1, index * self.width, (index + 1) * self.width)

    def _apply(self, function: int, x: Value) -> Value:
        clip = self.node.attrs.get("clip")
        return self.functions[function](x if clip is None else clamped(self.op, x, -clip, clip))

    def _peeping(self, total: Value, index: int, memory: Value) -> Value:
        peep = self.peepholes and self.op.Mul(self._gate(self.peepholes, index), memory)
        return self._apply(0, plus(self.op, self._gate(total, index), peep))
