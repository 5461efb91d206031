"""The aggregator's half of a GWAS on genotypes."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

from fedq.contract import (
    Findings,
    Outcome,
    Question,
    Statements,
    Study,
    StudyContext,
    Unanswered,
    decode,
)
from fedq.errors import BrokenInvariantError, FedqError
from fedq.gwas.census.catalogue import Asking, Catalogue, MissingSitesError, conduct, reading_lists
from fedq.gwas.meta.study import meta_analysis
from fedq.gwas.regression import steps
from fedq.gwas.regression.analysis import Estimates, Test, analyse
from fedq.gwas.regression.ancestry import directions, find_components
from fedq.gwas.regression.steps import Components, Remarks, Request, Step, Wrapped
from fedq.gwas.results import Slots, write_results
from fedq.gwas.settings import GwasTask
from fedq.gwas.significance import neg_log_10_p, t_neg_log_10_p
from fedq.gwas.variants import Floats

Q = TypeVar("Q")
A = TypeVar("A")
T = TypeVar("T")


def study(context: StudyContext) -> Study:
    if not isinstance(task := context.job.task, GwasTask):
        raise BrokenInvariantError("not a gwas job")
    if task.method == "meta":
        return _meta(context, task)
    return conduct(context, task, partial(_pooled, task))


def _relay(inner: Generator[Q, A, T], ask: Callable[[Q], Asking[A]]) -> Asking[T]:
    """Runs `inner`, putting each of its questions to the sites through `ask`."""
    try:
        question = next(inner)
        while True:
            question = inner.send((yield from ask(question)))
    except StopIteration as stop:
        result: T = stop.value
        return result


class _Sums:
    """Asks the sites of one catalogue for what an analysis needs."""

    def __init__(self, task: GwasTask, catalogue: Catalogue) -> None:
        self._task, self.catalogue = task, catalogue
        with reading_lists():
            self.remarks = {site: decode(body, Remarks) for site, body in catalogue.remarks.items()}
        _check(task, self.remarks)
        self._people = {site: each.people for site, each in self.remarks.items()}
        # A term that varies at only some sites would be summed over too few.
        first, *others = (each.shareable for each in self.remarks.values())
        self.shared = tuple(name for name in first if all(name in each for each in others))
        self.components: Components | None = None
        self.votes = np.zeros(catalogue.tally.size, np.int32)

    def find_ancestry(self) -> Asking["_Sums"]:
        if self._task.pcs:
            search = find_components(self._task, self.catalogue, sum(self._people.values()))
            loadings = yield from _relay(search, self.ask)
            self.components = Components(self.catalogue.census_id, loadings)
        return self

    def ask(self, asked: tuple[str, Step]) -> Asking[Floats]:
        name, step = asked
        census = self.catalogue.census_id if self.catalogue.summed else self.catalogue.census
        request = Request(census, self._people, step, self.shared, self.components)
        scale, terms = steps.scale(name, request), len(self.shared) + self._task.pcs
        shape: tuple[int, ...]
        if name in (steps.START, steps.NULL):
            shape = (terms * (terms + 1) + 2 * (name == steps.START),)
        elif name == steps.ANCESTRY:
            shape = (step.size, directions(self._task) + 1)
        else:
            shape = (step.size, steps.width(name, step.rank))
        size, votes = scale.words * int(np.prod(shape)), step.size * (name == steps.SCAN)
        words = yield from self.catalogue.ask(name, request.encode(), size + votes)
        if votes:
            self.votes[slice(*step.span)] = words[size:]
        return scale.decode(words[:size].reshape(scale.words, *shape))


def _pooled(task: GwasTask, catalogue: Catalogue) -> Asking[Findings]:
    sums = yield from _Sums(task, catalogue).find_ancestry()
    analysis = analyse(task, catalogue.tally.size, len(sums.shared) + task.pcs)
    found = yield from _relay(analysis, sums.ask)

    def write(folder: Path) -> dict[str, Any]:
        warnings, estimate = list(_warnings(task, sums.shared)), partial(_estimate, found)
        summary = write_results(folder, catalogue, sums.votes.astype(np.int64), estimate, warnings)
        counts = np.bincount(found.test, minlength=len(Test))
        tests = {test.name.lower(): int(counts[test]) for test in Test if counts[test]}
        return summary | _facts(sums.remarks) | {"tests": tests, "shared_terms": list(sums.shared)}

    return Findings(write)


def _estimate(found: Estimates, block: Slots) -> pl.DataFrame:
    z, linear = found.beta[block] / found.error[block], np.isfinite(found.freedom)
    columns = {
        "beta": found.beta[block],
        "standard_error": found.error[block],
        "effect_allele_frequency": found.frequency[block],
        "neg_log_10_p_value": t_neg_log_10_p(z, found.freedom) if linear else neg_log_10_p(z),
        "n": found.called[block],
        "test": pl.Series([test.name.lower() for test in Test]).gather(found.test[block]),
    }
    return pl.DataFrame(columns)


def _meta(context: StudyContext, task: GwasTask) -> Asking[Findings]:
    """Passes on a meta-analysis's questions, with the ancestry components that sites need."""
    components, sites, missing = None, None, {}
    if task.pcs:
        sums = yield from conduct(context, task, lambda each: _Sums(task, each).find_ancestry())
        components, sites, missing = sums.components, sums.catalogue.sites, sums.catalogue.missing
        del sums
    remarks: dict[str, Remarks] = {}

    def ask(question: Question) -> Asking[Outcome]:
        nonlocal remarks
        payload = Wrapped(memoryview(question.payload), components).encode()
        name, asked = steps.META + question.name, question.sites or sites
        outcome = yield replace(question, name=name, payload=payload, sites=asked)
        if isinstance(outcome, Unanswered) and components:
            raise MissingSitesError(outcome, "the ancestry components include them")
        if not isinstance(outcome, Statements):
            return outcome
        with reading_lists():
            lists = {site: decode(body, Wrapped) for site, body in outcome.by_site.items()}
        remarks = {site: each.remarks for site, each in lists.items() if each.remarks}
        _check(task, remarks)
        return Statements({site: bytes(each.inner) for site, each in lists.items()})

    findings = yield from _relay(meta_analysis(context, task), ask)

    def write(folder: Path) -> dict[str, Any]:
        summary = findings.write(folder)
        summary["missing_sites"] |= missing
        summary["warnings"] += [f"The results leave out {s} ({why})." for s, why in missing.items()]
        return summary | _facts({site: remarks[site] for site in summary["sites"]})

    return Findings(write)


def _check(task: GwasTask, remarks: Mapping[str, Remarks]) -> None:
    present = {name for each in remarks.values() for name in each.site_covariates}
    if absent := [name for name in task.site_covariates if name not in present]:
        raise FedqError(f"task.site_covariates: no site has a column `{absent[0]}`.")
    if task.case is not None and len({each.coding for each in remarks.values()}) > 1:
        codings = "; ".join(f"{site} {each.coding!r}" for site, each in remarks.items())
        raise FedqError(
            f"The sites code controls and cases differently ({codings}), so task.case may name "
            "the controls at some.",
            "Remove task.case if each site uses 0/1 or 1/2. Otherwise use one coding everywhere.",
        )


def _warnings(task: GwasTask, shared: tuple[str, ...]) -> Iterator[str]:
    for name in task.covariates:
        if not any(term == name or term.startswith(f"{name}=") for term in shared):
            yield (
                f"Each site fitted `{name}` for itself, because at some site it varies among too "
                "few people, or is coded another way."
            )


def _facts(remarks: Mapping[str, Remarks]) -> dict[str, Any]:
    return {
        "people": {site: each.people for site, each in remarks.items()},
        "dropped_at_sites": {site: each.dropped for site, each in remarks.items()},
    }
