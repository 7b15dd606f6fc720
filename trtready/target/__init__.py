"""What each TensorRT accepts, as data. Each module here is one family of limits.

The tables only predict the builder: it has the last word, and tests hold the tables to it.
"""

import importlib
import pkgutil
from collections.abc import Collection
from functools import cache

from trtready.graph import Node, UnknownRank
from trtready.target.limit import ANY, LIMITS, Limit


@cache
def limits() -> dict[str, Limit]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return LIMITS


class Target:
    """`ignored` names limits not to apply. `misread` holds the nodes that the parse check has caught."""

    def __init__(self, name: str, ignored: Collection[str] = ()) -> None:
        self.name = name
        self.misread: set[tuple[str, str]] = set()
        self._limits = [entry for entry in limits().values() if name in entry.targets and entry.name not in ignored]
        self._by_form: dict[tuple[str, frozenset[int]], list[Limit]] = {}

    def refusals(self, node: Node) -> tuple[str, ...]:
        """The names of the limits that the node breaks."""
        types = frozenset([value.dtype for value in node.inputs + node.outputs if value])
        entries = self._by_form.get((node.op, types))
        if entries is None:
            entries = self._by_form[node.op, types] = [
                e for e in self._limits if (node.op in e.ops or ANY in e.ops) and (not e.types or e.types & types)
            ]
        broken: tuple[str, ...] = ()
        for entry in entries:
            try:
                if entry.test(node):
                    broken += (entry.name,)
            except (UnknownRank, LookupError, TypeError, ValueError, AttributeError):
                continue  # The node is malformed or its shapes unknown, and is blocked for that.
        if self.misread and (node.origin[0], node.op) in self.misread:
            broken += ("misread_by_parser",)
        return broken
