"""results.tsv, in the GWAS-SSF columns, and what summary.json says about it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import polars as pl
import structlog
from numpy.typing import NDArray

from fedq.gwas.census.catalogue import Catalogue
from fedq.gwas.census.holders import VOTE_BITS
from fedq.gwas.faults import as_text
from fedq.gwas.significance import GENOME_WIDE, MEDIAN_CHI2, p_values
from fedq.gwas.variants import POSITION_BITS, Mask, Rows, blocks

# Some of a catalogue's slots: index any per-slot array with it.
Slots = slice | Rows

COLUMNS = (
    *("chromosome", "base_pair_location", "effect_allele", "other_allele", "beta"),
    *("standard_error", "effect_allele_frequency", "p_value", "neg_log_10_p_value", "rsid"),
    *("n", "n_sites"),
)

log = structlog.get_logger()


def write_results(
    folder: Path,
    catalogue: Catalogue,
    votes: NDArray[np.int64],
    estimate: Callable[[Slots], pl.DataFrame],
    warnings: Sequence[str] = (),
) -> dict[str, Any]:
    """Writes results.tsv, and returns the entries for summary.json.

    `votes` is the sum of the sites' `Share.votes`; bits above those are ignored. `estimate` gives
    a block's `beta`, `standard_error`, `effect_allele_frequency`, `neg_log_10_p_value` and `n`,
    for the counted allele, with NaN or null for what is unknown. Further columns follow the
    standard ones. Those whose names end in `beta` are turned to the effect allele too.
    """
    scores: list[pl.Series] = []
    draft = folder / "results.tsv.part"
    # One block is turned into text while the next is worked out.
    with draft.open("wb") as file, ThreadPoolExecutor(1) as writer:
        written: Future[object] = writer.submit(lambda: None)
        for table in _tables(catalogue, votes, estimate):
            written.result()
            write = partial(table.write_csv, file, separator="\t", null_value="NA")
            written = writer.submit(write, include_header=not scores)
            scores.append(table["neg_log_10_p_value"])
        written.result()
    draft.replace(folder / "results.tsv")
    return _summary(catalogue, pl.concat(scores), [*warnings, *_warn(folder, catalogue)])


def _tables(
    catalogue: Catalogue, votes: NDArray[np.int64], estimate: Callable[[Slots], pl.DataFrame]
) -> Iterator[pl.DataFrame]:
    holders = catalogue.tally.count()
    alleles = pl.Series(catalogue.spellings.pairs).str.split_exact("/", 1).struct.unnest()
    letters = pl.concat(alleles.get_columns())
    for block in _by_position(catalogue):
        labels = catalogue.labels[block]
        turned, relettered, doubtful = _settle(catalogue, votes[block], holders[block])
        pair, second = labels["pair"].to_numpy(), turned == relettered
        table = _turn(estimate(block).fill_nan(None), turned)
        table = table.with_columns(
            *_position(labels["place"]),
            effect_allele=letters.gather(pair + second * alleles.height),
            other_allele=letters.gather(pair + ~second * alleles.height),
            p_value=p_values(table["neg_log_10_p_value"]),
            rsid=as_text(catalogue.spellings.names(labels)),
            n_sites=holders[block],
        ).select(*COLUMNS, pl.exclude(COLUMNS))
        yield table.filter(~doubtful) if doubtful.any() else table


def _by_position(catalogue: Catalogue) -> Iterator[Slots]:
    if not catalogue.tally.by_name:
        return blocks(catalogue.tally.size)
    # Unknown places, which are 0, wrap round to come last.
    order = np.argsort(catalogue.labels["place"].to_numpy() - np.uint64(1), kind="stable")
    return (order[block] for block in blocks(order.size))


def _settle(
    catalogue: Catalogue, votes: NDArray[np.int64], holders: NDArray[np.uint8]
) -> tuple[Mask, Mask, Mask]:
    """Where most holders' effect allele is not the counted one; where the counted allele is its
    pair's first letter; and where frequencies contradict the strand."""
    for_other, first_rare, second_rare = (
        (votes >> place * VOTE_BITS & 2**VOTE_BITS - 1).astype(np.uint8) for place in range(3)
    )
    turned, nowhere = 2 * for_other > holders, np.zeros(votes.size, bool)
    if catalogue.tally.palindromes == "frequency":
        return turned, (first_rare > 0) & (first_rare >= second_rare), nowhere
    return turned, nowhere, (first_rare > 0) & (second_rare > 0)


def _turn(table: pl.DataFrame, turned: Mask) -> pl.DataFrame:
    sign = pl.Series(1.0 - 2.0 * turned)
    return table.with_columns(
        pl.col("^.*beta$") * sign + 0.0,  # Adding zero turns -0.0 into 0.0.
        pl.col("effect_allele_frequency") * sign + pl.Series(turned).cast(pl.Float64),
    )


def _position(places: pl.Series) -> tuple[pl.Series, pl.Series]:
    places = places.replace(0, None) if places.min() == 0 else places
    return (
        (places // 2**POSITION_BITS).alias("chromosome"),
        (places % 2**POSITION_BITS).alias("base_pair_location"),
    )


def _warn(folder: Path, catalogue: Catalogue) -> Iterator[str]:
    for site, why in sorted(catalogue.missing.items()):
        yield f"The results leave out {site} ({why})."
    if (clashes := catalogue.clashes).height:
        listed = (as_text(clashes["name"]).alias("rsid"), *_position(clashes["place"]), "sites")
        clashes.select(listed).write_csv(folder / "position_clashes.tsv", separator="\t")
        yield (
            f"Sites give different positions for {clashes['name'].n_unique():,} of the IDs, so "
            "those were not combined. See position_clashes.tsv, and check the genome builds."
        )


def _summary(catalogue: Catalogue, scores: pl.Series, warnings: list[str]) -> dict[str, Any]:
    withheld = catalogue.withheld | {
        "frequency_contradicts_strand": catalogue.tally.size - len(scores)
    }
    for warning in warnings:
        log.warning(warning)
    median, inflated = scores.median(), None
    if isinstance(median, float):
        inflated = NormalDist().inv_cdf(10 ** -min(median, 300) / 2) ** 2 / MEDIAN_CHI2
    return {
        "sites": list(catalogue.sites),
        "missing_sites": catalogue.missing,
        "variants": len(scores),
        "significant": int((scores > GENOME_WIDE).sum()),
        "lambda": inflated,
        "withheld": {why: count for why, count in withheld.items() if count},
        "matched_by": "rsid" if catalogue.tally.by_name else "position",
        "palindromes": catalogue.tally.palindromes,
        "position_clashes": catalogue.clashes["name"].n_unique(),
        "warnings": warnings,
    }
