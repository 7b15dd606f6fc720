import numpy as np
import pytest

from tests.repairs.forms import check
from tests.support import model, prepared

TYPES = ["uint8", "int16", "int32", "uint32", "int64", "uint64"]


def carried(*results):
    return [result.view(np.int64) if result.dtype == np.uint64 else result for result in results]


@pytest.mark.parametrize("name", TYPES)
def test_logic_on_two_tensors(name):
    text = f"({name}[n,9] a, {name}[9] b) => ({name} w, {name} x, {name} y, {name} z) {{"
    text += "w = BitwiseAnd(a, b) x = BitwiseOr(a, b) y = BitwiseXor(a, b) z = BitwiseNot(a) }"
    check("bitwise_logic", text, lambda a, b: carried(a & b, a | b, a ^ b, ~a))


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("pattern", [0x7FFFFFFF_7FFF0F35, -0x0FF1])
def test_logic_with_a_mask(name, pattern):
    mask = np.array(pattern).astype(name)
    text = f"""({name}[n,9] a) => ({name} x, {name} y, {name} z) {{
        x = BitwiseAnd(a, k) y = BitwiseOr(k, a) z = BitwiseXor(a, k) }}"""
    result = check("bitwise_logic", model(text, k=mask), lambda a: carried(a & mask, a | mask, a ^ mask))
    assert "Gather" not in result.ops


@pytest.mark.parametrize("name", TYPES)
def test_shifts(name):
    width = 8 * np.dtype(name).itemsize
    text = f"""({name}[n,6] a, {name}[6] b) => ({name} x, {name} y) {{
        x = BitShift<direction="LEFT">(a, b) y = BitShift<direction="RIGHT">(a, b) }}"""
    check("bit_shift", model(text, 28), lambda a, b: carried(a << b, a >> b), b=[0, 1, 5, width - 1, width, 100])


@pytest.mark.parametrize(("real", "whole", "codes"), [("float", "int32", (1, 6)), ("float16", "uint16", (10, 4))])
def test_floats_are_taken_apart_and_built(real, whole, codes):
    dtype = np.float32 if real == "float" else np.float16
    limits = np.finfo(dtype)
    numbers = np.array([0, -0.0, 1, -1.5, 0.1, 2047, limits.max, limits.tiny, limits.tiny / 4, np.inf, -np.inf], dtype)
    text = f"""({real}[11] a, {whole}[11] b) => ({whole} x, {real} y) {{
        x = BitCast<to={codes[1]}>(a) y = BitCast<to={codes[0]}>(b) }}"""
    check(
        "bit_cast",
        model(text, 26),
        lambda a, b: (a.view(whole), b.view(dtype)),
        a=numbers,
        b=numbers.view(whole),
        rtol=0,
        atol=0,
    )


def test_the_bits_of_a_float64_block():
    assert prepared(model("(double[2] x) => (int64 y) { y = BitCast<to=7>(x) }", 26)).work.blockers
