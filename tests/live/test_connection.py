"""The traps in MQTT clients and brokers, on real brokers and on a mock that misbehaves."""

import asyncio
import os
import socket
import ssl
import threading
import time
from contextlib import asynccontextmanager, closing, suppress
from itertools import pairwise

import aiomqtt
import psutil
import pytest
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from fedq.protocol.identity import Identity
from fedq.protocol.link import Link
from fedq.protocol.messages import Status
from fedq.protocol.node import Connected, Disconnected, Host, Received
from fedq.provisioning.certificates import Authority, own_key, public_point
from fedq.runtime import connection, probe
from fedq.runtime.connection import Connection
from fedq.runtime.endpoint import Endpoint, parse_address
from fedq.runtime.inbox import ALL_BYTES, TOPIC_BYTES, Inbox
from fedq_broker.local import free_port, launch
from fedq_scenarios.live.proxy import proxies, read_packet

pytestmark = pytest.mark.usefixtures("tidy")
CONNECT, PUBLISH, SUBSCRIBE = 1, 3, 8


async def until(condition, limit_s=30):
    async with asyncio.timeout(limit_s):
        while not condition():
            await asyncio.sleep(0.005)


class Party:
    def __init__(self, url, name="a", will=lambda: None, keepalive_s=30, ca=None):
        self.inbox, self._events = Inbox(), []
        endpoint = Endpoint(url, ca, keepalive_s=keepalive_s)
        self.connection = Connection(
            endpoint, name, f"to/{name}", f"echo/{name}", will, self.inbox.put
        )

    async def __aenter__(self):
        self.task = asyncio.create_task(self.connection.keep_up())
        return self

    async def __aexit__(self, *_):
        self.task.cancel()
        # Well short of the ten seconds that aiomqtt waits.
        await asyncio.wait([self.task], timeout=5)
        assert self.task.cancelled()

    def had(self, kind):
        self._events += self.inbox.take()
        return [event for event in self._events if isinstance(event, kind)]

    async def connected(self, times=1):
        await until(lambda: len(self.had(Connected)) >= times)


@asynccontextmanager
async def mock_broker(*, answers=True, granted=0, then=None):
    """Logs a client in and returns its echo; `then` may write more. After that it reads nothing."""
    writers = []

    async def answer(reader, writer):
        writers.append(writer)
        with suppress(OSError, asyncio.IncompleteReadError):
            while answers:
                packet, body = await read_packet(reader)
                if packet[0] >> 4 == CONNECT:
                    writer.write(b"\x20\x02\0\0")
                elif packet[0] >> 4 == SUBSCRIBE:
                    writer.write(b"\x90\x04" + packet[body : body + 2] + bytes([granted, 0]))
                elif packet[0] >> 4 == PUBLISH:
                    writer.write(packet)
                    if then:
                        await then(writer)
                    break

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        yield f"mqtt://127.0.0.1:{port}", port, writers
        for writer in writers:
            writer.transport.abort()


async def test_messages_flow_again_after_the_broker_is_killed(each_broker):
    async with Party(each_broker.url) as a:
        for life in 1, 2:
            await a.connected(life)
            a.connection.publish([("to/a", b"%d" % life)])
            await until(lambda life=life: len(a.had(Received)) == life)
            each_broker.kill()
            await until(lambda life=life: len(a.had(Disconnected)) == life)
            a.connection.publish([("to/a", b"while down")])
            await asyncio.to_thread(each_broker.start if life == 1 else int)
        assert [event.payload for event in a.had(Received)] == [b"1", b"2"]


async def test_small_messages_are_not_held_back_by_nagle(broker):
    async with Party(broker.url) as a:
        await a.connected()
        (own,) = (c for c in psutil.Process().net_connections() if c.raddr[1:] == (broker.port,))
        with socket.socket(fileno=os.dup(own.fd)) as copy:
            assert copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


