"""How one entry of a legality table is written."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass

from trtready.graph import Node

ANY = "*"
TARGETS = frozenset({"tensorrt", "rtx"})


@dataclass(frozen=True, eq=False)
class Limit:
    """Something that TensorRT refuses or misreads, or that ONNX Runtime cannot run.

    `reason` and `hint` go into the blocker when no rule can help. `silent` marks what builds and is wrong.
    """

    name: str
    ops: tuple[str, ...]
    test: Callable[[Node], bool]
    reason: str
    hint: str
    targets: frozenset[str] = TARGETS
    silent: bool = False
    types: frozenset[int] = frozenset()


LIMITS: dict[str, Limit] = {}


def limit(
    ops: str, *, hint: str, only: str | None = None, silent: bool = False, types: Collection[int] = ()
) -> Callable[[Callable[[Node], bool]], Limit]:
    """Declare a limit on the operators named, separated by spaces, or on `ANY`. `only` names one target.

    The function says whether a node breaks the limit, and its docstring is the reason that users read.
    It may raise `UnknownRank`, which counts as no. With `types`, only nodes that read or write one of them are asked.
    """

    def register(test: Callable[[Node], bool]) -> Limit:
        name, reason = test.__name__, " ".join((inspect.getdoc(test) or "").split("\n\n")[0].split())
        assert name not in LIMITS, name
        targets = frozenset({only}) if only else TARGETS
        LIMITS[name] = Limit(name, tuple(ops.split()), test, reason, hint, targets, silent, frozenset(types))
        return LIMITS[name]

    return register
