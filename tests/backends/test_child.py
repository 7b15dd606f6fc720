import errno
import os
import signal
import time

import numpy as np
import pytest

from trtready.backends.child import Child, ChildCancelled, ChildDied, ChildError, ChildTimeout, Service
from trtready.backends.onnxruntime import RunError, Runtime, RunTimeout
from trtready.errors import InputError, InternalError, MachineError, OutOfMemory
from trtready.serialised import SerialisedModel

IMPORTS = "import os, signal, time; from trtready.backends.child import *; from trtready.errors import *\n"


@pytest.fixture(scope="module")
def service():
    with Service() as shared:
        yield shared


def execute(child, code):
    return child.call(exec, IMPORTS + code, {})


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("raise LibraryError('no kernel')", ChildError),
        ("with native_call(): raise IndexError('map::at')", ChildError),
        ("import a_library_that_is_missing", ChildError),
        ("raise InputError('bad file')", InputError),
        ("raise MemoryError", OutOfMemory),
        ("raise LibraryError('CUDA_ERROR_OUT_OF_MEMORY')", OutOfMemory),
        ("raise LibraryError('Status Message: std::bad_alloc')", OutOfMemory),
        (f"raise OSError({errno.ENOSPC}, 'No space left on device')", MachineError),
        ("raise LibraryError('Failed to map file to memory: model.onnx.data')", OutOfMemory),
        ("raise LibraryError('Unexpected exception Resource temporarily unavailable')", MachineError),
        ('raise RuntimeError("can\'t start new thread")', MachineError),
        ("os.abort()", ChildDied),
        ("os.kill(os.getpid(), signal.SIGSEGV)", ChildDied),
        ("os.write(2, b'what(): std::bad_alloc'); os.abort()", OutOfMemory),
        ("os.kill(os.getpid(), signal.SIGKILL)", MachineError),
        ("os.kill(os.getpid(), signal.SIGTERM)", MachineError),
        ("os.kill(os.getpid(), signal.SIGXCPU)", MachineError),
    ],
)
def test_each_failure_has_its_owner_and_the_next_call_works(service, code, kind):
    with pytest.raises(kind) as caught:
        execute(service, code)
    assert caught.type is kind
    assert service.call(abs, -1) == 1


@pytest.mark.parametrize("code", ["None.shap", "raise RuntimeError('bug')", "with native_call(): len(1)"])
def test_a_bug_of_ours_is_an_internal_error_with_the_childs_traceback(service, internal_faults, code):
    with pytest.raises(InternalError):
        execute(service, code)
    assert 'File "<string>", line 2' in internal_faults[0]


def test_the_runtime_tells_its_refusals_from_our_bugs(tmp_path, internal_faults):
    with Runtime() as runtime:
        with pytest.raises(RunError):
            runtime.load(SerialisedModel(b"not a model", tmp_path))
        assert not internal_faults
        with pytest.raises(InternalError, match="AttributeError"):
            runtime.load(None)
        with pytest.raises(OutOfMemory):
            runtime.call(np.empty, 2**50)


def test_time_outs_are_typed():
    with Child(0.05) as child, pytest.raises(ChildTimeout):
        child.call(time.sleep, 60)
    with Runtime(0.05) as runtime, pytest.raises(RunTimeout):
        runtime.call(time.sleep, 60)


def test_a_cancelled_call_is_nobodys_fault_and_a_closed_service_stays_closed():
    with Service(listener=lambda _: service.restart()) as service, pytest.raises(ChildCancelled):
        execute(service, "tell(1); time.sleep(60)")
    with pytest.raises(ChildCancelled):
        service.call(abs, -1)


def test_an_interrupted_call_leaves_no_reply_for_the_next():
    with Service(listener=lambda _: signal.raise_signal(signal.SIGINT)) as service:
        with pytest.raises(KeyboardInterrupt):
            execute(service, "tell(1)")
        assert service.call(abs, -1) == 1


def test_each_new_child_is_set_up_once():
    seen = []
    with Service(setup=lambda child: seen.append(child.pid)) as service:
        first, again = service.call(os.getpid), service.call(os.getpid)
        service.restart()
        assert (first, [again, service.call(os.getpid)]) == (again, seen)


def test_telemetry_is_off_and_a_site_hook_may_print(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    (tmp_path / "sitecustomize.py").write_text("print('hook' * 50000, end='', flush=True); print('late')")
    with Child(environment={"PYTHONPATH": str(tmp_path)}) as child:
        assert child.call(os.getenv, "ORT_DISABLE_TELEMETRY") == "1"
