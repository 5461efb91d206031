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

import aiomqtt
import structlog
from paho.mqtt.client import MQTTMessage

from fedq.protocol.node import Connected, Disconnected, Event, Received
from fedq.protocol.transfer import MAX_WINDOW_BYTES
from fedq.runtime.endpoint import Endpoint

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.1, 30.0
_ECHO_S = 10.0
# No honest peer has this much in flight. Past it, only the topic that floods loses messages.
_TOPIC_BYTES, _ALL_BYTES = 2 * MAX_WINDOW_BYTES, 16 * MAX_WINDOW_BYTES
_MESSAGE_COST_BYTES = 1024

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
            cost = len(event.payload) + _MESSAGE_COST_BYTES
            if self._bytes[event.topic] + cost > _TOPIC_BYTES or self._all_bytes > _ALL_BYTES:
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
        self._endpoint, self._identifier, self._will, self._inbox = (
            endpoint,
            identifier,
            will,
            inbox,
        )
        self._subscription, self._echo_topic = subscription, echo_topic
        self._outgoing: deque[tuple[str, bytes]] = deque()
        self._queued, self._drained = asyncio.Event(), asyncio.Event()
        self._up = False
        self._last_will: tuple[str, bytes] | None = None
        self.problem = "not yet connected"

    def publish(self, packets: list[tuple[str, bytes]]) -> None:
        if self._up and packets:
            self._outgoing += packets
            self._drained.clear()
            self._queued.set()

    async def say_goodbye(self) -> None:
        """A clean disconnection discards the will, so send it by hand, after all else."""
        self.publish([self._last_will] if self._last_will else [])
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                while self._up and self._outgoing:
                    await self._drained.wait()

    async def keep_up(self) -> None:
        loop, retry_s = asyncio.get_running_loop(), _FIRST_RETRY_S
        while True:
            began_s = loop.time()
            try:
                await self._connect_once()
            except* (aiomqtt.MqttError, OSError) as errors:
                problem = str(errors.exceptions[0]) or "no answer in time"
                if problem != self.problem:
                    log.warning("no connection", broker=self._endpoint.url, why=problem)
                self.problem = problem
            was_up = self._go_down()
            steady = was_up and loop.time() - began_s > 0.5
            longest_s = min(_LONGEST_RETRY_S, self._endpoint.keepalive_s)
            retry_s = _FIRST_RETRY_S if steady else min(retry_s * 1.6, longest_s)
            # Jitter, or a broker that comes back is hit by every site at once.
            await asyncio.sleep(retry_s * random.uniform(0.5, 1))

    async def _connect_once(self) -> None:
        self._last_will = self._will()
        will = aiomqtt.Will(*self._last_will) if self._last_will else None
        client = self._endpoint.client(self._identifier, will)
        try:
            async with client, asyncio.TaskGroup() as tasks:
                token, echoed = os.urandom(16), asyncio.Event()
                tasks.create_task(self._read(client, token, echoed))
                await client.subscribe([(self._subscription, 0), (self._echo_topic, 0)])
                await self._check_echo(client, token, echoed)
                log.debug("connected", broker=self._endpoint.url)
                self._up, self.problem = True, ""
                self._inbox.put(Connected())
                await self._write(client)
        finally:
            # aiomqtt leaves the socket open when a connection times out or is cancelled.
            client._client._sock_close()

    async def _check_echo(
        self, client: aiomqtt.Client, token: bytes, echoed: asyncio.Event
    ) -> None:
        await client.publish(self._echo_topic, token)
        try:
            async with asyncio.timeout(_ECHO_S):
                await echoed.wait()
        except TimeoutError:
            raise aiomqtt.MqttError(
                f"the broker let us in but did not pass on a message to {self._echo_topic}; "
                "its ACL may not list this party"
            ) from None

    async def _read(self, client: aiomqtt.Client, token: bytes, echoed: asyncio.Event) -> None:
        def on_message(_client: object, _userdata: object, message: MQTTMessage) -> None:
            with suppress(UnicodeDecodeError):
                if message.topic != self._echo_topic:
                    self._inbox.put(Received(message.topic, bytes(message.payload)))
                elif message.payload == token:
                    echoed.set()

        # aiomqtt's own queue has no bound, so messages go around it. Waiting on it still
        # raises as soon as the connection breaks, which a pending publish does not.
        client._client.on_message = on_message
        await anext(client.messages)

    async def _write(self, client: aiomqtt.Client) -> None:
        while True:
            await self._queued.wait()
            while self._outgoing:
                # The keepalive decides when a slow link is a dead one.
                await client.publish(*self._outgoing[0], timeout=math.inf)
                self._outgoing.popleft()
            self._queued.clear()
            self._drained.set()

    def _go_down(self) -> bool:
        was_up, self._up = self._up, False
        self._outgoing.clear()
        self._drained.set()
        if was_up:
            self._inbox.put(Disconnected())
        return was_up
