"""How a repair is written. A rule's name describes the problem, and its docstring is its page in the manual."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from trtready.graph import Model, Node, Value
from trtready.report.findings import Fidelity
from trtready.target.limit import Limit

if TYPE_CHECKING:
    from trtready.rewrite.ops import Ops

Replacement: TypeAlias = Value | Sequence[Value | None] | None
NodeFunction = TypeVar("NodeFunction", bound=Callable[[Node, "Ops"], Replacement])
ModelFunction = TypeVar("ModelFunction", bound=Callable[[Model, "Ops"], None])


class Phase(IntEnum):
    """Phases run in order. A node that is new or has changed meets the rules of the earlier phases too."""

    MEND = 0
    """Invalid or foreign nodes. These rules run before the node's outputs are inferred, so only inputs have facts."""
    PATTERN = 1
    """Rewrites of several nodes, while all are inferred and folded and none is lowered yet."""
    LOWER = 2
    """One refused node becomes operators that the target takes."""
    TYPES = 3
    """Element types that the target or ONNX Runtime lacks."""
    SIZES = 4
    """What the builder needs around sizes that depend on data."""


class Decline(Exception):
    """Raised by a rule that matches but cannot help. The blocker shows the reason and the hint."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.reason, self.hint = reason, hint


@dataclass(frozen=True, eq=False)
class Rule:
    """One repair. `rule` explains the fields."""

    name: str
    kind: Fidelity
    doc: str
    family: str = ""
    phase: Phase = Phase.MEND
    ops: tuple[str, ...] = ()
    limits: tuple[Limit, ...] = ()
    general: bool = False
    last: bool = False
    waives: bool = False
    misread: bool = False
    on_node: Callable[[Node, "Ops"], Replacement] | None = None
    on_model: Callable[[Model, "Ops"], None] | None = None

    @property
    def summary(self) -> str:
        return " ".join(self.doc.split("\n\n")[0].split())


_BY_MODULE: dict[str, list[Rule]] = {}


def rule(
    *when: Limit | str,
    kind: Fidelity,
    phase: Phase = Phase.LOWER,
    general: bool = False,
    last: bool = False,
    waives: bool = False,
    misread: bool = False,
) -> Callable[[NodeFunction], NodeFunction]:
    """Register a function that returns the values to replace a node's outputs, or None to leave the node.

    `when` holds limits, which choose the nodes that break them, or operator names (separated by spaces, or `ANY`),
    which choose every such node. A name's domain may be `ANY` too. `kind` is how faithful the result is:

    - exact: the same values.
    - rounding: equal up to floating-point rounding.
    - narrowing: may change results, so the model is blocked unless a check has shown something.
    - interpretation: gives a meaning to an invalid or foreign node. The reference gets this repair too.

    `general` says that the rule is right for any node of its limits' operators, so that it can serve when the
    parse check catches one. `last` puts it after the other rules. `waives` says that the replacement still breaks
    the rule's limits, and makes up for it. `misread` says, for a rule that answers no silent limit, that
    TensorRT may get the original wrong, or fail on it in some cases only, so that the report owns up to the cost.
    An output that nothing reads may be left None.
    """

    def register(function: NodeFunction) -> NodeFunction:
        ops = tuple(op for entry in when if isinstance(entry, str) for op in entry.split())
        limits = tuple(entry for entry in when if isinstance(entry, Limit))
        _add(
            function,
            kind,
            phase=phase,
            ops=ops,
            limits=limits,
            general=general,
            last=last,
            waives=waives,
            misread=misread,
            on_node=function,
        )
        return function

    return register


def model_rule(*, kind: Fidelity, phase: Phase, misread: bool = False) -> Callable[[ModelFunction], ModelFunction]:
    """Register a function that sees the whole model once, as its phase starts.

    It edits in place: it may add nodes through `op.editor()`, and change inputs, attributes and the boundary.
    The sweep that follows infers and repairs every node that is new or marked `dirty`.
    It calls `op.record` for each place that it repairs, and cannot call operators on `op`.
    """

    def register(function: ModelFunction) -> ModelFunction:
        _add(function, kind, phase=phase, misread=misread, on_model=function)
        return function

    return register


def describe(name: str, kind: Fidelity, doc: str) -> Rule:
    """Return the manual's page for a repair that the loader or the driver makes itself."""
    return Rule(name, kind, inspect.cleandoc(doc))


def rules_in(module: ModuleType, family: str) -> list[Rule]:
    """Return a module's rules in the order written, and then the repairs that it lists in `DESCRIBED`."""
    found = [*_BY_MODULE.get(module.__name__, ()), *getattr(module, "DESCRIBED", ())]
    return [replace(entry, family=family) for entry in found]


def _add(function: Callable[..., Any], kind: Fidelity, **fields: Any) -> None:
    entry = Rule(function.__name__, kind, inspect.getdoc(function) or "", **fields)
    _BY_MODULE.setdefault(function.__module__, []).append(entry)
