"""How one entry of a legality table is written."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import ModuleType

from trtready.graph import Node
from trtready.option_values import OLDEST_RELEASE, Release, read_release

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
    before: Release | None = None
    """The release of classic TensorRT that lifted it."""
    since: Release | None = None
    """The release of classic TensorRT that brought it."""

    def holds_for(self, product: str, release: Release | None) -> bool:
        """With no release, the oldest is meant. What a later one dropped is then left to its parser."""
        release = release or OLDEST_RELEASE
        has_come = self.since is None or self.since <= release
        has_gone = self.before is not None and self.before <= release
        return product in self.targets and has_come and not has_gone


_BY_MODULE: dict[str, list[Limit]] = {}


def limit(
    ops: str,
    *,
    hint: str,
    only: str | None = None,
    silent: bool = False,
    types: Collection[int] = (),
    onnxruntime: bool = False,
    before: str = "",
    since: str = "",
) -> Callable[[Callable[[Node], bool]], Limit]:
    """Declare a limit on the operators named, separated by spaces, or on `ANY`. `only` names one target.

    `before` and `since` bound the releases of classic TensorRT that have the limit, such as "10.9".
    The function says whether a valid node breaks the limit, and its docstring is the reason that users read.
    It may raise `UnknownRank`, which counts as no. Any other exception is a bug, and ends the run.
    """

    def register(test: Callable[[Node], bool]) -> Limit:
        reason = " ".join((inspect.getdoc(test) or "").split("\n\n")[0].split())
        if before or since:
            reason += f" That holds before release {before}." if before else f" That holds from release {since} on."
        releases = (read_release(text) if text else None for text in (before, since))
        targets = frozenset({only}) if only else TARGETS
        entry = Limit(
            test.__name__,
            tuple(ops.split()),
            test,
            reason,
            hint,
            targets,
            silent,
            frozenset(types),
            onnxruntime,
            *releases,
        )
        _BY_MODULE.setdefault(test.__module__, []).append(entry)
        return entry

    return register


def limits_in(module: ModuleType) -> list[Limit]:
    """Return a module's limits in the order written."""
    return _BY_MODULE[module.__name__]
