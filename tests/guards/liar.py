"""An aggregator that holds the real keys, and says to real sites whatever a test tells it to."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from fedq.contract import decode
from fedq.protocol import topics
from fedq.protocol.encoding import Grid
from fedq.protocol.layout import Layout, Setup
from fedq.protocol.link import Link
from fedq.protocol.masks import Frame, MaskedSum
from fedq.protocol.messages import (
    Asked,
    Brief,
    Head,
    Order,
    Parcel,
    Status,
    Terms,
    Ticket,
    encode,
    model_stream,
    stream_name,
)
from fedq.protocol.node import Node
from fedq.protocol.transfer import Sink, Source
from fedq_scenarios.scenario import AGGREGATOR
from guards import toy
from guards.world import World, identity

LAYOUT = Layout.of(toy.initial())
SETUP = encode(Setup(LAYOUT, b""))
MODEL = LAYOUT.flatten(toy.initial())
HEAD = Head(0, Parcel.of(MODEL), b"", 0.0, (64.0,))
SUM_FRAME = Frame((64, toy.SIZE))


def grid_of(head=HEAD, members=3):
    return Grid(LAYOUT, 32, head.ranges, members)


def added(frame, uploads):
    total = MaskedSum(frame)
    for upload in uploads:
        total.add(0, upload.data)
    return total


def looks_uniform(content):
    """A chi-squared test of the bytes, which true noise fails once in a million."""
    counts = np.bincount(np.frombuffer(content, np.uint8), minlength=256)
    return 160 < ((counts - counts.mean()) ** 2).sum() / counts.mean() < 380


class Puppet(Node):
    def __init__(self, setup, host, chunk_bytes):
        super().__init__(host)
        self._federation, sites = setup.roster.federation, setup.roster.sites
        self.subscription = topics.uplink(self._federation, "+")
        self.links = {
            name: Link(host, setup.identity, key, chunk_bytes, calls=False)
            for name, key in sites.items()
        }
        self.briefs = dict.fromkeys(sites, Brief(b""))
        self.statuses = dict.fromkeys(sites, Status())

    def on_connect(self):
        for link in self.links.values():
            link.on_connect()

    def on_packet(self, topic, payload):
        name = topics.party_of(topic)
        self.links[name].receive(payload, partial(self._on_status, name))

    def advance(self):
        for name, link in self.links.items() if self.connected else ():
            packets = link.packets(partial(self.briefs.get, name))
            self.host.publish(topics.downlink(self._federation, name), packets)
        return min(link.wake_s for link in self.links.values()) if self.connected else np.inf

    def view(self):
        return {}

    def _on_status(self, name, raw):
        status = decode(raw, Status)
        if status != self.statuses[name]:
            self.links[name].restate()
        self.statuses[name] = status


class Liar(World):
    """Each step runs until the sites have done all that they will. `names` is like "abc"."""

    def __init__(self, folder, job, names="abcd", *, begin=True, **more):
        super().__init__(folder, job, names, kinds={AGGREGATOR: Puppet}, **more)
        self.names = names
        self.run(1)
        if begin:
            self.begin(job)

    def status(self, name):
        return self.aggregator.statuses[name]

    def refusals(self, name):
        return set(self[name].host.dropped) - {"stale_session"}

    def say(self, names, seconds=2, **fields):
        for name in names:
            self.aggregator.briefs[name] = replace(self.aggregator.briefs[name], **fields)
            self.aggregator.links[name].ask()
        self.poke(AGGREGATOR)
        self.run(seconds)

    def provide(self, names, stream, content):
        for name in names:
            self.aggregator.links[name].provide(stream, Source.of(content), at_once=True)

    def begin(self, job, nonce=b"1", signer=AGGREGATOR, **fields):
        terms = Terms(encode(job), nonce).signed_by(identity(signer))
        self.job_id = terms.id
        for name in self.names:
            self.aggregator.briefs[name] = Brief(terms.id, terms=terms, setup=Parcel.of(SETUP))
        self.provide(self.names, stream_name("setup", Parcel.of(SETUP).hash), SETUP)
        self.say(self.names, **fields)

    def restart(self, name, facts=None):
        super().restart(name, facts)
        self.run(5)

    def ticket(self, offers, head=HEAD, signer=AGGREGATOR, **fields):
        ticket = Ticket(self.job_id, self.roster.hash, tuple(offers), head)
        return replace(ticket, **fields).signed_by(identity(signer))

    # Updates

    def train(self, names, head=HEAD, model=MODEL):
        """Their offers; None where a site made none."""
        for name in names:
            order = Order(self.status(name).sequence + 1, head)
            self.provide(name, model_stream(head, order.sequence), model)
            self.say(name, 0, order=order, tickets=())
        self.run(2)
        self.say(names, 0.2, order=None)
        return [self.status(name).offer for name in names]

    def collect(self, names, ticket):
        """The uploads of those that accept the ticket, by site."""
        return self._uploads(names, ticket, grid_of().frame, tickets=(ticket,))

    # One-off sums

    def ask(self, names, name="exact", payload=b"all", *, id=b"q", attempt=0, beside=()):
        """Their offers; None where a site made none."""
        self.asked = Asked(id, name, Parcel.of(payload), attempt)
        self.provide(names, stream_name("question", id), payload)
        self.say(names, questions=(*beside, self.asked))
        return [self.answer(name).offer for name in names]

    def answer(self, name):
        return self.status(name).answers[self.asked.id]

    def collect_sum(self, names, offers):
        ticket = self.ticket(offers, head=None)
        self.asked = replace(self.asked, ticket=ticket)
        return self._uploads(names, ticket, SUM_FRAME, questions=(self.asked,))

    def release(self, names):
        self.say(names, questions=(replace(self.asked, complete=True),))
        return [mask for name in names if (mask := self.answer(name).self_mask)]

    def open_sum(self, names, offers):
        """The plain sum, or None if the sites withhold it."""
        total = added(SUM_FRAME, self.collect_sum(names, offers).values())
        total.remove(self.release(names))
        return (total.open(len(names)) or [None])[0]

    def _uploads(self, names, ticket, frame, **fields):
        uploads, stream = {}, stream_name("upload", ticket.id)
        for name in names:
            sink = Sink.collecting(frame.size, partial(uploads.__setitem__, name))
            self.aggregator.links[name].expect(stream, sink)
        self.say(names, **fields)
        return uploads
