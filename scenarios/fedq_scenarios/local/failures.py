"""Why a party of a local run failed. Errors never cross the wire, so it leaves them in a file."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from fedq.errors import FedqError
from fedq.provisioning.federation import AGGREGATOR
from fedq.runtime.exports import write_json

BROKER = "broker"
# The exit code of a party that could not even write down why it failed.
CANNOT_WRITE = 28
_NAME = "failure.json"


class Failure(msgspec.Struct, frozen=True):
    cause: str
    remedy: str = ""
    # The site had been able to train, so the others may finish without it.
    in_training: bool = False


def leave_failure(folder: Path, failure: Failure) -> None:
    try:
        write_json(folder / _NAME, failure)
    except OSError:
        os._exit(CANNOT_WRITE)


def read_failure(folder: Path) -> Failure | None:
    path = folder / _NAME
    return msgspec.json.decode(path.read_bytes(), type=Failure) if path.exists() else None


def forget_failure(folder: Path) -> None:
    (folder / _NAME).unlink(missing_ok=True)


def describe_failures(failures: Mapping[str, Failure]) -> list[str]:
    """Each cause and remedy once. Sites come first, as they know the cause."""
    sites = sorted(failures.keys() - {AGGREGATOR, BROKER})
    by_remedy: dict[str, dict[str, list[str]]] = {}
    for name in sites:
        failure = failures[name]
        by_remedy.setdefault(failure.remedy, {}).setdefault(failure.cause, []).append(name)
    said = []
    for remedy, causes in by_remedy.items():
        said += [f"Site{'s' * (len(n) > 1)} {', '.join(n)}: {cause}" for cause, n in causes.items()]
        said += [remedy] if remedy else []
    # If a site could not join, the aggregator has only missed it.
    missed = any(not failures[name].in_training for name in sites)
    for name in (BROKER,) if missed else (BROKER, AGGREGATOR):
        if other := failures.get(name):
            said.append(f"The {name}: {FedqError(other.cause, other.remedy)}")
    return said
