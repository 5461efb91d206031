"""Why a broker cannot be reached. MQTT clients report most of these causes as a time-out."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

import aiomqtt

from fedq.errors import FedqError

if TYPE_CHECKING:
    from fedq.runtime.endpoint import Endpoint

# paho would print each broken socket by itself, in the middle of JSON logs.
logging.getLogger("mqtt").addHandler(logging.NullHandler())

CONNECT_LIMIT_S = 10
# Under TLS 1.3 the broker's verdict on a certificate comes after the handshake.
_VERDICT_S = 1.0
_RENEW = (
    "The coordinator runs `fedq renew`, and a site gives its new invitation to `fedq site join`."
)
_REFUSALS = {
    "CERTIFICATE_REQUIRED": (
        "The broker needs a certificate, and none was shown.",
        "Ask the coordinator for an invitation that holds one.",
    ),
    "CERTIFICATE_EXPIRED": ("The broker refused our certificate: it has expired.", _RENEW),
    "CERTIFICATE_REVOKED": (
        "The broker refused our certificate: it is revoked.",
        "This site was removed from the federation. Ask the coordinator.",
    ),
    "UNKNOWN_CA": (
        "The broker refused our certificate: it does not know the authority that issued it.",
        "Check that the broker runs on this federation's settings.",
    ),
}


def probe(endpoint: "Endpoint") -> Iterator[tuple[str, str]]:
    """Yields each step that passed and what it found; raises at the first that fails.

    It stops short of logging in, so it never displaces a service that is connected.
    """
    host, port = endpoint.address.host, endpoint.address.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise FedqError(
            f"The name {host} does not resolve.", "Check its spelling, and this machine's DNS."
        ) from None
    yield "name", f"{host} is {found[0][4][0]}"
    try:
        plain = socket.create_connection((host, port), CONNECT_LIMIT_S)
    except OSError as error:
        raise FedqError(
            f"Port {port} of {host} cannot be reached: {error.strerror or 'no answer'}.",
            "Check that the broker is running, and that the firewall lets this port out.",
        ) from None
    with plain:
        yield "port", f"{port} is open"
        if endpoint.address.tls:
            yield "certificate", _handshake(endpoint, plain)


def _handshake(endpoint: "Endpoint", plain: socket.socket) -> str:
    try:
        with endpoint.tls_context().wrap_socket(
            plain, server_hostname=endpoint.address.host
        ) as secured:
            expires_s = ssl.cert_time_to_seconds(str((secured.getpeercert() or {})["notAfter"]))
            until = datetime.fromtimestamp(expires_s, UTC).date()
            found = f"accepted both ways over {secured.version()}; the broker's lasts until {until}"
            secured.settimeout(_VERDICT_S)
            try:
                if not secured.recv(1):
                    raise ConnectionResetError
            except TimeoutError:
                pass
            return found
    except ssl.SSLCertVerificationError as error:
        raise FedqError(
            f"The broker's certificate is not accepted: {error.verify_message.rstrip('.')}.",
            "Check the address and this machine's clock, and that no proxy inspects TLS. "
            "The coordinator renews an expired certificate with `fedq renew`.",
        ) from None
    except OSError as error:
        reason = getattr(error, "reason", None) or type(error).__name__
        known = _REFUSALS.get(reason.rpartition("_ALERT_")[2])
        unknown = (
            f"The broker broke off the TLS handshake ({reason}).",
            "Check that this port speaks TLS, and that our certificate is current.",
        )
        raise FedqError(*(known or unknown)) from None


class ExplainingClient(aiomqtt.Client):
    """Fails to connect at once, and with the cause and the remedy as its `MqttError`'s text."""

    endpoint: "Endpoint"

    def _on_disconnect(self, *arguments: Any, **named: Any) -> None:
        if self._connected.done():
            super()._on_disconnect(*arguments, **named)
        else:  # aiomqtt would sit out its time-out.
            self._connected.set_exception(aiomqtt.MqttError("the broker hung up"))

    async def __aenter__(self) -> Self:
        try:
            return await super().__aenter__()
        except aiomqtt.MqttCodeError as error:
            raise aiomqtt.MqttError(
                f"The broker refused the login: {error.rc}.\n"
                "Check the user name and the password, and that the broker knows this party."
            ) from None
        except aiomqtt.MqttError as error:
            try:
                await asyncio.to_thread(list, probe(self.endpoint))
            except FedqError as cause:
                raise aiomqtt.MqttError(str(cause)) from None
            raise aiomqtt.MqttError(
                f"{self.endpoint.url} did not answer as an MQTT broker: {error}.\n"
                "Check the address, with its scheme, port and path."
            ) from None
