import ml_dtypes
import numpy as np
import pytest

from tests.repairs.forms import MICROSOFT, check, integers
from tests.support import assert_left_alone, model, normal, prepared, run_reference

ODD = [
    ((40, 6), 0, 16),
    ((24, 6), 0, 16),
    ((6, 24), -1, 16),
    ((64,), 0, 16),
    ((3, 32, 3, 3), 1, 16),
    ((20, 3, 3), 0, 7),
]


def quantised(shape, axis, block, dtype):
    counts = list(shape)
    counts[axis] = -(-shape[axis] // block)
    return {"q": integers(-4, 5, *shape).astype(dtype), "s": np.abs(normal(*counts)) + 0.1}


def by_definition(proto):
    return lambda **feed: run_reference(proto, feed)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.int8, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize(("shape", "axis", "block"), [*ODD, ((6, 4), 0, 1)])
def test_weights_stay_quantised(shape, axis, block, dtype):
    text = f"""(float{list(shape)} x) => (float y) {{
        w = DequantizeLinear<axis={axis}, block_size={block}>(q, s) \n y = Mul(x, w) }}"""
    proto = model(text, **quantised(shape, axis, block, dtype))
    assert "DequantizeLinear" in check("unusual_blocks", proto, by_definition(proto)).ops


@pytest.mark.parametrize(
    ("shape", "axis", "block", "dtype"), [*((*form, np.int8) for form in ODD), ((9, 5), 1, 2, ml_dtypes.int4)]
)
def test_activations(shape, axis, block, dtype):
    attributes, scales = f"<axis={axis}, block_size={block}>", quantised(shape, axis, block, dtype)["s"]
    text = f"""(float{list(shape)} x) => (float y) {{
        q = QuantizeLinear{attributes}(x, s, z) \n y = DequantizeLinear{attributes}(q, s, z) }}"""
    proto = model(text, s=scales, z=np.zeros(scales.shape, dtype))
    check("unusual_blocks", proto, by_definition(proto))


def product(shape, axis):
    text = f"""(float[n,{shape[0]}] x) => (float y) {{
        w = DequantizeLinear<axis={axis}, block_size=16>(q, s) \n y = MatMul(x, w) }}"""
    return model(text, **quantised(shape, axis, 16, ml_dtypes.int4))


@pytest.mark.parametrize(("shape", "axis"), [((40, 6), 0), ((24, 6), 0), ((6, 24), 1)])
def test_a_product_still_reads_the_quantised_weights(shape, axis):
    result = check("short_block_in_product", product(shape, axis))
    (matmul,) = (node for node in result.work.model.graph.nodes if node.op == "MatMul")
    assert matmul[1].made_by("DequantizeLinear")


@pytest.mark.parametrize("rows", [10, 48])
@pytest.mark.parametrize("name", ["unusual_blocks", "short_block_in_product"])
def test_whole_blocks_and_a_single_one_are_left_alone(name, rows):
    assert_left_alone(name, product((rows, 6), 0))


def bitsandbytes(attributes, rows=7, columns=24, extra=0):
    text = f"""(float[n,m,{columns}] x) => (float y) {{
        y = com.microsoft.MatMulBnb4<K={columns}, N={rows}, block_size=16, {attributes}>(x, codes, peaks) }}"""
    codes = integers(0, 256, -(-rows * columns // 2) + extra, dtype=np.uint8)
    return model(text, 21, MICROSOFT, codes=codes, peaks=np.abs(normal(-(-rows * columns // 16))))


@pytest.mark.parametrize("attributes", ["quant_type=0", "quant_type=1"])
@pytest.mark.parametrize("columns", [24, 33])
def test_bitsandbytes(attributes, columns):
    check("bitsandbytes_weights", bitsandbytes(attributes, columns=columns))


def test_bitsandbytes_backward_pass_is_declined():
    assert "transB=0" in prepared(bitsandbytes("quant_type=1, transB=0")).work.blockers[0].reason


def test_bitsandbytes_weights_of_the_wrong_size_are_named():
    assert "do not fit" in prepared(bitsandbytes("quant_type=1", extra=1)).work.blockers[0].reason


def test_a_large_table_that_is_a_view_of_the_heads_weights():
    rows = 9000
    text = f"""(int64[2] ids) => (float y) {{ table = Reshape(packed, flat) \n
        x = com.microsoft.GatherBlockQuantized<bits=4, block_size=32>(table, ids, scales) \n
        y = com.microsoft.MatMulNBits<K=256, N={rows}, bits=4, block_size=32>(x, packed, scales) }}"""
    weights = {"packed": integers(0, 256, rows, 8, 16, dtype=np.uint8), "scales": np.abs(normal(rows, 8)) / 20}
    check("packed_table", model(text, 21, MICROSOFT, **weights, flat=[rows, 128]), ids=[3, rows - 1], atol=1e-4)
