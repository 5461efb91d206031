"""The coordinator's folder. register.json is the record; all else is written out from it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from fedq.errors import FedqError
from fedq.protocol.identity import Roster
from fedq.provisioning import certificates
from fedq.provisioning.certificates import Authority
from fedq.provisioning.documents import BrokerTerms, Card, Document, Invitation, Login
from fedq.provisioning.files import FORMAT, exclusively, read_document, write_document, write_file
from fedq.provisioning.party import Party, PartySettings
from fedq.provisioning.pods import Pods, regroup
from fedq.runtime.endpoint import DEFAULT_CHUNK_BYTES, parse_address
from fedq.settings import convert

AGGREGATOR = "aggregator"
CERTIFICATE_DAYS = 398
_SETTINGS = f"""format = {FORMAT}

[broker]
# username = "aggregator"
# password_file = "private/password"
# keepalive_s = 30
"""


class Register(msgspec.Struct, forbid_unknown_fields=True):
    broker: BrokerTerms
    rosters: list[Roster]
    format: int = FORMAT
    edition: int = 0
    # The federation's own authority, in PEM, where parties log in with certificates.
    authority: str | None = None
    certificate_days: int = CERTIFICATE_DAYS
    cards: dict[str, Card] = {}
    # Each party's certificates, oldest first. A renewal leaves the older ones valid.
    certificates: dict[str, list[str]] = {}
    revoked: list[str] = []

    @property
    def roster(self) -> Roster:
        return self.rosters[-1]

    @property
    def own_broker(self) -> bool:
        """Whether the broker is the Mosquitto that fedq configures, with mutual TLS."""
        # Mosquitto 2.0 can ignore the address of a WebSocket listener, so fedq writes none.
        direct = not parse_address(self.broker.url).websockets
        return direct and self.authority is not None and self.broker.ca == self.authority


class _NewestJob(Document, frozen=True):
    out: str


class FederationFolder(Party[PartySettings]):
    SETTINGS_NAME = "federation.toml"
    MADE_BY = "fedq init"
    settings_type = PartySettings

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._register_path = self.folder / "register.json"
        self._authority_key_path = self.folder / "private" / "authority.key"
        self._newest_job_path = self.folder / "newest-job.json"

    def create(
        self,
        url: str,
        *,
        login: Login | None = None,
        ca: str | None = None,
        chunk_bytes: int = DEFAULT_CHUNK_BYTES,
        pod_size: int = 3,
        days: int = CERTIFICATE_DAYS,
    ) -> None:
        """`ca` vouches for another's broker: "public", or the path of a PEM file."""
        login = login or ("certificate" if parse_address(url).tls else "none")
        trusted = None if ca in (None, "public") else certificates.only_certificates(Path(str(ca)))
        asked = {"url": url, "login": login, "ca": trusted, "chunk_bytes": chunk_bytes}
        terms = convert(asked, BrokerTerms, "The broker")
        self._begin()
        register = Register(terms, [Roster(self.identity.public, {}, pod_size=pod_size)])
        register.certificate_days = days
        if login == "certificate":
            name = f"fedq {register.roster.federation}"
            register.authority = Authority.create(self._authority_key_path, name).pem
            if ca is None and not parse_address(url).websockets:
                register.broker = msgspec.structs.replace(terms, ca=register.authority)
        self._certify(register, [AGGREGATOR])
        self._save(register)
        write_file(self.settings_path, _SETTINGS.encode())

    def register(self) -> Register:
        self.require()
        return read_document(self._register_path, Register, "a federation's register")

    def authority(self, register: Register) -> Authority | None:
        pem = register.authority
        return Authority(self._authority_key_path, pem) if pem else None

    def invitation_path(self, name: str) -> Path:
        return self.folder / "invitations" / f"{name}.json"

    def note_job(self, out: Path) -> None:
        write_document(self._newest_job_path, _NewestJob(str(out.absolute())))

    def newest_job(self) -> Path | None:
        """Its --out, where `fedq status` looks."""
        path = self._newest_job_path
        return Path(read_document(path, _NewestJob, "a job's place").out) if path.exists() else None

    def enroll(self, cards: Sequence[Card], pods: Pods = ()) -> None:
        """A card that is already enrolled changes nothing. `pods` replaces all the pods."""
        with self._changing() as register:
            fresh = []
            for card in cards:
                if card.name not in register.cards:
                    fresh.append(card.name)
                if register.cards.setdefault(card.name, card) != card:
                    raise FedqError(
                        f"Another card has the name {card.name}.",
                        "Give the site another name, or first `fedq remove` the one it replaces.",
                    )
            self._revise(register, pods)
            self._certify(register, fresh)

    def remove(self, names: Sequence[str]) -> None:
        with self._changing() as register:
            for name in dict.fromkeys(names):
                if register.cards.pop(name, None) is None:
                    enrolled = ", ".join(register.roster.sites) or "none"
                    raise FedqError(f"No site is called {name!r}.", f"Enrolled: {enrolled}.")
                register.revoked += map(certificates.serial, register.certificates.pop(name, []))
            self._revise(register)
        for name in names:
            self.invitation_path(name).unlink(missing_ok=True)

    def renew(self, days: int | None = None, url: str | None = None) -> None:
        """New certificates for the same keys; with `url`, the broker has moved."""
        with self._changing() as register:
            if days is not None:
                register.certificate_days = days
            if url:
                moved = msgspec.structs.asdict(register.broker) | {"url": url}
                register.broker = convert(moved, BrokerTerms, "The broker")
            self._certify(register, [AGGREGATOR, *register.cards])

    @contextmanager
    def _changing(self) -> Iterator[Register]:
        self.require()
        with exclusively(self.tls_key_path.parent):
            register = self.register()
            yield register
            if register != self.register():
                register.edition += 1
            self._save(register)

    def _revise(self, register: Register, pods: Pods = ()) -> None:
        last = register.roster
        sites = {name: card.key for name, card in sorted(register.cards.items())}
        if small := [pod for pod in pods if len(pod) < last.pod_size]:
            raise FedqError(f"The pod {','.join(small[0])} has fewer than {last.pod_size} sites.")
        pods = pods or regroup(last.pods, sites, last.pod_size)
        if (sites, pods) != (last.sites, last.pods):
            roster = Roster(last.aggregator, sites, pods, last.pod_size, last.revision + 1)
            if not last.sites and len(register.rosters) == 1:  # Nobody was invited to that one.
                roster = msgspec.structs.replace(roster, revision=last.revision)
                register.rosters.clear()
            register.rosters.append(roster)

    def _certify(self, register: Register, names: Sequence[str]) -> None:
        if authority := self.authority(register):
            own = certificates.public_point(certificates.own_key(self.tls_key_path))
            for name in names:
                point = own if name == AGGREGATOR else register.cards[name].tls_key
                issued = authority.issue(name, point, register.certificate_days)
                register.certificates.setdefault(name, []).append(issued)

    def _save(self, register: Register) -> None:
        write_document(self._register_path, register)
        for name in register.cards:
            write_document(self.invitation_path(name), self._invite(register, name))
        self._install(self._invite(register, AGGREGATOR), tuple(register.rosters))

    def _invite(self, register: Register, name: str) -> Invitation:
        certificate = register.certificates[name][-1] if register.authority else None
        invitation = Invitation(
            name, register.edition, register.broker, register.roster, certificate
        )
        return invitation.signed(self.identity)
