"""A stand-in for the driver's answer drives each decision. None of this shows that a GPU works."""

import sys

import numpy as np
import pytest

from trtready.backends import machine, smoke
from trtready.backends.child import Child
from trtready.backends.machine import Gpu, NvidiaDriver
from trtready.backends.tensorrt.engine import EngineRunner
from trtready.backends.tensorrt.loaded import EngineDoesNotLoad, Interface
from trtready.errors import InputError, MachineError
from trtready.options import Options
from trtready.report.findings import ShapeRange

L4, H100, V100 = Gpu(0, "NVIDIA L4", 89, 23034), Gpu(0, "NVIDIA H100", 90, 81559), Gpu(0, "Tesla V100", 70, 16384)


def driver(*gpus, cuda=13):
    return NvidiaDriver(list(gpus), "580.1", cuda)


@pytest.mark.parametrize(
    ("target", "options", "answer", "way_out"),
    [
        ("tensorrt", {}, NvidiaDriver(), "--no-build"),
        ("rtx", {"require_gpu": True}, NvidiaDriver(), "--require-gpu was given, but no NVIDIA GPU"),
        ("rtx", {}, NvidiaDriver(fault="Driver/library version mismatch"), "does not answer .Driver/library"),
        ("rtx", {}, driver(H100), r"does not support this NVIDIA H100.*trtready\[tensorrt\]"),
        ("tensorrt", {}, driver(V100), "7.5 or later"),
        ("rtx", {}, driver(H100, cuda=12), r"trtready\[tensorrt-cuda12\]"),
        ("tensorrt", {}, NvidiaDriver(version="470.82", cuda=11), "install driver 535 or later"),
        ("rtx", {"device": 1}, driver(L4), r"only GPU 0 \(NVIDIA L4\)"),
        ("rtx", {"compute_capability": 86, "require_gpu": True}, driver(L4), "built for other GPUs"),
    ],
)
def test_a_machine_that_cannot_do_it_names_the_way_out(target, options, answer, way_out):
    with pytest.raises(MachineError, match=way_out):
        machine.choose_gpu(target, Options(**options), answer)


@pytest.mark.parametrize(
    ("target", "options", "answer", "gpu"),
    [
        ("rtx", {}, NvidiaDriver(), None),
        ("rtx", {}, driver(L4), L4),
        ("rtx", {"compute_capability": "8.9"}, driver(H100), None),
        ("tensorrt", {"device": 1}, driver(L4, H100), H100),
    ],
)
def test_a_machine_without_a_usable_gpu_says_why(target, options, answer, gpu):
    found = machine.choose_gpu(target, Options(**options), answer)
    assert (found.gpu, bool(found.why_not)) == (gpu, gpu is None)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("tensorrt", {"compute_capability": 89}),
        ("rtx", {"compute_capability": "9.0"}),
        ("rtx", {"version_compatible": True}),
        ("rtx", {"hardware_compatible": "ampere+"}),
        ("rtx", {"plugin": "absent.so"}),
    ],
)
def test_an_option_that_the_target_lacks_is_refused(target, options):
    with pytest.raises(InputError):
        machine.check_options(target, Options(**options))


