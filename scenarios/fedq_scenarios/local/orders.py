"""What a local run tells each of its processes."""

import msgspec

from fedq.job import Job


class _Order(msgspec.Struct, frozen=True, tag=True):
    name: str
    folder: str
    url: str
    job: Job


class SiteOrder(_Order, frozen=True):
    leaving: bool


class AggregatorOrder(_Order, frozen=True):
    out: str
    earlier_model: str | None
    wait_for_all: bool
    journal: bool


Order = SiteOrder | AggregatorOrder


def read_order(encoded: str) -> Order:
    order: Order = msgspec.json.decode(encoded, type=Order)
    return order
