"""A site's reply to one question: a statement, or its part in a one-off sum.

A sum's input cannot be redrawn, so its upload carries a self-mask beside the pairwise ones.

- Until the self-mask is released the upload is noise to everyone, so the site may destroy it
  and offer the same values to other members.
- Exact values are released to one set of sites only, in this job or any later one.
- Noised values are paid for once, before they are offered.
"""

import msgspec
import numpy as np

from fedq.contract import (
    RELEASED_ELSEWHERE,
    RELEASES_FORGOTTEN,
    Contribution,
    Participant,
    Statement,
)
from fedq.errors import Rejected
from fedq.protocol.identity import digest
from fedq.protocol.masks import Frame, Mask
from fedq.protocol.messages import (
    Answer,
    Asked,
    Parcel,
    ReadTicket,
    Signed,
    SumOffer,
    Ticket,
    stream_name,
)
from fedq.protocol.node import Array
from fedq.protocol.transfer import Source
from fedq_sites.core.download import Download
from fedq_sites.core.seat import Seat
from fedq_sites.core.tickets import check_sum_ticket, provide_upload, sign_offer

_LIFTING = "To allow it, approve the job's next run with `fedq site approve --release-again`."


class Attempt(msgspec.Struct):
    number: int
    offer: Signed
    secret: bytes
    self_mask: bytes
    ticket: Signed | None = None
    members: list[str] = []
    released: bool = False


class ReplyRecord(msgspec.Struct):
    content: Parcel
    summed: bool
    subject: bytes = b""
    exact: bool = True
    required_members: list[str] | None = None
    # How often notes had been stored when this answer was begun; None if it has none.
    notes_seen: int | None = None
    attempt: Attempt | None = None


