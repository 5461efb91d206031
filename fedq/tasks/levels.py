"""When two cells mean the same category or label."""

import math
import zlib
from collections.abc import Iterable

import numpy as np

from fedq.tables import Table, name_key
from fedq.tables.table import TRUTH

MAX_LEVEL_BYTES = 120
BUCKETS = 512

BINARY_WORDS = (
    ("0", "1"),
    ("no", "yes"),
    ("false", "true"),
    ("n", "y"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("control", "case"),
    ("unaffected", "affected"),
    ("absent", "present"),
    ("benign", "malignant"),
    ("alive", "dead"),
)
_BINARY = {word: str(side) for pair in BINARY_WORDS for side, word in enumerate(pair)}
# Each has a bucket to itself, so under noise it needs no spelling out.
COMMON_LEVELS = (*map(str, range(-1, 48)), *(w for pair in BINARY_WORDS[1:] for w in pair))
_COMMON_BUCKETS = {level: index for index, level in enumerate(COMMON_LEVELS)}


def as_number(text: str) -> float | None:
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text and "e" not in text.lower() else None


def count_figures(table: Table, name: str) -> int:
    """How many cells are numbers, apart from those that are so only as yes or no."""
    numbers = table.cells(name).numbers
    count = int((~np.isnan(numbers)).sum())
    if ((numbers == 0) | (numbers == 1)).sum() > count / 2:
        texts, codes = table.distinct(name)
        count -= int(np.array([*(text.lower() in TRUTH for text in texts), False])[codes].sum())
    return count


def spelling(text: str) -> str:
    """A level as it is shown: 1.0 is 1, and text keeps its letter case."""
    number = as_number(text)
    if number is None or abs(number) >= 1e15:
        return " ".join(text.split())
    return repr(number + 0.0).removesuffix(".0")


def level_key(text: str, binary: bool = False) -> str:
    """For a `binary` target, yes is also true, positive and 1."""
    key = name_key(spelling(text))
    return _BINARY.get(key, key) if binary else key


def in_order(texts: Iterable[str], binary: bool) -> tuple[str, ...]:
    """Numbers by value, then words by the alphabet; no comes before yes."""

    def place(text: str) -> tuple[float, str]:
        number = as_number(key := level_key(text, binary))
        return math.inf if number is None else number, key

    return tuple(sorted(texts, key=place))


def bucket(text: str) -> int:
    key = level_key(text)
    spare = BUCKETS - len(COMMON_LEVELS)
    return _COMMON_BUCKETS.get(key, len(COMMON_LEVELS) + zlib.crc32(key.encode()) % spare)
