"""What a site's operator decides."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fedq.contract import Charge, Trainer
from fedq.errors import FedqError
from fedq.job import Job
from fedq.protocol.identity import Identity, Roster


class AwaitingApproval(FedqError):
    """Raised by a policy. The job waits, and nothing that depends on the data leaves."""


class JoinError(FedqError):
    """The site failed before it could train: its data does not open, or does not fit the job."""


@dataclass(frozen=True)
class JobRequest:
    id: str
    job: Job
    # What other jobs have charged to this data set.
    spent: tuple[Charge, ...]


@dataclass(frozen=True)
class Grant:
    # The columns that the job may read; None for all.
    columns: frozenset[str] | None = None
    # The operator's override: exact values may go to another set of sites than before.
    release_again: bool = False


class Gatekeeper(Protocol):
    """Asked, off the event loop, each time that a job is opened."""

    def admit(self, request: JobRequest) -> Grant:
        """Before the data is read."""

    def afford(self, request: JobRequest, plan: tuple[Charge, ...]) -> None:
        """Once it is known all that the job may charge."""


@dataclass(frozen=True)
class SiteSetup:
    name: str
    identity: Identity
    # Every roster that the operator has consented to, the pinned one last.
    rosters: tuple[Roster, ...]
    data: Path
    # Each job gets a folder in here, for what stays at the site.
    jobs_folder: Path
    policy: Gatekeeper
    trainer: Callable[[Path], Trainer] | None = None
    # Names the privacy ledger. It is not a hash of the data: one more row is no fresh budget.
    dataset: str = "default"
    # End with the first job that finishes or fails, rather than wait for another.
    one_job: bool = False
    # Tell the aggregator that this site has left.
    leaving: bool = False

    @property
    def roster(self) -> Roster:
        return self.rosters[-1]
