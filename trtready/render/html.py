"""`report.html`: one file with no scripts, which works offline. Long lists are cut: `report.json` has them whole."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from trtready.render import pictures
from trtready.render.engine import contents
from trtready.render.markup import Content, Markup, table, tag
from trtready.render.ranges import range_notes
from trtready.render.terminal import KINDS, SCRIPT_TITLE, STAGE_TITLES, grouped, model_line, operators
from trtready.render.text import counted, plain, size
from trtready.report import Report
from trtready.report.engine import Engine, Kernel
from trtready.report.findings import Boundary, OutputError, Repair, Sketch
from trtready.report.precision import Quantisation
from trtready.report.timing import Benchmark, Point

T = TypeVar("T")
_MOST, _MOST_KERNELS = 100, 500
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def to_html(report: Report, profiled: Sequence[Point] = ()) -> str:
    """`profiled` are timings with the time of each kernel."""
    engine = report.engine
    where = tag("p", f"The engine ({size(engine.bytes)}) runs in {engine.runs_on}.") if engine else None
    sections: dict[str, Sequence[Content]] = {
        "Blockers": list(_blockers(report)),
        "First difference": list(_divergence(report)),
        "Stages": [_stages(report)],
        "Notes": [tag("p", note) for note in report.notes[:_MOST]],
        "Inputs, outputs and profile": list(_boundary(report)),
        "Repairs": list(_repairs(report.repairs)),
        "Rewrites for speed": [*_repairs(report.speedups), *_tuning(report)],
        "Precision": list(_precision(report)),
        "The engine": list(_engine(engine, profiled)) if engine else [],
        "Errors per output": list(_comparisons(report)),
        "Latency": list(latency(report.benchmark)) if report.benchmark else [],
        "To build it again": list(_rebuild(report)),
    }
    header = tag("header", tag("h1", plain(report.verdict)), tag("p", model_line(report)), where, class_=report.status)
    body = [tag("section", tag("h2", title), parts) for title, parts in sections.items() if parts]
    return page(f"{report.status}: {Path(report.source.path).name or 'model'}", [header, *body])


def page(title: str, body: Content) -> str:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("style", Markup(Path(__file__).with_name("report.css").read_text("utf-8"))),
    ]
    return f"<!DOCTYPE html>\n{tag('html', tag('head', head), tag('body', body), lang='en')}\n"


def _code(text: str) -> Markup:
    return tag("code", plain(text, 300))


def _listed(names: Sequence[str], count: int) -> Markup:
    shown = names[:20]
    rest = f" and {count - len(shown):,} more" if count > len(shown) else ""
    return tag("p", ([", " * bool(index), _code(name)] for index, name in enumerate(shown)), rest)


def _rest(items: Sequence[T], noun: str, shown: int = _MOST) -> Iterator[Markup]:
    if len(items) > shown:
        yield tag("p", f"report.json has the other {counted(len(items) - shown, noun)}.", class_="soft")


def _stages(report: Report) -> Markup:
    rows = (
        [
            STAGE_TITLES.get(s.name, s.name),
            tag("span", s.status, class_=s.status),
            f"{s.seconds:.2f}\xa0s" if s.seconds else "",
            s.reason,
        ]
        for s in report.stages
    )
    return table(["Stage", "Result", "Time", ""], rows)


def _blockers(report: Report) -> Iterator[Markup]:
    groups = grouped(report.blockers)
    for group in groups[:_MOST]:
        first = group[0]
        yield tag(
            "article",
            tag("h3", plain(operators(group) or first.tensor or "The model"), class_="failed"),
            _listed([blocker.node for blocker in group if blocker.node], len(group) if first.node else 0),
            tag("p", first.reason),
            tag("p", tag("strong", "What to do: "), first.hint),
            tag("pre", f"# {SCRIPT_TITLE}\n{first.script}") if first.script else None,
            pictures.graph(first.neighbourhood, first.node) if first.neighbourhood else None,
        )
    yield from _rest(groups, "cause")


def _divergence(report: Report) -> Iterator[Markup]:
    if (first := report.divergence) is not None:
        yield tag(
            "p",
            "The first tensor that differs is ",
            _code(first.tensor),
            f", from {plain(first.op)} ",
            _code(first.node),
            ".",
        )
        yield tag("p", f"Repairs there: {', '.join(first.rules) or 'none'}.")


def _boundary(report: Report) -> Iterator[Markup]:
    def row(side: str, port: Boundary) -> list[Content]:
        kind = port.type + (f" (was {port.original_type})" if port.original_type else "")
        shape = "unknown" if port.shape is None else f"[{', '.join(map(str, port.shape))}]"
        ranges = [profile[port.name] for profile in report.profiles if side == "input" and port.name in profile]
        ends = [
            [tag("div", _code("x".join(map(str, getattr(r, end))))) for r in ranges] for end in ("min", "opt", "max")
        ]
        return [side, _code(port.name), kind, _code(shape), *ends]

    ports = [("input", port) for port in report.inputs] + [("output", port) for port in report.outputs]
    yield table(["", "Name", "Type", "Shape", "Min", "Opt", "Max"], (row(*port) for port in ports[:_MOST]))
    yield from _rest(ports, "tensor")
    if report.proposed_dims:
        yield tag(
            "p",
            f"The ranges of {plain(', '.join(report.proposed_dims))} are proposals: --dim changes them.",
            class_="soft",
        )
    yield from (tag("p", plain(line), class_="soft") for line in range_notes(report))


def _repairs(repairs: Sequence[Repair]) -> Iterator[Markup]:
    for repair in repairs:
        after = pictures.graph(repair.after) if repair.after else "nothing left to compute"
        pair = (
            tag("div", pictures.graph(repair.before, repair.before[0].name), "\u2192", after, class_="pair")
            if repair.before and _outline(repair.before) != _outline(repair.after)
            else None
        )
        yield tag(
            "article",
            tag(
                "h3",
                repair.rule,
                tag("span", f" \xb7 {KINDS[repair.kind]} \xb7 {counted(repair.count, 'place')}", class_="soft"),
            ),
            tag("p", repair.summary),
            _listed(repair.nodes, max(len(repair.nodes), repair.count if len(repair.nodes) > 20 else 0)),
            pair
            and tag(
                "details",
                tag("summary", "The first, before and after (up to 12 nodes)"),
                pair,
                open="" if len(repair.after) <= 4 else None,
            ),
        )


def _outline(nodes: Sequence[Sketch]) -> list[object]:
    """What a picture shows, apart from names. A change inside a branch or a loop is not in it."""
    return [(node.op, node.operands, node.attributes) for node in nodes]


def _precision(report: Report) -> Iterator[Markup]:
    if (precision := report.precision) is not None:
        yield tag("p", stage.reason if (stage := report.stage("precision")) else None)
        if precision.quantisation:
            yield from _quantisation(precision.quantisation)
        kept = precision.kept
        if kept:
            yield table(["Kept in float32", "Operator", "Why"], ([_code(k.node), k.op, k.reason] for k in kept[:_MOST]))
        yield from _rest(kept, "node")


def _quantisation(figures: Quantisation) -> Iterator[Markup]:
    losses: Iterator[list[Content]] = (
        [
            _code(loss.tensor),
            loss.measure,
            tag("span", f"{loss.value:.3g}", class_="failed" if loss.excess > 1 else "passed"),
            f"{loss.limit:g}",
            "" if loss.top1 is None else f"{loss.top1:.0%}",
        ]
        for loss in figures.losses[:_MOST]
    )
    if figures.losses:
        held_back = counted(figures.held_back, "held-back sample")
        yield table([f"On {held_back}", "Measure", "Loss", "Limit", "Top-1 agreement"], losses)
    layers: Iterator[list[Content]] = (
        [
            _code(layer.node),
            layer.op,
            layer.type,
            f"{layer.share:.1%}",
            "" if layer.error is None else f"{layer.error:.3f}",
            layer.reason,
        ]
        for layer in figures.layers[:_MOST_KERNELS]
    )
    head = ["Layer", "Operator", "Type", "Multiply-adds", "Own relative RMS error", "Why not quantised"]
    yield table(head, layers)
    yield from _rest(figures.layers, "layer", _MOST_KERNELS)


def _tuning(report: Report) -> Iterator[Markup]:
    if (tuning := report.tuning) is not None:
        rows: Iterator[list[Content]] = (
            [
                ", ".join(candidate.rules) or "no trade",
                candidate.kernels,
                candidate.activation_bytes and size(candidate.activation_bytes),
                "not timed" if candidate.median_ms is None else f"{candidate.median_ms:.4g}",
                "kept" if candidate.kept else candidate.failure,
            ]
            for candidate in tuning.candidates
        )
        yield table(["Candidate of --tune", "Kernels", "Activations", "Median, ms", ""], rows)


def _engine(engine: Engine, profiled: Sequence[Point]) -> Iterator[Markup]:
    if engine.layers is None:
        return
    yield tag("p", contents(engine))
    if engine.products:
        yield tag("p", f"Products: {', '.join(f'{count} in {kind}' for kind, count in engine.products.items())}.")
    for miss in engine.misses:
        cure = tag("p", tag("strong", "What to do: "), miss.cure) if miss.cure else None
        yield tag("article", tag("p", miss.cause), cure, _listed(miss.nodes, len(miss.nodes)))
    if engine.largest_tensors:
        rows = ([_code(t.node), t.type, _code(str(t.shape)), size(t.bytes)] for t in engine.largest_tensors)
        yield table(["Largest tensors, from", "Type", "At the max shapes", "Size"], rows)
    yield from _kernels(engine.layers, profiled)


def _kernels(kernels: Sequence[Kernel], profiled: Sequence[Point]) -> Iterator[Markup]:
    """A point that ran these kernels adds a column. One that ran another profile's gets a table of its own."""
    names = {kernel.name for kernel in kernels}
    columns = [point for point in profiled if any(layer.name in names for layer in point.layers)]
    times = [{layer.name: f"{layer.ms:.4g}" for layer in point.layers} for point in columns]
    head = ["Kernel", "Runs in", "Your nodes", "Writes", *(f"{point.label} ms".strip() for point in columns)]
    rows = ([*_kernel_row(kernel), *(ms.get(kernel.name) for ms in times)] for kernel in kernels[:_MOST_KERNELS])
    rest = _rest(kernels, "kernel", _MOST_KERNELS)
    yield tag("details", tag("summary", "The kernels, in running order"), table(head, rows), rest)
    for point in (point for point in profiled if point.layers and point not in columns):
        others: Iterator[list[Content]] = (
            [_code(layer.name), _listed(layer.nodes, len(layer.nodes)), f"{layer.ms:.4g}"]
            for layer in point.layers[:_MOST_KERNELS]
        )
        title = tag("summary", f"The kernels of another profile: {point.label}")
        yield tag("details", title, table(["Kernel", "Nodes", "ms"], others))


