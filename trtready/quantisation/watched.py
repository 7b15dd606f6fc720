"""Which tensors show what quantising costs, and the form of a model that hands them out."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from trtready.checks.excuses.holding import decides
from trtready.checks.excuses.rows import selected_axis
from trtready.checks.excuses.thresholds import last_decisions
from trtready.checks.loss import Labels, Logits, Meter, Numbers
from trtready.checks.meaning import Meaning, meanings_in
from trtready.graph import Model, Node, Value, dtypes
from trtready.graph.clone import clone
from trtready.graph.edit import Editor
from trtready.graph.operators import READS_ONLY_SHAPES
from trtready.graph.walk import downstream, reads, upstream, with_inner
from trtready.precision import PRODUCTS

_EXTRA, _HELD = "trtready::watched/", "trtready::held/"
_ROUNDINGS = ("Cast", "Ceil", "Floor", "QuantizeLinear", "Round")
_LEAST_VOCABULARY = 1000


@dataclass(frozen=True, eq=False)
class Watched:
    """One tensor whose loss is measured."""

    key: str
    """Its name among the outputs of `Watch.exposed`."""
    value: Value
    output: str
    """The model's output that it is or decides."""
    meaning: Meaning
    is_label: bool = False
    is_held: bool = False
    """Whether it is measured with the reference's selections in the place of the model's own."""
    is_second_view: bool = False
    """Whether it is also watched as logits, which was a guess. A Softmax hides all but the largest few numbers."""

    def meter(self) -> Meter:
        if self.is_label:
            return Labels()
        if self.meaning.classes is not None and not self.meaning.probabilities:
            return Logits(self.meaning.classes)
        return Numbers(self.meaning, _channel_axis(self.value, self.meaning))


class Watch:
    """The tensors to watch in one model, and in any copy of it whose nodes have kept their names.

    Rows that the data selects, such as detections, cannot be compared place by place. So the selections are held at
    the reference's, and the scores that they are made from are watched too.
    """

    def __init__(self, model: Model) -> None:
        graph, meaning = model.graph, meanings_in(model)
        weighted = [value for node in graph.nodes if _has_weights(node) for value in node.outputs]
        moving = downstream(graph, weighted, lambda node: node.op not in READS_ONLY_SHAPES)
        outputs = {name: value for name, value in zip(model.output_names, graph.outputs, strict=True) if value.node}
        selected = {name: upstream([value]) for name, value in outputs.items() if _is_selected(value)}
        choices = [node for node in graph.nodes if _chooses(node) and not moving.isdisjoint(reads(node))]
        held = {node: name for node in choices for name, before in reversed(selected.items()) if node in before}
        self._held = [(node.name, index) for node in held for index in _choices_made(node)]
        chosen = downstream(graph, [value for node in held for value in node.outputs])
        fresh_choices = downstream(graph, [v for node in choices for v in node.outputs], lambda n: not _has_weights(n))

        self.tensors: list[Watched] = []
        deciders = {node: name for node, name in held.items() if fresh_choices.isdisjoint(reads(node))}
        for name, value in outputs.items():
            decisions = [] if name in selected else last_decisions(value)
            is_label = value.dtype not in dtypes.FLOATS or (bool(decisions) and _is_whole(value))
            tensor = Watched(name, value, name, meaning(name), is_label, value in chosen)
            self.tensors += _views(replace(tensor, is_label=False) if _is_pixels(value, decisions) else tensor)
            deciders |= dict.fromkeys(decisions if is_label else (), name)
        self._extra: dict[Value, tuple[str, int]] = {}
        for node, name in deciders.items():
            for value in reads(node):
                is_new = value not in self._extra and value not in outputs.values()
                if is_new and value in moving and value.dtype in dtypes.FLOATS and value.node:
                    self._extra[value] = node.name, reads(node).index(value)
                    scores = _as_read_by(node, value, meaning(value.name))
                    self.tensors.append(Watched(_EXTRA + value.name, value, name, scores, is_held=value in chosen))

    def fits(self, model: Model) -> bool:
        """Whether another model has all the nodes that are held or watched."""
        names = {node.name for node in model.graph.nodes}
        return all(name in names for name, _ in (*self._held, *self._extra.values()))

    def exposed(self, model: Model, holds: bool) -> Model:
        """Return a copy whose outputs are all that is watched. The selections are further outputs, or with `holds`
        further inputs."""
        if not self._held and not self._extra:
            return model
        copy = clone(model).model
        nodes = {node.name: node for node in copy.graph.nodes}
        more = {_EXTRA + value.name: reads(nodes[name])[index] for value, (name, index) in self._extra.items()}
        for name, index in self._held:
            value, key = nodes[name].outputs[index], f"{_HELD}{name}/{index}"
            if holds:
                copy.graph.inputs.append(given := Value(key, value.dtype, value.shape))
                value.replace_with(given)
            else:
                more[key] = value
        with Editor(copy) as edit:
            results = [edit.at_end(copy.graph).add_like(value, "Identity", value) for value in more.values()]
        copy.graph.exit.set_inputs([*copy.graph.outputs, *results])
        copy.output_names = [*copy.output_names, *more]
        copy.graph.prune()
        return copy


