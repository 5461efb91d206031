"""Staying connected to a broker that comes and goes.

Everything is sent at QoS 0 in a clean session: the protocol restates what matters, and a
broker's queue would only deliver what is out of date.
"""

import asyncio
import math
import os
import random
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import aiomqtt
import structlog

from fedq.protocol.node import Connected, Disconnected, Event, Packet, Received
from fedq.runtime.endpoint import Endpoint
from fedq.runtime.session import Session

FIRST_RETRY_S, LONGEST_RETRY_S = 0.1, 30.0
ECHO_S = 10.0
_ECHO_TRIES = 10
# Connections that end sooner, as when two clients share an id, back off to this and no further.
_STEADY_S = 0.5
_REFUSED = 0x80

log = structlog.get_logger()


class Connection:
    def __init__(
        self,
        endpoint: Endpoint,
        identifier: str,
        subscription: str,
        echo_topic: str,
        will: Callable[[], Packet | None],
        on_events: Callable[[Iterable[Event]], None],
    ) -> None:
        self.problem = "not yet connected"
        self.longest_retry_s = min(LONGEST_RETRY_S, endpoint.keepalive_s)
        self._endpoint, self._identifier = endpoint, identifier
        self._subscription, self._echo_topic = subscription, echo_topic
        self._will, self._on_events = will, on_events
        self._session: Session | None = None  # Once it is known to carry messages.
        self._up_since_s = 0.0
        self._last_will: Packet | None = None

    def publish(self, packets: list[Packet]) -> None:
        """Packets are dropped while there is no connection."""
        if self._session and packets:
            self._session.publish(packets)

    async def say_goodbye(self) -> None:
        """A clean disconnection discards the will, so send it by hand, after all else."""
        self.publish([self._last_will] if self._last_will else [])
        if self._session:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._session.drained.wait(), 1)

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
        echo, echoed = Received(self._echo_topic, bytearray(os.urandom(16))), asyncio.Event()

        def for_the_node(message: Received) -> bool:
            if message == echo:
                echoed.set()
            return message.topic != echo.topic

        session = Session(
            self._endpoint.client(self._identifier, will),
            lambda messages: self._on_events(m for m in messages if for_the_node(m)),
        )
        await session.run(partial(self._converse, session, echo, echoed))

    async def _converse(self, session: Session, echo: Received, echoed: asyncio.Event) -> None:
        wanted = self._subscription, self._echo_topic
        granted = await session.client.subscribe([(topic, 0) for topic in wanted])
        for topic, code in zip(wanted, granted, strict=False):
            if code == _REFUSED:
                raise _not_allowed(f"refused a subscription to {topic}")
        await _check_echo(session, echo, echoed)
        log.debug("connected", broker=self._endpoint.url)
        self._session, self._up_since_s, self.problem = session, time.monotonic(), ""
        self._on_events([Connected()])

    def _go_down(self) -> float:
        """Returns how long the connection had been up."""
        if self._session is None:
            return 0.0
        self._session = None
        self._on_events([Disconnected()])
        return time.monotonic() - self._up_since_s


async def _check_echo(session: Session, echo: Received, echoed: asyncio.Event) -> None:
    """A publish that an ACL denies looks successful."""
    for _ in range(_ECHO_TRIES):
        session.publish([(echo.topic, echo.payload)])
        with suppress(TimeoutError):
            async with asyncio.timeout(ECHO_S / _ECHO_TRIES):
                await echoed.wait()
                return
    raise _not_allowed(f"did not pass on a message to {echo.topic}")


def _not_allowed(what: str) -> aiomqtt.MqttError:
    return aiomqtt.MqttError(f"the broker let us in but {what}; its ACL may not list this party")