class Reply:
    def __init__(self, seat: Seat, question: bytes) -> None:
        self._seat, self._host, self._question = seat, seat.host, question
        self._key = f"{seat.prefix}reply/{question.hex()}"
        self._data = f"data/{seat.setup.dataset}/"
        self._download = Download(seat.link, self._answer)
        self._asked: Asked | None = None
        self._declined = self._stream = ""
        self._content = self._host.array(self._key + "/content")
        self._record = self._host.get(self._key, ReplyRecord) if self._content is not None else None
        self._serve()

    @property
    def answer(self) -> Answer:
        record = self._record
        if self._declined or record is None:
            return Answer(declined=self._declined)
        if (attempt := record.attempt) is None:
            return Answer(statement=None if record.summed else record.content)
        return Answer(
            offer=attempt.offer, self_mask=attempt.self_mask if attempt.released else None
        )

    def follow(self, asked: Asked) -> None:
        self._asked = asked
        if self._declined:
            return
        try:
            if self._record is None:
                if self._download.fetch(stream_name("question", asked.id), asked.payload):
                    self._seat.link.restate()
            elif self._record.summed:
                self._take_part(asked, self._record)
        except Rejected as refusal:
            self._decline(refusal.reason)

    def close(self) -> None:
        self._asked = self._content = None  # At once: a sum can be most of the memory in use.
        self._download.cancel()
        self._seat.link.forget(self._stream)
        for suffix in "", "/content", "/notes":
            self._host.put(self._key + suffix, None)

    # Working out the answer

    def _answer(self) -> None:
        asked, participant, payload = self._asked, self._seat.participant, self._download.take()
        if asked is None or participant is None or payload is None:
            return
        notes_seen = self._notes_count()
        self._seat.start(
            "answer",
            lambda: _work_out(participant, asked.name, payload),
            lambda result: self._keep(asked, notes_seen, result),
        )

    def _keep(
        self,
        asked: Asked,
        notes_seen: int,
        result: "tuple[Contribution | None, Array, Parcel] | str",
    ) -> None:
        if self._asked is None or self._record:
            return None
        if isinstance(result, str):
            return self._decline(result)
        contribution, content, parcel = result
        record = ReplyRecord(parcel, summed=contribution is not None)
        if contribution is None:
            self._seat.audit("statement", f"question {asked.name}", bytes=parcel.size)
        elif not self._seat.can_afford(contribution.charge):
            return self._decline("out_of_budget")
        else:
            self._seat.pay(contribution.charge)
            parts = asked.name.encode(), asked.payload.hash, contribution.context
            record.subject, record.exact = digest("subject", *parts), contribution.charge is None
            if contribution.members is not None:
                record.required_members = sorted(contribution.members)
            if contribution.notes:
                record.notes_seen = notes_seen
                self._host.put(self._key + "/notes", dict(contribution.notes))
            self._seat.audit("offer", f"question {asked.name}", charge=contribution.charge)
        self._record, self._content = record, content
        self._host.put(self._key + "/content", content)
        self._save()
        self._serve()
        return self.follow(self._asked)

    def _decline(self, reason: str) -> None:
        self._declined = reason.encode("ascii", "replace").decode().replace("\n", " ")[:200]
        name = self._asked.name if self._asked else ""
        held_back = reason in (RELEASED_ELSEWHERE, RELEASES_FORGOTTEN)
        remedy = {"remedy": _LIFTING} if held_back else {}
        self._host.log("warning", "declined a question", question=name, reason=reason, **remedy)
        self._seat.audit("refusal", f"question {name}", reason=self._declined)
        self._seat.link.forget(self._stream)
        self._seat.link.restate()

    # The sum

    def _take_part(self, asked: Asked, record: ReplyRecord) -> None:
        attempt = record.attempt
        if attempt is None or asked.attempt != attempt.number:
            self._offer(asked, record)
        elif attempt.ticket is None:
            if asked.ticket and attempt.offer in asked.ticket.read(Ticket).offers:
                self._accept(asked, record, attempt, asked.ticket)
        elif asked.complete and not attempt.released:
            self._release(asked, record, attempt)

    def _offer(self, asked: Asked, record: ReplyRecord) -> None:
        """The one write that makes the new offer also destroys the last attempt's self-mask."""
        seat, secret = self._seat, self._host.entropy(32)
        words = record.content.size // 8
        offer = sign_offer(
            seat, SumOffer, secret, record.subject, attempt=asked.attempt, words=words
        )
        record.attempt = Attempt(asked.attempt, offer, secret, self._host.entropy(32))
        seat.link.forget(self._stream)
        self._save()

    def _accept(self, asked: Asked, record: ReplyRecord, attempt: Attempt, signed: Signed) -> None:
        ticket = ReadTicket.of(signed, SumOffer)
        check_sum_ticket(self._seat, ticket, attempt.offer)
        members = sorted(ticket.members)
        if record.required_members not in (None, members):
            raise Rejected("other_members")
        self._check_never_released_elsewhere(record, members)
        self._serve_upload(attempt, ticket)
        attempt.ticket, attempt.members = signed, members
        self._save()
        self._seat.audit("masked values", f"question {asked.name}", members=members)

    def _release(self, asked: Asked, record: ReplyRecord, attempt: Attempt) -> None:
        self._check_never_released_elsewhere(record, attempt.members)
        if record.notes_seen is not None:
            if record.notes_seen != self._notes_count():
                raise Rejected("overtaken_by_another_release")
            if (notes := self._host.get(self._key + "/notes", dict[str, bytes])) is None:
                raise Rejected("notes_lost")
            for name, note in notes.items():
                self._host.put(f"{self._data}note/{name}", note)
            record.notes_seen += 1
            self._host.put(self._data + "notes", record.notes_seen)
            self._host.flush()
        if record.exact:
            self._host.put(self._released_key(record), attempt.members)
            self._seat.ledger.count_release(self._seat.id.hex())
            if self._seat.grant.release_again:
                self._seat.ledger.write_off_forgotten_releases()
        attempt.released = True
        self._save()
        self._seat.audit("self-mask", f"question {asked.name} has every upload")

    def _check_never_released_elsewhere(self, record: ReplyRecord, members: list[str]) -> None:
        # Sums of the same values over two sets of sites subtract.
        seat, earlier = self._seat, self._host.get(self._released_key(record), list[str])
        if seat.grant.release_again:
            return
        if earlier not in (None, members):
            raise Rejected(RELEASED_ELSEWHERE)
        if record.exact and seat.ledger.has_forgotten_releases(apart_from=seat.id.hex()):
            raise Rejected(RELEASES_FORGOTTEN)

    def _serve(self) -> None:
        record = self._record
        if record and self._content is not None and not record.summed:
            self._stream = stream_name("statement", self._question)
            self._seat.link.provide(self._stream, Source.of(self._content))
        elif record and record.attempt and record.attempt.ticket:
            self._serve_upload(record.attempt, ReadTicket.of(record.attempt.ticket, SumOffer))

    def _serve_upload(self, attempt: Attempt, ticket: ReadTicket[SumOffer]) -> None:
        values = np.asarray(self._content)

        def fill(index: int, words: Array) -> None:
            words[:] = values[index : index + words.size]

        frame, self_mask = Frame((64, values.size)), Mask(attempt.self_mask)
        self._stream = provide_upload(self._seat, ticket, attempt.secret, frame, [fill], self_mask)

    def _released_key(self, record: ReplyRecord) -> str:
        return f"{self._data}released/{record.content.hash.hex()}"

    def _notes_count(self) -> int:
        return self._host.get(self._data + "notes", int) or 0

    def _save(self) -> None:
        self._host.put(self._key, self._record)
        self._seat.link.restate()


def _work_out(
    participant: Participant, name: str, payload: Array
) -> tuple[Contribution | None, Array, Parcel] | str:
    """The answer with its bytes, or the reason for declining."""
    try:
        answer = participant.answer(name, payload.tobytes())
    except Rejected as refusal:
        return refusal.reason
    if isinstance(answer, Statement):
        return None, np.frombuffer(answer.body, np.uint8), Parcel.of(answer.body)
    values = np.ascontiguousarray(answer.values, "<i8").reshape(-1)
    return answer, values, Parcel.of(values)
