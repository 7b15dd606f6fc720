"""The range that the evidence suggests for each dimension, before the operators and the memory budget have a say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trtready.graph import dims
from trtready.graph.dims import Symbol
from trtready.profiles import axes
from trtready.profiles.axes import Role
from trtready.profiles.conditions import Point
from trtready.profiles.decoder import Decoder
from trtready.profiles.hints import Hint, Hints, Topic

_OPT_TOPICS: dict[Role, Topic] = {
    axes.BATCH: "batch",
    axes.HEIGHT: "height",
    axes.WIDTH: "width",
    axes.LATENT: "latent",
}
_LIMIT_TOPICS: dict[Role, Topic] = {axes.BATCH: "most_rows", axes.TOKENS: "context"}
_SAFE_SIDE = 32
_SECONDS = 1, 10, 30
"""The opt, the usual max and the widest max of audio whose rate is known."""


@dataclass(frozen=True)
class Wish:
    """The sizes to aim for along one dimension."""

    role: Role
    low: int
    opt: int
    usual: int
    high: int
    kept: int = 0
    """A size that is known to be real, and that the memory budget therefore leaves in."""
    sources: tuple[str, ...] = ()
    """The evidence that it rests on, beyond the role."""
    is_stated: bool = False
    """Whether a source states the max."""

    def at_most(self, most: int, *sources: str) -> "Wish":
        opt, usual, high = (min(size, most) for size in (self.opt, self.usual, self.high))
        return replace(
            self, opt=opt, usual=usual, high=high, sources=(*self.sources, *sources), is_stated=bool(sources)
        )

    def holding(self, size: int, source: str) -> "Wish":
        low, usual, high = min(self.low, size), max(self.usual, size), max(self.high, size)
        sources = tuple(dict.fromkeys((*self.sources, source)))
        return replace(self, low=low, usual=usual, high=high, kept=max(self.kept, size), sources=sources)

    def tuned_for(self, size: int, source: str) -> "Wish":
        return replace(self.holding(size, source), opt=size)


Wishes = dict[Symbol, Wish]


def wishes_for(roles: Mapping[Symbol, Role], encoded: Sequence[Symbol], hints: Hints) -> Wishes:
    """`encoded` are the dimensions of the inputs that come from an encoder."""
    wishes = {}
    for symbol, role in roles.items():
        wish = Wish(role, 1, role.opt, role.usual, role.widest)
        if role in _OPT_TOPICS and (hint := hints.get(_OPT_TOPICS[role])) and hint.size > 1:
            wish = wish.tuned_for(*hint)
        if role in (axes.HEIGHT, axes.WIDTH) and (hint := hints.get("longest")):
            wish = wish.holding(*hint)
        if role is axes.AUDIO and (hint := hints.get("sample_rate")):
            opt, usual, high = (hint.size * seconds for seconds in _SECONDS)
            wish = Wish(role, 1, opt, usual, high, sources=(hint.source,))
        if symbol in encoded and role in (axes.LENGTH, axes.TOKENS) and (hint := hints.get("encoder")):
            wish = wish.tuned_for(*hint).at_most(hint.size)
        elif role in _LIMIT_TOPICS and (hint := hints.get(_LIMIT_TOPICS[role])) and hint.size <= wish.high:
            wish = wish.at_most(*hint)
        wishes[symbol] = wish
    return wishes


def above_the_tiniest(wishes: Wishes) -> Wishes:
    """Return the wishes without pictures of a few pixels, for a model whose smallest size cannot be worked out."""
    return {
        s: replace(wish, low=max(wish.low, min(wish.role.small, wish.opt, _SAFE_SIDE))) for s, wish in wishes.items()
    }


def for_decoder(wishes: Wishes, decoder: Decoder, context: Hint | None, may_split: bool) -> list[Wishes]:
    """Return the wishes for a prefill profile and a decoding profile, or for one that serves both."""
    new = dims.as_symbol(decoder.new)
    past = Wish(axes.PAST, 0, axes.PAST.opt, axes.PAST.usual, axes.PAST.widest)
    prompt = Wish(axes.TOKENS, 1, axes.TOKENS.opt, axes.TOKENS.usual, axes.TOKENS.widest)
    earlier = replace(past.at_most(prompt.high), usual=prompt.usual)
    if context and context.size <= past.high:
        past = past.at_most(context.size - 1, context.source)
        prompt = prompt.at_most((context.size + 1) // 2, context.source)
        earlier = earlier.at_most(context.size // 2, context.source)
    if new not in wishes or new is None:
        return [wishes | dict.fromkeys(decoder.pasts, past)]
    if not may_split:
        return [wishes | dict.fromkeys(decoder.pasts, earlier) | {new: prompt}]
    prefill = wishes | dict.fromkeys(decoder.pasts, replace(earlier, opt=0)) | {new: prompt}
    return [prefill, wishes | dict.fromkeys(decoder.pasts, past) | {new: prompt.at_most(1)}]


def with_examples(wishes: Wishes, seen: Sequence[Point]) -> Wishes:
    """Return the wishes stretched over the sizes of real inputs, and tuned for the first."""
    wishes = dict(wishes)
    for point in reversed(seen):
        wishes |= {symbol: wishes[symbol].tuned_for(size, "--inputs") for symbol, size in point.items()}
    return wishes
