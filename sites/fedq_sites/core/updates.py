"""A site's updates, from the order to train until the verdict.

- An update is paid for and stored before it is offered.
- It is spent on the first ticket that is accepted, durably and for good: one update under
  several weightings could be solved for.
- Its upload is always made anew from what is stored. If that is damaged, the site withdraws.
"""

from dataclasses import dataclass, field

import msgspec

from fedq.contract import Learner
from fedq.errors import Rejected
from fedq.protocol import rule
from fedq.protocol.encoding import Encoder, Grid, Rounding, Values
from fedq.protocol.layout import Layout
from fedq.protocol.messages import (
    Brief,
    Head,
    Order,
    ReadTicket,
    Signed,
    UpdateOffer,
    Verdict,
    model_stream,
    stream_name,
)
from fedq.protocol.node import Array
from fedq_sites.core.download import Download
from fedq_sites.core.memory import Memory
from fedq_sites.core.seat import Seat
from fedq_sites.core.tickets import check_update_ticket, provide_upload, sign_offer
from fedq_sites.core.training import train


class Progress(msgspec.Struct):
    samples: int = 0  # Fixed by the first offer.
    sequence: int = 0
    landed: int = 0


class UpdateRecord(msgspec.Struct):
    offer: Signed
    secret: bytes
    peaks: list[float]
    unchanged: list[int]
    ticket: Signed | None = None


@dataclass
class Update:
    key: str
    record: UpdateRecord = field(repr=False)
    values: Array = field(repr=False)
    rounding: Rounding | None = None


