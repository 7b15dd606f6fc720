"""Made-up feeds for the small models of the rules' tests."""

import numpy as np
import onnx

from tests.support import assert_repairs, model

MICROSOFT = {"com.microsoft": 1}


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng([1, *shape]).integers(low, high, shape, dtype=dtype)


def feed(proto, seed=0, **given):
    """`given` holds the size of each named dimension, and any inputs that are not to be random.

    Integers cover their whole type, and include its ends.
    """
    random, made = np.random.default_rng(seed), {}
    for info in proto.graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        if info.name in given:
            made[info.name] = np.asarray(given[info.name], dtype)
            continue
        shape = [given[dim.dim_param] if dim.dim_param else dim.dim_value for dim in info.type.tensor_type.shape.dim]
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            made[info.name] = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
            made[info.name].flat[random.permutation(made[info.name].size)[:2]] = limits.min, limits.max
        else:
            numbers = random.normal(size=shape)
            made[info.name] = np.asarray(numbers > 0 if dtype.kind == "b" else numbers, dtype)
    return made


def check(rule, proto, expected=None, *, rtol=1e-4, atol=1e-5, options=None, **given):
    """`assert_repairs` at two sizes of the dimensions `n` and `m`. `expected` takes the inputs by name."""
    proto = model(proto) if isinstance(proto, str) else proto
    feeds = [feed(proto, seed, **({"n": n, "m": m} | given)) for seed, (n, m) in enumerate([(2, 7), (3, 10)])]
    wanted = expected and (lambda inputs: _listed(expected(**inputs)))
    return assert_repairs(rule, proto, feeds, wanted, rtol=rtol, atol=atol, **(options or {}))


def _listed(results):
    return [np.asarray(result) for result in (results if isinstance(results, tuple | list) else [results])]
