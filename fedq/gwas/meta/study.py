"""The aggregator's half of a meta-analysis: inverse-variance estimates from the sites' sums."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from fedq.contract import Findings, Study, StudyContext, decode
from fedq.errors import BrokenInvariantError
from fedq.gwas.census.catalogue import Asking, Catalogue, MissingSitesError, conduct, reading_lists
from fedq.gwas.census.holders import VOTES_BITS
from fedq.gwas.meta.sums import (
    FIXED,
    RANDOM,
    RANDOM_HOLDERS,
    Allowed,
    Layout,
    Remarks,
    Request,
    Span,
    Sums,
)
from fedq.gwas.results import Slots, write_results
from fedq.gwas.settings import MetaTask, SharedSettings
from fedq.gwas.significance import chi2_neg_log_10_p, inflation, neg_log_10_p, p_values
from fedq.gwas.variants import Floats, Rows, blocks


def study(context: StudyContext) -> Study:
    if not isinstance(context.job.task, MetaTask):
        raise BrokenInvariantError("not a gwas-meta job")
    return meta_analysis(context, context.job.task)


def meta_analysis(context: StudyContext, settings: SharedSettings) -> Asking[Findings]:
    """The whole study, for sites that answer as `MetaSite` does."""
    return conduct(context, settings, partial(_analyse, settings, context.job.groups.min_size))


def _analyse(settings: SharedSettings, min_size: int, catalogue: Catalogue) -> Asking[Findings]:
    analysis = _Analysis(settings, catalogue, Allowed.of(catalogue.tally, min_size))
    yield from analysis.gather()
    return Findings(analysis.write)


class _Analysis:
    def __init__(self, settings: SharedSettings, catalogue: Catalogue, allowed: Allowed) -> None:
        self._settings, self._catalogue, self._allowed = settings, catalogue, allowed
        with reading_lists():
            remarks = {site: decode(body, Remarks) for site, body in catalogue.remarks.items()}
        least, *most = zip(
            *(msgspec.structs.astuple(r.span) for r in remarks.values()), strict=True
        )
        self._span = Span(min(least), *map(max, most))
        self._twins = _twins(remarks)
        self._warnings = [
            f"{' and '.join(sites)} gave the same statistics, so one cohort counts more than once "
            "and the standard errors are too small."
            for sites in self._twins
        ]
        self._random: tuple[Rows, Sums] | None = None

    def gather(self) -> Asking[None]:
        self._fixed = yield from self._sum(FIXED, self._span, self._catalogue.tally.size)
        if not self._settings.random_effects:
            return
        if not self._allowed.random.any():
            self._warnings.append(f"Random effects need variants that {RANDOM_HOLDERS} sites hold.")
            return
        between = np.nan_to_num(np.concatenate([self._between(block) for block in self._blocks()]))
        if not (slots := np.flatnonzero(between)).size:
            return
        most = math.ceil(math.log2(4.0**self._span.most_error + between.max()) / 2)
        span = msgspec.structs.replace(self._span, most_error=most)
        try:
            self._random = slots, (yield from self._sum(RANDOM, span, slots.size, between))
        except MissingSitesError as error:
            absent = ", ".join(sorted(error.outcome.missing))
            self._warnings.append(f"Random effects are missing, because {absent} did not answer.")

    def write(self, folder: Path) -> dict[str, Any]:
        correction, allowed = 1.0, self._allowed
        if self._settings.genomic_control in ("result", "both"):
            correction = max(inflation(np.concatenate(list(map(self._z, self._blocks())))), 1.0)
        estimate, votes = partial(self._estimate, correction), self._fixed.words[-1]
        summary = write_results(folder, self._catalogue, votes, estimate, self._warnings)
        columns = {"n": allowed.n, "effect_allele_frequency": allowed.frequency, "het_q": allowed.q}
        if self._settings.random_effects:
            columns["random_beta"] = allowed.random
        blank = {name: int(np.count_nonzero(~given)) for name, given in columns.items()}
        return summary | {
            "withheld_columns": {name: count for name, count in blank.items() if count},
            "genomic_control": correction,
            "same_statistics": self._twins,
        }

    def _sum(
        self, question: str, span: Span, slots: int, between: Floats | None = None
    ) -> Asking[Sums]:
        layout = Layout(question, span, len(self._catalogue.sites), self._settings.random_effects)
        variances = memoryview(b"") if between is None else between.astype("<f8").data
        payload = Request(memoryview(self._catalogue.census), span, variances).encode()
        words = yield from self._catalogue.ask(question, payload, layout.words * slots)
        return Sums(layout, words)

    def _blocks(self) -> Iterator[slice]:
        return blocks(self._catalogue.tally.size)

    def _z(self, block: Slots) -> Floats:
        return self._fixed.get("effect", block) / np.sqrt(self._fixed.get("weight", block))

    def _q(self, block: Slots) -> Floats:
        q = np.maximum(self._fixed.get("chi2", block) - np.square(self._z(block)), 0)
        return np.where(self._allowed.q[block], q, np.nan)

    def _between(self, block: Slots) -> Floats:
        """DerSimonian and Laird's τ²."""
        weight = self._fixed.get("weight", block)
        excess = np.maximum(self._q(block) - (self._allowed.holders[block] - 1.0), 0)
        # Where one site has all the weight, rounding could leave nothing of the difference.
        spread = np.maximum(weight - self._fixed.get("weight2", block) / weight, weight * 1e-15)
        return np.where(self._allowed.random[block], excess / spread, np.nan)

    def _estimate(self, correction: float, block: Slots) -> pl.DataFrame:
        allowed, weight = self._allowed, self._fixed.get("weight", block)
        beta, error = self._fixed.get("effect", block) / weight, 1 / np.sqrt(weight)
        corrected = error * math.sqrt(correction)
        n = self._fixed.words[-1, block] >> VOTES_BITS
        unweighted = allowed.frequency_holders[block] * 2.0**self._span.most_n
        total = np.where(allowed.frequency_weighted[block], n, unweighted)
        total[~allowed.frequency[block]] = np.nan
        q, freedom = self._q(block), allowed.holders[block].astype(np.float64) - 1
        columns = {
            "beta": beta,
            "standard_error": corrected,
            "effect_allele_frequency": self._fixed.get("frequency", block) / total,
            "neg_log_10_p_value": neg_log_10_p(beta / corrected),
            "n": pl.Series(n).set(pl.Series(~allowed.n[block]), None),
            "het_q": q,
            "het_i2": 100 * np.maximum(q - freedom, 0) / np.maximum(q, freedom),
            "het_p": p_values(pl.Series(chi2_neg_log_10_p(q, freedom), nan_to_null=True)),
        }
        if self._settings.random_effects:
            columns |= self._random_effects(block, beta.copy(), error)
        return pl.DataFrame(columns)

    def _random_effects(self, block: Slots, beta: Floats, error: Floats) -> dict[str, Floats]:
        """Where τ² is zero they are the fixed effects, and were not summed again."""
        between = self._between(block)
        beta[between != 0] = error[between != 0] = np.nan
        if self._random is not None:
            (slots, sums), asked = self._random, between > 0
            here = block if isinstance(block, np.ndarray) else np.arange(beta.size) + block.start
            at = np.searchsorted(slots, here[asked])
            weight = sums.get("weight", at)
            beta[asked], error[asked] = sums.get("effect", at) / weight, 1 / np.sqrt(weight)
        return {
            "tau2": between,
            "random_beta": beta,
            "random_standard_error": error,
            "random_neg_log_10_p_value": neg_log_10_p(beta / error),
        }


def _twins(remarks: dict[str, Remarks]) -> list[list[str]]:
    by_fingerprint: dict[bytes, list[str]] = {}
    for site, each in remarks.items():
        by_fingerprint.setdefault(each.fingerprint, []).append(site)
    return [sites for mark, sites in by_fingerprint.items() if mark and len(sites) > 1]
