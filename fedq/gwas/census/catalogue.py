"""The aggregator's side of a GWAS: gathering the sites' lists, and asking for sums over them."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import polars as pl
from blake3 import blake3
from numpy.typing import NDArray

from fedq.contract import (
    RELEASE_AGAIN,
    Outcome,
    Question,
    Statements,
    StudyContext,
    Sum,
    Unanswered,
    decode,
)
from fedq.errors import BrokenInvariantError, FedqError, Rejected
from fedq.gwas.census.labels import Spellings, find_clashes, gather_labels
from fedq.gwas.census.lists import BY_NAME, VARIANTS, Census, KeyList, Listing, Member, Palindromes
from fedq.gwas.census.tally import Tally
from fedq.gwas.faults import in_words
from fedq.gwas.releases import CHANGES
from fedq.gwas.settings import SharedSettings
from fedq.gwas.variants import Keys, Mask
from fedq.gwas.wire import pack_bits, unpack_bits
from fedq.job import MAX_SUM_SITES

T = TypeVar("T")
Asking = Generator[Question, Outcome, T]


class MissingSitesError(FedqError):
    def __init__(self, outcome: Unanswered, why: str) -> None:
        who = ", ".join(f"{site} ({reason})" for site, reason in sorted(outcome.missing.items()))
        super().__init__(
            f"The study cannot go on without {who}: {why}.",
            "Each site's own log has the details. Bring them back, and run the job again.",
        )
        self.outcome = outcome


@contextmanager
def reading_lists(site: str = "A site") -> Iterator[None]:
    try:
        yield
    except Rejected:
        raise FedqError(f"{site}'s list of variants is damaged.") from None


@dataclass
class Catalogue:
    """The variants that a study sums, a slot for each."""

    # For `Holder.share`. Put it in the payload of the first sum.
    census: bytes
    tally: Tally
    # `place` (chromosome above position), and what `spellings` needs, for each slot.
    labels: pl.DataFrame
    spellings: Spellings
    # What each site gave to `Holder.listing`.
    remarks: Mapping[str, bytes]
    # How many variants have no slot, by reason.
    withheld: dict[str, int]
    # Names that sites put at different positions: `name`, `place` and `sites`.
    clashes: pl.DataFrame
    # The sites that the study went on without, and why.
    missing: dict[str, str] = field(default_factory=dict)
    # What the study could re-form from. Emptied once a sum is released, when it no longer can.
    listings: dict[str, Listing] = field(default_factory=dict, repr=False)

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(self.tally.holders)

    @property
    def summed(self) -> bool:
        return not self.listings

    @property
    def census_id(self) -> bytes:
        return blake3(self.census).digest()

    def ask(self, name: str, payload: bytes, size: int) -> Asking[NDArray[np.int64]]:
        """The sum of `size` words over all of `sites`, or `MissingSitesError`."""
        outcome = yield Question(name, payload, self.sites)
        if isinstance(outcome, Unanswered):
            if held := {s: CHANGES[why] for s, why in outcome.missing.items() if why in CHANGES}:
                raise _would_subtract(held)
            if outcome.released:
                self.listings.clear()
            raise MissingSitesError(outcome, "sums that include them have already been released")
        if not isinstance(outcome, Sum):
            raise BrokenInvariantError("a sum was answered with statements")
        if outcome.values.size != size:
            raise FedqError("The sites' sums have the wrong size.", "Run one version of fedq.")
        self.listings.clear()
        return outcome.values


def conduct(
    context: StudyContext, settings: SharedSettings, analyse: Callable[[Catalogue], Asking[T]]
) -> Asking[T]:
    """Gathers the lists and runs `analyse`. Until a sum is released, it can lose sites."""
    missing: dict[str, str] = {}
    listings = yield from _gather(context, settings.match == "rsid", missing)
    while True:
        with reading_lists():
            catalogue = _catalogue(listings, settings, context.job.groups.min_size)
        catalogue.missing, catalogue.listings = missing, listings
        try:
            return (yield from analyse(catalogue))
        except MissingSitesError as error:
            if catalogue.summed:
                raise
            rest = _without(context, tuple(listings), error.outcome, missing)
            listings = {site: listings[site] for site in rest}


def _without(
    context: StudyContext, sites: Sequence[str], outcome: Unanswered, missing: dict[str, str]
) -> tuple[str, ...]:
    missing.update(outcome.missing)
    rest = tuple(site for site in sites if site not in missing)
    if len(rest) < context.job.groups.min_size or not outcome.missing:
        raise MissingSitesError(outcome, "fewer sites than groups.min_size are left") from None
    return rest


def _gather(
    context: StudyContext, by_name: bool, missing: dict[str, str]
) -> Asking[dict[str, Listing]]:
    sites: tuple[str, ...] | None = None
    while True:
        outcome = yield Question(VARIANTS, BY_NAME * by_name, sites, summed=False)
        if isinstance(outcome, Statements):
            sites, listings = tuple(sorted(outcome.by_site)), {}
            if len(sites) > MAX_SUM_SITES:
                raise FedqError(f"A GWAS takes at most {MAX_SUM_SITES} sites, not {len(sites)}.")
            context.job.require_sites(len(sites))
            for site in sites:
                with reading_lists(site):
                    listings[site] = decode(outcome.by_site[site], Listing)
            if len({listing.by_name for listing in listings.values()}) == 1:
                return listings
            if by_name:
                raise FedqError("A site did not list its variants by rsID, as it was asked to.")
            by_name = True  # A site has no positions.
        elif isinstance(outcome, Unanswered):
            sites = _without(context, sites or sorted(context.profiles), outcome, missing)


def _catalogue(
    listings: Mapping[str, Listing], settings: SharedSettings, min_size: int
) -> Catalogue:
    keys = _union(listings)
    members = {
        site: Member(pack_bits(_among(keys, listing.keys.keys())), listing.marks, listing.signature)
        for site, listing in listings.items()
    }
    labels, spellings, one_strand = gather_labels(keys, listings, members)
    palindromes: Palindromes = "strand" if one_strand else "frequency"
    if settings.palindromes != "auto":
        palindromes = settings.palindromes
    by_name = next(iter(listings.values())).by_name
    census = Census(by_name, palindromes, KeyList.of(keys), members, b"")

    listed = np.zeros(keys.size, np.uint8)
    for member in members.values():
        listed += unpack_bits(member.held, keys.size)
    clashes = find_clashes(labels, spellings, listed < len(members), members)
    tally = Tally.of(census, keys)
    enough, changed = tally.count() >= min_size, np.zeros(keys.size, bool)
    bound = []
    for site, listing in listings.items():
        if (own := tally.compare(site, listing.history)[1] & enough).any():
            changed |= own
            bound.append(site)
    withheld = {
        "too_few_sites": int(np.count_nonzero(listed < min_size)),
        "strand_unclear": int(np.count_nonzero((listed >= min_size) & ~enough)),
        "released_with_other_sites": int(np.count_nonzero(changed)),
    }
    summed = enough & ~changed
    # A few variants that happen to have kept their holders would pass for a whole result.
    if np.count_nonzero(changed) > np.count_nonzero(summed):
        raise _would_subtract(dict.fromkeys(bound, "other sites, or another `match`"))
    if not summed.any():
        raise FedqError(
            f"No variant is held by {min_size} sites, so there is nothing to report "
            f"({in_words(withheld)}).",
            "Run `fedq gwas check` on each site's data. "
            "All need the same genome build and alleles.",
        )
    census = Census(by_name, palindromes, census.keys, members, pack_bits(summed))
    if not summed.all():
        tally, labels = Tally.of(census, keys, summed), labels.filter(summed)
    remarks = {site: listing.remarks for site, listing in listings.items()}
    return Catalogue(census.encode(), tally, labels, spellings, remarks, withheld, clashes)


def _would_subtract(changes: Mapping[str, str]) -> FedqError:
    """`changes` says, for each site, what its earlier release was made with."""
    return FedqError(
        f"An earlier job summed these variants with {' or '.join(sorted({*changes.values()}))}, "
        f"at {', '.join(sorted(changes))}. The difference between the two results could reveal "
        "one site's statistics, or one person's genotypes.",
        RELEASE_AGAIN,
    )


def _union(listings: Mapping[str, Listing]) -> Keys:
    union = np.zeros(0, np.uint64)
    for listing in listings.values():
        merged, repeated = _merge(union, listing.keys.keys())
        union = merged[~repeated]
    return union


def _among(union: Keys, keys: Keys) -> Mask:
    _, repeated = _merge(union, keys)
    return np.roll(repeated, -1)[~repeated]


def _merge(these: Keys, those: Keys) -> tuple[Keys, Mask]:
    """Both in order, and which equal the one before. A stable sort merges two runs in one pass."""
    merged = np.concatenate((these, those))
    merged.sort(kind="stable")
    repeated = np.zeros(merged.size, bool)
    np.equal(merged[1:], merged[:-1], out=repeated[1:])
    return merged, repeated
