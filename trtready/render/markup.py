"""Build HTML and SVG so that a string can only ever be text. Only `tag` makes markup."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import TypeAlias


class Markup(str):
    __slots__ = ()


Content: TypeAlias = "str | float | Iterable[Content] | None"


def tag(name: str, /, *children: Content, **attributes: str | float | None) -> Markup:
    """`class_` is `class`, and other underscores are hyphens."""
    given = (
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(v))}"' for key, v in attributes.items() if v is not None
    )
    return Markup(f"<{name}{''.join(given)}>{_join(children)}" + ("" if name == "meta" else f"</{name}>"))


def table(heads: Sequence[str], rows: Iterable[Sequence[Content]]) -> Markup:
    body = [tag("tr", (tag("td", cell) for cell in row)) for row in rows]
    return tag(
        "div", tag("table", tag("thead", tag("tr", (tag("th", h) for h in heads))), tag("tbody", body)), class_="scroll"
    )


def _join(content: Content) -> str:
    if content is None:
        return ""
    if isinstance(content, Markup):
        return content
    if isinstance(content, str | int | float):
        return escape(str(content))
    return "".join(map(_join, content))
