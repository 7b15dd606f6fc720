"""`trtready doctor`. Every library is tried in a child process, so a broken one cannot stop the diagnosis."""

import importlib.metadata
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trtready.backends import machine, smoke
from trtready.backends.child import Child, ChildError
from trtready.backends.machine import INSTALL, NvidiaDriver, Product
from trtready.errors import TrtreadyError
from trtready.options import Options
from trtready.report import TITLES
from trtready.report.health import Finding, Health
from trtready.version import __version__

_NEW_DRIVER = "install NVIDIA driver 535 or later, and reboot; in a container, start it with --gpus all"
_SECONDS = 120

# Each pair writes the same files, so the one installed last damages the other. The second is the one to keep.
_RIVALS = (
    ("onnxruntime", "onnxruntime-gpu"),
    ("tensorrt-cu12-bindings", "tensorrt-cu13-bindings"),
    ("tensorrt-cu12-libs", "tensorrt-cu13-libs"),
    ("tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu12-bindings"),
    ("tensorrt-rtx-cu13-libs", "tensorrt-rtx-cu12-libs"),
    ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
)


def doctor() -> Health:
    """Find out what is installed, what really works, and the command that fixes the rest."""
    packages = {
        re.sub(r"[-_.]+", "-", package.metadata["Name"]).lower(): package.version
        for package in importlib.metadata.distributions()
        if "Name" in package.metadata
    }
    driver, target = machine.ask_driver(), machine.choose_target("auto")
    builders = {name: _tensorrt(name, name == target, driver) for name in machine.MODULES}
    cuda = _provider("CUDA", driver)
    findings = [
        Finding("trtready", "works", f"{__version__}, Python {platform.python_version()}, {platform.platform()}"),
        *_graph_libraries(),
        *_hardware(target, driver),
        *builders.values(),
        _cuda_libraries(driver),
        _provider("CPU", driver, "onnxruntime-gpu" if "onnxruntime-gpu" in packages else "onnxruntime"),
        cuda,
        _provider("Tensorrt", driver),
        *conflicts(packages),
    ]
    if builders[target].condition != "works":
        verdict = "No engine can be built here. `trtready check` and `prepare --no-build` need no TensorRT."
    elif driver.version and machine.driver_problem(target, driver):
        verdict = f"{TITLES[target]} builds engines here, but the driver is too old to run them."
    elif not driver.gpus:
        verdict = f"{TITLES[target]} builds engines here. With no GPU, they cannot be run or timed."
    elif cuda.condition != "works":
        verdict = f"{TITLES[target]} builds and runs engines here, but the CUDA provider is not there to compare with."
    else:
        verdict = f"{TITLES[target]} builds, compares and times engines here."
    return Health(verdict, findings)


def conflicts(packages: Mapping[str, str]) -> Iterator[Finding]:
    for extra, kept in _RIVALS:
        if extra in packages and kept in packages:
            fix = f"pip uninstall -y {extra} {kept} && pip install {kept}=={packages[kept]}"
            yield Finding("conflict", "problem", f"{extra} and {kept} overwrite each other's files", fix)


def _try(function: Callable[..., Any], *arguments: object) -> tuple[Any, str]:
    """Call the function in a new child. Return its result, or None and the reason."""
    with Child(_SECONDS) as child:
        try:
            return child.call(function, *arguments), ""
        except (ChildError, TrtreadyError) as error:
            missing = re.search(r"\S+: cannot open shared object file", child.output())
            cause = error.cause if isinstance(error, TrtreadyError) else str(error)
            reason = " ".join(cause.split())[:300] or "it failed without a reason"
            return None, f"{reason} ({missing[0]})" if missing else reason


def _graph_libraries() -> Iterator[Finding]:
    for name in ("numpy", "onnx"):
        version, reason = _try(smoke.import_module, name)
        if reason:
            yield Finding(name, "problem", reason, f"pip install --force-reinstall {name}")
        else:
            yield Finding(name, "works", version)


