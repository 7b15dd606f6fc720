"""What each dynamic dimension is for, and the sizes that are usual for that role."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from trtready.graph import Model, dims, dtypes
from trtready.graph.dims import Dim, Symbol
from trtready.graph.load import claim_of
from trtready.profiles.declared import Declared
from trtready.profiles.readings import Reading

_Layout = tuple[Dim | None, ...]


class Role(NamedTuple):
    name: str
    small: int
    """The least size that shows much in a check."""
    opt: int
    usual: int
    """The max that is kept even at the cost of a smaller batch."""
    widest: int
    is_width: bool = False


BATCH = Role("batch", 1, 1, 8, 8)
CHANNELS = Role("channels", 1, 3, 4, 4)
HEIGHT = Role("side of a picture", 64, 224, 1344, 1920)
WIDTH = HEIGHT._replace(is_width=True)
STRIP = Role("length of a strip", 64, 224, 2048, 4096)
LATENT = Role("side of a latent", 16, 64, 128, 1024)
VOLUME = Role("side of a volume", 16, 64, 128, 256)
FRAMES = Role("video frames", 1, 16, 32, 64)
AUDIO = Role("audio samples", 4000, 16000, 160000, 480000)
CHUNK = Role("audio samples of a stream", 256, 512, 16000, 48000)
TOKENS = Role("tokens", 1, 128, 512, 2048)
PAST = Role("cached tokens", 0, 128, 2048, 4096)
CLICKS = Role("points or boxes", 1, 4, 64, 256)
LENGTH = Role("length", 1, 128, 1536, 4096)

# Guesses from names. They count only where the operators and the shape leave the role open.
_BATCH = re.compile(r"batch|^bs?$")
_LENGTH = re.compile(r"seq|len|token|past|time|frames")
_BY_WORD = ((r"height|^h$", HEIGHT), (r"width|^w$", WIDTH), (r"chan|^c$", CHANNELS))
_AUDIO = re.compile(r"audio|wav|pcm|speech|sound|signal|samples")
_PICTURE = re.compile(r"image|img|pixel|photo|picture|frame|rgb|bgr")
_CLICKS = re.compile(r"point|coord|click|box")


def roles_of_axes(model: Model, declared: Declared, readings: Mapping[str, Reading]) -> dict[Symbol, Role]:
    """Return each input dimension's role. Of several inputs that have it, the first with a telling role decides."""
    stated = {size: name for (name, _), size in declared.shared.items()}
    sampled, stepped = _sampled(model), _stepped(model)
    roles: dict[Symbol, Role] = {}
    for value in model.graph.inputs:
        shape = _dynamic_as_declared(model, value.name)
        for axis, dim in enumerate(model.input_dims.get(value.name, ())):
            if (symbol := dims.as_symbol(dim)) is None:
                continue
            word = stated.get(dim, symbol.name).removeprefix(f"{value.name}_").lower()
            window = 1 if symbol in sampled else readings[value.name].window_rank if value.name in readings else 0
            role = _Axis(value.name.lower(), value.dtype, shape, axis, word, window, symbol in stepped).role()
            role = CHUNK if role is AUDIO and declared.states else role
            for same in filter(None, (symbol, dims.as_symbol(shape[axis]))):
                if roles.get(same, LENGTH) is LENGTH:
                    roles[same] = role
    return roles


def _dynamic_as_declared(model: Model, name: str) -> _Layout:
    """Return an input's shape as far as the operators fix it, with None for the sizes that --dim has fixed."""
    shape = model.input_dims.get(name, ())
    stated = (claim_of(model.declared[name].type).shape or shape) if shape else ()
    pairs = zip(shape, stated, strict=True)
    return tuple(None if isinstance(dim, int) and dim != said else dims.resolve(dim) for dim, said in pairs)


