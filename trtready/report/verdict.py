"""The report's one line. It never lets a check that did not run, or left a gap, pass for a whole one."""

from trtready.report import TITLES, Report
from trtready.report.precision import percent


def verdict(report: Report) -> str:
    title = TITLES[report.target]
    if report.status == "blocked":
        count = len(report.blockers)
        return f"Blocked: {count} thing{'s stand' if count > 1 else ' stands'} in the way of an engine for {title}."
    if report.status == "mismatch":
        failed = next(stage for stage in report.stages if stage.status == "failed")
        return f"Mismatch: {failed.reason}."
    if report.folder is None:
        return f"No known blocker for {title}. Nothing was built or run: `trtready prepare` does that."
    return " ".join([_headline(report, title), *_loss(report), *caveats(report)])


def _headline(report: Report, title: str) -> str:
    if report.status == "prepared":
        fault = f": {report.machine_fault}" if report.machine_fault else ""
        return f"Prepared for {title}, with no engine{fault}."
    if _passed(report, "engine_check"):
        return f"Ready: built with {title}, run on this GPU, and it matches the reference."
    check = report.stage("engine_check")
    why = f" ({check.reason})" if check and check.reason else ""
    missed = "checked" if report.engine and report.engine.gpu else "run"
    return f"Ready: built with {title}. The engine itself was not {missed}{why}."


def _loss(report: Report) -> list[str]:
    figures = report.precision and report.precision.quantisation
    if not report.precision or not figures:
        return []
    amount = f"{percent(figures.share)} of the multiply-adds are in {report.precision.type}"
    if not figures.losses:
        return [f"{amount}, and the loss was not measured."]
    return [f"{amount}. The loss on {figures.held_back} held-back samples: {figures.losses[0]}."]


def caveats(report: Report) -> list[str]:
    """Return a sentence for each thing that a run which did not fail has left unchecked, the engine's run apart."""
    sentences = []
    parse_check = report.stage("parse_check")
    if not _passed(report, "repair_check"):
        sentences.append("Its outputs were not compared with the original's.")
    elif report.status == "ready" and parse_check and not _passed(report, "parse_check", "engine_check"):
        sentences.append(f"What TensorRT parsed was not checked ({parse_check.reason}).")
    gaps = dict.fromkeys(gap for stage in report.stages for gap in stage.gaps)
    return sentences + [f"{gap[0].upper()}{gap[1:]}." for gap in gaps]


def _passed(report: Report, *names: str) -> bool:
    return any(stage.name in names and stage.status == "passed" for stage in report.stages)
