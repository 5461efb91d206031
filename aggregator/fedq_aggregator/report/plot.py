"""Axes and marks in SVG. A mark's size in bytes is bounded by its pixels, not by its data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedq_aggregator.report.markup import Markup, short, tag

Floats = NDArray[np.floating[Any]]
WIDE, HALF = 1000, 470
_TOP, _BOTTOM, _RIGHT = 10, 40, 16
_MOST_LINE_POINTS = 400
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]] = ()

    @classmethod
    def spanning(
        cls, title: str, low: float, high: float, *, unit: float = 1, least_step: float = 0
    ) -> "Axis":
        """With round ticks, labelled in multiples of `unit`."""
        if high - low <= 1e-9 * max(abs(high), 1e-200):
            high = low + max(abs(low) / 10, least_step, 0 if low else 1)
        rough = max((high - low) / unit / 7.5, least_step)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * size for size in (1, 2, 5, 10) if power * size >= rough)
        numbers = range(math.ceil(low / unit / step), math.floor(high / unit / step) + 1)
        return cls(title, low, high, [(n * step * unit, f"{n * step:,.6g}") for n in numbers])

    @classmethod
    def of_time(cls, duration_s: float, since_s: float = 0) -> "Axis":
        name, size = time_unit(duration_s)
        return cls.spanning(f"Time, in {name}", since_s, duration_s, unit=size)

    def fraction(self, values: ArrayLike) -> Floats:
        fractions: Floats = (np.asarray(values) - self.low) / (self.high - self.low)
        return fractions.clip(0, 1)


def time_unit(duration_s: float) -> tuple[str, int]:
    return next((unit for unit in _UNITS if duration_s >= 3 * unit[1]), ("seconds", 1))


def spoken(duration_s: float) -> str:
    name, size = time_unit(duration_s)
    return f"{duration_s / size:,.1f} {name}"


class Plot:
    def __init__(self, x: Axis, y: Axis, width: int, height: float, left: float = 60) -> None:
        """`height` is that of the area inside the axes."""
        self._x, self._y, self._width = x, y, width
        self.left, self.right, self.top, self.bottom = left, width - _RIGHT, _TOP, _TOP + height
        self.marks: list[Markup] = []

    def x(self, values: ArrayLike) -> Floats:
        return self.left + self._x.fraction(values) * (self.right - self.left)

    def y(self, values: ArrayLike) -> Floats:
        return self.bottom - self._y.fraction(values) * (self.bottom - self.top)

    def path(self, kind: str, strokes: Sequence[str], **attributes: str | float) -> None:
        if strokes:
            self.marks.append(tag(f"path.{kind}", d="".join(strokes), **attributes))

    def text(self, kind: str, words: str, x: ArrayLike, y: ArrayLike, hint: str = "") -> None:
        hints = [tag("title", hint)] if hint else []
        x, y = (np.asarray(each, float).item() for each in (x, y))
        self.marks.append(tag(f"text.{kind}", words, *hints, x=x, y=y))

    def line(self, kind: str, xs: ArrayLike, ys: ArrayLike) -> None:
        x, y = self.x(xs), self.y(ys)
        if len(x) > _MOST_LINE_POINTS:  # Each stretch keeps its extremes, so no spike is lost.
            parts = np.array_split(np.arange(len(x)), _MOST_LINE_POINTS // 2)
            kept = sorted({part[i] for part in parts for i in (y[part].argmin(), y[part].argmax())})
            x, y = x[kept], y[kept]
        points = [f"{short(a)} {short(b)}" for a, b in zip(x, y, strict=True)]
        self.path(kind, ["M", " ".join(points), "h0"] if points else [])

    def dots(self, kind: str, xs: ArrayLike, ys: ArrayLike, pitch: int = 2) -> None:
        """Dots snap to a grid, and those that touch in a column become one stroke."""
        taken = np.zeros((self._width // pitch, int(self.bottom) // pitch + 3), np.int8)
        columns, rows = (np.rint(at / pitch).astype(np.int16) for at in (self.x(xs), self.y(ys)))
        taken[columns, rows] = 1
        edges = np.diff(taken, prepend=0)
        runs = zip(*np.nonzero(edges == 1), np.nonzero(edges == -1)[1], strict=True)
        self.path(
            f"dots.{kind}", [f"M{x * pitch} {y * pitch}v{(e - y - 1) * pitch}" for x, y, e in runs]
        )

    def svg(self, description: str) -> Markup:
        marks, self.marks = self.marks, []
        across = short(self.right - self.left)
        self.path("grid", [f"M{self.left} {short(y)}h{across}" for y in self._places(self._y)])
        for y, (_, label) in zip(self._places(self._y), self._y.ticks, strict=True):
            self.text("end", label, self.left - 7, y + 4)
        ticks = [f"M{short(x)} {short(self.bottom)}v4" for x in self._places(self._x)]
        self.path("axis", [f"M{self.left} {short(self.bottom)}h{across}", *ticks])
        for x, (_, label) in zip(self._places(self._x), self._x.ticks, strict=True):
            self.text("middle", label, x, self.bottom + 17)
        self.text("middle", self._x.title, (self.left + self.right) / 2, self.bottom + 35)
        turn = f"translate({self.left - 49} {short((self.top + self.bottom) / 2)})rotate(-90)"
        title = tag("text.middle", self._y.title, transform=turn)
        box = f"0 0 {self._width} {short(self.bottom + _BOTTOM)}"
        kind = "svg.wide" if self._width == WIDE else "svg"
        drawn = tag(
            kind, title, *self.marks, *marks, viewBox=box, role="img", aria_label=description
        )
        return tag("div.scroll", drawn)

    def _places(self, axis: Axis) -> Floats:
        return (self.x if axis is self._x else self.y)([at for at, _ in axis.ticks])
