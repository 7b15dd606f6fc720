"""Turn the simulated GPU on in this process. Python imports this file as it starts, from PYTHONPATH."""

import ctypes
import importlib
import importlib.machinery
import os
import sys
import time
import types
from pathlib import Path

PATCHED_BY = {"tensorrt_rtx": "simulated_gpu.builds", "onnxruntime": "simulated_gpu.provider"}


class PatchOnImport:
    """An import hook that lets the real package load, and then patches it."""

    @staticmethod
    def find_spec(name, path, target=None):
        spec = name in PATCHED_BY and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_patch(module):
            load(module)
            importlib.import_module(PATCHED_BY[name]).patch(module)

        spec.loader.exec_module = load_and_patch
        return spec


def start():
    # The wheels load their own CUDA libraries by full path, but a name resolves to the library that came first.
    stubs = Path(os.environ["SIMULATED_GPU_STUBS"])
    libraries = {path.name: ctypes.CDLL(str(path)) for path in sorted(stubs.glob("*.so.*"))}

    # Waiting for the card takes no real time, so a benchmark of three seconds ends at once.
    waited = ctypes.c_double.in_dll(libraries["libcuda.so.1"], "simulated_waited")
    real_time = time.perf_counter
    time.perf_counter = lambda: real_time() + waited.value / 1000

    # A child replaces its sys.path, so the simulator's modules get a package that does not depend on it.
    package = sys.modules["simulated_gpu"] = types.ModuleType("simulated_gpu")
    package.__path__ = [str(Path(__file__).parents[1])]
    sys.meta_path.insert(0, PatchOnImport)


start()
