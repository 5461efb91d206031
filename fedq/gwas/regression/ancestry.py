"""Joint ancestry components, by block Krylov iteration on the sum of the sites' GᵀG.

Each site centres its own genotypes, so the components are the axes along which people differ
within sites. Differences between sites are already taken up by the sites' intercepts.
"""

from collections.abc import Generator

import numpy as np

from fedq.errors import FedqError, Rejected
from fedq.gwas.census.catalogue import Catalogue
from fedq.gwas.regression.model import Panel
from fedq.gwas.regression.steps import ANCESTRY, Step
from fedq.gwas.settings import GwasTask
from fedq.gwas.variants import POSITION_BITS, X_CHROMOSOME, Floats, Rows

ROUNDS = 5
SPARE_DIRECTIONS = 10
# As many products with GᵀG as there are people would give away G.
PEOPLE_PER_PRODUCT = 3
# Rarer variants count for less, so that a few families do not make a component.
COMMON_VARIANCE = 2 * 0.05 * 0.95
# Chromosome, and from and to in Mb on any recent build: lactase, the MHC and two inversions.
LONG_RANGE_LINKAGE = ((2, 133, 139), (6, 25, 35), (8, 7, 13), (17, 40, 48))


def directions(task: GwasTask) -> int:
    return task.pcs + SPARE_DIRECTIONS


def least_people(task: GwasTask) -> int:
    return PEOPLE_PER_PRODUCT * ROUNDS * directions(task)


def find_components(
    task: GwasTask, catalogue: Catalogue, people: int
) -> Generator[tuple[str, Step], Floats, Step]:
    """Returns the loadings."""
    slots, width = _choose(task, catalogue), directions(task)
    for have, need, what in (
        (people, least_people(task), "people"),
        (slots.size, ROUNDS * width, "autosomal variants that every site holds"),
    ):
        if have < need:
            raise FedqError(
                f"task.pcs = {task.pcs} needs {need:,} {what}, and there are {have:,}.",
                "Ask for fewer, or name each site's own components in task.site_covariates.",
            )
    start = np.random.default_rng(0).standard_normal((slots.size, width))
    sums = yield ANCESTRY, Step().at(slots, start / np.linalg.norm(start, axis=0))
    weights = np.sqrt(COMMON_VARIANCE / (sums[:, -1:] / people).clip(COMMON_VARIANCE))
    span, products = np.empty((slots.size, 0)), [weights * sums[:, :-1]]
    for _ in range(ROUNDS - 1):
        fresh = products[-1]
        for _ in range(2):
            fresh = np.linalg.qr(fresh - span @ (span.T @ fresh)).Q
        span = np.hstack([span, fresh])
        products.append(weights * (yield ANCESTRY, Step().at(slots, weights * fresh))[:, :-1])
    image = np.hstack(products[1:])
    loadings = image @ np.linalg.eigh(span.T @ image).eigenvectors[:, ::-1][:, : task.pcs]
    return Step().at(slots, weights * loadings / np.linalg.norm(loadings, axis=0).clip(1e-300))


def _choose(task: GwasTask, catalogue: Catalogue) -> Rows:
    """Evenly spaced, which also thins out linked neighbours."""
    places = catalogue.labels["place"].to_numpy()
    fit = catalogue.tally.count() == len(catalogue.sites)
    fit &= places < X_CHROMOSOME << POSITION_BITS
    for chromosome, first, last in LONG_RANGE_LINKAGE:
        origin = chromosome << POSITION_BITS
        fit &= (places < origin + first * 10**6) | (places > origin + last * 10**6)
    slots = np.flatnonzero(fit)
    count = min(slots.size, task.pc_variants)
    return slots[np.arange(count) * slots.size // max(count, 1)]


def scores(panel: Panel, loadings: Step, width: int) -> Floats:
    """The chosen people's coordinates along `loadings`."""
    slots = loadings.slots(panel.rows.size)
    points = loadings.points.read(slots.size, width)
    total = np.zeros((panel.cohort.chosen.size, width))
    for part, values in panel.blocks(slots, ANCESTRY):
        total += values.T @ points[part]
    return total[panel.cohort.chosen]


def multiply(task: GwasTask, panel: Panel, step: Step, people: int) -> Floats:
    """A site's GᵀG times the step's points, with its diagonal as a last column."""
    if (
        people < least_people(task)
        or not ROUNDS * directions(task) <= step.size <= task.pc_variants
    ):
        raise Rejected("ancestry_too_revealing")
    along = panel.widen(scores(panel, step, directions(task)))
    out, chosen = np.empty((step.size, along.shape[1] + 1)), panel.cohort.chosen * 1.0
    for part, values in panel.blocks(step.slots(panel.rows.size), ANCESTRY):
        out[part, :-1] = values @ along
        out[part, -1] = np.square(values, out=values) @ chosen
    return out
