"""The sets of people that a site's earlier GWAS jobs have used.

Two jobs whose people differ by one subtract to that person's genotypes. So a job takes exactly
an earlier job's people, or differs from them by `MIN_DIFFERENCE`. Nothing lifts this rule.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from fedq.contract import SiteContext, decode
from fedq.gwas.releases import encode_note, recall_note
from fedq.gwas.variants import Mask
from fedq.gwas.wire import Message, array, pack_bits

MIN_DIFFERENCE = 20
_NOTE = "gwas/people"


class _Record(Message, frozen=True):
    # The hashed IDs of everyone so far. Each set has a bit for each, up to its own time.
    everyone: bytes = b""
    sets: tuple[bytes, ...] = ()


class History:
    """`chosen` has an entry for each of `ids`."""

    def __init__(self, context: SiteContext, ids: Sequence[str]) -> None:
        hashes = b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in ids)
        self._context, self._hashes = context, array(hashes, "<u8")
        note = recall_note(context, _NOTE)
        self._record = _Record() if note is None else decode(note, _Record)
        known = array(self._record.everyone, "<u8")
        self._everyone = np.concatenate([known, np.setdiff1d(self._hashes, known)])
        order = np.argsort(self._everyone)
        self._places = order[np.searchsorted(self._everyone, self._hashes, sorter=order)]

    def is_near(self, chosen: Mask) -> bool:
        return any(0 < apart < MIN_DIFFERENCE for apart in self._differences(chosen))

    def next_to_leave(self, chosen: Mask) -> Mask:
        """In an order that never changes, so that a job finds the same people after a restart."""
        return np.asarray(self._hashes == self._hashes[chosen].min())

    def notes(self, chosen: Mask) -> dict[str, bytes]:
        if 0 in self._differences(chosen):
            return {}
        sets = (*self._record.sets, pack_bits(self._members(chosen)))
        return {_NOTE: encode_note(self._context, _Record(self._everyone.tobytes(), sets))}

    def _members(self, chosen: Mask) -> Mask:
        members = np.zeros(self._everyone.size, bool)
        members[self._places[chosen]] = True
        return members

    def _differences(self, chosen: Mask) -> list[int]:
        now = int.from_bytes(pack_bits(self._members(chosen)), "little")
        return [(now ^ int.from_bytes(then, "little")).bit_count() for then in self._record.sets]
