"""Write the `Report` from what the stages returned. Nothing else makes or changes one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trtready.graph import Value, dtypes
from trtready.graph.naming import DimNames
from trtready.outcome import Outcome, Repro
from trtready.pipeline.stages import STAGES
from trtready.report import Report, Source, Status
from trtready.report.coverage import Coverage
from trtready.report.findings import Boundary, Profile, Stage, StageStatus
from trtready.report.precision import Precision
from trtready.report.state import Stateful
from trtready.report.verdict import caveats, verdict
from trtready.rewrite.prepared import Prepared

_STAGE_STATUS: dict[str, StageStatus] = {
    "passed": "passed",
    "skipped": "skipped",
    "fault": "skipped",
    "blocked": "failed",
    "mismatch": "failed",
}


@dataclass(frozen=True)
class Result:
    """What the stages found and wrote."""

    known: Report
    """What is known of the model itself: from `describe`, or an earlier run's report, whose stages then count too."""
    outcomes: Mapping[str, Outcome[Any]]
    files: Sequence[str] = ()
    """The prepared model's files in the staging folder."""
    cached: bool = False

    @property
    def repro(self) -> Repro | None:
        return next((outcome.repro for outcome in self.outcomes.values() if outcome.repro), None)

    @property
    def status(self) -> Status:
        results = {outcome.result for outcome in self.outcomes.values()}
        if "mismatch" in results:
            return "mismatch"
        if "blocked" in results:
            return "blocked"
        return "ready" if self.product_of("build", self.known.engine) and "fault" not in results else "prepared"

    def product_of(self, stage: str, otherwise: Any = None) -> Any:
        return self.outcomes[stage].product if stage in self.outcomes else otherwise


@dataclass(frozen=True)
class Run:
    """What a report says of the run, whatever the model turned out to be."""

    target: str
    options: Mapping[str, Any]
    versions: Mapping[str, str]
    source_path: str = ""
    from_folder: str = ""
    folder: str | None = None
    files: Sequence[str] = ()
    hashes: Mapping[str, str] = field(default_factory=dict)
    trtexec: str = ""
    provider_options: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()


def assemble(run: Run, result: Result) -> Report:
    known, status = result.known, result.status
    outcomes = {name: result.outcomes[name] for name in STAGES if name in result.outcomes}
    stages = {stage.name: stage for stage in known.stages}
    stages |= {name: _stage(name, outcome) for name, outcome in outcomes.items()}
    earlier = [comparison for comparison in known.comparisons if comparison.stage not in outcomes]
    notes = [*known.notes, *(note for outcome in outcomes.values() for note in outcome.notes), *run.notes]
    report = replace(
        known,
        status=status,
        machine_fault=next((outcome.reason for outcome in outcomes.values() if outcome.result == "fault"), None),
        target=run.target,
        source=replace(known.source, path=run.source_path, from_folder=run.from_folder),
        folder=run.folder,
        stages=[stages[name] for name in STAGES if name in stages],
        blockers=[blocker for outcome in outcomes.values() for blocker in outcome.blockers],
        notes=list(dict.fromkeys(filter(None, notes))),
        comparisons=earlier + [comparison for outcome in outcomes.values() for comparison in outcome.comparisons],
        divergence=next((outcome.divergence for outcome in outcomes.values() if outcome.divergence), None),
        engine=result.product_of("build", known.engine) if status == "ready" else None,
        benchmark=result.product_of("benchmark"),
        trtexec=run.trtexec,
        provider_options=dict(run.provider_options),
        options=dict(run.options),
        versions=dict(run.versions) | known.versions,
        hashes=dict(sorted(run.hashes.items())),
        files=list(run.files),
        cached=result.cached,
    )
    coverage = report.coverage and replace(report.coverage, gaps=caveats(report))
    return replace(report, coverage=coverage, verdict=verdict(report))


def _stage(name: str, outcome: Outcome[Any]) -> Stage:
    skip = "fault" if outcome.result == "fault" else outcome.skip
    return Stage(name, _STAGE_STATUS[outcome.result], outcome.reason, round(outcome.seconds, 3), skip, [*outcome.gaps])


def graph_outcomes(prepared: Prepared) -> dict[str, Outcome[Any]]:
    """Return the outcomes of the stages that work on the graph alone, before any blocker is counted."""
    count = len(prepared.repairs)
    reasons = {"load": "", "fold": "", "repair": f"{count} kind{'s' * (count != 1)} of repair"}
    return {name: Outcome("passed", reason, seconds=prepared.seconds[name]) for name, reason in reasons.items()}


def describe(
    prepared: Prepared,
    precision: Precision | None = None,
    coverage: Coverage | None = None,
    profiles: Sequence[Profile] | None = None,
    versions: Mapping[str, str] | None = None,
    state: Stateful | None = None,
) -> Report:
    """Return the part of a report that describes the model. `profiles` are those of the build, where it added any."""
    model, plan, names = prepared.model, prepared.plan, DimNames(prepared.model)

    def boundary(name: str, value: Value, shape: list[int | str] | None) -> Boundary:
        before = prepared.original_types.get(name)
        changed = value.dtype not in (before, dtypes.UNKNOWN)
        return Boundary(name, dtypes.name(value.dtype), shape, dtypes.name(before) if before and changed else None)

    inputs = []
    for value in model.graph.inputs:
        shape = model.input_dims.get(value.name, value.shape)
        inputs.append(boundary(value.name, value, None if shape is None else list(map(names.of_input, shape))))
    outputs = [
        boundary(name, value, None if value.shape is None else list(map(names, value.shape)))
        for name, value in zip(model.output_names, model.graph.outputs, strict=True)
    ]
    ranges = plan.ranges()
    return Report(
        source=Source(
            opset=prepared.source_opset,
            nodes=prepared.source_nodes,
            prepared_opset=model.opsets[""],
            prepared_nodes=len(model.graph.nodes),
        ),
        repairs=list(prepared.repairs),
        speedups=list(prepared.speedups),
        tuning=prepared.tuning,
        notes=list(prepared.notes),
        inputs=inputs,
        outputs=outputs,
        profiles=plan.profiles() if profiles is None else list(profiles),
        dims=ranges,
        proposed_dims=[name for name in dict.fromkeys(plan.proposed) if any(name in named for named in ranges)],
        state=state,
        dim_bases={name: basis for name, basis in plan.bases.items() if any(name in named for named in ranges)},
        precision=precision,
        coverage=coverage,
        versions=dict(versions or {}),
    )
