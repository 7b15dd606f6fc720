"""Hold a set of arrays to the names, shapes and types of the model's inputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from trtready.errors import InputError, choices
from trtready.graph import Claim, dtypes
from trtready.graph.dtypes import Array
from trtready.inputs import Arrays


def fit(label: str, arrays: Arrays, wanted: Mapping[str, Claim], listed: Sequence[str], any_batch: bool) -> Arrays:
    """Return the wanted arrays, as copies in the model's types. The other `listed` ones are passed over."""
    for name in arrays:
        if name not in wanted and name not in listed:
            raise InputError(f"{label}: the model has no input {name!r}: {choices(name, wanted)}")
    fitted = {}
    for name, (dtype, shape) in wanted.items():
        if name not in arrays:
            raise InputError(f"{label} has no value for the input {name!r}: it needs {', '.join(map(repr, wanted))}")
        array = arrays[name]
        if shape in ((), (1,)) and array.size == 1:
            array = array.reshape(shape)
        if shape is not None and (
            len(shape) != array.ndim
            or any(isinstance(d, int) and d != n for d, n in list(zip(shape, array.shape, strict=True))[any_batch:])
        ):
            stated = [dim if dim is not None else "?" for dim in shape]
            raise InputError(f"{label}: {name!r} has the shape {list(array.shape)}, and the model takes {stated}")
        fitted[name] = cast(array, dtype, f"{label}: {name!r}") if dtype else array
    return fitted


def cast(array: Array, dtype: int, place: str) -> Array:
    """Rounding to a narrower float is what people mean. Any other loss is refused."""
    target = dtypes.to_numpy(dtype)
    if (
        array.dtype.kind == "V"
        and array.dtype.names is None
        and array.itemsize == target.itemsize
        and target.kind == "V"
    ):
        return array.view(target).copy()  # NumPy saves bfloat16 as raw bytes.
    if dtype == dtypes.STRING and array.dtype.kind in "SUO":
        return array.astype(object)
    if (array.dtype.kind not in "biuf" and array.dtype != target) or dtype == dtypes.STRING:
        held = "text" if array.dtype.kind in "SU" else f"{array.dtype.name} values"
        raise InputError(f"{place} holds {held}, and the model takes {dtypes.name(dtype)}")
    with np.errstate(all="ignore"):
        result = array.astype(target, order="C")
        if dtype in dtypes.FLOATS and array.dtype.kind == "f":
            lost = np.isfinite(array) & ~np.isfinite(result)
        else:
            lost = (result != array) | (result.astype(array.dtype) != array)
    if array.dtype != target and np.any(lost):
        raise InputError(f"{place} holds {array[lost].flat[0]}, which the model's {dtypes.name(dtype)} cannot hold")
    return result
