"""Cards and invitations. They hold public material only, and are signed so that damage shows."""

from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

from fedq.errors import FedqError, Rejected
from fedq.protocol.identity import Identity, Key, Roster, check_site_name, digest, verify
from fedq.provisioning.files import FORMAT, read_document
from fedq.runtime.endpoint import DEFAULT_CHUNK_BYTES, parse_address

ChunkBytes = Annotated[int, msgspec.Meta(ge=16 << 10, le=2 << 20)]
Login = Literal["certificate", "password", "none"]


def fingerprint(hashed: bytes) -> str:
    """128 bits, to be read aloud. Whoever writes two rosters could make a shorter one match."""
    return hashed[:16].hex(" ", 2)


class Document(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    format: int = FORMAT


class _Signed(Document, frozen=True, kw_only=True):
    signature: bytes = b""

    def _body(self) -> bytes:
        unsigned = msgspec.structs.replace(self, signature=b"")
        return msgspec.msgpack.encode(unsigned, order="deterministic")

    def signed(self, identity: Identity) -> Self:
        signature = identity.sign(type(self).__name__, self._body())
        return msgspec.structs.replace(self, signature=signature)

    def check(self, signer: bytes, path: Path) -> Self:
        try:
            verify(signer, type(self).__name__, self._body(), self.signature)
        except Rejected:
            raise FedqError(
                f"{path} was changed after it was signed.", "Ask for the file again."
            ) from None
        return self


class Card(_Signed, frozen=True):
    """A site's request to be enrolled."""

    name: str
    key: Key
    tls_key: bytes

    def __post_init__(self) -> None:
        check_site_name(self.name)

    @property
    def fingerprint(self) -> str:
        return fingerprint(digest("card", self._body()))


class BrokerTerms(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How every party reaches the broker."""

    url: str
    login: Login
    # The authorities that vouch for the broker, in PEM; None for the public ones.
    ca: str | None = None
    chunk_bytes: ChunkBytes = DEFAULT_CHUNK_BYTES

    def __post_init__(self) -> None:
        if not parse_address(self.url).tls and (self.login == "certificate" or self.ca):
            raise FedqError(f"{self.url} has no TLS, so it cannot use certificates.")


class Invitation(_Signed, frozen=True):
    """The coordinator's answer to a card."""

    name: str
    # Rises with every change at the coordinator, so that an old invitation cannot undo one.
    edition: int
    broker: BrokerTerms
    roster: Roster
    certificate: str | None


def read_card(path: Path) -> Card:
    card = read_document(path, Card, "a site's card")
    return card.check(card.key, path)


def read_invitation(path: Path) -> Invitation:
    invitation = read_document(path, Invitation, "an invitation")
    return invitation.check(invitation.roster.aggregator, path)
