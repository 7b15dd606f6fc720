"""The precision stage for int8, fp8 and int4: calibrate, fit, and hold the result to samples that it has not seen."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from trtready.backends.onnxruntime import Provider, RunError, RunTimeout
from trtready.checks import failures
from trtready.checks.feeds import real_feeds
from trtready.checks.setup import CheckSetup, Trial
from trtready.errors import InputError
from trtready.graph import Model
from trtready.graph.naming import assign_names
from trtready.inputs.calibration import Calibration
from trtready.inputs.spool import Spool
from trtready.option_values import split_io_precision
from trtready.outcome import Outcome
from trtready.precision.boundary import cache_notes
from trtready.precision.plan import widened
from trtready.precision.summary import completed
from trtready.quantisation.choice import LEAST_SHARE, Choice, choose
from trtready.quantisation.draft import Draft
from trtready.quantisation.judge import Judge, SampleError
from trtready.quantisation.summary import layer_types, main_obstacle
from trtready.report.findings import Blocker
from trtready.report.precision import Kept, Precision, Quantisation, percent

_FEW_HELD_BACK = 8
_STRAY = 4
"""A few inputs scatter more than a mean over many, so --inputs fail only at this many times the limit."""
_REQUANTISED = (
    "The model came quantised, and the repair check ran it with that rounding. "
    "The repairs that take it back to floating point are checked as part of the loss."
)


@dataclass(frozen=True)
class Quantised:
    """The quantised model, and what the later stages need to hold its engine to the same standard."""

    setup: CheckSetup
    draft: Draft
    judge: Judge


@dataclass(frozen=True)
class Task:
    """What the stage is given beside the model."""

    calibration: Calibration
    has_gpu: bool = False
    given: Model | None = None
    """The model as it came, if it was quantised already and the one to quantise is its float form."""
    keep_float32: Collection[str] = ()
    """The user's nodes that TensorRT failed on in float16."""
    unquantised: Collection[str] = ()
    """Those that it did not run in the quantised type."""


def quantise(setup: CheckSetup, task: Task) -> Outcome[Quantised]:
    """Raises InputError if the model does not run on a sample."""
    draft = Draft(setup, task.unquantised)
    if (share := draft.share(draft.survey.layers)) < LEAST_SHARE:
        return Outcome("mismatch", _too_little(draft, share))
    try:
        return _quantise(setup, task, draft)
    except SampleError as error:
        raise InputError(f"--calibration: the model does not run on {error}") from None
    except RunTimeout as error:
        return failures.timeout(error)
    except RunError as error:
        reason = f"The model cannot be calibrated, because ONNX Runtime does not run it: {error}."
        return Outcome("blocked", reason, blockers=[Blocker("", "", reason, "Use --fp16, or leave the precision.")])


def _quantise(setup: CheckSetup, task: Task, draft: Draft) -> Outcome[Quantised]:
    samples, provider = task.calibration, _provider(setup, draft.model, task)
    exact = widened(setup.prepared.model, setup.prepared.settings.target)
    assign_names(exact)
    judge = Judge(setup, exact, samples.held_back, provider, task.given)
    draft.fit(samples, provider, task.keep_float32)
    choice = Choice(list(draft.fitted), [])
    if setup.options.verify and draft.share(choice.units) >= LEAST_SHARE:
        choice = choose(setup, draft, judge, samples.measured)
    model = draft.written(choice.units)
    figures = Quantisation(
        len(samples.measured),
        len(samples.held_back),
        draft.share(choice.units),
        choice.losses,
        layer_types(draft, choice.units),
    )
    outcome = _judged(draft, choice, figures, setup.options.verify)
    if outcome.passed:
        outcome = replace(outcome, gaps=[*outcome.gaps, *judge.gaps(choice.losses)])
        outcome = _also_on_inputs(outcome, judge, model)
    result = replace(
        setup,
        prepared=replace(setup.prepared, model=model),
        precision=_summary(setup, draft, model, figures),
        trials=[Trial(trial.feed) for trial in setup.trials],
    )
    unmatched = [f"--keep-fp32 {text} matches no node's name or operator." for text in draft.conversion.unmatched]
    notes = [*outcome.notes, *unmatched, *cache_notes(model, "fp16")]
    if task.given and setup.options.verify:
        notes.append(_REQUANTISED)
    return replace(outcome, product=Quantised(result, draft, judge), notes=notes)


def _provider(setup: CheckSetup, model: Model, task: Task) -> Provider:
    """Return the CUDA provider, if there is one that runs the model."""
    if not task.has_gpu:
        return "cpu"
    try:
        setup.open("", model, "cuda").run(next(iter(task.calibration.measured)).arrays)
    except RunTimeout:
        raise
    except RunError:
        return "cpu"
    return "cuda"


def _too_little(draft: Draft, share: float) -> str:
    return (
        f"only {percent(share)} of the multiply-adds can be in {draft.kind.name}, and half must be "
        f"(of the rest, most is left because {main_obstacle(draft)}): use --fp16"
    )


def _judged(draft: Draft, choice: Choice, figures: Quantisation, verifies: bool) -> Outcome[Quantised]:
    kind = draft.kind.name
    amount = f"{percent(figures.share)} of multiply-adds in {kind}"
    if figures.share < LEAST_SHARE:
        return Outcome("mismatch", _too_little(draft, figures.share))
    if not verifies:
        return Outcome("skipped", f"{amount}; the loss was not measured, because of --no-verify", skip="not_asked")
    if not choice.losses:
        reason = f"the loss of {kind} is unknown, because no output showed anything on the held-back samples"
        return Outcome("mismatch", f"{reason}: give samples on which the model finds something")
    if choice.excess > 1:
        advice = "give more varied samples, allow more with --max-error, or use --fp16"
        return Outcome("mismatch", f"{kind} loses too much: with {amount}, {choice.losses[0]}; {advice}")
    gaps = []
    if figures.held_back < _FEW_HELD_BACK:
        gaps = [f"so few samples say little of the loss: give {4 * _FEW_HELD_BACK} or more"]
    return Outcome("passed", f"{amount}, scales from {figures.samples} samples; {choice.losses[0]}", gaps=gaps)


def _also_on_inputs(outcome: Outcome[Quantised], judge: Judge, model: Model) -> Outcome[Quantised]:
    """The user's own --inputs show whether the samples are like what the model will meet."""
    feeds = real_feeds(judge.setup)
    if not feeds:
        return outcome
    inputs = replace(judge, samples=Spool.write(judge.setup.scratch(), feeds))
    try:
        worst = next(iter(inputs.losses(model, "Measuring the loss on --inputs")), None)
    except SampleError as error:
        return replace(outcome, gaps=[*outcome.gaps, f"the loss was not measured on {error}"])
    if worst is None or worst.excess <= 1:
        return outcome
    if worst.excess <= _STRAY:
        return replace(outcome, gaps=[*outcome.gaps, f"on --inputs, the loss is larger: {worst}"])
    reason = f"the calibration samples are unlike --inputs, on which the loss is {worst}: calibrate on data like them"
    return Outcome("mismatch", reason)


def _summary(setup: CheckSetup, draft: Draft, model: Model, figures: Quantisation) -> Precision:
    listed = {(*node.origin, draft.kept[node]): None for node in draft.model.graph.walk() if node in draft.kept}
    summary = Precision(
        draft.kind.name,
        split_io_precision(setup.options.io_precision)[1] or None,
        masks=draft.conversion.masks,
        inputs="real",
        kept=[Kept(*entry) for entry in listed],
        quantisation=figures,
    )
    return completed(summary, model, setup.prepared.plan, Outcome("passed"))
