"""What a local run tells each of its processes."""

import msgspec

from fedq.job import Job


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
