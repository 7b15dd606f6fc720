"""Which TensorRT is installed, which GPUs answer, and whether the two can work together."""

import importlib.metadata
import importlib.util
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trtready.backends.child import Child, ChildError
from trtready.errors import InputError, MachineError, OutOfGpuMemory, OutOfMemory
from trtready.option_values import product_of, read_release, release_of
from trtready.options import Options
from trtready.report import TITLES

Product = Literal["tensorrt", "rtx"]
"""Classic TensorRT, or TensorRT for RTX."""

MODULES: dict[Product, str] = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
INSTALL: dict[Product, str] = {"tensorrt": "pip install 'trtready[tensorrt]'", "rtx": "pip install tensorrt-rtx-cu12"}
RTX_CAPABILITIES = (75, 80, 86, 89, 120, 121)
OLDEST_CAPABILITY = 75
OLDEST_TENSORRT = (10, 3)
FIRST_DRIVER = {12: 535, 13: 580}
"""The oldest supported driver for each major version of CUDA."""
NO_FLOAT32_PRODUCTS = "TensorRT for RTX has no float32 or bfloat16 matrix products on compute capability 7.5"
INSTEAD_OF_FLOAT32 = "pass --fp16, or use classic TensorRT with --target tensorrt"

_DISTRIBUTIONS: dict[Product, tuple[str, ...]] = {
    "tensorrt": ("tensorrt", "tensorrt-cu13", "tensorrt-cu12"),
    "rtx": ("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12"),
}
_SECONDS_TO_ANSWER = 60
_FIRST_CAPABILITY = {"fp8": 89, "int4": 80}


@dataclass(frozen=True)
class Gpu:
    """A card that CUDA can use."""

    index: int
    """CUDA's ordinal, which `--device` takes."""
    name: str
    capability: int
    """The compute capability: 89 means 8.9."""
    memory_mib: int

    def __str__(self) -> str:
        return f"{self.name} (compute capability {dotted(self.capability)})"


@dataclass(frozen=True)
class NvidiaDriver:
    """What the NVIDIA driver reports."""

    gpus: list[Gpu] = field(default_factory=list)
    version: str = ""
    cuda: int = 0
    """The newest major version of CUDA that it supports."""
    fault: str = ""
    """The error, if a card is there and does not answer."""


@dataclass(frozen=True)
class Machine:
    """The TensorRT that builds here, and the GPU that runs its engines."""

    target: Product
    gpu: Gpu | None
    why_not: str = ""
    """Why the GPU stages are skipped, if there is no `gpu`."""
    idle: Gpu | None = None
    """The card, if only its driver keeps engines from running on it."""

    @property
    def built_for(self) -> Gpu | None:
        return self.gpu or self.idle


def out_of_gpu_memory(cause: str) -> OutOfGpuMemory:
    way_out = "narrow the profile, free the card, or use a larger one"
    return OutOfGpuMemory(f"the GPU ran out of memory ({cause})", way_out)


def dotted(capability: int) -> str:
    """A compute capability as NVIDIA writes it: 8.9 for 89."""
    return f"{capability // 10}.{capability % 10}"


def lacking(precision: str | None, capability: int) -> str:
    """Say what is missing, if cards of this compute capability cannot run the type."""
    first = _FIRST_CAPABILITY.get(precision or "", 0)
    return f"{precision} needs compute capability {dotted(first)} or later: use --int8" if capability < first else ""


def is_installed(target: Product) -> bool:
    """Whether its module can be found. A plain folder of that name, such as a project's own, does not count."""
    spec = importlib.util.find_spec(MODULES[target])
    return spec is not None and spec.origin is not None


def installed_version(target: Product) -> str:
    """The version of its package, or an empty string if no package records one."""
    return next(filter(None, map(package_version, _DISTRIBUTIONS[target])), "")


