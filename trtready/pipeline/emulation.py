"""What to say of a model that came in a form of quantisation that TensorRT does not take."""

from dataclasses import replace

from trtready.graph import Node
from trtready.profiles.cost import multiply_adds, volume
from trtready.repairs.shared.quantised import EMULATED
from trtready.report.precision import percent
from trtready.rewrite.prepared import Prepared


def with_emulation_figure(prepared: Prepared) -> Prepared:
    """Add to the note that quantised layers are emulated how much of the work that concerns."""
    if EMULATED not in prepared.notes or not prepared.plan.points:
        return prepared
    point = prepared.plan.points[0][1]
    work = {node: volume(factors, point) for node in prepared.model.graph.walk() if (factors := multiply_adds(node))}
    floats = [node for node in work if not _is_eight_bit(node)]
    if not floats:
        return prepared
    share = percent(sum(work[node] for node in floats) / (sum(work.values()) or 1))
    note = (
        f"TensorRT does not take this model's form of quantisation, so {len(floats)} of its {len(work)} products "
        f"({share} of the multiply-adds) run in floating point, with further kernels to imitate the rounding. "
        "--int8 with --calibration quantises it again in TensorRT's form, best from the float model."
    )
    return replace(prepared, notes=[note if text == EMULATED else text for text in prepared.notes])


def _is_eight_bit(product: Node) -> bool:
    return all(value.made_by("DequantizeLinear") for value in list(product)[:2])
