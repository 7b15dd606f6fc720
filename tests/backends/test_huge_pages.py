"""The builder of a large model asks for huge pages, unless the user has tuned the C library."""

import os

import pytest

from trtready.backends.tensorrt.builder import EngineBuilder
from trtready.options import Options


@pytest.mark.parametrize(
    ("model_bytes", "own", "expected"),
    [
        (1 << 20, None, None),
        (1 << 30, None, "glibc.malloc.hugetlb=1"),
        (1 << 30, "glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0"),
    ],
)
def test_only_a_large_model_gets_them(builder, monkeypatch, model_bytes, own, expected):
    monkeypatch.setenv("GLIBC_TUNABLES", own) if own else monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    with EngineBuilder(builder.target, Options(), model_bytes=model_bytes) as started:
        assert started._service.call(os.getenv, "GLIBC_TUNABLES") == expected
