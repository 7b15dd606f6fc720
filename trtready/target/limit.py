"""How one entry of a legality table is written."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import ModuleType

from trtready.graph import Node

ANY = "*"
TARGETS = frozenset({"tensorrt", "rtx"})


@dataclass(frozen=True, eq=False)
class Limit:
    """Something that TensorRT refuses or misreads, or that ONNX Runtime cannot run."""

    name: str
    ops: tuple[str, ...]
    test: Callable[[Node], bool]
    reason: str
    """What the blocker says when no rule can help."""
    hint: str
    """The way out that the blocker offers."""
    targets: frozenset[str] = TARGETS
    silent: bool = False
    """Whether such a node builds, and gives wrong results."""
    types: frozenset[int] = frozenset()
    """If not empty, only nodes that read or write one of these element types are tested."""
    onnxruntime: bool = False
    """Whether the limit is ONNX Runtime's, wholly or in part, and so follows that library's releases.

    The checks run the prepared model on ONNX Runtime, so it has to stay within these too.
    """


_BY_MODULE: dict[str, list[Limit]] = {}


def limit(
    ops: str,
    *,
    hint: str,
    only: str | None = None,
    silent: bool = False,
    types: Collection[int] = (),
    onnxruntime: bool = False,
) -> Callable[[Callable[[Node], bool]], Limit]:
    """Declare a limit on the operators named, separated by spaces, or on `ANY`. `only` names one target.

    The function says whether a valid node breaks the limit, and its docstring is the reason that users read.
    It may raise `UnknownRank`, which counts as no. Any other exception is a bug, and ends the run.
    """

    def register(test: Callable[[Node], bool]) -> Limit:
        reason = " ".join((inspect.getdoc(test) or "").split("\n\n")[0].split())
        targets = frozenset({only}) if only else TARGETS
        entry = Limit(
            test.__name__, tuple(ops.split()), test, reason, hint, targets, silent, frozenset(types), onnxruntime
        )
        _BY_MODULE.setdefault(test.__module__, []).append(entry)
        return entry

    return register


def limits_in(module: ModuleType) -> list[Limit]:
    """Return a module's limits in the order written."""
    return _BY_MODULE[module.__name__]
