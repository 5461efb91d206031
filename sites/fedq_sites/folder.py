"""A site's folder: its settings, its card, and the federation that its operator consented to."""

from collections.abc import Callable
from pathlib import Path
from string import Template

import tomli_w

from fedq.errors import FedqError
from fedq.protocol.identity import check_site_name
from fedq.provisioning.certificates import own_key, public_point
from fedq.provisioning.documents import Card, Invitation
from fedq.provisioning.files import FORMAT, write_document, write_file
from fedq.provisioning.party import Membership, Party, PartySettings
from fedq_sites.plain_words import describe_invitation
from fedq_sites.policy import Policy


class SiteSettings(PartySettings, frozen=True):
    name: str
    data: str
    # FILE.py:NAME, for `custom` jobs. Only the operator names code to run.
    trainer: str | None = None
    policy: Policy = Policy()


class SiteFolder(Party[SiteSettings]):
    SETTINGS_NAME = "site.toml"
    MADE_BY = "fedq site init"
    settings_type = SiteSettings

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.card_path = self.folder / "card.json"
        self.approvals_path = self.folder / "approvals.json"
        self.review_path = self.folder / "review.json"

    def create(self, name: str, data: Path, trainer: str | None = None) -> Card:
        check_site_name(name)
        check_data(data)
        # Its audit log and status are the operator's alone. A folder with other uses is left as is.
        self.folder.mkdir(parents=True, exist_ok=True)
        if not any(self.folder.iterdir()):
            self.folder.chmod(0o700)
        self._begin()
        card = self.card(name)
        write_document(self.card_path, card)
        self.write_settings(name, data, trainer)
        return card

    def card(self, name: str) -> Card:
        tls_key = public_point(own_key(self.tls_key_path))
        return Card(name, self.identity.public, tls_key).signed(self.identity)

    def write_settings(self, name: str, data: Path, trainer: str | None) -> None:
        """With the default policy."""
        own = {"format": FORMAT, "name": name, "data": str(data.absolute())}
        if trainer:
            own["trainer"] = str(Path(trainer).absolute())
        template = Template(Path(__file__).with_name("site.toml").read_text())
        write_file(self.settings_path, template.substitute(own=tomli_w.dumps(own)).encode())

    def join(self, invitation: Invitation, consents: Callable[[str], bool]) -> None:
        """`consents` is shown what changes. A renewed certificate alone needs no consent."""
        member = self.membership() if self.membership_path.exists() else None
        self._check(invitation, member)
        rosters = member.rosters if member else ()
        if invitation.roster not in rosters[-1:]:
            rosters = (*rosters, invitation.roster)
        unchanged = member and (member.rosters, member.broker) == (rosters, invitation.broker)
        if not unchanged and not consents(describe_invitation(invitation, member)):
            raise FedqError(
                "The invitation was not accepted, and nothing has changed.",
                "To accept it, answer y. In a script, give the expected --fingerprint.",
            )
        self._install(invitation, rosters)

    def _check(self, invitation: Invitation, member: Membership | None) -> None:
        name, roster = self.settings().name, invitation.roster
        if invitation.name != name:
            raise FedqError(
                f"This invitation is for {invitation.name!r}, and this site is {name}.",
                f"Ask the coordinator for {name}.json.",
            )
        if roster.sites.get(name) != self.identity.public:
            raise FedqError(
                f"The roster does not hold this site's key for {name}.",
                f"Have the coordinator enroll {self.card_path}.",
            )
        if member and roster.aggregator != member.roster.aggregator:
            raise FedqError(
                "This invitation is signed by another coordinator than the one this site joined.",
                "If you did not expect that, tell your coordinator. A second federation needs a "
                "folder of its own, and a share of this data's privacy budget.",
            )
        if member and invitation.edition < member.edition:
            raise FedqError(
                "This invitation is older than one that this site has accepted.", "Use the newest."
            )


def check_data(data: Path) -> None:
    if not data.exists():
        raise FedqError(f"The data at {data} does not exist.", "Check the path.")
