"""Real numbers as int64 words whose sum over sites cannot wrap.

A number takes one or more words, most significant first. Each word keeps enough high bits clear
for the whole sum, so nothing is carried between words and the sites' words are simply added.
"""

import math
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedq.errors import Rejected
from fedq.job import MAX_SUM_SITES

MAX_WORDS = 12


class Scale(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each of `sites` sites adds a value of magnitude up to 2^top, rounded to 2^bottom."""

    top: Annotated[int, msgspec.Meta(ge=-340, le=340)]
    words: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORDS)]
    sites: Annotated[int, msgspec.Meta(ge=1, le=MAX_SUM_SITES)] = MAX_SUM_SITES

    @classmethod
    def spanning(cls, top: int, bottom: int, sites: int = MAX_SUM_SITES) -> "Scale":
        """The narrowest scale that reaches 2^top and resolves 2^bottom."""
        return cls(top, math.ceil((top - bottom) / cls(top, 1, sites)._word_bits), sites)

    @property
    def _word_bits(self) -> int:
        return 63 - self.sites.bit_length()

    @property
    def bottom(self) -> int:
        return self.top - self.words * self._word_bits

    def encode(self, values: ArrayLike) -> NDArray[np.int64]:
        """Returns shape `(words, *values.shape)`. Refuses what is too large, or not finite."""
        rest = np.atleast_1d(np.asarray(values, np.float64) * 2.0 ** (self._word_bits - self.top))
        limit = 2.0**self._word_bits
        if not (-limit <= rest.min(initial=0) and rest.max(initial=0) <= limit):
            raise Rejected("out_of_range")
        words = np.empty((self.words, *rest.shape), np.int64)
        for word in words[:-1]:
            word[...] = whole = np.rint(rest)
            rest -= whole
            rest *= limit
        words[-1] = np.rint(rest, out=rest)
        return words

    def decode(self, words: NDArray[np.int64]) -> NDArray[np.float64]:
        """Takes a sum of `encode`'s results, in its shape."""
        total: NDArray[np.float64] = words[-1] * 2.0**self.bottom
        for place in range(1, self.words):
            total += words[-1 - place] * 2.0 ** (self.bottom + place * self._word_bits)
        return total
