"""What an engine holds, in words."""

from trtready.render.text import counted, size
from trtready.report.engine import Engine


def engine_lines(engine: Engine) -> list[str]:
    """Return one line on the engine's contents and one for each miss, or none if its layer list was not read."""
    if engine.layers is None:
        return []
    return [contents(engine), *(f"{miss.cause} {miss.cure}".strip() for miss in engine.misses)]


def contents(engine: Engine) -> str:
    products = engine.products or {}
    parts = [counted(engine.kernels or 0, "kernel")]
    if engine.attentions:
        parts.append(f"{engine.fused_attentions} of {counted(engine.attentions, 'attention')} fused")
    if narrow := engine.eight_bit_products:
        parts.append(f"{narrow} of {counted(sum(products.values()), 'product')} in 8 bits")
    if engine.host_round_trips:
        parts.append(f"{counted(engine.host_round_trips, 'round trip')} to the host")
    memory = {"activations": engine.activation_bytes, "weights": engine.weight_bytes}
    parts += [f"{size(count)} of {what}" for what, count in memory.items() if count is not None]
    return ", ".join(parts) + "."
