"""Copies of a variant's minor allele, 2 × N × MAF, in files that may lack N or MAF."""

from dataclasses import dataclass

import numpy as np

from fedq.gwas.sumstats.dialects import Dialect
from fedq.gwas.variants import Floats, Mask

# With fewer, the top hundredth could be a single odd row.
MANY_VARIANTS = 200
GIVE_N = "To have their carriers counted, put a line such as n = 12000 in FILE.columns.toml."


@dataclass(frozen=True)
class Floors:
    """The least that is taken for granted of a study that does not give its N."""

    # Three copies then take a MAF of 1%.
    people: int = 125
    # Of the trait. A variant has at least this many copies over its SE².
    variance: float = 0.01

    @classmethod
    def of(cls, dialect: Dialect) -> "Floors":
        # FinnGen's format is that of one biobank. Log odds have a variance of 1 / p(1 - p).
        return cls(
            50_000 if dialect.name == "FinnGen" else cls.people,
            4 if "odds_ratio" in dialect.columns else cls.variance,
        )


def minor_copies(maf: Floats, n: Floats, error: Floats, sound: Mask, floors: Floors) -> Floats:
    """Estimated where `maf` is NaN, and a lower bound where `n` is."""
    if (unknown := np.isnan(maf)).any():
        maf = np.where(unknown, _implied_maf(n, error, sound), maf)
    copies = 2 * maf
    copies *= n
    rows = np.flatnonzero(np.isnan(copies) & sound)
    copies[rows] = np.fmax(2 * floors.people * maf[rows], floors.variance / error[rows] ** 2)
    return copies


def _implied_maf(n: Floats, error: Floats, sound: Mask) -> Floats:
    """1 / (N SE²) goes with p(1 - p), which is near 1/4 in a file's most informative variants."""
    n = np.where(np.isnan(n), np.fmax.reduce(n, initial=1, where=sound), n)
    with np.errstate(all="ignore"):
        information = 1 / (n * error * error)
    if not (known := information[sound]).size:
        return information
    best = np.quantile(known, 0.99 if known.size >= MANY_VARIANTS else 0.9, method="lower")
    return np.asarray((1 - np.sqrt(1 - (information / best).clip(0, 1))) / 2)
