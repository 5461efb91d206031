import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedq.contract import decode
from fedq.errors import FedqError, Rejected
from fedq.protocol.identity import Identity
from fedq.protocol.link import Link
from fedq.protocol.messages import Status
from fedq.protocol.node import Host
from fedq.protocol.sealing import MAX_PACKET_BYTES
from fedq.protocol.transfer import Sink, Source
from fedq_scenarios.simulator.memory import MemoryStore

SITE, AGGREGATOR = Identity(b"s" * 32), Identity(b"a" * 32)


class End:
    def __init__(self, me, peer, seed):
        self.host = Host(MemoryStore(), random.Random(seed).randbytes, 0.0)
        self.link = Link(self.host, me, peer.public, 64 << 10, calls=me is SITE)
        self.says, self.heard, self.sent = 0, [], []
        self.link.on_connect()

    def say(self, number):
        self.says = number
        self.link.restate()

    def packets(self):
        packets = self.link.packets(lambda: Status(sequence=self.says))
        self.sent += packets
        return packets

    def take(self, packet):
        self.link.receive(packet, lambda raw: self.heard.append(decode(raw, Status).sequence))


def converse(one, other, turns=4, mangle=lambda packets: packets, turn_s=0.01):
    for _ in range(turns):
        for sender, receiver in (one, other), (other, one):
            sender.host.now += turn_s
            for packet in mangle(sender.packets()):
                try:
                    receiver.take(packet)
                except Rejected as rejection:
                    receiver.host.drop(rejection.reason)


@pytest.fixture
def pair():
    site, aggregator = End(SITE, AGGREGATOR, 1), End(AGGREGATOR, SITE, 2)
    converse(site, aggregator)
    return site, aggregator


def test_a_settled_link_is_silent(pair):
    converse(*pair, turn_s=1)
    assert all(end.link.online and end.link.settled and not end.packets() for end in pair)


def test_no_packet_is_believed_twice_even_after_a_restart(pair):
    site, aggregator = pair
    site.say(7)
    converse(site, aggregator)
    assert aggregator.heard[-1] == 7
    for listener in aggregator, End(AGGREGATOR, SITE, 3):
        listener.heard.clear()
        converse(End(SITE, AGGREGATOR, 4), listener, turns=1, mangle=lambda _: site.sent)
        assert listener.heard == []


def test_an_old_session_cannot_be_replayed_into_a_new_one(pair):
    old, aggregator = pair
    old.say(1)
    (stale,) = old.packets()
    new = End(SITE, AGGREGATOR, 5)
    new.say(2)
    converse(new, aggregator)
    with pytest.raises(Rejected, match="stale_session"):
        aggregator.take(stale)
    assert aggregator.heard[-1] == 2


@given(st.data())
def test_any_change_to_a_packet_is_rejected(data):
    site, aggregator = End(SITE, AGGREGATOR, 1), End(AGGREGATOR, SITE, 2)
    (packet,) = site.packets()
    at, bit = data.draw(st.integers(0, len(packet) - 1)), data.draw(st.integers(0, 7))
    for bad in packet[:at], packet[:at] + bytes([packet[at] ^ 1 << bit]) + packet[at + 1 :]:
        with pytest.raises(Rejected):
            aggregator.take(bad)


def test_a_packet_is_refused_by_its_sender_and_when_oversized_or_newer(pair):
    site, aggregator = pair
    for end, packet, reason in (
        (site, site.sent[0], "forged"),
        (aggregator, b"\x01" + bytes(MAX_PACKET_BYTES), "oversized"),
        (aggregator, b"\x02" + site.sent[0][1:], "newer_wire_version"),
    ):
        with pytest.raises(Rejected, match=reason):
            end.take(packet)


def test_a_will_counts_only_for_the_present_connection(pair):
    site, aggregator = pair
    late, present = site.link.will(), site.link.will()
    site.link.on_connect()
    converse(site, aggregator)
    aggregator.take(late)
    assert aggregator.link.online
    aggregator.take(present)
    assert not aggregator.link.online


def test_silence_without_a_will_is_noticed(pair):
    _, aggregator = pair
    aggregator.say(1)
    while aggregator.link.online:
        aggregator.packets()
        aggregator.host.now = aggregator.link.wake_s
        aggregator.link.check_silence()
    assert 20 <= aggregator.host.now < 22


def test_a_second_copy_stops_and_the_first_goes_on(pair):
    first, aggregator = pair
    second = End(SITE, AGGREGATOR, 6)
    converse(second, aggregator)
    first.say(1)
    converse(first, aggregator)
    second.say(2)
    with pytest.raises(FedqError, match="second copy"):
        converse(second, aggregator)
    assert aggregator.heard[-1] == 1


@settings(max_examples=25)
@given(seed=st.integers(0, 10**6), size=st.integers(0, 600_000), trouble=st.floats(0, 0.3))
def test_a_transfer_survives_loss_repeats_and_reordering(seed, size, trouble):
    chance, arrived = random.Random(seed), []
    site, aggregator = End(SITE, AGGREGATOR, 1), End(AGGREGATOR, SITE, 2)
    content = chance.randbytes(size)
    site.link.provide("it", Source.of(content))
    aggregator.link.expect("it", Sink.collecting(size, arrived.append))

    def mangle(packets):
        packets = [
            p for p in packets for _ in range(chance.choices([0, 1, 2], [trouble, 1, trouble])[0])
        ]
        return chance.sample(packets, len(packets)) if chance.random() < trouble else packets

    converse(site, aggregator, turns=400, mangle=mangle, turn_s=2)
    assert [each.tobytes() for each in arrived] == [content]
