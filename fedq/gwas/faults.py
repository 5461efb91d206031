"""Why a site drops a row, and the list of dropped rows that it keeps for its operator."""

from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

# An entry for each row of a table.
Faults = NDArray[np.uint8]


class Fault(IntEnum):
    """Why a row stays at its site. Users see its name in lower case. A sound row has 0."""

    BAD_CHROMOSOME = 1
    BAD_POSITION = 2
    NO_RSID = 3
    BAD_ALLELES = 4
    DUPLICATE = 5
    CONFLICTING_DUPLICATE = 6
    NOT_ADDITIVE = 7
    FAILED_TEST = 8
    BAD_EFFECT = 9
    BAD_STANDARD_ERROR = 10
    BAD_FREQUENCY = 11
    BAD_SAMPLE_SIZE = 12
    WRONG_FIELD_COUNT = 13
    LOW_MAF = 14
    LOW_INFO = 15
    FEW_CARRIERS = 16
    # Only genotypes have these.
    MANY_MISSING = 17
    HARDY_WEINBERG = 18
    # Only summary statistics have this.
    RARE_WITHOUT_N = 19


def blame(faults: Faults, wrong: NDArray[np.bool_], fault: Fault) -> None:
    """Gives `fault` to the `wrong` rows that have none yet."""
    rows = np.flatnonzero(wrong)
    faults[rows[faults[rows] == 0]] = fault


def count_faults(faults: Faults) -> dict[str, int]:
    counts = np.bincount(faults[faults > 0])
    return {Fault(at).name.lower(): int(counts[at]) for at in np.flatnonzero(counts).tolist()}


def in_words(counts: Mapping[str, int]) -> str:
    """Counts by reason, for a message."""
    return ", ".join(f"{count:,} {why}" for why, count in counts.items() if count)


def write_dropped(path: Path, labels: pl.DataFrame, faults: Faults) -> None:
    """Writes each dropped row's `labels` and reason."""
    rows = np.flatnonzero(faults)
    reasons = pl.Series("reason", [fault.name.lower() for fault in Fault]).gather(faults[rows] - 1)
    columns = [each if each.dtype.is_integer() else as_text(each) for each in labels[rows]]
    pl.DataFrame([*columns, reasons]).write_csv(path, separator="\t", null_value="NA")


def as_text(column: pl.Series) -> pl.Series:
    """Keeps a spreadsheet from running a name as a formula."""
    column = column.cast(pl.String)
    # The signs sort before the letters, and a minimum is far quicker than a search.
    return column.str.replace(r"^[=+@-]", "'$0") if str(column.min()) < "A" else column
