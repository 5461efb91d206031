"""What a site's folder and the coordinator's have in common: keys, rosters and a broker."""

import os
import unicodedata
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar, Generic, TypeVar

from msgspec import Meta

from fedq.errors import FedqError
from fedq.protocol.identity import Identity, Roster
from fedq.provisioning.documents import BrokerTerms, ChunkBytes, Document, Invitation
from fedq.provisioning.files import (
    FORMAT,
    check_format,
    read_document,
    read_secret,
    write_document,
    write_file,
)
from fedq.runtime.endpoint import Endpoint
from fedq.settings import Settings, convert, read_toml

SEED_BYTES = 32


class BrokerSettings(Settings, frozen=True):
    """The `[broker]` table: this party's own additions to what its invitation says."""

    url: str | None = None
    ca: str | None = None
    username: str | None = None
    password_file: str | None = None
    chunk_bytes: ChunkBytes | None = None
    keepalive_s: Annotated[int, Meta(ge=2, le=3600)] = 30


class PartySettings(Settings, frozen=True, kw_only=True):
    format: int = FORMAT
    broker: BrokerSettings = BrokerSettings()


class Membership(Document, frozen=True):
    name: str
    edition: int
    broker: BrokerTerms
    # Every roster that this party has consented to, oldest first.
    rosters: tuple[Roster, ...]

    @property
    def roster(self) -> Roster:
        return self.rosters[-1]


S = TypeVar("S", bound=PartySettings)


class Party(Generic[S]):
    """Files are read afresh on each use, since commands change them under a running service."""

    SETTINGS_NAME: ClassVar[str]
    MADE_BY: ClassVar[str]
    settings_type: type[S]

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        # In Mosquitto's settings or a systemd unit, a line break would start a new setting.
        if any(unicodedata.category(letter) == "Cc" for letter in str(self.folder)):
            raise FedqError(f"{str(folder)!r} has a control character in its path.", "Rename it.")
        self.settings_path = self.folder / self.SETTINGS_NAME
        self.membership_path = self.folder / "membership.json"
        self.certificate_path = self.folder / "tls" / "certificate.pem"
        self.tls_key_path = self.folder / "private" / "tls.key"
        self._ca_path = self.folder / "tls" / "broker-ca.pem"
        self._seed_path = self.folder / "private" / "identity.key"

    @property
    def exists(self) -> bool:
        """The settings are written last, so a folder that was left half made is made again."""
        return self.settings_path.exists()

    def require(self) -> None:
        if not self.exists:
            raise FedqError(
                f"{self.folder} has no {self.SETTINGS_NAME}.",
                f"Name the folder that `{self.MADE_BY}` made.",
            )

    def _begin(self) -> None:
        if self.exists:
            raise FedqError(
                f"{self.folder} is already set up, and its keys stay as they are.",
                "Name another folder.",
            )
        if not self._seed_path.exists():
            write_file(self._seed_path, os.urandom(SEED_BYTES), private=True)

    @cached_property
    def identity(self) -> Identity:
        if len(seed := read_secret(self._seed_path)) != SEED_BYTES:
            raise FedqError(f"{self._seed_path} is damaged.", "Restore it from a backup.")
        return Identity(seed)

    def settings(self) -> S:
        self.require()
        table = read_toml(self.settings_path)
        if isinstance(found := table.get("format"), int):
            check_format(found, self.settings_path)
        return convert(table, self.settings_type, str(self.settings_path))

    def resolve(self, setting: str) -> Path:
        """A path in the settings is relative to the folder."""
        return self.folder / Path(setting).expanduser()

    def membership(self) -> Membership:
        self.require()
        if not self.membership_path.exists():
            raise FedqError(
                f"{self.folder} has not joined a federation.",
                "Send its card.json to the coordinator, and give the answer to `fedq site join`.",
            )
        return read_document(self.membership_path, Membership, "a record of membership")

    def _install(self, invitation: Invitation, rosters: tuple[Roster, ...]) -> None:
        if invitation.certificate:
            write_file(self.certificate_path, invitation.certificate.encode())
        if invitation.broker.ca:
            write_file(self._ca_path, invitation.broker.ca.encode())
        record = Membership(invitation.name, invitation.edition, invitation.broker, rosters)
        write_document(self.membership_path, record)

    def endpoint(self, url: str | None = None) -> Endpoint:
        own, member = self.settings().broker, self.membership()
        terms = member.broker
        certified = terms.login == "certificate"
        if certified and not self.certificate_path.exists():
            raise FedqError(
                f"There is no certificate at {self.certificate_path}, and the broker needs one.",
                "A site restores it with `fedq site join`, the coordinator with `fedq renew`.",
            )
        if certified:
            read_secret(self.tls_key_path)
        password = self._password(own, terms)
        username = own.username or os.environ.get("FEDQ_BROKER_USERNAME")
        return Endpoint(
            url or own.url or terms.url,
            ca=self.resolve(own.ca) if own.ca else self._ca_path if terms.ca else None,
            certificate=self.certificate_path if certified else None,
            key=self.tls_key_path if certified else None,
            username=username or (member.name if password else None),
            password=password,
            keepalive_s=own.keepalive_s,
            chunk_bytes=min(own.chunk_bytes or terms.chunk_bytes, terms.chunk_bytes),
        )

    def _password(self, own: BrokerSettings, terms: BrokerTerms) -> str | None:
        if own.password_file:
            path = self.resolve(own.password_file)
            try:
                return read_secret(path).decode("utf-8-sig").rstrip("\r\n")
            except UnicodeDecodeError:
                raise FedqError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
        password = os.environ.get("FEDQ_BROKER_PASSWORD")
        if terms.login == "password" and not password:
            raise FedqError(
                "The broker needs a password, and none is set.",
                f"Set `password_file` under [broker] in {self.settings_path}.",
            )
        return password
