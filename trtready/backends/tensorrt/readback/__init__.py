"""Turn the network that TensorRT's parser made back into ONNX, so that a CPU can show what the parser understood.

`snapshot` copies the network as plain data in the builder's child, and `translate` writes it as a model in the parent.
Each layer means what TensorRT documents for it, whatever the ONNX node meant. That tests the parser, not the kernels.
"""
