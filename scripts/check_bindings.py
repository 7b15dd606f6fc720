"""Check every TensorRT name and call that trtready uses against the real bindings of 10.3, 10.16, 11 and RTX.

    python scripts/check_bindings.py [--into DIR]

Classic TensorRT's libraries need a GPU, but its bindings import against empty stand-ins, which a C compiler makes.
The names come from the source: see `RECEIVERS`. This shows that a call is well formed, not that it works.
"""

import argparse
import ast
import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from trtready.backends.machine import RTX_CAPABILITIES
from trtready.backends.tensorrt import compat as differences
from trtready.backends.tensorrt.readback import snapshot
from trtready.backends.tensorrt.readback.translate import TRANSLATIONS

BACKENDS = Path(differences.__file__).parents[1]
FILES = (
    "tensorrt/compat.py",
    "tensorrt/build_child.py",
    "tensorrt/execution.py",
    "tensorrt/loaded.py",
    "tensorrt/readback/snapshot.py",
    "timing.py",
    "smoke.py",
)
RELEASES = {
    "10.3": "tensorrt-cu12-bindings==10.3.*",
    "10.16": "tensorrt-cu13-bindings==10.16.*",
    "11": "tensorrt-cu13-bindings==11.*",
}
SYMBOLS = (
    "createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL createNvOnnxParser_INTERNAL "
    "createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry getPluginRegistry getNvOnnxParserVersion "
    "initLibNvInferPlugins"
)

# In those files, a variable, attribute or call with one of these names holds an object of one of these classes.
RECEIVERS = {
    "builder": ["Builder"],
    "config": ["IBuilderConfig"],
    "runtime_config": ["IRuntimeConfig"],
    "network": ["INetworkDefinition"],
    "parser": ["OnnxParser"],
    "complaint": ["ParserError"],
    "layer": ["ILayer", "IAttentionInputLayer"],
    "attention": ["IAttention"],
    "tensor": ["ITensor"],
    "native_profile": ["IOptimizationProfile"],
    "runtime": ["Runtime"],
    "_runtime": ["Runtime"],
    "new_runtime": ["Runtime"],
    "engine": ["ICudaEngine"],
    "context": ["IExecutionContext"],
    "inspector": ["EngineInspector"],
    "plan": ["IHostMemory"],
    "get_plugin_registry": ["IPluginRegistry"],
    "get_timing_cache": ["ITimingCache"],
}
# `Library` uses these only for RTX.
RTX_ONLY = {
    "num_compute_capabilities",
    "set_compute_capability",
    "ComputeCapability",
    "DynamicShapesKernelSpecializationStrategy",
    "dynamic_shapes_kernel_specialization_strategy",
    "is_stream_capturable",
    "create_runtime_config",
}
# TensorRT 10.3 lacks these. The source asks for each first, or meets it only in a network that has it.
AFTER_10_3 = {
    *("get_aliased_input_tensor", "SAME_COMPUTE_CAPABILITY", "FP4", "E8M0"),
    *("ATTENTION_INPUT", "ATTENTION_OUTPUT", "IAttentionInputLayer", "IAttention", "attention"),
    *("CUMULATIVE", "ICumulativeLayer", "KV_CACHE_UPDATE", "IKVCacheUpdateLayer"),
    *("ROTARY_EMBEDDING", "IRotaryEmbeddingLayer", "SQUEEZE", "UNSQUEEZE"),
}
# The bindings look these up on a subclass, and name them only in its documentation.
CALLBACKS = {"ILogger", "IProgressMonitor", "IOutputAllocator"}


def last_name(node):
    if isinstance(node, ast.Call):
        return last_name(node.func)
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", None)


def owners(node, trt):
    """What the expression may be: the module, something in it, or an instance of one of its classes."""
    if last_name(node) in ("trt", "_trt"):
        return [trt]
    if last_name(node) in RECEIVERS:
        return [getattr(trt, name) for name in RECEIVERS[last_name(node)] if hasattr(trt, name)]
    if isinstance(node, ast.Attribute) and owners(node.value, trt) == [trt] and hasattr(trt, node.attr):
        return [getattr(trt, node.attr)]
    return []


def signatures(function):
    """pybind11 writes each overload into the docstring. Yield each one's parameters, as (name, is required)."""
    function = function.__init__ if isinstance(function, type) else function
    for line in (function.__doc__ or "").splitlines():
        if found := re.match(r"(?:\d+\. )?\w+\((.*)\) -> ", line):
            listed = re.sub(r"<[^<>]*>|\[(?:[^\[\]]|\[[^\[\]]*\])*\]", "", found[1])
            yield [
                (parameter.split(":")[0].strip(), " = " not in parameter)
                for parameter in listed.split(",")
                if parameter.strip() and not parameter.strip().startswith("self:")
            ]


