"""Every rule, with its family and its priority."""

from collections.abc import Mapping
from functools import cache
from types import ModuleType

from trtready.repairs import (
    arithmetic,
    aten,
    attention,
    batch,
    bits,
    blocks,
    bodies,
    builder_faults,
    classic_parser,
    classical,
    convolutions,
    dequantising,
    detection,
    experts,
    files,
    float64,
    fourier,
    fused,
    grids,
    layers,
    leftovers,
    many_axes,
    masks,
    nms_plugins,
    operands,
    ordering,
    plugins,
    pooling,
    quantisation,
    quantised_layers,
    recurrent,
    resampling,
    scatters,
    selection,
    sizes,
    support_vectors,
    trees,
    types,
)
from trtready.repairs.control import branches, lists_in_loops, loops, nesting, sequences
from trtready.rewrite.rule import Rule, rules_in

FAMILIES: Mapping[str, ModuleType] = {
    "arithmetic": arithmetic,
    "aten": aten,
    "attention": attention,
    "batch": batch,
    "bits": bits,
    "blocks": blocks,
    "bodies": bodies,
    "branches": branches,
    "builder_faults": builder_faults,
    "classic_parser": classic_parser,
    "classical": classical,
    "convolutions": convolutions,
    "dequantising": dequantising,
    "detection": detection,
    "experts": experts,
    "files": files,
    "float64": float64,
    "fourier": fourier,
    "fused": fused,
    "grids": grids,
    "layers": layers,
    "leftovers": leftovers,
    "lists_in_loops": lists_in_loops,
    "loops": loops,
    "many_axes": many_axes,
    "masks": masks,
    "nesting": nesting,
    "nms_plugins": nms_plugins,
    "operands": operands,
    "ordering": ordering,
    "plugins": plugins,
    "pooling": pooling,
    "quantisation": quantisation,
    "quantised_layers": quantised_layers,
    "recurrent": recurrent,
    "resampling": resampling,
    "scatters": scatters,
    "selection": selection,
    "sequences": sequences,
    "sizes": sizes,
    "support_vectors": support_vectors,
    "trees": trees,
    "types": types,
}
"""Each family's public name and its module, in order of priority.

Where several rules of one phase match a node, the earlier family is tried first, and within a family the rule that
is written first. `packed_constant` (bodies) relies on that to come before `packed_input` (quantisation).
"""


@cache
def all_rules() -> dict[str, Rule]:
    """Return the rules by name, in order of priority."""
    rules: dict[str, Rule] = {}
    for family, module in FAMILIES.items():
        for rule in rules_in(module, family):
            assert rule.name not in rules, rule.name
            rules[rule.name] = rule
    return rules
