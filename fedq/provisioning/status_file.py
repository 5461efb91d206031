"""A service's status.json, and what `fedq status` says of it for either role."""

import time
from pathlib import Path
from typing import Any

from fedq.protocol.identity import Roster
from fedq.provisioning.documents import fingerprint
from fedq.provisioning.files import read_document
from fedq.runtime.exports import STATUS_LIFE_S

Status = dict[str, Any]
# Any reconnection drops a few of these.
_ROUTINE = ("repeated", "stale_session")


def read_status(folder: Path) -> Status:
    """With `running` false if the service never ran, has stopped, or has died."""
    path = folder / "status.json"
    if not path.exists():
        return {"running": False}
    status: Status = read_document(path, dict, "a status file")
    status["running"] &= time.time() - status["updated_s"] < STATUS_LIFE_S
    return status


def roster_status(roster: Roster) -> Status:
    return {
        "revision": roster.revision,
        "fingerprint": fingerprint(roster.hash),
        "sites": list(roster.sites),
    }


def roster_line(roster: Status) -> str:
    return f"Roster {roster['revision']}, {len(roster['sites'])} sites: {roster['fingerprint']}"


def link_problems(status: Status) -> list[str]:
    if not status["connected"]:
        return [f"There is no connection to the broker. {status['connection_problem']}"]
    if any(reason.startswith("newer_wire_version") for reason in status["dropped"]):
        return ["Messages in a newer wire version were refused. Upgrade fedq on this machine."]
    return []


def dropped_line(status: Status) -> list[str]:
    counts = {**status.get("dropped", {}), "flood": status.get("overflowed", 0)}
    found = ", ".join(
        f"{reason} {count}" for reason, count in counts.items() if count and reason not in _ROUTINE
    )
    return [f"Messages dropped: {found}"] if found else []