def _sampled(model: Model) -> set[Symbol]:
    """Return the dimensions along which one channel is convolved or cut into frames, whatever was done to it before."""
    found: set[Symbol] = set()
    for node in model.graph.walk():
        shape = node[0].shape if node.op in ("Conv", "STFT") and not node.fault else None
        if shape and len(shape) > 1 and (node.op == "STFT" or shape[1:-1] in ((1,), (1, 1))):
            found.update(dims.symbols_of(shape[1 if node.op == "STFT" else -1]))
    return found


def _stepped(model: Model) -> set[Symbol]:
    """Return the dimensions along which a recurrent layer steps."""
    found: set[Symbol] = set()
    for node in model.graph.walk():
        if node.op in ("LSTM", "GRU", "RNN") and not node.fault and node[0].shape:
            found.update(dims.symbols_of(node[0].dims[node.attrs.get("layout", 0)]))
    return found


class _Axis(NamedTuple):
    """One dynamic axis of an input."""

    input: str
    dtype: int
    shape: _Layout
    axis: int
    word: str
    """The dimension's name."""
    window: int
    """See `Reading.window_rank`."""
    is_stepped: bool
    """Whether a recurrent layer steps along it."""

    def role(self) -> Role:
        rank = len(self.shape)
        if _BATCH.search(self.word):
            return BATCH
        if self._is_audio():
            return AUDIO
        if role := self._in_picture():
            return role
        for pattern, role in _BY_WORD:
            if re.search(pattern, self.word):
                return role
        if self.axis == 0 and rank > 1 and not self.is_stepped and not _LENGTH.search(self.word):
            return BATCH
        if _CLICKS.search(self.input) and self.shape[-1] in (2, 4):
            return CLICKS
        return TOKENS if self.dtype in dtypes.INTEGERS else LENGTH

    def _is_audio(self) -> bool:
        shape = self.shape[:-1] if len(self.shape) == 3 and self.shape[-1] == 1 else self.shape
        is_signal = self.axis == len(shape) - 1 and shape[1:-1] in ((), (1,), (2,))
        is_sound = self.dtype in dtypes.FLOATS or self.dtype == dtypes.INT16
        is_named = "mask" not in self.input and bool(_AUDIO.search(f"{self.input} {self.word}"))
        return is_signal and is_sound and (self.window == 1 or is_named)

    def _in_picture(self) -> Role | None:
        """Return the role of an axis of a picture, a latent, a video or a volume, with its channels first or last."""
        shape, rank = self.shape, len(self.shape)
        if rank not in (3, 4, 5) or self.dtype in (dtypes.INT64, dtypes.BOOL):
            return None
        is_last = shape[-1] in (1, 3, 4) and shape[-3] not in (1, 3, 4)
        sides = (rank - 3, rank - 2) if is_last else (rank - 2, rank - 1)
        channels = shape[-1] if is_last else shape[-3]
        if rank == 5:
            return self._in_clip(sides)
        is_named = bool(_PICTURE.search(self.input))
        is_plane = not any(isinstance(shape[side], int) for side in sides)
        is_seen = self.window == 2 or (is_plane and (is_named or channels == 3))
        if rank == 3 and not (is_seen and channels in (1, 3) and (is_plane or is_named) and (is_named or not is_last)):
            return None
        if not is_seen and (not is_plane or _LENGTH.search(self.word)):
            return None
        if self.axis not in sides:
            return CHANNELS if self.axis else None
        if not is_plane:
            return STRIP
        is_deep = isinstance(channels, int) and (channels >= 8 or (channels == 4 and not is_named))
        return LATENT if is_deep or "latent" in self.input else (HEIGHT, WIDTH)[sides.index(self.axis)]

    def _in_clip(self, sides: tuple[int, int]) -> Role | None:
        if self.axis == 0:
            return None
        if 3 not in self.shape[1:]:
            return CHANNELS if self.axis == 1 and self.shape[-1] not in (1, 4) else VOLUME
        return (HEIGHT, WIDTH)[sides.index(self.axis)] if self.axis in sides else FRAMES
