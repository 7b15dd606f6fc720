"""TensorRT's error messages as data, without their source locations and error codes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

_CAUSE = re.compile(r"Error Code:? \d+: [A-Za-z ]*\((.*)\)\s*$", re.DOTALL)
_ASSERTION = re.compile(r'&& "((?:[^"]|" ")*)"\)?\s*$')
_NOISE = re.compile(
    "|".join(
        [
            r" ?In \S+ at /\S+:\d+",
            r"\[\w+\.(?:cpp|h|cc):[^\]]*\] ?",
            r"MyelinCheckException: \S+ (?:CHECK\w*\(.*?\) failed\. (?=\S))?",
            r"^.*?In node -?\d+ with name: .*?\): [A-Z_]+: ",
            r"^Assertion failed: .*?: (?=[A-Za-z])",
        ]
    )
)
_LONGEST = 600


@dataclass
class Fault:
    """One complaint of the parser or the builder, or its crash or time-out."""

    stage: Literal["parse", "build", "crash", "timeout"]
    message: str
    nodes: list[str] = field(default_factory=list)
    """The ONNX nodes that it names. The parser names one at most."""
    op: str = ""
    """The operator of the node that the parser names."""
    index: int | None = None
    """That node's place in its graph."""
    tensors: list[str] = field(default_factory=list)
    """The network's inputs and outputs that it names."""


def clean(message: str) -> str:
    """The first cause in a message, as one line. Later errors follow from it, or only say that there is no GPU."""
    text = re.sub(r"^Invalid Node - .*\n", "", message.strip())
    text = re.split(r"\n(?=.*Error Code:? \d)", text)[0]
    if found := _CAUSE.search(text):
        text = found[1]
    if found := _ASSERTION.search(text):
        text = found[1].replace('" "', "")
    text = " ".join(_NOISE.sub("", text).split())
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def named_in(message: str, owners: Mapping[str, list[str]]) -> list[str]:
    """The owners of the names that stand whole in a message, in the order in which it gives them."""
    found = []
    for name in owners:
        if name and name in message and (at := re.search(rf"(?<![\w/]){re.escape(name)}(?![\w/])", message)):
            found.append((at.start(), name))
    return list(dict.fromkeys(owner for _, name in sorted(found) for owner in owners[name]))


def nodes_of(metadata: str) -> list[str]:
    """The parser writes `[ONNX Layer: name]` into the metadata of each layer that it makes."""
    return re.findall(r"\[ONNX Layer: (.*?)(?: \| [^\x1e\x1f]*)?\](?=[\x1e\x1f]|$)", metadata, re.DOTALL)
