"""What a run of the driver is told."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from trtready.graph.dims import Dim, Symbol
from trtready.rewrite.rule import Rule
from trtready.target import Target


@dataclass
class Settings:
    """The target, the rules, and what the user has said that rules need to know."""

    target: Target
    size_limit: int | None = None
    """The bound on sizes that depend on data, from `--size-limit`."""
    rules: Sequence[Rule] = ()
    """The rules to use, in order of priority."""
    constants_only: bool = False
    """Fold nothing but constants, for a reference that shares little with the prepared model."""
    shape_inputs: Collection[str] = ()
    """The inputs for whose values the user gave a range."""
    ranges: dict[Symbol, tuple[int, int]] = field(default_factory=dict)
    """The least and greatest size over all profiles, for the dimensions that the user gave both for."""
    owners: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """Which inputs that share a dimension's name share its size, as in `profiles.declared.Owners`. By default, all."""
    batch: tuple[Dim, int] | None = None
    """The dimension that constant Reshape targets may have baked in, with its size at export or 0."""
    free_every_batch: bool = False
    """Take the batch out of Reshape targets with a -1 too, though these run at any batch."""
    symbolic_batch: bool = False
    """Leave a batch that `--dim` fixes to the profile, so that a baked one can still be told apart."""
    in_place_cache: bool = False
    """Whether the caller gives a cache's input and output one buffer."""
    narrowing_allowed: bool = False
    """Whether the user gave real inputs to check with, or waived the checks."""
