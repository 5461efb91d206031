"""Staying connected to a broker that comes and goes.

Everything is sent at QoS 0 in a clean session: the protocol restates what matters, and a
broker's queue would only deliver what is out of date.
"""

import asyncio
import math
import os
import random
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import aiomqtt
import structlog

from fedq.protocol.node import Connected, Disconnected, Event, Received
from fedq.protocol.transfer import MAX_WINDOW_BYTES
from fedq.runtime.endpoint import Endpoint
from fedq.runtime.session import Send, run_session

FIRST_RETRY_S, LONGEST_RETRY_S = 0.1, 30.0
ECHO_S = 10.0
_ECHO_TRIES = 10
# Connections that end sooner, as when two clients share an id, back off to this and no further.
_STEADY_S = 0.5
# No honest peer has this much in flight. Past it, only the topic that floods loses messages.
TOPIC_BYTES, ALL_BYTES = 2 * MAX_WINDOW_BYTES, 16 * MAX_WINDOW_BYTES
_MESSAGE_COST_BYTES = 1024
_REFUSED = 0x80

log = structlog.get_logger()


class Inbox:
    """Events for the node, bounded in size."""

    def __init__(self) -> None:
        self.arrived = asyncio.Event()
        self.overflowed = 0
        self._events: list[Event] = []
        self._bytes: Counter[str] = Counter()
        self._all_bytes = 0

    def put(self, event: Event) -> None:
        if isinstance(event, Received):
            cost = len(event.payload) + len(event.topic) + _MESSAGE_COST_BYTES
            if self._bytes[event.topic] + cost > TOPIC_BYTES or self._all_bytes > ALL_BYTES:
                self.overflowed += 1
                return
            self._bytes[event.topic] += cost
            self._all_bytes += cost
        self._events.append(event)
        self.arrived.set()

    def take(self) -> list[Event]:
        events, self._events, self._all_bytes = self._events, [], 0
        self._bytes.clear()
        self.arrived.clear()
        return events


class Connection:
    def __init__(
        self,
        endpoint: Endpoint,
        identifier: str,
        subscription: str,
        echo_topic: str,
        will: Callable[[], tuple[str, bytes] | None],
        inbox: Inbox,
    ) -> None:
        self.problem = "not yet connected"
        self.longest_retry_s = min(LONGEST_RETRY_S, endpoint.keepalive_s)
        self._endpoint, self._identifier = endpoint, identifier
        self._subscription, self._echo_topic = subscription, echo_topic
        self._will, self._inbox = will, inbox
        self._outgoing: deque[tuple[str, bytes]] = deque()
        self._outgoing_bytes: Counter[str] = Counter()
        self._queued, self._drained = asyncio.Event(), asyncio.Event()
        self._up_since_s: float | None = None
        self._last_will: tuple[str, bytes] | None = None

    def publish(self, packets: list[tuple[str, bytes]]) -> None:
        """Packets are dropped while there is no connection, or the broker takes none."""
        for topic, payload in packets:
            if self._up_since_s is not None and self._outgoing_bytes[topic] < TOPIC_BYTES:
                self._outgoing.append((topic, payload))
                self._outgoing_bytes[topic] += len(payload)
                self._drained.clear()
                self._queued.set()

    async def say_goodbye(self) -> None:
        """A clean disconnection discards the will, so send it by hand, after all else."""
        self.publish([self._last_will] if self._last_will else [])
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                while self._outgoing:
                    await self._drained.wait()

    async def keep_up(self) -> None:
        retry_s = FIRST_RETRY_S
        while True:
            try:
                await self._connect_once()
            except (aiomqtt.MqttError, OSError) as error:
                if str(error) != self.problem:
                    log.warning("no connection", broker=self._endpoint.url, why=str(error))
                self.problem = str(error)
            up_s = self._go_down()
            longest_s = min(self.longest_retry_s, _STEADY_S if up_s else math.inf)
            retry_s = FIRST_RETRY_S if up_s > _STEADY_S else min(retry_s * 1.6, longest_s)
            # Jitter, or a broker that comes back is hit by every site at once.
            await asyncio.sleep(retry_s * random.uniform(0.5, 1))

    async def _connect_once(self) -> None:
        self._last_will = self._will()
        will = aiomqtt.Will(*self._last_will) if self._last_will else None
        client = self._endpoint.client(self._identifier, will)
        token, echoed = os.urandom(16), asyncio.Event()

        def on_message(topic: str, payload: bytes) -> None:
            if topic != self._echo_topic:
                self._inbox.put(Received(topic, payload))
            elif payload == token:
                echoed.set()

        await run_session(client, partial(self._converse, client, token, echoed), on_message)

    async def _converse(
        self, client: aiomqtt.Client, token: bytes, echoed: asyncio.Event, send: Send
    ) -> None:
        wanted = self._subscription, self._echo_topic
        granted = await client.subscribe([(topic, 0) for topic in wanted])
        for topic, code in zip(wanted, granted, strict=False):
            if code == _REFUSED:
                raise _not_allowed(f"refused a subscription to {topic}")
        await self._check_echo(send, token, echoed)
        log.debug("connected", broker=self._endpoint.url)
        self._up_since_s, self.problem = asyncio.get_running_loop().time(), ""
        self._inbox.put(Connected())
        await self._write(send)

    async def _check_echo(self, send: Send, token: bytes, echoed: asyncio.Event) -> None:
        """A publish that an ACL denies looks successful."""
        for _ in range(_ECHO_TRIES):
            await send(self._echo_topic, token)
            with suppress(TimeoutError):
                async with asyncio.timeout(ECHO_S / _ECHO_TRIES):
                    await echoed.wait()
                    return
        raise _not_allowed(f"did not pass on a message to {self._echo_topic}")

    async def _write(self, send: Send) -> None:
        while True:
            await self._queued.wait()
            while self._outgoing:
                topic, payload = self._outgoing[0]
                await send(topic, payload)  # The keepalive decides when a slow link is dead.
                self._outgoing.popleft()
                self._outgoing_bytes[topic] -= len(payload)
            self._queued.clear()
            self._drained.set()

    def _go_down(self) -> float:
        """Returns how long the connection had been up."""
        since_s, self._up_since_s = self._up_since_s, None
        self._outgoing.clear()
        self._outgoing_bytes.clear()
        self._drained.set()
        if since_s is None:
            return 0.0
        self._inbox.put(Disconnected())
        return asyncio.get_running_loop().time() - since_s


def _not_allowed(what: str) -> aiomqtt.MqttError:
    return aiomqtt.MqttError(f"the broker let us in but {what}; its ACL may not list this party")
