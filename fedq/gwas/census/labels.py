"""What the aggregator learns by laying the sites' lists side by side: names, strands, builds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedq.errors import FedqError, Rejected
from fedq.gwas.census.lists import Listing, Member
from fedq.gwas.variants import ALLELE, ALLELE_BITS, POSITION_BITS, STRANDED, Keys, Mask
from fedq.gwas.wire import array, unpack_bits

# Sites share a strand if each has this many SNPs that could show otherwise, and almost none do.
STRAND_EVIDENCE, STRAND_TOLERANCE = 20, 0.01
# Builds differ if over half of a site's IDs clash, and over this many.
BUILD_EVIDENCE = 20

Indices = NDArray[np.uint32]


@dataclass(frozen=True)
class Spellings:
    """What a table of labels points into. It has `place`, `pair`, `stem` and `number`."""

    pairs: list[str]
    # A name is a stem, then the number unless that is 0. The first stem is null.
    stems: pl.Series

    def names(self, labels: pl.DataFrame) -> pl.Series:
        digits = pl.when(pl.col("number") > 0).then(pl.col("number").cast(pl.String))
        stem = pl.lit(self.stems.gather(labels["stem"]))
        return labels.select(name=stem + digits.otherwise(pl.lit(""))).to_series()


def gather_labels(
    keys: Keys, listings: Mapping[str, Listing], members: Mapping[str, Member]
) -> tuple[pl.DataFrame, Spellings, bool]:
    """Each variant's labels, from the first site that has them; and whether all share a strand."""
    pairs = {pair: number for number, pair in enumerate(["", *STRANDED])}
    pair, stem, number = (np.zeros(keys.size, np.uint32) for _ in range(3))
    by_name = any(listing.by_name for listing in listings.values())
    place = np.zeros_like(keys) if by_name else keys >> np.uint64(ALLELE_BITS)
    stems, agreements = pl.Series([None], dtype=pl.String), []
    for site, listing in listings.items():
        held = unpack_bits(members[site].held, keys.size)
        earlier = pair[held]
        own = _pair_numbers(listing, pairs, earlier.size)
        agreements.append(_same_strand(own, earlier))
        pair[held & (pair == 0)] = own[earlier == 0]
        if by_name:
            stated = array(listing.places, "<u8", own.size)
            place[held] = np.where(place[held] == 0, stated, place[held])
        if (wanted := held & (stem == 0)).any():
            numbers, texts = listing.names.take(wanted[held])
            found, named = np.full(numbers.size, len(stems), np.uint32), texts != ""
            found[numbers == 0] = (len(stems) + named.cum_sum().to_numpy()) * named.to_numpy()
            stem[wanted], number[wanted] = found, numbers
            stems = pl.concat((stems, pl.Series([listing.names.prefix]), texts.filter(named)))
    labels = pl.DataFrame({"place": place, "pair": pair, "stem": stem, "number": number})
    return labels, Spellings(list(pairs), stems), all(agreements[1:])


def _pair_numbers(listing: Listing, pairs: dict[str, int], size: int) -> Indices:
    index, pattern = listing.pair.widen(size), re.compile(f"{ALLELE}/{ALLELE}|")
    if (index >= len(listing.pairs)).any() or not all(map(pattern.fullmatch, listing.pairs)):
        raise Rejected("malformed")
    numbers = [pairs.setdefault(pair, len(pairs)) for pair in listing.pairs]
    return np.array(numbers, np.uint32).take(index.view(np.int64))


def _same_strand(own: Indices, earlier: Indices) -> bool:
    telling = (earlier > 0) & (earlier <= len(STRANDED))
    evidence, against = np.count_nonzero(telling), np.count_nonzero(telling & (own != earlier))
    return bool(evidence >= STRAND_EVIDENCE and against <= STRAND_TOLERANCE * evidence)


def find_clashes(
    labels: pl.DataFrame, spellings: Spellings, partial: Mask, members: Mapping[str, Member]
) -> pl.DataFrame:
    """Among the variants that some site lacks, the names that stand at several places."""
    slots = np.flatnonzero(partial)
    stem, number = (labels[name].to_numpy()[slots] for name in ("stem", "number"))
    tags = spellings.stems.hash().to_numpy()[stem] + number
    ordered = np.sort(tags[stem > 0])
    repeated = pl.Series(ordered[1:][ordered[1:] == ordered[:-1]]).implode()
    slots = slots[pl.Series(tags).is_in(repeated).to_numpy()]
    found: pl.DataFrame = labels[slots]
    found = found.with_columns(spellings.names(found), slot=slots)
    found = found.filter(pl.col("place").n_unique().over("name") > 1)
    slots, holders, builds_differ = found["slot"].to_numpy(), [], False
    for site, member in members.items():
        held = unpack_bits(member.held, partial.size)
        holders.append(pl.when(pl.Series(held[slots])).then(pl.lit(site)))
        if np.count_nonzero(held[slots]) > max(np.count_nonzero(held) / 2, BUILD_EVIDENCE):
            builds_differ = True
    sites = pl.concat_str(holders, separator=",", ignore_nulls=True)
    clashes = found.select("name", "place", sites=sites)
    if builds_differ:
        raise FedqError(
            f"The sites are on different genome builds: {_example(clashes)}.",
            'Lift every site over to one build, or set task.match = "rsid".',
        )
    return clashes.sort("name", "place")


def _example(clashes: pl.DataFrame) -> str:
    name = clashes["name"][0]
    places = [
        f"{place >> POSITION_BITS}:{place % 2**POSITION_BITS} at {sites}"
        for _, place, sites in clashes.filter(name=name).head(3).rows()
    ]
    return f"{clashes['name'].n_unique():,} IDs clash, such as {name[:40]!r} ({'; '.join(places)})"
