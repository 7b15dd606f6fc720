"""Judge detections as matched sets. Only the reference is run again.

A TopK or a suppression picks rows by their scores, so rounding may reorder them, and swap some for others.
Rows are paired by their contents. One without a partner must be one that simulated rounding also gains or loses.
"""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from trtready.checks.bounds import bounds_of
from trtready.checks.compare import compare, is_float
from trtready.checks.excuses.noise import Noise, slack_of
from trtready.checks.excuses.pair import Assessment, Pair, unreproducible
from trtready.checks.meaning import Meaning
from trtready.checks.tolerance import Tolerance
from trtready.graph import Node, Value, dims
from trtready.graph.dtypes import Array
from trtready.graph.operators import names
from trtready.graph.walk import upstream, with_inner
from trtready.inputs import Arrays

_MOST_ROWS = 1 << 13
_MOST_COLUMNS = 32
"""Rows are paired on this many columns of each output, and then compared on all."""
_REACH = 20
"""Two rows are the same detection if no column is more than this many bounds apart."""
_RUNS, _LOST_BITS = 16, 2
"""With errors four times the real ones, each run tips a decision that the engine tipped about one time in three."""
_SORTERS = names("NonMaxSuppression TopK Unique")

Verdict = Literal["whole", "partial", "wrong"]
_Runs = Sequence[tuple[Arrays, dict[int, int]]]
"""The reference's rows in each run with simulated rounding, and their partners among its usual rows."""


@dataclass(frozen=True)
class Group:
    """Outputs whose rows belong together."""

    axes: dict[str, int]
    batched: bool
    """Whether each index of axis 0 has rows of its own."""

    def tables(self, outputs: Arrays) -> Iterator[Arrays]:
        """Yield the outputs with their rows on axis 0, once for each image."""
        if not self.batched:
            yield {name: np.moveaxis(outputs[name], axis, 0) for name, axis in self.axes.items()}
            return
        for index in range(min(len(outputs[name]) for name in self.axes)):
            yield {name: outputs[name][index] for name in self.axes}


def groups_of(pair: Pair, got: Arrays, want: Arrays) -> list[Group]:
    """Return the outputs whose rows the data selects, grouped by their number of rows."""
    first = next((array.shape[0] for array in pair.feed.arrays.values() if array.ndim > 1), 1)
    found: dict[tuple[int, int, bool], dict[str, int]] = {}
    for name, array in want.items():
        value = pair.typed.tensors.get(name)
        axis = selected_axis(value) if value and name in got and got[name].ndim == array.ndim else None
        if axis is not None and axis < array.ndim:
            batched = axis == 1 and array.shape[0] == got[name].shape[0] == first
            found.setdefault((array.shape[axis], got[name].shape[axis], batched), {})[name] = axis
    return [Group(axes, key[2]) for key, axes in found.items() if max(key[:2]) <= _MOST_ROWS]


def selected_axis(value: Value) -> int | None:
    """A tensor's rows are selected if their number depends on data, or is that of a TopK before it."""
    if not value.shape:
        return None
    counts = {
        node.output.dims[node.attrs.get("axis", -1)]
        for node in upstream([value])
        if node.op == "TopK" and node.output.shape
    }
    return next(
        (axis for axis, size in enumerate(value.dims[:2]) if dims.from_data(size) or size in counts - {1}), None
    )


@dataclass(frozen=True)
class _Table:
    """One image's rows from the reference, with the means to find them among others."""

    want: Arrays
    tolerance: Tolerance
    is_sorted: bool
    """Whether the model orders rows by their values, so that rounding may reorder them."""
    cuts_a_tie: Callable[[], bool]
    """Returns whether a TopK of the reference left out a score that equals one which it kept."""

    def pair_up(self, first: Arrays, second: Arrays) -> dict[int, int]:
        """Return, for each row of `first` that has one, its partner in `second`."""
        if any(first[name].shape[1:] != second[name].shape[1:] for name in first):
            return {}
        ours, theirs = _columns(first), _columns(second)
        if not len(ours) or not len(theirs):
            return {}
        units = _columns({name: self._unit(name, array) for name, array in first.items()})
        partners: dict[int, int] = {}
        taken = np.zeros(len(theirs))
        nearest = [_distances(row, unit, theirs).min() for row, unit in zip(ours, units, strict=True)]
        for row in np.argsort(nearest, kind="stable").tolist():
            distances = _distances(ours[row], units[row], theirs) + taken
            if distances.min() <= _REACH:
                partners[row] = int(distances.argmin())
                taken[partners[row]] = np.inf
        return dict(sorted(partners.items()))

    def is_shuffled(self, got: Arrays, partners: dict[int, int]) -> bool:
        """Whether rows that can be told from all others have changed places.

        One may seem to, where a row that was lost is like one that was gained.
        """
        if list(partners.values()) == sorted(partners.values()):
            return False
        ours, theirs = _columns(self.want), _columns(got)
        units = _columns({name: self._unit(name, array) for name, array in self.want.items()})

        def is_distinct(row: int) -> bool:
            return all((_distances(ours[row], units[row], rows) <= 2 * _REACH).sum() == 1 for rows in (ours, theirs))

        places = [partner for row, partner in partners.items() if is_distinct(row)]
        return len(places) - _longest_rising(places) > 1

    def _unit(self, name: str, array: Array) -> Array:
        """Return how far apart two equal rows may be in each element: whole numbers not at all."""
        if not is_float(array):
            return np.full(array.shape, 0.5 / _REACH)
        return bounds_of(name, array, self.tolerance)[0]

    def scores(self) -> tuple[str, int] | None:
        """Return the output and the column by which the reference's rows are sorted, if one shows."""
        for name, array in self.want.items():
            if is_float(array) and len(array) > 2 and array.size:
                columns = array.reshape(len(array), -1)[:, :_MOST_COLUMNS]
                steps = np.diff(columns.astype(np.float64), axis=0)
                if (is_sorted := (steps <= 0).all(0) & (steps < 0).any(0)).any():
                    return name, int(is_sorted.argmax())
        return None