def _kernel_row(kernel: Kernel) -> list[Content]:
    runs_in = f"{kernel.runs_in} {kernel.kind}" if kernel.runs_in else ""
    return [_code(kernel.name), runs_in, _listed(kernel.origins, len(kernel.origins)), _code(" ".join(kernel.outputs))]


def _error_row(error: OutputError) -> list[Content]:
    result = "failed" if not error.passed else "skipped" if error.vacuous else "passed"
    verdict = tag("span", f"shows nothing: {error.vacuous}" if result == "skipped" else result, class_=result)
    return [
        _code(error.name),
        [verdict, tag("div", error.note, class_="soft") if error.note else None],
        f"{error.max_abs:.3g}",
        f"{error.max_rel:.3g}",
        "" if error.cosine is None else f"{error.cosine:.7f}",
        f"{error.outside:.2%}",
        f"{error.nans} / {error.infs}",
        str(error.worst) if error.worst else "",
        f"{error.rtol:.2g} / {error.atol:.2g}" if error.rtol or error.atol else "exact",
    ]


def _comparisons(report: Report) -> Iterator[Markup]:
    heads = [
        "Output",
        "Result",
        "Largest error",
        "Relative",
        "Cosine",
        "Outside",
        "NaN / Inf",
        "Worst at",
        "rtol / atol",
    ]
    for index, comparison in enumerate(report.comparisons[:_MOST]):
        errors = sorted(comparison.outputs, key=lambda error: error.passed)
        failed = any(not error.passed for error in errors)
        first = index == 0 or report.comparisons[index - 1].stage != comparison.stage
        title = tag(
            "summary",
            tag("span", STAGE_TITLES[comparison.stage], class_="failed" if failed else None),
            f" on {plain(comparison.inputs)}",
        )
        against = tag("p", f"Against {comparison.reference}.", class_="soft")
        yield tag(
            "details",
            title,
            against,
            table(heads, map(_error_row, errors[:_MOST])),
            _rest(errors, "output"),
            open="" if failed or first else None,
        )


