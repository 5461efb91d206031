"""A broker and the links to it.

A link that goes down is a black hole: each end finds out only by its keepalive. A process that
dies closes its socket, so the broker knows at once.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from fedq.protocol import topics
from fedq.protocol.node import Connected, Disconnected, Event, Packet, Received
from fedq.runtime.endpoint import Endpoint
from fedq_scenarios.scenario import AGGREGATOR, Faults
from fedq_scenarios.schedule.faults import delays_s
from fedq_scenarios.simulator.clock import Clock

KEEPALIVE_S = float(Endpoint.keepalive_s)
BROKER_PATIENCE_S = 1.5 * KEEPALIVE_S  # As MQTT prescribes.
_HANDSHAKE_TRIPS = 6


@dataclass(eq=False)
class Session:
    will: Packet | None
    # When each direction of the link is next free.
    sending_s: float = 0.0
    receiving_s: float = 0.0


@dataclass(eq=False)
class Port:
    """One party's link."""

    name: str
    latency_s: float
    bytes_per_s: float
    deliver: Callable[[Event], None]
    make_will: Callable[[], Packet | None]
    running: bool = False
    outages: set[str] = field(default_factory=set)  # Why the link is down.
    down_since_s: float = 0.0
    session: Session | None = None  # As the party believes.
    live: Session | None = None  # As packets really flow.
    sent_bytes: int = 0


class Network:
    def __init__(self, clock: Clock, faults: Faults, chance: random.Random) -> None:
        self.ports: dict[str, Port] = {}
        self._clock, self._faults, self._chance = clock, faults, chance
        self._broker_up = True
        self._wills: dict[str, Session] = {}

    def start(self, port: Port) -> None:
        port.running, port.down_since_s = True, self._clock.now
        self._dial(port)

    def stop(self, port: Port) -> None:
        if port.live:
            self._clock.at(self._clock.now + port.latency_s, self._publish_will, port, port.live)
        port.running, port.session, port.live = False, None, None

    def cut(self, port: Port, why: str) -> None:
        port.outages.add(why)
        if session := port.live:
            port.live, port.down_since_s = None, self._clock.now
            self._clock.at(self._clock.now + KEEPALIVE_S, self._notice, port, session)
            self._clock.at(self._clock.now + BROKER_PATIENCE_S, self._publish_will, port, session)

    def mend(self, port: Port, why: str) -> None:
        port.outages.discard(why)
        if not port.outages and port.session and not port.live:
            self._notice(port, port.session)
        self._dial(port)

    def set_broker(self, *, up: bool) -> None:
        """A broker that stops loses everything, wills too."""
        self._broker_up = up
        if not up:
            self._wills.clear()
        for port in self.ports.values():
            if not up and (session := port.live):
                port.live, port.down_since_s = None, self._clock.now
                self._clock.at(self._clock.now + port.latency_s, self._notice, port, session)
            self._dial(port)

    def send(self, port: Port, packet: Packet) -> None:
        if session := port.live:
            port.sent_bytes += len(packet[1])
            start_s = max(self._clock.now, session.sending_s)
            session.sending_s = start_s + len(packet[1]) / port.bytes_per_s
            self._clock.at(session.sending_s + port.latency_s, self._arrive, port, session, packet)

    def _dial(self, port: Port) -> None:
        if port.running and self._broker_up and not port.outages and not port.session:
            # It has been backing off for as long as it has been cut off.
            back_off_s = (
                min(self._clock.now - port.down_since_s, KEEPALIVE_S) * self._chance.random()
            )
            delay_s = back_off_s / 2 + _HANDSHAKE_TRIPS * port.latency_s
            self._clock.at(self._clock.now + delay_s, self._connect, port)

    def _connect(self, port: Port) -> None:
        if port.running and self._broker_up and not port.outages and not port.session:
            # The takeover of an old session sends no will.
            port.session = port.live = self._wills[port.name] = Session(port.make_will())
            port.deliver(Connected())

    def _notice(self, port: Port, session: Session) -> None:
        if port.session is session:
            port.session = None
            port.deliver(Disconnected())
            self._dial(port)

    def _publish_will(self, port: Port, session: Session) -> None:
        if self._wills.get(port.name) is session and session.will:
            self._route(session.will)

    def _arrive(self, port: Port, session: Session, packet: Packet) -> None:
        if port.live is session:
            self._route(packet)

    def _route(self, packet: Packet) -> None:
        now, faults = self._clock.now, self._faults
        for delay_s in delays_s(faults, self._chance) if now < faults.until_s else [0.0]:
            if delay_s:
                self._clock.at(now + delay_s, self._forward, packet)
            else:
                self._forward(packet)

    def _forward(self, packet: Packet) -> None:
        topic, payload = packet
        port = self.ports[AGGREGATOR if topics.is_uplink(topic) else topics.party_of(topic)]
        if session := port.live:
            start_s = max(self._clock.now, session.receiving_s)
            session.receiving_s = start_s + len(payload) / port.bytes_per_s
            self._clock.at(session.receiving_s + port.latency_s, self._hand, port, session, packet)

    def _hand(self, port: Port, session: Session, packet: Packet) -> None:
        if port.live is session:
            port.deliver(Received(*packet))
