import random
import socket
from collections import Counter
from functools import partial

import pytest

from fedq.protocol.transfer import BLOCK_BYTES, MAX_WINDOW_BYTES, Sender, Source
from fedq_scenarios.live.proxy import proxies
from fedq_scenarios.scenario import Faults
from fedq_scenarios.schedule.faults import delays_s

PING = b"\xc0\0"


def publish(number):
    return b"\x30\x05\0\x01t" + number.to_bytes(2)


@pytest.fixture
def ends():
    """A proxy, with a party's socket on one side and a broker's on the other."""
    server = socket.create_server(("127.0.0.1", 0))
    with server, proxies(server.getsockname()[1]) as make_proxy:
        link = make_proxy()
        party = socket.create_connection(("127.0.0.1", int(link.url.rpartition(":")[2])), 10)
        with party, server.accept()[0] as broker:
            broker.settimeout(10)
            yield link, party, broker


def test_only_whole_publishes_are_lost_repeated_and_reordered(ends):
    link, party, broker = ends
    faults = Faults(loss=0.2, repeat=0.2, reorder=0.2)
    link.delays_s, twin = (partial(delays_s, faults, random.Random(1), 1e4) for _ in range(2))
    copies = Counter({n: len(twin()) for n in range(200)})
    party.sendall(b"".join(publish(n) + PING for n in range(200)))
    stream, numbers, pings = broker.makefile("rb"), [], 0
    while pings < 200 or len(numbers) < copies.total():
        if stream.read(2) == PING:
            pings += 1
        else:
            numbers.append(int.from_bytes(stream.read(5)[3:]))
    assert Counter(numbers) == copies
    assert set(copies.values()) == {0, 1, 2}
    assert list(dict.fromkeys(numbers)) != sorted(set(numbers))


def test_a_slow_link_delivers_a_packet_in_pieces(ends):
    link, party, broker = ends
    link.bytes_per_s = 100
    party.sendall(b"\x30\x80\x80\x01\0\x01t" + bytes((1 << 14) - 3))
    assert 0 < len(broker.recv(1 << 20)) < 1 << 13


def test_a_cut_reaches_both_ends(ends):
    link, party, broker = ends
    party.sendall(PING)
    assert broker.recv(2) == PING
    link.cut()
    assert party.recv(1) == broker.recv(1) == b""


def test_a_black_hole_tells_nobody_until_it_ends(ends):
    link, party, broker = ends
    link.black_hole()
    party.sendall(PING)
    broker.sendall(PING)
    for end in party, broker:
        end.settimeout(0.1)
        with pytest.raises(TimeoutError):
            end.recv(1)
    link.black_hole(False)
    party.settimeout(10)
    assert party.recv(1) == b""
    with pytest.raises(TimeoutError):
        broker.recv(1)


def test_the_broker_gives_up_on_a_black_hole_in_its_own_time(ends):
    link, party, broker = ends
    party.sendall(PING)
    assert broker.recv(2) == PING
    link.broker_patience_s = 0.01
    link.black_hole()
    assert broker.recv(1) == b""


def send_window(sender, now, counter):
    chunks = []
    while chunk := sender.next_chunk(now, counter + len(chunks) + 1):
        chunks.append(chunk)
    return chunks


@pytest.mark.parametrize("trouble", ["slow", "cut"])
def test_a_wide_window_closes_when_the_link_turns_bad(trouble):
    sender, now, counter, offset = Sender(512 << 10), 0.0, 0, 0
    sender.sources["s"], sender.wanted = Source(1 << 40, None), {"s": 0}
    sender.granted_bytes = MAX_WINDOW_BYTES
    windows = []
    for turn in range(18):
        chunks = send_window(sender, now, counter)
        windows.append(chunks[-1].stop - offset)
        now += 0.01 + (windows[-1] / 100e3 if turn >= 10 and trouble == "slow" else 0)
        counter = chunks[-1].counter
        offset = offset if turn >= 10 and trouble == "cut" else chunks[-1].stop
        sender.on_report(now, counter, {"s": offset})
    assert windows[10] == MAX_WINDOW_BYTES
    assert windows[-1] <= 4 * BLOCK_BYTES
