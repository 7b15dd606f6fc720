"""What ONNX allows and the CPU provider of ONNX Runtime 1.32.0 has no kernel for.

Written by scripts/list_cpu_kernels.py.
"""

from trtready.graph import dtypes

NO_KERNEL = {
    dtypes.BOOL: [
        "BitCast",
        "Col2Im",
        "DepthToSpace",
        "EyeLike",
        "GridSample",
        "Resize",
        "SpaceToDepth",
        "Unique",
        "Where",
    ],
    dtypes.INT32: ["Col2Im", "DepthToSpace", "Gemm", "GridSample", "PRelu", "QuantizeLinear", "SpaceToDepth", "Unique"],
    dtypes.INT64: ["Col2Im", "DepthToSpace", "Gemm", "GridSample", "PRelu", "Relu", "Resize", "SpaceToDepth"],
}
NO_KERNEL_AFTER_OLDEST = [
    "Attention",
    "DequantizeLinear",
    "GlobalLpPool",
    "MaxRoiPool",
    "Multinomial",
    "Optional",
    "OptionalGetElement",
    "OptionalHasElement",
    "QuantizeLinear",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "ReduceLogSum",
    "ReduceLogSumExp",
    "RoiAlign",
]
