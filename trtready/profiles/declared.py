"""Give the inputs their symbols. This is the only place where a dimension's name is believed."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from trtready.errors import InputError, choices
from trtready.graph import Model, Value, dims, dtypes
from trtready.graph.dims import Dim, Symbol
from trtready.graph.load import claim_of
from trtready.graph.naming import Names
from trtready.graph.weights import MOST_RANK
from trtready.profiles.request import ENDS, Range, Request, Shapes
from trtready.profiles.state import State
from trtready.shapes.solver import Solver

PLACEHOLDERS = frozenset({"", "?", "*", "-1", "none", "null", "unknown", "dynamic", "dyn", "any"})
"""What exporters write for a dynamic dimension that has no name."""
_CACHE = re.compile(r"past|cache", re.IGNORECASE)
Stated = list[int | str | None]
Owners = Mapping[tuple[str, str], str]
"""For a dimension's name and an input that uses it, the first input whose size by that name is the same."""


@dataclass
class Declared:
    """What the inputs' declarations and the user's request settle about the dimensions."""

    named: dict[str, list[Symbol]] = field(default_factory=dict)
    """The symbols behind each name that --dim takes."""
    values: dict[str, list[list[int]]] = field(default_factory=dict)
    """The min, opt and max values that were given for each shape input."""
    batch: tuple[Dim, int] | None = None
    """The dynamic batch dimension, and the size that the export fixed it at, or 0."""
    notes: list[str] = field(default_factory=list)
    shared: dict[tuple[str, str], Dim] = field(default_factory=dict)
    """The size of each named dimension, by that name and the input's."""
    states: list[State] = field(default_factory=list)
    """The inputs that take an earlier step's outputs, as the file shows them."""

    def values_outside(self, arrays: Mapping[str, dtypes.Array]) -> dict[str, list[int]]:
        """Return the values of each shape input that lies outside its range."""
        outside = {}
        for name, (low, _, high) in self.values.items():
            numbers = arrays[name].ravel().tolist() if name in arrays else []
            if not all(least <= number <= most for least, number, most in zip(low, numbers, high, strict=False)):
                outside[name] = numbers
        return outside


def declare_inputs(
    model: Model,
    solver: Solver,
    request: Request,
    examples: Sequence[Shapes],
    dynamic_batch: bool = False,
    symbolic_batch: bool = False,
    owners: Owners | None = None,
) -> Declared:
    """Set each input's shape, with a symbol for every dynamic dimension. `examples` are the real inputs' shapes.

    Inputs that share a name share its symbol, unless `owners` tells them apart.
    """
    declared = Declared()
    stated = {value.name: _stated(model, value, [*request.shapes, *examples]) for value in model.graph.inputs}
    exported = _free_batch(stated) if dynamic_batch else 0
    for value in model.graph.inputs:
        _check_request(value, stated[value.name], request, declared)
    asked = [{k: v for k, v in shapes.items() if k not in declared.values} for shapes in request.shapes]
    doubted = _doubted(stated, [*asked, *examples], declared)

    names = Names({dim for shape in stated.values() for dim in shape or () if isinstance(dim, str)} - doubted)
    own_names = _own_names(stated, owners or {}, doubted, names)
    shared: dict[str, Dim] = {}
    for value in model.graph.inputs:
        if (shape := stated[value.name]) is None:
            continue
        sizes: list[Dim] = []
        for axis, dim in enumerate(shape):
            if isinstance(dim, int):
                sizes.append(dim)
                continue
            if dim and dim not in doubted:
                name = own_names.get((dim, value.name), dim)
            else:
                name = names.claim(f"{value.name}_{axis}")
            aliases = list(dict.fromkeys([name, dim or name]))
            if name not in shared:
                size = model.space.symbol("input", name)
                for alias in aliases:
                    declared.named.setdefault(alias, []).extend(dims.symbols_of(size))
                fixed = [request.fixed[alias] for alias in aliases if alias in request.fixed]
                stays_symbolic = symbolic_batch and axis == 0
                shared[name] = fixed[0] if fixed and not stays_symbolic else size
            sizes.append(shared[name])
            if dim and dim not in doubted:
                declared.shared[dim, value.name] = shared[name]
            _check_ranges_agree(value.name, axis, aliases, request.profiles, asked)
            _check_examples_fit(value.name, axis, name, shared[name], examples)
        value.shape = model.input_dims[value.name] = tuple(sizes)
        if value.dtype == dtypes.INT64 and value.shape in ((), (1,)):
            value.items = (solver.fresh("data", -dims.INFINITY),)
        for shapes in (*asked, *examples):
            empty = (dims.as_symbol(d) for d, n in zip(sizes, shapes.get(value.name, ()), strict=False) if n == 0)
            solver.may_be_empty.update(symbol for symbol in empty if symbol)
    _check_names(request, declared, solver)
    for name in dict.fromkeys(name for name, _ in own_names if name not in request.fixed):
        solver.namesakes.add(name, declared.named[name])
        solver.namesakes.followers.update(_lone_mask(name, declared, stated))
        leads_a_cache = any(shape and shape[0] == name and _CACHE.search(owner) for owner, shape in stated.items())
        if leads_a_cache or "batch" in name.lower():
            solver.namesakes.batches.add(name)
    first = next((value.dims[0] for value in model.graph.inputs if value.shape and (value.rank > 1 or exported)), 0)
    if not isinstance(first, int):
        declared.batch = first, exported
    return declared


