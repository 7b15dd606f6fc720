"""Write trtready/target/cpu_kernels.py from the kernel list of ONNX Runtime's CPU provider.

    python scripts/list_cpu_kernels.py && ruff format trtready/target/cpu_kernels.py

Run it in an environment of its own with `onnx` and `onnxruntime`: the GPU wheel crashes when asked for the list.
"""

from collections import defaultdict
from pathlib import Path

import onnxruntime
from onnx import defs
from onnxruntime.capi._pybind_state import get_all_opkernel_def

OPSETS = range(21, 29)
OPEN_END = 2**31 - 1
TYPES = ("bool", "int32", "int64")
TABLE = Path(__file__).parents[1] / "trtready" / "target" / "cpu_kernels.py"


def serves(kernel, schema):
    """A kernel with no last opset serves only the form of the operator that it was written for."""
    first, last = kernel.version_range
    return first == schema.since_version or (last != OPEN_END and first <= schema.since_version <= last)


def main():
    kernels = defaultdict(list)
    for kernel in get_all_opkernel_def():
        if not kernel.domain and defs.has(kernel.op_name):
            kernels[kernel.op_name].append(kernel)
    lacking, dropped = defaultdict(set), set()
    for op, own in kernels.items():
        for opset in (opset for opset in OPSETS if defs.has(op, opset)):
            schema = defs.get_schema(op, opset)
            serving = [kernel for kernel in own if serves(kernel, schema)]
            if not serving and not schema.deprecated:
                dropped.add(op)
            for formal in schema.inputs[1:2] if op == "Where" else schema.inputs[:1]:
                given = {name for kernel in serving for name in kernel.type_constraints.get(formal.type_str, ())}
                for name in TYPES:
                    if given and f"tensor({name})" in formal.types - given:
                        lacking[name].add(op)
    rows = "".join(f"dtypes.{name.upper()}: {sorted(lacking[name])},\n" for name in TYPES)
    TABLE.write_text(
        f'"""What ONNX allows and the CPU provider of ONNX Runtime {onnxruntime.__version__} has no kernel for.\n\n'
        'Written by scripts/list_cpu_kernels.py.\n"""\n\nfrom trtready.graph import dtypes\n\n'
        f"NO_KERNEL = {{\n{rows}}}\nNO_KERNEL_AFTER_OLDEST = {sorted(dropped)}\n"
    )


if __name__ == "__main__":
    main()
