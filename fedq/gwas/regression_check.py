"""Shows a site how its genotypes and samples.tsv will be read. Nothing leaves."""

from pathlib import Path

import numpy as np

from fedq.errors import FedqError
from fedq.gwas.genotypes import open_genotypes
from fedq.gwas.genotypes_quality import Quality, measure, usable, variant_table
from fedq.gwas.samples import Cohort, read_cohort
from fedq.gwas.settings import GwasTask

SHOWN_VARIANTS = 5


def describe(path: Path, task: GwasTask, dropped: Path | None = None) -> str:
    """Also lists the variants that would be dropped, in the file `dropped`."""
    genotypes = open_genotypes(path)
    cohort, table = read_cohort(genotypes, task), variant_table(genotypes)
    quality = measure(genotypes, cohort, task)
    found = usable(table, quality, task.match == "rsid", dropped)
    lines = [
        f"Genotypes: {genotypes.path.name}, {genotypes.people.height:,} people",
        f"People analysed: {cohort.size:,}",
        *(f"  left out as {why}: {count:,}" for why, count in cohort.left_out.items()),
        _trait(cohort, task),
        *_terms(cohort, task),
        f"Usable variants: {len(found.variants):,} of {genotypes.count:,}",
        *(f"  dropped as {why}: {count:,}" for why, count in found.dropped.items()),
    ]
    if not len(found.variants):
        raise FedqError(f"{genotypes.path} has no usable variant.", "\n".join(lines))
    if found.haploid.any():
        lines.append(f"Men on X: coded {task.male_x}")
    lines.append("First variants, as read:")
    for row in np.sort(found.variants.rows)[:SHOWN_VARIANTS].tolist():
        lines.append(_variant(table.row(row, named=True), quality, row))
    return "\n".join(lines)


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
        lines.append(f"  {repr(name)[1:-1]}: mean {values.mean():.6g}, {use}")
    return lines


def _variant(cells: dict[str, object], quality: Quality, row: int) -> str:
    name, chromosome, effect, other = (
        repr(str(cells[column])[:30])[1:-1] for column in ("name", "chromosome", "effect", "other")
    )
    return (
        f"  {name} at {chromosome}:{cells['position']}, {effect} against {other}, "
        f"frequency {quality.means[row] / 2:.4f}, {quality.called[row]:,} calls"
    )
