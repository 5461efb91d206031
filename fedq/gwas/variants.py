"""What makes two sites' rows one variant, and which allele its statistics count.

A variant's *key* is 64 bits: its *place* (chromosome and position, or its rsID when matching by
name) above a code for its alleles. Its *pair* spells the alleles as "other/counted". Sites turn
all statistics to the counted allele, whichever their own files name as the effect allele.

- A SNP is the same variant with its alleles swapped or on the other strand.
- A/T and C/G SNPs read alike on both strands, so `census.holders` settles those.
- An insertion and the deletion with the same letters are two variants: the pair is "REF/ALT".
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedq.gwas.faults import Fault, Faults, blame

Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]
Rows = NDArray[np.intp]

MAX_VARIANTS = 100_000_000
BLOCK_VARIANTS = 1 << 17
POSITION_BITS = 28
ALLELE_BITS = 31
X_CHROMOSOME = 23
ALLELE = r"[A-Za-z*<-][A-Za-z0-9<>:_]{0,9999}"
PALINDROMES = ("A/T", "C/G")
# The SNPs whose letters tell their strand, in both strands' spellings.
STRANDED = {"A/C": 0, "T/G": 0, "A/G": 1, "T/C": 1}

_SNP_CODES = STRANDED | {"A/T": 2, "C/G": 3}
_is_allele = re.compile(f"(?!NA?$){ALLELE}").fullmatch
_DIGITS = {"1": "A", "2": "C", "3": "G", "4": "T"}
_MITOCHONDRION, _MITOCHONDRION_LENGTH = 25, 16_600
_CHROMOSOMES = {str(number): number for number in range(1, 26)} | {
    **dict.fromkeys(("X", "XY", "PAR1", "PAR2"), X_CHROMOSOME),
    **dict.fromkeys(("M", "MT", "26"), _MITOCHONDRION),
    "Y": 24,
}


@dataclass(frozen=True)
class Variants:
    """A site's usable variants, in the order of their keys. Each array has one entry for each."""

    by_name: bool
    keys: Keys
    # Its row in the table that was given to `identify`.
    rows: Rows
    # Whether that row's effect allele is the pair's other allele, not the counted one.
    flipped: Mask
    # Chromosome above position; 0 if unknown. Empty unless `by_name`: the keys have it.
    places: Keys
    # An index into `pairs`.
    pair: NDArray[np.uint32]
    pairs: list[str]
    # The table's whole `name` column: index it with `rows`.
    all_names: pl.Series

    def __len__(self) -> int:
        return self.keys.size

    def select(self, chosen: Mask | Rows) -> "Variants":
        """Those that pass a filter."""
        at = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        places = self.places[at] if self.by_name else self.places
        arrays = self.keys[at], self.rows[at], self.flipped[at], places
        return Variants(self.by_name, *arrays, self.pair[at], self.pairs, self.all_names)

    def pairs_in_use(self) -> list[str]:
        """`pairs`, blank where only dropped rows have them: their alleles stay at the site."""
        used = np.bincount(self.pair, minlength=len(self.pairs)) > 0
        return [pair if use else "" for pair, use in zip(self.pairs, used, strict=True)]

    @property
    def palindromic(self) -> Mask:
        return np.array([pair in PALINDROMES for pair in self.pairs], bool).take(self.pair)


def blocks(size: int, each: int | None = None) -> Iterator[slice]:
    each = each or BLOCK_VARIANTS
    return (slice(start, min(start + each, size)) for start in range(0, size, each))


def identify(
    table: pl.DataFrame,
    by_name: bool = False,
    faults: Faults | None = None,
    values: tuple[Floats, Floats] | None = None,
) -> tuple[Variants, Faults]:
    """Returns the table's variants, and each of its rows' `Fault`.

    `table` has `chromosome`, `name`, `effect` and `other` (text or categorical) and `position`
    (integer), all nullable. `other` is taken for an indel's reference allele, except where an
    optional `effect_is_reference` is true. Rows that already have `faults` are left out.

    Rows with one key are all dropped, unless their `values` (β and SE) agree: then one is kept.
    """
    faults = np.zeros(table.height, np.uint8) if faults is None else faults.copy()
    pairs, pair, codes, flipped = _alleles(table)
    chromosomes = _chromosomes(table["chromosome"])
    keys = np.empty(table.height, np.uint64)
    places = np.empty(table.height, np.uint64) if by_name else keys
    for block in blocks(table.height):
        places[block], misplaced = _places(chromosomes[block], table["position"][block])
        if by_name:
            keys[block] = _name_keys(table["name"][block])
            misplaced = (keys[block] == 0) * np.uint8(Fault.NO_RSID)
        else:
            keys[block] <<= ALLELE_BITS
        np.copyto(faults[block], misplaced, where=faults[block] == 0)
        keys[block] ^= codes.take(pair[block])
    blame(faults, pair == 0, Fault.BAD_ALLELES)

    rows = _sorted_rows(keys, faults, flipped, values)
    keys, places = keys[rows], places[rows if by_name else rows[:0]]
    names = table["name"].cast(pl.String)
    return Variants(by_name, keys, rows, flipped[rows], places, pair[rows], pairs, names), faults


