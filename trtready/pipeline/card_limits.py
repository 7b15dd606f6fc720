"""What a card cannot do for a model, with the way out: products on compute capability 7.5, and too little memory."""

from collections.abc import Callable
from typing import Any

from trtready.backends import machine
from trtready.backends.machine import Gpu
from trtready.checks.engine import Engines
from trtready.checks.setup import CheckSetup
from trtready.errors import MachineError, OutOfGpuMemory
from trtready.graph import Model, Node, dtypes
from trtready.outcome import Outcome
from trtready.pipeline.context import Context
from trtready.profiles.cost import Cost, volume
from trtready.profiles.sizing import Point
from trtready.report import Engine
from trtready.report.findings import Blocker
from trtready.rewrite.findings import blocker_at
from trtready.rewrite.prepared import Prepared

EngineCheck = Callable[[CheckSetup, Engines], Outcome[Any]]

_PRODUCTS = ("MatMul", "Gemm", "Attention", "LSTM", "GRU", "RNN")
_USABLE = 0.8
"""The share of a card that an engine may count on. CUDA and TensorRT take some themselves."""
_MIB = 1 << 20


def refused_on_turing(context: Context, model: Model) -> list[Blocker]:
    """Return a blocker if 7.5 alone was asked for and RTX cannot build it. If that is this machine's card, raise."""
    options, card = context.options, context.workers.machine.result().built_for
    if context.workers.target != "rtx" or machine.rtx_capabilities(options, card) != [machine.OLDEST_CAPABILITY]:
        return []
    products = list(filter(_is_wide_product, model.graph.walk()))
    if not products:
        return []
    first, way_out = products[0], machine.INSTEAD_OF_FLOAT32
    if options.precision not in (None, "fp32", "bf16"):
        way_out = "they stayed in float32, so give real --inputs, or use classic TensorRT with --target tensorrt"
    reason = f"{machine.NO_FLOAT32_PRODUCTS}, and the model has {len(products)}"
    if card and not options.compute_capability:
        raise MachineError(f"this is a {card.name}. {reason}, such as {first.origin[0]!r}", way_out)
    return [blocker_at(first, f"{reason}.", f"{way_out[0].upper()}{way_out[1:]}.")]


def _is_wide_product(node: Node) -> bool:
    """Convolutions do build. Other operators that turn out to hold a product are left to the builder."""
    if node.op not in _PRODUCTS or all(value.tensor is not None for value in node):
        return False
    return node[0].dtype in (dtypes.FLOAT, dtypes.BFLOAT16)


def naming_what_fits(check: EngineCheck, gpu: Gpu, engine: Engine | None) -> EngineCheck:
    """Return the check, with an error for too little GPU memory that gives the card and the sizes that would do."""

    def checked(setup: CheckSetup, engines: Engines) -> Outcome[Any]:
        try:
            return check(setup, engines)
        except OutOfGpuMemory as error:
            if engine is None or not setup.prepared.plan.points:
                raise
            raise OutOfGpuMemory(error.cause, _way_out(setup.prepared, gpu, engine)) from None

    return checked


def _way_out(prepared: Prepared, gpu: Gpu, engine: Engine) -> str:
    """The builder gives the activations at the profile's max. They are taken to shrink as the largest tensor does."""
    model, points = prepared.model, prepared.plan.points
    cost, ports = Cost(model), [*model.graph.inputs, *model.graph.outputs]
    largest = max(max(cost.largest(high) for _, _, high in points), 1)

    def mib(point: Point) -> float:
        buffers = sum(volume(port.shape or (), point) * dtypes.to_numpy(port.dtype).itemsize for port in ports)
        activations = (engine.activation_bytes or 0) * cost.largest(point) / largest
        return ((engine.weight_bytes or engine.bytes) + activations + buffers) / _MIB

    low, _, high = max(points, key=lambda ends: mib(ends[2]))
    needs = f"the engine takes about {mib(high):,.0f} MiB, and the card has {gpu.memory_mib:,} MiB"
    larger = f"use a card with {mib(high) / _USABLE:,.0f} MiB"
    if mib(high) <= _USABLE * gpu.memory_mib:
        return f"{needs}, so stop the other programs that use it, or narrow the profile"
    smaller = _halved(prepared, low, high, lambda point: mib(point) <= _USABLE * gpu.memory_mib)
    if smaller is None:
        return f"{needs}, so {larger}, or a narrower type such as --fp16"
    named = prepared.plan.ranges()[0]
    ends = ", ".join(f"{s.name}={size}" for s, size in smaller.items() if size != high[s] and s.name in named)
    return f"{needs}, so end the profile at {ends} with --dim, or {larger}"


def _halved(prepared: Prepared, low: Point, high: Point, fits: Callable[[Point], bool]) -> Point | None:
    """Halve one size after another, in the order of the inputs' axes, and return the first that run and fit."""
    sizing, wish = prepared.plan.sizing, dict(high)
    limits = {symbol: (low[symbol], high[symbol]) for symbol in high}
    for symbol in (symbol for symbol in sizing.symbols if symbol not in sizing.follows):
        while wish[symbol] > low[symbol]:
            wish[symbol] = max(wish[symbol] // 2, low[symbol])
            if (point := sizing.nearest(wish, (), limits)) and fits(point):
                return point
    return None
