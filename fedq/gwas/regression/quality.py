"""One pass that counts each variant's calls among a site's people, and the filters on them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import NormalDist

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedq.gwas.faults import Fault, Faults, count_faults, write_dropped
from fedq.gwas.genotypes.progress import Progress
from fedq.gwas.genotypes.sets import Genotypes
from fedq.gwas.samples.cohort import Cohort
from fedq.gwas.settings import GwasTask
from fedq.gwas.variants import (
    ALLELE_BITS,
    POSITION_BITS,
    X_CHROMOSOME,
    Floats,
    Mask,
    Variants,
    blocks,
    identify,
)

_BATCH_VARIANTS = 1 << 16


@dataclass(frozen=True)
class Quality:
    """An entry for each row of the genotype file."""

    # Copies of the effect allele in a person with a call.
    means: Floats
    called: NDArray[np.int32]
    faults: Faults


@dataclass(frozen=True)
class Usable:
    variants: Variants
    # An entry for each row of the genotype file: whether a man has one copy of it.
    haploid: Mask
    dropped: dict[str, int]


def measure(genotypes: Genotypes, cohort: Cohort, task: GwasTask) -> Quality:
    count, progress = genotypes.count, Progress("counting calls", genotypes.count)
    quality = Quality(np.empty(count), np.empty(count, np.int32), np.empty(count, np.uint8))
    # A true association can put cases out of equilibrium.
    healthy = cohort.chosen.copy()
    healthy[cohort.chosen] = (cohort.trait == 0) | (task.model == "linear")
    for batch in blocks(count, _BATCH_VARIANTS):
        rows = np.arange(batch.start, batch.stop)
        counts, controls = [], []
        for block in genotypes.blocks(rows, scale=4):
            counts.append(block.count(cohort.chosen))
            if task.min_hwe_p:
                controls.append(block.count(healthy).calls)
            progress.advance(len(block))
        calls, copies, info = map(np.concatenate, zip(*counts, strict=True))
        quality.called[rows] = called = calls.sum(axis=1)
        quality.means[rows] = means = copies / called.clip(1)
        tests = {
            Fault.MANY_MISSING: cohort.size - called > task.max_missing * cohort.size + 1e-9,
            # Where all but one are heterozygous, that one stands out as a lone carrier does.
            Fault.FEW_CARRIERS: called - calls.max(axis=1) < task.min_carriers,
            Fault.LOW_MAF: np.minimum(means, 2 - means) / 2 < task.min_maf - 1e-12,
            Fault.LOW_INFO: info < task.min_info - 1e-9,
        }
        if controls:
            tests[Fault.HARDY_WEINBERG] = _unbalanced(np.concatenate(controls), task.min_hwe_p)
        quality.faults[rows] = np.select(list(tests.values()), list(map(int, tests)))
    return quality


def usable(table: pl.DataFrame, quality: Quality, by_name: bool, report: Path | None) -> Usable:
    """Lists the other rows in `report`."""
    by_name |= table["position"].null_count() == table.height
    out_of_balance = quality.faults == Fault.HARDY_WEINBERG
    variants, faults = identify(table, by_name, quality.faults * ~out_of_balance)
    places = variants.places if by_name else variants.keys >> ALLELE_BITS
    chromosome = (places >> POSITION_BITS).astype(np.uint8)
    # Only autosomes are expected to be in equilibrium.
    if (failed := out_of_balance[variants.rows] & (chromosome < X_CHROMOSOME)).any():
        faults[variants.rows[failed]] = Fault.HARDY_WEINBERG
        variants, chromosome = variants.select(~failed), chromosome[~failed]
    haploid = np.zeros(table.height, bool)
    if (on_x := variants.rows[chromosome == X_CHROMOSOME]).size:
        spelt = table["chromosome"].gather(on_x).cast(pl.String)
        haploid[on_x] = ~spelt.str.contains("(?i)XY|PAR|25").to_numpy()
    if report is not None:
        write_dropped(report, table["chromosome", "position", "name"], faults)
    return Usable(variants, haploid, count_faults(faults))


def _unbalanced(calls: NDArray[np.int64], least_p: float) -> Mask:
    """Wigginton's exact test, on those variants whose χ² comes anywhere near."""
    none, one, two = calls.T.astype(np.float64)
    spread = ((2 * none + one) * (2 * two + one)).clip(1)
    chi2 = calls.sum(axis=1) * ((4 * none * two - one**2) / spread) ** 2
    near = np.flatnonzero(chi2 >= NormalDist().inv_cdf(least_p / 2) ** 2 / 2 - 2)
    log_factorials = np.log(np.arange(calls.sum(axis=1).max() + 1).clip(1)).cumsum()

    @cache
    def exact(rare: int, heterozygous: int, common: int) -> float:
        copies, people = 2 * rare + heterozygous, rare + heterozygous + common
        ones = np.arange(copies % 2, copies + 1, 2)
        twos = (copies - ones) // 2
        logs = ones * np.log(2) - log_factorials[[ones, twos, people - ones - twos]].sum(axis=0)
        chances = np.exp(logs - logs.max())
        return float(chances[logs <= logs[heterozygous // 2] + 1e-7].sum() / chances.sum())

    failed = np.zeros(len(calls), bool)
    failed[near] = [exact(min(a, c), b, max(a, c)) < least_p for a, b, c in calls[near].tolist()]
    return failed
