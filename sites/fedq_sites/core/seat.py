"""What the parts of a site share while it takes part in one job."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from fedq.contract import Charge, Participant
from fedq.errors import FedqError, as_error
from fedq.job import Job
from fedq.protocol.link import Link
from fedq.protocol.messages import MAX_CONSENTED_ROSTERS
from fedq.protocol.node import Host
from fedq_sites.core.ledger import PrivacyLedger
from fedq_sites.core.setup import Grant, JoinError, SiteSetup

T = TypeVar("T")


def job_prefix(job: bytes) -> str:
    return f"job/{job.hex()}/"


@dataclass
class Seat:
    host: Host
    setup: SiteSetup
    link: Link
    ledger: PrivacyLedger
    job: Job
    id: bytes
    participant: Participant | None = None
    grant: Grant = Grant()  # noqa: RUF009
    error: FedqError | None = None
    can_train: bool = False
    closed: bool = False

    @cached_property
    def name(self) -> str:
        return self.id[:8].hex()

    @cached_property
    def prefix(self) -> str:
        return job_prefix(self.id)

    @cached_property
    def rosters(self) -> tuple[bytes, ...]:
        return tuple(roster.hash for roster in self.setup.rosters[-MAX_CONSENTED_ROSTERS:])

    def can_afford(self, charge: Charge | None) -> bool:
        """Under differential privacy nothing leaves that is not paid for."""
        if charge is None or self.participant is None:
            return not self.job.private
        return self.ledger.covers(self.id.hex(), self.participant.plan, charge)

    def pay(self, charge: Charge | None) -> None:
        if charge:
            self.ledger.charge(self.id.hex(), charge)

    def audit(self, left: str, why: str, **details: Any) -> None:
        """Record what leaves the site, before it does."""
        line = {"time_s": round(self.host.now, 3), "job": self.name, "left": left, "why": why}
        self.host.append("audit", line | details)

    def start(self, kind: str, work: Callable[[], T], then: Callable[[T], None]) -> None:
        def finished(result: T | Exception) -> None:
            if self.closed or self.error:
                return
            if isinstance(result, Exception):
                self.fail(as_error(result, f"The task's {kind} step"))
            else:
                then(result)

        # Work that waited in the queue until its job was replaced is not begun.
        self.host.start(kind, lambda: InterruptedError() if self.closed else work(), finished)

    def fail(self, error: FedqError) -> None:
        """The aggregator learns only that the site failed, never why."""
        self.error = error if self.can_train else JoinError(error.cause, error.remedy)
        self.host.log("error", "left the job", job=self.name, cause=str(error))
        self.audit("notice", "the site failed")
        self.link.ask()