def every_input_apart(inputs: Iterable[onnx.ValueInfoProto]) -> Owners:
    """Return owners by which no two inputs share a size, but for a decoder's caches. It is empty if none would anyway.

    The caches of all layers are one step's output, so they have the sizes that their names say.
    """
    owners = {}
    first_caches: dict[str, str] = {}
    for info in inputs:
        for dim in claim_of(info.type).shape or ():
            if isinstance(dim, str) and dim.strip().lower() not in PLACEHOLDERS:
                is_cache = _CACHE.search(str(info.name))
                owners[dim, info.name] = first_caches.setdefault(dim, info.name) if is_cache else info.name
    groups = Counter(dim for dim, _ in {(dim, owner) for (dim, _), owner in owners.items()})
    return {key: owner for key, owner in owners.items() if groups[key[0]] > 1}


def _lone_mask(dim: str, declared: Declared, stated: dict[str, Stated | None]) -> list[Symbol]:
    """Return the symbol of the only mask that uses a name, if there is one.

    Exporters look a mask up by position, which forces no size on it, but it is made to fit what it masks.
    Beside a cache, it is longer than the new tokens whatever its name says.
    """
    masks = [name for shared, name in declared.shared if shared == dim and "mask" in name.lower()]
    if len(masks) != 1:
        return []
    is_batch = (stated[masks[0]] or []).index(dim) == 0
    return dims.symbols_of(declared.shared[dim, masks[0]]) if is_batch or not any(map(_CACHE.search, stated)) else []


def _own_names(
    stated: dict[str, Stated | None], owners: Owners, doubted: set[str], names: Names
) -> dict[tuple[str, str], str]:
    """Return a name for each group of inputs whose shared name means several sizes: `<its first input>_<axis>`.

    The largest group keeps the shared name, if it has more than one input.
    """
    groups: dict[str, dict[str, list[str]]] = {}
    for (dim, name), owner in owners.items():
        if dim not in doubted and dim in (stated.get(name) or ()):
            groups.setdefault(dim, {}).setdefault(owner, []).append(name)
    found: dict[tuple[str, str], str] = {}
    for dim, by_owner in groups.items():
        largest = max(by_owner.values(), key=len)
        for members in by_owner.values() if len(by_owner) > 1 else ():
            axis = (stated[members[0]] or []).index(dim)
            own = dim if members is largest and len(members) > 1 else names.claim(f"{members[0]}_{axis}")
            found |= {(dim, name): own for name in members}
    return found


def given_ranges(model: Model, request: Request, declared: Declared) -> dict[Symbol, tuple[int, int]]:
    """The least and greatest size of each dimension that the user bounded in every profile."""
    found = {}
    low, _, high = request.shapes
    for name in (low.keys() & high.keys()) - declared.values.keys():
        for dim, least, most in zip(model.input_dims.get(name, ()), low[name], high[name], strict=False):
            if symbol := dims.as_symbol(dim):
                found[symbol] = least, most
    for name, symbols in declared.named.items():
        if all(name in ranges for ranges in request.profiles):
            sizes = [size for ranges in request.profiles for size in ranges[name]]
            found |= dict.fromkeys(symbols, (min(sizes), max(sizes)))
    return found


def _check_ranges_agree(
    input_name: str, axis: int, aliases: list[str], profiles: list[dict[str, Range]], shapes: Sequence[Shapes]
) -> None:
    """Refuse an axis whose size by one name contradicts its size by another, or in the given shapes."""
    for ranges in profiles:
        for index, end in enumerate(ENDS):
            given = {f"by the name {alias!r}": ranges[alias][index] for alias in aliases if alias in ranges}
            if input_name in shapes[index]:
                given[f"in the {end} shapes"] = shapes[index][input_name][axis]
            if len(set(given.values())) > 1:
                sizes = ", and ".join(f"{size} {where}" for where, size in given.items())
                raise InputError(f"axis {axis} of {input_name!r} is {sizes}: keep one")


