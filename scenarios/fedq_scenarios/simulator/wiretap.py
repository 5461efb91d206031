"""Checks on all that sites send, read with the aggregator's key, against what they had stored."""

from collections.abc import Mapping

import msgspec

from fedq.contract import decode
from fedq.errors import BrokenInvariantError
from fedq.job import Job
from fedq.protocol.identity import Identity, Roster
from fedq.protocol.link import Header
from fedq.protocol.messages import Signed, Spending, Status, Ticket, UpdateOffer, stream_name
from fedq.protocol.node import Commit
from fedq.protocol.sealing import Sealer
from fedq.protocol.transfer import BLOCK_BYTES
from fedq_scenarios.simulator.memory import MemoryStore
from fedq_sites.core.reply import ReplyRecord
from fedq_sites.core.updates import UpdateRecord


def require(condition: object, broken: str) -> None:
    if not condition:
        raise BrokenInvariantError(broken)


def is_mid_upload(header: Header, chunk: memoryview) -> bool:
    """A later chunk of an upload, or its only one."""
    later = header.offset > 0 or len(chunk) % BLOCK_BYTES != 0
    return header.stream.startswith("upload/") and later


class Wiretap:
    def __init__(
        self, job: Job, aggregator: Identity, roster: Roster, stores: Mapping[str, MemoryStore]
    ) -> None:
        self._job, self._stores = job, stores
        self._sealers = {name: Sealer(aggregator, key, bytes) for name, key in roster.sites.items()}
        # By site and stream: the offer that its stored ticket spends, and hashes of what was sent.
        self._accepted: dict[tuple[str, str], bytes] = {}
        self._blocks: dict[tuple[str, str], dict[int, int]] = {}
        self._spent_on: dict[bytes, str] = {}
        self._offered: dict[str, set[bytes]] = {name: set() for name in roster.sites}
        self._stored_offers: set[bytes] = set()
        self._stored_releases: set[bytes] = set()
        self._released_to: dict[tuple[str, bytes], list[str]] = {}

    def on_commit(self, site: str, commit: Commit) -> None:
        for key, value in commit.writes.items():
            if not isinstance(value, bytes) or not key.startswith("job/"):
                continue
            kind, _, rest = key.split("/", 2)[2].partition("/")
            if kind == "update":
                update = msgspec.msgpack.decode(value, type=UpdateRecord)
                self._note(site, update.offer, update.ticket)
            elif kind == "reply" and "/" not in rest:
                self._on_reply(site, msgspec.msgpack.decode(value, type=ReplyRecord))

    def forget(self, site: str) -> None:
        """Its state was lost or set back, and with it what it had released."""
        self._released_to = {key: to for key, to in self._released_to.items() if key[0] != site}

    def on_packet(self, site: str, payload: bytearray) -> bool:
        """Whether it is a chunk from part-way through an upload."""
        raw, chunk = self._sealers[site].unseal(payload)
        header = decode(bytes(raw), Header)
        if header.report:
            self._on_status(site, decode(header.report.state, Status))
        if not header.stream.startswith("upload/"):
            return False
        offer = self._accepted.get((site, header.stream), b"")
        require(offer, f"{site} uploaded for a ticket that it had not stored")
        require(
            self._spent_on.setdefault(offer, header.stream) == header.stream,
            f"{site} put one update into two groups",
        )
        blocks = self._blocks.setdefault((site, header.stream), {})
        for at in range(0, len(chunk), BLOCK_BYTES):
            block = hash(bytes(chunk[at : at + BLOCK_BYTES]))
            same = blocks.setdefault(header.offset + at, block) == block
            require(same, f"{site} put the same masks on different data")
        return is_mid_upload(header, chunk)

    def _note(self, site: str, offer: Signed, ticket: Signed | None) -> None:
        self._stored_offers.add(offer.signature)
        if ticket:
            size = len(ticket.read(Ticket).offers)
            require(size >= self._job.groups.min_size, f"{site} accepted a group of {size}")
            self._accepted[site, stream_name("upload", ticket.id)] = offer.signature

    def _on_reply(self, site: str, reply: ReplyRecord) -> None:
        if attempt := reply.attempt:
            self._note(site, attempt.offer, attempt.ticket)
            if attempt.released:
                self._stored_releases.add(attempt.self_mask)
            if attempt.released and reply.exact:
                first = self._released_to.setdefault((site, reply.content.hash), attempt.members)
                require(first == attempt.members, f"{site} released one input to two sets of sites")

    def _on_status(self, site: str, status: Status) -> None:
        for answer in status.answers.values():
            stored = answer.self_mask is None or answer.self_mask in self._stored_releases
            require(stored, f"{site} released a self-mask before it had stored that")
        if status.offer is None or status.offer.signature in self._offered[site]:
            return
        require(status.offer.signature in self._stored_offers, f"{site} offered before storing")
        self._offered[site].add(status.offer.signature)
        if self._job.private:
            raw = self._stores[site].record("data/default/spending")
            steps = msgspec.msgpack.decode(raw, type=Spending).steps if raw else 0
            paid = steps >= status.offer.read(UpdateOffer).sequence
            require(paid, f"{site} has offered more updates than it has paid for")
