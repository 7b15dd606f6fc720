"""The only code that touches TensorRT, ONNX Runtime, Polygraphy or CUDA. All of it runs in child processes."""
