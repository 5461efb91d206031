"""The aggregator's side of a GWAS: gathering the sites' lists, and asking for sums over them."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import polars as pl
from blake3 import blake3
from numpy.typing import NDArray

from fedq.contract import Outcome, Question, Statements, StudyContext, Sum, Unanswered
from fedq.errors import BrokenInvariantError, FedqError, Rejected
from fedq.gwas.filters import SharedSettings
from fedq.gwas.lists import (
    Census,
    KeyList,
    Listing,
    Member,
    Palindromes,
    array,
    decode,
    pack_bits,
    unpack_bits,
)
from fedq.gwas.tally import Tally
from fedq.gwas.variants import ALLELE, ALLELE_BITS, POSITION_BITS, STRANDED, Keys, Mask
from fedq.job import MAX_SUM_SITES

T = TypeVar("T")
Asking = Generator[Question, Outcome, T]

# The question that `Holder.listing` answers. With this payload, keys are to be made from names.
VARIANTS, BY_NAME = "variants", b"by name"
# Sites share a strand if each has this many SNPs that could show otherwise, and almost none do.
STRAND_EVIDENCE, STRAND_TOLERANCE = 20, 0.01


class MissingSitesError(FedqError):
    def __init__(self, outcome: Unanswered, why: str) -> None:
        who = ", ".join(f"{site} ({reason})" for site, reason in sorted(outcome.missing.items()))
        super().__init__(
            f"The study cannot go on without {who}: {why}.",
            "Each site's own log has the details. Bring them back, and run the job again.",
        )
        self.outcome = outcome


@dataclass
class Catalogue:
    """The variants that a study sums, a slot for each."""

    # For `Holder.share`. Put it in the payload of the first sum.
    census: bytes
    tally: Tally
    # `place`, `pair` (an index into `pairs`) and `name`, for each slot.
    labels: pl.DataFrame
    pairs: list[str]
    # What each site gave to `Holder.listing`.
    remarks: Mapping[str, bytes]
    # How many variants have no slot, by reason.
    withheld: dict[str, int]
    # Names that sites put at different positions: `name`, `place` and `sites`.
    clashes: pl.DataFrame
    # The sites that the study went on without, and why.
    missing: dict[str, str] = field(default_factory=dict)
    summed: bool = False

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(self.tally.holders)

    @property
    def census_id(self) -> bytes:
        return blake3(self.census).digest()

    def ask(self, name: str, payload: bytes, size: int) -> Asking[NDArray[np.int64]]:
        """The sum of `size` words over all of `sites`, or `MissingSitesError`."""
        outcome = yield Question(name, payload, self.sites)
        if isinstance(outcome, Unanswered):
            self.summed |= outcome.released
            raise MissingSitesError(outcome, "sums that include them have already been released")
        if not isinstance(outcome, Sum):
            raise BrokenInvariantError("a sum was answered with statements")
        if outcome.values.size != size:
            raise FedqError("The sites' sums have the wrong size.", "Run one version of fedq.")
        self.summed = True
        return outcome.values


def conduct(
    context: StudyContext, settings: SharedSettings, analyse: Callable[[Catalogue], Asking[T]]
) -> Asking[T]:
    """Gathers the lists and runs `analyse`. Until a sum is released, it can lose sites."""
    missing: dict[str, str] = {}
    listings = yield from _gather(context, settings.match == "rsid", missing)
    while True:
        try:
            catalogue = _catalogue(listings, settings, context.job.groups.min_size)
        except Rejected:
            raise FedqError("A site's list of variants is damaged.") from None
        catalogue.missing = missing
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
                try:
                    listings[site] = decode(outcome.by_site[site], Listing)
                except Rejected:
                    raise FedqError(f"{site}'s list of variants cannot be read.") from None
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
    labels, pairs, one_strand = _label(keys, listings, members)
    palindromes: Palindromes = "strand" if one_strand else "frequency"
    if settings.palindromes != "auto":
        palindromes = settings.palindromes
    by_name = next(iter(listings.values())).by_name
    census = Census(by_name, palindromes, KeyList.of(keys), members, b"")

    listed = np.zeros(keys.size, np.uint8)
    for member in members.values():
        listed += unpack_bits(member.held, keys.size)
    clashes = _clashes(labels, listed < len(members), members)
    tally = Tally.of(census, keys)
    enough, changed = tally.count() >= min_size, np.zeros(keys.size, bool)
    for site, listing in listings.items():
        changed |= tally.compare(site, listing.history)[1]
    withheld = {
        "too_few_sites": int(np.count_nonzero(listed < min_size)),
        "strand_unclear": int(np.count_nonzero((listed >= min_size) & ~enough)),
        "released_with_other_sites": int(np.count_nonzero(enough & changed)),
    }
    summed = enough & ~changed
    if not summed.any():
        raise _nothing_to_sum(withheld, min_size)
    census = Census(by_name, palindromes, census.keys, members, pack_bits(summed))
    if not summed.all():
        tally, labels = Tally.of(census, keys, summed), labels.filter(summed)
    remarks = {site: listing.remarks for site, listing in listings.items()}
    return Catalogue(census.encode(), tally, labels, pairs, remarks, withheld, clashes)


def _nothing_to_sum(withheld: Mapping[str, int], min_size: int) -> FedqError:
    if withheld["released_with_other_sites"]:
        return FedqError(
            "An earlier job summed these variants over other sites, or matched them another way. "
            "The difference between the two results would reveal single sites.",
            "Run the job with the earlier job's sites and `match`.",
        )
    counts = ", ".join(f"{count:,} {why}" for why, count in withheld.items() if count)
    return FedqError(
        f"No variant is held by {min_size} sites, so there is nothing to report ({counts}).",
        "Run `fedq gwas check` on each site's data. All need the same genome build and alleles.",
    )


def _union(listings: Mapping[str, Listing]) -> Keys:
    union = np.zeros(0, np.uint64)
    for listing in listings.values():
        keys = listing.keys.keys()
        if not union.size:
            union = keys
        elif not np.array_equal(keys, union):
            at = np.searchsorted(union, keys)
            new = union.take(at, mode="clip") != keys
            union = np.insert(union, at[new], keys[new])
    return union


def _among(union: Keys, keys: Keys) -> Mask:
    if keys.size == union.size:
        return np.ones(union.size, bool)
    found = np.zeros(union.size, bool)
    found[np.searchsorted(union, keys)] = True
    return found


def _label(
    keys: Keys, listings: Mapping[str, Listing], members: Mapping[str, Member]
) -> tuple[pl.DataFrame, list[str], bool]:
    """Labels from the first site that has them, the pairs, and whether all share a strand."""
    pairs = {pair: number for number, pair in enumerate(["", *STRANDED])}
    pair, seen = np.zeros(keys.size, np.uint32), np.zeros(keys.size, bool)
    places, placed = keys >> ALLELE_BITS, not any(each.by_name for each in listings.values())
    places *= placed
    name_parts, name_at = [pl.Series([None], dtype=pl.String)], np.zeros(keys.size, np.uint32)
    one_strand = True
    for site, listing in listings.items():
        held = unpack_bits(members[site].held, keys.size)
        slots = np.flatnonzero(held)
        own, earlier = _pair_numbers(listing, pairs, slots.size), pair[slots]
        telling = (earlier > 0) & (earlier <= len(STRANDED))
        if seen.any():
            evidence = np.count_nonzero(telling)
            against = np.count_nonzero(telling & (own != earlier))
            if evidence < STRAND_EVIDENCE or against > STRAND_TOLERANCE * evidence:
                one_strand = False
        pair[slots] = np.where(earlier == 0, own, earlier)
        seen |= held
        if not placed:
            stated = array(listing.places, "<u8", slots.size)
            places[slots] = np.where(places[slots] == 0, stated, places[slots])
        if (wanted := name_at[slots] == 0).any():
            names = listing.names.take(wanted)
            at = np.arange(len(names)) + sum(map(len, name_parts))
            name_at[slots[wanted]] = at * names.is_not_null().to_numpy()
            name_parts.append(names)
    name = pl.concat(name_parts).gather(name_at)
    return pl.DataFrame({"place": places, "pair": pair, "name": name}), list(pairs), one_strand


def _pair_numbers(listing: Listing, pairs: dict[str, int], size: int) -> NDArray[np.uint32]:
    index, pattern = listing.pair.widen(size), re.compile(f"{ALLELE}/{ALLELE}|")
    if (index >= len(listing.pairs)).any() or not all(map(pattern.fullmatch, listing.pairs)):
        raise Rejected("malformed")
    numbers = [pairs.setdefault(pair, len(pairs)) for pair in listing.pairs]
    return np.array(numbers, np.uint32).take(index.view(np.int64))


def _clashes(labels: pl.DataFrame, partial: Mask, members: Mapping[str, Member]) -> pl.DataFrame:
    """Among the variants that some site lacks, finds names that stand at several places."""
    found = labels.with_row_index("slot").filter(partial).drop_nulls("name")
    found = found.filter(pl.col("name").is_duplicated())
    found = found.filter(pl.col("place").n_unique().over("name") > 1)
    slots, holders, astray = found["slot"].to_numpy(), [], []
    for site, member in members.items():
        held = unpack_bits(member.held, partial.size)
        holders.append(pl.when(pl.Series(held[slots])).then(pl.lit(site)))
        if np.count_nonzero(held[slots]) > max(np.count_nonzero(held) / 2, STRAND_EVIDENCE):
            astray.append(site)
    if astray:
        raise FedqError(
            f"The sites are on different genome builds: {_example(found, holders)}.",
            'Lift every site over to one build, or set task.match = "rsid".',
        )
    return _with_sites(found, holders)


def _with_sites(found: pl.DataFrame, holders: Sequence[pl.Expr]) -> pl.DataFrame:
    sites = pl.concat_str(holders, separator=",", ignore_nulls=True)
    return found.select("name", "place", sites=sites).sort("name", "place")


def _example(found: pl.DataFrame, holders: Sequence[pl.Expr]) -> str:
    clashes = _with_sites(found, holders)
    name = clashes["name"][0]
    places = [
        f"{place >> POSITION_BITS}:{place % 2**POSITION_BITS} at {sites}"
        for _, place, sites in clashes.filter(pl.col("name") == name).head(3).rows()
    ]
    return f"{clashes['name'].n_unique():,} IDs clash, such as {name[:40]!r} ({'; '.join(places)})"