def fits(call, parameters):
    keywords, rest = {keyword.arg for keyword in call.keywords}, parameters[len(call.args) :]
    return (
        len(call.args) <= len(parameters)
        and keywords <= {name for name, _ in rest}
        and all(name in keywords for name, required in rest if required)
    )


def excused(trt):
    """The names that this release need not have."""
    return AFTER_10_3 if trt.__version__.startswith("10.3.") else set()


def faults_in_source(source, trt, rtx):
    """Yield None for each good use, and a message for each bad one."""
    tree = ast.parse(source)
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.bases and last_name(node.bases[0]) in CALLBACKS:
            base = getattr(trt, last_name(node.bases[0]))
            for method in node.body:
                if isinstance(method, ast.FunctionDef) and not method.name.startswith("_"):
                    known = hasattr(base, method.name) or f"def {method.name}(" in base.__doc__
                    yield None if known else f"line {method.lineno}: {base.__name__} never calls {method.name}"
        if not isinstance(node, ast.Attribute) or (node.attr in RTX_ONLY and not rtx) or node.attr in excused(trt):
            continue
        if candidates := owners(node.value, trt):
            found = [getattr(owner, node.attr) for owner in candidates if hasattr(owner, node.attr)]
            if not found:
                yield f"line {node.lineno}: {candidates[0].__name__} has no {node.attr}"
            elif node in calls and not any(fits(calls[node], parameters) for parameters in signatures(found[0])):
                yield f"line {node.lineno}: the arguments do not fit {node.attr}"
            else:
                yield None


def looked_up_by_name(rtx):
    """The names that the source holds as text."""
    classes = [*snapshot.CLASSES.values(), ("IAttention", snapshot.ATTENTION)]
    yield from ((owner, name) for owner, names in classes for name in ["name", *names.split()] if name[-1] != "?")
    yield from (("LayerType", kind) for kind in {*snapshot.CLASSES, *TRANSLATIONS})
    yield from (("DataType", name) for name in differences._TYPE_NAMES)
    yield from (("HardwareCompatibilityLevel", name) for name in differences._COMPATIBILITY.values())
    yield from (("ComputeCapability", f"SM{number}") for number in RTX_CAPABILITIES if rtx)


def check(module):
    trt, rtx = importlib.import_module(module), "rtx" in module
    results = [
        fault and f"{file}, {fault}"
        for file in FILES
        for fault in faults_in_source((BACKENDS / file).read_text(), trt, rtx)
    ]
    for owner, name in looked_up_by_name(rtx):
        if excused(trt).isdisjoint((owner, name)):
            results.append(None if hasattr(getattr(trt, owner, None), name) else f"{owner} has no {name}")
    if not re.search(r"Engine, \w+: [\w.]*[iI]nt\w*, \w+: str\)", trt.ICudaEngine.get_tensor_profile_values.__doc__):
        results.append("get_tensor_profile_values no longer takes the profile first")
    faults = list(filter(None, results))
    print(f"{module} {trt.__version__}: {len(results)} uses, {len(faults)} faults", *faults, sep="\n  ", flush=True)
    return bool(faults)


def install(release, folder):
    if folder.exists():
        return
    work = Path(tempfile.mkdtemp(dir=folder.parent))
    uv = shutil.which("uv") or shutil.which("uv", path=str(Path(sys.executable).parent))
    pip = [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-m", "pip", "install"]
    subprocess.run([*pip, "--quiet", "--no-deps", "--target", work, RELEASES[release]], check=True)
    (work / "empty.c").write_text("".join(f"void {symbol}(void) {{}}\n" for symbol in SYMBOLS.split()))
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        name = f"lib{library}.so.{release.partition('.')[0]}"
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, "empty.c"], cwd=work, check=True)
    work.rename(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--into", type=Path, help="Keep the classic bindings in this folder between runs.")
    parser.add_argument("--module", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.module:
        return check(arguments.module)
    failed = check("tensorrt_rtx")
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.into or Path(scratch)).resolve()
        root.mkdir(parents=True, exist_ok=True)
        for release in RELEASES:
            install(release, root / release)
            modules = os.pathsep.join(map(str, (root / release, BACKENDS.parents[1])))
            environment = {**os.environ, "LD_LIBRARY_PATH": str(root / release), "PYTHONPATH": modules}
            command = [sys.executable, __file__, "--module", "tensorrt_bindings"]
            failed |= subprocess.run(command, env=environment).returncode != 0
    return failed


if __name__ == "__main__":
    sys.exit(int(main()))
