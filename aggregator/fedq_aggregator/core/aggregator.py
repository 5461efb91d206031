"""The aggregator: a link to each site, and one job."""

import math
from functools import partial
from typing import Any

import msgspec

from fedq.contract import decode
from fedq.errors import FedqError, Rejected
from fedq.job import Job
from fedq.protocol import topics
from fedq.protocol.link import SecondCopyError
from fedq.protocol.messages import Brief, Signed, Spending, Status, Terms, encode
from fedq.protocol.node import Host, Node
from fedq.protocol.transfer import MAX_WINDOW_BYTES
from fedq_aggregator.core.course import Course
from fedq_aggregator.core.federation import Federation, KnownSite
from fedq_aggregator.core.pods import check_pods
from fedq_aggregator.core.setup import AggregatorSetup
from fedq_aggregator.core.view import describe

# Shared among the sites, in each direction. It bounds what can queue in memory.
_ALL_WINDOWS_BYTES = 64 << 20
_LEAST_WINDOW_BYTES = 256 << 10


class JobRecord(msgspec.Struct):
    terms: Signed
    started_s: float


class Aggregator(Node):
    def __init__(self, setup: AggregatorSetup, host: Host, chunk_bytes: int) -> None:
        super().__init__(host)
        setup.job.require_sites(len(setup.roster.sites))
        check_pods(setup.job, setup.roster)
        self._name = setup.roster.federation
        self.subscription = topics.uplink(self._name, "+")
        record = _job_record(host, setup)
        self._terms = record.terms
        self.federation = Federation(host, setup, record.terms.id, record.started_s, chunk_bytes)
        self.course = Course(self.federation)
        self._ended_s = math.inf
        # Online, and yet to say that it has seen the job end.
        self._staying = {name for name, site in self.federation.sites.items() if site.online}
        window = max(_ALL_WINDOWS_BYTES // len(setup.roster.sites), _LEAST_WINDOW_BYTES)
        for site in self.federation.sites.values():
            site.link.window_bytes = min(window, MAX_WINDOW_BYTES)
        self.federation.chronicle("started")

    @property
    def trains(self) -> bool:
        return self.course.training is not None

    def on_connect(self) -> None:
        for site in self.federation.sites.values():
            site.link.on_connect()
            self.federation.stirred[site.name] = site

    def on_packet(self, topic: str, payload: bytearray) -> None:
        site = self.federation.sites.get(topics.party_of(topic))
        if site is None:
            raise Rejected("unknown_site")
        self.federation.stirred[site.name] = site
        try:
            site.link.receive(payload, partial(self._on_status, site))
        except SecondCopyError as error:
            # One site's word must not stop the job. Its link has already chosen the other copy.
            self.host.drop("second_aggregator", site=site.name, cause=error.cause)

    def advance(self) -> float:
        federation = self.federation
        federation.timers.fire(self.host.now)
        for site in list(federation.stirred.values()):
            self._watch(site)
        self.course.advance()
        federation.changed.clear()
        if self.connected:
            stirred, federation.stirred = federation.stirred, {}
            for site in stirred.values():
                self._send(site)
        if self.course.end:
            self._see_sites_off()
        if any(inquiry.stale for inquiry in self.course.inquiries) and not self.course.end:
            return self.host.now
        return federation.timers.next_s

    def view(self) -> dict[str, Any]:
        return describe(self.federation, self.course, connected=self.connected)

    def _watch(self, site: KnownSite) -> None:
        if self.connected:
            site.link.check_silence()
        if site.online != site.link.online:
            site.online = site.link.online
            self.federation.touch(site)
            if not site.online:
                site.session = b""
                self.federation.announce(site, "offline", quietly=self.course.end is not None)
        staying = site.online and not site.gone and not (site.status and site.status.finished)
        (self._staying.add if staying else self._staying.discard)(site.name)

    def _send(self, site: KnownSite) -> None:
        federation, link = self.federation, site.link
        packets = link.packets(partial(self._brief, site))
        self.host.publish(topics.downlink(self._name, site.name), packets)
        stir = partial(self._stir, site)
        federation.timers.set(f"link/{site.name}", link.wake_s, stir)

    def _stir(self, site: KnownSite) -> None:
        self.federation.stirred[site.name] = site

    def _on_status(self, site: KnownSite, raw: msgspec.Raw) -> None:
        federation, status, record = self.federation, decode(raw, Status), site.record
        returned = site.session != site.link.peer_session
        if returned:
            site.session = site.link.peer_session
            federation.announce(site, "online")
            federation.tell(site)
        federation.touch(site)
        self._take_spending(site, status)
        if status.job != federation.job_id:
            site.status = None
            if record.state == "joined":
                record.state = "opening"
            return
        site.status = status
        site.introduced &= status.state != "opening"
        if status.profile:
            site.introduced = True
            if site.profile is None or not record.sequence:  # After that, offers give the count.
                federation.set_profile(site, status.profile)
            federation.tell(site)
        if status.finished:
            federation.tell(site)
            if self.course.end:
                return
        self._take_state(site, status)
        if self.course.training and not self.course.end:
            self.course.training.on_status(site, status, returned=returned)
        for inquiry in self.course.inquiries:
            inquiry.on_status(site, status)

    def _take_state(self, site: KnownSite, status: Status) -> None:
        # A site that has seen this job end, and dropped its state, has no more to give.
        state = "spent" if status.finished else status.state
        if state in ("joined", "spent") and site.profile is None:
            state = "opening"
        if state != site.record.state:
            site.record.state = state
            self.federation.save(site, before_packets=False)
            self.federation.tell(site)
            self.federation.announce(site, state, quietly=state == "opening")

    def _take_spending(self, site: KnownSite, status: Status) -> None:
        ours, theirs = site.record.spending, status.spending
        if theirs and theirs != ours:
            entries = theirs.open(Spending, site.key).entries
            if ours is None or entries >= ours.read(Spending).entries:
                site.record.spending = theirs
                self.federation.save(site, before_packets=False)

    def _brief(self, site: KnownSite) -> Brief:
        course, training, status = self.course, self.course.training, site.status
        spending = site.record.spending
        questions = (inquiry.asked_of(site) for inquiry in course.inquiries if not course.end)
        return Brief(
            job=self.federation.job_id,
            roster_revision=self.federation.setup.roster.revision,
            terms=None if status else self._terms,
            has_profile=site.introduced,
            spending=None if status and status.spending == spending else spending,
            sequence=site.record.sequence,
            setup=training.setup if training else None,
            tickets=training.groups.tickets_for(site) if training else (),
            verdicts=training.groups.verdicts_for(site) if training else (),
            order=site.order,
            questions=None if course.replaying else tuple(filter(None, questions)),
            end=course.end,
        )

    def _see_sites_off(self) -> None:
        """Stay until the sites that are online have heard the end, or have had time to."""
        federation, now = self.federation, self.host.now
        self._ended_s = min(self._ended_s, now)
        deadline_s = self._ended_s + federation.timing.wait_s
        downloading = (federation.sites[name].link.transferring for name in self._staying)
        if not self._staying or (now >= deadline_s and not any(downloading)):
            self.ending = self.course.ending
        elif now < deadline_s:
            federation.timers.set("farewell", deadline_s, lambda: None)


def _job_record(host: Host, setup: AggregatorSetup) -> JobRecord:
    record = host.get("job", JobRecord)
    if record is None:
        terms = Terms(encode(setup.job), host.entropy(16)).signed_by(setup.identity)
        host.put("job", record := JobRecord(terms, host.now))
        host.flush()
    try:
        stored = decode(record.terms.open(Terms, setup.identity.public).job, Job)
    except Rejected:
        raise FedqError(
            "This folder holds another federation's job.", "Give a new --out."
        ) from None
    tables = [name for name in Job.__struct_fields__ if name != "timing"]
    if changed := [name for name in tables if getattr(stored, name) != getattr(setup.job, name)]:
        raise FedqError(
            f"This folder holds a job with a different [{'], ['.join(changed)}].",
            "Run that job to resume it, or give a new --out. Nothing was changed.",
        )
    return record
