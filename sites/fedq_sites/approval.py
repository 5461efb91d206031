"""The gate between a job and a site's data: the policy, and what the operator has approved."""

import time
from typing import get_args

import msgspec

from fedq.contract import Charge
from fedq.errors import FedqError
from fedq.job import Job
from fedq.protocol.identity import digest
from fedq.provisioning.documents import Document
from fedq.provisioning.files import read_document, write_document
from fedq_sites.core.setup import AwaitingApproval, Grant, JobRequest
from fedq_sites.folder import SiteFolder
from fedq_sites.policy import Concern, Concerns, Policy


class Review(Document, frozen=True):
    """The newest job, as the policy saw it. `fedq site approve` shows this."""

    id: str
    job: Job
    unapproved: Concerns
    refusals: tuple[str, ...]


class Approval(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # One run of a job, by its id; or every run of it, by `settings_hash`.
    job: str
    # Only what the operator was shown. A concern that comes up later waits again.
    concerns: tuple[Concern, ...]
    release_again: bool
    time_s: float


class Approvals(Document, frozen=True):
    given: tuple[Approval, ...] = ()


def settings_hash(job: Job) -> str:
    return digest("job settings", msgspec.msgpack.encode(job, order="deterministic")).hex()


def read_approvals(site: SiteFolder) -> tuple[Approval, ...]:
    path = site.approvals_path
    return read_document(path, Approvals, "a list of approvals").given if path.exists() else ()


def _record(site: SiteFolder, job: str, concerns: tuple[Concern, ...], release_again: bool) -> None:
    approval = Approval(job, concerns, release_again, round(time.time()))
    write_document(site.approvals_path, Approvals((*read_approvals(site), approval)))


def approve(site: SiteFolder, review: Review, *, release_again: bool = False) -> None:
    if latest_review(site) == review:  # A running site writes it again; a stopped one cannot.
        write_document(site.review_path, msgspec.structs.replace(review, unapproved={}))
    _record(site, review.id, tuple(review.unapproved), release_again)


def approve_in_advance(site: SiteFolder, job: Job) -> None:
    """For an operator who wrote the job, as in `fedq run`."""
    if (hashed := settings_hash(job)) not in {each.job for each in read_approvals(site)}:
        _record(site, hashed, get_args(Concern), release_again=False)


def latest_review(site: SiteFolder) -> Review | None:
    path = site.review_path
    return read_document(path, Review, "a job's review") if path.exists() else None


class Gate:
    """The `Policy` that a site's logic asks."""

    def __init__(self, site: SiteFolder, policy: Policy) -> None:
        self._site = site
        self._policy = policy
        self._approvals = read_approvals(site)

    def admit(self, request: JobRequest) -> Grant:
        # A private job is only weighed once its cost is known, so the operator is asked once.
        self._review(request, (), may_wait=not request.job.private)
        columns = self._policy.columns
        return Grant(
            columns=None if columns is None else frozenset(columns),
            release_again=any(each.release_again for each in self._given(request)),
        )

    def afford(self, request: JobRequest, plan: tuple[Charge, ...]) -> None:
        self._review(request, (*request.spent, *plan), may_wait=True)

    def _given(self, request: JobRequest) -> list[Approval]:
        names = request.id, settings_hash(request.job)
        return [each for each in self._approvals if each.job in names]

    def _review(self, request: JobRequest, charges: tuple[Charge, ...], *, may_wait: bool) -> None:
        approved = {concern for each in self._given(request) for concern in each.concerns}
        # Accounting takes time, and cannot change the answer here.
        settled = "budget" in approved and self._policy.exceptions
        concerns = self._policy.concerns(request.job, () if settled else charges)
        refusals = self._policy.refusals(request.job, concerns)
        waiting = {each: why for each, why in concerns.items() if may_wait and each not in approved}
        review = Review(request.id, request.job, waiting, tuple(refusals))
        write_document(self._site.review_path, review)
        if refusals:
            raise refusal(self._site, review)
        if waiting:
            raise AwaitingApproval(
                " ".join(waiting.values()), f"Run `fedq site approve {self._site.folder}`."
            )


def refusal(site: SiteFolder, review: Review) -> FedqError:
    return FedqError(
        f"The job is outside this site's policy. {' '.join(review.refusals)}",
        f"Ask the coordinator for another job, or change [policy] in {site.settings_path}.",
    )
