"""Put an engine's layer list in the terms of the model: its attentions, its largest tensors, and what was missed."""

from collections.abc import Iterator
from dataclasses import replace

from trtready.graph import Node, dtypes
from trtready.graph.dims import evaluate
from trtready.profiles.cost import bytes_of
from trtready.profiles.sizing import Point
from trtready.report.engine import Engine, Kernel, LargeTensor, Miss
from trtready.report.precision import Precision
from trtready.rewrite.driver import Use
from trtready.rewrite.findings import MOST_NAMED
from trtready.rewrite.prepared import Prepared
from trtready.speed.attention import Attention, attentions_in
from trtready.speed.caches import shared_buffers, writes_a_cache
from trtready.speed.fusibility import Limit, limit_on
from trtready.speed.fusion import misspelling
from trtready.target import limits

_MOST_TENSORS = 8
_PASSED_OVER = "TensorRT's builder chose not to, as it may for a single head or for small sizes", ""


def explained(engine: Engine, prepared: Prepared, precision: Precision | None) -> Engine:
    """Return the engine with what only the model can tell."""
    engine = replace(engine, shared_buffers=shared_buffers(prepared.model))
    if engine.layers is None:
        return engine
    nodes = {node.name: node for node in prepared.model.graph.walk()}
    layers = [replace(kernel, origins=_origins(kernel, nodes)) for kernel in engine.layers]
    fused = {name for kernel in layers if kernel.kind == "attention" for name in kernel.nodes}
    apart = {name for kernel in layers for name in kernel.nodes} - fused
    unfused = [attention for attention in attentions_in(prepared.model) if attention.softmax.name in apart]
    return replace(
        engine,
        layers=layers,
        attentions=(engine.fused_attentions or 0) + len(unfused),
        largest_tensors=_largest(layers, nodes, prepared.plan.points[engine.profile][2]),
        misses=[
            *_unfused(unfused, precision),
            *_other_misses(engine, layers),
            *_costs_of_repairs(layers, nodes, prepared),
        ],
    )


def _origins(kernel: Kernel, nodes: dict[str, Node]) -> list[str]:
    return list(dict.fromkeys(nodes[name].origin[0] or name for name in kernel.nodes if name in nodes))


def _unfused(attentions: list[Attention], precision: Precision | None) -> Iterator[Miss]:
    groups: dict[tuple[str, str], list[str]] = {}
    for attention in attentions:
        groups.setdefault(_why(attention, precision), []).append(attention.softmax.origin[0])
    for (cause, cure), names in groups.items():
        what = "1 attention is" if len(names) == 1 else f"{len(names)} attentions are"
        yield Miss("attention", len(names), f"{what} not fused, because {cause}.", cure, list(dict.fromkeys(names)))


def _why(attention: Attention, precision: Precision | None) -> tuple[str, str]:
    limit = limit_on(attention)
    if limit is None and misspelling(attention.second.node):
        return "of a spelling that was not rewritten", "See `trtready rules misspelt_attention`."
    if limit is None:
        return _PASSED_OVER
    cause, cure = limit.value
    if limit is Limit.FLOAT32 and precision and precision.type != "fp32" and precision.kept:
        cure = "The precision section says why they stay in float32."
        cure += " Real --inputs may show that they need not." * (precision.inputs != "real")
    return cause, cure


def _other_misses(engine: Engine, layers: list[Kernel]) -> Iterator[Miss]:
    if expanded := [kernel for kernel in layers if kernel.runs_in == "expanded_weights"]:
        what = "1 product runs" if len(expanded) == 1 else f"{len(expanded)} products run"
        yield Miss(
            "weights",
            len(expanded),
            f"{what} in floating point, on quantised weights that another kernel expands on every run.",
            "Quantise the float model symmetrically: int8 or fp8 for each channel, or int4 in blocks.",
            list(dict.fromkeys(name for kernel in expanded for name in kernel.origins)),
        )
    if count := engine.round_trips_in_loops:
        what = "1 value is" if count == 1 else f"{count} values are"
        yield Miss("loop", count, f"{what} copied to the host on every pass of a loop, and the GPU waits for that.")


def _costs_of_repairs(layers: list[Kernel], nodes: dict[str, Node], prepared: Prepared) -> Iterator[Miss]:
    """Yield what an engine of the raw export would not have, since TensorRT builds it, rightly or not."""
    if copied := [node.origin[0] for node in nodes.values() if node.op == "ScatterElements" and writes_a_cache(node)]:
        what = "1 cache is" if len(copied) == 1 else f"{len(copied)} caches are"
        cure = "Try --in-place-cache, if you can give input and output one buffer."
        yield Miss("cache", len(copied), f"{what} copied whole on every step.", cure, copied)
    marked = {rule.name for rule in prepared.settings.rules if rule.misread}
    rules = dict.fromkeys(use.rule for use in prepared.uses if use.rule in marked or _may_build_as_it_was(use))
    held = [
        kernel for kernel in layers if any(rules.keys() & nodes[name].rules for name in kernel.nodes if name in nodes)
    ]
    if held:
        used = ", ".join(rule for rule in rules if any(rule in node.rules for node in nodes.values()))
        what = "1 kernel holds" if len(held) == 1 else f"{len(held)} kernels hold"
        cause = f"{what} repairs ({used}). A raw engine may be leaner, but wrong, unchecked or not built at all."
        places = (use.place for use in prepared.uses if use.rule in rules)
        yield Miss("repair", len(held), cause, nodes=list(dict.fromkeys(places))[:MOST_NAMED])


def _may_build_as_it_was(use: Use) -> bool:
    """Whether TensorRT may build what was repaired: wrongly, or with no way to check it."""
    broken = use.before.refusals if use.before else None
    return any(limits()[name].silent or limits()[name].onnxruntime for name in broken or ())


def _largest(layers: list[Kernel], nodes: dict[str, Node], point: Point) -> list[LargeTensor]:
    """Return the largest of the tensors that leave a kernel, at the sizes of `point`."""
    found: dict[str, LargeTensor] = {}
    for kernel in layers:
        own = [nodes[name] for name in kernel.nodes if name in nodes]
        leaving = [value for node in own for value in node.outputs if set(own).isdisjoint(value.consumers())]
        sized = [value for value in leaving if value.shape is not None and value.dtype and not value.container]
        if sized and (value := max(sized, key=lambda value: bytes_of(value, point))).node:
            shape = [-1 if (size := evaluate(dim, point)) is None else size for dim in value.dims]
            if -1 not in shape:
                tensor = LargeTensor(value.node.origin[0], dtypes.name(value.dtype), shape, bytes_of(value, point))
                found[value.name] = tensor
    return sorted(found.values(), key=lambda tensor: -tensor.bytes)[:_MOST_TENSORS]
