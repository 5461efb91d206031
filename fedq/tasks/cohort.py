"""A folder's genotypes as a model's inputs, with alleles turned to those that the model counts."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedq.errors import FedqError
from fedq.gwas.genotypes.sets import Genotypes, open_genotypes
from fedq.gwas.samples.ids import TABLES, find_table, join_by_id
from fedq.gwas.variants import Rows, Variants, identify
from fedq.tables import Table, read_table
from fedq.tasks.network import Floats
from fedq.tasks.panel import MAX_VARIANTS, Listing, Panel

MAX_GENOTYPES = 1 << 30  # They are held in memory, at four bytes each.
MIN_CARRIERS = 5
_MOST_ABSENT = 0.1


def read_cohort(folder: Path, cache: Path | None) -> tuple[Table, "Cohort"]:
    """The people who are in both, in the genotypes' order. With no table, everyone."""
    genotypes = open_genotypes(folder, cache)
    everyone = np.arange(genotypes.people.height)
    if not any(file.name.lower() in TABLES for file in folder.iterdir()):
        ids = pl.DataFrame({"IID": genotypes.ids})
        return Table(folder / TABLES[0], ids, everyone + 1), Cohort(genotypes, everyone)
    table = read_table(find_table(folder))
    rows = join_by_id(genotypes, table)
    return table.take(rows[rows >= 0]), Cohort(genotypes, everyone[rows >= 0])


class Cohort:
    def __init__(self, genotypes: Genotypes, people: Rows) -> None:
        self._genotypes, self._people = genotypes, people
        self.ids = [genotypes.ids[person] for person in people]

    @cached_property
    def variants(self) -> Variants:
        return identify(self._genotypes.variants())[0]

    def listing(self, palindromes: bool, private: bool) -> Listing:
        """The list leaves in the clear, like a table's header, so it must single nobody out."""
        variants = self.variants
        variants = variants if palindromes else variants.select(~variants.palindromic)
        self._check_size(len(variants))
        carriers = np.zeros(len(variants))
        for at, copies in self._copies(variants.keys.tolist()):
            carriers[at] = np.minimum((copies > 0.5).sum(axis=1), (copies < 1.5).sum(axis=1))
        # An array or a reference panel has variants that nobody here carries. A call set has
        # few, and a great many that are listed because one person carries them.
        singles, empty = (carriers == 1).mean(), (carriers == 0).mean()
        if singles > max(0.05, 5 * empty):
            if private:
                raise FedqError(
                    f"{self._genotypes.path} seems to list variants because single people carry "
                    "them, and differential privacy would not cover that list.",
                    "Keep only the variants of a public list, with `plink2 --extract`.",
                )
            variants = variants.select(carriers >= MIN_CARRIERS)
        return self._spell(variants)

    def spelling(self, keys: Sequence[int]) -> Listing:
        """Those of `keys` that are here, by this set's own names and letters."""
        places = self._find(keys)
        return self._spell(self.variants.select(places[places >= 0]))

    def copy_totals(self, keys: Sequence[int], shares: Floats) -> Floats:
        """For each variant, Σ(copies − 1) and the number of calls."""
        totals = np.zeros((2, len(keys)))
        for at, copies in self._copies(keys):
            called = ~np.isnan(copies)
            totals[:, at] = np.where(called, copies.clip(0, 2) - 1, 0) @ shares, called @ shares
        return totals

    def encode(self, panel: Panel, out: Floats) -> None:
        """Fill `out`, people × variants, which starts as zeros."""
        absent = int((self._find(panel.keys) < 0).sum())
        if absent > _MOST_ABSENT * len(panel.keys):
            raise FedqError(
                f"{self._genotypes.path} lacks {absent:,} of the model's {len(panel.keys):,} "
                "variants.",
                "Variants are matched by position and alleles. Check the genome build.",
            )
        means, scales = np.array(panel.means)[:, None], panel.scales[:, None]
        for at, copies in self._copies(panel.keys):
            out[:, at] = np.where(np.isnan(copies), 0, (copies - means[at]) / scales[at]).T

    def _check_size(self, variants: int) -> None:
        if not 0 < variants <= MAX_VARIANTS or variants * len(self.ids) > MAX_GENOTYPES:
            raise FedqError(
                f"{self._genotypes.path} has {variants:,} usable variants for {len(self.ids):,} "
                f"people. A model takes 1 to {MAX_VARIANTS:,}, and {MAX_GENOTYPES:,} genotypes.",
                "Variants need positions. To thin them, use `plink2 --extract` on a shared list.",
            )

    def _spell(self, variants: Variants) -> Listing:
        table = self._genotypes.variants()[variants.rows].with_columns(flipped=variants.flipped)
        counted = (
            pl.when("flipped").then(pl.col("other").cast(str)).otherwise(pl.col("effect").cast(str))
        )
        place = pl.format("{}:{}", "chromosome", "position")
        name = pl.col("name").cast(str)
        plain = pl.when(name.str.contains(r"^\w[!-~]{0,999}$")).then(name).otherwise(place)
        names, alleles = table.select(name=plain, allele=counted.str.slice(0, 1000))
        return Listing(tuple(variants.keys.tolist()), tuple(names), tuple(alleles))

    def _find(self, keys: Sequence[int]) -> Rows:
        """Each key's place in `variants`, or -1."""
        wanted = np.array(keys, np.uint64)
        held = np.append(self.variants.keys, np.uint64(2**64 - 1))
        places = held.searchsorted(wanted)
        return np.where(held[places] == wanted, places, -1)

    def _copies(self, keys: Sequence[int]) -> Iterator[tuple[NDArray[np.intp], Floats]]:
        """Blocks of variants × people, each with its variants' places among `keys`."""
        places = self._find(keys)
        present = np.flatnonzero(places >= 0)
        start = 0
        for block in self._genotypes.blocks(self.variants.rows[places[present]]):
            at = present[start : (start := start + len(block))]
            copies = block.dosages()[:, self._people]
            yield at, np.where(self.variants.flipped[places[at], None], 2 - copies, copies)
