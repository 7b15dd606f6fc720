"""Compare outputs. Integers and booleans are exact; a float's tolerance follows the arithmetic and its own scale."""

from collections.abc import Iterator, Mapping

import numpy as np

from trtready.checks import tolerance as limits
from trtready.checks.bounds import as_real, bounds_of, most_gap, ordinary, parts, slice_sums
from trtready.checks.tolerance import Tolerance
from trtready.graph import dtypes
from trtready.graph.dtypes import Array
from trtready.report.findings import OutputError

_AT_ONCE = 1 << 16
"""Work that needs several copies is done in pieces of about this many elements."""
_SPARSE = 0.1
"""Below this share of differing elements, patching the widened reference beats widening both."""


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fV" or dtypes.from_numpy(array.dtype) in dtypes.FLOATS


def all_passed(errors: list[OutputError]) -> bool:
    return all(error.passed for error in errors)


def compare_all(got: Mapping[str, Array], want: Mapping[str, Array], tolerance: Tolerance) -> list[OutputError]:
    missing = [OutputError(name, False, note="it is missing") for name in want if name not in got]
    return missing + [compare(name, got[name], array, tolerance) for name, array in want.items() if name in got]


def compare(name: str, got: Array, want: Array, tolerance: Tolerance, slack: Array | None = None) -> OutputError:
    """`slack` is an error that each element may have whatever its bound, because the model amplifies rounding."""
    if got.shape != want.shape:
        return OutputError(name, False, outside=1.0, note=f"its shape is {list(got.shape)}, not {list(want.shape)}")
    if not want.size:
        return OutputError(name, True, vacuous="empty")
    with np.errstate(all="ignore"):
        error = _floats(name, got, want, tolerance, slack) if is_float(want) else _exact(name, got, want)
    error.vacuous = shows_nothing(want)
    return error


def shows_nothing(array: Array) -> str:
    """Return why agreement on this array would prove nothing, or "" if it would."""
    if not array.size:
        return "empty"
    head = array.flat[: limits.FEW]
    if array.size > head.size and not shows_nothing(head):
        return ""
    if is_float(array) and not np.isfinite(as_real(array)).any():
        return "NaN or infinite"
    if array.size == 1:  # A lone float at exactly 0 or 1 has most likely been clipped or has saturated.
        return "constant" if is_float(array) and array.flat[0] in (0, 1) else ""
    return "constant" if np.all(array == array.flat[0]) else ""


def _exact(name: str, got: Array, want: Array) -> OutputError:
    """An int64 may hold the bits of a uint64 that TensorRT cannot return."""
    wrong = np.asarray((got.astype(want.dtype) if want.dtype == np.uint64 else got) != want)
    error = OutputError(name, not wrong.any(), outside=float(wrong.mean()))
    if not error.passed:
        is_text = want.dtype.kind in "OSU"
        gap = wrong if is_text else np.where(wrong, np.abs(got.astype("d") - want.astype("d")).clip(1), 0)
        error.max_abs, error.worst = float(gap.max()), _place(gap)
    return error


def gaps_between(got: Array, want: Array) -> Array:
    """Return each element's absolute error. It is infinite where NaN or infinity is not on both sides."""
    with np.errstate(all="ignore"):
        gap: Array = got - want
    np.abs(gap, out=gap)
    if np.isfinite(gap).all():
        return gap
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


def _floats(name: str, got: Array, want: Array, tolerance: Tolerance, slack: Array | None) -> OutputError:
    shape, (got, want) = want.shape, _as_reals(got, want)
    error = OutputError(name, True, cosine=1.0)
    if not np.isfinite(got).all():
        error.nans, error.infs = (int(np.count_nonzero(test(got))) for test in (np.isnan, np.isinf))
    if np.array_equal(got, want, equal_nan=bool(error.nans)):
        return error
    bounds, error.rtol, error.atol = bounds_of(name, want, tolerance)
    gap = gaps_between(got, want)
    error.max_abs = float(gap.max())
    own_bounds, bounds = bounds, bounds if slack is None else np.maximum(bounds, slack)
    ratios = gap / bounds
    if not bounds.min() > 0:
        ratios[gap == 0] = 0
    kept = ordinary(want)
    error.outside = np.count_nonzero(ratios > 1) / ratios.size
    error.worst = _place(ratios.reshape(shape))
    counted = want if kept.all() else np.where(kept, want, 0)
    error.max_rel = _largest_relative(gap, counted, error.atol or float(np.finfo("f").tiny))
    error.cosine = cosine(got if kept.all() else np.where(kept, got, 0), counted)
    error.passed = not error.outside
    if tolerance.is_given(name):
        return error
    if tolerance.arithmetic != "float32" or slack is not None:
        error.passed, error.note = _judge_as_a_whole(name, ratios, error.outside, tolerance)
    if tolerance.arithmetic == "float32" and slack is not None:  # Only the noise has a long tail there.
        error.passed &= bool((gap <= np.maximum(own_bounds, limits.TAIL_RATIO * slack)).all())
    fault = _judge_by_meaning(name, got, want, bounds, tolerance) if error.passed else ""
    if fault and slack is not None:
        fault = _judge_by_meaning(name, _less_slack(got, want, slack), want, bounds, tolerance)
    if fault:
        error.passed, error.note = False, fault
    return error


