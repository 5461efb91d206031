"""`fedq check`: a party's connection, one step at a time."""

import asyncio
import contextlib
import math
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import Any

import aiomqtt

from fedq.errors import FedqError
from fedq.protocol import topics
from fedq.provisioning.certificates import expiry
from fedq.provisioning.party import Party
from fedq.runtime.endpoint import PACKET_OVERHEAD_BYTES, Endpoint
from fedq.runtime.probe import probe

WARN_BEFORE = timedelta(days=30)
_ECHO_S = 3.0
_LOGIN_RETRIES = 4
_SLOWEST_BYTES_PER_S = 20_000

# Told each step that passed, and what it found.
Passed = Callable[[str, str], None]


def certificate_end(party: Party[Any]) -> datetime | None:
    path = party.certificate_path
    try:
        return expiry(path.read_text()) if path.exists() else None
    except ValueError:
        raise FedqError(f"{path} is damaged.", "Join with the invitation again.") from None


def expiry_warning(party: Party[Any]) -> str | None:
    end, now = certificate_end(party), datetime.now(UTC)
    if end is None or end - now > WARN_BEFORE:
        return None
    return (
        f"Our certificate {'expired' if end < now else 'expires'} on {end:%Y-%m-%d}. The "
        "coordinator runs `fedq renew`, and a site gives its new invitation to `fedq site join`."
    )


def check_connection(party: Party[Any], passed: Passed, *, in_use: bool = False) -> None:
    """Raises at the first step that fails. `in_use`: the party's service is connected now."""
    endpoint, member = party.endpoint(), party.membership()
    if end := certificate_end(party):
        if end < datetime.now(UTC):
            raise FedqError(str(expiry_warning(party)))
        passed("expiry", expiry_warning(party) or f"our certificate lasts until {end:%Y-%m-%d}")
    for step in probe(endpoint):
        passed(*step)
    if in_use and endpoint.certificate:  # A second login would displace it, and it the check.
        passed("login", "the running service is connected; stop it to test the packet size")
        return
    _complete(_check_topics(endpoint, member.roster.federation, member.name, passed))


def check_login(endpoint: Endpoint) -> None:
    """It allows a broker that is still starting a few seconds."""

    async def log_in() -> None:
        for _ in range(_LOGIN_RETRIES):
            with contextlib.suppress(aiomqtt.MqttError):
                async with _client(endpoint):
                    return
            await asyncio.sleep(0.5)
        async with _client(endpoint):
            return

    _complete(log_in())


def _client(endpoint: Endpoint) -> aiomqtt.Client:
    return endpoint.client(f"fedq-check-{os.urandom(6).hex()}")


def _complete(steps: Coroutine[Any, Any, None]) -> None:
    try:
        with ThreadPoolExecutor(1) as thread:  # The caller may be inside a notebook's event loop.
            thread.submit(asyncio.run, steps).result()
    except aiomqtt.MqttError as error:
        raise FedqError(str(error)) from None


async def _check_topics(endpoint: Endpoint, federation: str, name: str, passed: Passed) -> None:
    own = topics.echo(federation, name)
    async with _client(endpoint) as client:
        passed("login", f"accepted as {endpoint.username or name}")
        if not await _echoes(client, own, 16):
            raise FedqError(
                f"The broker's access rules do not let {name} use {own}.",
                "Ask the coordinator whether this party is enrolled, and the broker reloaded.",
            )
        passed("acl", f"messages pass on {own}")
        size = endpoint.chunk_bytes + PACKET_OVERHEAD_BYTES
        # The rest of the packet is its topic and a header of up to 9 bytes.
        if not await _echoes(client, own, size - len(own) - 9):
            raise FedqError(
                f"A packet of {size} bytes does not get through the broker.",
                "Raise the broker's limit, or lower `chunk_bytes` under [broker] at every party.",
            )
        passed("packet", f"{size} bytes get through")


async def _echoes(client: aiomqtt.Client, topic: str, size: int) -> bool:
    payload = os.urandom(size)
    await client.subscribe(topic)
    # A pending publish does not notice that the broker has hung up, but a reader does.
    sending = asyncio.create_task(client.publish(topic, payload, timeout=math.inf))
    try:
        async with asyncio.timeout(_ECHO_S + size / _SLOWEST_BYTES_PER_S):
            while (await anext(client.messages)).payload != payload:
                pass
    except (TimeoutError, aiomqtt.MqttError):
        return False
    finally:
        sending.cancel()
    return True
