"""The coordinator's commands that decide who may use the broker."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from fedq.provisioning.federation import FederationFolder

app = typer.Typer()
Folder = Annotated[Path, typer.Argument(metavar="FED", help="The coordinator's folder.")]
_DAYS = typer.Option(min=1, max=3650, help="How long each certificate lasts.")


@app.command()
def init(
    folder: Folder,
    broker: Annotated[
        str, typer.Option(metavar="URL", help="mqtts://HOST:PORT, or wss://HOST:PORT/PATH.")
    ],
    login: Annotated[
        Literal["certificate", "password", "none"] | None,
        typer.Option(help="How parties log in to the broker.  [default: certificate, with TLS]"),
    ] = None,
    broker_ca: Annotated[
        str | None,
        typer.Option(metavar="public|FILE", help="Who vouches for a broker that is not fedq's."),
    ] = None,
    chunk_kib: Annotated[
        int, typer.Option(min=16, max=2048, help="A transfer's pieces; packets are 16 KiB larger.")
    ] = 512,
    pod_size: Annotated[int, typer.Option(min=2, max=32, help="The fewest sites in a pod.")] = 3,
    days: Annotated[int, _DAYS] = 398,
) -> None:
    """Set up a federation: its keys, certificates and broker.

    Example: fedq init fed --broker mqtts://broker.example.org:8883
    """
    from fedq.provisioning.federation import FederationFolder
    from fedq.provisioning.systemd import write_aggregator_unit
    from fedq_broker import mosquitto

    federation = FederationFolder(folder)
    federation.create(
        broker, login=login, ca=broker_ca, chunk_bytes=chunk_kib << 10, pod_size=pod_size, days=days
    )
    write_aggregator_unit(federation.folder)
    print(f"Set up the federation in {folder}.")
    if mosquitto.write_config(federation):
        print(f"Start its broker with: mosquitto -c {folder / 'broker' / 'mosquitto.conf'}")
    else:
        print(f"The topics that each party needs on the broker are in {folder / 'broker' / 'acl'}.")
    print(f"Then enroll the sites' cards with: fedq enroll {folder} CARD ...")


@app.command()
def enroll(
    folder: Folder,
    cards: Annotated[list[Path], typer.Argument(metavar="CARD...", help="Each site's card.json.")],
    pod: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B,C", help="Name the pods yourself: once for each pod."),
    ] = None,
) -> None:
    """Add sites to the roster, and write every site's invitation.

    Example: fedq enroll fed north-card.json south-card.json east-card.json
    """
    from fedq.provisioning.documents import read_card
    from fedq.provisioning.federation import FederationFolder

    federation, read = FederationFolder(folder), [read_card(path) for path in cards]
    pods = tuple(tuple(name.strip() for name in each.split(",")) for each in pod or ())
    federation.enroll(read, pods)
    for card in read:
        print(f"Enrolled {card.name}. Its card's fingerprint: {card.fingerprint}")
    _announce(federation)


@app.command()
def remove(
    folder: Folder,
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The sites to remove.")],
) -> None:
    """Take sites off the roster, and revoke their certificates.

    Example: fedq remove fed south
    """
    from fedq.provisioning.federation import FederationFolder

    federation = FederationFolder(folder)
    federation.remove(names)
    print(f"Removed {', '.join(names)}.")
    _announce(federation)


@app.command()
def renew(
    folder: Folder,
    days: Annotated[int | None, _DAYS] = None,
    broker: Annotated[str | None, typer.Option(metavar="URL", help="A new address.")] = None,
) -> None:
    """Renew every certificate, for the same keys. The old ones work until they expire.

    Example: fedq renew fed
    """
    from fedq.provisioning.federation import FederationFolder
    from fedq_broker import mosquitto

    federation = FederationFolder(folder)
    federation.renew(days, broker)
    if federation.authority(register := federation.register()):
        print(f"Renewed every certificate, for {register.certificate_days} days.")
    if mosquitto.write_config(federation) and broker:
        print("Restart the broker, so that it listens at its new address.")
    _announce(federation)


def _announce(federation: "FederationFolder") -> None:
    from fedq.provisioning.documents import fingerprint
    from fedq_broker import mosquitto

    mosquitto.write_access(federation)
    register = federation.register()
    roster = register.roster
    print(f"Roster {roster.revision}: {', '.join(roster.sites) or 'no sites'}")
    print(f"Roster fingerprint: {fingerprint(roster.hash)}")
    print(f"Send each site its file from {federation.folder / 'invitations'}.")
    if not register.own_broker:
        note = f"Give the broker the access rules in {federation.folder / 'broker' / 'acl'}."
    elif mosquitto.reload(federation):
        note = "The running broker has taken up the change."
    else:
        note = "No running broker was found. If there is one, reload it (SIGHUP)."
    print(note, file=sys.stderr)
