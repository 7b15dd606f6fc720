"""What a draft's nodes compute."""

import os

import numpy as np
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from trtready.checks.runtime_faults import evaluator_knows
from trtready.fold.kernels import is_left_to_the_runtimes
from trtready.graph import schemas
from trtready.graph.files import Source
from trtready.graph.load import load

from .draft import as_list

os.environ["ORT_QMOE_CPU_QNBIT_GEMM"] = "0"  # That kernel rounds the activations to 8 bits.

REFUSALS = (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented, errors.RuntimeException)


class Invalid(Exception):
    """Nothing gives the model, or the model with these inputs, a meaning."""


def on_runtime(model):
    """Return a function from a feed to the outputs, on the CPU provider with no optimisations."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, {info.name: feed[info.name] for info in model.graph.input})


def on_evaluator(model):
    """The same on onnx.reference."""
    if not evaluator_knows(load(Source(model, None)).graph.walk()):
        raise Invalid("onnx.reference does not know this form")

    def run(feed):
        try:
            given = {info.name: feed[info.name] for info in model.graph.input}
            return [np.asarray(result) for result in ReferenceEvaluator(model).run(None, given)]
        except Exception as error:
            raise Invalid(f"onnx.reference: {error!r}") from None

    run.lacks_a_kernel = True
    return run


def meaning(draft, outputs):
    """Return a function from a feed to the right outputs.

    ONNX Runtime has the first word. onnx.reference serves only where that lacks the opset or the kernel.
    """
    if draft.formula:
        function, *names = draft.formula
        return lambda feed: list(map(np.asarray, as_list(function(*map((draft.constants | feed).get, names)))))
    model = draft.model(as_list(draft.twin or outputs))
    if draft.opset > schemas.NEWEST:
        return on_evaluator(model)
    try:
        session = on_runtime(model)
    except errors.NotImplemented as error:
        if any(is_left_to_the_runtimes(f"{node.domain}::{node.op_type}".lstrip(":")) for node in model.graph.node):
            raise Invalid(str(error)) from None
        return on_evaluator(model)
    except REFUSALS as error:
        raise Invalid(str(error)) from None

    def run(feed):
        try:
            return session(feed)
        except REFUSALS as error:
            raise Invalid(str(error)) from None

    return run
