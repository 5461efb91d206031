"""What a study may ask about a site's columns, and how the site answers.

In a noised answer each patient adds a vector of length at most 1 to each probe. The probes are
then scaled by their weights to a total length of 1, whatever the question says.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import msgspec
import numpy as np
from msgspec import Meta

from fedq.tasks import summaries_exact as exact
from fedq.tasks.collinear import MAX_STRETCHED_COLUMNS
from fedq.tasks.levels import BUCKETS, bucket, spelling
from fedq.tasks.network import Floats, weighted_counts
from fedq.tasks.schema import NOISED_REACH, Column
from fedq.tasks.settings import MAX_FEATURES, MAX_LEVELS

if TYPE_CHECKING:
    from fedq.tables import Table

EXACT, NOISED = "exact summaries", "noised summaries"
FIXED_POINT = 1 << 16

# A survey's bins are a factor of four wide, on both sides of zero.
POWERS = np.arange(-500, 500)
EDGES = np.ldexp(1.0, 2 * POWERS)
SPELLED_BYTES = 40

_Bound = Annotated[float, Meta(ge=-1e303, le=1e303)]


class Moments(msgspec.Struct, frozen=True, tag=True):
    name: str

    @property
    def size(self) -> int:
        return exact.MOMENT_WORDS

    def count(self, table: "Table") -> exact.Words:
        return exact.moments(table, self.name)


class Levels(msgspec.Struct, frozen=True, tag=True):
    name: str
    cells: Annotated[int, Meta(ge=1, le=96)] = 96

    @property
    def size(self) -> int:
        return exact.level_words(self.cells)

    def count(self, table: "Table") -> exact.Words:
        return exact.levels(table, self.name, self.cells)


class _Histogram(msgspec.Struct, frozen=True, tag=True):
    name: str
    weight: Annotated[float, Meta(ge=1e-3, le=1e3)]


class Survey(_Histogram, frozen=True):
    """Counts text, zeros, and then positive and negative numbers by magnitude."""

    @property
    def size(self) -> int:
        return 2 + 2 * len(EDGES)

    def count(self, table: "Table", shares: Floats) -> Floats:
        cells = table.cells(self.name)
        numbers = cells.numbers
        bins = 2 + EDGES[:-1].searchsorted(np.abs(numbers)) + len(EDGES) * (numbers < 0)
        bins[numbers == 0], bins[cells.is_text] = 1, 0
        return weighted_counts(bins, shares * (cells.is_text | ~np.isnan(numbers)), self.size)


class Window(_Histogram, frozen=True):
    """Counts numbers at the nearest of `size` even steps from `low` to `high`."""

    low: _Bound
    high: _Bound
    size: Annotated[int, Meta(ge=2, le=1024)]

    def count(self, table: "Table", shares: Floats) -> Floats:
        numbers = table.cells(self.name).numbers
        with np.errstate(all="ignore"):
            places = np.nan_to_num((numbers - self.low) / (self.high - self.low)).clip(0, 1)
        bins = np.rint(places * (self.size - 1)).astype(np.intp)
        return weighted_counts(bins, shares * ~np.isnan(numbers), self.size)


class Buckets(_Histogram, frozen=True):
    """Counts levels by their hashes."""

    @property
    def size(self) -> int:
        return BUCKETS

    def count(self, table: "Table", shares: Floats) -> Floats:
        texts, totals = _level_totals(table, self.name, shares)
        return weighted_counts(
            np.array([bucket(text) for text in texts], np.intp), totals, self.size
        )


class Spelling(_Histogram, frozen=True):
    """For the levels in these buckets, counts each half byte at each place, up to a final zero."""

    buckets: Annotated[tuple[int, ...], Meta(max_length=MAX_LEVELS)]

    @property
    def size(self) -> int:
        return len(self.buckets) * 2 * SPELLED_BYTES * 16

    def count(self, table: "Table", shares: Floats) -> Floats:
        counts = np.zeros((len(self.buckets), 2 * SPELLED_BYTES, 16))
        for text, total in zip(*_level_totals(table, self.name, shares), strict=True):
            if bucket(text) in self.buckets:
                digits = [
                    int(d, 16) for d in (spelling(text).encode()[: SPELLED_BYTES - 1] + b"\0").hex()
                ]
                row = counts[self.buckets.index(bucket(text))]
                row[range(len(digits)), digits] += total / math.sqrt(len(digits))
        return counts.ravel()


class Products(msgspec.Struct, frozen=True, tag=True):
    """Sums the products of standardised amounts and a last column of ones, each with each."""

    columns: Annotated[tuple[Column, ...], Meta(min_length=2, max_length=MAX_STRETCHED_COLUMNS)]

    @property
    def weight(self) -> float:
        """What its columns had between them in the earlier questions."""
        return math.sqrt(len(self.columns))

    @property
    def size(self) -> int:
        return (len(self.columns) + 1) ** 2

    @property
    def unit(self) -> float:
        """Longer rows are shortened to this squared length, and the sums are in units of it."""
        return 1.5 * len(self.columns) + 1

    def count(self, table: "Table", shares: Floats) -> Floats:
        amounts = [c.standardise(table.cells(c.name).numbers, NOISED_REACH) for c in self.columns]
        rows = np.array([*amounts, np.ones(table.rows)])
        # The length of a row's products is its own squared length.
        rows *= np.sqrt(shares / np.einsum("ij,ij->j", rows, rows).clip(self.unit))
        return (rows @ rows.T).ravel()


def _level_totals(table: "Table", name: str, shares: Floats) -> tuple[list[str], Floats]:
    texts, codes = table.distinct(name)
    return texts, weighted_counts(codes + 1, shares, len(texts) + 1)[1:]


ExactProbe = Moments | Levels
ColumnProbe = Survey | Window | Buckets | Spelling
NoisedProbe = ColumnProbe | Products
ExactProbes = Annotated[list[ExactProbe], Meta(min_length=1, max_length=MAX_FEATURES + 1)]
NoisedProbes = Annotated[list[NoisedProbe], Meta(min_length=1, max_length=MAX_FEATURES + 1)]


def amplitudes(probes: Sequence[NoisedProbe]) -> list[float]:
    length = math.hypot(*(probe.weight for probe in probes))
    return [probe.weight / length for probe in probes]


def histograms(probes: list[NoisedProbe], table: "Table", shares: Floats) -> Floats:
    """One patient moves this by a length of at most 1."""
    parts = zip(probes, amplitudes(probes), strict=True)
    return np.concatenate([amplitude * probe.count(table, shares) for probe, amplitude in parts])
