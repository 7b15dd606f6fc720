"""The loss of a tensor over many samples, by what the tensor is. Cosine is no such measure: an offset hides all."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from trtready.checks.bounds import as_real, ordinary, parts
from trtready.checks.meaning import Meaning
from trtready.checks.tolerance import FEW
from trtready.graph.dtypes import Array
from trtready.report.precision import Measure

LIMITS: dict[Measure, float] = {
    # A language model's perplexity rises by about 2%.
    "KL": 0.02,
    # A signal-to-noise ratio of 20 dB.
    "relative RMS": 0.1,
    "changed share": 0.05,
}
"""The loss that passes by default."""
STATE_LIMIT = 0.2
"""A cache or a recurrent state is an inner tensor. It may be as far off as logits of unit spread at their limit."""

_SPREADS = 3
"""A tensor's error counts against its size, but against no more than this many times its spread."""
_LEAST_SPREAD = 1e-3
"""As a share of a channel's size. Float16 holds no smaller variation, and a constant channel has none."""
_MEDIAN_SHARE = 0.5
"""Loud samples must not hide quiet ones, so the median sample's error counts too. It scatters, so only by this much."""
_LEAST_PROBABILITY = 1e-7
_UNDECIDED, _UNDECIDED_SHARE = 0.4, 0.25

Figure = tuple[Measure, float]


def power_of(measure: Measure) -> int:
    """Return the power in which the losses of separate causes add up."""
    return 2 if measure == "relative RMS" else 1


class Meter(ABC):
    """Sums up one tensor's loss, a sample at a time."""

    is_broken = False
    """Whether some sample had another shape, or no number where the reference has one."""
    shows_something = False
    """Whether the reference has had any element to compare."""
    top1: float | None = None

    def add(self, got: Array, want: Array, counts: Array | None = None) -> None:
        """`counts` says which places of the two leading axes are no padding."""
        if got.shape != want.shape:
            self.is_broken = self.shows_something = True
            return
        got, want = as_real(got), as_real(want)
        valid = ordinary(want)
        if counts is not None:
            valid = valid & counts.reshape(*counts.shape, *[1] * (want.ndim - 2))
        if valid.any():
            self.shows_something = True
            self.is_broken |= not (np.isfinite(got) | ~valid).all()
            if not self.is_broken:
                self._add(got, want, valid)

    def figures(self) -> list[Figure]:
        figures = [(self.measure, np.inf)] if self.is_broken else self._figures()
        return [(measure, np.inf if np.isnan(value) else value) for measure, value in figures]

    @property
    @abstractmethod
    def measure(self) -> Measure: ...

    @abstractmethod
    def _add(self, got: Array, want: Array, valid: Array) -> None: ...

    @abstractmethod
    def _figures(self) -> Iterator[Figure]: ...


@dataclass
class Labels(Meter):
    """Labels and masks: the share that changed, less one standard error, so that one near tie in few is no verdict."""

    measure = "changed share"
    changed: int = 0
    total: int = 0
    is_binary: bool = True
    ones: int = 0

    def _add(self, got: Array, want: Array, valid: Array) -> None:
        got, want = got[valid], want[valid]
        self.changed += int(np.count_nonzero(got != want))
        self.total += want.size
        self.is_binary &= bool(np.isin(want, (0, 1)).all())
        self.ones += int(np.count_nonzero(want))

    def _figures(self) -> Iterator[Figure]:
        # A small object's mask would be all but unchanged if it vanished, so a mask counts by its rarer value.
        rarer = min(self.ones, self.total - self.ones) if self.is_binary else 0
        total = min(self.total, 2 * rarer) or self.total
        yield self.measure, min((self.changed - self.changed**0.5) / total, 1) if total else 0


@dataclass
class Logits(Meter):
    """Logits: the mean KL divergence of a row's distribution. Rows that hardly vary are first scaled to unit spread."""

    measure = "KL"
    axis: int
    divergence: float = 0
    rows: int = 0
    agreed: int = 0

    def _add(self, got: Array, want: Array, valid: Array) -> None:
        got, want, valid = (
            np.moveaxis(x, self.axis, -1).reshape(-1, want.shape[self.axis]) for x in (got, want, valid)
        )
        rows = valid.any(axis=1)
        got, want, valid = got[rows], want[rows], valid[rows]
        spread = float(np.sqrt(np.mean(want.var(axis=1, where=valid))))
        gain = 1 / spread if 0 < spread < 1 else 1
        p, q = (_log_softmax(np.where(valid, x * gain, -np.inf)) for x in (want, got))
        gaps = np.subtract(p, q, out=np.zeros_like(p), where=valid)
        self.divergence += float((np.exp(p) * gaps).sum(dtype=np.float64))
        self.rows += len(p)
        self.agreed += int(np.count_nonzero(p.argmax(axis=1) == q.argmax(axis=1)))
        self.top1 = self.agreed / self.rows

    def _figures(self) -> Iterator[Figure]:
        yield self.measure, max(self.divergence / max(self.rows, 1), 0)


