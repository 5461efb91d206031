"""The seam between protocol logic and whatever drives it: the live shell or the simulator.

Time, randomness, messages and the results of slow work go in. `Effects` come out. The driver
makes an effect's commit durable before it publishes its packets, and does not call the node
in between, so arrays are handed over without a copy.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from fedq.errors import FedqError, Rejected
from fedq.protocol.identity import Entropy

T = TypeVar("T")
Array = NDArray[Any]
# A topic and its payload. Nobody changes a payload, but making `bytes` of it would be a copy.
Packet = tuple[str, bytearray]

# The longest that a write waits when no packet depends on it.
FLUSH_S = 1.0


class Connected(msgspec.Struct, frozen=True, tag=True):
    pass


class Disconnected(msgspec.Struct, frozen=True, tag=True):
    pass


class Received(msgspec.Struct, frozen=True, tag=True):
    topic: str
    payload: bytearray


class Finished(msgspec.Struct, frozen=True, tag=True):
    work: int
    result: Any = None  # What the work returned, or the exception that it raised.


Event = Connected | Disconnected | Received | Finished


@dataclass(frozen=True)
class Work:
    """Something slow. The driver runs a node's work in order, one piece at a time."""

    number: int
    kind: str
    function: Callable[[], Any]

    def run(self) -> Finished:
        try:
            return Finished(self.number, self.function())
        except (Exception, SystemExit) as error:
            return Finished(self.number, error)


@dataclass
class Commit:
    """Stored whole or not at all. None deletes a key; lines are appended to named logs."""

    writes: dict[str, bytes | Array | None]
    lines: list[tuple[str, bytes]]

    @property
    def size(self) -> int:
        values = [*self.writes.values(), *(line for _, line in self.lines)]
        return sum(v.nbytes if isinstance(v, np.ndarray) else len(v or b"") for v in values)


@dataclass(frozen=True)
class LogEntry:
    level: str
    event: str
    fields: dict[str, Any]


@dataclass
class Effects:
    commit: Commit | None = None
    packets: list[Packet] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    logged: list[LogEntry] = field(default_factory=list)
    wake_s: float = math.inf

    def digest(self) -> bytes:
        """Of the packets and log lines, which between them follow from everything else."""
        lines = self.commit.lines if self.commit else []
        state = blake3()
        entries: list[tuple[str, bytes | bytearray]] = [*self.packets, *lines]
        for name, content in entries:
            state.update(name.encode()).update(content)
        return state.digest(8)


@dataclass(frozen=True)
class Ending:
    error: FedqError | None = None


class Stored(Protocol):
    """What has been committed. Work may read it from its own thread."""

    def keys(self, prefix: str) -> list[str]: ...

    def record(self, key: str) -> bytes | None: ...

    def array(self, key: str) -> Array | None:
        """None if it is missing or damaged."""