def _views(tensor: Watched) -> list[Watched]:
    """An output that only its name, or only its shape, shows to be logits is judged both as those and as numbers."""
    meaning, shape = tensor.meaning, tensor.value.shape or ()
    if tensor.is_label or meaning.probabilities or tensor.value.made_by("LogSoftmax"):
        return [tensor]
    is_named = "logit" in tensor.output.lower()
    numbers = replace(tensor, meaning=replace(meaning, classes=None), is_second_view=True)
    if meaning.classes is not None:
        return [tensor] if is_named else [tensor, numbers]
    if is_named and len(shape) in (2, 3) and isinstance(shape[-1], int) and shape[-1] > 1:
        logits = replace(tensor, meaning=replace(meaning, classes=len(shape) - 1))
        return [logits] if _scores_tokens(tensor.value, shape[-1]) else [logits, numbers]
    return [tensor]


def _scores_tokens(value: Value, classes: int) -> bool:
    """Whether there is one logit for each row of an embedding table, as in a language model.

    A Softmax reads those, to which a row's offset means nothing. Other logits may each go to a Sigmoid.
    """
    tables = (node[0] for node in upstream([value]) if node.op == "Gather" and not node[0].from_data)
    return classes >= _LEAST_VOCABULARY and any(table.shape and table.shape[0] == classes for table in tables)


def _has_weights(node: Node) -> bool:
    return any(inner.op in PRODUCTS or (inner.op == "Gather" and _is_table(inner[0])) for inner in with_inner(node))


def _is_table(value: Value) -> bool:
    return value.tensor is not None and value.dtype in dtypes.FLOATS and value.rank == 2


def _chooses(node: Node) -> bool:
    """A loop that computes and decides in turn, as a decoder does, cannot be held: its outputs count as they are."""
    is_lowered_nms = _is_nms(node) and node.op not in ("If", "Scan")
    return decides(node) and node.op != "QuantizeLinear" and (is_lowered_nms or not _has_weights(node))


def _choices_made(node: Node) -> Iterable[int]:
    return [1] if node.op == "TopK" else range(len(node.outputs))


def _is_nms(node: Node) -> bool:
    return "NonMaxSuppression" in node.origin[1] or "NMS" in node.origin[1]


def _is_selected(value: Value) -> bool:
    return selected_axis(value) is not None or any(map(_is_nms, upstream([value])))


def _is_whole(value: Value) -> bool:
    """Whether a float tensor is a cast of labels or of a mask, in another shape at most."""
    while node := value.made_by("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"):
        value = node[0]
    return value.dtype not in dtypes.FLOATS


def _is_pixels(value: Value, decisions: Collection[Node]) -> bool:
    """Bytes that were rounded from real numbers are amounts, of which most move by one however small the loss."""
    return value.dtype == dtypes.UINT8 and bool(decisions) and all(node.op in _ROUNDINGS for node in decisions)


def _as_read_by(node: Node, value: Value, meaning: Meaning) -> Meaning:
    """What ArgMax chooses from is taken for logits."""
    if node.op == "ArgMax" and value.shape and not meaning.probabilities:
        return replace(meaning, classes=node.attrs.get("axis", 0) % value.rank)
    return meaning


def _channel_axis(value: Value, meaning: Meaning) -> int | None:
    """Return the shortest axis along which parts were joined; else axis 1 of a picture, or else the last."""
    shape = value.shape or ()
    fixed = {axis: size for axis, size in enumerate(shape) if isinstance(size, int) and axis}
    return next((axis for axis in _likely_channels(len(shape), fixed, meaning.cuts) if axis in fixed), None)


def _likely_channels(rank: int, fixed: dict[int, int], cut: Collection[int]) -> Iterator[int]:
    yield from sorted((axis for axis in cut if axis in fixed), key=fixed.__getitem__)
    yield from (1, rank - 1) if rank > 3 else (rank - 1, 1)
