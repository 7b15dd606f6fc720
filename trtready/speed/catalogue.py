"""Every rewrite for speed, and how they are applied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from trtready.graph import Node
from trtready.graph.clone import clone
from trtready.graph.collector import collector_paused
from trtready.graph.naming import assign_names
from trtready.options import Options
from trtready.profiles.plan import ProfilePlan
from trtready.rewrite.driver import Driver, Use
from trtready.rewrite.findings import repairs_of
from trtready.rewrite.opsets import opset_to_save
from trtready.rewrite.prepared import Prepared
from trtready.rewrite.rule import Rule, rules_in
from trtready.shapes.solver import Solver
from trtready.speed import biases, caches, fusion, groups, masks, softmax

FAMILY = "speed"


@dataclass(frozen=True)
class Speedup:
    """A rewrite for speed."""

    rule: Rule
    finds: Callable[[Node], object]
    """Says whether the rule has work at a node of its operators. It spares other models a copy and a sweep."""
    is_a_trade: bool = False
    """Whether it trades one cost for another, so that only `--tune` may choose it."""
    pays: Callable[[Node, ProfilePlan], bool] = lambda node, plan: True
    """Says whether that work gains anything over these profiles."""
    option: str = ""
    """The switch that asks for it, if it changes how the engine is called."""

    def applies_to(self, prepared: Prepared) -> bool:
        nodes = (node for node in prepared.model.graph.walk() if node.op in self.rule.ops)
        return any(self.finds(node) and self.pays(node, prepared.plan) for node in nodes)


RULES = {
    rule.name: rule for module in (softmax, fusion, groups, caches, biases, masks) for rule in rules_in(module, FAMILY)
}
SPEEDUPS = (
    Speedup(RULES["written_out_softmax"], softmax.softmax_ending_in),
    Speedup(RULES["misspelt_attention"], fusion.misspelling),
    Speedup(RULES["repeated_heads"], groups.grouped_attention, pays=groups.only_gains),
    Speedup(RULES["copied_cache"], caches.writes_a_cache, option="in_place_cache"),
    Speedup(RULES["repeated_heads"], groups.grouped_attention, is_a_trade=True, pays=groups.decodes),
    Speedup(RULES["projection_biases"], biases.biased_projection, is_a_trade=True),
    Speedup(RULES["scanned_mask"], masks.is_chosen_mask, is_a_trade=True),
)
"""In running order. Each has a sweep of its own, since it counts the readers of tensors that the last one dropped."""


def chosen(options: Options, trades: bool) -> list[Speedup]:
    """Return the rewrites that the options allow: those that are trades, or those that are not."""
    allowed = (entry for entry in SPEEDUPS if not entry.option or getattr(options, entry.option))
    return [entry for entry in allowed if entry.is_a_trade == trades and entry.rule.name not in options.skip_rule]


def sped_up(prepared: Prepared, speedups: Sequence[Speedup]) -> Prepared:
    """Return a copy with these rewrites, or `prepared` itself if none changes it."""
    for speedup in speedups:
        if speedup.applies_to(prepared):
            with collector_paused():
                prepared = _rewritten(prepared, speedup.rule)
    return prepared


def _rewritten(prepared: Prepared, rule: Rule) -> Prepared:
    assign_names(prepared.model)
    model = clone(prepared.model).model
    driver = Driver(model, Solver(model.space), replace(prepared.settings, rules=[rule]))
    driver.run([rule.phase])
    if not driver.uses or any(map(_is_new_trouble, model.graph.walk())):
        return replace(prepared, notes=[*prepared.notes, *driver.notes]) if driver.notes else prepared
    model.opsets[""] = opset_to_save(model)
    uses: list[Use] = [*prepared.speed_uses, *driver.uses]
    speedups = repairs_of(replace(model, mended={}), uses, RULES)
    return replace(prepared, model=model, speed_uses=uses, speedups=speedups, notes=[*prepared.notes, *driver.notes])


def _is_new_trouble(node: Node) -> bool:
    """Whether a rewrite has made a node that is invalid, or that the target refuses."""
    return bool(node.fault or node.refusals) and not RULES.keys().isdisjoint(node.rules)


def has_work(options: Options, prepared: Prepared) -> bool:
    return options.tune or any(entry.applies_to(prepared) for entry in chosen(options, trades=False))
