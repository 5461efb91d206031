"""Everything that sites and the aggregator say to each other.

Nothing is an instruction that could be missed. A site restates its whole `Status` and the
aggregator its whole `Brief`, so the newest of each makes up for any that were lost. What a
third party must be able to check (the job, offers, tickets) is `Signed` as well.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar, Generic, Literal, TypeVar

import msgspec
from blake3 import blake3
from msgspec import Meta

from fedq.contract import MAX_TRANSFER_BYTES, Charge, Profile, decode
from fedq.errors import Rejected
from fedq.protocol.identity import Identity, Key, agree, digest, verify
from fedq.protocol.node import Array

B = TypeVar("B", bound="Signable")
O = TypeVar("O", bound="Offer")  # noqa: E741

MAX_QUESTIONS = 4
MAX_OFFER_BYTES = 1024
MAX_CONSENTED_ROSTERS = 8

Id = Annotated[bytes, Meta(max_length=32)]
Natural = Annotated[int, Meta(ge=0, le=2**53)]
Clock = Annotated[float, Meta(ge=0, le=1e15)]
Size = Annotated[int, Meta(ge=0, le=MAX_TRANSFER_BYTES)]
Word = Annotated[str, Meta(max_length=64, pattern=r"^[A-Za-z0-9_./-]*\Z")]
Reason = Annotated[str, Meta(max_length=200, pattern=r"^[ -~]*\Z")]
Range = Annotated[float, Meta(ge=1e-20, le=1e33)]

encode = msgspec.msgpack.encode


def content_hash(content: bytes | Array) -> bytes:
    return blake3(memoryview(content).cast("B") if len(content) else b"").digest()  # type: ignore[arg-type]


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class Signable(Message, frozen=True):
    purpose: ClassVar[str]

    def signed_by(self, identity: Identity) -> "Signed":
        body = encode(self)
        return Signed(body, identity.sign(self.purpose, body))


class Signed(msgspec.Struct, frozen=True, array_like=True, dict=True):
    body: Annotated[bytes, Meta(max_length=1 << 20)]
    signature: Annotated[bytes, Meta(max_length=64)]

    @cached_property
    def id(self) -> bytes:
        return digest("id", self.body)

    def read(self, kind: type[B]) -> B:
        """Without checking the signature."""
        return decode(self.body, kind)

    def verify(self, kind: type[Signable], signer: bytes) -> None:
        verify(signer, kind.purpose, self.body, self.signature)

    def open(self, kind: type[B], signer: bytes) -> B:
        self.verify(kind, signer)
        return self.read(kind)


class Parcel(Message, frozen=True):
    """Announces a transfer."""

    size: Size
    hash: Id

    @classmethod
    def of(cls, content: bytes | Array) -> "Parcel":
        size = len(content) if isinstance(content, bytes) else content.nbytes
        return cls(size, content_hash(content))


class Terms(Signable, frozen=True):
    """One run of a job. Its id names the job everywhere."""

    purpose = "terms"
    job: bytes
    nonce: Id


class Head(Message, frozen=True):
    """A version of the model."""

    version: Natural
    model: Parcel
    previous: Id
    clock: Clock
    ranges: tuple[Range, ...]


class Offer(Signable, frozen=True):
    job: Id
    site: Word
    # The rosters that the site's operator has consented to, newest last.
    rosters: Annotated[tuple[Id, ...], Meta(max_length=MAX_CONSENTED_ROSTERS)]
    key: Key
    # What is being summed. It must be the same for every member.
    subject: Id


def vet_offer(signed: Signed, kind: type[O], signer: bytes) -> O:
    """What an honest aggregator checks, so that one bad offer cannot spoil a ticket."""
    if len(signed.body) > MAX_OFFER_BYTES:
        raise Rejected("oversized")
    offer = signed.open(kind, signer)
    agree(bytes(32), offer.key)  # Refuses a key of low order.
    return offer


class UpdateOffer(Offer, frozen=True):
    purpose = "update offer"
    sequence: Natural
    samples: Annotated[int, Meta(ge=1, le=10**12)]
    base_version: Natural
    base_clock: Clock
    base_hash: Id
    # A hash of the verdicts in the site's memory.
    memory: Id

    @property
    def footing(self) -> tuple[int, float, bytes, bytes]:
        """What the members of a pod must have in common."""
        return self.base_version, self.base_clock, self.base_hash, self.memory


class SumOffer(Offer, frozen=True):
    purpose = "sum offer"
    attempt: Natural
    words: Annotated[int, Meta(ge=0, le=MAX_TRANSFER_BYTES // 8)]


class Ticket(Signable, frozen=True):
    purpose = "ticket"
    job: Id
    roster: Id
    offers: tuple[Signed, ...]
    head: Head | None = None  # For updates only.


@dataclass(frozen=True)
class ReadTicket(Generic[O]):
    """A ticket and its offers, decoded. No signature has been checked."""

    signed: Signed
    body: Ticket
    offers: list[O]

    @classmethod
    def of(cls, signed: Signed, kind: type[O]) -> "ReadTicket[O]":
        body = signed.read(Ticket)
        return cls(signed, body, [offer.read(kind) for offer in body.offers])

    @property
    def members(self) -> list[str]:
        return [offer.site for offer in self.offers]


class Spending(Signable, frozen=True):
    """A site's privacy ledger, by job. The aggregator keeps a copy against restored backups."""

    purpose = "spending"
    dataset: str
    jobs: dict[Word, tuple[Charge, ...]]
    # How many exact sums it has released.
    releases: dict[Word, Natural] = {}

    @property
    def steps(self) -> int:
        return sum(charge.steps for charges in self.jobs.values() for charge in charges)

    @property
    def entries(self) -> int:
        """Of two copies, the newer has more."""
        return self.steps + sum(self.releases.values())


