"""systemd units, filled in with this machine's paths."""

import json
import pwd
import sys
from collections.abc import Sequence
from pathlib import Path
from string import Template

from fedq.provisioning.files import write_file

FEDQ = (sys.executable, "-P", "-m", "fedq")


def owner_of(folder: Path) -> str:
    uid = folder.stat().st_uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # As in a container that runs under a bare number.
        return str(uid)


def _quoted(word: object) -> str:
    return json.dumps(str(word), ensure_ascii=False).replace("%", "%%")


def write_unit(
    path: Path, description: str, command: Sequence[object], writable: Path, *more: str
) -> None:
    """The service runs as the owner of `writable`, the only folder that it may change.

    In `command`, {job} stands for the instance of a template unit.
    """
    template = Template(Path(__file__).with_name("unit.service").read_text())
    unit = template.substitute(
        description=description,
        user=owner_of(writable),
        command=" ".join(map(_quoted, command)).replace("$", "$$").replace("{job}", "%i"),
        folder=str(writable).replace("%", "%%"),
        writable=_quoted(writable),
        more="\n".join(more),
    )
    write_file(path, unit.encode())
