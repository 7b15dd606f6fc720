"""Read the shapes and ranges that the user asks for, as people type them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from trtready.errors import InputError, choices
from trtready.options import Options, flag

Shapes = dict[str, list[int]]
Range = tuple[int, int, int]

ENDS = ("min", "opt", "max")
LARGEST = 2**31 - 1
_SIZES = r"scalar|[\[(][^\])]*[\])]|-?[0-9]+(?:\s*[x×*,]\s*-?[0-9]+)*"  # noqa: RUF001 - People type the sign too.
_ENTRY = re.compile(
    rf"\s*(?:(?P<name>.+?)\s*[:=]\s*)??(?P<sizes>{_SIZES})\s*(?:[,;]|(?<=\s)|$)", re.IGNORECASE | re.DOTALL
)


@dataclass
class Request:
    """`shapes` holds the min, opt and max shapes by input. `profiles` holds the ranges by dimension name."""

    shapes: tuple[Shapes, Shapes, Shapes]
    profiles: list[dict[str, Range]] = field(default_factory=lambda: [{}])
    fixed: dict[str, int] = field(default_factory=dict)


def read_request(options: Options, inputs: Collection[str]) -> Request:
    low, best, high, only = (
        parse_shapes(getattr(options, name), inputs, flag(name))
        for name in ("min_shapes", "opt_shapes", "max_shapes", "shapes")
    )
    best = only | best
    alone = {name: shape for name, shape in best.items() if name in only or not (name in low or name in high)}
    common = parse_ranges(options.dim, "--dim")
    profiles = [common | parse_ranges([text], "--profile") for text in options.profile] or [common]
    named_again = {name for text in options.profile for name in parse_ranges([text], "--profile")}
    fixed = {name: sizes[0] for name, sizes in common.items() if sizes[0] == sizes[2] and name not in named_again}
    return Request((alone | low, best, alone | high), profiles, fixed)


def parse_shapes(texts: Sequence[str], inputs: Collection[str], option: str) -> Shapes:
    """trtexec's `a:1x3,'in:0':scalar` and Polygraphy's `a:[1,3] b:[2]`. A lone input needs no name."""
    shapes: Shapes = {}
    for text in texts:
        rest = text.strip()
        while rest:
            known = _leading_name(rest, inputs)
            match = _ENTRY.match(rest[len(known[1]) :] if known else rest)
            if match is None or (known and match["name"]):
                raise InputError(f"{option} {text!r}: write shapes as name:1x3x224x224, with commas between inputs")
            name = known[0] if known else match["name"] or (next(iter(inputs)) if len(inputs) == 1 else None)
            if name is None:
                raise InputError(f"{option} {text!r}: say which input, as name:1x3x224x224; {choices('', inputs)}")
            if name not in inputs:
                name = name.strip("'\"")
                raise InputError(f"{option}: the model has no input {name!r}: {choices(name, inputs)}")
            sizes = _sizes(match["sizes"], f"{option} {text!r}")
            if shapes.setdefault(name, sizes) != sizes:
                raise InputError(f"{option} gives the input {name!r} two shapes: keep one, or use --profile")
            rest = rest[(len(known[1]) if known else 0) + match.end() :].lstrip(" \t\r\n,;")
    return shapes


def _leading_name(text: str, inputs: Collection[str]) -> tuple[str, str] | None:
    """The longest input name that starts the text, and its spelling there: a name may hold colons and commas."""
    for name in sorted(inputs, key=len, reverse=True):
        escaped = re.escape(name)
        if match := re.match(rf"""(?:'{escaped}'|"{escaped}"|{escaped})\s*[:=]""", text):
            return name, match[0]
    return None


def _sizes(text: str, place: str) -> list[int]:
    words = [] if text.lower() == "scalar" else re.findall(r"[^\s,xX×*\[\]()]+", text)  # noqa: RUF001
    if not all(re.fullmatch(r"-?[0-9]{1,10}", word) and abs(int(word)) <= LARGEST for word in words):
        raise InputError(f"{place}: sizes are whole numbers up to {LARGEST}")
    return list(map(int, words))


def parse_ranges(texts: Sequence[str], option: str) -> dict[str, Range]:
    """`batch=1:8:32,height=640`. Two numbers are the ends, and the upper one is tuned for."""
    ranges: dict[str, Range] = {}
    for text in texts:
        rest = text.strip()
        while rest:
            match = re.match(
                r"(.+?)\s*=\s*([0-9]{1,10}(?:\s*:\s*[0-9]{1,10}){0,2})\s*(?:[,;]|(?<=\s)(?!:)|$)", rest, re.DOTALL
            )
            if match is None:
                raise InputError(f"{option} {text!r}: write name=SIZE or name=MIN:OPT:MAX")
            sizes = [int(size) for size in re.findall("[0-9]+", match[2])]
            if sizes != sorted(sizes) or sizes[-1] > LARGEST:
                raise InputError(f"{option} {text!r}: the sizes must rise from min to max, up to {LARGEST}")
            ranges[match[1]] = sizes[0], sizes[min(1, len(sizes) - 1)], sizes[-1]
            rest = rest[match.end() :].lstrip(" ,;")
    return ranges