def package_version(name: str) -> str:
    """The installed version, or an empty string."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""


def cuda_of(target: Product) -> int:
    """The major version of CUDA that the installed TensorRT needs. One that is no wheel is taken to suit its system."""
    wheels = [major for major in FIRST_DRIVER if package_version(f"{_DISTRIBUTIONS[target][0]}-cu{major}-libs")]
    return min(wheels or FIRST_DRIVER)


def install_command(extra: Literal["cuda", "tensorrt"], driver: NvidiaDriver) -> str:
    """The command that installs an extra in the form that this driver can run."""
    for_cuda_12 = {"cuda": "cuda12", "tensorrt": "tensorrt-cuda12"}
    return f"pip install 'trtready[{for_cuda_12[extra] if driver.cuda == 12 else extra}]'"


def check_release(target: Product, version: str) -> None:
    """Refuse a classic TensorRT that lacks strong typing or the calls that we make."""
    numbers = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if target == "tensorrt" and numbers and numbers < OLDEST_TENSORRT:
        raise MachineError(
            f"TensorRT {version} is installed, and {'.'.join(map(str, OLDEST_TENSORRT))} or later is needed",
            "upgrade it, or use --target rtx",
        )


def choose_target(asked: str) -> Product:
    """Resolve `--target` from the installed packages alone: no import, and no question to the GPU."""
    if asked == "auto":
        return "tensorrt" if is_installed("tensorrt") else "rtx"
    return "tensorrt" if product_of(asked) == "tensorrt" else "rtx"


def on_device(device: int) -> dict[str, str]:
    """The environment in which a child sees the chosen GPU alone, as its device 0."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return {"CUDA_VISIBLE_DEVICES": str(device)}
    return {"CUDA_VISIBLE_DEVICES": "".join(visible.split(",")[device : device + 1])}


def rtx_capabilities(options: Options, gpu: Gpu | None) -> list[int]:
    """The compute capabilities to pass to the RTX builder. Given none, it builds for Ampere and later."""
    if options.compute_capability:
        return sorted(set(map(int, options.compute_capability)))
    is_turing = gpu is not None and gpu.capability == OLDEST_CAPABILITY
    return [OLDEST_CAPABILITY] if is_turing else []


def ask_driver() -> NvidiaDriver:
    with Child(timeout=_SECONDS_TO_ANSWER) as child:
        try:
            return child.call(_ask_driver)
        except (ChildError, OutOfMemory) as error:
            return NvidiaDriver(fault=str(error))


def probe(target: Product, options: Options) -> Machine:
    """Raise MachineError, with the way out, unless this machine can build what the options ask for."""
    check_options(target, options)
    if not is_installed(target):
        raise MachineError(
            f"{TITLES[target]} is not installed: run `{INSTALL[target]}` (Linux or Windows), or pass --no-build"
        )
    asked, installed = release_of(options.target), installed_version(target)
    check_release(target, installed)
    if asked and installed and read_release(installed) != asked:
        raise MachineError(
            f"--target {options.target} names another release than the installed {installed}",
            "pass --no-build and build on the server, or use --target tensorrt",
        )
    return choose_gpu(target, options, ask_driver())


def check_options(target: Product, options: Options) -> None:
    """Refuse build options that the target does not have."""
    if target == "tensorrt" and options.compute_capability:
        raise InputError(
            "--compute-capability is for --target rtx: classic TensorRT builds for the GPU that it runs on"
        )
    if target == "rtx" and (options.hardware_compatible or options.version_compatible):
        flag = "--hardware-compatible" if options.hardware_compatible else "--version-compatible"
        raise InputError(
            f"{flag} is for --target tensorrt: an RTX engine loads in its own release only, "
            "on the GPUs named by --compute-capability"
        )
    for capability in map(int, options.compute_capability):
        if capability not in RTX_CAPABILITIES:
            raise InputError(
                f"TensorRT for RTX cannot build for compute capability {dotted(capability)}: choose from "
                f"{', '.join(map(dotted, RTX_CAPABILITIES))}, or use --target tensorrt on that GPU"
            )
    for library in options.plugin:
        if not Path(library).is_file():
            raise InputError(f"--plugin {library}: no such file")