class Answer(Message, frozen=True):
    """Where a site stands on one question."""

    offer: Signed | None = None
    statement: Parcel | None = None
    declined: Reason = ""
    self_mask: Key | None = None


SiteState = Literal["opening", "awaiting_approval", "joined", "spent", "failed", "left"]


class Status(Message, frozen=True):
    job: Id = b""
    roster_revision: Natural = 1
    state: SiteState = "opening"
    profile: Profile | None = None  # Until the brief shows that it arrived.
    spending: Signed | None = None
    sequence: Natural = 0
    training: bool = False
    offer: Signed | None = None
    # Tickets that it has accepted and has no verdict for.
    tickets: Annotated[tuple[Id, ...], Meta(max_length=4096)] = ()
    answers: Annotated[dict[Id, Answer], Meta(max_length=MAX_QUESTIONS)] = {}
    finished: bool = False


class Order(Message, frozen=True):
    """Train update number `sequence` from this model. It voids any earlier, unticketed offer."""

    sequence: Natural
    head: Head
    # A pod whose memories differ starts them afresh, together.
    forget: bool = False


class Landing(Message, frozen=True):
    version: Natural
    clock: Clock  # Before the group was added.
    late_factor: Annotated[float, Meta(gt=0, le=1)]


class Verdict(Message, frozen=True):
    ticket: Id
    landing: Landing | None = None  # None: it expired, or is unknown.


class Asked(Message, frozen=True):
    id: Id
    name: Reason
    payload: Parcel
    attempt: Natural = 0
    ticket: Signed | None = None
    # Every upload is in, so members may release their self-masks.
    complete: bool = False


class End(Message, frozen=True):
    failed: bool = False
    head: Head | None = None  # The final model.


class Brief(Message, frozen=True):
    job: Id
    roster_revision: Natural = 1
    terms: Signed | None = None  # Until the status shows that it arrived.
    has_profile: bool = False
    spending: Signed | None = None
    # The highest sequence number that this site has been seen to use.
    sequence: Natural = 0
    setup: Parcel | None = None
    tickets: tuple[Signed, ...] = ()
    verdicts: tuple[Verdict, ...] = ()
    order: Order | None = None
    # None while the aggregator, just restarted, does not yet know.
    questions: Annotated[tuple[Asked, ...], Meta(max_length=MAX_QUESTIONS)] | None = ()
    end: End | None = None


def stream_name(kind: str, content_id: bytes) -> str:
    return f"{kind}/{content_id[:12].hex()}"


def model_stream(head: Head, sequence: int) -> str:
    return stream_name(f"model/{sequence}", head.model.hash)
