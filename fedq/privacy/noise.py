"""The randomness that differential privacy rests on: AES-256-CTR under a fresh key."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike, NDArray

_BLOCK = 1 << 14  # Values made at a time, so that the work stays in cache.
_GRID_BITS = 20


class Noise:
    def __init__(self, entropy: Callable[[int], bytes]) -> None:
        self._stream = Cipher(algorithms.AES(entropy(32)), modes.CTR(bytes(16))).encryptor()

    def normal(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray[Any]:
        """Standard normal values, by Box–Muller in float64. The tails reach 13 deviations."""
        values = np.empty(shape, dtype)
        flat = values.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            pairs = (block.size + 1) // 2
            radius = np.sqrt(-2 * self._log_uniform(pairs))
            # One tangent of the half angle is quicker than a sine and a cosine.
            tangent = np.tan(self._words(pairs) * (math.pi * 2.0**-63))
            square = tangent * tangent
            radius /= 1 + square
            block[:pairs] = radius * (1 - square)
            block[pairs:] = (2 * radius * tangent)[: block.size - pairs]
        return values

    def perturb(self, values: NDArray[Any], deviation: float) -> NDArray[np.float64]:
        """`values` plus Gaussian noise, rounded to about a millionth of `deviation`.

        The last bits of a floating-point sum tell on its terms (Mironov, CCS 2012). The
        grid is far coarser than those bits and does not depend on `values`.
        """
        grid = 2.0 ** (math.frexp(deviation)[1] - _GRID_BITS)
        noised: NDArray[np.float64] = self.normal(np.shape(values))
        noised *= deviation
        noised += values
        noised /= grid
        np.rint(noised, out=noised)
        noised *= grid
        noised += 0.0  # No negative zero.
        return noised

    def poisson_sample(self, count: int, rate: float) -> NDArray[np.intp]:
        """The rising indices of a sample that takes each of `count` records with chance `rate`.

        It draws the gaps between them, so its cost follows the sample's size, not `count`.
        """
        if rate >= 1:
            return np.arange(count)
        draws = int(count * rate + 4 * math.sqrt(count * rate)) + 1
        places = np.array([-1.0])
        while places[-1] < count:
            gaps = np.floor(self._log_uniform(draws) / math.log1p(-rate)) + 1
            places = np.concatenate([places, places[-1] + gaps.cumsum()])
        return places[1 : places.searchsorted(count)].astype(np.intp)

    def _words(self, count: int) -> NDArray[np.int64]:
        """Uniform 63-bit integers; signed ones convert to floats faster."""
        words: NDArray[np.int64] = np.frombuffer(self._stream.update(bytes(8 * count)), "<i8")
        return words & (2**63 - 1)

    def _log_uniform(self, count: int) -> NDArray[np.float64]:
        """Of 126 bits each, so that values near zero, which make the tails, keep full precision."""
        high, low = self._words(2 * count).reshape(2, count)
        logs: NDArray[np.float64] = np.log((high + (low + 0.5) * 2.0**-63) * 2.0**-63)
        return logs
