"""TensorRT: its parser and builder, a built engine, and the parsed network read back as ONNX."""
