"""Every output of ONNX's conformance suite has the inferred type and shape, with static or dynamic inputs."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from trtready.graph.dims import evaluate
from trtready.graph.files import Source
from trtready.options import Options
from trtready.pipeline.folding import fold_graph
from trtready.profiles.sizing import Sizing
from trtready.repairs.catalogue import all_rules
from trtready.rewrite.settings import Settings
from trtready.target import Target


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [
            case for case in collect_testcases() if all(v.type.HasField("tensor_type") for v in case.model.graph.input)
        ]


def array_of(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def as_exported(case, dynamic):
    """Short operands after the first become constants, as exporters write them. The others may get a name per axis."""
    proto = onnx.ModelProto()
    proto.CopyFrom(case.model)
    shapes = {}
    for index, (info, value) in enumerate(zip(proto.graph.input, case.data_sets[0][0], strict=True)):
        array = array_of(value)
        if index and array.ndim < 2 and array.size <= 8:
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
            continue
        shapes[info.name] = list(array.shape)
        for axis, dim in enumerate(info.type.tensor_type.shape.dim if dynamic else ()):
            dim.dim_param = f"{info.name}_{axis}"
    return proto, shapes


def faults_of(case, dynamic):
    proto, shapes = as_exported(case, dynamic)
    work = fold_graph(
        Source(proto, None), Options(), [shapes], Settings(Target("rtx"), rules=[all_rules()["batched_scan"]])
    )
    sizing = Sizing(work.model, work.driver.solver)
    point = sizing.point_of(shapes)
    yield from (f"{node.op} {node.fault}" for node in work.model.graph.walk() if node.fault)
    yield from (f"{broken.origin} refuses the sizes" for broken in sizing.broken(point))
    for value, expected in zip(work.model.graph.outputs, case.data_sets[0][1], strict=False):
        if value.container or isinstance(expected, list) or expected is None:
            continue
        want = array_of(expected)
        if value.dtype != onnx.helper.np_dtype_to_tensor_dtype(want.dtype):
            yield f"{value} is {want.dtype}"
        if value.shape is None:
            yield from [] if dynamic else [f"{value} has no rank"]
            continue
        sizes = [evaluate(dim, point) for dim in value.shape]
        if len(sizes) != want.ndim or any(size not in (None, n) for size, n in zip(sizes, want.shape, strict=True)):
            yield f"{value} is {want.shape}"


@pytest.mark.parametrize("dynamic", [False, True])
def test_inferred_outputs_are_true(cases, dynamic):
    assert len(cases) > 2000
    assert not [f"{case.name}: {fault}" for case in cases for fault in faults_of(case, dynamic)]
