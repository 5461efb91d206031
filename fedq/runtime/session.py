"""One connection of an aiomqtt client, which ends at once and leaves nothing behind.

`async with client` does neither. A pending publish ignores a broken link. Leaving waits ten
seconds on a stalled link, and then raises an error in place of the cancellation. A connect that
fails or is cancelled keeps its socket. So this module reaches for three private names:
aiomqtt's `_client` and `_disconnected`, and paho's `_sock_close`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiomqtt
from paho.mqtt.client import Client, MQTTMessage

# Publishes at QoS 0, and returns once the socket has taken it all.
Send = Callable[[str, bytes], Awaitable[None]]


async def run_session(
    client: aiomqtt.Client,
    converse: Callable[[Send], Awaitable[None]],
    on_message: Callable[[str, bytes], None],
) -> None:
    """Connect, then `converse` until that ends. A link that breaks raises `MqttError`."""
    paho, broken, loop = client._client, client._disconnected, asyncio.get_running_loop()
    written = asyncio.Event()

    def deliver(_client: object, _userdata: object, message: MQTTMessage) -> None:
        with suppress(UnicodeDecodeError):  # Of the topic.
            on_message(message.topic, bytes(message.payload))

    def watch_for_room() -> None:
        # aiomqtt does not look whether the socket has closed since a write was asked for.
        if (sock := paho.socket()) and paho.want_write():
            loop.add_writer(sock.fileno(), write)

    def write() -> None:
        paho.loop_write()
        if not paho.want_write():
            written.set()

    async def send(topic: str, payload: bytes) -> None:
        # With no callback set, paho writes at once. Through aiomqtt, each message takes three
        # turns of the event loop: a third of all the time for a small update.
        paho.on_socket_register_write = None
        paho.publish(topic, payload)
        paho.on_socket_register_write = want_write
        if paho.want_write():
            written.clear()
            watch_for_room()
            await written.wait()

    def want_write(*_: object) -> None:
        loop.call_soon_threadsafe(watch_for_room)

    async def connect_and_converse() -> None:
        await client.__aenter__()
        await converse(send)

    paho.on_message = deliver  # Around aiomqtt's own queue, which has no bound.
    paho.on_socket_register_write, paho.on_publish = want_write, None
    talking = asyncio.create_task(connect_and_converse())
    try:
        await asyncio.wait([talking, broken], return_when=asyncio.FIRST_COMPLETED)
        if broken.done():
            silent = getattr(broken.exception(), "rc", None) == "Keep alive timeout"
            raise aiomqtt.MqttError("the broker fell silent" if silent else "the connection broke")
        talking.result()
    finally:
        broken.cancel()  # Cancelling what is done marks its error as seen.
        paho.on_connect = paho.on_disconnect = paho.on_socket_register_write = None
        paho.on_socket_open = _refuse
        # After aiomqtt's own callbacks, which would otherwise watch a closed socket.
        loop.call_soon(_close, paho)
        # Python 3.11's `wait_for`, which aiomqtt uses, can swallow a cancellation.
        while talking.cancel():
            await asyncio.wait([talking], timeout=0.01)
        await asyncio.sleep(0)


def _refuse(paho: Client, *_: object) -> None:
    """The thread that connects cannot be cancelled, and would displace the next connection."""
    paho.on_socket_close = None
    paho._sock_close()


def _close(paho: Client) -> None:
    if paho.is_connected():
        with suppress(OSError):
            paho.disconnect()  # It is written now, or never.
    paho._sock_close()
