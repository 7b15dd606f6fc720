"""Dimensions that follow others because the user says so, or because their own names do."""

from trtready.errors import InputError, choices
from trtready.graph import dims
from trtready.graph.dims import Dim
from trtready.profiles.conditions import condition_on
from trtready.profiles.declared import Declared
from trtready.profiles.request import Request, Sum, parse_sum
from trtready.profiles.sizing import Sizing

TIE = "--dim"
"""What stands for the operator in the origin of a condition that the user made."""


def tie_as_asked(sizing: Sizing, request: Request, declared: Declared) -> None:
    """Hold every profile to the ties of `--dim total=past+sequence`."""
    for name, terms in request.ties.items():
        for word in (name, *(word for _, word in terms if word)):
            if word not in declared.named:
                known = choices(word, declared.named)
                raise InputError(f"--dim: the inputs have no dynamic dimension {word!r}: {known}")
        total = _size_of(terms, request, declared)
        for symbol in declared.named[name]:
            own = dims.resolve(request.fixed.get(name, dims.lifted(symbol)))
            sizing.tie(dims.as_symbol(own), total)
            if isinstance(gap := own - total, int) and gap:
                raise InputError(f"--dim: {name!r} cannot be {total}, since it is {own}")
            if gap != 0:
                sizing.conditions.append(condition_on(gap, True, (f"{name}={total}", TIE)))


def tie_by_names(sizing: Sizing, request: Request, declared: Declared) -> None:
    """Tie each dimension whose name is a sum of the others, such as `past_length + length`."""
    for name, symbols in declared.named.items():
        terms = parse_sum(name)
        if terms and terms != [(1, name)] and all(not word or word in declared.named for _, word in terms):
            for symbol in symbols:
                sizing.tie(symbol, _size_of(terms, request, declared))


def tie_namesakes(sizing: Sizing, declared: Declared) -> None:
    """Give one size to the dimensions that share a name."""
    for first, *others in filter(None, declared.named.values()):
        for other in others:
            sizing.tie(dims.as_symbol(dims.resolve(dims.lifted(other))), dims.resolve(dims.lifted(first)))


def _size_of(terms: Sum, request: Request, declared: Declared) -> Dim:
    total: Dim = 0
    for factor, word in terms:
        total += factor * (request.fixed.get(word, dims.lifted(declared.named[word][0])) if word else 1)
    return dims.resolve(total)
