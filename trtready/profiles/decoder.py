"""The dimensions of a decoder with a growing cache, and the ties between them that no operator need show."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trtready.graph import Model, Shape, dims, dtypes
from trtready.graph.dims import Dim, Symbol
from trtready.profiles.sizing import Sizing
from trtready.profiles.state import State

ENCODER = re.compile(r"encoder|cross", re.IGNORECASE)
"""A guess from names: the inputs that have the length of an encoder's output."""


class Decoder(NamedTuple):
    pasts: list[Symbol]
    """The lengths of the caches."""
    new: Dim | None
    """The number of new tokens, if that is known."""

    def counts(self, sizing: Sizing, symbol: Symbol) -> bool:
        """Whether a dimension counts past tokens, new ones, or both."""
        sources = dims.symbols_of(sizing.follows.get(symbol, dims.lifted(symbol)))
        return any(source in self.pasts or source is dims.as_symbol(self.new) for source in sources)


def pasts_of(model: Model, states: Sequence[State]) -> list[Symbol]:
    """Return the dynamic dimensions along which the caches grow."""
    sizes = (model.input_dims[s.input][s.axis] for s in states if s.axis is not None and s.input in model.input_dims)
    return list(dict.fromkeys(symbol for size in sizes if (symbol := dims.as_symbol(size))))


def decoder_of(model: Model, states: Sequence[State]) -> Decoder | None:
    caches = [state for state in states if state.axis is not None and state.input in model.input_dims]
    resolved = (dims.as_symbol(dims.resolve(dims.lifted(past))) for past in pasts_of(model, caches))
    pasts = list(dict.fromkeys(filter(None, resolved)))
    return Decoder(pasts, next(_new_tokens(model, caches), None)) if pasts else None


def _new_tokens(model: Model, caches: Sequence[State]) -> Iterator[Dim]:
    """Yield what a step adds to a cache, and then the lengths of the inputs that look like tokens."""
    outputs = dict(zip(model.output_names, model.graph.outputs, strict=True))
    for cache in caches:
        if cache.axis is not None and len(shape := outputs[cache.output].shape or ()) > cache.axis:
            added = dims.resolve(shape[cache.axis] - model.input_dims[cache.input][cache.axis])
            if added == 1 or ((symbol := dims.as_symbol(added)) and symbol.origin == "input"):
                yield added
    for value in model.graph.inputs:
        shape = model.input_dims.get(value.name, ())
        is_tokens = len(shape) == 2 if value.dtype in dtypes.INTEGERS else len(shape) == 3 and "embed" in value.name
        if is_tokens and "mask" not in value.name.lower() and not ENCODER.search(value.name):
            yield dims.resolve(shape[1])


def tie_decoder(sizing: Sizing, decoder: Decoder) -> None:
    """Make every cache as long as the first, a mask as long as past and new tokens, and the encoder's inputs agree."""
    past = dims.lifted(decoder.pasts[0])
    for other in decoder.pasts[1:]:
        sizing.tie(other, past)
    encoded = [_length(shape) for name, shape in sizing.inputs.items() if ENCODER.search(name) and len(shape) > 1]
    for length in encoded[1:]:
        sizing.tie(dims.as_symbol(length), encoded[0])
    for name, shape in sizing.inputs.items():
        if decoder.new is not None and len(shape) > 1 and "mask" in name.lower() and not ENCODER.search(name):
            sizing.tie(dims.as_symbol(dims.resolve(shape[-1])), past + decoder.new)


def _length(shape: Shape) -> Dim:
    """Return the length of a mask, of hidden states, or of a cache with its heads before or after that axis."""
    dynamic = [size for size in map(dims.resolve, shape[1:3]) if not isinstance(size, int)]
    return dynamic[-1] if dynamic else dims.resolve(shape[2 if len(shape) == 4 else 1])
