"""The `simulated_gpu` fixture."""

import pytest

from tests.simulated_gpu import stubs
from tests.simulated_gpu.state import SimulatedGpu


@pytest.fixture
def simulated_gpu(request, monkeypatch, tmp_path_factory):
    """A `SimulatedGpu`, on which every process runs that the test starts."""
    if "workers" in request.fixturenames:
        pytest.fail("shared child processes outlive the simulated GPU: call trtready.prepare or the command line")
    try:
        libraries = stubs.compiled()
    except stubs.Unavailable as error:
        pytest.skip(str(error))
    gpu = SimulatedGpu(tmp_path_factory.mktemp("gpu"))
    gpu.set()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in gpu.environment(libraries).items():
        monkeypatch.setenv(name, value)
    yield gpu
    assert not gpu.errors
