"""Building HTML and SVG. Whatever `tag` did not make is escaped, so names stay text."""

from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    __slots__ = ()


def join(*parts: str) -> Markup:
    return Markup("".join(p if isinstance(p, Markup) else escape(p) for p in parts))


def tag(name: str, /, *children: str, **attributes: str | float | None) -> Markup:
    """`name` may end in classes, as in "p.note.wide". An attribute's `_` becomes `-`."""
    element, _, classes = name.partition(".")
    attributes["class"] = classes.replace(".", " ") or None
    written = "".join(
        f' {key.replace("_", "-")}="{escape(value) if isinstance(value, str) else short(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{element}{written}>{join(*children)}</{element}>")


def short(coordinate: float) -> str:
    return f"{coordinate:.1f}".removesuffix(".0")


def section(title: str, note: str, *content: str) -> Markup:
    return tag("section", tag("h2", title), tag("p.note", note), *content)


def card(label: str, value: str, detail: str = "") -> Markup:
    return tag("div.card", tag("span", label), tag("strong", value), tag("small", detail))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", title) for title in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag("table", head, body))


def legend(*entries: tuple[str, str]) -> Markup:
    """Each entry is a class of the style sheet, and what it means."""
    return tag("p.legend", *(tag("span", tag(f"i.{kind}"), label) for kind, label in entries))
