"""Where the broker is, and how to prove who we are to it."""

import ipaddress
import re
import socket
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from fedq.errors import FedqError

if TYPE_CHECKING:
    import aiomqtt

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
DEFAULT_CHUNK_BYTES = 512 << 10
# What a packet may hold beside its chunk.
PACKET_OVERHEAD_BYTES = 16 << 10


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    path: str

    @property
    def tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    @property
    def websockets(self) -> bool:
        return self.scheme in ("ws", "wss")

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def loopback(self) -> bool:
        return self.ip.is_loopback if self.ip else self.host == "localhost"


def parse_address(url: str) -> Address:
    """Outside loopback, an address without TLS is refused."""
    example = "Write it as mqtts://HOST:PORT, or wss://HOST:PORT/PATH for WebSockets."
    if "@" in url:  # Before the address is quoted in any error.
        raise FedqError(
            "The broker's address holds a user name or a password, which would reach the logs.",
            "Give them as `username` and `password_file` in the [broker] settings.",
        )
    try:
        parts = urlsplit(url)
        port = DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
    except (KeyError, ValueError):
        raise FedqError(f"{url!r} is not a broker's address.", example) from None
    path = parts.path + (f"?{parts.query}" if parts.query else "")
    address = Address(parts.scheme, parts.hostname or "", port, path or "/mqtt")
    plain_host = re.fullmatch(r"[a-z0-9_][a-z0-9_.-]{0,252}|[0-9a-f:.]+", address.host)
    plain_path = address.websockets or path in ("", "/")
    if not (plain_host and plain_path and port and re.fullmatch(r"[!-~]+", url)):
        raise FedqError(f"{url!r} is not a broker's address.", example)
    if not address.tls and not address.loopback:
        raise FedqError(
            f"{url} has no TLS, and {address.host} is not this machine's loopback address.",
            f"Use {address.scheme}s:// and the broker's TLS port.",
        )
    return address


@dataclass(frozen=True)
class Endpoint:
    url: str
    # Whom to trust for the broker's certificate; None for the system's public authorities.
    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    keepalive_s: int = 30
    # The largest piece of a transfer. A packet is at most 16 KiB larger.
    chunk_bytes: int = DEFAULT_CHUNK_BYTES

    def __post_init__(self) -> None:
        parse_address(self.url)

    @cached_property
    def address(self) -> Address:
        return parse_address(self.url)

    def tls_context(self) -> ssl.SSLContext:
        """Read afresh, so that the next connection takes up a renewed certificate."""
        reading = self.ca
        try:
            context = ssl.create_default_context(cafile=self.ca)
            if reading := self.certificate:
                # With no password given, an encrypted key would prompt on the terminal.
                context.load_cert_chain(reading, self.key, password="")
        except OSError as error:
            raise FedqError(
                f"Cannot load {reading} for TLS: {error.strerror}.",
                "It must be a PEM file, and a certificate must match its unencrypted key.",
            ) from None
        return context

    def client(self, identifier: str, will: "aiomqtt.Will | None" = None) -> "aiomqtt.Client":
        """A new, unconnected client. Use it once: a reused one can wrongly seem connected."""
        from aiomqtt import ProtocolVersion

        from fedq.runtime.probe import ExplainingClient

        address = self.address
        client = ExplainingClient(
            address.host,
            address.port,
            identifier=identifier,
            username=self.username,
            password=self.password,
            will=will,
            protocol=ProtocolVersion.V311,
            clean_session=True,
            keepalive=self.keepalive_s,
            transport="websockets" if address.websockets else "tcp",
            websocket_path=address.path if address.websockets else None,
            tls_context=self.tls_context() if address.tls else None,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        )
        client.endpoint = self
        return client
