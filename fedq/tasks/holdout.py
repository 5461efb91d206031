"""Which rows are held out. Hashes decide, so that no other row, nor their order, matters."""

import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedq.tasks.levels import level_key
from fedq.tasks.sources import Source

if TYPE_CHECKING:
    from fedq.tables import Table

_Hashes = NDArray[np.uint64]


def held_out(
    share: float, source: Source, id_column: str | None, columns: Iterable[str]
) -> NDArray[np.bool_]:
    """By the patient's ID if there is one, and otherwise by the row's cells in `columns`."""
    table = source.table
    if not share:
        return np.zeros(table.rows, bool)
    if id_column is not None:
        hashes = _mix(_level_hashes(table, id_column))
    elif source.genotypes:
        hashes = _mix(_hash_texts(source.genotypes.ids)[:-1])
    else:
        hashes = np.zeros(table.rows, np.uint64)
        for name in columns:
            hashes = _mix(hashes + _cell_hashes(table, name))
        # Equal rows are numbered, or they would all fall on one side.
        order = np.argsort(hashes)
        repeats = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
        hashes[order] = _mix(hashes[order] + repeats.astype(np.uint64))
    return hashes < np.uint64(share * 2**64)


def _cell_hashes(table: "Table", name: str) -> _Hashes:
    cells = table.cells(name)
    bits = (np.nan_to_num(cells.numbers, nan=np.inf) + 0.0).view(np.uint64)
    if not cells.is_text.any():
        return bits
    return np.where(cells.is_text, _level_hashes(table, name), bits)


def _level_hashes(table: "Table", name: str) -> _Hashes:
    texts, codes = table.distinct(name)
    return _hash_texts(texts)[codes]


def _hash_texts(texts: list[str]) -> _Hashes:
    """One more follows, for the code of a missing cell."""
    return np.array([*(zlib.crc32(level_key(text).encode()) for text in texts), 0], np.uint64)


def _mix(words: _Hashes) -> _Hashes:
    """SplitMix64's finaliser."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words ^ (words >> np.uint64(31))
