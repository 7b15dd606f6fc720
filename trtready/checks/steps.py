"""Drive a model with state as its users do: a first step on an empty state, then more on what it gave back."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from trtready.checks.samples import CPU_WORK, Sampler
from trtready.graph import dims
from trtready.graph.dims import Dim, Symbol
from trtready.graph.dtypes import Array
from trtready.inputs import Arrays, Feed
from trtready.profiles.sizing import Point
from trtready.profiles.state import State, states_of
from trtready.report.state import FIRST_TOKEN, NEXT_TOKEN, Stateful, StatePair

CACHE_STEPS, RECURRENT_STEPS = 3, 8
"""How many steps follow the first. A recurrent state gets more, since its errors add up."""
_PROMPT, _ROWS = 6, 2
_POSITIONS = re.compile("pos(ition)?s?(_?ids?)?($|[^a-z])", re.IGNORECASE)
"""A guess from the name, for an input that counts tokens. The graph cannot tell it from any other index."""


class Stepper:
    """Makes each step's inputs from the one before."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._shapes = sampler, sampler.plan.sizing.inputs

    @cached_property
    def states(self) -> list[State]:
        return states_of(self._sampler.model)

    @cached_property
    def _pasts(self) -> set[Symbol]:
        """The lengths of the caches."""
        sizes = (self._shapes[state.input][state.axis] for state in self.states if state.axis is not None)
        return {symbol for size in sizes if (symbol := dims.as_symbol(size))}

    @cached_property
    def _length(self) -> Dim:
        """The number of new tokens: the second axis of the first input that is neither a state nor a mask."""
        others = (shape for name, shape in self._shapes.items() if not self._is_state(name) and not self._is_mask(name))
        return next((shape[1] for shape in others if len(shape) > 1), 1) if self._pasts else 1

    @property
    def _tokens(self) -> Symbol | None:
        """The dimension of the new tokens, unless their number is fixed."""
        return dims.as_symbol(self._length)

    @property
    def count(self) -> int:
        """How many steps follow a first one."""
        return CACHE_STEPS if self._pasts else RECURRENT_STEPS if self.states else 0

    def first_point(self, tokens: int | None = None, rows: int | None = None) -> Point | None:
        """Return the sizes of a first step: the shortest past that a profile has, and the others as tuned or given."""
        plan = self._sampler.plan
        if not plan.points:
            return None
        low, best, high = min(plan.points, key=lambda ends: (sum(ends[0][s] for s in self._pasts), -self._new(ends[2])))
        wish = best | {symbol: low[symbol] for symbol in self._pasts}
        if tokens and self._tokens:
            wish |= {self._tokens: tokens} | {s: low[s] for s in low if s is not self._tokens and s not in self._pasts}
        if rows and (batch := self._batch):
            wish[batch] = rows
        limits = {symbol: (low[symbol], high[symbol]) for symbol in low}
        wish = {symbol: min(max(size, low[symbol]), high[symbol]) for symbol, size in wish.items()}
        return plan.sizing.nearest(wish, self._pasts, limits)

    def later_point(self) -> Point | None:
        """Return the tuned sizes of the profile that is meant for the fewest new tokens."""
        if not self._pasts:
            return None
        return min((ends[1] for ends in self._sampler.plan.points), key=self._new, default=None)

    def describe(self) -> Stateful | None:
        """Return the state for the report, or None for a model without one."""
        if not self.states:
            return None
        points = {FIRST_TOKEN: self.first_point(), NEXT_TOKEN: self.later_point()} if self._pasts else {}
        steps = {label: self._sampler.plan.sizing.shapes(point) for label, point in points.items() if point}
        return Stateful([StatePair(state.input, state.output, state.axis) for state in self.states], steps)

    def followed(self, feeds: Sequence[Feed]) -> list[Feed]:
        """Return the user's inputs, of which the first is followed by further steps if the model has state."""
        return [replace(feed, steps=self.count) if feed is feeds[0] else feed for feed in feeds]

    def first_feeds(self) -> Iterator[Feed]:
        """Yield first steps with a state of zeros: for a model with a mask, one padded on each side."""
        point = self.first_point(_PROMPT, _ROWS) if self.states else None
        if point is None or self._sampler.cost.work(point) > 4 * CPU_WORK:
            point = self.first_point(_PROMPT) if self.states else None
        if point is None:
            return
        feed = self._sampler.feed("first step", point)
        masks = [name for name in feed.arrays if self._is_mask(name)]
        is_empty = all(not point[symbol] for symbol in self._pasts)
        for side in ("right", "left") if masks and is_empty else ("",):
            arrays = dict(feed.arrays)
            for name, array in feed.arrays.items():
                if self._is_state(name) and is_empty:
                    arrays[name] = np.zeros_like(array)
                elif name in masks and side:
                    arrays[name] = _padded(array, side)
                elif self._is_switch(name, array):
                    arrays[name] = np.full_like(array, not is_empty)
            arrays |= self._first_positions(arrays, arrays[masks[0]] if masks else None)
            label = f"{feed.label}, padded on the {side}" if side else feed.label
            yield replace(feed, label=label, arrays=arrays, steps=self.count)

    def after(self, first: Feed, previous: Arrays, outputs: Arrays, step: int) -> Arrays:
        """Return the inputs that follow `previous`, which gave `outputs`. `step` counts from 1 for the second."""
        new = self._new_tokens()
        arrays = {name: self._next(name, first.arrays[name], array, new, step) for name, array in previous.items()}
        for state in self.states:
            given = previous[state.input]
            result = outputs.get(state.output, given)
            # A merged decoder returns a placeholder for a cache that it has only read.
            is_placeholder = state.axis is None and not result.size
            arrays[state.input] = given if is_placeholder else result.astype(given.dtype)
        return arrays

    def _next(self, name: str, first: Array, previous: Array, new: int, step: int) -> Array:
        shape = [dims.as_symbol(size) for size in self._shapes.get(name, ())]
        if not self._pasts:  # The next piece of a stream, made of the same values.
            is_data = first.dtype.kind == "f" and first.size > 1 and not self._is_mask(name)
            return np.roll(first, step * (first.size // 7 + 1)) if is_data else previous
        if self._is_switch(name, previous):
            return np.ones_like(previous)
        if self._is_mask(name) and previous.ndim == 2 and shape[1] is not self._tokens and self._grows(name):
            return np.concatenate([previous, np.ones((len(previous), new), previous.dtype)], axis=1)
        if self._tokens is None or self._tokens not in shape:
            counts_tokens = previous.dtype.kind == "i" and (
                self._sampler.roles[name].kind == "length" or _POSITIONS.search(name)
            )
            return previous + np.array(new, previous.dtype) if counts_tokens else previous
        axis = shape.index(self._tokens)
        if self._is_mask(name):
            return np.ones_like(first.take(range(new), axis, mode="wrap"))
        if previous.dtype.kind == "i" and _POSITIONS.search(name):
            steps = np.arange(1, new + 1).reshape([-1 if at == axis else 1 for at in range(previous.ndim)])
            return np.asarray(previous.max(axis, keepdims=True) + steps, previous.dtype)
        return first.take(range(step * new, (step + 1) * new), axis, mode="wrap")

    def _first_positions(self, arrays: Mapping[str, Array], mask: Array | None) -> Arrays:
        """Return positions that count each row's real tokens, after the past."""
        positions = {}
        for name, array in arrays.items():
            if array.dtype.kind != "i" or not _POSITIONS.search(name) or not array.ndim:
                continue
            tokens = array.shape[-1]
            counted = np.arange(tokens)
            if mask is not None and mask.ndim == array.ndim == 2 and mask[:, -tokens:].shape == array.shape:
                counted = (np.cumsum(mask != 0, axis=1) - 1).clip(0)[:, -tokens:]
            positions[name] = np.broadcast_to(counted, array.shape).astype(array.dtype)
        return positions

    def _new_tokens(self) -> int:
        """Return the fewest new tokens that some profile takes."""
        return max(min(self._new(ends[0]) for ends in self._sampler.plan.points), 1)

    def _new(self, point: Point) -> int:
        if self._tokens:
            return point.get(self._tokens, 1)
        return self._length if isinstance(self._length, int) else 1

    @property
    def _batch(self) -> Symbol | None:
        return next((dims.as_symbol(shape[0]) for shape in self._shapes.values() if len(shape) > 1), None)

    def _grows(self, mask: str) -> bool:
        """Whether a mask covers the past, and not some other input such as an encoder's states."""
        length = self._shapes[mask][1]
        others: Sequence[str] = [name for name in self._shapes if name != mask]
        return not isinstance(length, int) and not any(length in self._shapes[name] for name in others)

    def _is_state(self, name: str) -> bool:
        return any(state.input == name for state in self.states)

    def _is_mask(self, name: str) -> bool:
        return self._sampler.roles[name].kind == "mask"

    def _is_switch(self, name: str, array: Array) -> bool:
        """Whether the input is the flag by which a merged decoder chooses to use its cache."""
        return bool(self._pasts) and array.dtype == bool and array.size == 1 and not self._is_mask(name)


def _padded(mask: Array, side: str) -> Array:
    """Return ones, with a third of the last row padded."""
    result, padding = np.ones_like(mask), mask.shape[-1] // 3
    if mask.size and padding:
        result.reshape(-1, mask.shape[-1])[-1, np.s_[:padding] if side == "left" else np.s_[-padding:]] = 0
    return result
