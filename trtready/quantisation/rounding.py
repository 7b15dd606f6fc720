"""Round weights so that the layer's output moves least: each channel's error is made up for by the later ones.

This is the method of GPTQ (Frantar et al., 2022).
"""

from dataclasses import dataclass

import numpy as np

from trtready.graph.dtypes import Array
from trtready.quantisation.formats import Format, as_stored

_MOST_CHANNELS = 1536
"""Errors are passed on within runs of at most this many channels, which keeps the cost linear in the weights."""
_AT_ONCE = 64
_DAMPING = 0.1
"""The samples are few, so no channel is trusted to be wholly told by the others."""
_BLOCK_RANGES = (1.0, 0.9, 0.8, 0.7)


@dataclass(frozen=True)
class _Run:
    channels: Array
    """In the order in which they are rounded."""
    shares: Array
    """Row i says how much of each earlier channel's error channel i takes on."""


class Rounder:
    """Rounds the weights that read one input."""

    def __init__(self, rows: Array, kind: Format) -> None:
        """`rows` are samples of the input, less any mean that a bias will make up for."""
        self._kind = kind
        self.powers: Array = np.einsum("rc,rc->c", rows, rows) / len(rows)
        order = np.argsort(-self.powers, kind="stable")
        count = -(-len(order) // _MOST_CHANNELS)
        self._runs = [_run(rows, order[start::count]) for start in range(count)]

    def rounded(self, weights: Array, scales: Array) -> Array:
        """Return whole steps for weights of [channel, column]. `scales` broadcasts against them."""
        scales = np.broadcast_to(scales, weights.shape)
        steps = np.empty_like(weights)
        for run in self._runs:
            errors = weights[run.channels]  # Each row is replaced by its error in turn.
            for start in range(0, len(errors), _AT_ONCE):
                part = slice(start, start + _AT_ONCE)
                targets = errors[part] + run.shares[part, :start] @ errors[:start]
                for index, (channel, target) in enumerate(zip(run.channels[part], targets, strict=True), start):
                    target += run.shares[index, start:index] @ errors[start:index]
                    steps[channel] = whole = self._kind.rounded(target / scales[channel])
                    errors[index] -= whole * scales[channel]
        return steps


def _run(rows: Array, channels: Array) -> _Run:
    backwards = rows[:, channels[::-1]]
    moments = backwards.T @ backwards
    own = moments.diagonal()
    damping = _DAMPING + len(channels) / len(rows) / 4
    np.fill_diagonal(moments, own * (1 + damping) + 0.02 * np.median(own) + 1e-6 * own.max() + 1e-30)
    factor = np.linalg.cholesky(moments)
    return _Run(channels, np.ascontiguousarray((factor / factor.diagonal()).T[::-1, ::-1]))


def channel_scales(weights: Array, kind: Format, dtype: int) -> Array:
    """Return one scale for each output channel, which is the first axis."""
    peaks = np.abs(weights).reshape(len(weights), -1).max(axis=1)
    return as_stored(np.where(peaks > 0, peaks, 1) / kind.top, dtype)


def block_scales(weights: Array, powers: Array, block: int, kind: Format, dtype: int) -> Array:
    """Return scales of [block, column] for weights of [channel, column]. With so few steps, some clipping pays."""
    blocks, powers = weights.reshape(-1, block, weights.shape[1]), powers.reshape(-1, 1, block)
    reach = np.maximum(blocks.max(axis=1) / kind.top, blocks.min(axis=1) / (-kind.top - 1))[:, None]
    choices, errors = [], []
    for share in _BLOCK_RANGES:
        choices.append(scales := as_stored(np.where(reach > 0, reach * share, 1), dtype))
        errors.append(powers @ np.square(kind.rounded(blocks / scales) * scales - blocks))
    best: Array = np.choose(np.argmin(errors, axis=0), choices)
    return best[:, 0]
