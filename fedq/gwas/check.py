"""Shows a site how its data will be read, and lists dropped rows in a file. Nothing leaves."""

from pathlib import Path

import numpy as np
import polars as pl

from fedq.errors import FedqError
from fedq.gwas.faults import write_dropped
from fedq.gwas.genotypes.sets import open_genotypes
from fedq.gwas.meta.screening import Screened, screen
from fedq.gwas.regression.quality import measure, usable
from fedq.gwas.samples.cohort import Cohort, read_cohort
from fedq.gwas.settings import GwasTask, MetaTask
from fedq.gwas.significance import inflation
from fedq.gwas.sumstats.carriers import GIVE_N
from fedq.gwas.sumstats.reader import read_sumstats
from fedq.gwas.variants import Variants

SHOWN_ROWS = 5
SHOWN_COLUMNS = (
    *("name", "chromosome", "position", "effect", "other"),
    *("beta", "standard_error", "frequency", "n", "info"),
)


def describe_sumstats(path: Path, task: MetaTask, dropped: Path | None = None) -> str:
    file = read_sumstats(path)
    screened = screen(file.table, file.floors, task, task.match == "rsid")
    if dropped is not None:
        write_dropped(dropped, file.table.select("line", variant="name"), screened.faults)
    variants, statistics = screened.variants, screened.statistics
    lines = [f"Format: {file.dialect}", "Columns:"]
    lines += [f"  {role:<20}{heading}" for role, heading in file.headings.items()]
    _add_counts(lines, path, file.table, variants, screened.dropped)
    z = statistics.beta[variants.rows] / statistics.error[variants.rows]
    lines.append(f"Inflation (lambda): {inflation(z) * statistics.correction:.3f}")
    lines += [f"Note: {note}" for note in _notes(file.table, screened, task)]
    return "\n".join([*lines, *_first_rows(file.table, variants)])


def _notes(table: pl.DataFrame, screened: Screened, task: MetaTask) -> list[str]:
    statistics = screened.statistics
    coded = {*table["effect"].unique(), *table["other"].unique()} <= {"1", "2"}
    notes = {
        "there are no allele frequencies, so rare variants are known only by their standard "
        "errors, and A/T and C/G SNPs are used only if all sites share a strand.": (
            np.isnan(statistics.frequency).all()
        ),
        "there are no sample sizes, so the results will have no n.": np.isnan(statistics.n).all(),
        f"some variants have no sample size, and may be too rare to leave. {GIVE_N}": (
            "rare_without_n" in screened.dropped
        ),
        "there is no imputation quality, so min_info drops nothing.": (
            task.min_info > 0 and "info" not in table.columns
        ),
        "every allele is 1 or 2, which are read as A and C. If they mean minor and major, "
        "write the letters instead.": coded,
    }
    return [note for note, applies in notes.items() if applies]


def describe_genotypes(path: Path, task: GwasTask, dropped: Path | None = None) -> str:
    genotypes = open_genotypes(path)
    cohort, table = read_cohort(genotypes, task), genotypes.variants()
    quality = measure(genotypes, cohort, task)
    found = usable(table, quality, task.match == "rsid", dropped)
    lines = [
        f"Genotypes: {genotypes.path.name}, {genotypes.people.height:,} people",
        f"People analysed: {cohort.size:,}",
        *(f"  left out as {why}: {count:,}" for why, count in cohort.left_out.items()),
        _trait(cohort, task),
        *_terms(cohort, task),
    ]
    _add_counts(lines, genotypes.path, table, found.variants, found.dropped)
    if found.haploid.any():
        lines.append(f"Men on X: coded {task.male_x}")
    table = table.with_columns(frequency=quality.means / 2, n=quality.called)
    return "\n".join([*lines, *_first_rows(table, found.variants)])


def _trait(cohort: Cohort, task: GwasTask) -> str:
    if cohort.coding is None:
        return f"Trait {task.trait}: mean {cohort.trait.mean():.6g}, SD {cohort.trait.std():.6g}"
    cases, (control, case) = int(cohort.trait.sum()), cohort.coding
    return (
        f"Trait {task.trait}: {cases:,} cases (coded {case!r}), "
        f"{cohort.size - cases:,} controls (coded {control!r})"
    )


def _terms(cohort: Cohort, task: GwasTask) -> list[str]:
    lines = ["Covariates:"] if cohort.terms else []
    for name, values in cohort.terms.items():
        shared = task.method == "pooled" and name in cohort.shareable
        use = "offered for a shared coefficient" if shared else "fitted at this site"
        lines.append(f"  {_cell(name)}: mean {values.mean():.6g}, {use}")
    return lines


def _add_counts(
    lines: list[str], path: Path, table: pl.DataFrame, variants: Variants, dropped: dict[str, int]
) -> None:
    lines.append(f"Usable variants: {len(variants):,} of {table.height:,}")
    lines += [f"  dropped as {why}: {count:,}" for why, count in dropped.items()]
    if not len(variants):
        raise FedqError(f"{path} has no usable variant.", "\n".join(lines))
    lines.append(f"Matched by: {'rsID' if variants.by_name else 'position'} and alleles")


def _first_rows(table: pl.DataFrame, variants: Variants) -> list[str]:
    first = table[np.sort(variants.rows)[:SHOWN_ROWS]].fill_nan(None)
    first = first.select(name for name in SHOWN_COLUMNS if name in table.columns)
    cells = [first.columns, *([_cell(value) for value in row] for row in first.rows())]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rows = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return ["First variants, as read:", *rows]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    return "NA" if value is None else repr(str(value)[:60])[1:-1]
