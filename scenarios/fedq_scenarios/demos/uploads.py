"""Masked uploads as the aggregator gets them: out of their packets, and no further."""

from collections import defaultdict

import numpy as np

from fedq.contract import decode
from fedq.protocol import topics
from fedq.protocol.encoding import Grid
from fedq.protocol.identity import Identity, Roster
from fedq.protocol.layout import Layout
from fedq.protocol.link import Header
from fedq.protocol.masks import MaskedSum
from fedq.protocol.messages import Signed, Ticket, stream_name
from fedq.protocol.node import Array
from fedq.protocol.sealing import Sealer


class Uploads:
    def __init__(self, aggregator: Identity, roster: Roster) -> None:
        self._sealers = {name: Sealer(aggregator, key, bytes) for name, key in roster.sites.items()}
        # By stream, site and offset.
        self._chunks: dict[tuple[str, str], dict[int, bytes]] = defaultdict(dict)

    def hear(self, topic: str, payload: bytearray) -> bool:
        """Whether the packet is part of an upload."""
        if not topics.is_uplink(topic):
            return False
        site = topics.party_of(topic)
        raw, chunk = self._sealers[site].unseal(payload)
        header = decode(raw, Header)
        if not header.stream.startswith("upload/"):
            return False
        self._chunks[header.stream, site][header.offset] = bytes(chunk)
        return True

    def add(self, ticket: Signed, grid: Grid, *sites: str) -> MaskedSum:
        total = MaskedSum(grid.frame)
        for site in sites:
            for offset, chunk in self._chunks[stream_name("upload", ticket.id), site].items():
                total.add(offset, memoryview(chunk))
        return total


def grid_of(signed: Signed, layout: Layout) -> Grid:
    ticket = signed.read(Ticket)
    return Grid(layout, 32, ticket.head.ranges if ticket.head else (), len(ticket.offers))


def words_of(content: Array | memoryview, grid: Grid) -> Array:
    return np.frombuffer(content, "<i4", grid.layout.parameters)


def values_of(total: MaskedSum, grid: Grid) -> Array:
    """Read as an update, whether or not its masks have cancelled."""
    sizes = [span.stop - span.start for span in grid.layout.spans]
    values: Array = words_of(total.content, grid) * np.repeat(grid.units, sizes)
    return values
