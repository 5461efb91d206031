"""Variant lists as they travel: a site's listing, and the census of all sites."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import polars as pl
from blake3 import blake3
from numpy.typing import NDArray

from fedq.errors import Rejected
from fedq.gwas.variants import ALLELE_BITS, Keys, Mask, Rows, blocks
from fedq.gwas.wire import Message, array
from fedq.job import MAX_SUM_SITES

FORMAT = 1
# The question that `Holder.listing` answers. With this payload, keys are to be made from names.
VARIANTS, BY_NAME = "variants", b"by name"
# How A/T and C/G SNPs are lined up: by their letters, by their minor alleles, or not at all.
Palindromes = Literal["strand", "frequency", "drop"]
# The marks that every site has. `UNCLEAR` is on palindromes that frequency cannot line up.
HELD, FREQUENCY, PALINDROMIC, UNCLEAR = "held", "frequency", "palindromic", "unclear"


class Narrow(Message, frozen=True):
    """Unsigned numbers that are mostly small. The largest small value stands for a large one."""

    dtype: Literal["u1", "<u2"]
    small: memoryview
    large: memoryview

    @classmethod
    def of(cls, values: NDArray[Any], dtype: Literal["u1", "<u2"]) -> "Narrow":
        small, large = values.astype(dtype), values >= np.iinfo(dtype).max
        small[large] = np.iinfo(dtype).max
        return cls(dtype, small.data.cast("B"), values[large].astype("<u8").data.cast("B"))

    def widen(self, size: int | None = None) -> Keys:
        small = array(self.small, self.dtype, size)
        values, large = small.astype(np.uint64), np.flatnonzero(small == np.iinfo(self.dtype).max)
        values[large] = array(self.large, "<u8", large.size)
        return values


class KeyList(Message, frozen=True):
    """Rising keys, in about three bytes each."""

    steps: Narrow
    alleles: Narrow

    @classmethod
    def of(cls, keys: Keys) -> "KeyList":
        steps, alleles = keys >> ALLELE_BITS, keys.astype(np.uint32)
        steps[1:] -= steps[:-1]
        alleles &= 2**ALLELE_BITS - 1
        return cls(Narrow.of(steps, "<u2"), Narrow.of(alleles, "u1"))

    def keys(self) -> Keys:
        keys = self.steps.widen()
        np.cumsum(keys, out=keys)
        keys <<= ALLELE_BITS
        keys |= self.alleles.widen(keys.size)
        if not (keys[1:] > keys[:-1]).all():
            raise Rejected("malformed")
        return keys


class Names(Message, frozen=True):
    """Most names are one prefix and a number. The rest, whose number is 0, are lines of text."""

    prefix: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_]{0,16}\Z")]
    numbers: memoryview
    rest: memoryview

    @classmethod
    def of(cls, column: pl.Series, rows: Rows) -> "Names":
        sample = column.gather(rows[:: rows.size // 100 + 1])
        prefixes = sample.str.extract(r"^([A-Za-z_]{1,16})[1-9]\d*$").drop_nulls().mode().sort()
        prefix = prefixes[0] if len(prefixes) else "rs"
        numbers = np.empty(len(column), "<u4")
        for block in blocks(len(column)):
            numbers[block] = _numbers(column[block], prefix)
        numbers, texts = numbers[rows], []
        odd = rows[numbers == 0]
        for block in blocks(odd.size):
            rest = column.gather(odd[block]).fill_null("")
            # A name such as 1:752566:A:G says nothing that the other columns do not.
            idle = rest.str.contains(r"^(?i:chr)?(?:[0-9]+|[XY]|MT?)[:_][0-9]|^\.$|[\x00-\x1f]")
            texts.append(rest.set(idle, "").str.join("\n")[0])
        return cls(prefix, numbers.data.cast("B"), memoryview("\n".join(texts).encode()))

    def take(self, wanted: Mask) -> tuple[NDArray[np.uint32], pl.Series]:
        """The wanted names' numbers, and the text of those whose number is 0; "" for no name."""
        numbers = array(self.numbers, "<u4", wanted.size)
        odd = numbers == 0
        rest = pl.Series([str(self.rest, errors="replace")]).str.split("\n").explode()
        if odd.any() and len(rest) != odd.sum():
            raise Rejected("malformed")
        return numbers[wanted], rest.gather(np.flatnonzero(wanted[odd]))


def _numbers(names: pl.Series, prefix: str) -> NDArray[np.uint32]:
    """0 unless the prefix and the number spell the name back exactly: not rs007, rs+7 or 7."""
    number = pl.first().str.strip_prefix(prefix).cast(pl.UInt32, strict=False)
    plain = (pl.first() >= prefix + "1") & (pl.first() < prefix + ":")
    return names.to_frame().select((number * plain).fill_null(0)).to_series().to_numpy()


class Listing(Message, frozen=True):
    """A site's answer to the question `variants`."""

    by_name: bool
    keys: KeyList
    # A bit for each key, by name: such as which variants have a sample size.
    marks: dict[str, bytes]
    signature: bytes
    # The rest is for the aggregator alone.
    pairs: list[str]
    pair: Narrow
    names: Names
    places: memoryview  # Only when keys are made from names.
    # The censuses under which the site has released sums.
    history: tuple[memoryview, ...] = ()
    remarks: bytes = b""


class Member(Message, frozen=True):
    held: bytes  # A bit for each key of the census.
    marks: dict[str, bytes]
    signature: bytes


class Census(Message, frozen=True):
    """Every member's signed list, as bits over the lists' union."""

    by_name: bool
    palindromes: Palindromes
    keys: KeyList
    members: Annotated[dict[str, Member], msgspec.Meta(max_length=MAX_SUM_SITES)]
    # The variants to sum. The aggregator may leave out any, but sites check those that it keeps.
    summed: bytes


def signed_part(by_name: bool, keys: Keys, marks: Mapping[str, bytes]) -> bytes:
    hashed = blake3(keys.astype("<u8", copy=False).data.cast("B")).digest()
    return msgspec.msgpack.encode(("variants", FORMAT, by_name, hashed, sorted(marks.items())))
