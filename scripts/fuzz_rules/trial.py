"""One graph, from its seed to a verdict."""

import logging
import tempfile
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import onnx

from trtready.checks.runtime_faults import known_faults
from trtready.graph import schemas
from trtready.graph.files import Source
from trtready.graph.save import serialise
from trtready.inputs import Feed
from trtready.options import Options
from trtready.pipeline.folding import fold_graph
from trtready.pipeline.graph_stage import make_target, prepare_graph
from trtready.repairs.catalogue import all_rules
from trtready.rewrite.functions import has_standard_body
from trtready.rewrite.settings import Settings
from trtready.speed.catalogue import chosen, sped_up
from trtready.target import Target

from .compare import HALF, SINGLE, difference, false_shape, watch_shapes, with_known_row_shape
from .draft import GENERATORS, Draft, as_list, with_inner
from .nesting import PLACES, Case, samples_of, top_level
from .reference import REFUSALS, Invalid, meaning, on_evaluator, on_runtime

AGREES, BLOCKED, EXCUSED, DIFFERS = "agrees", "blocked but agrees", "runtime's fault", "DIFFERS"
INVALID, UNRUN = "invalid", "blocked and not run"
"""The verdicts on graphs that could not be compared: the original has no meaning, or the prepared model no kernel."""


@dataclass
class Result:
    """What became of one graph."""

    verdict: str = AGREES
    reason: str = ""
    rules: list[str] = field(default_factory=list)
    setting: str = ""
    """The place, the target and the options, in words."""
    case: Case | None = None
    prepared: onnx.ModelProto | None = None


class Differs(Exception):
    """The prepared model is not right."""


def trial(name, seed):
    result, draft = Result(), Draft(f"{name} {seed}")
    with np.errstate(all="ignore"):
        try:
            _try(draft, as_list(GENERATORS[name](draft)), result)
        except Invalid as error:
            result.verdict, result.reason = INVALID, str(error)
        except Differs as error:
            result.verdict, result.reason = DIFFERS, str(error)
    return result


def _try(draft, outputs, result):
    reference, alone = meaning(draft, outputs), draft.model(as_list(draft.twin or outputs))
    samples = samples_of(draft, reference)
    tensors = [*samples[0].feed.values(), *samples[0].results, *draft.constants.values()]
    tolerance = HALF if any(array.dtype == np.float16 for array in tensors) else SINGLE
    place, target = top_level if draft.spoil else draft.pick(PLACES), draft.pick(draft.targets)
    misread = _with_another_way(draft.nodes) if draft.chance(0.25) else []
    result.case = case = place(draft, outputs, samples, reference)
    options = draft.options | ({"dim": _ranges(case)} if draft.chance(0.3) else {})
    if draft.spoil:
        draft.spoil(case.model)
    result.setting = f"{place.__name__}, {target}, opset {draft.opset}, {options}, misread {misread}"

    result.prepared, blockers = _prepare(case, target, Options(**options), misread, result)
    if blockers:
        result.verdict, result.reason = BLOCKED, blockers[0].reason
    try:
        onnx.checker.check_model(result.prepared)
        stated = watch_shapes(result.prepared)
        session = on_runtime(result.prepared)
    except (*REFUSALS, onnx.checker.ValidationError) as error:
        if blockers or ("NOT_IMPLEMENTED" in str(error) and hasattr(reference, "lacks_a_kernel")):
            result.verdict, result.reason = UNRUN, result.reason or f"ONNX Runtime runs neither model: {error}"
            return
        raise Differs(f"the prepared model is invalid: {error}") from None

    for number, run in enumerate(case.runs):
        try:
            found = session(_in_types_of(result.prepared, run.feed))
        except REFUSALS as error:
            raise Differs(f"run {number} fails: {error}") from None
        got, shapes = found[: len(outputs)], found[len(outputs) :]
        wanted = run.expect(reference)
        if draft.stacks:
            wanted = list(map(with_known_row_shape, wanted, got))
        if fault := _first_difference(got, wanted, tolerance):
            if hasattr(reference, "lacks_a_kernel"):  # Then only the prepared model has met ONNX Runtime's faults.
                got = _on_evaluator_if_it_runs(result.prepared, run.feed)[: len(outputs)] or got
            if not (excuse := _runtime_fault(alone, run, got, tolerance)):
                raise Differs(f"in run {number}, {fault}")
            result.verdict, result.reason = EXCUSED, excuse
        elif fault := false_shape(stated, shapes):
            raise Differs(f"in run {number}, {fault}")


