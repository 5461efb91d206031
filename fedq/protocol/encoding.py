"""Fixed-point encoding of updates.

A group's sum is the sample-weighted mean of its members' values. Each tensor has a public
range, and a member may use only its own weight's share of the ring, so the sum cannot wrap.

A masked flag reports a tensor that does not fit. It is never clipped, since values at ± each
member's share can be told apart in the sum. At 32 bits the group will expire, so the member
sends noise for it; at 16 and 8 it is scaled down whole. Another flag says that a statistic was
left as it was, so that a frozen one stays exact. Statistics and flags are always 32 bits wide.

Every step is an exactly rounded operation, so a stored update gives the same words on any
machine: the same masks never cover different data.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import msgspec
import numpy as np
from blake3 import blake3

from fedq.protocol.identity import digest
from fedq.protocol.layout import Layout, pieces
from fedq.protocol.masks import Fill, Frame
from fedq.protocol.node import Array

DITHER_PERIOD = 1 << 16
# A tensor's flag word sums to: members that overflowed, plus this times those that left it alone.
UNCHANGED = 1 << 8


class Values(NamedTuple):
    """An update before it is weighted and encoded."""

    flat: Array
    peaks: Sequence[float]
    unchanged: Collection[int] = ()


@cache
def _dither() -> Array:
    """Every multiple of 2^-16 in (-1/2, 1/2), well mixed. From a random start each is uniform."""
    steps = np.arange(2 * DITHER_PERIOD) * 40503 % DITHER_PERIOD
    return ((steps + 0.5) / DITHER_PERIOD - 0.5).astype(np.float32)


@dataclass(frozen=True)
class Grid:
    """The integers on which one group's updates are summed."""

    layout: Layout
    bits: int
    ranges: Sequence[float]
    members: int

    @cached_property
    def frame(self) -> Frame:
        statistics = self.layout.size - self.layout.parameters
        return Frame((self.bits, self.layout.parameters), (32, statistics), (32, len(self.ranges)))

    @cached_property
    def widths(self) -> list[int]:
        return [32 if tensor.statistic else self.bits for tensor in self.layout.tensors]

    @cached_property
    def limits(self) -> list[int]:
        # Room for each member to round up, and at 32 bits for float32's own rounding.
        return [2 ** (w - 1) - (1 << 16 if w == 32 else 1 + self.members) for w in self.widths]

    @cached_property
    def units(self) -> list[float]:
        """What one step of the sum is worth, by tensor."""
        return [span / limit for span, limit in zip(self.ranges, self.limits, strict=True)]


class Rounding(msgspec.Struct, frozen=True):
    """How one member's values become words. It holds no key, so it may outlive the update's."""

    # By tensor: words for each unit of a value, and what a word is worth before weighting.
    factors: list[float]
    worths: list[float]
    dither_start: int

    def words(self, flat: Array, tensor: int, span: slice, scratch: Array) -> Array:
        scaled = scratch[: span.stop - span.start]
        np.multiply(flat[span], self.factors[tensor], out=scaled)
        at = (span.start + self.dither_start) % DITHER_PERIOD
        scaled += _dither()[at : at + scaled.size]
        np.rint(scaled, out=scaled)
        return scaled

    def sent(self, layout: Layout, flat: Array) -> Iterator[tuple[slice, Array, float]]:
        """The parameters as they were really sent: (where, words, what a word is worth)."""
        scratch = _scratch(layout)
        for tensor, whole in enumerate(layout.spans):
            if not layout.tensors[tensor].statistic:
                for span in pieces(whole, DITHER_PERIOD):
                    yield span, self.words(flat, tensor, span, scratch), self.worths[tensor]


def _scratch(layout: Layout) -> Array:
    return np.empty(min(layout.size, DITHER_PERIOD), layout.dtype)


class Encoder:
    """One member's plain words. `secret` is the update's own, and fixes all that is random here."""

    def __init__(
        self, grid: Grid, values: Values, weight: float, staleness_weight: float, secret: bytes
    ) -> None:
        self._grid, self._values, layout = grid, values, grid.layout
        self._noise = blake3(key=digest("void", key=secret))
        self._stops = [span.stop for span in layout.spans]
        factors, self._overflowed = [], []
        for number, (tensor, peak) in enumerate(zip(layout.tensors, values.peaks, strict=True)):
            scale, span = 1.0 if tensor.statistic else staleness_weight, grid.ranges[number]
            self._overflowed.append(peak * scale > span)
            scale = span / peak if self._overflowed[-1] else scale
            factors.append(weight * scale / grid.units[number])
        dither_start = int.from_bytes(digest("dither", key=secret)[:2], "little")
        self.rounding = Rounding(factors, [unit / weight for unit in grid.units], dither_start)
        self._scratch = _scratch(layout)

    @property
    def fills(self) -> list[Fill]:
        def flags(index: int, words: Array) -> None:
            every = np.array(self._overflowed, words.dtype)
            every[list(self._values.unchanged)] += UNCHANGED
            words[:] = every[index : index + words.size]

        statistics = self._grid.layout.parameters
        return [self._fill, lambda index, words: self._fill(statistics + index, words), flags]

    def _fill(self, index: int, words: Array) -> None:
        for tensor, span in self._pieces(index, index + words.size):
            part = words[span.start - index : span.stop - index]
            if self._overflowed[tensor] and self._grid.widths[tensor] == 32:
                part[:] = np.frombuffer(self._noise.digest(part.nbytes, seek=4 * span.start), "<i4")
            else:
                part[:] = self.rounding.words(self._values.flat, tensor, span, self._scratch)

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        tensor = bisect_right(self._stops, start)
        while start < stop:
            end = min(stop, self._stops[tensor])
            for span in pieces(slice(start, end), DITHER_PERIOD):
                yield tensor, span
            start, tensor = end, tensor + 1