def test_auto_goes_by_packages_and_imports_none(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for module in machine.MODULES.values():
        monkeypatch.delitem(sys.modules, module, raising=False)
    (tmp_path / "tensorrt").mkdir()
    assert machine.choose_target("auto") == "rtx"
    with pytest.raises(MachineError, match="pip install tensorrt-rtx-cu12"):
        machine.probe("rtx", Options())
    (tmp_path / "tensorrt" / "__init__.py").write_text("raise SystemExit")
    assert (machine.choose_target("auto"), machine.choose_target("rtx")) == ("tensorrt", "rtx")


def test_a_device_is_counted_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-ab")
    assert [machine.on_device(index)["CUDA_VISIBLE_DEVICES"] for index in range(3)] == ["3", "GPU-ab", ""]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert machine.ask_driver() == NvidiaDriver()


def test_of_several_profiles_the_one_tuned_for_the_nearest_sizes_is_used():
    profiles = [{"x": ShapeRange([1], [best], [512])} for best in (128, 1)]
    interface = Interface({"x": "float32"}, {"x": [-1]}, profiles)
    assert [interface.profile_for({"x": np.zeros(size)}) for size in (1, 4, 40, 512)] == [1, 1, 0, 0]


def test_a_profile_that_fits_is_used():
    def profile(low, high):
        return {"x": ShapeRange([low], [low], [high]), "k": ShapeRange([1], [1], [high], values=True)}

    interface = Interface({"x": "float32", "k": "int64"}, {"x": [-1], "k": []}, [profile(1, 1), profile(1, 8)])
    assert interface.profile_for({"x": np.zeros(1), "k": np.array(1)}) == 0
    assert interface.profile_for({"x": np.zeros(1), "k": np.array(5)}) == 1
    with pytest.raises(InputError, match=r"'x' is \[9\], and may be \[1\] to \[8\]"):
        interface.profile_for({"x": np.zeros(9), "k": np.array(1)})


@pytest.mark.skipif(not machine.is_installed("rtx"), reason="TensorRT for RTX is not installed")
def test_an_engine_that_does_not_load_has_its_own_error(tmp_path):
    (tmp_path / "model.engine").write_bytes(b"not an engine" * 20)
    with pytest.raises(EngineDoesNotLoad, match="does not load in TensorRT for RTX"):
        EngineRunner("rtx", tmp_path / "model.engine", Options())


@pytest.fixture
def installed(monkeypatch):
    packages = {}
    monkeypatch.setattr(machine, "package_version", lambda name: packages.get(name, ""))
    return packages


@pytest.mark.parametrize(
    ("target", "packages", "stopped_by"),
    [
        ("rtx", {"tensorrt-rtx-cu12-libs": "1.7", "cuda-bindings": "12.9"}, ""),
        ("tensorrt", {"tensorrt": "10.3.0", "cuda-bindings": "12.9"}, ""),
        ("rtx", {"tensorrt-rtx-cu13-libs": "1.7", "cuda-bindings": "12.9"}, "tensorrt-rtx-cu12"),
        ("tensorrt", {"tensorrt-cu12-libs": "10.9", "cuda-bindings": "13.0"}, "trtready[cuda12]"),
    ],
)
def test_a_cuda_12_driver_is_judged_by_what_is_installed(installed, target, packages, stopped_by):
    installed.update(packages)
    old = NvidiaDriver([L4], "535.54", 12)
    found = machine.choose_gpu(target, Options(), old)
    assert (found.gpu, found.built_for) == (None if stopped_by else L4, L4)
    assert stopped_by in found.why_not
    assert machine.choose_gpu(target, Options(), driver(L4)).gpu == L4
    if stopped_by:
        with pytest.raises(MachineError, match="supports CUDA 12"):
            machine.choose_gpu(target, Options(require_gpu=True), old)


def test_classic_tensorrt_cannot_even_build_on_too_old_a_driver(installed):
    installed["tensorrt-cu13-libs"] = "10.16"
    with pytest.raises(MachineError, match="installed TensorRT is for CUDA 13"):
        machine.choose_gpu("tensorrt", Options(), NvidiaDriver([L4], "570.1", 12))


def test_a_driver_for_cuda_11_is_named_and_rtx_builds_all_the_same():
    assert "470.82 is too old" in machine.choose_gpu("rtx", Options(), NvidiaDriver(version="470.82", cuda=11)).why_not


@pytest.mark.parametrize("version", ["8.6.1", "10.2.0.post1"])
def test_classic_tensorrt_before_10_3_is_refused(tmp_path, monkeypatch, version):
    """A system's TensorRT may have no package record, so the module itself is asked."""
    (tmp_path / "tensorrt.py").write_text(f"__version__ = {version!r}")
    monkeypatch.syspath_prepend(tmp_path)
    with Child() as child, pytest.raises(MachineError, match=r"10\.3 or later is needed"):
        child.call(smoke.load_tensorrt, "tensorrt")
    for accepted in ("10.3.0", "10.16.1.11", "11.4"):
        machine.check_release("tensorrt", accepted)