async def test_a_denied_publish_is_not_taken_for_a_connection(mosquitto, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "ECHO_S", 0.3)
    port = free_port()
    (tmp_path / "acl").write_text("topic read #\n")
    (tmp_path / "conf").write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nuser root\nacl_file {tmp_path}/acl\n"
    )
    running = launch([mosquitto, "-c", str(tmp_path / "conf")], tmp_path / "log")
    try:
        async with Party(f"mqtt://127.0.0.1:{port}") as a:
            await until(lambda: "did not pass on a message to echo/a" in a.connection.problem)
            assert not a.had(Connected)
    finally:
        running.kill()


async def test_a_refused_subscription_is_not_taken_for_a_connection():
    async with mock_broker(granted=0x80) as (url, _, _), Party(url) as a:
        await until(lambda: "refused a subscription to to/a" in a.connection.problem)
        assert not a.had(Connected)


async def test_connects_that_time_out_leak_no_socket(sockets_to, monkeypatch):
    make = Endpoint.client

    def impatient(*arguments):
        client = make(*arguments)
        client.timeout = 0.05
        return client

    monkeypatch.setattr(Endpoint, "client", impatient)
    monkeypatch.setattr(probe, "probe", lambda _: ())
    async with mock_broker(answers=False) as (url, port, accepted):
        async with Party(url):
            await until(lambda: len(accepted) >= 3)
            assert sockets_to(port) <= 1
        assert sockets_to(port) == 0


@pytest.mark.parametrize("turns", range(0, 40, 3))
async def test_cancelling_at_any_moment_leaves_nothing(turns, sockets_to):
    async with mock_broker() as (url, port, _):
        async with Party(url):
            for _ in range(turns):
                await asyncio.sleep(0)
                time.sleep(0.0005)
        await asyncio.sleep(0.02)
        await until(lambda: sockets_to(port) == 0, 5)


async def test_a_connect_that_outlives_its_cancellation_never_logs_in(monkeypatch, sockets_to):
    dialling, go, dial = threading.Event(), threading.Event(), socket.create_connection

    def slowly(*arguments, **named):
        dialling.set()
        go.wait(30)
        return dial(*arguments, **named)

    monkeypatch.setattr(socket, "create_connection", slowly)
    heard = asyncio.get_running_loop().create_future()

    async def listen(reader, writer):
        heard.set_result(await reader.read(1))
        writer.close()

    async with await asyncio.start_server(listen, "127.0.0.1", 0) as server:
        async with Party(f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}"):
            await until(dialling.is_set)
        go.set()
        assert await heard == b""


async def test_a_stalled_publish_is_bounded_and_holds_up_no_cancellation(sockets_to):
    async with mock_broker() as (url, port, _):
        async with Party(url) as a:
            await a.connected()
            before = psutil.Process().memory_info().rss
            for _ in range(200):
                a.connection.publish([("to/b", b"x" * (1 << 20 | len(url)))])
                await asyncio.sleep(0)
            assert psutil.Process().memory_info().rss - before < 64 << 20
        assert sockets_to(port) == 0


async def test_a_pending_publish_ends_with_its_connection():
    async with mock_broker() as (url, _, writers), Party(url) as a:
        await a.connected()
        a.connection.publish([("to/b", bytes(4 << 20)), ("to/c", bytes(32 << 20))])
        await asyncio.sleep(0.1)
        writers[0].transport.abort()
        await until(lambda: a.had(Disconnected), 5)
        await a.connected(2)


async def test_a_publish_just_as_the_broker_dies_watches_no_closed_socket():
    async with mock_broker() as (url, _, writers), Party(url) as a:
        await a.connected()
        writers[0].get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        a.connection.publish([("to/b", b"too late")])
        await a.connected(2)


@pytest.mark.parametrize(
    "junk",
    [
        *(b"\x30\x00", b"\xf0\x00", b"\x30\xff\xff\xff\xff\xff", b"\x90\x01\x00", b"\x40\x00"),
        b"\x30\x04\0\0hi",  # No topic.
        b"\x30\x06\0\x05to/a",  # A topic that runs past the end.
        b"\x32\x0a\0\x04to/a\0\x01hi",  # A higher QoS than we subscribed at.
    ],
)
async def test_a_malformed_packet_costs_only_the_connection(junk):
    async with mock_broker() as (url, _, writers), Party(url) as a:
        await a.connected()
        writers[0].write(junk)
        await a.connected(2)
        assert not a.had(Received)