def _as_reals(got: Array, want: Array) -> tuple[Array, Array]:
    """Widening float16 is slow, so what has the reference's bits, as most of a cache does, is widened only once."""
    theirs = as_real(want)
    if got.dtype == want.dtype == np.float16 and want.ndim:
        differs = got.view(np.uint16) != want.view(np.uint16)
        if np.count_nonzero(differs) < _SPARSE * want.size:
            ours = theirs.copy()
            ours[differs] = got[differs]
            return ours, theirs
    return as_real(got).astype(theirs.dtype, copy=False), theirs


def _pieces(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    flat = [array.reshape(-1) for array in arrays]
    return (tuple(array[at : at + _AT_ONCE] for array in flat) for at in range(0, flat[0].size, _AT_ONCE))


def _largest_relative(gap: Array, want: Array, least: float) -> float:
    return float(np.max([(a / np.maximum(np.abs(b), least)).max() for a, b in _pieces(gap, want)]))


def _less_slack(got: Array, want: Array, slack: Array) -> Array:
    """Return `got` with each element moved towards `want` by its slack, which leaves what noise does not explain."""
    return np.asarray(np.clip(want, got - slack, got + slack))


def _judge_as_a_whole(name: str, ratios: Array, outside: float, tolerance: Tolerance) -> tuple[bool, str]:
    """Allow a long tail, but no error that is large over the output, a part or a slice. `ratios` count in bounds."""
    if not ratios.max() <= limits.TAIL_RATIO or outside > limits.TAIL_SHARE:
        return False, ""
    if ratios.max() <= min(limits.WHOLE_RMS, limits.SLICE_RMS):
        return True, ""
    squares = np.square(ratios)
    if squares.size >= limits.FEW and squares.mean() > limits.WHOLE_RMS**2:
        return False, "slightly, but all over"
    for index in parts(squares.shape, tolerance.meaning(name).cuts):
        part = squares[index]
        means = [sums / (part.size // sums.size) for sums in slice_sums(part)]
        if max([part.mean(), *(slices.max() for slices in means)]) > limits.SLICE_RMS**2:
            return False, "throughout one row, channel or part"
    return True, "a few elements lie outside, as in any long tail" if outside else ""


def _judge_by_meaning(name: str, got: Array, want: Array, bounds: Array, tolerance: Tolerance) -> str:
    """Return what is wrong with probabilities or logits that are close enough as mere numbers, or ""."""
    for index, most in most_gap(name, want, tolerance):
        if (moved := float(np.abs(got[index] - want[index]).max())) > most:
            return f"a probability moves by {moved:.2g}"
    axis = tolerance.meaning(name).classes
    if axis is None or axis >= want.ndim:
        return ""
    ours, theirs, allowed = (np.moveaxis(a, axis, -1).reshape(-1, want.shape[axis]) for a in (got, want, bounds))
    rows, chosen, best = np.arange(len(theirs)), ours.argmax(-1), theirs.argmax(-1)
    if (theirs[rows, best] - theirs[rows, chosen] > allowed[rows, best] + allowed[rows, chosen]).any():
        return "the top choice changes, and it was no near tie"
    limit = tolerance.margin**2 * tolerance.bar.most_divergence
    if np.square(gaps_between(got, want).max()) / 2 <= limit:  # By Hoeffding's lemma, no row diverges by more.
        return ""
    step = max(_AT_ONCE // theirs.shape[-1], 1)
    worst = max(_divergence(ours[at : at + step], theirs[at : at + step]) for at in range(0, len(theirs), step))
    if worst > limit:
        return f"a row's distribution has a KL divergence of {worst:.2g}"
    return ""


def _divergence(got: Array, want: Array) -> float:
    """Return the largest KL divergence among rows of logits."""
    ours, theirs = _log_softmax(got), _log_softmax(want)
    terms = np.exp(theirs) * (theirs - ours)
    return float(terms.sum(-1, where=np.isfinite(terms)).max())


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def cosine(got: Array, want: Array) -> float | None:
    sums = np.zeros(3)
    with np.errstate(all="ignore"):
        for pair in _pieces(got, want):
            a, b = (piece.astype(np.float64) for piece in pair)
            sums += _dot(a, b), _dot(a, a), _dot(b, b)
        result = float(sums[0] / np.sqrt(sums[1] * sums[2]))
    return min(result, 1.0) if np.isfinite(result) else None


def relative_error(got: Array, want: Array) -> float:
    """Return the RMS of the difference over that of the reference. It is infinite where shapes or NaNs differ."""
    if got.shape != want.shape:
        return np.inf
    a, b = got.astype("d").reshape(-1), want.astype("d").reshape(-1)
    finite = np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    kept = ordinary(b)
    with np.errstate(all="ignore"):
        gap, b = a[kept] - b[kept], b[kept]
        result = float(np.sqrt(_dot(gap, gap)) / (np.sqrt(_dot(b, b)) or np.finfo("d").tiny))
    return result if np.isfinite(result) else np.inf


def _dot(a: Array, b: Array) -> np.float64:
    """Without BLAS, whose threads would spin while the builder needs the cores."""
    return np.float64(np.einsum("i,i", a, b))


def _place(array: Array) -> list[int]:
    return [int(index) for index in np.unravel_index(np.argmax(array), array.shape)]
