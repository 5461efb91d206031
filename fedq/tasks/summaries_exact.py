"""Column summaries as exact sums: means and deviations of any magnitude, and the names of levels.

Both are whole numbers that add up across sites, so no site's own mean or level is ever seen.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedq.errors import FedqError
from fedq.tasks.levels import MAX_LEVEL_BYTES, in_order, level_key, spelling
from fedq.tasks.schema import Column
from fedq.tasks.settings import MAX_LEVELS

if TYPE_CHECKING:
    from fedq.tables import Table

Words = NDArray[np.int64]

# Every float is a whole number of these, and so are the sums.
_UNITS = 1 << 1074
_DIGIT_BITS = 56  # It leaves room for the sum of 127 sites.
_SUM_DIGITS, _SQUARE_DIGITS = 39, 76
MOMENT_WORDS = 3 + _SUM_DIGITS + _SQUARE_DIGITS

# An invertible Bloom lookup table: each level is added, times its count, to a cell of each part.
_PARTS = 4
_CHECK_BYTES = 6
_CELL_WORDS = 1 + (_CHECK_BYTES + MAX_LEVEL_BYTES) // 3


def moments(table: "Table", name: str) -> Words:
    """The counts of text, of figures and of numbers, then the digits of Σx and of Σx²."""
    cells = table.cells(name)
    numbers = cells.numbers[~np.isnan(cells.numbers)]
    count, mean, deviation = len(numbers), 0, 0
    if count:
        # Scaled and shifted, so that neither a square overflows nor a large offset costs digits.
        power = math.frexp(np.abs(numbers).max())[1]
        scaled = np.ldexp(numbers, -power)
        shifted = scaled - scaled[0]
        mean = _whole(math.ldexp(scaled[0] + shifted.mean(), power))
        deviation = _whole(math.ldexp(shifted.std(), power))
    total, squares = count * mean, count * (mean**2 + deviation**2)
    digits = _digits(total, _SUM_DIGITS) + _digits(squares, _SQUARE_DIGITS)
    return np.array([cells.is_text.sum(), table.count_figures(name), count, *digits], np.int64)


def read_moments(name: str, words: Words) -> Column | None:
    """None if the column is more text than figures."""
    texts, figures, count, *digits = words.tolist()
    if texts > figures or count <= 0:
        return None if texts else Column(name)
    total, squares = _number(digits[:_SUM_DIGITS]), _number(digits[_SUM_DIGITS:])
    deviation = math.isqrt(max(count * squares - total**2, 0))
    if max(abs(total), deviation) > count * _UNITS << 1000:
        raise FedqError(f"A site sent impossible totals for column `{name}`.")
    center = total / (count * _UNITS)
    return Column(name, center, deviation / (count * _UNITS) or abs(center) or 1.0)


def _whole(value: float) -> int:
    numerator, denominator = value.as_integer_ratio()
    return numerator * (_UNITS // denominator)


def _digits(number: int, count: int) -> list[int]:
    """Each carries the sign: in two's complement the top ones would count the negative sites."""
    sign, size, mask = (-1 if number < 0 else 1), abs(number), (1 << _DIGIT_BITS) - 1
    return [sign * (size >> _DIGIT_BITS * place & mask) for place in range(count)]


def _number(digits: Iterable[int]) -> int:
    return sum(digit << _DIGIT_BITS * place for place, digit in enumerate(digits))


def level_words(cells: int) -> int:
    return _PARTS * cells * _CELL_WORDS


def levels(table: "Table", name: str, cells: int) -> Words:
    texts, codes = table.distinct(name)
    sketch = np.zeros((_PARTS * cells, _CELL_WORDS), np.int64)
    for text, count in zip(texts, np.bincount(codes[codes >= 0]), strict=True):
        places, entry = _entry(spelling(text).encode()[:MAX_LEVEL_BYTES], cells)
        sketch[places] += count * entry
    return sketch.ravel()


def read_levels(name: str, words: Words, binary: bool = False) -> Column:
    """Each level goes by its commonest spelling."""
    sketch = words.reshape(-1, _CELL_WORDS).copy()
    cells = len(sketch) // _PARTS
    counts: Counter[str] = Counter()
    waiting = np.flatnonzero(sketch[:, 0]).tolist()
    while waiting and len(counts) < len(sketch):
        cell = sketch[waiting.pop()].copy()
        if cell[0] > 0 and not (cell % cell[0]).any():
            triples = (cell[1:] // cell[0]).astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3]
            text = triples.tobytes()[_CHECK_BYTES:].rstrip(b"\0")
            places, entry = _entry(text, cells)
            if (cell == cell[0] * entry).all():
                counts[text.decode(errors="replace")] += int(cell[0])
                sketch[places] -= cell
                waiting += places
    spellings = {level_key(text, binary): text for text, _ in counts.most_common()[::-1]}
    if sketch.any() or len(spellings) > MAX_LEVELS:
        raise FedqError(
            f"Across the sites, column `{name}` has too many different values.",
            f"Recode it to at most {2 if binary else MAX_LEVELS}, or leave it out.",
        )
    return Column(name, levels=in_order(spellings.values(), binary))


def _entry(text: bytes, cells: int) -> tuple[list[int], Words]:
    """A level's cells, and what a row adds to each: 1, a checksum and the text, in threes."""
    hashed = hashlib.blake2b(text).digest()
    picks = np.frombuffer(hashed, "<u4", _PARTS).tolist()
    padded = hashed[-_CHECK_BYTES:] + text.ljust(MAX_LEVEL_BYTES, b"\0")
    words = np.frombuffer(padded, np.uint8).reshape(-1, 3) @ np.array([1, 1 << 8, 1 << 16])
    return [part * cells + pick % cells for part, pick in enumerate(picks)], np.append(1, words)
