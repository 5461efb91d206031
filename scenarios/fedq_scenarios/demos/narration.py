"""The demos' output: the same text on a terminal and in a pipe, where it has no colour."""

import textwrap
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console
from rich.text import Text

WIDTH = 80
Cell = str | Text


def show(*parts: Cell) -> None:
    Console(highlight=False, soft_wrap=True).print(Text.assemble(*parts))


def waiting(doing: str) -> AbstractContextManager[object]:
    """A spinner on a terminal. Show nothing else until it ends."""
    console = Console(stderr=True)
    return console.status(Text(doing, "dim")) if console.is_terminal else nullcontext()


def heading(text: str) -> None:
    show(Text(text, "bold"), "\n")


def say(paragraph: str) -> None:
    show(textwrap.fill(paragraph, WIDTH, break_on_hyphens=False), "\n")


def table(header: Sequence[str], rows: Iterable[Sequence[Cell]], *, words: int = 1) -> None:
    """The first `words` columns are set left, and the others right."""
    lines = [[Text(title, "dim") for title in header], *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = Text()
        for number, (cell, width) in enumerate(zip(line, widths, strict=True)):
            room = " " * (width - len(cell))
            cells += Text.assemble("  ", *((cell, room) if number < words else (room, cell)))
        cells.rstrip()
        show(cells)
    show()
