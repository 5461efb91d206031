"""Which columns hold levels, and when two cells mean the same one."""

import math
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from fedq.names import name_key
from fedq.tasks.network import Floats
from fedq.tasks.settings import MAX_LEVELS

if TYPE_CHECKING:
    from fedq.tables import Table

MAX_LEVEL_BYTES = 120
BUCKETS = 512
SPARE_BUCKETS = 24  # A noised category keeps this many beyond those that are clearly in use.
# The class of every label that the privacy noise hid.
OTHER = "(other)"
_ENOUGH_TO_JUDGE = 20  # Rows.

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


def are_levels(table: "Table", name: str, vouched: bool) -> bool:
    """Levels go into the model, so text that tells of single patients must not pass for them.

    `vouched`: the job calls the column a category, so it may have a long tail of rare levels.
    """
    texts, codes = table.distinct(name)
    if len(texts) > 10 * MAX_LEVELS or any(len(t.encode()) > MAX_LEVEL_BYTES for t in texts):
        return False
    keys = np.unique([level_key(text) for text in texts], return_inverse=True)[1]
    counts = np.bincount(keys[codes[codes >= 0]])
    levels, filled, lone = len(counts), counts.sum(), (counts == 1).sum()
    varied = filled >= _ENOUGH_TO_JUDGE and levels > filled / 2
    # Such as notes that are mostly empty, or mostly "none".
    remarks = table.rows >= _ENOUGH_TO_JUDGE and lone >= 3 and lone > 0.75 * levels
    return levels <= MAX_LEVELS and not varied and (vouched or not remarks)


def is_serial(numbers: Floats) -> bool:
    """Whole numbers, all different, and closely packed or evenly spread at one length."""
    if len(numbers) < _ENOUGH_TO_JUDGE or not (numbers == np.floor(numbers)).all():
        return False
    low, high = float(numbers.min()), float(numbers.max())
    packed = high - low < len(numbers) ** 2 / 20 or high - low < 1.2 * len(numbers)
    one_length = 1e5 <= low <= high < 1e15 and len(str(int(low))) == len(str(int(high)))
    drawn = one_length and numbers.std() > (high - low) / 4.2
    return (packed or drawn) and len(np.unique(numbers)) == len(numbers)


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
