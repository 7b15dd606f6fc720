"""From an ONNX file to a checked TensorRT engine."""

from trtready.version import __version__

__all__ = ["__version__"]
