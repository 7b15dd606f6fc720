"""What the driver did and what it could not do, as data for the report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from trtready.graph import EXIT, Model, Node, Value, dtypes, schemas
from trtready.graph.dims import Symbol
from trtready.report.findings import Blocker, Repair, Sketch
from trtready.rewrite.driver import Use
from trtready.rewrite.rule import Rule
from trtready.target import Target, limits
from trtready.target.boundary import boundary_refusal
from trtready.target.sizes import MOST_TOP_K, most_kept

MOST_NAMED = 50
_MOST_OPERANDS, _FEW_NUMBERS = 4, 6
_MOST_NEIGHBOURS = 4
_INVALID = "The model cannot run as it is: export it again, or mend the node with --surgery."


def repairs_of(model: Model, uses: Iterable[Use], rules: Mapping[str, Rule]) -> list[Repair]:
    """Return one entry for each rule that was used, with a sketch of its first use."""
    found: dict[str, Repair] = {}
    mended = (Use(rule, str(place)) for rule, places in model.mended.items() for place in places)
    for use in (*mended, *uses):
        if use.rule not in found:
            rule = rules[use.rule]
            # A node that was changed in place no longer shows what it was.
            before = [sketch(use.before, use.before.origin[0])] if use.before and not use.before.alive else []
            after = [node for node in use.after if node.alive] or use.after
            found[use.rule] = Repair(rule.name, rule.kind, rule.summary, 0, [], before, list(map(sketch, after)))
        repair = found[use.rule]
        repair.count += 1
        if len(repair.nodes) < MOST_NAMED and use.place not in repair.nodes:
            repair.nodes.append(use.place)
    return list(found.values())


def blockers_of(model: Model, target: Target) -> list[Blocker]:
    """Return every node that is still in the way, once for each cause.

    Raise `InternalError` if a bug of ours stopped the repair of such a node, since the model is not to blame.
    """
    found = {(blocker.node, blocker.reason): blocker for blocker in _at_the_boundary(model)}
    for node in model.graph.walk():
        if not (node.fault or node.refusals):
            continue
        if node.crash:
            raise node.crash
        causes = [(entry.reason, entry.hint) for entry in map(limits().__getitem__, target.refusals(node))]
        if node.fault:
            causes = [(f"The node {node.fault}.", _INVALID)]
        if node.declined and causes:
            why, hint = node.declined
            causes[0] = f"{causes[0][0]} Not repaired: {why.rstrip('.')}.", hint or causes[0][1]
        for reason, hint in causes:
            if (node.origin[0], reason) not in found:
                found[node.origin[0], reason] = blocker_at(node, reason, hint)
    return list(found.values())


def blockers_in_profiles(model: Model, profiles: Sequence[Sequence[Mapping[Symbol, int]]]) -> list[Blocker]:
    """Return each TopK whose dynamic count may pass TensorRT's limit. A profile is its min, opt and max sizes."""
    spans = [{symbol: (low[symbol], high[symbol]) for symbol in high} for low, _, high in profiles]
    reason = f"TensorRT's TopK keeps {MOST_TOP_K} elements at most, and this one may keep more."
    hint = "Give the range of every dynamic size with --dim, so that it can be repaired, or limit K in the export."
    return [
        blocker_at(node, reason, hint)
        for node in model.graph.walk()
        if node.op == "TopK" and not (node.fault or node.refusals) and node[0].shape and node.output.shape
        if any(most_kept(node, ranges) > MOST_TOP_K for ranges in spans)
    ]


def _at_the_boundary(model: Model) -> Iterator[Blocker]:
    graph = model.graph
    ports = [("input", value.name, value, next(iter(value.consumers()), None)) for value in graph.inputs]
    ports += [
        ("output", name, value, value.node) for name, value in zip(model.output_names, graph.outputs, strict=True)
    ]
    for side, name, value, node in ports:
        if (refusal := boundary_refusal(value, side)) is not None:
            maker, op = node.origin if node and node.op != EXIT else (name, side.capitalize())
            op = schemas.split(op)[1]
            yield Blocker(
                maker, op, f"The {side} {name!r} {refusal[0]}.", refusal[1], name, neighbourhood(node) if node else []
            )


def blocker_at(node: Node, reason: str, hint: str) -> Blocker:
    name, op = node.origin
    if op != node.op:
        reason = f"{reason} (In the {node.op} that stands for part of this node.)"
    return Blocker(name, schemas.split(op)[1], reason, hint, neighbourhood=neighbourhood(node))


def neighbourhood(node: Node) -> list[Sketch]:
    before = dict.fromkeys(value.node for value in node if value.node)
    after = dict.fromkeys(n for value in node.outputs for n in value.consumers() if n.op != EXIT)
    return [
        *map(sketch, [*before][:_MOST_NEIGHBOURS]),
        sketch(node, node.origin[0]),
        *map(sketch, [*after][:_MOST_NEIGHBOURS]),
    ]


def sketch(node: Node, name: str = "") -> Sketch:
    """Return a node as the report draws it: without constants, and with unnamed tensors named after their nodes."""

    def label(maker: Node | None) -> str:
        return f"{maker.origin[0]}/{maker.op}" if maker else "input"

    inputs = [value.name or label(value.node) for value in node if value.tensor is None]
    outputs = [value.name or label(node) for value in node.outputs]
    operands = [_described(value)[:80] for value in list(node)[:_MOST_OPERANDS]]
    plain = {key: item for key, item in node.attrs.items() if isinstance(item, int | float | str | tuple)}
    attributes = [f"{key}={item:g}" if isinstance(item, float) else f"{key}={item}"[:80] for key, item in plain.items()]
    return Sketch(
        name or node.name or label(node), schemas.split(node.op)[1], inputs[:8], outputs[:8], operands, attributes[:8]
    )


def _described(value: Value) -> str:
    """Return a tensor's type and shape, or the numbers of a short constant."""
    kind = dtypes.name(value.dtype)
    if value.tensor and value.tensor.size <= _FEW_NUMBERS and value.dtype in dtypes.PLAIN:
        numbers = ", ".join(f"{number:g}" for number in value.tensor.numpy().astype(float).flat)
        return f"{kind} {'[' * value.rank}{numbers}{']' * value.rank}"
    return f"{kind}{'' if value.shape is None else list(value.shape)}"
