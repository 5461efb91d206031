"""One connection of an aiomqtt client, which ends at once and leaves nothing behind.

`async with client` does neither. A pending publish ignores a broken link. Leaving waits ten
seconds on a stalled link, and then raises an error in place of the cancellation. A connect that
fails or is cancelled keeps its socket. So this module reaches for three private names:
aiomqtt's `_client` and `_disconnected`, and paho's `_sock_close`.

Messages go straight to and from paho. aiomqtt's own queue has no bound, and each message through
it takes three turns of the event loop.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

import aiomqtt
from paho.mqtt.client import Client

from fedq.protocol.node import Packet, Received
from fedq.runtime import publishing
from fedq.runtime.inbox import TOPIC_BYTES

# So that a flood cannot keep the node from answering.
_MOST_READ_AT_ONCE = 32


class Session:
    def __init__(
        self, client: aiomqtt.Client, on_messages: Callable[[Iterator[Received]], None]
    ) -> None:
        """`on_messages` gets what has arrived, each read from the socket as it is asked for."""
        self.client, self._on_messages = client, on_messages
        self.drained = asyncio.Event()
        self.drained.set()
        self._paho, self._broken = client._client, client._disconnected
        self._loop = asyncio.get_running_loop()
        self._incoming: deque[Received] = deque()
        self._next_read: asyncio.Handle | None = None
        self._outgoing: deque[Packet] = deque()
        self._outgoing_bytes: Counter[str] = Counter()

    async def run(self, converse: Callable[[], Awaitable[None]]) -> None:
        """Connect, then `converse`, and stay until the link breaks with an `MqttError`."""
        paho, broken = self._paho, self._broken

        async def connect_and_converse() -> None:
            await self.client.__aenter__()
            if sock := paho.socket():
                self._loop.add_reader(sock.fileno(), self._read)
                if paho.transport == "websockets":
                    sock.send = partial(_send_frame, sock.send)  # type: ignore[method-assign]
            await converse()
            await asyncio.Future()

        publishing.deliver_to(paho, self._incoming.append)
        paho.on_publish = None
        paho.on_socket_register_write = self._want_write
        paho.disable_logger()
        talking = asyncio.create_task(connect_and_converse())
        try:
            await asyncio.wait([talking, broken], return_when=asyncio.FIRST_COMPLETED)
            if not broken.done():
                talking.result()
            silent = getattr(broken.exception(), "rc", None) == "Keep alive timeout"
            raise aiomqtt.MqttError("the broker fell silent" if silent else "the connection broke")
        finally:
            broken.cancel()  # Cancelling what is done marks its error as seen.
            self._outgoing.clear()
            self.drained.set()
            paho.on_connect = paho.on_disconnect = paho.on_socket_register_write = None
            paho.on_socket_open = _refuse
            # After aiomqtt's own callbacks, which would otherwise watch a closed socket.
            self._loop.call_soon(_close, paho)
            # Python 3.11's `wait_for`, which aiomqtt uses, can swallow a cancellation.
            while talking.cancel():
                await asyncio.wait([talking], timeout=0.01)
            await asyncio.sleep(0)

    # Reading

    def _read(self) -> None:
        if self._next_read:  # Or each turn of a flood would add one more read to the next turn.
            self._next_read.cancel()
        messages = self._messages()
        if first := next(messages, None):
            self._on_messages(chain([first], messages))

    def _messages(self) -> Iterator[Received]:
        for _ in range(_MOST_READ_AT_ONCE):
            try:
                self._paho.loop_read()
            except Exception as error:  # paho raises all sorts at a malformed packet.
                if not self._broken.done():
                    self._broken.set_exception(error)
                return
            if self._incoming:
                yield self._incoming.popleft()
            elif not getattr(self._paho.socket(), "pending", int)():
                return
        # TLS may hold bytes that the socket no longer shows.
        self._next_read = self._loop.call_soon(self._read)

    # Writing

    def publish(self, packets: Iterable[Packet]) -> None:
        """At QoS 0. Packets are dropped while the broker takes none."""
        for topic, payload in packets:
            if self._outgoing_bytes[topic] < TOPIC_BYTES:
                self._outgoing.append((topic, payload))
                self._outgoing_bytes[topic] += len(payload)
        if self.drained.is_set():
            self._write()

    def _write(self) -> None:
        """Framing copies a packet, so paho gets one only when it has written the last."""
        paho = self._paho
        if self._broken.done():
            return
        paho.on_socket_register_write = None  # With no callback set, paho writes at once.
        while self._outgoing and not paho.want_write():
            topic, payload = self._outgoing.popleft()
            self._outgoing_bytes[topic] -= len(payload)
            publishing.publish(paho, topic, payload)
        paho.on_socket_register_write = self._want_write
        if paho.want_write():
            self.drained.clear()
            self._watch_for_room()
        else:
            self.drained.set()

    def _want_write(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._watch_for_room)

    def _watch_for_room(self) -> None:
        # aiomqtt does not look whether the socket has closed since a write was asked for.
        if (sock := self._paho.socket()) and self._paho.want_write():
            self._loop.add_writer(sock.fileno(), self._on_room)

    def _on_room(self) -> None:
        self._paho.loop_write()
        self._write()


def _send_frame(send: Callable[[bytes], int], data: bytes) -> int:
    """paho's WebSocket returns 0 for a frame that is partly sent, and paho then drops the rest."""
    if sent := send(data):
        return sent
    raise BlockingIOError


def _refuse(paho: Client, *_: object) -> None:
    """The thread that connects cannot be cancelled, and would displace the next connection."""
    paho.on_socket_close = None
    paho._sock_close()


def _close(paho: Client) -> None:
    if paho.is_connected():
        with suppress(OSError):
            paho.disconnect()  # It is written now, or never.
    paho._sock_close()
