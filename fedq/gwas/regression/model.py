"""A site's part of each sum, as real numbers. `analysis` says what becomes of them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedq.errors import Rejected
from fedq.gwas.algebra import (
    basis,
    chances,
    fit_logits,
    grams,
    log_likelihood,
    solve,
    whitening,
)
from fedq.gwas.genotypes.progress import Progress
from fedq.gwas.genotypes.sets import Genotypes
from fedq.gwas.regression import steps
from fedq.gwas.regression.quality import Quality
from fedq.gwas.regression.steps import Step
from fedq.gwas.samples.cohort import Cohort
from fedq.gwas.variants import Floats, Mask, Rows

# The fewest people, in effect, over whom a model may spread its weight.
MIN_WEIGHTED_PEOPLE = 3


@dataclass(frozen=True)
class Panel:
    """A site's genotypes, as the slots of a census."""

    genotypes: Genotypes
    cohort: Cohort
    quality: Quality
    haploid: Mask
    # Each slot's row of the file, or -1 where the site is no holder; and whether to count 2 - g.
    rows: Rows
    flipped: Mask

    def blocks(self, slots: Rows, step: str) -> Iterator[tuple[slice, Floats]]:
        """For everyone in the file: centred and turned, and 0 where a call is missing."""
        rows, signs = self.rows[slots], 1.0 - 2.0 * self.flipped[slots]
        start, progress = 0, Progress(step, slots.size)
        for block in self.genotypes.blocks(rows.clip(0)):
            part = slice(start, start := start + len(block))
            means, factors = self.quality.means[rows[part]], signs[part] * (rows[part] >= 0)
            values = block.centred(means, factors)
            if self.cohort.male is not None and (halved := self.haploid[rows[part]]).any():
                # Half of the counted allele's copies, which is not what turning a half gives.
                level = (factors * (means - 1) + np.abs(factors))[halved, None]
                values[halved] -= (values[halved] + level) * self.widen(self.cohort.male / 2)
            yield part, values
            progress.advance(len(block))

    def widen(self, values: Floats) -> Floats:
        """From the chosen people to everyone in the file, the others being 0."""
        wide = np.zeros((self.cohort.chosen.size, *values.shape[1:]))
        wide[self.cohort.chosen] = values
        return wide

    def counts(self, slots: Rows) -> tuple[Floats, Floats]:
        """Copies of the counted allele, and people with a call."""
        rows = self.rows[slots]
        means = self.quality.means[rows]
        called = np.where(rows >= 0, self.quality.called[rows], 0.0)
        return np.where(self.flipped[slots], 2 - means, means) * called, called


@dataclass(frozen=True)
class _Null:
    """The model without any variant. Under `weights`, `own` is orthonormal and `shared` is
    orthogonal to it."""

    logits: Floats
    weights: Floats
    residuals: Floats
    own: Floats
    shared: Floats


