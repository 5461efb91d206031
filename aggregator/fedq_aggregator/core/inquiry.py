"""One question to the sites, until it has an outcome.

A sum goes through offers, a ticket, uploads, and the release of self-masks. Until the release
it can begin a new attempt without a member that never uploaded.
"""

import math
from collections import Counter
from collections.abc import Callable

import msgspec

from fedq.contract import Outcome, Question, Statements, Sum, Unanswered
from fedq.errors import Rejected
from fedq.job import MAX_SUM_SITES
from fedq.protocol.masks import Frame
from fedq.protocol.messages import (
    Answer,
    Asked,
    Parcel,
    ReadTicket,
    Signed,
    Status,
    SumOffer,
    Ticket,
    content_hash,
    stream_name,
    vet_offer,
)
from fedq.protocol.node import Array
from fedq.protocol.transfer import Sink, Source
from fedq_aggregator.core.federation import Federation, KnownSite
from fedq_aggregator.core.uploads import Uploads

MAX_STATEMENT_BYTES = 2 << 30
# A site that has cost this many attempts is left out.
_STRIKES = 3


class InquiryRecord(msgspec.Struct):
    attempt: int = 0
    answers: dict[str, Answer] = {}
    ticket: Signed | None = None
    released: bool = False


class Inquiry:
    def __init__(
        self,
        federation: Federation,
        question: Question,
        asked: Asked,
        on_outcome: Callable[[Outcome], None],
    ) -> None:
        self._federation, self._host = federation, federation.host
        self.question, self._asked, self._on_outcome = question, asked, on_outcome
        self.waiting_for: list[str] = []
        self._key = f"inquiry/{asked.id.hex()}"
        self._record = self._host.get(self._key, InquiryRecord) or InquiryRecord()
        self._offers: dict[str, SumOffer] = {}
        self._statements: dict[str, bytes] = {}
        self._members: dict[str, Signed] = {}
        self._uploads: Uploads | None = None
        self._strikes: Counter[str] = Counter()
        self._progress_s, self._enough_s = self._host.now, math.inf
        self.stale, self._decided = True, False
        source = Source.of(question.payload)
        for site in federation.sites.values():
            site.link.provide(stream_name("question", asked.id), source)
        answers, self._record.answers = self._record.answers, {}
        for name, answer in answers.items():
            if name in federation.sites and not answer.declined:
                self._take(federation.sites[name], answer)
        if self._record.ticket:
            self._collect(self._record.ticket)
        federation.tell_all()

    def asked_of(self, site: KnownSite) -> Asked | None:
        sites, uploads = self.question.sites, self._uploads
        if not site.in_job or (sites is not None and site.name not in sites):
            return None
        if uploads is None or site.name not in self._members:
            return msgspec.structs.replace(self._asked, attempt=self._record.attempt)
        return msgspec.structs.replace(
            self._asked,
            attempt=self._record.attempt,
            ticket=None if uploads.begun(site.name) else self._record.ticket,
            complete=not uploads.missing,
        )

    def on_status(self, site: KnownSite, status: Status) -> None:
        answer = status.answers.get(self._asked.id)
        if answer is not None and self.asked_of(site) and not self._decided:
            self._take(site, answer)

    def stir(self) -> None:
        self.stale = not self._decided

    def advance(self) -> None:
        if self.stale:
            self.stale = False
            if (outcome := self._decide()) is not None:
                self._decided, self.stale, self.waiting_for = True, False, []
                self._on_outcome(outcome)

    def close(self) -> None:
        self._federation.timers.cancel(self._key)
        self._host.delete_under(self._key)
        if self._uploads:
            self._uploads.close()
        for site in self._federation.sites.values():
            site.link.forget(stream_name("question", self._asked.id))
            site.link.forget(stream_name("statement", self._asked.id))

    # Answers

    def _take(self, site: KnownSite, answer: Answer) -> None:
        if answer == self._record.answers.get(site.name) or self._strikes[site.name] >= _STRIKES:
            return
        self._offers.pop(site.name, None)
        try:
            if answer.offer and self.question.summed:
                offer = vet_offer(answer.offer, SumOffer, site.key)
                if (offer.job, offer.site) != (self._federation.job_id, site.name):
                    raise Rejected("bad_offer")
                if offer.attempt == self._record.attempt:
                    self._offers[site.name] = offer
            elif answer.statement and not self.question.summed:
                self._fetch_statement(site, answer.statement)
            elif answer.offer or answer.statement:
                raise Rejected("wrong_kind_of_answer")
        except Rejected as rejection:
            self._host.drop(rejection.reason, site=site.name)
            answer = Answer(declined=rejection.reason)
        self._record.answers[site.name] = answer
        self._record.released |= answer.self_mask is not None
        self._host.put(self._key, self._record, before_packets=False)
        self._progressed()

    def _fetch_statement(self, site: KnownSite, parcel: Parcel) -> None:
        if parcel.size > MAX_STATEMENT_BYTES:
            raise Rejected("oversized")
        key = f"{self._key}/statement/{site.name}"

        def arrived(content: Array) -> None:
            if content_hash(content) == parcel.hash:
                self._statements[site.name] = content.tobytes()
                self._host.put(key, content, before_packets=False)
                self._progressed()

        if (stored := self._host.array(key)) is not None:
            arrived(stored)
        if site.name not in self._statements:
            stream = stream_name("statement", self._asked.id)
            site.link.expect(stream, Sink.collecting(parcel.size, arrived))
            self._federation.tell(site)

    def _progressed(self) -> None:
        self._progress_s = self._host.now
        self.stir()

    # Deciding

    @property
    def _needed(self) -> int | None:
        enough, least = self.question.enough, self._federation.job.groups.min_size
        return max(enough, least) if enough is not None and self.question.summed else enough

    def _decide(self) -> Outcome | None:
        sites, named = self._federation.sites, self.question.sites
        asked = list(named) if named is not None else [n for n in sites if sites[n].in_job]
        out = {}
        for name in asked:
            if name not in sites or sites[name].gone:
                out[name] = "left"
            elif (answer := self._record.answers.get(name)) and answer.declined:
                out[name] = answer.declined
        outcome = self._complete(self._uploads, out) if self._uploads else self._gather(asked, out)
        progress_s = max(self._progress_s, self._uploads.progress_s if self._uploads else 0)
        if outcome is None and self._passed(progress_s + self._federation.timing.expire_s):
            absent = dict.fromkeys(self.waiting_for, "absent")
            return Unanswered(absent | out, self._record.released)
        return outcome

    def _gather(self, asked: list[str], out: dict[str, str]) -> Outcome | None:
        federation, needed = self._federation, self._needed
        answered = self._agreeing(out) if self.question.summed else sorted(self._statements)
        heard = {*self._offers, *answered, *out}
        self.waiting_for = pending = [name for name in asked if name not in heard]
        if not pending:
            out |= {name: "disagrees" for name in self._offers if name not in answered} | out
        if needed is None:
            if out and not any(federation.sites[name].online for name in pending):
                return Unanswered(out, self._record.released)
            if pending:
                return None
            needed = federation.job.groups.min_size if self.question.summed else 0
        if len(answered) < needed:
            self._enough_s = math.inf
            hopeless = len(asked) - len(out) < needed or not pending
            return Unanswered(out, self._record.released) if hopeless else None
        self._enough_s = min(self._enough_s, self._host.now)
        waited = self._passed(self._enough_s + federation.timing.wait_s)
        if pending and not waited and len(answered) < MAX_SUM_SITES:
            return None
        if not self.question.summed:
            return Statements({name: self._statements[name] for name in answered})
        online = [name for name in answered if federation.sites[name].online]
        if self._needed is not None:
            answered = (online if len(online) >= needed else answered)[:MAX_SUM_SITES]
        return self._issue_ticket(answered)

    def _agreeing(self, out: dict[str, str]) -> list[str]:
        subjects = {
            n: (o.subject, o.words) for n, o in sorted(self._offers.items()) if n not in out
        }
        commonest = [subject for subject, _ in Counter(subjects.values()).most_common(1)]
        return [name for name, subject in subjects.items() if subject in commonest]

    def _issue_ticket(self, names: list[str]) -> Outcome | None:
        federation = self._federation
        for roster in reversed(federation.setup.rosters):
            agreed = [n for n in names if roster.hash in self._offers[n].rosters]
            if len(agreed) >= (self._needed or len(names)):
                offers = tuple(o for n in agreed if (o := self._record.answers[n].offer))
                ticket = Ticket(federation.job_id, roster.hash, offers)
                self._record.ticket = ticket.signed_by(federation.setup.identity)
                self._host.put(self._key, self._record)
                self._collect(self._record.ticket)
                return None
        current = federation.setup.roster.hash
        behind = [name for name in names if current not in self._offers[name].rosters]
        return Unanswered(dict.fromkeys(behind, "other_roster"))

    def _collect(self, signed: Signed) -> None:
        ticket = ReadTicket.of(signed, SumOffer)
        self._members = dict(zip(ticket.members, ticket.body.offers, strict=True))
        frame, sites = Frame((64, ticket.offers[0].words)), ticket.members
        self._uploads = Uploads(self._federation, signed.id, frame, sites, self._on_upload)
        self.waiting_for = sites
        self._tell_members()
        self._progressed()

    def _on_upload(self) -> None:
        self._progressed()
        if self._uploads and not self._uploads.missing:
            self._tell_members()

    def _tell_members(self) -> None:
        for name in self._members:
            if member := self._federation.sites.get(name):
                self._federation.tell(member)

    def _complete(self, uploads: Uploads, out: dict[str, str]) -> Outcome | None:
        sites, record = self._federation.sites, self._record
        answers = {name: record.answers.get(name, Answer()) for name in self._members}
        held = [name for name in answers if answers[name].offer == self._members[name]]
        masks = {name: mask for name in held if (mask := answers[name].self_mask)}
        self.waiting_for = uploads.missing or [name for name in answers if name not in masks]
        if not self.waiting_for:
            if (sums := uploads.unmask(list(masks.values()))) is None:
                return Unanswered(dict.fromkeys(masks, "masks_did_not_cancel"), released=True)
            sums[0].flags.writeable = False
            return Sum(tuple(masks), sums[0])
        gone = {n: "left" for n in answers if n not in sites or sites[n].gone}
        dropped = {n: why for n, why in (gone | out).items() if n in answers and n not in masks}
        late = [n for n in self.waiting_for if n not in dropped] if self._others_suffice() else []
        if (dropped or late) and (self._needed is None or not uploads.missing):
            missing = dict.fromkeys(late, "absent") | dropped
            return Unanswered(missing, record.released or not uploads.missing)
        if dropped or late or len(held) < len(answers):
            self._try_again([name for name in answers if name in late or name not in held])
        return None

    def _others_suffice(self) -> bool:
        """Whether to give up on late members, which only helps if enough others are here."""
        sites, uploads = self._federation.sites, self._uploads
        others = sum(sites[n].online for n in self._offers if n not in self.waiting_for)
        progress_s = max(self._progress_s, uploads.progress_s if uploads else 0)
        # Longer each time, in case the others only seem to be here.
        waited = self._passed(
            progress_s + self._federation.timing.wait_s * (1 + self._record.attempt)
        )
        return self._needed is not None and others >= self._needed and waited

    def _try_again(self, at_fault: list[str]) -> None:
        self._strikes.update(at_fault)
        for name in (name for name in at_fault if self._strikes[name] >= _STRIKES):
            self._record.answers[name] = Answer(declined="unreliable")
        if self._uploads:
            self._uploads.close()
        declined = {n: a for n, a in self._record.answers.items() if a.declined}
        self._record = InquiryRecord(
            self._record.attempt + 1, declined, None, self._record.released
        )
        self._host.put(self._key, self._record)
        self._uploads, self._members, self._offers, self._enough_s = None, {}, {}, math.inf
        self._federation.tell_all()
        self._progressed()

    def _passed(self, deadline_s: float) -> bool:
        if self._host.now < deadline_s:
            self._federation.timers.set(self._key, deadline_s, self.stir)
        return self._host.now >= deadline_s
