"""What the readers must know of the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from trtready.errors import InputError
from trtready.graph import Claim, dtypes
from trtready.graph.dtypes import Array
from trtready.report.findings import Profile, ShapeRange


@dataclass(frozen=True)
class Signature:
    """A model's inputs."""

    wanted: Mapping[str, Claim]
    """Those that each set must hold."""
    optional: Mapping[str, Claim] = field(default_factory=dict)
    """Those that a set may hold."""
    listed: Sequence[str] = ()
    """All that the model lists. The rest of them are passed over."""
    profiles: Callable[[], Sequence[Profile]] = list
    """Called at most once, and only to size a picture or audio for a dynamic input."""
    fixed: Mapping[str, Array] = field(default_factory=dict)
    """The values that the user has set."""
    metadata: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_engine(cls, types: Mapping[str, str], profiles: Sequence[Profile]) -> "Signature":
        """`types` has NumPy's name for each input's type."""
        wanted = {}
        for name, kind in types.items():
            ranges = [profile[name] for profile in profiles]
            sizes = zip(*(end for entry in ranges for end in (entry.min, entry.max)), strict=True)
            shape = None if ranges[0].values else tuple(each[0] if len(set(each)) == 1 else None for each in sizes)
            wanted[name] = Claim(dtypes.from_numpy(np.dtype(kind)), shape)
        return cls(wanted, profiles=lambda: profiles)

    def sizes_of(self, name: str) -> ShapeRange:
        """Return an input's range in the first profile, or its static shape."""
        shape = self.wanted[name].shape
        static = [dim for dim in shape or () if isinstance(dim, int)]
        if shape is not None and len(static) == len(shape):
            return ShapeRange(static, static, static)
        if name not in self._profile:
            raise InputError(f"the size of the input {name!r} is not known: give it with --shapes")
        return self._profile[name]

    @cached_property
    def _profile(self) -> Profile:
        return next(iter(self.profiles()), {})
