"""Large content, chunk by chunk, resumed wherever the receiver says that it stands.

The receiver takes chunks in order only, and states the offset that it wants next. The sender
keeps at most a window in flight, and sizes the window so that little queues on the link: that
keeps the keepalive alive on a slow link, and bounds what a cut wastes.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedq.errors import Rejected
from fedq.protocol.node import Array

# Chunks start at multiples of this, which keeps words and cipher blocks whole.
BLOCK_BYTES = 16 << 10
MAX_WINDOW_BYTES = 8 << 20
_FIRST_WINDOW_BYTES = 128 << 10
_QUEUE_S = 0.15


@dataclass
class Source:
    size: int
    read: Callable[[int, int], memoryview]  # From a start to a stop.

    @classmethod
    def of(cls, content: bytes | Array) -> "Source":
        flat = np.frombuffer(content, np.uint8)
        return cls(flat.size, lambda start, stop: flat[start:stop].data)


@dataclass
class Sink:
    size: int
    write: Callable[[int, memoryview], None]
    done: Callable[[], None]
    offset: int = 0

    @classmethod
    def collecting(cls, size: int, done: Callable[[Array], None]) -> "Sink":
        try:
            content = np.empty(size, np.uint8)
        except MemoryError:
            raise Rejected("too_large_for_this_machine") from None

        def write(offset: int, chunk: memoryview) -> None:
            content[offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)

        return cls(size, write, lambda: done(content))

    def take(self, offset: int, chunk: memoryview) -> bool:
        """Whether this was the chunk that is wanted next."""
        if offset != self.offset:
            return False
        stop = offset + len(chunk)
        if not chunk or stop > self.size or (stop < self.size and stop % BLOCK_BYTES):
            raise Rejected("bad_chunk")
        self.write(offset, chunk)
        self.offset = stop
        return True


class Chunk(NamedTuple):
    stream: str
    start: int
    stop: int
    counter: int
    sent_s: float
    wants_reply: bool
    window_bytes: int  # As it was sent.


class Sender:
    def __init__(self, chunk_bytes: int) -> None:
        self.sources: dict[str, Source] = {}
        self.wanted: dict[str, int] = {}
        self.in_flight: deque[Chunk] = deque()
        self.granted_bytes = _FIRST_WINDOW_BYTES
        self.delay_s = 0.0
        self._chunk_bytes = chunk_bytes
        self._window_bytes = _FIRST_WINDOW_BYTES
        self._least_delay_s = math.inf
        self._unasked_bytes = 0

    def next_chunk(self, now: float, counter: int) -> Chunk | None:
        window = min(self._window_bytes, self.granted_bytes)
        room = window - sum(chunk.stop - chunk.start for chunk in self.in_flight)
        whole = max(min(self._chunk_bytes, window // 4) // BLOCK_BYTES, 1) * BLOCK_BYTES
        if room < whole:  # Slivers cost as much to handle as whole chunks.
            return None
        sent = {chunk.stream: chunk.stop for chunk in self.in_flight}
        for stream, wanted in self.wanted.items():
            source, start = self.sources.get(stream), sent.get(stream, wanted)
            if source is None or start >= source.size or start % BLOCK_BYTES:
                continue
            fits = source.size - start <= min(self._chunk_bytes, room)
            stop = source.size if fits else min(source.size, start + whole)
            self._unasked_bytes += stop - start
            ask = source.size - start > room and self._unasked_bytes >= window // 2
            if room - (stop - start) < whole and not ask:
                # A reply costs as much to handle as a chunk. But where the link sets the window,
                # the delay at a full one is what sizes it.
                asked = any(chunk.wants_reply for chunk in self.in_flight)
                ask = not asked or window < self.granted_bytes
            if ask:
                self._unasked_bytes = 0
            self.in_flight.append(Chunk(stream, start, stop, counter, now, ask, window))
            return self.in_flight[-1]
        return None

    def on_report(self, now: float, seen: int, wanted: dict[str, int]) -> None:
        """The receiver has had every packet up to `seen` that it will ever get."""
        self.wanted = wanted
        lost = set()
        while self.in_flight and self.in_flight[0].counter <= seen:
            chunk = self.in_flight.popleft()
            if wanted.get(chunk.stream, chunk.stop) < chunk.stop:
                lost.add(chunk.stream)
            elif chunk.wants_reply:
                self._adapt(now - chunk.sent_s, chunk.window_bytes)
        if lost:
            # What follows a lost chunk will be refused, so go back to it now.
            self.in_flight = deque(c for c in self.in_flight if c.stream not in lost)
            # Or a link that breaks before one large chunk is through would never deliver any.
            self._resize(self._window_bytes / 2)

    def halt(self) -> None:
        """Send nothing more until the receiver has reported."""
        self.wanted = {}

    def _adapt(self, delay_s: float, window_bytes: int) -> None:
        """From the window that caused this delay: the present one would overshoot."""
        self.delay_s = delay_s
        self._least_delay_s = min(self._least_delay_s, delay_s)
        queued_s = delay_s - self._least_delay_s
        if queued_s < _QUEUE_S:
            self._resize(window_bytes * (2.0 if queued_s < _QUEUE_S / 4 else 1.2))
        else:  # In proportion, since a link can become a hundred times slower at once.
            self._resize(window_bytes * min(0.8, (self._least_delay_s + 4 * _QUEUE_S) / delay_s))

    def _resize(self, window_bytes: float) -> None:
        self._window_bytes = max(2 * BLOCK_BYTES, min(int(window_bytes), MAX_WINDOW_BYTES))
