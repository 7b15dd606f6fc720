"""ONNX Runtime's CUDA provider. It really loads and places nodes, but its kernels are empty: the CPU gives values."""

import ctypes
import functools

from .state import SimulatedGpu

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def patch(onnxruntime):
    real_session = onnxruntime.InferenceSession
    settings = SimulatedGpu.of_this_process().settings
    clock = ctypes.c_double.in_dll(ctypes.CDLL("libcuda.so.1"), "simulated_clock")

    class InferenceSession(real_session):
        def __init__(self, model, sess_options=None, providers=None, **keywords):
            # ONNX Runtime falls back to the CPU when a provider does not load.
            super().__init__(model, sess_options, providers if settings.provider else [CPU], **keywords)
            self._open_on_cpu = functools.cache(lambda: real_session(model, sess_options, [CPU]))

        def run(self, *arguments):
            return self._open_on_cpu().run(*arguments) if CUDA in self.get_providers() else super().run(*arguments)

        def run_with_iobinding(self, *arguments):
            """The outputs get their real sizes, and no values. A convolution fails, since cuDNN is a stub."""
            super().run_with_iobinding(*arguments)
            clock.value += settings.provider_ms

    onnxruntime.InferenceSession = InferenceSession