def _hardware(target: Product, driver: NvidiaDriver) -> Iterator[Finding]:
    if driver.fault:
        yield Finding("driver", "problem", f"an NVIDIA card does not answer: {driver.fault}", _NEW_DRIVER)
    elif driver.version and (too_old := machine.driver_problem(target, driver)):
        yield Finding("driver", "problem", too_old.cause, too_old.way_out)
    elif not driver.gpus:
        yield Finding("GPU", "absent", "no NVIDIA GPU was found")
    else:
        yield Finding("driver", "works", f"{driver.version}, CUDA {driver.cuda}")
    for gpu in driver.gpus:
        yield Finding(f"GPU {gpu.index}", "works", f"{gpu}, {gpu.memory_mib} MiB")
        if target == "rtx" and gpu.capability == machine.OLDEST_CAPABILITY:
            subject = f"matrix products on GPU {gpu.index}"
            yield Finding(subject, "absent", machine.NO_FLOAT32_PRODUCTS, machine.INSTEAD_OF_FLOAT32)


def _tensorrt(target: Product, chosen: bool, driver: NvidiaDriver) -> Finding:
    """Whether one TensorRT builds here. Only the one that `--target auto` picks, `chosen`, has to."""
    title = TITLES[target]
    rival = "" if chosen else "; the other TensorRT is the default here"
    if not machine.is_installed(target):
        possible = platform.system() != "Darwin" and platform.machine() in ("x86_64", "AMD64")
        command = INSTALL[target] if target == "rtx" else machine.install_command(target, driver)
        fix = command if possible else ""
        return Finding(title, "problem" if chosen and possible else "absent", "not installed", fix)
    version, reason = _try(smoke.load_tensorrt, target)
    name = "tensorrt" if target == "tensorrt" else "tensorrt-rtx"
    fix = f"pip install --upgrade --force-reinstall {name}-cu{machine.cuda_of(target)}"
    if not reason:
        try:
            gpu = machine.choose_gpu(target, Options(), driver).gpu
        except TrtreadyError as error:
            return Finding(title, "problem" if chosen else "absent", f"{version}: {error.cause}{rival}", error.way_out)
        _, reason = _try(smoke.build_engine, target, gpu)
        if not reason:
            return Finding(title, "works", f"{version}: built {'and loaded ' if gpu else ''}a test engine{rival}")
    return Finding(title, "problem", reason, fix)


def _cuda_libraries(driver: NvidiaDriver) -> Finding:
    missing, reason = _try(smoke.missing_cuda_libraries)
    if not reason and not missing:
        return Finding("CUDA and cuDNN", "works", ", ".join(smoke.CUDA_LIBRARIES))
    detail = reason or f"not found: {', '.join(missing)}"
    if driver.gpus:
        return Finding("CUDA and cuDNN", "problem", detail, machine.install_command("cuda", driver))
    return Finding("CUDA and cuDNN", "absent", f"{detail}; needed only with a GPU")


def _provider(name: str, driver: NvidiaDriver, package: str = "onnxruntime") -> Finding:
    subject = f"ONNX Runtime, {name.replace('Tensorrt', 'TensorRT')} provider"
    _, reason = _try(smoke.run_on_provider, f"{name}ExecutionProvider")
    if not reason:
        return Finding(subject, "works", f"{_try(smoke.import_module, 'onnxruntime')[0]}: ran a test model")
    if name == "CPU":
        return Finding(subject, "problem", reason, f"pip install --force-reinstall {package}")
    if not driver.gpus:
        return Finding(subject, "absent", "does not load, and needs a GPU")
    if name == "CUDA":
        return Finding(subject, "problem", reason, machine.install_command("cuda", driver))
    return Finding(subject, "absent", f"{reason}; trtready does not use it, and it needs TensorRT 10")
