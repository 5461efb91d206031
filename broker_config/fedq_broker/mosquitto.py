"""FED/broker: a Mosquitto with mutual TLS that confines each site to its own topics."""

import contextlib
import signal
from pathlib import Path
from string import Template

import psutil

from fedq.protocol import topics
from fedq.protocol.identity import Roster
from fedq.provisioning.certificates import own_key, public_point
from fedq.provisioning.federation import AGGREGATOR, FederationFolder
from fedq.provisioning.files import write_file
from fedq.provisioning.systemd import owner_of, write_broker_unit
from fedq.runtime.endpoint import PACKET_OVERHEAD_BYTES, Address, parse_address
from fedq_broker.local import find_mosquitto

_TEMPLATES = Path(__file__).parent


def config_path(federation: FederationFolder) -> Path:
    return federation.folder / "broker" / "mosquitto.conf"


def access_list(roster: Roster) -> str:
    """Each party is named, so one that is removed loses its topics even while connected."""
    name = roster.federation
    rules = {
        site: (topics.downlink(name, site), topics.uplink(name, site)) for site in roster.sites
    }
    rules[AGGREGATOR] = (topics.uplink(name, "+"), topics.downlink(name, "+"))
    return "# Written by fedq from the roster. Edits are lost when the roster changes.\n" + "".join(
        f"\nuser {party}\ntopic read {reads}\ntopic write {writes}\n"
        f"topic readwrite {topics.echo(name, party)}\n"
        for party, (reads, writes) in rules.items()
    )


def write_access(federation: FederationFolder) -> None:
    """The part that follows the roster. Another's broker gets the list of topics to copy."""
    register, folder = federation.register(), config_path(federation).parent
    # Mosquitto warns that it will come to refuse an access list that others can read.
    write_file(folder / "acl", access_list(register.roster).encode(), private=True)
    if authority := federation.authority(register):
        write_file(folder / "ca.pem", authority.pem.encode())
        write_file(folder / "revoked.pem", authority.revocation_list(register.revoked))


def write_config(federation: FederationFolder) -> bool:
    """Everything, with a new certificate for the broker. False if the broker is another's."""
    write_access(federation)
    register, config = federation.register(), config_path(federation)
    address, folder = parse_address(register.broker.url), config.parent
    authority = federation.authority(register)
    if authority and register.own_broker:
        point = public_point(own_key(folder / "private" / "tls.key"))
        issued = authority.issue("broker", point, register.certificate_days, serving=address)
        write_file(folder / "certificate.pem", issued.encode())
        (folder / "conf.d").mkdir(exist_ok=True)
        template = "production.conf"
    elif address.scheme == "mqtt" and register.broker.login == "none":
        template = "local.conf"
    else:
        return False
    settings = Template((_TEMPLATES / template).read_text()).substitute(
        user=owner_of(folder),
        folder=folder,
        listener=_listener(address),
        packet_bytes=register.broker.chunk_bytes + PACKET_OVERHEAD_BYTES,
    )
    write_file(config, settings.encode())
    hidden = [federation.folder / name for name in ("private", "results")]
    write_broker_unit(find_mosquitto() or "/usr/sbin/mosquitto", config, hidden)
    return True


def _listener(address: Address) -> str:
    if address.loopback:
        return f"{address.port} {address.ip or '127.0.0.1'}"
    return str(address.port)


def reload(federation: FederationFolder) -> bool:
    """Have the Mosquitto that runs on this folder's file read it again; False if none does."""
    config = config_path(federation).resolve()
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):
            if process.info["name"] == "mosquitto" and _runs_on(process, config):
                process.send_signal(signal.SIGHUP)
                return True
    return False


def _runs_on(process: psutil.Process, config: Path) -> bool:
    named = [Path(word) for word in process.cmdline() if Path(word).name == config.name]
    return any(
        (path if path.is_absolute() else process.cwd() / path).resolve() == config for path in named
    )
