"""A site's privacy ledger for one data set. It only ever grows, and it outlives jobs."""

from collections import Counter
from collections.abc import Iterable

from fedq.contract import Charge
from fedq.protocol.messages import Signed, Spending
from fedq.protocol.node import Host
from fedq_sites.core.setup import SiteSetup


def _steps(charges: Iterable[Charge]) -> Counter[tuple[float, float]]:
    steps: Counter[tuple[float, float]] = Counter()
    for charge in charges:
        steps[charge.rate, charge.noise] += charge.steps
    return steps


class Budget:
    def __init__(self, host: Host, setup: SiteSetup) -> None:
        self._host, self._identity = host, setup.identity
        self._dataset = setup.dataset
        self._key = f"data/{setup.dataset}/spending"
        self._spending = host.get(self._key, Spending) or Spending(setup.dataset, {})
        self.signed = self._spending.signed_by(self._identity) if self._spending.jobs else None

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
        self._set(job, _steps([*self.spent_on(job), charge]))

    def catch_up(self, copy: Signed) -> bool:
        """Take in what our own signed ledger has that this one lacks, as after a restore."""
        before, spending = self._spending, copy.open(Spending, self._identity.public)
        for job, charges in spending.jobs.items() if spending.dataset == self._dataset else ():
            if not _steps(charges) <= (ours := _steps(self.spent_on(job))):
                self._set(job, ours | _steps(charges))
        return self._spending is not before

    def _set(self, job: str, steps: Counter[tuple[float, float]]) -> None:
        charges = tuple(Charge(rate, noise, count) for (rate, noise), count in steps.items())
        self._spending = Spending(self._dataset, {**self._spending.jobs, job: charges})
        self.signed = self._spending.signed_by(self._identity)
        self._host.put(self._key, self._spending)