def _sorted_rows(
    keys: Keys, faults: Faults, flipped: Mask, values: tuple[Floats, Floats] | None
) -> Rows:
    """The sound rows in their keys' order, after blaming duplicates."""
    rows = np.flatnonzero(faults == 0)
    keys = keys[rows] if rows.size < keys.size else keys
    if (keys[1:] > keys[:-1]).all():
        return rows
    order = np.argsort(keys, kind="stable")
    rows, keys = rows[order], keys[order]
    repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    this, last = rows[repeats], rows[repeats - 1]
    faults[this] = Fault.DUPLICATE
    if values is not None:
        beta, error = values
        turned = np.where(flipped[this] == flipped[last], beta[this], -beta[this])
        repeats = repeats[(turned != beta[last]) | (error[this] != error[last])]
    if repeats.size:
        disputed = pl.Series(keys).is_in(pl.Series(keys[repeats]).implode()).to_numpy()
        faults[rows[disputed]] = Fault.CONFLICTING_DUPLICATE
    return rows.compress(faults[rows] == 0)


def _distinct(column: pl.Series) -> tuple[list[str], NDArray[np.uint32]]:
    """A column's distinct texts ("" for null), and each row's index into them."""
    column = column if column.dtype == pl.Categorical else column.cast(pl.String)
    column = column.cast(pl.Categorical)
    column = column.fill_null("") if column.null_count() else column
    texts, rows = column.unique(), column.to_physical()
    codes = texts.to_physical().to_numpy()
    index, found = np.zeros(codes.max(initial=0) + 1, np.uint32), np.empty(len(rows), np.uint32)
    index[codes] = np.arange(codes.size)
    for block in blocks(found.size):
        found[block] = index.take(rows[block].to_numpy())
    return texts.to_list(), found


def _chromosomes(column: pl.Series) -> NDArray[np.uint8]:
    texts, index = _distinct(column)
    plain = (re.sub(r"^(CHR)?0?|\.0+$", "", text.strip().upper()) for text in texts)
    return np.array([_CHROMOSOMES.get(text, 0) for text in plain], np.uint8)[index]


def _places(chromosome: NDArray[np.uint8], column: pl.Series) -> tuple[Keys, Faults]:
    position = column.cast(pl.Int64).fill_null(0).to_numpy()
    # 25 is the mitochondrion in GWAS-SSF, and X's pseudo-autosomal region in PLINK.
    chromosome[(chromosome == _MITOCHONDRION) & (position > _MITOCHONDRION_LENGTH)] = X_CHROMOSOME
    faults = np.zeros(position.size, np.uint8)
    faults[(position < 1) | (position >= 1 << POSITION_BITS)] = Fault.BAD_POSITION
    faults[chromosome == 0] = Fault.BAD_CHROMOSOME
    places = chromosome.astype(np.uint64)
    places <<= POSITION_BITS
    places |= position.view(np.uint64)
    places[faults != 0] = 0
    return places, faults


def _alleles(table: pl.DataFrame) -> tuple[list[str], NDArray[np.uint32], Keys, Mask]:
    """The distinct pairs ("" first, for bad alleles), each row's, their codes, and the flips."""
    (effects, effect), (others, other) = _distinct(table["effect"]), _distinct(table["other"])
    spelling = effect * np.int64(len(others))
    spelling += other
    spelling <<= 1
    del effect, other
    if "effect_is_reference" in table.columns:
        spelling |= table["effect_is_reference"].fill_null(False).to_numpy()
    spellings, index = _factor(spelling, 2 * len(effects) * len(others))
    pairs, found, flips = {"": 0}, [], []
    for each in spellings.tolist():
        one, two = divmod(each >> 1, len(others))
        pair, flip = _spell(effects[one].strip(), others[two].strip(), bool(each & 1))
        found.append(pairs.setdefault(pair, len(pairs)))
        flips.append(flip)
    codes = [_SNP_CODES.get(pair, 4 + _hash(pair) % (2**ALLELE_BITS - 4)) for pair in pairs]
    return (
        list(pairs),
        np.array(found, np.uint32).take(index),
        np.array(codes, np.uint64),
        np.array(flips, bool).take(index),
    )


def _factor(codes: NDArray[np.int64], bound: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """As `np.unique` with the inverse, without sorting the rows."""
    if bound > codes.size:
        distinct = pl.Series(codes).unique().sort().to_numpy()
        return distinct, np.searchsorted(distinct, codes)
    present = np.zeros(bound, bool)
    present[codes] = True
    return np.flatnonzero(present), (np.cumsum(present) - 1).take(codes)


def _spell(effect: str, other: str, effect_is_reference: bool) -> tuple[str, bool]:
    """The pair ("" if there is none), and whether `effect` is its other allele."""
    effect, other = _DIGITS.get(effect, effect), _DIGITS.get(other, other)
    bases = not (effect + other).upper().strip("ACGT")
    # Simulated data has alleles such as D and d, which differ only in case.
    if bases or effect.upper() != other.upper():
        effect, other = effect.upper(), other.upper()
    if effect == other or not (_is_allele(effect) and _is_allele(other)):
        return "", False
    if bases and len(effect) != len(other):
        flip = effect_is_reference
    elif bases and len(effect) == 1:
        flip = f"{other}/{effect}" not in _SNP_CODES
    else:
        flip = effect < other
    return (f"{effect}/{other}" if flip else f"{other}/{effect}"), flip


def _name_keys(names: pl.Series) -> Keys:
    """An rsID's number takes the place's bits. Other names are hashed. 0 where there is none."""
    names = names.cast(pl.String).str.to_lowercase()
    numbers = names.str.extract(r"^rs(\d+)$").cast(pl.UInt32, strict=False)
    keys = numbers.fill_null(0).to_numpy().astype(np.uint64)
    keys <<= ALLELE_BITS
    odd = numbers.is_null() & names.is_not_null() & (names != ".")
    hashes = [_hash(name) | 1 << 63 for name in names.filter(odd)]
    keys[odd.fill_null(False).to_numpy()] = np.array(hashes, np.uint64)
    return keys


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
