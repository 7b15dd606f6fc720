"""Text for a terminal. Names come from files, so nothing in them may act as a control sequence."""

import re

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str, most: int = 600) -> str:
    """One line, with control characters spelled out, cut to a length that a person reads."""
    line = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    return line if len(line) <= most else f"{line[: most * 2 // 3]}...{line[-(most // 3) :]}"


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
