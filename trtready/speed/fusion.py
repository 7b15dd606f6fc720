"""Write an attention in the one spelling that TensorRT always fuses."""

from collections.abc import Sequence
from typing import Any

from trtready.graph import Node, Value, dtypes
from trtready.graph.dims import Dim
from trtready.repairs.shared import any_in_row, part, reshaped
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import rule
from trtready.speed.attention import LAYOUTS, Attention, Step, attention_ending_in
from trtready.speed.axes import HEAD, KEY, QUERY, Axes, Labelled, Labels, axes_of
from trtready.speed.fusibility import Change, change_by, is_misspelt, is_shared_by_the_batch, limit_on, padded_head_size

_SPARE_AXES = ("spare batch", "spare heads")
"""Axes of size 1, for scores that have fewer than the four axes that TensorRT fuses at dynamic sizes."""


def misspelling(node: Node) -> tuple[Attention, Axes] | None:
    """Return the attention that ends in this node, if only its spelling keeps TensorRT from fusing it."""
    attention = attention_ending_in(node)
    axes = attention and not limit_on(attention) and axes_of(attention)
    return (attention, axes) if attention and axes and is_misspelt(attention, axes) else None


@rule("MatMul Einsum", kind="rounding")
def misspelt_attention(node: Node, op: Ops) -> Value | None:
    """A half-precision attention is spelled in a way that TensorRT does not fuse. It is written so that it does.

    Transposes and reshapes between the two products go, and the scores get four axes. A guard for masked rows, a head
    mask or a key mask after the Softmax moves to the result or to the values. A tanh soft cap is written with Exp, in
    float32. Heads are padded with zeros where they are too small, or differ between keys and values.

    Where the values hold an infinity or NaN, a row that a guard zeroes is now 0 and not NaN.
    """
    found = misspelling(node)
    return _Writer(op, *found).write() if found else None


