"""Recording all that goes into a live aggregator, so that its run can be replayed exactly.

Entries are stored in the same commits as the state, so after any crash the journal ends just
where the state does. A journal holds only what the aggregator saw, and is as private as its
state folder.
"""

import msgspec

from fedq.job import Job
from fedq.protocol.identity import Roster
from fedq.protocol.masks import KeyedEntropy
from fedq.protocol.messages import Signed, encode
from fedq.protocol.node import Effects, Event, Finished, Host
from fedq_aggregator.core.aggregator import Aggregator
from fedq_aggregator.core.setup import AggregatorSetup

LOG = "journal"


class Boot(msgspec.Struct, tag=True):
    now: float
    seed: bytes
    rosters: tuple[Roster, ...]
    job: Job
    earlier_model: bytes | None
    wait_for_all: bool
    spending: dict[str, Signed]
    chunk_bytes: int


class Handle(msgspec.Struct, tag=True):
    now: float
    event: Event


class Poll(msgspec.Struct, tag=True):
    now: float
    # Of the effects, so that a replay can name the first step that differs.
    digest: bytes


Entry = Boot | Handle | Poll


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
        self._entries = [encode(boot)]
        super().__init__(setup, Host(host.stored, KeyedEntropy(boot.seed), host.now), chunk_bytes)

    def handle(self, now: float, event: Event) -> None:
        # A replay does the work again, so its result is not kept.
        self._entries.append(
            encode(Handle(now, Finished(event.work) if isinstance(event, Finished) else event))
        )
        super().handle(now, event)

    def poll(self, now: float) -> Effects:
        effects = super().poll(now)
        self._entries.append(encode(Poll(now, effects.digest())))
        if effects.commit:
            effects.commit.lines += [(LOG, entry) for entry in self._entries]
            self._entries = []
        return effects
