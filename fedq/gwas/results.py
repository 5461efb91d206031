"""results.tsv, in the GWAS-SSF columns, and what summary.json says about it."""

import math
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

from fedq.gwas.census import Catalogue
from fedq.gwas.holders import VOTE_BITS
from fedq.gwas.variants import POSITION_BITS, Floats, Mask, Rows, blocks

# Some of a catalogue's slots: index any per-slot array with it.
Block = slice | Rows

GENOME_WIDE = -math.log10(5e-8)
MEDIAN_CHI2 = NormalDist().inv_cdf(0.25) ** 2
COLUMNS = (
    *("chromosome", "base_pair_location", "effect_allele", "other_allele", "beta"),
    *("standard_error", "effect_allele_frequency", "p_value", "neg_log_10_p_value", "rsid"),
    *("n", "n_sites"),
)

log = structlog.get_logger()


def neg_log_10_p(z: Floats) -> Floats:
    """Of a two-sided normal test. It does not underflow."""
    from scipy.special import log_ndtr

    result: Floats = np.abs((log_ndtr(-np.abs(z)) + math.log(2)) / math.log(10))
    return result


def chi2_neg_log_10_p(chi2: Floats, freedom: Floats) -> Floats:
    """For whole degrees of freedom, where the tail is a finite series."""
    from scipy.special import erfcx

    half, odd = chi2 / 2, freedom - 2 * np.floor(freedom / 2)
    capped = np.minimum(half, 1e6)  # Beyond it the series would overflow, and is negligible.
    root = np.sqrt(capped)
    series, term = odd * erfcx(root), np.where(odd, root * (2 / math.sqrt(math.pi)), 1)
    for step in range(1, int(freedom.max(initial=0)) // 2 + 1):
        series += term * (2 * step <= freedom)
        term *= capped / (step + odd / 2)
    result: Floats = np.abs(half - np.log(series)) / math.log(10)
    return result


def inflation(z: Floats) -> float:
    """λ: the median χ² over what chance alone would give."""
    return float(np.median(np.square(z))) / MEDIAN_CHI2


def write_results(
    folder: Path,
    catalogue: Catalogue,
    votes: NDArray[np.int64],
    estimate: Callable[[Block], pl.DataFrame],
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
            options: dict[str, Any] = {
                "include_header": not scores,
                "separator": "\t",
                "null_value": "NA",
            }
            written = writer.submit(partial(table.write_csv, file, **options))
            scores.append(table["neg_log_10_p_value"])
        written.result()
    draft.replace(folder / "results.tsv")
    return _summary(catalogue, pl.concat(scores), [*warnings, *_warn(folder, catalogue)])


def _tables(
    catalogue: Catalogue, votes: NDArray[np.int64], estimate: Callable[[Block], pl.DataFrame]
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


def as_text(column: pl.Series) -> pl.Series:
    """Keeps a spreadsheet from running a name as a formula."""
    return column.str.replace(r"^[=+@-]", "'$0") if _starts_oddly(column) else column


def _starts_oddly(column: pl.Series) -> bool:
    # The signs sort before the letters, and a minimum is far quicker than a search.
    return str(column.min()) < "A"


def p_values(scores: pl.Series) -> pl.Series:
    """From -log10 p. Those too small for a float64 are spelt out, such as 1.9e-697."""
    values = pl.Series(np.exp(scores.to_numpy() * -math.log(10)), nan_to_null=True)
    tiny = (scores > 300).arg_true()
    if not len(tiny):
        return values
    exponents = scores.gather(tiny).ceil()
    mantissas = (10 ** (exponents - scores.gather(tiny))).round(9).cast(pl.String)
    spelt = [f"{m}e-{e:.0f}" for m, e in zip(mantissas, exponents, strict=True)]
    return values.cast(pl.String).scatter(tiny, spelt)


def _by_position(catalogue: Catalogue) -> Iterator[Block]:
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