def _check_examples_fit(input_name: str, axis: int, name: str, size: Dim, examples: Sequence[Shapes]) -> None:
    """Refuse real inputs that the model cannot take once --dim has fixed this axis."""
    for shapes in examples:
        shape = shapes.get(input_name, [])
        if isinstance(size, int) and axis < len(shape) and shape[axis] != size:
            raise InputError(
                f"--dim fixes {name!r} at {size}, and --inputs gives {input_name!r} the shape {shape}: "
                "give inputs of that size, or a range that holds both"
            )


def _stated(model: Model, value: Value, known: Sequence[Shapes]) -> Stated | None:
    """An input's declared shape, with None for an unnamed dynamic dimension. `known` supplies a missing rank."""
    if value.container and value.container.kind != "optional":
        return None
    shape = claim_of(model.declared[value.name].type).shape
    if shape is None:
        rank = next((len(shapes[value.name]) for shapes in known if value.name in shapes), None)
        return None if rank is None else [None for _ in range(rank)]
    if len(shape) > MOST_RANK or math.prod(d or 1 for d in shape if isinstance(d, int)) >= 2**48:
        raise InputError(f"the input {value.name!r} is past the limit of {MOST_RANK} axes or 2^48 elements")
    return [None if isinstance(dim, str) and dim.strip().lower() in PLACEHOLDERS else dim for dim in shape]


def _free_batch(stated: dict[str, Stated | None]) -> int:
    """Make the fixed batch dynamic in each input that starts with the first one's size. Return that size, or 0."""
    shapes = [shape for shape in stated.values() if shape]
    first = next((shape[0] for shape in shapes if len(shape) > 1), shapes[0][0] if shapes else None)
    if not isinstance(first, int):
        return 0
    name = Names({dim for shape in shapes for dim in shape if isinstance(dim, str)}).claim("batch")
    several = any(len(shape) > 1 for shape in shapes)
    for shape in shapes:
        if shape[0] == first and (len(shape) > 1 or not several or first > 1):
            shape[0] = name
    return first


def _check_request(value: Value, shape: Stated | None, request: Request, declared: Declared) -> None:
    """Refuse given shapes that do not fit an input. For a short integer one they are its values, as in trtexec."""
    given = [
        (end, shapes[value.name]) for end, shapes in zip(ENDS, request.shapes, strict=True) if value.name in shapes
    ]
    if not given or shape is None:
        return
    length = 1 if not shape else shape[0] if len(shape) == 1 else None
    if value.dtype in dtypes.INTEGERS and all(len(sizes) == length for _, sizes in given):
        by_end = dict(given)
        declared.values[value.name] = [by_end.get(end, given[-1][1]) for end in ENDS]
        return
    for end, sizes in given:
        place = f"the {end} shape {sizes} of {value.name!r}"
        shown = [dim if dim is not None else "?" for dim in shape]
        if len(sizes) != len(shape):
            raise InputError(f"{place} has {len(sizes)} axes, but the model's has {len(shape)}: {shown}")
        if min(sizes, default=0) < 0:
            raise InputError(f"{place} has a negative size: give the real sizes")
        for axis, (dim, size) in enumerate(zip(shape, sizes, strict=True)):
            if isinstance(dim, int) and dim != size:
                cure = "pass --dynamic-batch to free it" if axis == 0 else "export it with that axis dynamic"
                raise InputError(f"{place} does not fit the model, whose axis {axis} is fixed at {dim}: {cure}")
    for axis, column in enumerate(zip(*(sizes for _, sizes in given), strict=True)):
        if list(column) != sorted(column):
            raise InputError(f"the sizes of {value.name!r} on axis {axis} must rise from min to max, and are {column}")


def _doubted(stated: dict[str, Stated | None], known: Sequence[Shapes], declared: Declared) -> set[str]:
    """Names that stand on two axes of one input, or that the user's own shapes give two sizes."""
    doubted = {d for shape in stated.values() for d in shape or () if isinstance(d, str) and (shape or []).count(d) > 1}
    for shapes in known:
        seen: dict[str, int] = {}
        for name, sizes in shapes.items():
            for dim, size in zip(stated[name] or (), sizes, strict=False):
                if isinstance(dim, str) and seen.setdefault(dim, size) != size:
                    doubted.add(dim)
    declared.notes += [
        f"The inputs use the name {d!r} for sizes that may differ, so each got its own." for d in sorted(doubted)
    ]
    return doubted


def _check_names(request: Request, declared: Declared, solver: Solver) -> None:
    for ranges in request.profiles:
        for name, (low, _, _) in ranges.items():
            if name not in declared.named:
                raise InputError(
                    f"--dim: the inputs have no dynamic dimension {name!r}: {choices(name, declared.named)}"
                )
            if low == 0:
                solver.may_be_empty.update(declared.named[name])
