"""samples.tsv: whom a site analyses, with their trait and covariates in the genotypes' order."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
from blake3 import blake3

from fedq.errors import FedqError
from fedq.gwas.algebra import basis, stack
from fedq.gwas.faults import in_words
from fedq.gwas.genotypes.plink import is_male
from fedq.gwas.genotypes.sets import Genotypes
from fedq.gwas.samples.columns import Covariate, Reader
from fedq.gwas.samples.history import History
from fedq.gwas.samples.ids import find_table, join_by_id
from fedq.gwas.settings import GwasTask
from fedq.gwas.variants import Floats, Mask, Rows
from fedq.tables import Table, name_key, read_table

MIN_PEOPLE = 20
MAX_TERMS = 300
# A person's leverage is their share of a column's sum with the genotypes. At 1 it is their genome.
MAX_LEVERAGE = 0.8


@dataclass(frozen=True)
class Cohort:
    """Arrays follow the genotype file. All but `chosen` have only the chosen people."""

    chosen: Mask = field(repr=False)
    trait: Floats = field(repr=False)
    # By name: `age`, or `batch=B` for a label.
    terms: dict[str, Floats] = field(repr=False)
    # The terms that can enter a sum without singling anyone out.
    shareable: tuple[str, ...]
    # Only where X is coded 0/1.
    male: Mask | None = field(repr=False)
    # The labels of controls and of cases.
    coding: tuple[str, str] | None
    site_covariates: tuple[str, ...]
    left_out: dict[str, int]
    # For each column in use, a hash of its cells for everyone who is genotyped.
    hashes: dict[str, bytes] = field(repr=False)

    @property
    def size(self) -> int:
        return self.trait.size


class _Selection:
    """Who is still in, and how many were left out for each reason."""

    def __init__(self, table: Table, rows: Rows) -> None:
        self._path, self.chosen = table.path, np.ones(rows.size, bool)
        self.left_out = Counter(not_genotyped=table.rows - int((rows >= 0).sum()))
        self.leave_out(rows < 0, "not_in_table")

    def leave_out(self, people: Mask, why: str) -> None:
        self.left_out += Counter({why: int((self.chosen & people).sum())})
        self.chosen &= ~people
        if self.chosen.sum() < MIN_PEOPLE:
            counts = in_words(self.left_out)
            raise FedqError(
                f"{self._path} leaves {self.chosen.sum()} people to analyse, and a site needs "
                f"{MIN_PEOPLE}." + (f" Left out: {counts}." if counts else "")
            )

    def settle(self, covariates: list[Covariate], history: History | None) -> Floats:
        """Leaves out those whom the sums would expose. Returns a basis of the covariates."""
        while True:
            span = _span(_terms(covariates, self.chosen), int(self.chosen.sum()), self._path)
            # Someone who has a term to themselves adds nothing, but would count as a carrier.
            alone = self.chosen.copy()
            alone[self.chosen] = np.vecdot(span, span) > 1 - 1e-8
            if alone.any():
                self.leave_out(alone, "alone_in_a_category")
            elif history is not None and history.is_near(self.chosen):
                self.leave_out(history.next_to_leave(self.chosen), "to_differ_from_an_earlier_job")
            else:
                return span


def read_cohort(
    genotypes: Genotypes,
    task: GwasTask,
    offered: frozenset[str] | None = None,
    history: History | None = None,
) -> Cohort:
    table = read_table(find_table(genotypes.path.parent))
    own = tuple(name for name in task.site_covariates if name in table)
    allowed = {name_key(name) for name in (table.names if offered is None else offered)}
    used = task.trait, *task.covariates, *own
    for name in used:
        if offered is not None and name_key(name) not in allowed:
            raise FedqError(
                f"The job uses the column `{name}`, which this site's policy does not offer.",
                "Offer the column, or have the coordinator leave it out.",
            )
    rows = join_by_id(genotypes, table)
    reader, selection = Reader(table, task, rows), _Selection(table, rows)
    trait, coding = reader.trait()
    selection.leave_out(np.isnan(trait), "missing_trait")
    covariates = [reader.covariate(name) for name in (*task.covariates, *own)]
    for covariate in covariates:
        if np.isnan(covariate.values).all():
            raise FedqError(
                f"{table.path}: `{covariate.name}` is empty for everyone who is genotyped.",
                "Fill it in. If it is a site covariate, you can remove the column instead.",
            )
        selection.leave_out(np.isnan(covariate.values), "missing_covariate")
    span, chosen = selection.settle(covariates, history), selection.chosen

    terms, common = _terms(covariates, chosen), _terms(covariates[: len(task.covariates)], chosen)
    shareable = _shareable(trait[chosen], terms, list(common), task, table, rows[chosen])
    male = None
    if task.male_x == "0/1":
        male = _males(genotypes, table if "sex" in allowed else None, rows, chosen, span)
    hashes = {name_key(name): _hash_cells(table, name, rows) for name in used}
    left_out = selection.left_out
    return Cohort(chosen, trait[chosen], terms, shareable, male, coding, own, left_out, hashes)


def _hash_cells(table: Table, name: str, rows: Rows) -> bytes:
    cells = [*table.text(name), None]  # Row -1 is nobody's.
    return blake3(msgspec.msgpack.encode([cells[row] for row in rows.tolist()])).digest()


def _terms(covariates: list[Covariate], chosen: Mask) -> dict[str, Floats]:
    return {name: values for each in covariates for name, values in each.terms(chosen).items()}


def _span(terms: dict[str, Floats], people: int, path: Path) -> Floats:
    if len(terms) > min(MAX_TERMS, people // 2):
        raise FedqError(
            f"{path}: the covariates make {len(terms)} terms for {people:,} people. The limit is "
            f"{MAX_TERMS}, and one for every two people.",
            "Use fewer covariates, or merge labels.",
        )
    return basis(stack(terms.values(), people))


def _shareable(
    trait: Floats,
    terms: dict[str, Floats],
    common: list[str],
    task: GwasTask,
    table: Table,
    rows: Rows,
) -> tuple[str, ...]:
    if _apart(trait) < task.min_carriers:
        what = "cases and as many controls" if task.model == "logistic" else "people who differ"
        raise FedqError(f"{table.path}: `{task.trait}` needs {task.min_carriers} {what} in it.")
    common = [name for name in common if _apart(terms[name]) >= task.min_carriers]
    own = [values for name, values in terms.items() if name not in common]
    span = basis(stack(own, trait.size))
    kept_here, leverage, shareable = span.shape[1], np.zeros(trait.size), []
    for name, values in {"": trait, **{name: terms[name] for name in common}}.items():
        rest = (values - values.mean()) / (values.std() * values.size**0.5)
        rest -= span[:, :kept_here] @ (rest @ span[:, :kept_here])
        varies = rest @ rest > 1e-10
        rest -= span @ (rest @ span)
        if is_new := rest @ rest > 1e-10:
            rest /= np.linalg.norm(rest)
        if varies and (leverage + rest**2).max() <= MAX_LEVERAGE:
            shareable.append(name)
            if is_new:
                span, leverage = np.column_stack([span, rest]), leverage + rest**2
        elif not name and not varies:
            raise FedqError(f"{table.path}: the covariates explain all of `{task.trait}`.")
        elif not name:
            outlier = np.arange(table.rows) == rows[np.abs(rest).argmax()]
            raise FedqError(
                f"{table.where(task.trait, outlier)}: the value is so far from the others that "
                "the results would show this person's genotypes.",
                "Correct it, transform the trait, or name the code for missing in task.missing.",
            )
    return tuple(shareable[1:])


def _apart(values: Floats) -> int:
    """How many people differ from the commonest value."""
    return values.size - int(np.unique(values, return_counts=True)[1].max())


def _males(
    genotypes: Genotypes, table: Table | None, rows: Rows, chosen: Mask, span: Floats
) -> Mask:
    male = genotypes.people["male"]
    if table is not None and "sex" in table:
        stated = pl.DataFrame({"sex": table.text("sex")}, {"sex": pl.String})[rows.clip(0)]
        male = male.fill_null(stated.select(is_male(pl.col("sex"))).to_series())
    if unknown := (male := male.filter(chosen)).null_count():
        raise FedqError(
            f'task.male_x is "0/1", but {unknown:,} people in {genotypes.path.name} have no sex.',
            "Give it in the .fam or .psam file, or in a column `sex` of M and F, or 1 and 2.",
        )
    values = male.to_numpy().astype(np.float64)
    if not np.allclose(span @ (values @ span), values, atol=1e-6):
        raise FedqError(
            'task.male_x is "0/1", so X would seem to explain any difference between the sexes.',
            "Add sex to task.covariates, and check that it agrees with the .fam or .psam file.",
        )
    return values.astype(bool)
