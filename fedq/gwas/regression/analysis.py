"""From sums to estimates. A study runs this over all sites; under "meta" each runs it alone.

Linear: one scan gives least squares exactly. Logistic: Newton's method fits the null model, one
scan gives every score test, and the promising variants are fitted in full. Where the likelihood
is far from quadratic, as for a rare or separated variant, Firth's penalised test replaces Wald's.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass
from enum import IntEnum
from statistics import NormalDist
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedq.errors import FedqError
from fedq.gwas.algebra import solve, whitening
from fedq.gwas.regression import steps
from fedq.gwas.regression.steps import Matrix, Step
from fedq.gwas.settings import GwasTask
from fedq.gwas.variants import Floats, Mask, Rows, blocks

T = TypeVar("T")
Summing = Generator[tuple[str, Step], Floats, T]

# A variant is collinear if the covariates leave less than this share of its variance.
LEAST_VARIANCE = 1e-3
# Newton's method stops at these squared lengths of its step, in standard errors.
NULL_TOLERANCE, REFIT_TOLERANCE, LAST_TOLERANCE = 1e-4, 1e-8, 1e-3
# Firth's test takes over at this standard error of a score test, this log odds ratio, or this
# ratio between the χ² of Wald's test and of the likelihood ratio.
RARE_ERROR, SEPARATED, DISAGREEMENT = 0.5, 6.0, 1.25


class Test(IntEnum):
    """Where a variant's estimate comes from. Its name, in lower case, is what users see."""

    LINEAR, SCORE, WALD, FIRTH, COLLINEAR = range(5)


@dataclass
class Estimates:
    """An entry for each slot, for its counted allele."""

    beta: Floats
    error: Floats
    frequency: Floats
    called: NDArray[np.int32]
    test: NDArray[np.uint8]
    # Of a linear model's t tests.
    freedom: float = math.inf


def analyse(task: GwasTask, slots: int, shared: int) -> Summing[Estimates]:
    """Yields each sum that it needs, for this many variants and shared covariates."""
    beta, error, frequency = np.empty((3, slots))
    found = Estimates(beta, error, frequency, np.empty(slots, np.int32), np.empty(slots, np.uint8))
    if task.model == "linear":
        null, found.freedom = yield from _least_squares(shared)
        yield from _scan(null, found, math.inf)
        return found
    null = yield from _null_model(shared)
    least_z = -NormalDist().inv_cdf(task.refit_below / 2) if task.refit_below else math.inf
    promising, slopes = yield from _scan(null, found, least_z)
    plain = found.error[promising] < RARE_ERROR
    yield from _refit(null, found, promising[plain], slopes[plain])
    rest = found.test[promising] == Test.SCORE
    yield from _firth(null, found, promising[rest], slopes[rest])
    return found


def _newton(equations: Floats, shared: int) -> tuple[Floats, Floats, float]:
    """The whitening, the step, and its squared length."""
    equations = equations.reshape(shared, shared + 1)
    white = whitening(equations[:, :-1])
    turned = white.T @ equations[:, -1:]
    return white, white @ turned, float(np.square(turned).sum())


def _least_squares(shared: int) -> Summing[tuple[Step, float]]:
    total = yield steps.START, Step()
    white, coefficients, explained = _newton(total[:-2], shared)
    left, freedom = total[-2] - explained, total[-1] - white.shape[1] - 1
    if left <= 1e-12 * total[-2] or freedom < 1:
        raise FedqError("The covariates explain the whole trait.", "Remove those that repeat it.")
    unit = math.sqrt(left / (freedom + 1))
    return Step(Matrix.of(coefficients), Matrix.of(white), unit), float(freedom)


def _null_model(shared: int) -> Summing[Step]:
    if not shared:
        return Step(Matrix.of(np.empty((0, 1))))
    _, coefficients, _ = _newton((yield steps.START, Step())[:-2], shared)
    for _ in range(steps.MAX_ROUNDS[steps.NULL]):
        white, move, length = _newton((yield steps.NULL, Step(Matrix.of(coefficients))), shared)
        coefficients = coefficients + move
        if length < NULL_TOLERANCE:
            return Step(Matrix.of(coefficients), Matrix.of(white))
    raise FedqError(
        "The model of covariates alone does not converge.",
        "Remove any covariate that tells cases from controls almost perfectly.",
    )


