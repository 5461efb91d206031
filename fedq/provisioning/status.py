"""What both roles' `fedq status` share: reading a service's status.json, and wording it."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from fedq.contract import Charge
from fedq.privacy.accountant import epsilon
from fedq.provisioning.files import read_document
from fedq.runtime.exports import STATUS_EVERY_S

Report = dict[str, Any]
_NAMED = 8
# Any reconnection drops a few of these.
_ROUTINE = ("repeated", "stale_session")


def read_status(folder: Path) -> Report:
    """With `running` false if the service never ran, has stopped, or has died."""
    path = folder / "status.json"
    if not path.exists():
        return {"running": False}
    status: Report = read_document(path, dict, "a status file")
    status["running"] &= time.time() - status["updated_s"] < 10 * STATUS_EVERY_S
    return status


def spent(charges: Sequence[Any], delta: float) -> float:
    return epsilon(msgspec.convert(charges, list[Charge]), delta)


def link_problems(status: Report) -> list[str]:
    if not status["connected"]:
        return [f"There is no connection to the broker. {status['connection_problem']}"]
    if any(reason.startswith("newer_wire_version") for reason in status["dropped"]):
        return ["Messages in a newer wire version were refused. Upgrade fedq on this machine."]
    return []


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def dropped_line(status: Report) -> list[str]:
    counts = {**status.get("dropped", {}), "flood": status.get("overflowed", 0)}
    found = ", ".join(
        f"{reason} {count}" for reason, count in counts.items() if count and reason not in _ROUTINE
    )
    return [f"Messages dropped: {found}"] if found else []
