"""Prepare ONNX's own operator test cases, build each with TensorRT for RTX, and compare with the suite's values.

    python scripts/conformance.py [--sample N] [--only GLOB] [--at-least N]

A case is ok when it ends `ready` and the prepared model gives the suite's outputs within the suite's tolerance.
It is declined when it ends blocked, or misses that tolerance by rounding alone, and wrong otherwise.
The exit status is 1 for a wrong case, a crash, or fewer ok cases than asked for.

The suite feeds every operand at run time. Those that an exporter stores as constants are made constants here.
Cases that an engine could not take at all (strings, sequences), random ones and training operators are left out.
"""

import argparse
import fnmatch
import re
import shutil
import sys
import tempfile
import warnings
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from trtready.api.prepare import run_prepare
from trtready.graph import RANDOM_OPS
from trtready.options import Options
from trtready.pipeline.workers import Workers

STORED = re.compile(
    r"ax[ei]s|bias|[sS]cales?|sizes?|weights?|.*(shape|_scale|_threshold|_zero_point|length)|[WRPMK]|[wbk]|cond|count"
    r"|constant_value|delta|depth|ends|frame_step|input_(mean|var)|limit|max|max_output.*|min|pads|ratio|repeats|roi"
    r"|slope|split|starts?|steps|target_type|training_mode|values|window"
)
"""The names that ONNX's schemas give to such operands."""
WEIGHTED = re.compile(r".*Conv.*|.*Normalization|GRU|Gemm|LSTM|MatMulInteger|RNN")
"""Operators whose operands B and C are weights."""
RUN_TIME = {"Attention", "FlexAttention"}
ROUNDING = {"rtol": 1e-2, "atol": 2e-3}


def stored_inputs(node):
    formals = onnx.defs.get_schema(node.op_type, domain=node.domain).inputs
    return {
        name
        for name, formal in zip(node.input, formals, strict=False)
        if (STORED.fullmatch(formal.name) and node.op_type not in RUN_TIME)
        or (formal.name in ("B", "C") and WEIGHTED.fullmatch(node.op_type))
        or node.op_type in ("ConstantOfShape", "MelWeightMatrix")
    }


def arrays(infos, contents):
    converted = (numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item for item in contents)
    return dict(zip((info.name for info in infos), converted, strict=True))


def is_plain(content):
    return (
        isinstance(content, np.ndarray | np.generic) and content.dtype.kind in "biuf" and content.dtype.isbuiltin == 1
    )


def usable_cases():
    """The name, model, feed, expected outputs and tolerance of each case."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        suite = {case.name: case for case in collect_testcases()}
    for name, case in suite.items():
        node = suite[name.partition("_expanded")[0]].model.graph.node[0]
        if "training" in node.domain or node.op_type in RANDOM_OPS:
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        graph, (given, wanted) = model.graph, case.data_sets[0]
        feed, expected = arrays(graph.input, given), arrays(graph.output, wanted)
        if node.op_type == "Dropout" and len(node.input) == 3 and all(feed[name] for name in node.input[1:]):
            continue
        stored = {name: feed.pop(name) for name in sorted(stored_inputs(node) & feed.keys())}
        tensors = all(info.type.HasField("tensor_type") for info in (*graph.input, *graph.output))
        if feed and tensors and all(map(is_plain, (*feed.values(), *expected.values()))):
            graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in stored.items())
            for info in [info for info in graph.input if info.name in stored]:
                graph.input.remove(info)
            model.ir_version = max(model.ir_version, 4)
            yield name, model, feed, expected, {"rtol": case.rtol, "atol": case.atol}


def run_on_onnxruntime(path, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, feed)


def run_on_reference(path, feed):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return ReferenceEvaluator(onnx.load(path)).run(None, feed)


def agree(results, expected, tolerance):
    return all(
        np.shape(got) == np.shape(want)
        and (
            np.allclose(np.float64(got), np.float64(want), equal_nan=True, **tolerance)
            if want.dtype.kind == "f"
            else np.array_equal(got.astype(want.dtype) if want.dtype == np.uint64 else got, want)
        )
        for got, want in zip(results, expected.values(), strict=True)
    )


def judge(model, feed, expected, tolerance, folder, workers):
    shutil.rmtree(folder / "out", ignore_errors=True)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **feed)
    options = Options(output=folder / "out", target="rtx", benchmark=False, inputs=[folder / "inputs.npz"])
    report = run_prepare(folder / "model.onnx", options, workers=workers)
    if report.status != "ready":
        return "declined", report.blockers[0].reason if report.blockers else report.verdict
    path = folder / "out" / "model.onnx"
    types = {info.name: info.type.tensor_type.elem_type for info in onnx.load(path).graph.input}
    feed = {name: np.asarray(a).astype(onnx.helper.tensor_dtype_to_np_dtype(types[name])) for name, a in feed.items()}
    results = run_on_onnxruntime(path, feed)
    # ONNX Runtime itself misses the suite's values for a few operators.
    if agree(results, expected, tolerance) or agree(run_on_reference(path, feed), expected, tolerance):
        return "ok", ""
    return (
        ("declined", "differs by rounding") if agree(results, expected, ROUNDING) else ("wrong", "the outputs differ")
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sample", type=int, metavar="N", help="run the same N cases each time")
    parser.add_argument("--only", default="*", metavar="GLOB", help="run the cases with such a name")
    parser.add_argument("--at-least", type=int, default=0, metavar="N", help="fail with fewer ok cases")
    arguments = parser.parse_args()
    cases = [case for case in usable_cases() if fnmatch.fnmatch(case[0], arguments.only)]
    cases = sorted(cases, key=lambda case: zlib.crc32(case[0].encode()))[: arguments.sample]
    if not cases:
        parser.error("no case has such a name")
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder, Workers("rtx", Options(target="rtx", timeout=300)) as workers:
        for name, *case in cases:
            try:
                verdict, why = judge(*case, Path(folder), workers)
            except Exception as error:
                verdict, why = "crashed", f"{type(error).__name__}: {error}"
            counts[verdict] += 1
            if why:
                print(f"{verdict:8} {name}: {' '.join(why.split())[:200]}", flush=True)
    others = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("declined", "wrong", "crashed"))
    print(f"{counts['ok']} of {len(cases)} ok, {others}")
    return bool(counts["wrong"] or counts["crashed"] or counts["ok"] < arguments.at_least)


if __name__ == "__main__":
    sys.exit(main())
