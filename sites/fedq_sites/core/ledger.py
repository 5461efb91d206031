"""A site's privacy ledger for one data set. It only ever grows, and it outlives jobs."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from fedq.contract import Charge
from fedq.protocol.messages import Signed, Spending
from fedq.protocol.node import Host
from fedq_sites.core.setup import SiteSetup


def _steps(charges: Iterable[Charge]) -> Counter[tuple[float, float]]:
    steps: Counter[tuple[float, float]] = Counter()
    for charge in charges:
        steps[charge.rate, charge.noise] += charge.steps
    return steps


class PrivacyLedger:
    def __init__(self, host: Host, setup: SiteSetup) -> None:
        self._host, self._identity = host, setup.identity
        self._dataset = setup.dataset
        self._key = f"data/{setup.dataset}/spending"
        self._spending = host.get(self._key, Spending) or Spending(setup.dataset, {})
        self.signed = self._spending.signed_by(self._identity) if self._spending.entries else None
        # Jobs that released exact values of which a restore has lost the record.
        self._forgotten = host.get(self._key + "/forgotten", list[str]) or []

    def spent_on(self, job: str) -> tuple[Charge, ...]:
        return self._spending.jobs.get(job, ())

    def spent_apart_from(self, job: str) -> tuple[Charge, ...]:
        return tuple(
            c for other, spent in self._spending.jobs.items() if other != job for c in spent
        )

    def covers(self, job: str, plan: Iterable[Charge], *more: Charge) -> bool:
        """Whether all that the job has charged, and `more`, lies within its plan."""
        return _steps([*self.spent_on(job), *more]) <= _steps(plan)

    def charge(self, job: str, charge: Charge) -> None:
        self._set_charges(job, _steps([*self.spent_on(job), charge]))

    def count_release(self, job: str) -> None:
        self._set_releases(job, self._spending.releases.get(job, 0) + 1)

    def has_forgotten_releases(self, *, apart_from: str) -> bool:
        """Within one job, an aggregator that hands back the ledger also keeps to one set."""
        return any(job != apart_from for job in self._forgotten)

    def write_off_forgotten_releases(self) -> None:
        self._set_forgotten([])

    def catch_up(self, copy: Signed) -> bool:
        """Take in what our own signed ledger has that this one lacks, as after a restore."""
        before, spending = self._spending, copy.open(Spending, self._identity.public)
        if spending.dataset != self._dataset:
            return False
        for job, charges in spending.jobs.items():
            if not _steps(charges) <= (ours := _steps(self.spent_on(job))):
                self._set_charges(job, ours | _steps(charges))
        for job, count in spending.releases.items():
            if count > self._spending.releases.get(job, 0):
                self._set_releases(job, count)
                self._set_forgotten(sorted({*self._forgotten, job}))
        return self._spending is not before

    def _set_charges(self, job: str, steps: Counter[tuple[float, float]]) -> None:
        charges = tuple(Charge(rate, noise, count) for (rate, noise), count in steps.items())
        self._store(replace(self._spending, jobs={**self._spending.jobs, job: charges}))

    def _set_releases(self, job: str, count: int) -> None:
        self._store(replace(self._spending, releases={**self._spending.releases, job: count}))

    def _set_forgotten(self, jobs: list[str]) -> None:
        self._forgotten = jobs
        self._host.put(self._key + "/forgotten", jobs)

    def _store(self, spending: Spending) -> None:
        self._spending, self.signed = spending, spending.signed_by(self._identity)
        self._host.put(self._key, spending)