def _prepare(case, target, options, misread, result):
    """Return the prepared model and its blockers."""
    names = [info.name for info in case.model.graph.input if info.name in case.runs[0].feed]
    feeds = [Feed("given", {name: run.feed[name] for name in names}, real=True) for run in case.runs]
    with _internal_faults() as faults, tempfile.TemporaryDirectory() as scratch:
        try:
            source, aim = Source(case.model, None), make_target(target, options, misread)
            work = prepare_graph(source, options, aim, feeds, dequantises=options.precision == "int8")
            work = work if work.blockers else sped_up(work, [*chosen(options, False), *chosen(options, True)])
            model = onnx.ModelProto.FromString(serialise(work.model, Path(scratch), annotate=True).content)
            onnx.load_external_data_for_model(model, scratch)
        except Exception:
            raise Differs(f"the graph work crashes: {traceback.format_exc(-4)}") from None
        if faults:
            raise Differs(
                f"{faults[0].getMessage()}: {''.join(traceback.format_exception(faults[0].exc_info[1], limit=-4))}"
            )
    result.rules = [repair.rule for repair in (*work.repairs, *work.speedups)]
    for node in work.model.graph.walk():
        if node.fault:
            raise Differs(f"the valid node {node.origin[0]} is called invalid: it {node.fault}")
    if work.plan.blockers and not options.dim:  # The ends of given ranges may not fit together.
        raise Differs(f"sizes at which the original runs are refused: {work.plan.blockers[0].reason}")
    return model, work.blockers


@contextmanager
def _internal_faults():
    """Collect the records of `errors.internal_fault`, some of which only become notes."""
    handler, logger = BufferingHandler(capacity=1 << 20), logging.getLogger("trtready")
    handler.setLevel(logging.ERROR)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _with_another_way(nodes):
    """Return the nodes that could be written in other operators if the parse check caught them."""
    general = {op for rule in all_rules().values() if rule.general for limit in rule.limits for op in limit.ops}
    ops = [(node.name, node.op_type) for node in with_inner(nodes) if not node.domain]
    return [(name, op) for name, op in ops if op in general or (schemas.signature(op) and has_standard_body(op))]


def _ranges(case):
    """Return `--dim` for each dynamic size, from its least to its greatest in the runs."""
    seen = {}
    for info in case.model.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.dim_param:
                seen.setdefault(dim.dim_param, []).extend(run.feed[info.name].shape[axis] for run in case.runs)
    return [f"{name}={min(sizes)}:{max(sizes)}:{max(sizes)}" for name, sizes in seen.items()]


def _in_types_of(model, feed):
    types = {info.name: info.type.tensor_type.elem_type for info in model.graph.input}
    return {name: feed[name].astype(onnx.helper.tensor_dtype_to_np_dtype(dtype)) for name, dtype in types.items()}


def _on_evaluator_if_it_runs(model, feed):
    try:
        return on_evaluator(model)(_in_types_of(model, feed))
    except Invalid:
        return []


def _first_difference(got, wanted, tolerance):
    found = (difference(*pair, tolerance) for pair in zip(got, wanted, strict=True))
    return next((f"output {index} {fault}" for index, fault in enumerate(found) if fault), "")


def _runtime_fault(alone, run, got, tolerance):
    """Return the listed fault of ONNX Runtime that explains a difference, if onnx.reference agrees with our result."""
    typed = fold_graph(Source(alone, None), Options(), [], Settings(Target("rtx"), constants_only=True)).model
    faults = known_faults(typed)
    try:
        agrees = faults and not _first_difference(got, run.expect(on_evaluator(alone)), tolerance)
    except Invalid:
        return ""
    return f"ONNX Runtime {next(iter(faults.values()))}" if agrees else ""
