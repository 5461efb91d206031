"""From a site's table of results to the variants that it lists. Nothing here leaves the site."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl
from blake3 import blake3

from fedq.errors import FedqError
from fedq.gwas.faults import Fault, Faults, blame, count_faults
from fedq.gwas.meta.sums import MAX_ERROR_BITS, MAX_SAMPLES, MAX_Z_BITS, Remarks, Span
from fedq.gwas.settings import SharedSettings
from fedq.gwas.significance import inflation
from fedq.gwas.sumstats.carriers import Floors, minor_copies
from fedq.gwas.variants import Floats, Mask, Variants, identify

# With fewer variants, a fingerprint could be searched for the statistics behind it.
FINGERPRINT_VARIANTS = 3
FINGERPRINT_BYTES = 4


@dataclass(frozen=True)
class Statistics:
    """An entry for each row of the table, for its effect allele. NaN where unknown."""

    beta: Floats
    error: Floats
    frequency: Floats
    n: Floats
    # What genomic control multiplied the variances by.
    correction: float


@dataclass(frozen=True)
class Screened:
    variants: Variants
    faults: Faults
    statistics: Statistics
    remarks: Remarks

    @property
    def dropped(self) -> dict[str, int]:
        return count_faults(self.faults)


def screen(
    table: pl.DataFrame, floors: Floors, settings: SharedSettings, by_name: bool
) -> Screened:
    """`table` has the columns of `identify`, `beta` and `standard_error`.

    It may have `frequency`, `maf`, `n`, `info` and `fault`. Without positions it is keyed by name.
    """
    beta, error, frequency, n = (
        _floats(table, name) for name in ("beta", "standard_error", "frequency", "n")
    )
    faults = np.zeros(table.height, np.uint8)
    if "fault" in table.columns:
        faults += table["fault"].to_numpy()
    with np.errstate(all="ignore"):
        z = beta / error
    np.abs(z, out=z)
    plausible = (error >= 2.0**-MAX_ERROR_BITS) & (error <= 2.0**MAX_ERROR_BITS)
    blame(faults, ~np.isfinite(beta), Fault.BAD_EFFECT)
    blame(faults, ~plausible, Fault.BAD_STANDARD_ERROR)
    blame(faults, z >= 2.0**MAX_Z_BITS, Fault.BAD_EFFECT)
    blame(faults, (frequency < 0) | (frequency > 1), Fault.BAD_FREQUENCY)
    blame(faults, (n < 1) | (n > MAX_SAMPLES), Fault.BAD_SAMPLE_SIZE)

    # From all sound rows, so that these do not move when a job's filters do.
    z = z[faults == 0] if faults.any() else z
    fingerprint = blake3(z.data.cast("B")).digest(FINGERPRINT_BYTES) if z.size else b""
    correction = 1.0
    if settings.genomic_control in ("sites", "both") and z.size:
        correction = max(inflation(z), 1.0)
        error = np.minimum(error * math.sqrt(correction), 2.0**MAX_ERROR_BITS)
    span = _span(error, z, n, faults == 0)
    remarks = Remarks(span, fingerprint if z.size >= FINGERPRINT_VARIANTS else b"")
    del z

    _filter(table, floors, settings, faults, error)
    by_name |= table["position"].null_count() > table.height / 2
    variants, faults = identify(table, by_name, faults, (beta, error))
    return Screened(variants, faults, Statistics(beta, error, frequency, n, correction), remarks)


def _floats(table: pl.DataFrame, name: str) -> Floats:
    if name not in table.columns:
        return np.broadcast_to(np.nan, table.height)
    values: Floats = table[name].cast(pl.Float64).to_numpy()
    return values


def _filter(
    table: pl.DataFrame, floors: Floors, settings: SharedSettings, faults: Faults, error: Floats
) -> None:
    frequency, n = _floats(table, "frequency"), _floats(table, "n")
    maf = 1 - frequency
    np.minimum(maf, frequency, out=maf)
    if "maf" in table.columns:
        maf = np.fmin(maf, _floats(table, "maf"))
    if settings.min_maf:
        if maf.size and np.isnan(maf).all():
            raise FedqError(
                "The job sets min_maf, and the summary statistics have no allele frequencies.",
                "Add them (in PLINK 2, with `--glm cols=+a1freq`), name their column as "
                "`frequency` in FILE.columns.toml, or take min_maf out of the job.",
            )
        blame(faults, np.isnan(maf), Fault.BAD_FREQUENCY)
        # The margin keeps 1 - 0.9 from falling short of 0.1.
        blame(faults, maf < settings.min_maf - 1e-12, Fault.LOW_MAF)
    if settings.min_info:
        blame(faults, _floats(table, "info") < settings.min_info, Fault.LOW_INFO)
    copies = minor_copies(maf, n, error, faults == 0, floors)
    few = copies < settings.min_carriers - 0.5
    blame(faults, few & np.isnan(n), Fault.RARE_WITHOUT_N)
    blame(faults, few, Fault.FEW_CARRIERS)


def _span(error: Floats, z: Floats, n: Floats, sound: Mask) -> Span:
    """Coarse, since the aggregator reads it: SE to a factor of 4, and |z| only beyond 256."""
    if not z.size:
        return Span(0, 0, 8, 0)
    return Span(
        2 * math.floor(math.log2(error.min(where=sound, initial=np.inf)) / 2),
        2 * math.ceil(math.log2(error.max(where=sound, initial=0)) / 2),
        8 * math.ceil(math.log2(max(z.max() * 1.001, 2)) / 8) if z.max() < 2**32 else MAX_Z_BITS,
        int(n.max(where=sound & (n > 0), initial=0) + 1).bit_length(),
    )
