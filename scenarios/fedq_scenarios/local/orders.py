"""What a local run tells each of its processes, and what one that fails leaves behind."""

from pathlib import Path

import msgspec

from fedq.job import Job

# The exit code of a party that could not even write down why it failed.
CANNOT_WRITE = 28


class SiteOrder(msgspec.Struct, frozen=True, tag=True):
    name: str
    folder: str
    url: str
    leaving: bool = False


class AggregatorOrder(msgspec.Struct, frozen=True, tag=True):
    name: str
    folder: str
    url: str
    job: Job
    out: str
    earlier_model: str | None
    wait_for_all: bool
    journal: bool


class Failure(msgspec.Struct, frozen=True):
    """Errors never cross the wire, so it goes through a file in the party's folder."""

    cause: str
    remedy: str = ""
    # The site had been able to train, so the others may finish without it.
    in_training: bool = False


def failure_path(folder: Path) -> Path:
    return folder / "failure.json"
