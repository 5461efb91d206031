"""Who holds each variant of a census. Every site and the aggregator work this out alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedq.errors import Rejected
from fedq.gwas.lists import (
    HELD,
    PALINDROMIC,
    UNCLEAR,
    Census,
    KeyList,
    Member,
    Palindromes,
    Release,
    pack_bits,
    unpack_bits,
)
from fedq.gwas.variants import Keys, Mask, Rows


@dataclass(frozen=True)
class Tally:
    by_name: bool
    palindromes: Palindromes
    keys: Keys
    # By site and mark, a bit for each key. A site that does not hold a variant has no mark on it.
    holders: dict[str, dict[str, bytes]]

    @classmethod
    def of(cls, census: Census, keys: Keys, chosen: Mask | None = None) -> "Tally":
        """Over the `chosen` of the census's `keys`; by default, all."""
        kept = None if chosen is None or chosen.all() else chosen
        holders = {
            site: {
                mark: pack_bits(bits if kept is None else bits[kept])
                for mark, bits in _marks(member, keys.size, census.palindromes)
            }
            for site, member in census.members.items()
        }
        keys = keys if kept is None else keys[kept]
        return cls(census.by_name, census.palindromes, keys, holders)

    @property
    def size(self) -> int:
        return self.keys.size

    def holds(self, site: str, mark: str = HELD) -> Mask:
        return _bits(self.holders, site, mark, self.size)

    def count(self, mark: str = HELD) -> NDArray[np.uint8]:
        """How many holders each variant has; or how many of them put `mark` on it."""
        total = np.zeros(self.size, np.uint8)
        for site in self.holders:
            total += self.holds(site, mark).view(np.uint8)
        return total

    def release(self, chosen: Mask) -> Release:
        holders = {
            site: {mark: pack_bits(self.holds(site, mark)[chosen]) for mark in marks}
            for site, marks in self.holders.items()
        }
        return Release(self.by_name, self.palindromes, KeyList.of(self.keys[chosen]), holders)

    def compare(self, history: Sequence[Release]) -> tuple[Mask, Mask]:
        """The variants that were released before, and those of them whose holders have changed."""
        known, changed = np.zeros(self.size, bool), np.zeros(self.size, bool)
        marks = {mark for each in self.holders.values() for mark in each}
        for release in history:
            if release.by_name != self.by_name:
                # Its variants cannot be told under the other kind of key.
                return np.ones_like(known), np.ones_like(changed)
            earlier = release.keys.keys()
            now, then = _common(self.keys, earlier)
            known[now] = True
            if release.palindromes != self.palindromes:
                changed[now] |= self.count(PALINDROMIC)[now] > 0
            shared = marks & {mark for each in release.holders.values() for mark in each}
            for site in self.holders.keys() | release.holders.keys():
                for mark in shared | {HELD}:
                    before = _bits(release.holders, site, mark, earlier.size)
                    changed[now] |= self.holds(site, mark)[now] != before[then]
        return known, changed


def _marks(member: Member, size: int, palindromes: Palindromes) -> Iterator[tuple[str, Mask]]:
    """A member's marks, moved from its own list to the census's."""
    if HELD in member.marks or not {PALINDROMIC, UNCLEAR} <= member.marks.keys():
        raise Rejected("malformed")
    listed = unpack_bits(member.held, size)
    length = int(np.count_nonzero(listed))

    def spread(mark: str) -> Mask:
        own = unpack_bits(member.marks[mark], length)
        if length == size:
            return own
        bits = np.zeros(size, bool)
        bits[listed] = own
        return bits

    held = listed
    if palindromes != "strand":
        held = listed & ~spread(UNCLEAR if palindromes == "frequency" else PALINDROMIC)
    yield HELD, held
    yield from ((mark, spread(mark) & held) for mark in member.marks if mark != UNCLEAR)


def _bits(holders: dict[str, dict[str, bytes]], site: str, mark: str, size: int) -> Mask:
    raw = holders.get(site, {}).get(mark)
    return np.zeros(size, bool) if raw is None else unpack_bits(raw, size)


def _common(these: Keys, those: Keys) -> tuple[Rows, Rows]:
    """Where the keys that are in both stand in each."""
    at = np.searchsorted(these, those)
    inside = np.flatnonzero(at < these.size)
    found = inside[these[at[inside]] == those[inside]]
    return at[found], found
