"""The calibration samples of a run. They wait on disk, in an order that depends on their contents alone."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtready.errors import InputError
from trtready.graph import dtypes
from trtready.inputs import Feed
from trtready.inputs.selection import MOST_READ, Selection
from trtready.inputs.spool import Spool

FEWEST = 4
"""A quarter is held back, and that must be at least one."""
MOST_HELD_BACK = 64


@dataclass(frozen=True)
class Calibration:
    """The distinct samples, in two parts."""

    measured: Spool[Feed]
    """Those that the scales and weights are chosen on."""
    held_back: Spool[Feed]
    """Those that only the check sees."""
    digest: str
    notes: Sequence[str] = ()


def spool_samples(samples: Iterable[Feed], folder: Path) -> Calibration:
    """Read all the samples. One that comes again is dropped, since the check must not meet what was measured."""
    digests: dict[str, None] = {}
    count = 0

    def distinct() -> Iterator[Feed]:
        nonlocal count
        for count, sample in enumerate(samples, 1):
            if count > MOST_READ:
                raise InputError(f"--calibration has more than {MOST_READ:,} samples: a few hundred are enough")
            if (digest := Selection([sample]).digest()) not in digests:
                _refuse_nan(sample)
                digests[digest] = None
                yield sample

    spool = Spool.write(folder, distinct())
    if len(spool) < FEWEST:
        raise InputError(
            f"--calibration has {len(spool)} distinct sample{'s' * (len(spool) != 1)}, and needs at least {FEWEST}: "
            "give 32 or more real ones, or whole batches if the model's batch is fixed"
        )
    offsets = [offset for _, offset in sorted(zip(digests, spool.offsets, strict=True))]
    held = min(len(offsets) // 4, MOST_HELD_BACK)
    digest = hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()
    notes = [f"Repeats were left out: {count - len(spool)} of the {count} calibration samples."] * (count > len(spool))
    return Calibration(Spool(spool.path, offsets[held:]), Spool(spool.path, offsets[:held]), digest, notes)


def _refuse_nan(sample: Feed) -> None:
    for name, array in sample.arrays.items():
        if dtypes.from_numpy(array.dtype) in dtypes.FLOATS and np.isnan(array).any():
            raise InputError(f"--calibration: {sample.label}: {name!r} holds NaN")
