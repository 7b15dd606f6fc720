"""Compare outputs. Integers and booleans are exact; the tolerance for floats follows the type and the scale."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trtready.checks.tolerance import DEFAULTS, Tolerance
from trtready.graph import dtypes
from trtready.graph.dtypes import Array
from trtready.report.findings import OutputError

_SENTINEL = 1e4
_FLOOR = 1e-3
"""An output that is all zeros has no scale of its own, and gets this one."""


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fV" or dtypes.from_numpy(array.dtype) in dtypes.FLOATS


def agree(got: Mapping[str, Array], want: Mapping[str, Array], tolerance: Tolerance) -> bool:
    return all(error.passed for error in compare_all(got, want, tolerance))


def compare_all(got: Mapping[str, Array], want: Mapping[str, Array], tolerance: Tolerance) -> list[OutputError]:
    missing = [OutputError(name, False, note="it is missing") for name in want if name not in got]
    return missing + [compare(name, got[name], array, tolerance) for name, array in want.items() if name in got]


def compare(name: str, got: Array, want: Array, tolerance: Tolerance) -> OutputError:
    if got.shape != want.shape:
        return OutputError(name, False, outside=1.0, note=f"its shape is {list(got.shape)}, not {list(want.shape)}")
    if not want.size:
        return OutputError(name, True, vacuous="empty")
    with np.errstate(all="ignore"):
        error = _floats(name, got, want, tolerance) if is_float(want) else _exact(name, got, want)
    if not error.vacuous and want.size > 1 and np.all(want == want.flat[0]):
        error.vacuous = "constant"
    return error


def _exact(name: str, got: Array, want: Array) -> OutputError:
    """An int64 may hold the bits of a uint64 that TensorRT cannot return."""
    wrong = np.asarray((got.astype(want.dtype) if want.dtype == np.uint64 else got) != want)
    error = OutputError(name, not wrong.any(), outside=float(wrong.mean()))
    if not error.passed:
        gap = (
            wrong
            if want.dtype.kind in "OSU"
            else np.where(wrong, np.abs(got.astype("d") - want.astype("d")).clip(1), 0)
        )
        error.max_abs, error.worst = float(gap.max()), _place(gap)
    return error


def _floats(name: str, got: Array, want: Array, tolerance: Tolerance) -> OutputError:
    work: type[np.floating[Any]] = np.float64 if want.dtype == np.float64 or want.size < 1 << 16 else np.float32
    a, b = got.astype(work, copy=False).reshape(-1), want.astype(work, copy=False).reshape(-1)
    finite, size = np.isfinite(b), np.abs(b)
    ordinary = _ordinary(b, finite)
    rtol, atol = tolerance.at(name, float(size.mean(where=ordinary, dtype="d") if ordinary.any() else 0) or _FLOOR)
    gap = np.abs(a - b)
    if not np.isfinite(gap).all():
        gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))
        size = np.where(finite, size, 0)
    excess = gap - (atol + rtol * size)
    outside = excess > 0
    error = OutputError(name, not outside.any(), float(gap.max()), outside=float(outside.mean()), rtol=rtol, atol=atol)
    error.nans, error.infs = int(np.isnan(a).sum()), int(np.isinf(a).sum())
    error.vacuous = "" if finite.any() else "NaN or infinite on both sides"
    if error.max_abs:
        error.max_rel = float((gap / np.maximum(size, atol or np.finfo(work).tiny)).max())
        error.worst = _place((gap if error.passed else excess).reshape(want.shape))
    error.cosine = 1.0 if not error.max_abs else cosine(a[ordinary], b[ordinary])
    if not error.passed and tolerance.as_a_whole and not tolerance.is_given(name):
        overall = relative_error(a, b)
        if _is_close_as_a_whole(overall, gap, size, ordinary, error, tolerance):
            error.passed, error.note = True, f"close as a whole: the relative RMS error is {overall:.1e}"
    return error


def _is_close_as_a_whole(
    overall: float, gap: Array, size: Array, ordinary: Array, error: OutputError, tolerance: Tolerance
) -> bool:
    """The RMS error is small, at most 1% of the elements are far off, and none is off by a quarter of the largest."""
    far = gap > 3 * (error.atol + error.rtol * size)
    wild = far & (gap > size.max(where=ordinary, initial=0) / 4)
    return bool(
        overall <= tolerance.margin * DEFAULTS[tolerance.arithmetic][1] and far.mean() <= 0.01 and not wild.any()
    )


def _ordinary(values: Array, finite: Array) -> Array:
    """Leave out a fill value such as a mask's -3.4e38, which would hide every real error."""
    lowest = values.min(where=finite, initial=0)
    rest = finite & (values != lowest)
    return rest if lowest <= -_SENTINEL and np.abs(values).max(where=rest, initial=0) < -lowest / 10 else finite


def cosine(got: Array, want: Array) -> float | None:
    a, b = got.astype("d").reshape(-1), want.astype("d").reshape(-1)
    with np.errstate(all="ignore"):
        result = float(a @ b / np.sqrt((a @ a) * (b @ b)))
    return min(result, 1.0) if np.isfinite(result) else None


def relative_error(got: Array, want: Array) -> float:
    """The root mean square of the difference, over that of the reference. Infinite where shapes or NaNs differ."""
    if got.shape != want.shape:
        return np.inf
    a, b = got.astype("d").reshape(-1), want.astype("d").reshape(-1)
    finite = np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    kept = _ordinary(b, finite)
    with np.errstate(all="ignore"):
        gap = float(np.linalg.norm(a[kept] - b[kept]))
        result = gap / float(np.linalg.norm(b[kept]) or np.finfo("d").tiny)
    return result if np.isfinite(result) else np.inf


def _place(array: Array) -> list[int]:
    return [int(index) for index in np.unravel_index(np.argmax(array), array.shape)]
