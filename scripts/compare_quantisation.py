"""Compare `--int8`, `--fp8` or `--int4` with other quantisers: loss, engine size, time and memory. Prints Markdown.

    python scripts/compare_quantisation.py [--precision int8] [--modelopt PYTHON] MODEL CALIBRATION.npz HELD_OUT.npz

Each array's first axis counts samples. No tool sees the held-out ones. Every result runs on ONNX Runtime's CPU provider
with no optimisations, and the first output is judged: by KL if it is called `logits`, and else by relative RMS.
ONNX Runtime's quantiser (int8 only) is set up as TensorRT needs it. ModelOpt pins other versions of ONNX, so it has
an interpreter of its own. It runs with its defaults, and is only timed. Linux only.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from benchmark import BIN, measure, row
from onnxruntime import quantization

import trtready

MODELOPT = """import sys, numpy
from modelopt.onnx.quantization import quantize
source, samples, kind, target = sys.argv[1:]
data = dict(numpy.load(samples))
shapes = ",".join(f"{name}:{'x'.join(map(str, (1, *array.shape[1:])))}" for name, array in data.items())
quantize(source, kind, data, calibration_shapes=shapes, calibration_eps=["cpu"], output_path=target)"""
PRODUCTS = ["Conv", "Gemm", "MatMul"]
HOUR = 3600


def samples_in(path):
    arrays = dict(np.load(path))
    return [dict(zip(arrays, (row[None] for row in rows), strict=True)) for rows in zip(*arrays.values(), strict=True)]


def answers(path, samples):
    """Return the first output's name, and its rows on all samples, less those of padded tokens."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name, rows = session.get_outputs()[0].name, []
    for sample in samples:
        (output,), mask = session.run([name], sample), sample.get("attention_mask")
        output = output[mask != 0] if mask is not None and mask.shape == output.shape[:2] else output
        rows.append(output.reshape(-1, output.shape[-1]))
    return name, np.concatenate(rows)


def loss(name, got, want):
    if name != "logits":
        return f"RMS {np.linalg.norm(got - want) / np.linalg.norm(want):.3f}"
    p, q = (x - x.max(axis=1, keepdims=True) for x in (want, got))
    p, q = (x - np.log(np.exp(x).sum(axis=1, keepdims=True)) for x in (p, q))
    agreement = np.mean(p.argmax(axis=1) == q.argmax(axis=1))
    return f"KL {(np.exp(p) * (p - q)).sum(axis=1).mean():.3g}, top-1 {agreement:.1%}"


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


def with_onnx_runtime(model, samples, target):
    """Symmetric, with a scale for each channel of the weights, and only on the inputs of products."""
    proto = onnx.load(model)
    if next(entry.version for entry in proto.opset_import if not entry.domain) < 13:
        proto = onnx.version_converter.convert_version(proto, 13)
    settings = {"ActivationSymmetric": True, "QuantizeBias": False, "OpTypesToExcludeOutputQuantization": PRODUCTS}
    quantization.quantize_static(
        proto, target, Reader(samples), op_types_to_quantize=PRODUCTS, per_channel=True, extra_options=settings
    )
    return target


def losses(given, scratch):
    model, held_out = given.model, samples_in(given.held_out)
    name, want = answers(model, held_out)
    options = {"precision": given.precision, "calibration": given.calibration, "max_error": given.max_error}
    ours = trtready.prepare(model, output=scratch / "ours", benchmark=False, parse_check=False, **options)
    if ours.status != "ready":
        sys.exit(ours.verdict)
    yield f"{ours.precision.quantisation.share:.0%}"
    yield loss(name, answers(scratch / "ours/model.onnx", held_out)[1], want)
    theirs = given.precision == "int8" and with_onnx_runtime(model, samples_in(given.calibration), scratch / "q.onnx")
    yield loss(name, answers(theirs, held_out)[1], want) if theirs else ""
    first = samples_in(given.calibration)[0]
    half = trtready.prepare(model, output=scratch / "half", precision="fp16", inputs=first, verify=False)
    yield f"{ours.engine.bytes / half.engine.bytes:.0%}"


def costs(given, scratch):
    flags = ["--precision", given.precision, "--calibration", given.calibration, "--no-build", "-o", scratch / "timed"]
    flags += [word for limit in given.max_error for word in ("--max-error", limit)]
    yield str(measure([BIN / "trtready", "prepare", given.model, *flags], HOUR))
    if given.modelopt:
        shutil.copyfile(given.model, scratch / "source.onnx")  # It writes beside its input.
        arguments = [scratch / "source.onnx", given.calibration, given.precision, scratch / "modelopt.onnx"]
        yield str(measure([given.modelopt, "-c", MODELOPT, *arguments], HOUR) or "no result")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "calibration", "held_out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--precision", choices=("int8", "fp8", "int4"), default="int8")
    parser.add_argument("--max-error", action="append", default=[])
    parser.add_argument("--modelopt", metavar="PYTHON")
    given = parser.parse_args()
    print("| Model | Quantised | Loss | ONNX Runtime's | Engine against float16 | s / MiB | ModelOpt's |")
    with tempfile.TemporaryDirectory() as scratch:
        timed = list(costs(given, Path(scratch)))  # First, since a child's peak memory starts at its parent's.
        row(f"{given.model.parent.name}, {given.precision}", *losses(given, Path(scratch)), *timed)


if __name__ == "__main__":
    main()
