#!/bin/sh
# Pin the images' packages again, after a change to pyproject.toml. Needs uv.
set -eu
cd "$(dirname "$0")"
pin() {
    uv pip compile ../pyproject.toml --quiet --no-header --no-annotate \
        --python-version 3.11 --python-platform x86_64-manylinux_2_36 "$@"
}
# Without a GPU, the CPU build of ONNX Runtime does the same work in far less space.
pin | sed 's/^onnxruntime-gpu==/onnxruntime==/' > ci.txt
pin --extra cuda --extra ray > gpu.txt
# ONNX Runtime's TensorRT provider links TensorRT 10. Resolving these three would download gigabytes.
printf '%s==10.16.1.11\n' tensorrt-cu13 tensorrt-cu13-bindings tensorrt-cu13-libs >> gpu.txt
