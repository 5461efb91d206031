"""The study's questions about genotypes: which variants the sites share, and their means."""

import math
from collections import Counter
from collections.abc import Generator, Mapping

import msgspec
import numpy as np

from fedq.contract import Outcome, Question, Statements, Sum, decode
from fedq.errors import FedqError, Rejected
from fedq.tasks.budget import Budget
from fedq.tasks.network import Floats
from fedq.tasks.panel import EXACT_COPIES, LIST_VARIANTS, NOISED_COPIES, CopiesAsked, Listing, Panel
from fedq.tasks.preparation import Preparer, unanswered
from fedq.tasks.probes import FIXED_POINT

_LEAST_OVERLAP = 0.05
_SPREAD_OF_MEANS = 0.3  # Their variance across common variants.


def choose_panel(
    preparer: Preparer, samples: Mapping[str, int]
) -> Generator[Question, Outcome, Panel]:
    outcome = yield Question(
        LIST_VARIANTS, sites=preparer.sites, enough=preparer.job.groups.min_size, summed=False
    )
    if not isinstance(outcome, Statements):
        raise unanswered(outcome, "list their variants")
    shared = _shared({site: _listing(site, body) for site, body in sorted(outcome.by_site.items())})
    means = yield from _means(preparer, shared, samples)
    # This ridge is the best one if the variants explain half of the trait between them.
    ridge = len(shared.keys) / sum(samples.values())
    rounded = tuple(means.clip(0, 2).round(4).tolist())
    return Panel(
        shared.keys, shared.names, shared.alleles, rounded, max(1, 16 * ridge) ** 0.5, ridge
    )


def _listing(site: str, body: bytes) -> Listing:
    try:
        return decode(body, Listing)
    except Rejected:
        raise FedqError(f"{site} sent a malformed list of variants.") from None


def _shared(listings: Mapping[str, Listing]) -> Listing:
    """The variants that every site has, each as most sites spell it."""
    spelled = [
        dict(zip(x.keys, zip(x.names, x.alleles, strict=True), strict=True))
        for x in listings.values()
    ]
    keys = sorted(set.intersection(*map(set, spelled)))
    if len(keys) <= _LEAST_OVERLAP * min(map(len, spelled)):
        holders = Counter(key for site in spelled for key in site)
        counts = (
            f"{name} shares {sum(holders[key] > 1 for key in site):,} of {len(site):,}"
            for name, site in zip(listings, spelled, strict=True)
        )
        raise FedqError(
            f"Only {len(keys):,} variants are at every site: {', '.join(counts)}.",
            "They are matched by position and alleles. Put all sites on one genome build.",
        )
    usual = [Counter(site[key] for site in spelled).most_common(1)[0][0] for key in keys]
    return Listing(tuple(keys), *zip(*usual, strict=True))


def _means(
    preparer: Preparer, shared: Listing, samples: Mapping[str, int]
) -> Generator[Question, Outcome, Floats]:
    job, count = preparer.job, len(shared.keys)
    payload = msgspec.msgpack.encode(CopiesAsked(shared.keys))
    if not job.private:
        outcome = yield Question(EXACT_COPIES, payload, preparer.sites, job.groups.min_size)
        if isinstance(outcome, Sum):
            excess, calls = outcome.values.reshape(2, -1)
            return np.asarray(1 + excess / calls.clip(1))
    outcome = yield Question(NOISED_COPIES, payload, preparer.sites, job.groups.min_size)
    if not isinstance(outcome, Sum):
        return np.ones(count)
    usual = sum(samples.values()) / len(samples)
    people = sum(samples.get(site, usual) for site in outcome.sites) / (1 - job.evaluation.holdout)
    noise = Budget(job).preparation.noise * math.sqrt(count * len(outcome.sites)) / people
    trust = _SPREAD_OF_MEANS / (_SPREAD_OF_MEANS + noise**2)
    return 1 + trust * outcome.values / FIXED_POINT / people
