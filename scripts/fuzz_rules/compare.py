"""Whether a prepared model's outputs are the right ones, and its stated shapes true."""

import numpy as np
from onnx import helper

from trtready.graph import dtypes
from trtready.repairs.shared.integers import CARRIERS

SINGLE, HALF = 1e-4, 6e-3
"""The tolerance of a float, relative to the element plus a fifth of the tensor's scale. Other types must be equal."""
_LARGEST_SINGLE = float(np.finfo(np.float32).max)
_SCALES = (1, 100)
"""The scale is the tensor's largest element, held to this range so that one large number hides no small one."""


def difference(got, want, tolerance):
    """Return how an output differs from the right one, or nothing."""
    own = dtypes.from_numpy(want.dtype)
    if dtypes.from_numpy(got.dtype) not in (own, dtypes.FLOAT if own == dtypes.DOUBLE else CARRIERS.get(own)):
        return f"has the type {got.dtype}, not {want.dtype}"
    if got.shape != want.shape:
        return f"has the shape {got.shape}, not {want.shape}"
    got = got.astype(want.dtype)
    if own == dtypes.DOUBLE:  # Narrowed, a number past the range of float32 becomes its last one, or infinite.
        got, want = (np.clip(array, -_LARGEST_SINGLE, _LARGEST_SINGLE) for array in (got, want))
    if want.dtype.kind == "f":
        got, want = got.astype(np.float64), want.astype(np.float64)
        scale = np.clip(np.abs(want[np.isfinite(want)]).max(initial=0), *_SCALES)
        wrong = ~np.isclose(got, want, tolerance, tolerance * scale / 5, equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return ""
    place = tuple(np.argwhere(wrong)[0].tolist())
    return f"has {got[place]} for {want[place]} at {list(place)}, and is wrong in {wrong.sum()} of {wrong.size}"


def with_known_row_shape(want, got):
    """Return the right output. A Loop that makes no pass has no row, so ONNX Runtime guesses the shape of one."""
    passes = want.shape[: want.shape.index(0) + 1] if 0 in want.shape else None
    is_same = passes is not None and got.shape[: len(passes)] == passes
    return want.reshape(got.shape) if is_same else want


def watch_shapes(model):
    """Give the model further outputs: the shape of each tensor of its main graph. Return those tensors' entries."""
    graph = model.graph
    infos = [info for info in (*graph.value_info, *graph.output) if info.type.tensor_type.HasField("shape")]
    for info in infos:
        graph.node.append(helper.make_node("Shape", [info.name], [f"{info.name}.shape"]))
        graph.output.add(name=f"{info.name}.shape")
    return infos


def false_shape(infos, shapes):
    """Return the first stated shape with a wrong number, or with a name that means two sizes, or nothing."""
    named = {}
    for info, real in zip(infos, map(list, shapes), strict=True):
        stated = [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]
        pairs = zip(stated, real, strict=False)
        meant = [named.setdefault(dim, size) if isinstance(dim, str) else dim for dim, size in pairs]
        if len(stated) != len(real) or meant != real:
            return f"{info.name} is stated as {stated}, and is {list(map(int, real))}"
    return ""