class Host:
    """What the logic is given, and where it leaves its effects."""

    def __init__(self, stored: Stored, entropy: Entropy, now: float) -> None:
        self.stored = stored
        self.entropy = entropy
        self.now = now
        self.dropped: Counter[str] = Counter()
        self._effects = Effects()
        self._writes: dict[str, Any] = {}
        self._lines: list[tuple[str, bytes]] = []
        self._flush_s = math.inf
        self._before_packets = False
        self._waiting: dict[int, Callable[[Any], None]] = {}
        self._work_count = 0

    def put(self, key: str, value: Any, *, before_packets: bool = True) -> None:
        """Store an array or a record, as it is when the commit is made. None deletes."""
        self._writes[key] = value
        self._before_packets |= before_packets
        self._flush_s = min(self._flush_s, self.now + FLUSH_S)

    def get(self, key: str, kind: type[T]) -> T | None:
        if key in self._writes:
            pending: T | None = self._writes[key]
            return pending
        raw = self.stored.record(key)
        return None if raw is None else msgspec.msgpack.decode(raw, type=kind)

    def array(self, key: str) -> Array | None:
        return self._writes[key] if key in self._writes else self.stored.array(key)

    def keys(self, prefix: str) -> list[str]:
        keys = {*self.stored.keys(prefix), *(key for key in self._writes if key.startswith(prefix))}
        return sorted(key for key in keys if self._writes.get(key, key) is not None)

    def delete_under(self, prefix: str) -> None:
        for key in self.keys(prefix):
            self.put(key, None)

    def append(self, log: str, line: dict[str, Any], *, before_packets: bool = True) -> None:
        self._lines.append((log, msgspec.json.encode(line) + b"\n"))
        self._before_packets |= before_packets
        self._flush_s = min(self._flush_s, self.now + FLUSH_S)

    def flush(self) -> None:
        self._flush_s = self.now

    def publish(self, topic: str, packets: list[bytearray]) -> None:
        self._effects.packets += [(topic, packet) for packet in packets]

    def start(
        self, kind: str, work: Callable[[], T], then: Callable[[T | Exception], None]
    ) -> None:
        self._work_count += 1
        self._waiting[self._work_count] = then
        self._effects.work.append(Work(self._work_count, kind, work))

    def finish(self, finished: Finished) -> None:
        result = finished.result
        if isinstance(result, SystemExit):
            result = FedqError("The task's code tried to end the process.")
        self._waiting.pop(finished.work)(result)

    def log(self, level: str, event: str, **fields: Any) -> None:
        self._effects.logged.append(LogEntry(level, event, fields))

    def drop(self, reason: str, **fields: Any) -> None:
        self.dropped[reason] += 1
        count = self.dropped[reason]
        if count & (count - 1) == 0:  # At each power of two, so that a flood cannot fill the log.
            level = "debug" if reason in ("repeated", "stale_session") else "warning"
            self.log(level, "message dropped", reason=reason, count=count, **fields)

    def take(self, wake_s: float) -> Effects:
        effects, self._effects = self._effects, Effects()
        if self._flush_s <= self.now or (self._before_packets and effects.packets):
            writes = {key: _freeze(value) for key, value in self._writes.items()}
            effects.commit = Commit(writes, self._lines)
            self._writes, self._lines = {}, []
            self._flush_s, self._before_packets = math.inf, False
        effects.wake_s = min(wake_s, self._flush_s)
        return effects


def _freeze(value: Any) -> bytes | Array | None:
    return (
        value if value is None or isinstance(value, np.ndarray) else msgspec.msgpack.encode(value)
    )


class Node(ABC):
    """A site or the aggregator."""

    subscription: str
    # Set once the node has no more to do.
    ending: Ending | None = None

    @property
    def trains(self) -> bool:
        """Whether it has begun to handle models."""
        return False

    def __init__(self, host: Host) -> None:
        self.host = host
        self.connected = False

    def handle(self, now: float, event: Event) -> None:
        self.host.now = now
        try:
            self._dispatch(event)
        except Rejected as rejection:
            source = {"topic": event.topic[:120]} if isinstance(event, Received) else {}
            self.host.drop(rejection.reason, **source)

    def _dispatch(self, event: Event) -> None:
        match event:
            case Received(topic, payload):
                self.on_packet(topic, payload)
            case Finished():
                self.host.finish(event)
            case Connected():
                self.connected = True
                self.on_connect()
            case Disconnected():
                self.connected = False

    def poll(self, now: float) -> Effects:
        """Call after any batch of events, and at the last effects' `wake_s`."""
        self.host.now = now
        wake_s = self.advance()
        if self.ending:
            self.host.flush()
        return self.host.take(wake_s)

    def will(self) -> Packet | None:
        """What the broker should publish if the next connection breaks."""
        return None

    @abstractmethod
    def on_packet(self, topic: str, payload: bytearray) -> None: ...

    @abstractmethod
    def on_connect(self) -> None: ...

    @abstractmethod
    def advance(self) -> float:
        """Do what is due, and return when to be called again."""

    @abstractmethod
    def view(self) -> dict[str, Any]:
        """Where things stand, for `fedq status`."""
