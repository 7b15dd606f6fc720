"""What earlier runs leave in the shared arena does not take the memory that a later one needs."""

import resource
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import model, write
from trtready.backends.onnxruntime import Runtime
from trtready.errors import OutOfMemory
from trtready.serialised import SerialisedModel

FILL = "(int64[1] count) => (float y) { all = ConstantOfShape(count) \n y = ReduceMax<keepdims=0>(all) }"


def allow_more(megabytes):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), resource.RLIM_INFINITY))


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_each_run_that_fits_alone_fits_after_others():
    with Runtime() as runtime:
        session = runtime.load(SerialisedModel.read(write(model(FILL))))

        def fill(megabytes):
            return session.run({"count": np.array([megabytes << 18])})["y"]

        fill(1)
        runtime._call_with(session, allow_more, 400)
        assert [fill(megabytes) for megabytes in (150, 200, 250)] == [0, 0, 0]
        with pytest.raises(OutOfMemory):
            fill(600)
