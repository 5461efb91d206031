"""Variant lists as they travel: a site's listing, and the census of all sites."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
import polars as pl
from blake3 import blake3
from numpy.typing import NDArray

from fedq.errors import Rejected
from fedq.gwas.variants import ALLELE_BITS, MAX_VARIANTS, Keys, Mask
from fedq.job import MAX_SUM_SITES

T = TypeVar("T")
FORMAT = 1
# How A/T and C/G SNPs are lined up: by their letters, by their minor alleles, or not at all.
Palindromes = Literal["strand", "frequency", "drop"]
# The marks that every site has. `UNCLEAR` is on palindromes that frequency cannot line up.
HELD, FREQUENCY, PALINDROMIC, UNCLEAR = "held", "frequency", "palindromic", "unclear"


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self, order="deterministic")


def decode(body: bytes | memoryview, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise Rejected("malformed") from None


def array(raw: bytes | memoryview, dtype: str, size: int | None = None) -> NDArray[Any]:
    count, spare = divmod(len(raw), np.dtype(dtype).itemsize)
    if spare or count > 10 * MAX_VARIANTS or size not in (None, count):
        raise Rejected("malformed")
    return np.frombuffer(raw, dtype)


def pack_bits(mask: Mask) -> bytes:
    return np.packbits(mask).tobytes()


def unpack_bits(raw: bytes, size: int) -> Mask:
    return np.unpackbits(array(raw, "u1", (size + 7) // 8), count=size).view(bool)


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
    rest: str

    @classmethod
    def of(cls, names: pl.Series) -> "Names":
        sample = names.gather_every(len(names) // 100 + 1)
        prefixes = sample.str.extract(r"^([A-Za-z_]{1,16})[1-9]\d*$").drop_nulls().mode().sort()
        prefix = prefixes[0] if len(prefixes) else "rs"
        digits = names.str.strip_prefix(prefix)
        numbers = digits.cast(pl.UInt32, strict=False).fill_null(0).to_numpy(writable=True)
        # Only names that would be spelt back exactly: not rs007, rs+7 or 7.
        length = names.str.len_bytes().fill_null(0).to_numpy().astype(np.int64) - len(prefix)
        least = np.concatenate(([1 << 32], 10 ** np.arange(10), [1 << 32]))
        exact = digits.str.len_bytes().fill_null(0).to_numpy() == length
        numbers *= exact & (numbers >= least.take(length, mode="clip"))
        rest = names.filter(numbers == 0).fill_null("")
        # A name such as 1:752566:A:G says nothing that the other columns do not.
        idle = rest.str.contains(r"^(?i:chr)?(?:[0-9]+|[XY]|MT?)[:_][0-9]|^\.$|[\x00-\x1f]")
        text = rest.set(idle, "").str.join("\n")[0] if len(rest) else ""
        return cls(prefix, numbers.astype("<u4").data.cast("B"), text)

    def take(self, wanted: Mask) -> pl.Series:
        numbers = array(self.numbers, "<u4", wanted.size)
        names = self.prefix + pl.Series(numbers[wanted]).cast(pl.String)
        odd = numbers == 0
        if not odd.any():
            return names
        rest = pl.Series([self.rest]).str.split("\n").explode().replace("", None)
        if len(rest) != odd.sum():
            raise Rejected("malformed")
        return names.scatter(np.flatnonzero(odd[wanted]), rest.filter(wanted[odd]))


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
