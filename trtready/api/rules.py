"""The catalogue of repairs."""

from dataclasses import dataclass

from trtready.errors import InputError, choices
from trtready.repairs.catalogue import all_rules
from trtready.report.findings import Fidelity
from trtready.speed.catalogue import RULES as SPEED_RULES
from trtready.target.limit import ANY


@dataclass(frozen=True)
class RuleInfo:
    name: str
    family: str
    kind: Fidelity
    summary: str
    doc: str
    operators: tuple[str, ...]


def rules(name: str | None = None) -> list[RuleInfo]:
    """Every repair and rewrite for speed, or the one with this name."""
    known = all_rules() | SPEED_RULES
    if name is not None and name not in known:
        raise InputError(f"no rule {name!r}: {choices(name, known)}")
    found = []
    for rule in [known[name]] if name else known.values():
        ops = {*rule.ops, *(op for limit in rule.limits for op in limit.ops)} - {ANY}
        found.append(RuleInfo(rule.name, rule.family, rule.kind, rule.summary, rule.doc, tuple(sorted(ops))))
    return found
