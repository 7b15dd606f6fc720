"""Read the shapes and ranges that the user asks for, as people type them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from trtready.errors import InputError, choices
from trtready.option_values import profile_texts, range_texts
from trtready.options import Options, flag

Shapes = dict[str, list[int]]
Range = tuple[int, int, int]
Sum = list[tuple[int, str]]
"""Terms as a factor and the name of a dimension. A plain number has no name."""

ENDS = ("min", "opt", "max")
LARGEST = 2**31 - 1
_SHAPE_OPTIONS = ("min_shapes", "opt_shapes", "max_shapes", "shapes")
_SEPARATORS = " \t\r\n,;"
_SIZES = r"scalar|[\[(][^\])]*[\])]|-?[0-9]+(?:\s*[x×*,]\s*-?[0-9]+)*"  # noqa: RUF001 - People type the sign too.
_ENTRY = re.compile(
    rf"\s*(?:(?P<name>.+?)\s*[:=]\s*)??(?P<sizes>{_SIZES})\s*(?:[,;]|(?<=\s)|$)", re.IGNORECASE | re.DOTALL
)


@dataclass
class Request:
    """The shapes and ranges that the user asked for."""

    shapes: tuple[Shapes, Shapes, Shapes]
    """The min, opt and max shapes, by input."""
    profiles: list[dict[str, Range]] = field(default_factory=lambda: [{}])
    """For each optimisation profile, the ranges by dimension name."""
    fixed: dict[str, int] = field(default_factory=dict)
    """The dimensions that --dim gives one size in every profile. They become constants of the model."""
    ties: dict[str, Sum] = field(default_factory=dict)
    """The dimensions that --dim makes a sum of others."""


def read_request(options: Options, inputs: Collection[str]) -> Request:
    """Parse the options on shapes, for a model with these inputs."""
    low, best, high, exact = (parse_shapes(getattr(options, name), inputs, flag(name)) for name in _SHAPE_OPTIONS)
    for name in exact.keys() & best.keys():
        if exact[name] != best[name]:
            raise InputError(f"--shapes and --opt-shapes give the input {name!r} two shapes: keep one")
    # An opt shape that comes with no other end serves for all three, as in trtexec.
    all_ends = {name: shape for name, shape in best.items() if name not in low and name not in high} | exact
    texts, ties = split_ties(range_texts(options.dim))
    common = parse_ranges(texts, "--dim")
    own = [parse_ranges([text], "--profile") for text in profile_texts(options.profile)]
    fixed = {
        name: least
        for name, (least, _, most) in common.items()
        if least == most and not any(name in ranges for ranges in own)
    }
    profiles = [common | ranges for ranges in own] or [common]
    return Request((all_ends | low, exact | best, all_ends | high), profiles, fixed, ties)


def check_syntax(options: Options) -> None:
    """Raise InputError for shapes and ranges that are wrong whatever the model's inputs are."""
    parse_ranges(split_ties(range_texts(options.dim))[0], "--dim")
    for text in profile_texts(options.profile):
        parse_ranges([text], "--profile")
    for name in _SHAPE_OPTIONS:
        for text in getattr(options, name):
            rest = text.strip()
            while rest:
                match = _ENTRY.match(rest)
                if match is None:
                    raise _bad_shapes(flag(name), text)
                rest = rest[match.end() :].lstrip(_SEPARATORS)


def _bad_shapes(option: str, text: str) -> InputError:
    return InputError(f"{option} {text!r}: write shapes as name:1x3x224x224, with commas between inputs")


def parse_shapes(texts: Sequence[str], inputs: Collection[str], option: str) -> Shapes:
    """Read trtexec's `a:1x3,'in:0':scalar` or Polygraphy's `a:[1,3] b:[2]`. A lone input needs no name."""
    shapes: Shapes = {}
    only_input = next(iter(inputs)) if len(inputs) == 1 else None
    for text in texts:
        rest = text.strip()
        while rest:
            known, rest = _split_off_name(rest, inputs)
            match = _ENTRY.match(rest)
            if match is None or (known is not None and match["name"]):
                raise _bad_shapes(option, text)
            name = known if known is not None else match["name"] or only_input
            if name is None:
                raise InputError(f"{option} {text!r}: say which input, as name:1x3x224x224; {choices('', inputs)}")
            if name not in inputs:
                name = name.strip("'\"")
                raise InputError(f"{option}: the model has no input {name!r}: {choices(name, inputs)}")
            sizes = _sizes(match["sizes"], f"{option} {text!r}")
            if shapes.setdefault(name, sizes) != sizes:
                raise InputError(f"{option} gives the input {name!r} two shapes: keep one, or use --profile")
            rest = rest[match.end() :].lstrip(_SEPARATORS)
    return shapes


def _split_off_name(text: str, inputs: Collection[str]) -> tuple[str | None, str]:
    """The longest input name that starts the text, if any, and the rest. A name may hold colons and commas."""
    for name in sorted(inputs, key=len, reverse=True):
        escaped = re.escape(name)
        if match := re.match(rf"""(?:'{escaped}'|"{escaped}"|{escaped})\s*[:=]""", text):
            return name, text[match.end() :]
    return None, text


def _sizes(text: str, place: str) -> list[int]:
    words = [] if text.lower() == "scalar" else re.findall(r"[^\s,xX×*\[\]()]+", text)  # noqa: RUF001
    if not all(re.fullmatch(r"-?[0-9]{1,10}", word) and abs(int(word)) <= LARGEST for word in words):
        raise InputError(f"{place}: sizes are whole numbers up to {LARGEST}")
    return list(map(int, words))


def parse_sum(text: str) -> Sum | None:
    """Read `past + 2*sequence + 1`, or return None for anything else."""
    terms = []
    for part in map(str.strip, text.split("+")):
        if re.fullmatch("[0-9]{1,9}", part):
            terms.append((int(part), ""))
        elif match := re.fullmatch(r"(?:([0-9]{1,9})\s*\*\s*)?([^\W0-9][^=*]*)", part):
            terms.append((int(match[1] or 1), match[2]))
        else:
            return None
    return terms


def split_ties(texts: Sequence[str]) -> tuple[list[str], dict[str, Sum]]:
    """Take entries such as `total=past+sequence` out of --dim. Return the rest of each text, and the ties."""
    rests, ties = [], dict[str, Sum]()
    for text in texts:
        entries, kept = re.split("[,;]", text), []
        for entry in entries:
            name, _, right = map(str.strip, entry.partition("="))
            terms = parse_sum(right)
            if not (name and terms and any(word for _, word in terms)):
                kept.append(entry)
            elif ties.setdefault(name, terms) != terms:
                raise InputError(f"--dim ties {name!r} to two sums: keep one")
        rests.append(text if kept == entries else ",".join(kept))
    return rests, ties


def parse_ranges(texts: Sequence[str], option: str) -> dict[str, Range]:
    """Read `batch=1:8:32,height=640`. Two numbers are the ends, and the upper one is tuned for."""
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
            ends = sizes[0], sizes[1] if len(sizes) == 3 else sizes[-1], sizes[-1]
            if ranges.setdefault(match[1], ends) != ends:
                raise InputError(f"{option} gives {match[1]!r} two ranges: keep one, or use one --profile for each")
            rest = rest[match.end() :].lstrip(" ,;")
    return ranges
