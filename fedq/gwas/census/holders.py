"""A site's side of the disclosure rules. Nothing here trusts the aggregator.

1. The site signs its list of variants (`Holder.listing`).
2. It is sent the census, checks every member's signature, and counts each variant's holders for
   itself (`Holder.share`). It refuses a census that sums a variant with too few.
3. Its contributions name the census and its members, so all members counted from the same lists.
4. With its first release it records each variant's holders, for good. It never again contributes
   that variant, for that trait and data set, beside any other set of holders.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from fedq.contract import Contribution, SiteContext, Statement, decode
from fedq.errors import Rejected
from fedq.gwas.census.lists import (
    FREQUENCY,
    PALINDROMIC,
    UNCLEAR,
    Census,
    KeyList,
    Listing,
    Names,
    Narrow,
    signed_part,
)
from fedq.gwas.census.tally import Tally
from fedq.gwas.releases import HOLDERS, binding_note, encode_note, recall_note
from fedq.gwas.variants import Floats, Mask, Rows, Variants
from fedq.gwas.wire import pack_bits, unpack_bits

# Above this minor allele frequency, it does not tell which strand an A/T or C/G SNP is on.
CLEAR_MAF = 0.4
# One allele this rare at one site, and the other at another, contradicts a shared strand.
RARE = 0.2
# A variant's votes are three counts of sites, in the low bits of one word.
VOTE_BITS = 7
VOTES_BITS = 3 * VOTE_BITS


@dataclass(frozen=True)
class Share:
    """A site's part in a checked census. The arrays have an entry for each slot of `tally`."""

    census: memoryview
    census_id: bytes
    tally: Tally
    # The row in the table that was given to `identify`, or -1 where this site is no holder.
    rows: Rows
    # Whether to turn that row round: β to -β, a dosage g to 2 - g.
    flipped: Mask
    # To be summed once, in the low `VOTES_BITS` of a word, for `write_results`.
    votes: NDArray[np.int32]


class Holder:
    """`variants` are those that passed the site's filters. `frequency` (of each one's effect
    allele as its row names it; NaN if unknown) and each of `marks` has an entry for each.

    A mark is a signed claim, such as "has a sample size": count it with `Share.tally.count`.
    `trait` names what the records of past releases are kept under.
    """

    def __init__(
        self,
        context: SiteContext,
        trait: str,
        variants: Variants,
        frequency: Floats,
        marks: Mapping[str, Mask] | None = None,
    ) -> None:
        self._context, self._note = context, f"gwas/holders/{trait}"
        self._rows, self._flipped = variants.rows, variants.flipped
        self._palindromes = np.flatnonzero(palindromic := variants.palindromic)
        stated = frequency[self._palindromes]
        self._counted_frequency = np.where(variants.flipped[self._palindromes], 1 - stated, stated)
        unclear = palindromic.copy()
        unclear[self._palindromes] = ~((stated <= CLEAR_MAF) | (stated >= 1 - CLEAR_MAF))
        standard = {FREQUENCY: ~np.isnan(frequency), PALINDROMIC: palindromic, UNCLEAR: unclear}
        packed = {name: pack_bits(bits) for name, bits in {**(marks or {}), **standard}.items()}
        self._signed = signed_part(variants.by_name, variants.keys, packed)
        self._listing = Listing(
            variants.by_name,
            KeyList.of(variants.keys),
            packed,
            context.notary.sign(self._signed),
            variants.pairs_in_use(),
            Narrow.of(variants.pair, "u1"),
            Names.of(variants.all_names, variants.rows),
            variants.places.astype("<u8").data.cast("B"),
        )

    def listing(self, remarks: bytes = b"") -> Statement:
        """The answer to the question `variants`. The study reads `remarks` in the clear."""
        listing = msgspec.structs.replace(self._listing, history=self._history(), remarks=remarks)
        return Statement(listing.encode())

    def share(self, census: bytes | memoryview) -> Share:
        """Checks `Catalogue.census`."""
        tally, slots, own = self._verify(decode(census, Census))
        min_size = self._context.job.groups.min_size
        if len(tally.holders) < min_size or (tally.count() < min_size).any():
            raise Rejected("too_few_holders")
        rows, flipped = np.full(tally.size, -1), np.zeros(tally.size, bool)
        votes, held = np.zeros(tally.size, np.int32), tally.holds(self._context.name)
        rows[slots] = self._rows[own]
        flipped[slots], votes[slots] = (each[own] for each in self._line_up(tally))
        # A site lists some palindromes that it does not hold, since they cannot be lined up.
        unclear = np.flatnonzero(slots & ~held)
        rows[unclear], flipped[unclear], votes[unclear] = -1, False, 0
        # The votes for the rare letter are a frequency column too.
        votes[tally.count(FREQUENCY) < min_size] &= 1
        return Share(memoryview(census), blake3(census).digest(), tally, rows, flipped, votes)

    def contribution(
        self,
        share: Share,
        values: NDArray[np.int64],
        terms: bytes = b"",
        notes: Mapping[str, bytes] | None = None,
    ) -> Contribution:
        """`terms` is whatever else the members must agree on, such as scales or coefficients.

        Contiguous `values` are not copied, so they may be filled in afterwards.
        """
        tally, history, notes = share.tally, self._history(), dict(notes or {})
        if share.census_id not in (blake3(census).digest() for census in history):
            new, changed = tally.compare(self._context.name, history)
            if changed.any():
                raise Rejected(HOLDERS)
            if new.any():
                earlier = history or _censuses(recall_note(self._context, self._note))
                notes[self._note] = encode_note(self._context, [*earlier, share.census])
        context = blake3(share.census_id + terms).digest()
        return Contribution(values.ravel(), context, frozenset(tally.holders), notes=notes)

    def _verify(self, census: Census) -> tuple[Tally, Mask, Mask]:
        """With the slots that this site listed, and those of its variants that have a slot."""
        if self._context.name not in census.members:
            raise Rejected("not_in_census")
        keys = census.keys.keys()
        for site, member in census.members.items():
            listed = unpack_bits(member.held, keys.size)
            signed = signed_part(census.by_name, keys[listed], member.marks)
            self._context.notary.verify(site, signed, member.signature)
            if site == self._context.name and signed != self._signed:
                raise Rejected("data_changed")
        summed = unpack_bits(census.summed, keys.size)
        own = unpack_bits(census.members[self._context.name].held, keys.size)
        return Tally.of(census, keys, summed), own[summed], summed[own]

    def _line_up(self, tally: Tally) -> tuple[Mask, NDArray[np.int32]]:
        """Flips, and votes: for the other allele as the effect allele, and for the rare letter."""
        flipped, frequency = self._flipped.copy(), self._counted_frequency
        if tally.palindromes == "frequency":
            first_is_rare, second_is_rare = frequency > 0.5, frequency < 0.5
            flipped[self._palindromes] ^= first_is_rare
        else:
            first_is_rare, second_is_rare = frequency >= 1 - RARE, frequency <= RARE
        votes = flipped.astype(np.int32)
        votes[self._palindromes] += first_is_rare << VOTE_BITS | second_is_rare << 2 * VOTE_BITS
        return flipped, votes

    def _history(self) -> tuple[memoryview, ...]:
        return _censuses(binding_note(self._context, self._note))


def _censuses(note: memoryview | None) -> tuple[memoryview, ...]:
    return () if note is None else decode(note, tuple[memoryview, ...])
