"""Shows a site how its summary statistics will be read. Nothing leaves."""

from pathlib import Path

import numpy as np
import polars as pl

from fedq.errors import FedqError
from fedq.gwas.results import inflation
from fedq.gwas.screening import Screened, screen, write_dropped
from fedq.gwas.settings import MetaTask
from fedq.gwas.sumstats import read_sumstats
from fedq.gwas.variants import Rows

SHOWN_ROWS = 5
SHOWN_COLUMNS = (
    *("name", "chromosome", "position", "effect", "other"),
    *("beta", "standard_error", "frequency", "n", "info"),
)


def describe(path: Path, task: MetaTask, dropped: Path | None = None) -> str:
    """Also lists the rows that would be dropped, in the file `dropped`."""
    file = read_sumstats(path)
    screened = screen(file.table, task, task.match == "rsid")
    if dropped is not None:
        write_dropped(dropped, file.table, screened.faults)
    variants, statistics = screened.variants, screened.statistics
    lines = [f"Format: {file.dialect}", "Columns:"]
    lines += [f"  {role:<20}{heading}" for role, heading in file.headings.items()]
    lines += [f"Rows: {file.table.height:,}", f"Usable variants: {len(variants):,}"]
    for why, count in screened.dropped.items():
        lines.append(f"  dropped as {why}: {count:,}")
    if not len(variants):
        raise FedqError(f"{path} has no usable variant.", "\n".join(lines))
    z = statistics.beta[variants.rows] / statistics.error[variants.rows]
    lines += [
        f"Matched by: {'rsID' if variants.by_name else 'position'} and alleles",
        f"Inflation (lambda): {inflation(z) * statistics.correction:.3f}",
        *(f"Note: {note}" for note in _notes(file.table, screened, task)),
        "First variants, as read:",
        _first_rows(file.table, variants.rows),
    ]
    return "\n".join(lines)


def _notes(table: pl.DataFrame, screened: Screened, task: MetaTask) -> list[str]:
    variants, statistics = screened.variants, screened.statistics
    coded = {*table["effect"].unique(), *table["other"].unique()} <= {"1", "2"}
    notes = {
        "there are no allele frequencies, so rare variants are known only by their standard "
        "errors, and A/T and C/G SNPs are used only if all sites share a strand.": (
            np.isnan(statistics.frequency).all()
        ),
        "there are no sample sizes, so rare variants cannot be held back, and the results will "
        "have no n.": np.isnan(statistics.n).all(),
        "there is no imputation quality, so min_info drops nothing.": (
            task.min_info > 0 and "info" not in table.columns
        ),
        "every allele is 1 or 2, which are read as A and C. If they mean minor and major, "
        "write the letters instead.": coded,
        "every beta is positive. If these are odds ratios, head the column OR.": (
            len(variants) >= 20 and (statistics.beta[variants.rows] > 0).all()
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _first_rows(table: pl.DataFrame, rows: Rows) -> str:
    first = table[np.sort(rows)[:SHOWN_ROWS]].fill_nan(None)
    first = first.select(name for name in SHOWN_COLUMNS if name in table.columns)
    cells = [first.columns, *([_cell(value) for value in row] for row in first.rows())]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    return "NA" if value is None else repr(str(value)[:30])[1:-1]
