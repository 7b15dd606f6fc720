"""What each TensorRT accepts, as data. Each module here is one family of limits.

The tables only predict the builder: it has the last word, and tests hold the tables to it.
"""

from collections.abc import Collection
from functools import cache

from trtready.errors import BUGS, internal_fault
from trtready.graph import Node, UnknownRank, is_invalid
from trtready.option_values import product_of, release_of
from trtready.target import (
    blocks,
    builder_faults,
    classic_parser,
    control,
    layers,
    operands,
    operators,
    parse_check,
    quantisation,
    selection,
    types,
    windows,
)
from trtready.target.limit import ANY, Limit, limits_in

FAMILIES = (
    blocks,
    builder_faults,
    classic_parser,
    control,
    layers,
    operands,
    operators,
    parse_check,
    quantisation,
    selection,
    types,
    windows,
)
"""The modules that declare limits. A node's blockers are listed in this order, and within a module as written."""


@cache
def limits() -> dict[str, Limit]:
    """Return every limit by name."""
    found: dict[str, Limit] = {}
    for module in FAMILIES:
        for entry in limits_in(module):
            assert entry.name not in found, entry.name
            found[entry.name] = entry
    return found


class Target:
    """One TensorRT product, as the limits that it sets. `ignored` names limits not to apply.

    `name` may end in a release, as in `tensorrt:10.3`. Without one, the model has to suit every supported release.
    """

    def __init__(self, name: str, ignored: Collection[str] = ()) -> None:
        self.name, self.release = product_of(name), release_of(name)
        self.misread: set[tuple[str, str]] = set()
        """The nodes that the parse check has caught, each as the user's name for it and an operator."""
        self._limits = [
            entry
            for entry in limits().values()
            if entry.holds_for(self.name, self.release) and entry.name not in ignored
        ]
        self._by_form: dict[tuple[str, frozenset[int]], list[Limit]] = {}

    def refusals(self, node: Node) -> tuple[str, ...]:
        """Return the names of the limits that the node breaks."""
        types = frozenset([value.dtype for value in node.inputs + node.outputs if value])
        entries = self._by_form.get((node.op, types))
        if entries is None:
            entries = self._by_form[node.op, types] = [
                e for e in self._limits if (node.op in e.ops or ANY in e.ops) and (not e.types or e.types & types)
            ]
        broken: tuple[str, ...] = ()
        for entry in entries:
            try:
                if entry.test(node) and entry.name not in node.waived:
                    broken += (entry.name,)
            except UnknownRank:
                continue
            except BUGS as error:
                if not is_invalid(node):  # A limit may take a valid node for granted. An invalid one blocks anyway.
                    raise internal_fault(f"the limit {entry.name}", error) from error
        if self.misread and (node.origin[0], node.op) in self.misread:
            broken += ("misread_by_parser",)
        return broken
