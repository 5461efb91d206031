"""A party's link to the broker, on loopback: slow, far away, lossy, cut or silent."""

import asyncio
import math
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

_PUBLISH = 3
# A slow link delivers a large packet a little at a time, as a real one does.
_SLICE_S = 0.02
_QUEUED_PACKETS = 256
_READ_BYTES = 1 << 20


@dataclass(eq=False)
class _Session:
    party: asyncio.StreamWriter
    broker: asyncio.StreamWriter | None = None
    # Once it has swallowed anything it is beyond repair, as both ends' streams have a gap.
    dark: bool = False


class Proxy:
    """Its methods may be called, and its attributes set, from any thread."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        broker_port: int,
        *,
        latency_s: float = 0.0,
        bytes_per_s: float = math.inf,
    ) -> None:
        self.broker_port, self.latency_s, self.bytes_per_s = broker_port, latency_s, bytes_per_s
        # For each publish on its way to the broker: how late each copy of it is.
        self.delays_s: Callable[[], list[float]] | None = None
        # How long the broker takes to give up on a silent party. Its own keepalive counts whole
        # seconds, which is far too slow for a compressed clock.
        self.broker_patience_s = math.inf
        # Shown each payload that the party publishes, and says whether it may pass.
        self.inspect: Callable[[bytes], bool] | None = None
        # All that the party sent, even in vain, and all that was sent towards it.
        self.sent_bytes = self.received_bytes = 0
        self._loop = loop
        self._sessions: set[_Session] = set()
        self._cut = self._dark = False
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{listener.getsockname()[1]}"
        asyncio.run_coroutine_threadsafe(self._serve(listener), loop)

    def cut(self, on: bool = True) -> None:
        """Both ends see their connections close, and new ones are hung up on."""
        self._loop.call_soon_threadsafe(self._set_cut, on)

    def black_hole(self, on: bool = True) -> None:
        """Nothing passes and nobody is told. Afterwards the party finds its connection reset."""
        self._loop.call_soon_threadsafe(self._set_dark, on)

    def _set_cut(self, on: bool) -> None:
        self._cut = on
        for session in self._sessions if on else ():
            _abort(session.party, session.broker)

    def _set_dark(self, on: bool) -> None:
        self._dark = on
        for session in self._sessions:
            if on and self.broker_patience_s < math.inf:
                self._loop.call_later(self.broker_patience_s, _abort, session.broker)
            session.dark |= on
            if session.dark and not on:
                _abort(session.party)

    async def _serve(self, listener: socket.socket) -> None:
        async with await asyncio.start_server(
            self._accept, sock=listener, limit=_READ_BYTES
        ) as server:
            await server.serve_forever()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sessions.add(session := _Session(writer, dark=self._dark))
        try:
            if session.dark and not self._cut:
                while await reader.read(_READ_BYTES):
                    pass
            elif not self._cut:
                from_broker, session.broker = await asyncio.open_connection(
                    "127.0.0.1", self.broker_port, limit=_READ_BYTES
                )
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._carry(session, reader, session.broker))
                    tasks.create_task(self._carry(session, from_broker, writer))
        except (OSError, asyncio.CancelledError):
            pass  # asyncio would report a handler that ends by cancellation.
        finally:
            self._sessions.discard(session)
            _abort(session.party, session.broker)

    async def _carry(
        self, session: _Session, source: asyncio.StreamReader, target: asyncio.StreamWriter
    ) -> None:
        queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_QUEUED_PACKETS)
        delivering = asyncio.create_task(self._deliver(session, queue, target))

        def put_late(packet: bytes) -> None:
            with suppress(asyncio.QueueFull):
                queue.put_nowait((self._loop.time(), packet))

        try:
            with suppress(OSError, asyncio.IncompleteReadError):
                while True:
                    packet, body = await read_packet(source)
                    for delay_s in self._fate(packet, body, upward=target is session.broker):
                        if delay_s:
                            self._loop.call_later(delay_s, put_late, packet)
                        else:
                            await queue.put((self._loop.time(), packet))
            await queue.put((self._loop.time(), b""))
            await delivering
        finally:
            delivering.cancel()

    def _fate(self, packet: bytes, body: int, *, upward: bool) -> list[float]:
        if not upward:
            self.received_bytes += len(packet)
            return [0.0]
        self.sent_bytes += len(packet)
        if packet[0] >> 4 != _PUBLISH:
            return [0.0]
        inspect, delays_s = self.inspect, self.delays_s
        if inspect and not inspect(packet[body + 2 + int.from_bytes(packet[body : body + 2]) :]):
            return []
        return delays_s() if delays_s else [0.0]

    async def _deliver(
        self,
        session: _Session,
        queue: asyncio.Queue[tuple[float, bytes]],
        target: asyncio.StreamWriter,
    ) -> None:
        """An empty packet is the end of the stream."""
        free_s = 0.0
        while True:
            sent_s, packet = await queue.get()
            free_s = max(free_s, sent_s)
            step = int(min(max(self.bytes_per_s * _SLICE_S, 1), len(packet) or 1))
            for start in range(0, len(packet), step):
                if session.dark or target.is_closing():
                    break
                piece = memoryview(packet)[start : start + step]
                free_s += len(piece) / self.bytes_per_s
                await self._write_at(free_s + self.latency_s, piece, session, target)
            if not packet:
                return None if session.dark else target.close()

    async def _write_at(
        self, due_s: float, piece: memoryview, session: _Session, target: asyncio.StreamWriter
    ) -> None:
        if (wait_s := due_s - self._loop.time()) > 0.001:
            await asyncio.sleep(wait_s)
        if not session.dark and not target.is_closing():
            target.write(piece)
            with suppress(OSError):
                await target.drain()


async def read_packet(reader: asyncio.StreamReader) -> tuple[bytes, int]:
    """One whole MQTT packet, and where its body starts."""
    head = await reader.readexactly(2)
    while head[-1] & 0x80 and len(head) < 5:
        head += await reader.readexactly(1)
    size = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(head[1:]))
    return head + await reader.readexactly(size), len(head)


def _abort(*writers: asyncio.StreamWriter | None) -> None:
    for writer in filter(None, writers):
        writer.transport.abort()


@contextmanager
def proxies(broker_port: int) -> Iterator[Callable[..., Proxy]]:
    """Yields a maker of proxies. They share a thread, and close on leaving."""
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stop.wait())

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield partial(Proxy, loop, broker_port)
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