class Model:
    def __init__(self, panel: Panel, own: Floats, shared: Floats, logistic: bool) -> None:
        self._panel, self._logistic, self._trait = panel, logistic, panel.cohort.trait
        self._own, centred = basis(own), shared - shared.mean(axis=0)
        self._shared = _without(centred, self._own, np.ones(len(own)))
        # Of a column that the site's own terms explain, only rounding error is left.
        self._shared *= self._shared.std(axis=0) > 1e-9 * centred.std(axis=0)

    def answer(self, name: str, step: Step) -> Floats:
        if name == steps.START:
            return self._start()
        null = self._null(step)
        if name == steps.NULL:
            return _gram(null.shared, null.weights, null.residuals)
        shared = null.shared @ step.whitening.read(null.shared.shape[1], step.rank)
        slots = step.slots(self._panel.rows.size)
        if name == steps.SCAN:
            return self._scan(null, shared, slots)
        points = step.points.read(slots.size, step.rank + 1)
        out = np.empty((slots.size, steps.width(name, step.rank)))
        for part, values in self._panel.blocks(slots, name):
            copies = _without(values[:, self._panel.cohort.chosen].T, null.own, null.weights).T
            evaluate = self._refit if name == steps.REFIT else self._firth
            out[part] = evaluate(null, shared, copies, points[part])
        most = steps.MOST_PER_PERSON * self._trait.size
        return out.clip(-most, most)

    def _start(self) -> Floats:
        """Normal equations, then two totals. For a logistic model they are those of the site's
        own fit, so that their sum starts Newton's method close to the pooled one."""
        trait, weights = self._trait - self._trait.mean(), np.ones(self._trait.size)
        if self._logistic:
            every = basis(
                np.column_stack([self._own[:, np.ptp(self._own, 0) > 1e-9], self._shared])
            )
            [trait], [fitted] = fit_logits(np.zeros((1, trait.size)), every, self._trait)
            weights = fitted * (1 - fitted)
        own = self._own @ whitening(grams(weights[None], self._own)[0])
        rest = _without(trait[:, None], own, weights)[:, 0]
        equations = _gram(_without(self._shared, own, weights), weights, weights * rest)
        return np.append(equations, [rest @ rest, trait.size - self._own.shape[1]])

    def _null(self, step: Step) -> _Null:
        offsets = self._shared @ step.coefficients.read(self._shared.shape[1], 1)
        if not self._logistic:
            ones = np.ones(len(offsets))
            rest = (self._trait - self._trait.mean())[:, None] - offsets
            residuals = _without(rest, self._own, ones)[:, 0] / step.unit
            return _Null(ones, ones, residuals, self._own, self._shared)
        [logits], [fitted] = fit_logits(offsets.T, self._own, self._trait)
        weights = fitted * (1 - fitted)
        if not weights.sum() ** 2 > MIN_WEIGHTED_PEOPLE * (weights @ weights):
            raise Rejected("model_singles_people_out")
        own = self._own @ whitening(grams(weights[None], self._own)[0])
        residuals = self._trait - fitted
        residuals -= weights * (own @ (residuals @ own))
        return _Null(logits, weights, residuals, own, _without(self._shared, own, weights))

    def _scan(self, null: _Null, shared: Floats, slots: Rows) -> Floats:
        panel, rank = self._panel, shared.shape[1]
        weighted = np.column_stack([shared, null.own]) * null.weights[:, None]
        design = panel.widen(np.column_stack([null.residuals, weighted]))
        weights = panel.widen(null.weights)
        out = np.zeros((slots.size, steps.SCAN_COLUMNS + rank))
        out[:, steps.COPIES], out[:, steps.CALLED] = panel.counts(slots)
        held = np.flatnonzero(panel.rows[slots] >= 0)
        for part, values in panel.blocks(slots[held], "testing variants"):
            sums, at = values @ design, held[part]
            explained = np.vecdot(sums[:, 1 + rank :], sums[:, 1 + rank :])
            out[at, steps.INFORMATION] = np.square(values, out=values) @ weights - explained
            out[at, steps.SCORE], out[at, steps.SCAN_COLUMNS :] = sums[:, 0], sums[:, 1 : 1 + rank]
        return out

    def _refit(self, null: _Null, shared: Floats, copies: Floats, points: Floats) -> Floats:
        """The likelihood's gain, gradient and information, with the site's own terms fitted."""
        offsets = null.logits + points[:, :-1] @ shared.T + points[:, -1:] * copies
        logits, fitted = fit_logits(offsets, null.own, self._trait)
        residuals, weights = self._trait - fitted, fitted * (1 - fitted)
        design, own = np.column_stack([null.own, shared]), null.own.shape[1]
        # The information, with the gradient as a last column.
        full = np.empty((len(points), design.shape[1] + 1, design.shape[1] + 2))
        full[:, :-1, :-2] = grams(weights, design)
        weights *= copies
        full[:, -1, :-2] = full[:, :-1, -2] = weights @ design
        full[:, -1, -2], full[:, -1, -1] = np.vecdot(weights, copies), np.vecdot(residuals, copies)
        full[:, :-1, -1] = residuals @ design
        through_own = solve(full[:, :own, :own], full[:, :own, own:])
        profile = full[:, own:, own:] - full[:, own:, :own] @ through_own
        upper = np.triu_indices(points.shape[1])
        return np.column_stack([self._gain(null, logits), profile[..., -1], profile[:, *upper]])

    def _firth(self, null: _Null, shared: Floats, copies: Floats, points: Floats) -> Floats:
        """The likelihood's gain and information along a line, for each point of the grid."""
        line = points[:, :-1] @ shared.T + points[:, -1:] * copies
        gains, information, squares = [], [], line**2
        for distance in steps.FIRTH_GRID:
            fitted = chances(logits := null.logits + distance * line)
            gains.append(self._gain(null, logits))
            information.append(np.vecdot(fitted * (1 - fitted), squares))
        return np.column_stack([*gains, *information])

    def _gain(self, null: _Null, logits: Floats) -> Floats:
        return log_likelihood(logits, self._trait) - log_likelihood(null.logits, self._trait)


def _without(columns: Floats, own: Floats, weights: Floats) -> Floats:
    return np.asarray(columns - own @ ((own.T * weights) @ columns))


def _gram(columns: Floats, weights: Floats, right: Floats) -> Floats:
    """XᵀWX, with Xᵀ`right` as a last column."""
    return np.column_stack([(columns.T * weights) @ columns, right @ columns]).ravel()