class _Writer:
    """Writes one attention anew, with the axes of its scores in the order batch, queries, keys."""

    def __init__(self, op: Ops, attention: Attention, axes: Axes) -> None:
        self._op, self._attention, self._axes = op, attention, axes
        self._spare = _SPARE_AXES[len(axes.batch) :]
        self._batch = *self._spare, *axes.batch
        self._order = *self._batch, QUERY, KEY

    def write(self) -> Value:
        op, attention, axes = self._op, self._attention, self._axes
        queries = self._padded(self._arranged(axes.queries, (*self._batch, QUERY, HEAD)))
        keys = self._for_each_query(axes.keys, self._padded(self._arranged(axes.keys, (*self._batch, KEY, HEAD))))
        scores = standing_for(op, attention.first, "MatMul", [queries, self._swapped(keys)])
        for step in attention.before:
            scores = self._repeated(step, scores)
        weights = standing_for(op, attention.softmax, "Softmax", [scores], axis=-1)

        changes = [(step, change_by(step, attention, axes)) for step in attention.after]
        values = self._values()
        for step, change in changes:
            if change is Change.KEYS:
                values = self._applied(step, values, self._swapped(self._factor(step)))
        values = self._for_each_query(axes.values, self._padded(values))
        result = self._unpadded(op.MatMul(op.cast(weights, values.dtype), values))
        for step, change in changes:
            result = self._changed(step, change, result)
        return self._as_before(result)

    def _repeated(self, step: Step, scores: Value) -> Value:
        """Return the scores after a step that came before the Softmax."""
        op, node = self._op, step.node
        if node.op in LAYOUTS:
            return scores
        if node.op == "Tanh":
            grown = op.Exp(op.Mul(op.cast(scores, dtypes.FLOAT), 2.0))
            return op.cast(op.Sub(1.0, op.Div(2.0, op.Add(grown, 1.0))), scores.dtype)
        operands = [
            scores if position == step.position else value and self._beside_the_scores(value, step)
            for position, value in enumerate(node.inputs)
        ]
        return standing_for(op, node, node.op, operands, **node.attrs)

    def _changed(self, step: Step, change: Change | None, result: Value) -> Value:
        """Return the result after what a step did to whole rows of the probabilities."""
        op = self._op
        if change is Change.NAN_ROWS:
            return op.Where(op.IsNaN(result), 0, result)
        if change is Change.ROWS:
            return self._applied(step, result, self._factor(step))
        if step.node.op == "Where":
            return op.Where(any_in_row(op, self._factor(step), true=step.position == 1), result, 0)
        return result

    def _factor(self, step: Step) -> Value:
        """Return the condition or the factor of a step after the Softmax."""
        return self._beside_the_scores(step.node[0 if step.node.op == "Where" else 1 - step.position], step)

    def _applied(self, step: Step, x: Value, factor: Value) -> Value:
        op = self._op
        if step.node.op == "Where":
            return op.Where(factor, x, 0) if step.position == 1 else op.Where(factor, 0, x)
        return op.cast(op.multi(step.node.op, 1, op.cast(x, factor.dtype), factor)[0], x.dtype)

    def _beside_the_scores(self, other: Value, step: Step) -> Value:
        """Return another operand of a step, laid out as the new scores are."""
        anchor = self._axes.anchors[step.node]
        if not other.rank:
            return other
        if step.operand.dims != anchor.value.dims:
            other = self._regrouped(other, step.operand, anchor.value)
        return self._arranged(Labelled(other, anchor.labels[len(anchor.labels) - other.rank :]), self._order)

    def _regrouped(self, x: Value, old: Value, new: Value, own: int = 0) -> Value:
        """Return a tensor that broadcasts against `old` as one that does against `new`, a reshape of `old`.

        The last axes that the two have in common stay as they are, and always the last `own`.
        """
        op = self._op
        pairs = zip(reversed(old.dims), reversed(new.dims), strict=False)
        common = max(own, next((index for index, (a, b) in enumerate(pairs) if a != b), min(old.rank, new.rank)))
        x = op.Unsqueeze(x, range(old.rank - x.rank)) if x.rank < old.rank else x
        leading = old.rank - common
        if all(dim == 1 for dim in x.dims[:leading]):
            return op.Squeeze(x, range(leading)) if leading else x
        spread = op.Expand(x, op.pack(*self._sizes(old, range(leading)), *[1] * common))
        return reshaped(
            op, spread, *self._sizes(new, range(new.rank - common)), *self._sizes(x, range(leading, x.rank))
        )

    def _values(self) -> Value:
        axes, second = self._axes, self._attention.second
        if axes.regrouped is None:
            return self._arranged(axes.values, (*self._batch, KEY, HEAD))
        values = self._arranged(axes.values, (*axes.regrouped, KEY, HEAD))
        values = self._regrouped(values, second.operand, axes.anchors[second.node].value, own=2)
        return self._arranged(Labelled(values, (*axes.batch, KEY, HEAD)[-values.rank :]), (*self._batch, KEY, HEAD))

    def _as_before(self, result: Value) -> Value:
        """Return the result with the axes that the second product gave it."""
        op, axes, batch = self._op, self._axes, self._batch
        if axes.regrouped is not None:
            batch, weights = axes.regrouped, self._attention.second.operand
            sizes = [*self._sizes(weights, range(weights.rank - 1)), *self._sizes(result, [result.rank - 1])]
            result = reshaped(op, result, *sizes)
        elif self._spare:
            batch, result = axes.batch, op.Squeeze(result, range(len(self._spare)))
        return self._arranged(Labelled(result, (*batch, QUERY, HEAD)), axes.result.labels)

    def _for_each_query(self, operand: Labelled, x: Value) -> Value:
        """Return keys or values, repeated for each batch of queries where TensorRT would not do that itself."""
        if not is_shared_by_the_batch(operand, self._axes):
            return x
        queries = self._axes.queries
        places = [queries.labels.index(label) if label in queries.labels else None for label in self._batch]
        sizes = [1 if place is None else self._sizes(queries.value, [place])[0] for place in places]
        return self._op.Expand(x, self._op.pack(*sizes, 1, 1))

    def _padded(self, x: Value) -> Value:
        size = padded_head_size(self._axes)
        return x if size is None else self._op.Pad(x, [0] * (2 * x.rank - 1) + [size - x.dims[-1]])

    def _unpadded(self, result: Value) -> Value:
        size = self._axes.values.size(HEAD)
        return part(self._op, result, -1, 0, size) if isinstance(size, int) else result

    def _swapped(self, x: Value) -> Value:
        return self._op.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def _arranged(self, tensor: Labelled, order: Labels) -> Value:
        """Return the tensor with its axes in this order, and with one of size 1 for each label that it lacks."""
        x, labels = tensor
        if missing := [label for label in order if label not in labels]:
            x, labels = self._op.Unsqueeze(x, range(len(missing))), (*missing, *labels)
        return self._op.Transpose(x, perm=[labels.index(label) for label in order])

    def _sizes(self, x: Value, axes: Sequence[int]) -> list[int | Value]:
        """Return some of a tensor's sizes. Reading them from the products' operands lets the old scores be dropped."""

        def size(dim: Dim, axis: int) -> int | Value:
            if isinstance(dim, int):
                return dim
            source = next((operand for operand in self._attention.operands if dim in operand.dims), None)
            return self._op.dim(x, axis) if source is None else self._op.dim(source, source.dims.index(dim))

        return [size(x.dims[axis], axis) for axis in axes]


def standing_for(op: Ops, old: Node, operator: str, operands: Sequence[Value | None], **attrs: Any) -> Value:
    """Make a node that is reported under the name of an old one."""
    node = Node(operator, operands, attrs, name=old.name)
    node.origin, node.rules = old.origin, old.rules
    return op.emit(node)[0]
