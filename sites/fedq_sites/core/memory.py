"""What a site has had landed, each contribution times the age at which it did.

It is as large as the model, and a landed update's values are on disk already. So those are kept,
and the memory is written only now and then. A restart adds them again, to the same bits.
"""

import msgspec
import numpy as np

from fedq.protocol import rule
from fedq.protocol.encoding import Rounding
from fedq.protocol.identity import digest
from fedq.protocol.layout import Layout
from fedq.protocol.messages import Landing, encode
from fedq.protocol.node import Array, Host

_MOST_UNWRITTEN = 3


class Landed(msgspec.Struct):
    key: str  # Of its stored values.
    rounding: Rounding
    worth: float


class MemoryRecord(msgspec.Struct):
    # Of the verdicts in it. The members of a pod must agree on it.
    hash: bytes = b""
    newest_clock: float = 0.0
    unwritten: list[Landed] = []


class Memory:
    def __init__(self, host: Host, prefix: str, layout: Layout) -> None:
        self._host, self._key, self._layout = host, prefix + "memory", layout
        self._record = host.get(self._key + "/record", MemoryRecord) or MemoryRecord()
        # Replaced, never changed, so training may read it while a verdict comes.
        self.values = host.array(self._key)
        for landed in self._record.unwritten:
            values = None if self.values is None else host.array(landed.key)
            self.values = None if values is None else self._with(landed, values)
        if self.values is None and self.hash:
            self.clear()  # It is damaged. Fading heals the aggregator's copy in time.

    @property
    def hash(self) -> bytes:
        return self._record.hash

    def age_at(self, clock: float) -> float:
        """Never younger than what it holds, or a false clock would amplify it past the others."""
        return rule.age(max(clock, self._record.newest_clock))

    def add(
        self, key: str, values: Array, rounding: Rounding, ticket: bytes, landing: Landing
    ) -> None:
        """Takes over an update's `values`, and their stored copy under `key`."""
        record, first = self._record, self.values is None
        landed = Landed(key, rounding, landing.late_factor * rule.age(landing.clock))
        self.values = self._with(landed, values)
        record.hash = digest("memory", record.hash, ticket, encode(landing))
        record.newest_clock = max(record.newest_clock, landing.clock)
        record.unwritten.append(landed)
        if first or len(record.unwritten) > _MOST_UNWRITTEN:
            self._write()
        self._host.put(self._key + "/record", record)

    def clear(self) -> None:
        self.values = None
        self._write()
        self._record = MemoryRecord()
        self._host.put(self._key + "/record", self._record)

    def _with(self, landed: Landed, values: Array) -> Array:
        """The memory with one more update, built in that update's `values`."""
        for span, words, unit in landed.rounding.sent(self._layout, values):
            np.multiply(words, landed.worth * unit, out=values[span])
            if self.values is not None:
                values[span] += self.values[span]
        return values

    def _write(self) -> None:
        self._host.put(self._key, self.values)
        while self._record.unwritten:
            self._host.put(self._record.unwritten.pop().key, None)
