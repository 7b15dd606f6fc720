"""What a run of the driver is told."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from trtready.graph.dims import Dim, Symbol
from trtready.rewrite.rule import Rule
from trtready.target import Target


@dataclass
class Settings:
    """`rules` are the rules to use, in order of priority.

    `constants_only` keeps every node that is not constant, for a reference that shares little with the prepared model.
    `shape_inputs` are the inputs for whose values the user gave a range.
    `ranges` holds the least and greatest size over all profiles, for the dimensions that the user gave both for.
    `batch` is the dimension that constant Reshape targets may have baked in, with its size at export or 0.
    `may_hide_a_batch` is set on meeting a target that only `free_every_batch` would change.
    `symbolic_batch` leaves a batch that `--dim` fixes to the profile, so that a baked one can still be told apart.
    `narrowing_allowed` says that the user gave real inputs to check with, or waived the checks.
    """

    target: Target
    size_limit: int | None = None
    rules: Sequence[Rule] = ()
    constants_only: bool = False
    shape_inputs: Collection[str] = ()
    ranges: dict[Symbol, tuple[int, int]] = field(default_factory=dict)
    batch: tuple[Dim, int] | None = None
    free_every_batch: bool = False
    may_hide_a_batch: bool = False
    symbolic_batch: bool = False
    narrowing_allowed: bool = False