async def test_a_flood_that_nobody_reads_is_bounded_and_spares_other_topics():
    async def flood(writer):
        for _ in range(100):
            writer.write(b"\x30\x80\x80\x40\0\x04to/x" + bytes((1 << 20) - 6))
            await writer.drain()
        writer.write(b"\x30\x05\0\x02\xff\xfe!" + b"\x30\x08\0\x04to/ahi")
        writer.write_eof()

    async with mock_broker(then=flood) as (url, _, _), Party(url) as a:
        await until(lambda: a.connection.problem == "the connection broke")
        a.task.cancel()
        kept = a.had(Received)
        assert kept[-1] == Received("to/a", b"hi")
        assert sum(len(event.payload) for event in kept) <= TOPIC_BYTES
        assert a.inbox.overflowed == 101 - len(kept)


async def test_a_long_flood_leaves_the_event_loop_its_turns():
    async def flood(writer):
        writer.write(b"\x30\x08\0\x04to/ahi" * 5000)

    async with mock_broker(then=flood) as (url, _, _), Party(url) as a:
        counts = [0]
        async with asyncio.timeout(30):
            while counts[-1] < 5000:
                await asyncio.sleep(0)
                counts.append(len(a.had(Received)))
        assert max(after - before for before, after in pairwise(counts)) <= 64


async def send_through_a_small_socket(a, port):
    await a.connected()
    (own,) = (c for c in psutil.Process().net_connections() if c.raddr[1:] == (port,))
    with socket.socket(fileno=os.dup(own.fd)) as copy:
        copy.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    sent = [os.urandom(size) for size in (500_000, 10, 400_000)]
    a.connection.publish([("to/a", payload) for payload in sent])
    assert not a.connection._session.drained.is_set()
    await until(lambda: len(a.had(Received)) == len(sent), 10)
    assert [event.payload for event in a.had(Received)] == sent


async def test_a_full_socket_loses_nothing_over_websockets(broker):
    async def relay(websocket):
        reader, writer = await asyncio.open_connection("127.0.0.1", broker.port)

        async def downward():
            while received := await reader.read(1 << 16):
                await websocket.send(received)

        with closing(writer), suppress(ConnectionClosed):
            answering = asyncio.create_task(downward())
            try:
                async for message in websocket:
                    writer.write(message)
            finally:
                answering.cancel()

    front = serve(relay, "127.0.0.1", port := free_port(), subprotocols=["mqtt"])
    async with front, Party(f"ws://127.0.0.1:{port}") as a:
        await send_through_a_small_socket(a, port)


async def test_a_full_socket_loses_nothing_over_tls(broker, tmp_path):
    async def pipe(reader, writer):
        with closing(writer), suppress(OSError):
            while received := await reader.read(1 << 16):
                writer.write(received)

    async def relay(from_client, to_client):
        from_broker, to_broker = await asyncio.open_connection("127.0.0.1", broker.port)
        await asyncio.gather(pipe(from_client, to_broker), pipe(from_broker, to_client))

    url = f"mqtts://127.0.0.1:{(port := free_port())}"
    authority, key = Authority.create(tmp_path / "ca.key", "ca"), tmp_path / "front.key"
    chain = authority.issue("front", public_point(own_key(key)), 1, parse_address(url))
    (tmp_path / "ca.pem").write_text(authority.pem)
    (tmp_path / "front.pem").write_text(chain)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "front.pem", key)
    front = await asyncio.start_server(relay, "127.0.0.1", port, ssl=context)
    with closing(front):
        async with Party(url, ca=tmp_path / "ca.pem") as a:
            await send_through_a_small_socket(a, port)