def _scan(null: Step, found: Estimates, least_z: float) -> Summing[tuple[Rows, Floats]]:
    """Returns the slots whose |z| reaches `least_z`, and their slopes on the covariates."""
    promising, kept = [], []
    for part in blocks(found.beta.size, steps.batch(steps.SCAN, null.rank)):
        sums = yield steps.SCAN, msgspec.structs.replace(null, span=(part.start, part.stop))
        slopes, score = sums[:, steps.SCAN_COLUMNS :], sums[:, steps.SCORE]
        information = sums[:, steps.INFORMATION] - np.vecdot(slopes, slopes)
        collinear = information < (LEAST_VARIANCE * sums[:, steps.INFORMATION]).clip(1e-5)
        information[collinear] = np.nan
        variance, test = 1 / information, Test.SCORE
        if math.isfinite(found.freedom):
            left = (found.freedom + 1 - score**2 / information).clip(1e-12)
            variance, test = variance * left / found.freedom, Test.LINEAR
        found.beta[part] = null.unit * score / information
        found.error[part] = null.unit * np.sqrt(variance)
        found.called[part] = called = np.rint(sums[:, steps.CALLED])
        found.frequency[part] = sums[:, steps.COPIES] / (2 * called)
        found.test[part] = np.where(collinear, Test.COLLINEAR, test)
        chosen = np.flatnonzero(np.abs(found.beta[part]) >= least_z * found.error[part])
        promising.append(part.start + chosen)
        kept.append(slopes[chosen])
        del sums, slopes, score  # Their memory is free before the next sum arrives.
    return np.concatenate(promising), np.concatenate(kept)


def _line(slopes: Floats, distance: Floats) -> Floats:
    """Coefficients that add a variant's effect, less what the covariates already carry of it."""
    return np.column_stack([-slopes * distance[:, None], distance])


def _refit(null: Step, found: Estimates, slots: Rows, slopes: Floats) -> Summing[None]:
    """Marks as `WALD` the variants whose fit converges and can be trusted."""
    points, rounds = _line(slopes, found.beta[slots].clip(-2, 2)), steps.MAX_ROUNDS[steps.REFIT]
    for turn in range(1, rounds + 1):
        going = np.zeros(slots.size, bool)
        for part in blocks(slots.size, steps.batch(steps.REFIT, null.rank)):
            sums = yield steps.REFIT, null.at(slots[part], points[part])
            tolerance = REFIT_TOLERANCE if turn < rounds else LAST_TOLERANCE
            going[part] = _advance(found, slots[part], points[part], sums, tolerance)
        slots, points = slots[going], points[going]


def _advance(found: Estimates, slots: Rows, points: Floats, sums: Floats, tolerance: float) -> Mask:
    """Takes a Newton step from `points`, in place. Returns which need another."""
    count, size = points.shape
    gradient, information = sums[:, 1 : 1 + size], np.empty((count, size, size))
    rows, columns = np.triu_indices(size)
    information[:, rows, columns] = information[:, columns, rows] = sums[:, 1 + size :]
    last = np.broadcast_to(np.eye(size)[-1], gradient.shape)
    solved = solve(information, np.stack([gradient, last], axis=-1))
    move, variance = solved[..., 0], solved[:, -1, 1].clip(1e-300)
    length = np.abs(np.vecdot(move, gradient))
    points += move / np.abs(move[:, -1:]).clip(1)
    beta, converged = points[:, -1], length < tolerance
    wald, ratio = beta**2 / variance, 2 * sums[:, 0] + length
    trusted = converged & (np.maximum(wald, ratio) < DISAGREEMENT * np.minimum(wald, ratio) + 0.1)
    at = slots[trusted]
    found.beta[at], found.error[at] = beta[trusted], np.sqrt(variance[trusted])
    found.test[at] = Test.WALD
    return np.asarray(~converged & (np.abs(beta) < SEPARATED) & (length < 1e9))


def _firth(null: Step, found: Estimates, slots: Rows, slopes: Floats) -> Summing[None]:
    """The standard error is the one that gives the penalised likelihood ratio's p."""
    for part in blocks(slots.size, steps.batch(steps.FIRTH, null.rank)):
        at = slots[part]
        signs = np.where(found.beta[at] < 0, -1.0, 1.0)
        sums = yield steps.FIRTH, null.at(at, _line(slopes[part], signs))
        gains, information = np.hsplit(sums, 2)
        penalised = gains + np.log(information.clip(1e-12)) / 2
        distance, gain = _peaks(penalised - penalised[:, steps.FIRTH_GRID == 0])
        # So near zero, the ratio of two small numbers would be mostly rounding.
        error = np.where(
            gain > 0.01, np.abs(distance) / np.sqrt(2 * gain.clip(0.01)), found.error[at]
        )
        found.beta[at], found.error[at], found.test[at] = signs * distance, error, Test.FIRTH


def _peaks(curves: Floats) -> tuple[Floats, Floats]:
    """Where each curve over the grid is highest, and its height, from a quartic through the top."""
    grid, around = steps.FIRTH_GRID, np.arange(-2, 3)
    centre = curves.argmax(axis=1).clip(2, grid.size - 3)
    heights = np.take_along_axis(curves, centre[:, None] + around, axis=1)
    terms, place = np.polynomial.polynomial.polyfit(around, heights.T, 4), np.zeros(len(curves))

    def derivative(order: int) -> Floats:
        polynomial = np.polynomial.polynomial.polyder(terms, order)
        return np.asarray(np.polynomial.polynomial.polyval(place, polynomial, tensor=False))

    for _ in range(8):
        place = (place - derivative(1) / derivative(2).clip(max=-1e-9)).clip(-2, 2)
    return grid[centre] + place * (grid[1] - grid[0]), derivative(0)