def _longest_rising(numbers: Sequence[int]) -> int:
    """Return the length of the longest increasing subsequence."""
    ends: list[int] = []
    for number in numbers:
        place = bisect.bisect_left(ends, number)
        ends[place : place + 1] = [number]
    return len(ends)


def _columns(table: Arrays) -> Array:
    rows = [array.reshape(len(array), int(np.prod(array.shape[1:]))) for array in table.values()]
    spread = [array[:, :: max(-(-array.shape[1] // _MOST_COLUMNS), 1)].astype(np.float64) for array in rows]
    return np.nan_to_num(np.hstack(spread), posinf=0, neginf=0)


def _distances(row: Array, unit: Array, others: Array) -> Array:
    with np.errstate(all="ignore"):
        distances: Array = np.nan_to_num(np.abs(others - row) / unit).max(axis=1, initial=0)
    return distances


def _rows(table: Arrays, chosen: Sequence[int]) -> Arrays:
    return {name: array[list(chosen)] for name, array in table.items()}


def _count(table: Arrays) -> int:
    return len(next(iter(table.values())))


def allow_other_rows(
    found: Assessment, group: Group, pair: Pair, got: Arrays, want: Arrays, tolerance: Tolerance
) -> None:
    """Excuse the group's outputs if every image's rows match as a set."""
    model = pair.typed.variant(pair.typed.part(group.axes))
    noise = Noise(model, pair.feed.arrays, tolerance.arithmetic, quantisation=True, lost_bits=_LOST_BITS)
    nodes = upstream(pair.typed.tensors[name] for name in group.axes)
    is_sorted = any(_may_sort(inner) for node in nodes for inner in with_inner(node))
    cuts_a_tie = functools.cache(lambda: any(_cuts_a_tie(pair, node) for node in nodes if node.op == "TopK"))
    is_whole = True
    for image, (ours, theirs) in enumerate(zip(group.tables(got), group.tables(want), strict=True)):
        others = (list(group.tables(runs[-1]))[image] for runs in noise.runs(_RUNS))
        verdict = _judge(_Table(theirs, _for_rows(group, tolerance), is_sorted, cuts_a_tie), ours, others)
        if verdict == "wrong":
            return
        is_whole &= verdict == "whole"
    for name in group.axes:
        found.excuse(name, "its rows match as a set")
    if not is_whole:
        found.gaps.append(unreproducible(next(iter(group.axes)), "some of its rows were not compared"))


def _may_sort(node: Node) -> bool:
    return any(op in _SORTERS or "::" in op for op in (node.op, node.origin[1]))


def _cuts_a_tie(pair: Pair, top: Node) -> bool:
    """Whether a TopK's last score occurs more often in its operand than in its result."""
    if top[0].tensor is not None:
        return False
    arrays = pair.typed.probe([top[0].name, top.output.name], pair.feed.arrays)
    scores, kept, axis = arrays[top[0].name], arrays[top.output.name], top.attrs.get("axis", -1)
    if not kept.size:
        return False
    last = (kept.min if top.attrs.get("largest", 1) else kept.max)(axis, keepdims=True)
    return bool(((scores == last).sum(axis) > (kept == last).sum(axis)).any())


def _for_rows(group: Group, tolerance: Tolerance) -> Tolerance:
    """Return the tolerance with each output's meaning moved to the axes of its table."""

    def meaning(name: str) -> Meaning:
        whole, rows = tolerance.meaning(name), group.axes[name]

        def moved(axis: int) -> int:
            return axis - 1 if group.batched else axis + (axis < rows)

        cuts = {
            moved(axis): at for axis, at in whole.cuts.items() if axis > rows or (axis < rows and not group.batched)
        }
        return Meaning(cuts, None, whole.probabilities)

    return replace(tolerance, meaning=meaning)


def _judge(table: _Table, got: Arrays, others: Iterator[Arrays]) -> Verdict:
    """Judge one image's rows. `others` yields the reference's under simulated rounding, and is read only as needed."""
    want = table.want
    if not _is_in_order(table, got):
        return "wrong"
    partners = table.pair_up(want, got)
    if not table.is_sorted and table.is_shuffled(got, partners):
        return "wrong"
    lost = set(range(_count(want))) - partners.keys()
    gained = set(range(_count(got))) - set(partners.values())
    is_mostly_paired = 2 * len(partners) >= _count(want)
    if is_mostly_paired and (lost or gained) and _ends_in_a_tie(table):
        lost, gained = lost - _tied_with_last(table, want), gained - _tied_with_last(table, got)
    runs: list[tuple[Arrays, dict[int, int]]] = []
    while lost or gained or not _pairs_agree(table, got, partners, runs):
        if (other := next(others, None)) is None:
            return "wrong" if lost else _judge_unsettled(table, got, partners, len(gained), runs)
        runs.append((other, table.pair_up(want, other)))
        lost &= runs[-1][1].keys()
        usual = set(runs[-1][1].values())
        gained -= {row for row, partner in table.pair_up(got, other).items() if partner not in usual}
    return "whole" if is_mostly_paired else "partial"


def _judge_unsettled(table: _Table, got: Arrays, partners: dict[int, int], strangers: int, runs: _Runs) -> Verdict:
    """Judge rows that no run explains. That is a gap only where the reference is as far from repeating itself.

    A row that no run has may only stand in for one that the engine has lost.
    """
    if strangers > min(max(_count(other) - len(same) for other, same in runs), _count(table.want) - len(partners)):
        return "wrong"
    if 2 * np.median([len(same) for _, same in runs]) <= _count(table.want):
        partners = {row: partner for row, partner in partners.items() if all(row in same for _, same in runs)}
    return "partial" if _pairs_agree(table, got, partners, runs) else "wrong"


def _pairs_agree(table: _Table, got: Arrays, partners: dict[int, int], runs: _Runs) -> bool:
    """Whether paired rows are within the tolerance, or within what these runs show for them."""
    ours, theirs = _rows(got, list(partners.values())), _rows(table.want, list(partners))
    for name, want in theirs.items():
        if compare(name, ours[name], want, table.tolerance).passed:
            continue
        if not runs or not is_float(want) or table.tolerance.is_given(name):
            return False
        moved = [_aligned(table.want[name], other[name], same)[list(partners)] for other, same in runs]
        slack = slack_of(name, want, moved, table.tolerance) / 2**_LOST_BITS
        if not compare(name, ours[name], want, table.tolerance, slack).passed:
            return False
    return True


def _aligned(want: Array, other: Array, partners: dict[int, int]) -> Array:
    """Return the reference's rows, each replaced by its partner where it has one."""
    result = want.copy()
    if partners:
        result[list(partners)] = other[list(partners.values())]
    return result


def _score_column(table: _Table, rows: Arrays) -> tuple[Array, Array] | None:
    """Return the rows' scores and how far each may be off, if the reference's rows are sorted by one."""
    if (column := table.scores()) is None or not _count(rows):
        return None
    name, index = column
    scores, bounds = rows[name], bounds_of(name, rows[name], table.tolerance)[0]
    return scores.reshape(len(scores), -1)[:, index].astype(np.float64), bounds.reshape(len(scores), -1)[:, index]


def _is_in_order(table: _Table, rows: Arrays) -> bool:
    """Whether the rows are sorted by their own scores, as the reference's are."""
    if (column := _score_column(table, rows)) is None:
        return True
    scores, bounds = column
    return bool((scores - np.minimum.accumulate(scores) <= bounds).all())


def _ends_in_a_tie(table: _Table) -> bool:
    """Whether another row has the score of the reference's last, inside the list or beyond its end."""
    column = _score_column(table, table.want)
    return column is not None and (column[0][-2] == column[0][-1] or table.cuts_a_tie())


def _tied_with_last(table: _Table, rows: Arrays) -> set[int]:
    """Return the last rows of a full list, which have the reference's last score. A sort may cut a tie anywhere."""
    ours, theirs = _score_column(table, rows), _score_column(table, table.want)
    if ours is None or theirs is None or _count(rows) != _count(table.want):
        return set()
    scores, (wanted, bounds) = ours[0], theirs
    if not abs(scores[-1] - wanted[-1]) <= bounds[-1]:
        return set()
    return set(np.flatnonzero(scores == scores[-1]).tolist())