async def test_the_inbox_is_bounded_over_many_topics():
    inbox, payload = Inbox(), bytes(1 << 20)
    inbox.put(Received(f"to/{number}", payload) for number in range(500))
    inbox.put([Disconnected()])
    *kept, last = inbox.take()
    assert (len(kept), last) == (ALL_BYTES >> 20, Disconnected())


async def test_retries_grow_to_a_limit_with_jitter(broker, monkeypatch):
    pauses, sleep = [], asyncio.sleep

    async def note(pause_s):
        if asyncio.current_task() is not a.task or not pause_s:
            return await sleep(pause_s)
        return pauses.append(pause_s)

    with proxies(broker.port) as make_proxy:
        (link := make_proxy()).cut()
        async with Party(link.url) as a:
            monkeypatch.setattr(asyncio, "sleep", note)
            await until(lambda: len(pauses) >= 30)
            link.cut(False)
            await a.connected()
            failures = len(pauses)
            link.cut()
            await until(lambda: len(pauses) > failures)
    after_a_brief_connection, pauses = pauses[failures], pauses[:failures]
    assert pauses[0] < 0.2 < pauses[4] < 2 < pauses[10]
    assert all(15 <= pause_s <= 30 for pause_s in pauses[13:])
    assert all(one != other for one, other in pairwise(pauses))
    assert after_a_brief_connection <= 0.5


async def test_a_black_hole_is_found_by_the_keepalive(broker):
    with proxies(broker.port) as make_proxy:
        link = make_proxy()
        async with Party(link.url, keepalive_s=1) as a:
            await a.connected()
            link.black_hole()
            await until(lambda: a.had(Disconnected))
            assert a.connection.problem == "the broker fell silent"
            link.black_hole(False)
            await a.connected(2)


async def test_a_takeover_works_and_the_old_will_does_not_count(each_broker):
    """The broker still holds the dead connection, and may send its will at any time, or never."""
    keys, host = [Identity(bytes([n]) * 32) for n in (1, 2)], Host(None, os.urandom, 0.0)
    site = Link(host, keys[0], keys[1].public, 1 << 16, calls=True)
    hub = Link(host, keys[1], keys[0].public, 1 << 16, calls=False)
    wills = []

    def will():
        wills.append(site.will())
        return "to/hub", wills[-1]

    async def talk(rounds=4):
        site.on_connect()
        for _ in range(rounds):
            for link, party, peer, other, topic in turns:
                packets = link.packets(Status)
                party.connection.publish([(topic, packet) for packet in packets])
                await hear(peer, other, *packets[-1:])

    async def hear(link, party, *wanted):
        while wanted:
            await until(lambda: party.inbox)
            for event in party.inbox.take():
                link.receive(event.payload, lambda _: None)
                wanted = () if (event.payload,) == wanted else wanted

    with proxies(each_broker.port) as make_proxy:
        link = make_proxy()
        async with Party(each_broker.url, "hub") as b, Party(link.url, will=will) as a:
            turns = (site, a, hub, b, "to/hub"), (hub, b, site, a, "to/a")
            await a.connected()
            await b.connected()
            await talk()
            link.black_hole()
            link.black_hole(False)
            await a.connected(2)
            await talk()
            assert hub.online
            a.connection.publish([("to/hub", wills[0])])
            await hear(hub, b, wills[0])
            assert hub.online
            link.cut()
            await hear(hub, b, wills[-1])
            assert not hub.online


async def test_goodbye_comes_after_all_else(each_broker):
    async with Party(each_broker.url, "b") as b:
        async with Party(each_broker.url, will=lambda: ("to/b", b"gone")) as a:
            await a.connected()
            await b.connected()
            a.connection.publish([("to/b", bytes(1 << 20))] * 3)
            await a.connection.say_goodbye()
        await until(lambda: len(b.had(Received)) >= 4)
        assert [len(event.payload) for event in b.had(Received)[:4]] == [1 << 20] * 3 + [4]


async def test_the_private_names_are_still_there():
    client = aiomqtt.Client("127.0.0.1")
    assert asyncio.isfuture(client._disconnected)
    assert callable(client._client._sock_close)
