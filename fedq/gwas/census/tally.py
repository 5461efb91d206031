"""Who holds each variant of a census. Every site and the aggregator work this out alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedq.contract import decode
from fedq.errors import Rejected
from fedq.gwas.census.lists import HELD, PALINDROMIC, UNCLEAR, Census, Member, Palindromes
from fedq.gwas.variants import Keys, Mask, Rows
from fedq.gwas.wire import pack_bits, unpack_bits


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
        raw = self.holders.get(site, {}).get(mark)
        return np.zeros(self.size, bool) if raw is None else unpack_bits(raw, self.size)

    def count(self, mark: str = HELD) -> NDArray[np.uint8]:
        """How many holders each variant has; or how many of them put `mark` on it."""
        total = np.zeros(self.size, np.uint8)
        for site in self.holders:
            total += self.holds(site, mark).view(np.uint8)
        return total

    def compare(self, site: str, history: Sequence[memoryview]) -> tuple[Mask, Mask]:
        """Of the variants that `site` holds: those that it has not released under the censuses
        in `history`, and those that it last released beside other holders."""
        held = self.holds(site)
        new, changed = held.copy(), np.zeros(self.size, bool)
        for census in (decode(raw, Census) for raw in reversed(history)):
            if census.by_name != self.by_name:
                # Its variants cannot be told under the other kind of key.
                return new, (changed | new) & held
            keys = census.keys.keys()
            earlier = Tally.of(census, keys, unpack_bits(census.summed, keys.size))
            now, then = _common(self.keys, earlier.keys, earlier.holds(site))
            now, then = now[new[now]], then[new[now]]
            new[now] = False
            if earlier.palindromes != self.palindromes:
                changed[now] |= self.holds(site, PALINDROMIC)[now]
            # A mark that only one job has is a column that only one job sums.
            for mark in self.holders[site].keys() & earlier.holders.get(site, {}).keys():
                for other in self.holders.keys() | earlier.holders.keys():
                    changed[now] |= self.holds(other, mark)[now] != earlier.holds(other, mark)[then]
        return new, changed & held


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
        if own.all():
            return listed
        bits = np.zeros(size, bool)
        bits[listed] = own
        return bits

    held = listed
    if palindromes != "strand":
        held = listed & ~spread(UNCLEAR if palindromes == "frequency" else PALINDROMIC)
    yield HELD, held
    yield from ((mark, spread(mark) & held) for mark in member.marks if mark != UNCLEAR)


def _common(these: Keys, those: Keys, chosen: Mask) -> tuple[Rows, Rows]:
    """Where the `chosen` of `those` that are also in `these` stand in each."""
    at = np.searchsorted(these, those)
    inside = np.flatnonzero(chosen & (at < these.size))
    found = inside[these[at[inside]] == those[inside]]
    return at[found], found
