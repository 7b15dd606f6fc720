"""Find the rules that may apply to a node."""

from dataclasses import dataclass, field

from trtready.graph import schemas
from trtready.rewrite.rule import Rule
from trtready.target.limit import ANY


@dataclass
class Lookup:
    """The rules in force, looked up by operator and by limit."""

    rules: list[Rule]
    _found: dict[tuple[str, tuple[str, ...]], list[Rule]] = field(default_factory=dict)

    def matching(self, op: str, refusals: tuple[str, ...]) -> list[Rule]:
        found = self._found.get((op, refusals))
        if found is None:
            found = self._found[op, refusals] = [rule for rule in self.rules if _matches(rule, op, refusals)]
        return found


def _matches(rule: Rule, op: str, refusals: tuple[str, ...]) -> bool:
    is_named = op in rule.ops or f"{ANY}::{schemas.split(op)[1]}" in rule.ops
    if is_named or ANY in rule.ops or any(limit.name in refusals for limit in rule.limits):
        return True
    return rule.general and "misread_by_parser" in refusals and any(op in limit.ops for limit in rule.limits)
