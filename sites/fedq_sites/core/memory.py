"""What a site has had landed, each contribution times the age at which it did."""

import msgspec
import numpy as np

from fedq.protocol import rule
from fedq.protocol.encoding import Encoder
from fedq.protocol.identity import digest
from fedq.protocol.messages import Landing, encode
from fedq.protocol.node import Array, Host


class MemoryRecord(msgspec.Struct):
    # Of the verdicts in it. The members of a pod must agree on it.
    hash: bytes = b""
    newest_clock: float = 0.0


class Memory:
    def __init__(self, host: Host, prefix: str) -> None:
        self._host, self._key = host, prefix + "memory"
        # Replaced, never changed, so training may read it while a verdict comes.
        self.values = host.array(self._key)
        # If it is damaged it starts afresh, and fading heals the aggregator's copy in time.
        record = None if self.values is None else host.get(self._key + "/record", MemoryRecord)
        self._record = record or MemoryRecord()

    @property
    def hash(self) -> bytes:
        return self._record.hash

    def age_at(self, clock: float) -> float:
        """Never younger than what it holds, or a false clock would amplify it past the others."""
        return rule.age(max(clock, self._record.newest_clock))

    def add(self, encoder: Encoder, space: Array, ticket: bytes, landing: Landing) -> None:
        """`space` holds the update's values. They are done with, so the memory is built in it."""
        worth = landing.late_factor * rule.age(landing.clock)
        for span, words, unit in encoder.sent():
            np.multiply(words, worth * unit, out=space[span])
            if self.values is not None:
                space[span] += self.values[span]
        verdicts = digest("memory", self.hash, ticket, encode(landing))
        self._set(space, MemoryRecord(verdicts, max(self._record.newest_clock, landing.clock)))

    def clear(self) -> None:
        self._set(None, MemoryRecord())

    def _set(self, values: Array | None, record: MemoryRecord) -> None:
        self.values, self._record = values, record
        self._host.put(self._key, values)
        self._host.put(self._key + "/record", record)
