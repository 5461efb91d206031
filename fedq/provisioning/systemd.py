"""systemd units, filled in with this machine's paths."""

import json
import pwd
import sys
from collections.abc import Sequence
from pathlib import Path
from string import Template

from fedq.provisioning.files import write_file

_FEDQ = (sys.executable, "-P", "-m", "fedq")


def owner_of(folder: Path) -> str:
    uid = folder.stat().st_uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # As in a container that runs under a bare number.
        return str(uid)


def write_site_unit(folder: Path, name: str) -> None:
    _write_unit(
        folder / f"fedq-site-{name}.service",
        [*_FEDQ, "site", "run", folder, "--json-logs"],
        Restart="on-failure",
        ReadWritePaths=_quoted(folder),
    )


def write_aggregator_unit(folder: Path) -> None:
    _write_unit(
        folder / "fedq-aggregator@.service",
        [*_FEDQ, "aggregator", "run", folder, "--json-logs"],
        for_instance=" jobs/%i.toml --out results/%i",
        Restart="on-abnormal",  # A job that has failed would only fail again.
        SuccessExitStatus="130",
        ReadWritePaths=_quoted(folder),
    )


def write_broker_unit(program: str, config: Path, hidden: Sequence[Path]) -> None:
    _write_unit(
        config.with_name("fedq-broker.service"),
        [program, "-c", config],
        Restart="on-failure",
        ExecReload="/bin/kill -HUP $MAINPID",
        # With "-", a folder need not exist.
        InaccessiblePaths=" ".join(_quoted(f"-{folder}") for folder in hidden),
        CapabilityBoundingSet="CAP_NET_BIND_SERVICE",
        AmbientCapabilities="CAP_NET_BIND_SERVICE",
        LimitNOFILE="8192",
    )


def _quoted(word: object) -> str:
    return json.dumps(str(word), ensure_ascii=False).replace("%", "%%")


def _write_unit(path: Path, command: Sequence[object], for_instance: str = "", **own: str) -> None:
    """The service runs in the unit's folder, as its owner."""
    unit = Template(Path(__file__).with_name("unit.service").read_text()).substitute(
        description=path.stem.replace("@", " %i"),
        user=owner_of(path.parent),
        folder=str(path.parent).replace("%", "%%"),
        command=" ".join(map(_quoted, command)).replace("$", "$$") + for_instance,
        own="\n".join(f"{key}={value}" for key, value in own.items()),
    )
    write_file(path, unit.encode())
