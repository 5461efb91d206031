"""A site: one link to the aggregator, and a part in whichever job that runs."""

import math
from typing import Any

import msgspec

from fedq.contract import decode
from fedq.errors import FedqError, Rejected
from fedq.job import Job
from fedq.protocol import topics
from fedq.protocol.link import Link
from fedq.protocol.messages import Brief, Signed, Status, Terms
from fedq.protocol.node import Ending, Host, Node, Packet
from fedq_sites.core.ledger import PrivacyLedger
from fedq_sites.core.participation import Participation
from fedq_sites.core.seat import Seat, job_prefix
from fedq_sites.core.setup import SiteSetup

# Retries are paced by this, so a job cannot make a site flood its link.
_LEAST_SILENCE_S = 1.0
_KEPT_JOBS = 4


class Site(Node):
    def __init__(self, setup: SiteSetup, host: Host, chunk_bytes: int) -> None:
        super().__init__(host)
        roster = setup.roster
        self.setup = setup
        self.subscription = topics.downlink(roster.federation, setup.name)
        self.link = Link(host, setup.identity, roster.aggregator, chunk_bytes, calls=True)
        self.ledger = PrivacyLedger(host, setup)
        self.participation: Participation | None = None
        self._topic = topics.uplink(roster.federation, setup.name)
        self._aggregator_session = b""
        self._newest_roster = roster.revision
        self._leave_by_s = math.inf

    @property
    def trains(self) -> bool:
        return bool(self.participation and self.participation.updates)

    def on_connect(self) -> None:
        self.link.on_connect()

    def will(self) -> Packet:
        return self._topic, self.link.will()

    def on_packet(self, topic: str, payload: bytearray) -> None:
        self.link.receive(payload, self._on_brief)

    def advance(self) -> float:
        participation, now = self.participation, self.host.now
        if self.connected:
            self.link.check_silence()
            self.host.publish(self._topic, self.link.packets(self._status))
        if self.setup.one_job and participation and participation.over:
            self._leave_by_s = min(self._leave_by_s, now + self.link.silence_s / 4)
            if self.link.settled or now >= self._leave_by_s:
                self.ending = Ending(participation.seat.error)
        return min(self.link.wake_s if self.connected else math.inf, self._leave_by_s)

    def _status(self) -> Status:
        return self.participation.status() if self.participation else Status()

    def _on_brief(self, raw: msgspec.Raw) -> None:
        brief, participation = decode(raw, Brief), self.participation
        restarted = self._aggregator_session != self.link.peer_session
        self._aggregator_session = self.link.peer_session
        self._newest_roster = brief.roster_revision
        caught_up = self._catch_up(brief.spending)
        if participation is None or participation.seat.id != brief.job:
            if brief.terms is None:
                return
            participation = self._open(brief.terms.id, self._read_job(brief.terms))
        elif caught_up or (restarted and participation.over and not self.setup.one_job):
            # The policy must see the true ledger; and a job that is run again gets another try.
            participation = self._open(brief.job, participation.seat.job)
        participation.on_brief(brief)

    def _catch_up(self, spending: Signed | None) -> bool:
        if spending is None or spending == self.ledger.signed:
            return False
        try:
            caught_up = self.ledger.catch_up(spending)
        except Rejected as rejection:
            self.host.drop(rejection.reason)
            return False
        if caught_up:
            self.host.log("warning", "the privacy ledger was out of date; charged the gap")
        return caught_up

    def _read_job(self, terms: Signed) -> Job:
        try:
            return decode(terms.open(Terms, self.setup.roster.aggregator).job, Job)
        except FedqError:
            raise Rejected("invalid_job") from None
        except Rejected as rejection:
            unreadable = rejection.reason == "malformed"
            raise (
                Rejected("unknown_job_settings_upgrade_fedq") if unreadable else rejection
            ) from None

    def _open(self, job_id: bytes, job: Job) -> Participation:
        if self.participation:
            self.participation.seat.closed = True
        self._prune_jobs(job_id)
        self.link.forget_all()
        self.link.silence_s = max(job.timing.silence_s, _LEAST_SILENCE_S)
        self.link.restate()
        self.participation = Participation(
            Seat(self.host, self.setup, self.link, self.ledger, job, job_id)
        )
        return self.participation

    def _prune_jobs(self, newest: bytes) -> None:
        """A job that was stopped, or that ended while we were away, leaves its updates behind."""
        earlier = [job for job in self.host.get("jobs", list[bytes]) or () if job != newest]
        for job in earlier[:-_KEPT_JOBS]:
            self.host.delete_under(job_prefix(job))
        self.host.put("jobs", [*earlier[-_KEPT_JOBS:], newest], before_packets=False)

    def view(self) -> dict[str, Any]:
        view: dict[str, Any] = {
            "role": "site",
            "name": self.setup.name,
            "connected": self.connected,
            "aggregator_online": self.connected and self.link.online,
            "roster_is_behind": self._newest_roster > self.setup.roster.revision,
            "sent_bytes": self.link.sent_bytes,
            "received_bytes": self.link.received_bytes,
            "dropped": dict(self.host.dropped),
            "charges": self.ledger.spent_apart_from(""),
            "job": None,
        }
        if participation := self.participation:
            seat, updates = participation.seat, participation.updates
            view["job"] = {
                "id": seat.id.hex(),
                "settings": seat.job,
                "folder": str(participation.folder),
                "state": "finished" if participation.finished else participation.state,
                "why": str(seat.error or participation.awaiting or ""),
                "training": bool(updates and updates.busy),
                "offered": updates.progress.sequence if updates else 0,
                "landed": updates.progress.landed if updates else 0,
                "open_groups": len(updates.spent) if updates else 0,
                "charges": self.ledger.spent_on(seat.id.hex()),
            }
        return view