def latency(benchmark: Benchmark) -> Iterator[Markup]:
    yield tag("p", f"{benchmark.device}. {benchmark.method}.", class_="soft")
    timed = [(p, timing) for p in benchmark.points for timing in (p.subject, p.float16, p.baseline) if timing]
    rows: Iterator[list[Content]] = (
        [
            plain(point.label),
            t.label,
            t.runs,
            *(f"{ms:.4g}" for ms in (t.min, t.median, t.mean, t.p90, t.p99)),
            f"{t.throughput:.4g}",
        ]
        for point, t in timed
    )
    yield table(["Shapes", "What", "Runs", "Min, ms", "Median", "Mean", "p90", "p99", "Runs a second"], rows)
    charts = [pictures.histogram([t for point, t in timed if point is benchmark.points[0]])] if timed else []
    yield tag("div", charts, pictures.curve(benchmark.points) if len(benchmark.points) > 1 else None, class_="pair")
    for note in (*benchmark.notes, *(warning for _, timing in timed for warning in timing.warnings)):
        yield tag("p", note)


def _rebuild(report: Report) -> Iterator[Markup]:
    yield tag("pre", plain(report.trtexec, 20_000))
    if report.provider_options:
        yield tag("p", "The options for ONNX Runtime's TensorRT provider, on a model prepared with --target tensorrt:")
        yield tag("pre", plain(json.dumps(report.provider_options), 20_000))
    yield tag("p", ", ".join(f"{name} {version}" for name, version in report.versions.items()), class_="soft")
    facts = [*((f"option {name}", str(value)) for name, value in report.options.items()), *report.hashes.items()]
    if facts:
        yield tag(
            "details",
            tag("summary", "Options and SHA-256 hashes"),
            table(["", ""], ([plain(k), _code(v)] for k, v in facts[:_MOST])),
        )
