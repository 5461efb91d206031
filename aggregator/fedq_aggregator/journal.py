"""Recording all that goes into a live aggregator, so that its run can be replayed exactly.

Entries are stored in the same commits as the state, so after any crash the journal holds just
the commits that the state does. It holds only what the aggregator saw, masked uploads included,
and is as private as its state folder.
"""

import msgspec

from fedq.job import Job
from fedq.protocol.identity import Roster
from fedq.protocol.masks import KeyedEntropy
from fedq.protocol.messages import Signed, encode
from fedq.protocol.node import Commit, Effects, Event, Finished, Host
from fedq_aggregator.core.aggregator import Aggregator
from fedq_aggregator.core.setup import AggregatorSetup

JOURNAL_VERSION = 1
LOG = "journal"
MAX_JOURNAL_BYTES = 512 << 20
# An upload can go on for long without a commit, and must not pile up in memory.
PENDING_BYTES = 8 << 20
_SIZE_KEY = "journal_bytes"


class Boot(msgspec.Struct, tag=True):
    now: float
    seed: bytes
    rosters: tuple[Roster, ...]
    job: Job
    earlier_model: bytes | None
    wait_for_all: bool
    spending: dict[str, Signed]
    chunk_bytes: int
    format: int = JOURNAL_VERSION


class Handle(msgspec.Struct, tag=True):
    now: float
    event: Event


class Poll(msgspec.Struct, tag=True):
    now: float
    # Of the effects, so that a replay can name the first step that differs.
    digest: bytes


class Full(msgspec.Struct, tag=True):
    """The run went on, unrecorded."""


Entry = Boot | Handle | Poll | Full


class Journal(Aggregator):
    def __init__(self, setup: AggregatorSetup, host: Host, chunk_bytes: int) -> None:
        boot = Boot(
            host.now,
            host.entropy(32),
            setup.rosters,
            setup.job,
            setup.earlier_model,
            setup.wait_for_all,
            dict(setup.spending),
            chunk_bytes,
        )
        self._pending: list[bytes] = []
        self._bytes = self._stored_bytes = host.get(_SIZE_KEY, int) or 0
        self._record(boot)
        super().__init__(setup, Host(host.stored, KeyedEntropy(boot.seed), host.now), chunk_bytes)

    def handle(self, now: float, event: Event) -> None:
        # A replay does the work again, so its result is not kept.
        self._record(Handle(now, Finished(event.work) if isinstance(event, Finished) else event))
        super().handle(now, event)

    def poll(self, now: float) -> Effects:
        effects = super().poll(now)
        if not self._full:
            self._record(Poll(now, effects.digest()))
        due = effects.commit or self._full or self._bytes - self._stored_bytes > PENDING_BYTES
        if self._pending and due:
            commit = effects.commit = effects.commit or Commit({}, [])
            commit.writes[_SIZE_KEY] = encode(self._bytes)
            commit.lines += [(LOG, entry) for entry in self._pending]
            self._pending, self._stored_bytes = [], self._bytes
        return effects

    @property
    def _full(self) -> bool:
        return self._bytes > MAX_JOURNAL_BYTES

    def _record(self, entry: Entry) -> None:
        if not self._full:
            self._pending.append(encode(entry))
            self._bytes += len(self._pending[-1])
            if self._full:
                self._pending.append(encode(Full()))
