"""What a meta-analysis sums, and where each column stands among the words.

With w = 1/SE², the first sum holds Σw, Σwβ, Σwβ² (for Q) and Σw² (for τ²), then the frequency
and the sample size. The second, for random effects, holds Σw and Σwβ with w = 1/(SE² + τ²).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from fedq.gwas.census.lists import FREQUENCY
from fedq.gwas.census.tally import Tally
from fedq.gwas.fixed_point import Scale
from fedq.gwas.variants import Floats, Mask, Rows
from fedq.gwas.wire import Message

FIXED, RANDOM = "fixed effects", "random effects"
# The mark on variants that have a sample size.
SIZED = "n"

# Each holder has two unknowns, β and SE, and there must be more of those than sums.
Q_HOLDERS, RANDOM_HOLDERS = 3, 5
# The least that is kept of the smallest weight, and of β as a multiple of the largest SE.
PRECISION_BITS = 38
MAX_ERROR_BITS, MAX_Z_BITS, MAX_SAMPLES = 64, 40, 10**9


class Span(Message, frozen=True):
    """Powers of two that bound the numbers. The widest of the sites' spans sets the scales."""

    least_error: Annotated[int, Meta(ge=-MAX_ERROR_BITS, le=MAX_ERROR_BITS)]
    most_error: Annotated[int, Meta(ge=-MAX_ERROR_BITS, le=MAX_ERROR_BITS + 2 * MAX_Z_BITS)]
    most_z: Annotated[int, Meta(ge=0, le=MAX_Z_BITS)]
    most_n: Annotated[int, Meta(ge=0, le=32)]

    def __post_init__(self) -> None:
        if self.least_error > self.most_error:
            raise ValueError("the span is empty")


class Remarks(Message, frozen=True):
    span: Span
    # Equal at sites that have the same statistics. Empty if there are too few to hide in it.
    fingerprint: bytes


class Request(Message, frozen=True):
    """The payload of either sum."""

    census: memoryview
    span: Span
    # For random effects: τ² for each slot, as float64. Those at zero are not summed again.
    between: memoryview = memoryview(b"")


@dataclass(frozen=True)
class Column:
    scale: Scale
    rows: slice


class Layout:
    """A sum is a matrix: a row for each word, a column for each variant."""

    def __init__(self, question: str, span: Span, sites: int, random_effects: bool) -> None:
        least, most, z = span.least_error, span.most_error, span.most_z
        bounds = {"weight": (-2 * least, -2 * most), "effect": (z - least, -most)}
        if question == FIXED:
            if sites >= Q_HOLDERS:
                bounds["chi2"] = 2 * z, 0
            if random_effects and sites >= RANDOM_HOLDERS:
                bounds["weight2"] = -4 * least, -4 * most
            bounds["frequency"] = span.most_n, span.most_n
        self.columns: dict[str, Column] = {}
        self.span, self.words = span, 0
        for name, (top, smallest) in bounds.items():
            scale = Scale.spanning(top, smallest - PRECISION_BITS, sites)
            self.columns[name] = Column(scale, slice(self.words, self.words + scale.words))
            self.words += scale.words
        # The last word holds the sample size above the votes.
        self.words += question == FIXED

    def put(self, words: NDArray[np.int64], values: Mapping[str, Floats]) -> None:
        for name, column in self.columns.items():
            words[column.rows] = column.scale.encode(values[name])


class Sums:
    def __init__(self, layout: Layout, words: NDArray[np.int64]) -> None:
        self._columns, self.words = layout.columns, words.reshape(layout.words, -1)

    def get(self, name: str, slots: slice | Rows) -> Floats:
        """NaN for a column that was not summed."""
        if (column := self._columns.get(name)) is None:
            return np.full(self.words[0, slots].size, np.nan)
        return column.scale.decode(self.words[column.rows, slots])


@dataclass(frozen=True)
class Allowed:
    """For each slot, the columns that have enough holders to be summed."""

    holders: NDArray[np.uint8]
    q: Mask
    random: Mask
    # Only where every holder has one: a part of the sample size would pass for the whole.
    n: Mask
    frequency_holders: NDArray[np.uint8]
    frequency: Mask
    # By sample size. A sum of some holders' weights could be subtracted from that of all.
    frequency_weighted: Mask

    @classmethod
    def of(cls, tally: Tally, min_size: int) -> "Allowed":
        holders, given = tally.count(), tally.count(FREQUENCY)
        sized = tally.count(SIZED) == holders
        q, random = holders >= Q_HOLDERS, holders >= RANDOM_HOLDERS
        return cls(holders, q, random, sized, given, given >= min_size, sized & (given == holders))