def choose_gpu(target: Product, options: Options, driver: NvidiaDriver) -> Machine:
    """Decide from the driver's answer whether to build, and whether the engine can run here."""
    build_only = "To build without running the engine, set CUDA_VISIBLE_DEVICES=-1"
    if driver.fault:
        way_out = build_only if target == "rtx" else "Or pass --no-build"
        raise MachineError(f"the NVIDIA GPU does not answer ({driver.fault})", f"run `trtready doctor`. {way_out}")
    if too_old := _too_old_for_all(driver):
        return _stopped_by_driver(target, options, too_old, None, builds=target == "rtx")
    if not driver.gpus:
        if target == "tensorrt":
            raise MachineError(
                "classic TensorRT needs an NVIDIA GPU to build, and none was found",
                "pass --no-build and build on the server, or use --target rtx",
            )
        return _without_gpu(target, options, "no NVIDIA GPU was found")
    if options.device >= len(driver.gpus):
        cards = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in driver.gpus)
        raise MachineError(f"--device {options.device}: this machine has only GPU {cards}")
    gpu = driver.gpus[options.device]
    named = [int(capability) for capability in options.compute_capability]
    if named and gpu.capability not in named:
        return _without_gpu(target, options, f"the engine is built for other GPUs than this {gpu}")
    if gpu.capability < OLDEST_CAPABILITY:
        raise MachineError(
            f"{TITLES[target]} needs compute capability {dotted(OLDEST_CAPABILITY)} or later, not this {gpu}",
            "pass --no-build, or build for another card with --target rtx --compute-capability 8.9",
        )
    if target == "rtx" and gpu.capability not in RTX_CAPABILITIES:
        raise MachineError(
            f"TensorRT for RTX does not support this {gpu}",
            f"run `{install_command('tensorrt', driver)}` and use --target tensorrt, "
            "or build for another card with --compute-capability",
        )
    if lack := lacking(options.precision, gpu.capability):
        raise MachineError(f"this is a {gpu}, and {lack}", "or build for another card")
    if too_old := driver_problem(target, driver):
        return _stopped_by_driver(target, options, too_old, gpu, target == "rtx" or cuda_of(target) <= driver.cuda)
    return Machine(target, gpu)


def driver_problem(target: Product, driver: NvidiaDriver) -> MachineError | None:
    """Say what is installed that this driver is too old for, if anything."""
    if too_old := _too_old_for_all(driver):
        return too_old
    name, bindings = _DISTRIBUTIONS[target][0], package_version("cuda-bindings")
    if cuda_of(target) > driver.cuda:
        what, needed = TITLES[target], cuda_of(target)
        old = " ".join(f"{name}-cu{needed}{part}" for part in ("", "-bindings", "-libs"))
        new = "--force-reinstall tensorrt-rtx-cu12" if target == "rtx" else "'trtready[tensorrt-cuda12]'"
        fix = f"pip uninstall -y {name} {old} && pip install {new}"
    elif (needed := int(bindings.partition(".")[0] or 0)) > driver.cuda:
        what, fix = "cuda-bindings", install_command("cuda", driver)
    else:
        return None
    return MachineError(
        f"driver {driver.version} supports CUDA {driver.cuda}, and the installed {what} is for CUDA {needed}",
        f"run `{fix}`, or install driver {max(FIRST_DRIVER.values())} or later",
    )


def _too_old_for_all(driver: NvidiaDriver) -> MachineError | None:
    oldest, series = min(FIRST_DRIVER.values()), driver.version.partition(".")[0]
    if series.isdigit() and int(series) < oldest:
        return MachineError(f"driver {driver.version} is too old", f"install driver {oldest} or later")
    return None


def _stopped_by_driver(target: Product, options: Options, why: MachineError, gpu: Gpu | None, builds: bool) -> Machine:
    """The engine is built all the same, where the builder does not need the driver."""
    if not builds or options.require_gpu:
        raise why
    return Machine(target, None, str(why), gpu)


def _without_gpu(target: Product, options: Options, reason: str) -> Machine:
    if options.require_gpu:
        raise MachineError(f"--require-gpu was given, but {reason}: run `trtready doctor`")
    return Machine(target, None, reason)


def _ask_driver() -> NvidiaDriver:
    """NVML says whether there is a driver. CUDA lists the cards, in the order that `--device` counts them."""
    if importlib.util.find_spec("pynvml") is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return NvidiaDriver()
    import pynvml

    try:
        pynvml.nvmlInit()
        version, cards = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            present = Path("/dev/nvidiactl").exists()
        else:
            present = error.value != pynvml.NVML_ERROR_DRIVER_NOT_LOADED or _card_on_bus()
        return NvidiaDriver(fault=str(error) if present else "")
    cuda = pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    if not cards or cuda < min(FIRST_DRIVER):  # The bindings cannot call a driver for CUDA 11.
        return NvidiaDriver(version=version, cuda=cuda)
    from trtready.backends.cuda import visible_cards

    return NvidiaDriver([Gpu(index, *card) for index, card in enumerate(visible_cards())], version, cuda)


def _card_on_bus() -> bool:
    return any(path.read_text().strip() == "0x10de" for path in Path("/sys/bus/pci/devices").glob("*/vendor"))
