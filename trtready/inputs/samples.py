"""Cut sets of inputs into single samples, so that calibration does not depend on how they were batched."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from trtready.errors import InputError
from trtready.graph import Claim
from trtready.graph.dtypes import Array
from trtready.inputs import Arrays
from trtready.inputs.arrays import StoredArray

_Labelled = tuple[str, Arrays]


class _Cut(NamedTuple):
    """How one array holds its samples."""

    samples: int = 1
    axis: int = 0
    rows: int = 0
    """The length of one sample along that axis. With 0, the whole array is the value of every sample."""
    is_stacked: bool = False
    """Whether the axis is one more than the input has."""


def split_samples(
    sets: Iterable[_Labelled], wanted: Mapping[str, Claim], note: Callable[[str], None]
) -> Iterator[_Labelled]:
    """Yield each sample with a label. For a model with a fixed batch, a sample is that many rows in turn."""
    batch = _fixed_batch(wanted)
    claims = {name: Claim(dtype, (None, *shape[1:]) if shape else shape) for name, (dtype, shape) in wanted.items()}
    waiting: dict[str, list[Arrays]] = {}
    for label, arrays in sets:
        cuts = _cuts(label, arrays, claims if batch else wanted)
        gathers = batch and not any(cut.is_stacked for cut in cuts.values())
        count = max((cut.samples for cut in cuts.values()), default=1)
        columns = [_pieces(arrays[name], cut) for name, cut in cuts.items()]
        for number in range(1, count + 1):
            sample = {name: next(column) for name, column in zip(cuts, columns, strict=True)}
            if gathers:
                rows = waiting.setdefault(str({name: array.shape for name, array in sample.items()}), [])
                rows.append(sample)
                if len(rows) < batch:
                    continue
                sample = {name: _joined([row[name] for row in rows], cuts[name]) for name in sample}
                rows.clear()
            yield f"{label}, sample {number}" if count > 1 else label, sample
    if left := sum(map(len, waiting.values())):
        note(f"The model takes batches of {batch}, so {left} of the calibration samples were left over.")


def _fixed_batch(wanted: Mapping[str, Claim]) -> int:
    """Return the size above 1 at which every input's first axis is fixed, or 0."""
    firsts = {shape[0] for _, shape in wanted.values() if shape}
    first = firsts.pop() if len(firsts) == 1 else None
    return first if isinstance(first, int) and first > 1 else 0


def _joined(rows: list[Array], cut: _Cut) -> Array:
    return np.concatenate(rows, cut.axis) if cut.rows else rows[0]


def _cuts(label: str, arrays: Arrays, wanted: Mapping[str, Claim]) -> dict[str, _Cut]:
    """An array that holds one sample goes with every sample of the others."""
    shapes = [shape for _, shape in wanted.values()]
    has_only_vectors = all(shape is not None and len(shape) < 2 for shape in shapes)
    lead = next((shape[0] for shape in shapes if shape and isinstance(shape[0], str)), "")
    cuts = {
        name: _cut(array.shape, wanted[name].shape, lead, has_only_vectors) if name in wanted else _Cut()
        for name, array in arrays.items()
    }
    counts = {cut.samples: name for name, cut in cuts.items() if cut.samples != 1}
    if len(counts) > 1:
        (one, first), (other, second) = list(counts.items())[:2]
        raise InputError(
            f"{label}: {first!r} holds {one} samples and {second!r} {other}, by their first axes: "
            "if the file is one sample, give each array one more axis in front"
        )
    return cuts if 0 not in counts else dict.fromkeys(cuts, _Cut(0))


def _cut(held: tuple[int, ...], shape: tuple[int | str | None, ...] | None, lead: str, is_signal: bool) -> _Cut:
    """`lead` names the first axis of another input. An array that fits in no way is left whole, for `fit` to refuse."""
    if shape is not None and len(held) == len(shape) + 1:
        return _Cut(held[0], 0, 1, is_stacked=True)
    if not held or (shape is not None and len(held) != len(shape)):
        return _Cut()
    axis = _batch_axis(shape or (), lead)
    size = shape[axis] if shape else None
    if not isinstance(size, int):
        return _Cut() if is_signal else _Cut(held[axis], axis, 1)
    return _Cut(held[axis] // size, axis, size) if size and held[axis] % size == 0 else _Cut()


def _batch_axis(shape: tuple[int | str | None, ...], lead: str) -> int:
    """Return 0, unless the model says that the batch is another axis, as it is in a recurrent state."""
    for axis, dim in enumerate(shape):
        if isinstance(dim, str) and ("batch" in dim.lower() or (dim == lead and isinstance(shape[0], int))):
            return axis
    return 0


def _pieces(array: Array | StoredArray, cut: _Cut) -> Iterator[Array]:
    pieces: Iterable[Array]
    if not cut.rows:
        pieces = [np.asarray(array)]
    elif isinstance(array, StoredArray) and cut.axis == 0:
        pieces = array.pieces(cut.rows)
    else:
        pieces = np.split(np.asarray(array), cut.samples, cut.axis)
    samples = (np.asarray(piece[0]) if cut.is_stacked else piece for piece in pieces)
    return itertools.repeat(next(samples)) if cut.samples == 1 else samples
