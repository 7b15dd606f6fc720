"""Compile the stand-ins for NVIDIA's shared libraries, once for each version of their sources."""

import functools
import hashlib
import importlib.util
import mmap
import platform
import re
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).with_name("native")
CACHE = Path(__file__).parents[2] / ".simulated_gpu_cache"
DRIVER = "libcuda.so.1"
WRITTEN = {"libnvidia-ml": "nvml.c", "libcudart": "runtime.c", "libcudnn": "cudnn.c"}
HEADERS = {12: "cuda_runtime/include/driver_types.h", 13: "cu13/include/driver_types.h"}
ALWAYS = {
    12: (
        "libnvidia-ml.so.1",
        "libcudart.so.12",
        "libcudnn.so.9",
        "libcufft.so.11",
        "libcurand.so.10",
        "libnvrtc.so.12",
    ),
    13: (
        "libnvidia-ml.so.1",
        "libcudart.so.13",
        "libcudnn.so.9",
        "libcufft.so.12",
        "libcurand.so.10",
        "libnvrtc.so.13",
    ),
}
"""By the major version of CUDA that the installed ONNX Runtime is for."""
LOOKED_UP = (
    "cuFuncSetAttribute cuLaunchCooperativeKernel cuLaunchKernel cuLinkAddData_v2 cuLinkAddFile_v2 cuLinkComplete "
    "cuLinkCreate_v2 cuLinkDestroy cuModuleGetFunction cuModuleLoadData cuModuleUnload cuFuncSetCacheConfig"
)
"""An older CUDA provider does not load unless the driver has these."""

# The CUDA runtime's wheel lacks this header, which `driver_types.h` includes.
HOST_DEFINES = """
#define __host__
#define __device__
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
"""


class Unavailable(Exception):
    """This machine lacks something that the simulator needs."""


@functools.cache
def compiled():
    """The folder that holds the libraries."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not all(
        map(shutil.which, ("gcc", "nm", "objdump"))
    ):
        raise Unavailable("the simulated GPU needs Linux on x86-64, gcc and binutils")
    _installed("tensorrt_rtx", "__init__.py")
    provider = _installed("onnxruntime", "capi/libonnxruntime_providers_cuda.so")
    major = 12 if "libcudart.so.12" in subprocess.check_output(["objdump", "-p", provider], text=True) else 13
    headers = _installed("nvidia", HEADERS[major]).parent
    digest = hashlib.sha256(str(provider.stat().st_size).encode())
    for source in (Path(__file__), *sorted(SOURCES.iterdir())):
        digest.update(source.read_bytes())
    folder = CACHE / digest.hexdigest()[:16]
    (folder / "crt").mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            _compile(folder, provider, headers, major)
            (folder / "done").touch()
    return folder


def _installed(package, name):
    spec = importlib.util.find_spec(package)
    for folder in spec.submodule_search_locations if spec else ():
        if Path(folder, name).exists():
            return Path(folder, name)
    raise Unavailable(f"the simulated GPU needs {package}/{name}, which is not installed")


def _compile(folder, provider, headers, major):
    def gcc(library, *inputs):
        flags = ["-shared", "-fPIC", "-I.", f"-I{headers}", f"-DCUDA_MAJOR={major}", f"-Wl,-soname,{library}"]
        subprocess.run(["gcc", *flags, "-o", library, *inputs], cwd=folder, check=True)

    (folder / "crt" / "host_defines.h").write_text(HOST_DEFINES)
    (folder / "empty.c").write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in LOOKED_UP.split()))
    gcc(DRIVER, SOURCES / "driver.c", "empty.c", "-ldl", "-lpthread")
    for library, names in _imports_of(provider, major).items():
        # A function that the sources leave out does nothing, and reports success.
        empty = [f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in sorted(names)]
        (folder / "empty.c").write_text("".join(empty))
        source = WRITTEN.get(library.partition(".")[0])
        written = [SOURCES / source, DRIVER] if source else []
        gcc(library, "empty.c", *written, "-Wl,--default-symver")


def _imports_of(provider, major):
    """The functions that the CUDA provider calls, by library."""
    imports = {library: set() for library in ALWAYS[major]}
    undefined = subprocess.check_output(["nm", "--dynamic", "--undefined-only", provider], text=True)
    for name, library in re.findall(r"(\w+)@(libcu\S+)", undefined):
        imports.setdefault(library, set()).add(name)
    # It does not link to cuDNN, but looks those functions up by name.
    with provider.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
        imports["libcudnn.so.9"].update(map(bytes.decode, re.findall(rb"(cudnn[A-Z]\w+)\0", binary)))
    return imports
