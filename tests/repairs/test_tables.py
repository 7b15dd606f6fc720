"""The tables of operators and types, held to the real builder."""

import pytest

from tests.support import build_faults, builder, model, prepared, write
from trtready.graph import dtypes, schemas
from trtready.target import limits
from trtready.target.types import REFUSED

CALLS = {
    "DepthToSpace": "DepthToSpace<blocksize=2>(x)",
    "Einsum": 'Einsum<equation="abij,abjk->abik">(x, x)',
    "Gemm": "Gemm(m, m)",
    "GridSample": "GridSample(x, grid)",
    "LpPool": "LpPool<kernel_shape=[2,2]>(x)",
    "MatMul": "MatMul(x, x)",
    "MaxPool": "MaxPool<kernel_shape=[2,2]>(x)",
    "PRelu": "PRelu(x, x)",
    "Range": "Range(s, s, s)",
    "Resize": "Resize(x, , , sizes)",
    "SpaceToDepth": "SpaceToDepth<blocksize=2>(x)",
}


@pytest.mark.parametrize(("dtype", "op"), [(dtype, op) for dtype, ops in REFUSED.items() for op in sorted(ops)])
def test_each_refused_type_is_refused(dtype, op):
    def parses(name):
        inputs = f"{name}[4,4,4,4] x, {name}[4,4] m, {name} s, float[4,2,2,2] grid"
        proto = model(f"({inputs}) => ({name} y) {{ y = {CALLS.get(op, op + '(x)')} }}", 22, sizes=[4, 4, 8, 8])
        return not builder().parse(write(proto)).faults

    assert parses("int64" if op == "Range" else "float") and not parses(dtypes.name(dtype))


def test_each_operator_listed_as_missing_is_missing():
    for op in limits()["no_importer"].ops:
        domain, name = schemas.split(op)
        proto = model(f"(float[2,2] x) => (float y) {{ y = {name}(x) }}", 29, {domain: 1} if domain else None)
        proto.graph.node[0].domain = domain
        assert schemas.signature(op) and builder().parse(write(proto)).faults, op


def test_every_blocker_is_listed_in_one_run():
    text = """(float[2,3] x, int64[n] axes, uint8[9] file) => (float a, float b, uint8 c) {
        a = ReduceSum<keepdims=0>(x, axes) b = my.Own(x) c = ImageDecoder(file) }"""
    blockers = prepared(model(text, 21, {"my": 1})).work.blockers
    assert {schemas.split(blocker.op)[1] for blocker in blockers} == {"ReduceSum", "Own", "ImageDecoder"}


def test_nine_axes_block():
    text = "(float[2,4] x) => (float y) { a = Reshape(x, many) b = Trilu<upper=0>(a) y = Flatten(b) }"
    result = prepared(model(text, many=[1, 1, 1, 1, 1, 1, 2, 2, 2]))
    assert "8 axes" in result.work.blockers[0].reason and build_faults(result.path, result.profiles)