def _log_softmax(rows: Array) -> Array:
    rows = rows - rows.max(axis=1, keepdims=True)
    return rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))  # type: ignore[no-any-return]


@dataclass
class _Part:
    """The sums of one block of a tensor, by channel."""

    sums: Array
    """Rows of the count, the sum, the sum of squares, and the squared error."""
    is_probability: bool
    divergence: float = 0
    samples: int = 0
    undecided: int = 0
    errors: list[float] = field(default_factory=list)
    """Each sample's RMS error against its own size."""

    @property
    def may_be_amounts(self) -> bool:
        """A Sigmoid also gives coordinates and pixels. Unlike scores, many of those lie far from both 0 and 1."""
        return not self.is_probability or bool(self.undecided > _UNDECIDED_SHARE * self.sums[0].sum())

    def add(self, got: Array, want: Array, valid: Array) -> None:
        """The arrays are [place, channel], with zeros where they are not valid."""
        gaps = got - want
        counts = np.full(valid.shape[1], len(valid)) if valid.all() else valid.sum(axis=0)
        sums = [counts, np.einsum("ij->j", want), np.einsum("ij,ij->j", want, want), np.einsum("ij,ij->j", gaps, gaps)]
        self.sums += sums
        if power := sums[2].sum():
            self.errors.append(float(np.sqrt(sums[3].sum() / power)))
        self.samples += 1
        self.is_probability = self.is_probability and bool(want.min() >= 0 and want.max() <= 1)
        if self.is_probability:  # Over rows that sum to 1, this is the KL divergence.
            p, q = (np.maximum(x, _LEAST_PROBABILITY) for x in (want, got))
            self.divergence += float((p * np.log(p / q) - p + q).sum())
            self.undecided += int(np.count_nonzero(np.abs(want - 0.5) < _UNDECIDED))

    def relative_rms(self) -> float:
        count, total, squares, errors = self.sums[:, self.sums[0] > 0]
        if not errors.any():
            return 0
        if not (size := np.sqrt(squares.sum() / count.sum())):
            return np.inf
        scales = np.full_like(count, size)
        if count.min() > 1:
            spreads = np.sqrt(np.maximum(squares - total * total / count, 0) / (count - 1))
            spreads = np.maximum(spreads, _LEAST_SPREAD * np.sqrt(squares / count))
            usual = np.median(spreads[spreads > 0]) if spreads.any() else 0
            own = np.where(spreads > 0, spreads, usual) if len(count) <= FEW else usual
            scales = np.minimum(scales, _SPREADS * own)
        pooled = np.sqrt((errors / np.square(scales)).sum() / count.sum())
        return float(max(pooled, _MEDIAN_SHARE * np.median(self.errors)))


@dataclass
class Numbers(Meter):
    """Any other tensor, part by part: KL for probabilities, and else the RMS error against the size and the spread."""

    measure = "relative RMS"
    meaning: Meaning
    channel_axis: int | None
    blocks: dict[int, _Part] = field(default_factory=dict)

    def _add(self, got: Array, want: Array, valid: Array) -> None:
        got, want = ((x if valid.all() else np.where(valid, x, 0)).astype(np.float64) for x in (got, want))
        for number, index in enumerate(parts(want.shape, self.meaning.cuts)):
            columns = [self._by_channel(x[index]) for x in (got, want, valid)]
            if number not in self.blocks:
                self.blocks[number] = _Part(np.zeros((4, columns[0].shape[1])), self.meaning.probabilities)
            self.blocks[number].add(*columns)

    def _by_channel(self, array: Array) -> Array:
        axis = self.channel_axis
        return array.reshape(-1, 1) if axis is None else np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])

    def _figures(self) -> Iterator[Figure]:
        chances = [part for part in self.blocks.values() if part.is_probability]
        if chances:
            # Each sample counts as holding one object at least, since nobody reads the scores of an empty one.
            expected = max(sum(part.sums[1].sum() for part in chances), chances[0].samples)
            yield "KL", max(float(sum(part.divergence for part in chances) / expected), 0)
        if others := [part.relative_rms() for part in self.blocks.values() if part.may_be_amounts]:
            yield self.measure, max(others)
