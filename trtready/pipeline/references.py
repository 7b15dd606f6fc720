"""What the prepared model is held to: the most literal form of the original that some runtime can run."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property

from trtready.backends.onnxruntime import Provider
from trtready.checks import variants
from trtready.checks.inputs import Arrays
from trtready.checks.runnable import Runnable, on_runtime
from trtready.checks.saturation import without_saturation
from trtready.graph import Model, dtypes, schemas
from trtready.graph.load import load
from trtready.graph.naming import assign_names
from trtready.pipeline.graph_stage import Work, collector_paused, reinterpret
from trtready.pipeline.job import Job
from trtready.repairs.catalogue import all_rules
from trtready.rewrite.rule import Phase

_EVALUATOR_WORK = 2 * 10**8
"""onnx.reference is plain Python: past this many multiply-adds it comes last, and gives no second opinion."""
NUDGE = 2.0**-22


class References:
    """With `fix_draws`, every model gets the same random numbers."""

    def __init__(self, job: Job, work: Work, work_per_run: int, fix_draws: bool = True) -> None:
        self._job, self._work, self._fix_draws = job, work, fix_draws
        self.is_small = work_per_run <= _EVALUATOR_WORK
        rules = all_rules()
        used = [rules[repair.rule] for repair in work.repairs]
        self.interpreted = [rule.name for rule in used if rule.kind == "interpretation" and rule.family != "files"]
        self._mends = [rule.name for rule in used if rule.phase == Phase.MEND and rule.family != "files"]
        self._twins: dict[tuple[str, ...], Model] = {}

    def candidates(self, provider: Provider = "cpu") -> Iterator[Runnable]:
        """In order of preference. Each is made only when the one before has failed."""
        work = self._work
        ways: list[tuple[Callable[[], tuple[str, Model]], Provider]] = []
        inlined = bool(self._job.source.proto.functions) and bool(variants.draw_keys(work.model))
        literal = not self.interpreted and not inlined and not variants.uses_type(self.original, dtypes.BFLOAT16)
        if literal:
            ways.append((self._original, provider))
        if literal and self.is_small:
            ways.append((self._original, "reference"))
        ways += [(lambda: self._twin(self.interpreted), way) for way in (provider, "reference")]
        if set(self._mends) - set(self.interpreted):
            ways.append((lambda: self._twin([*self.interpreted, *self._mends]), provider))
        for make, way in ways:
            if provider != "cuda" or way == "cuda":
                yield self.subject(*make(), way)

    def with_the_batch_as_exported(self) -> Iterator[Runnable]:
        others = copy.copy(self)
        others.interpreted, others._mends = (
            [n for n in names if n != "baked_batch"] for names in (self.interpreted, self._mends)
        )
        return others.candidates()

    def second_opinion(self) -> Runnable:
        return self.subject(*(self._twin(self.interpreted) if self.interpreted else self._original()), "reference")

    def nudged(self, feed: Arrays) -> Arrays:
        """The reference's outputs under another kernel's rounding."""
        with self._nudged.loaded() as run:
            return run(feed)

    def subject(self, what: str, model: Model, provider: Provider = "cpu") -> Runnable:
        assign_names(model)
        if provider == "cpu":
            model = without_saturation(model)
        if self._fix_draws:
            model = variants.with_fixed_draws(model, variants.draw_keys(model))
        return on_runtime(what, model, self._job.workers.runtime, self._job.scratch, provider)

    @cached_property
    def original(self) -> Model:
        """Its opset is lowered to one that ONNX Runtime loads, where no operator that it uses is newer."""
        with collector_paused():
            model = load(self._job.source, self._job.options.outputs)
        if model.opsets[""] > schemas.NEWEST and not model.functions:
            found = (schemas.signature(op) for op in {node.op for node in model.graph.walk() if "::" not in node.op})
            newest = max((entry.schema.since_version for entry in found if entry), default=0)
            model.opsets[""] = max(schemas.NEWEST, newest)
        return model

    @cached_property
    def _nudged(self) -> Runnable:
        what, model = self._twin(self.interpreted)
        return self.subject(what, variants.with_other_rounding(model, NUDGE))

    def _original(self) -> tuple[str, Model]:
        return "the original", self.original

    def _twin(self, rules: list[str]) -> tuple[str, Model]:
        key = tuple(dict.fromkeys(rules))
        if key not in self._twins:
            model = reinterpret(self._job.source, self._job.options, self._work, self._job.examples, key)
            assign_names(model)
            if variants.uses_type(model, dtypes.BFLOAT16):
                model = variants.in_float32(model, frozenset({dtypes.BFLOAT16}))
            self._twins[key] = model
        what = f"the original with only the repair{'s' * (len(key) > 1)} {', '.join(key)}"
        return what if key else "the original in a newer opset", self._twins[key]
