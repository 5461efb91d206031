"""A few variants' genotypes for everyone in a file, as hard calls or as dosages."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedq.errors import FedqError
from fedq.gwas.variants import Floats, Mask, Rows

# A bed file's two-bit codes 0 to 3 stand for these copies of the first allele.
COPIES = np.array([2.0, np.nan, 1.0, 0.0])
_CODES_OF_BYTE = (np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3
# Times a value for each code, this gives the four values of each of the 256 bytes.
_SPREAD = (np.arange(4)[:, None] == _CODES_OF_BYTE.ravel()).astype(np.float64)


class Counts(NamedTuple):
    """An entry for each variant, over some people."""

    # People with 0, 1 and 2 copies, as a variants x 3 array. Dosages count as the nearest.
    calls: NDArray[np.int64]
    copies: Floats
    # Imputation quality: the dosages' variance over that of true genotypes. 1 for hard calls.
    info: Floats


@dataclass(frozen=True)
class Calls:
    """Hard calls, packed four to a byte as in a bed file."""

    packed: NDArray[np.uint8]
    people: int

    def __len__(self) -> int:
        return len(self.packed)

    def dosages(self) -> Floats:
        values: Floats = COPIES[_CODES_OF_BYTE].take(self.packed, axis=0)
        return values.reshape(len(self), -1)[:, : self.people]

    def centred(self, means: Floats, factors: Floats) -> Floats:
        """Copies minus each variant's mean, times its factor; and 0 where the call is missing."""
        # One look-up, in a table for each variant, both decodes and imputes.
        by_code = (COPIES - means[:, None]) * factors[:, None]
        by_code[:, 1] = 0
        tables = (by_code @ _SPREAD).reshape(-1, 4)
        places = self.packed + np.arange(0, len(tables), 256)[:, None]
        values: Floats = tables.take(places, axis=0, mode="clip")
        return values.reshape(len(self), -1)[:, : self.people]

    def count(self, chosen: Mask) -> Counts:
        width = self.packed.shape[1]
        padded = np.zeros((len(self), -(-width // 8) * 8), np.uint8)
        padded[:, :width] = self.packed
        words = padded.view("<u8")
        bits = np.zeros(words.shape[1] * 64, bool)
        bits[: 2 * self.people : 2] = chosen
        mask = np.packbits(bits, bitorder="little").view("<u8")
        low, high = words & mask, (words >> 1) & mask
        lows, highs, none = (
            np.bitwise_count(part).sum(axis=1, dtype=np.uint32).astype(np.int64)
            for part in (low, high, low & high)
        )
        one, two = highs - none, np.count_nonzero(chosen) - lows - highs + none
        return Counts(np.column_stack([none, one, two]), one + 2.0 * two, np.ones(len(self)))


@dataclass(frozen=True)
class Dosages:
    """Expected copies from 0 to 2, and NaN where missing."""

    values: Floats

    def __len__(self) -> int:
        return len(self.values)

    def dosages(self) -> Floats:
        return self.values

    def centred(self, means: Floats, factors: Floats) -> Floats:
        centred = self.values - means[:, None]
        centred *= factors[:, None]
        centred[np.isnan(centred)] = 0
        return centred

    def count(self, chosen: Mask) -> Counts:
        values = self.values if chosen.all() else self.values[:, chosen]
        nearest = np.rint(values)
        calls = np.column_stack([np.count_nonzero(nearest == each, axis=1) for each in range(3)])
        known, called = np.fmax(values, 0), calls.sum(axis=1).clip(1)
        mean = (copies := known.sum(axis=1)) / called
        info = (np.vecdot(known, known) / called - mean**2) / (mean * (1 - mean / 2)).clip(1e-12)
        imputed = (known > nearest).any(axis=1) | (known < nearest).any(axis=1)
        return Counts(calls, copies, np.where(imputed, info, 1))


Block = Calls | Dosages


def pack(copies: NDArray[np.integer]) -> NDArray[np.uint8]:
    """Bed bytes from copies along the last axis, with 3 for a missing call."""
    people = copies.shape[-1]
    codes = np.zeros((*copies.shape[:-1], -(-people // 4) * 4), np.uint8)
    codes[..., :people] = np.array([3, 2, 0, 1], np.uint8)[copies]
    low, high = codes[..., ::4] | codes[..., 1::4] << 2, codes[..., 2::4] | codes[..., 3::4] << 2
    return np.asarray(low | high << 4)


def read_rows(path: Path, offset: int, width: int, rows: Rows) -> NDArray[np.uint8]:
    """Rows of `width` bytes. Read, not mapped, so that resident memory stays flat."""
    out = np.empty((len(rows), width), np.uint8)
    starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
    with path.open("rb") as file:
        for start, stop in pairwise([*starts, len(rows)]):
            file.seek(offset + int(rows[start]) * width)
            if file.readinto(out[start:stop].data) != (stop - start) * width:
                raise FedqError(f"{path} has become shorter since it was opened.")
    return out
