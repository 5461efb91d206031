"""One end of the conversation between a site and the aggregator, over a broker that may drop,
repeat, reorder or forge.

- Fresh only. Within a peer's session, packet counters must rise. A new session is believed
  once it echoes our current challenge, which then changes.
- News is restated until the peer shows that it has seen it.
- A peer is online from its first fresh packet until its will, or a long silence, says not.
"""

import math
from collections import deque
from collections.abc import Callable

import msgspec

from fedq.contract import decode
from fedq.errors import FedqError, Rejected
from fedq.job import Timing
from fedq.protocol.identity import Identity
from fedq.protocol.messages import Id, Message, Natural, Word, encode
from fedq.protocol.node import Host
from fedq.protocol.sealing import Sealer
from fedq.protocol.transfer import BLOCK_BYTES, MAX_WINDOW_BYTES, Sender, Sink, Source

_TOKEN_BYTES = 12


class SecondCopyError(FedqError):
    """The peer has heard from two processes with our keys, and has chosen the other."""


class Report(msgspec.Struct, frozen=True, array_like=True):
    """The sender's state, and what it has had from the receiver."""

    state: msgspec.Raw
    challenge: Id
    echo: Id
    peer_session: Id
    seen: Natural
    seen_report: Natural
    wanted: dict[Word, Natural]
    window_bytes: Natural
    evicted: Id


class Header(msgspec.Struct, frozen=True, array_like=True):
    session: Id
    connection: Natural
    counter: Natural  # Zero in a will.
    wants_reply: bool = False
    report: Report | None = None
    stream: Word = ""
    offset: Natural = 0


