"""The report's drawings, as inline SVG: a few nodes, a histogram and a curve."""

from collections.abc import Sequence

from trtready.render.markup import Markup, tag
from trtready.render.text import plain
from trtready.report.findings import Sketch
from trtready.report.timing import Point, Timing

_BOX, _GAP, _LINE = 170, 12, 12
_WIDTH, _TALL, _MARGIN = 520, 170, 44
_BINS = 30


def graph(nodes: Sequence[Sketch], marked: str = "") -> Markup:
    """Each node sits one row below the lowest node that feeds it."""
    details = [[node.name, *node.operands, *node.attributes] for node in nodes]
    height = 24 + _LINE * max(map(len, details), default=0)
    pitch = height + 18
    rows: list[list[int]] = []
    makers: dict[str, int] = {}
    levels: list[int] = []
    edges = []
    for index, node in enumerate(nodes):
        sources = [makers[name] for name in node.inputs if name in makers]
        levels.append(1 + max((levels[source] for source in sources), default=-1))
        rows += [[] for _ in range(levels[-1] + 1 - len(rows))]
        rows[levels[-1]].append(index)
        edges += [(source, index) for source in dict.fromkeys(sources)]
        makers.update(dict.fromkeys(node.outputs, index))
    width = max(map(len, rows), default=1) * (_BOX + _GAP) + 40
    places = {
        index: (width / 2 + (position - (len(row) - 1) / 2) * (_BOX + _GAP), 2 + level * pitch)
        for level, row in enumerate(rows)
        for position, index in enumerate(row)
    }
    shapes = []
    for source, sink in edges:
        (x1, y1), (x2, y2) = places[source], places[sink]
        bend = _BOX * 0.85 if levels[sink] - levels[source] > 1 and x1 == x2 else 0
        path = f"M{x1} {y1 + height}C{x1 + bend} {y1 + pitch} {x2 + bend} {y2 - pitch + height} {x2} {y2}"
        shapes.append(tag("path", d=path, class_="edge"))
    for index, node in enumerate(nodes):
        x, y = places[index]
        box = tag("rect", x=x - _BOX / 2, y=y, width=_BOX, height=height, rx=5)
        labels = [tag("text", _short(node.op, 24), x=x, y=y + 15)]
        for line, text in enumerate(details[index]):
            labels.append(tag("text", _short(text, 30), x=x, y=y + 29 + _LINE * line, class_="small"))
        shapes.append(
            tag(
                "g",
                tag("title", plain(node.name)),
                box,
                labels,
                class_="node marked" if node.name == marked else "node",
            )
        )
    return _svg(width, len(rows) * pitch - pitch + height + 4, ", ".join(node.op for node in nodes), shapes)


def histogram(timings: Sequence[Timing]) -> Markup:
    samples = [sample for timing in timings for sample in timing.samples] or [0.0]
    low, high = min(samples), max((timing.p99 for timing in timings), default=0)  # Outliers go in the last bin.
    step, shapes = (_WIDTH - 2 * _MARGIN) / _BINS, []
    for series, timing in enumerate(timings):
        counts = [0] * _BINS
        for sample in timing.samples:
            counts[min(int((sample - low) / (high - low or 1) * _BINS), _BINS - 1)] += 1
        for index, count in enumerate(counts):
            tall = count / (max(counts) or 1) * (_TALL - 50)
            shapes.append(
                tag(
                    "rect",
                    x=_MARGIN + index * step,
                    y=_TALL - 24 - tall,
                    width=step - 1,
                    height=tall,
                    class_=f"series{series}",
                )
            )
    ticks = [(share, f"{low + share * (high - low):.3g} ms") for share in (0, 0.5, 1)]
    return _chart("Latency histogram", shapes, ticks, [timing.label for timing in timings])


def curve(points: Sequence[Point]) -> Markup:
    lines = [[p.subject for p in points], [p.baseline for p in points if p.baseline]]
    lines = [line for line in lines if len(line) == len(points)]
    top, shapes = max(timing.median for line in lines for timing in line) or 1, []
    for series, line in enumerate(lines):
        spots = [(_across(i / (len(line) - 1)), _TALL - 24 - t.median / top * (_TALL - 60)) for i, t in enumerate(line)]
        shapes.append(
            tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in spots), class_=f"line series{series}")
        )
        shapes += [
            tag("text", f"{t.median:.3g} ms", x=x, y=y - 5, class_="small")
            for (x, y), t in zip(spots, line, strict=True)
        ]
    ticks = [(index / (len(points) - 1), _short(point.label, 16)) for index, point in enumerate(points)]
    return _chart("Median latency over the sweep", shapes, ticks, [line[0].label for line in lines])


def _across(share: float) -> float:
    return _MARGIN + share * (_WIDTH - 2 * _MARGIN)


def _chart(title: str, shapes: list[Markup], ticks: Sequence[tuple[float, str]], labels: Sequence[str]) -> Markup:
    axis = [tag("path", d=f"M{_MARGIN} {_TALL - 24}H{_WIDTH - _MARGIN}", class_="edge")]
    axis += [tag("text", text, x=_across(share), y=_TALL - 8, class_="small") for share, text in ticks]
    axis += [
        tag("text", label, x=_across(0.25 + 0.5 * i), y=14, class_=f"key series{i}") for i, label in enumerate(labels)
    ]
    return _svg(_WIDTH, _TALL, title, [*axis, *shapes])


def _svg(width: float, height: float, label: str, shapes: Sequence[Markup]) -> Markup:
    return tag("svg", shapes, viewBox=f"0 0 {width} {height}", width=width, role="img", aria_label=label)


def _short(text: str, most: int) -> str:
    text = plain(text)
    return text if len(text) <= most else "\u2026" + text[1 - most :]