class Updates:
    def __init__(self, seat: Seat, layout: Layout, subject: bytes) -> None:
        self._seat, self._host, self._layout, self._subject = seat, seat.host, layout, subject
        self.learner: Learner | None = None
        self.progress = seat.host.get(seat.prefix + "progress", Progress) or Progress()
        self.memory = Memory(seat.host, seat.prefix, layout)
        self.offered: Update | None = None
        self.spent: dict[bytes, Update] = {}
        self.training = False
        self._order: Order | None = None
        self._download = Download(seat.link, self.train_if_ready)
        for key in seat.host.keys(seat.prefix + "update/"):
            if not key.endswith("/values"):
                self._restore(key)

    @property
    def busy(self) -> bool:
        return self.training or self._download.content is not None

    @property
    def out_of_budget(self) -> bool:
        return self.learner is not None and not self._seat.can_afford(self.learner.charge)

    def on_brief(self, brief: Brief) -> None:
        if brief.sequence > self.progress.sequence:
            self._catch_up(brief.sequence)
        for verdict in brief.verdicts:
            if update := self.spent.get(verdict.ticket):
                self._on_verdict(update, verdict)
        for ticket in brief.tickets:
            if ticket.id not in self.spent:
                self._accept(ticket)
        self._follow(brief.order)

    def _restore(self, key: str) -> None:
        record, values = self._host.get(key, UpdateRecord), self._host.array(key + "/values")
        if record is None or values is None:
            self._host.log("warning", "withdrew an update whose stored copy is damaged")
            self._host.delete_under(key)
        elif record.ticket:
            self._serve(Update(key, record, values), ReadTicket.of(record.ticket, UpdateOffer))
        elif record.offer.read(UpdateOffer).rosters == self._seat.rosters:
            self.offered = Update(key, record, values)
        else:
            self._host.delete_under(key)

    def _catch_up(self, sequence: int) -> None:
        self._host.log("warning", "state is older than our last offer; dropped the work in flight")
        for update in [*self.spent.values(), *filter(None, [self.offered])]:
            self._drop(update)
        self.progress.sequence = sequence
        self._save_progress()

    # Training

    def _follow(self, order: Order | None) -> None:
        if self.training or (order and order.sequence != self.progress.sequence + 1):
            return
        self._order = order
        if order is None:
            self._download.cancel()
            return
        if self.offered:
            self._drop(self.offered)
        self._download.fetch(model_stream(order.head, order.sequence), order.head.model)
        self.train_if_ready()

    def train_if_ready(self) -> None:
        order, learner, layout = self._order, self.learner, self._layout
        if order is None or learner is None or self.out_of_budget:
            return
        if (packed := self._download.take()) is None:
            return
        if order.forget:
            self.memory.clear()
        self.training, self._order = True, None
        memory, memory_hash = self.memory.values, self.memory.hash
        bits, age = self._seat.job.groups.bits, self.memory.age_at(order.head.clock)
        self._seat.start(
            "training",
            lambda: train(learner, layout, layout.unpack(packed, bits), memory, age),
            lambda trained: self._offer(order.head, memory_hash, learner, trained),
        )

    def _offer(self, base: Head, memory_hash: bytes, learner: Learner, values: Values) -> None:
        seat, progress = self._seat, self.progress
        self.training = False
        self._download.cancel()
        seat.link.restate()
        if seat.participant is None or self.out_of_budget:
            return
        seat.pay(learner.charge)
        progress.sequence += 1
        progress.samples = progress.samples or seat.participant.profile.samples
        secret = self._host.entropy(32)
        offer = sign_offer(
            seat,
            UpdateOffer,
            secret,
            self._subject,
            sequence=progress.sequence,
            samples=progress.samples,
            base_version=base.version,
            base_clock=base.clock,
            base_hash=base.model.hash,
            memory=memory_hash,
        )
        record = UpdateRecord(offer, secret, list(values.peaks), list(values.unchanged))
        self.offered = Update(f"{seat.prefix}update/{progress.sequence:012}", record, values.flat)
        self._host.put(self.offered.key, record)
        self._host.put(self.offered.key + "/values", values.flat)
        self._save_progress()
        seat.audit(
            "offer",
            "an update is ready",
            update=progress.sequence,
            base_version=base.version,
            charge=learner.charge,
        )

    # Tickets and verdicts

    def _accept(self, signed: Signed) -> None:
        update = self.offered
        if update is None or update.record.offer.body not in signed.body:
            return self._host.drop("no_unspent_offer")
        try:
            ticket = ReadTicket.of(signed, UpdateOffer)
            check_update_ticket(self._seat, ticket, update.record.offer, len(self._layout.tensors))
            self._serve(update, ticket)
        except Rejected as refusal:
            # Withdrawing tells an honest aggregator that the group cannot land.
            self._host.drop(refusal.reason)
            return self._drop(update)
        update.record.ticket, self.offered = signed, None
        self._host.put(update.key, update.record)
        self._seat.link.restate()
        return self._seat.audit(
            "masked update",
            "a valid ticket",
            update=self.progress.sequence,
            ticket=signed.id[:8].hex(),
            members=ticket.members,
        )

    def _serve(self, update: Update, ticket: ReadTicket[UpdateOffer]) -> None:
        head, offers, record = ticket.body.head, ticket.offers, update.record
        if head is None:
            raise Rejected("bad_head")
        me = ticket.body.offers.index(record.offer)
        grid = Grid(self._layout, self._seat.job.groups.bits, head.ranges, len(offers))
        weight = rule.staleness_weight(head.clock - offers[me].base_clock)
        values = Values(update.values, record.peaks, record.unchanged)
        encoder = Encoder(grid, values, rule.shares(offers)[me], weight, record.secret)
        provide_upload(self._seat, ticket, record.secret, grid.frame, encoder.fills)
        update.rounding = encoder.rounding
        self.spent[ticket.signed.id] = update

    def _on_verdict(self, update: Update, verdict: Verdict) -> None:
        if verdict.landing:
            self.progress.landed += 1
            self._save_progress()
            # Under differential privacy there is no memory: it would replay noise.
            if update.rounding and not self._seat.job.private:
                self._close(update)
                key, ticket = update.key + "/values", verdict.ticket
                return self.memory.add(key, update.values, update.rounding, ticket, verdict.landing)
        return self._drop(update)

    def _drop(self, update: Update) -> None:
        self._close(update)
        self._host.put(update.key + "/values", None)

    def _close(self, update: Update) -> None:
        if update is self.offered:
            self.offered = None
            self._seat.link.restate()
        elif ticket := update.record.ticket:
            del self.spent[ticket.id]
            self._seat.link.forget(stream_name("upload", ticket.id))
        self._host.put(update.key, None)

    def _save_progress(self) -> None:
        self._host.put(self._seat.prefix + "progress", self.progress)