class Link:
    def __init__(
        self, host: Host, identity: Identity, peer: bytes, chunk_bytes: int, *, calls: bool
    ) -> None:
        """The end that `calls` keeps trying while the other is offline; the other just waits."""
        self.silence_s = Timing().silence_s
        self.window_bytes = MAX_WINDOW_BYTES
        self.online = False
        self.peer_session = b""
        self.sent_bytes = self.received_bytes = 0
        self.sinks: dict[str, Sink] = {}
        self._host = host
        self._calls = calls
        self._chunk_bytes = chunk_bytes
        self._sealer = Sealer(identity, peer, host.entropy)
        self._sender = Sender(chunk_bytes)
        self._session = host.entropy(_TOKEN_BYTES)
        self._challenge = host.entropy(_TOKEN_BYTES)
        self._echo = self._evicted = b""
        self._retired: deque[bytes] = deque(maxlen=8)
        self._connection = self._peer_connection = 0
        self._counter = self._seen = self._seen_report = 0
        self._unseen_news = 0  # The first packet with news that the peer has yet to show it saw.
        self._has_news = self._owes_reply = self._must_ask = False
        self._asked_s = self._retry_s = math.inf
        self._retries = 0

    # What the owner does

    def restate(self) -> None:
        self._has_news = True

    def ask(self) -> None:
        self._has_news = self._must_ask = True

    def on_connect(self) -> None:
        self._sender.halt()
        self._asked_s, self._retries = math.inf, 0
        self.ask()

    def will(self) -> bytearray:
        """Call once before each connection."""
        self._connection += 1
        return self._sealer.seal(encode(Header(self._session, self._connection, 0)))

    def provide(self, stream: str, source: Source, *, at_once: bool = False) -> None:
        """`at_once` sends the start along with the news of it, saving a round trip."""
        self._sender.sources[stream] = source
        if at_once:
            self._sender.wanted.setdefault(stream, 0)

    def expect(self, stream: str, sink: Sink) -> None:
        if sink.offset == sink.size:
            sink.done()
        else:
            self.sinks[stream] = sink

    def forget(self, stream: str) -> None:
        self._sender.sources.pop(stream, None)
        self.sinks.pop(stream, None)

    def forget_all(self) -> None:
        self._sender.sources.clear()
        self.sinks.clear()

    def progress(self, stream: str) -> int:
        """How much of a stream the peer last said that it has."""
        return self._sender.wanted.get(stream, 0)

    @property
    def transferring(self) -> bool:
        return bool(self._sender.in_flight)

    @property
    def settled(self) -> bool:
        return not (self._has_news or self._unseen_news or self._sender.in_flight)

    # Receiving

    def receive(self, packet: bytearray, on_state: Callable[[msgspec.Raw], None]) -> None:
        raw, chunk = self._sealer.unseal(packet)
        header = decode(bytes(raw), Header)
        if header.counter == 0:
            # A will may come late, after the peer has connected again.
            if (header.session, header.connection) == (self.peer_session, self._peer_connection):
                self._go_offline()
            return
        if not self._is_fresh(header):
            return
        self.online = True
        self.received_bytes += len(packet)
        self._seen, self._peer_connection = header.counter, header.connection
        self._asked_s, self._retries = math.inf, 0
        self._owes_reply |= header.wants_reply
        if header.report and self._on_report(header.report):
            on_state(header.report.state)
        sink = self.sinks.get(header.stream)
        if sink and not sink.take(header.offset, chunk):
            self._owes_reply = True
        elif sink and sink.offset == sink.size:
            del self.sinks[header.stream]
            sink.done()

    def _is_fresh(self, header: Header) -> bool:
        report = header.report
        if header.session == self.peer_session:
            if header.counter <= self._seen:
                raise Rejected("repeated")
            return True
        self._owes_reply = True
        if report is None or report.echo != self._challenge or header.session == self._evicted:
            self._echo = report.challenge if report else self._echo
            if self.peer_session:
                raise Rejected("stale_session")
            return False
        if header.session in self._retired:
            # It answered a challenge made after it was replaced, so both are running.
            self._evicted = self.peer_session
            self._host.log("warning", "refused a second copy of a peer that is already running")
        self._retired.append(self.peer_session)
        self.peer_session, self._challenge = header.session, self._host.entropy(_TOKEN_BYTES)
        self._sender.in_flight.clear()
        self.restate()
        return True

    def _on_report(self, report: Report) -> bool:
        """Whether it was made for this session. If not, its state may answer an earlier one."""
        if report.evicted == self._session:
            raise SecondCopyError(
                "A second copy of this party is running with the same keys, so this one stops.",
                "Run one copy only. Two would overspend a privacy budget and lose updates.",
            )
        self._echo, self._seen_report = report.challenge, self._seen
        if report.peer_session != self._session:
            self._owes_reply = True
            return False
        self._sender.granted_bytes = max(min(report.window_bytes, self.window_bytes), BLOCK_BYTES)
        self._sender.on_report(self._host.now, report.seen, report.wanted)
        if report.seen_report >= self._unseen_news:
            self._unseen_news = 0
        self._retry_s = math.inf
        return True

    def _go_offline(self) -> None:
        self.online = False
        self._sender.halt()

    # Sending

    @property
    def wake_s(self) -> float:
        if self.online:
            return min(self._retry_s, self._asked_s + self.silence_s)
        return self._retry_s if self._calls else math.inf

    def check_silence(self) -> None:
        if self.online and self._host.now >= self._asked_s + self.silence_s:
            self._go_offline()

    def packets(self, state: Callable[[], Message]) -> list[bytearray]:
        now = self._host.now
        if now >= self._retry_s and (self.online or self._calls):
            self._must_ask, self._retries = True, self._retries + 1
        reports = self._must_ask or self._owes_reply
        reports |= self._has_news and (self.online or self._calls)
        packets = self._build(self._report(state()) if reports else None)
        if self._must_ask or self._retry_s == math.inf:
            self._retry_s = now + self._patience_s()
        elif packets and not self.settled:
            self._retry_s = min(self._retry_s, now + self._patience_s())
        self._must_ask = self._owes_reply = False
        self.sent_bytes += sum(map(len, packets))
        return packets

    def _report(self, state: Message) -> Report:
        if self._has_news:
            self._has_news, self._unseen_news = False, self._counter + 1
        if self._must_ask:
            self._asked_s = min(self._asked_s, self._host.now)
        return Report(
            msgspec.Raw(encode(state)),
            self._challenge,
            self._echo,
            self.peer_session,
            self._seen,
            self._seen_report,
            {stream: sink.offset for stream, sink in self.sinks.items()},
            self.window_bytes,
            self._evicted,
        )

    def _build(self, report: Report | None) -> list[bytearray]:
        packets = []
        if report and len(report.state) > BLOCK_BYTES // 2:
            packets.append(self._seal(self._must_ask, report))
            report = None
        while self.online and (chunk := self._sender.next_chunk(self._host.now, self._counter + 1)):
            content = self._sender.sources[chunk.stream].read(chunk.start, chunk.stop)
            ask = chunk.wants_reply or (report is not None and self._must_ask)
            packets.append(self._seal(ask, report, chunk.stream, chunk.start, content))
            report = None
        if report:
            packets.append(self._seal(self._must_ask, report))
        return packets

    def _seal(
        self,
        wants_reply: bool,
        report: Report | None,
        stream: str = "",
        offset: int = 0,
        content: bytes | memoryview = b"",
    ) -> bytearray:
        self._counter += 1
        header = Header(
            self._session, self._connection, self._counter, wants_reply, report, stream, offset
        )
        return self._sealer.seal(encode(header), content)

    def _patience_s(self) -> float:
        if self.online and self.settled and self._asked_s == math.inf:
            # Only a heartbeat. The caller's comes first, and serves both ends.
            return self.silence_s * (6 if self._calls else 8)
        first_s = max(self.silence_s / 20, 2 * self._sender.delay_s)
        longest_s = self.silence_s / 4 if self.online else self.silence_s
        return min(first_s * 2.0 ** min(self._retries, 10), longest_s)
