"""p-values as -log10 p, which does not underflow, and the inflation factor λ."""

import math
from statistics import NormalDist

import numpy as np
import polars as pl

from fedq.gwas.variants import Floats

GENOME_WIDE = -math.log10(5e-8)
MEDIAN_CHI2 = NormalDist().inv_cdf(0.25) ** 2
# Soon after this, erfc underflows.
_FAR = 25


def neg_log_10_p(z: Floats) -> Floats:
    """Of a two-sided normal test."""
    half = np.square(z) / 2
    return np.asarray(np.abs(half - np.log(_erfcx(np.sqrt(half)))) / math.log(10))


def chi2_neg_log_10_p(chi2: Floats, freedom: Floats) -> Floats:
    """For whole degrees of freedom, where the tail is a finite series."""
    half, odd = chi2 / 2, freedom.astype(np.int64) & 1 == 1
    capped = np.minimum(half, 1e6)  # Beyond it the series would overflow, and is negligible.
    series, term, root = np.zeros(half.size), np.ones(half.size), np.sqrt(capped[odd])
    series[odd], term[odd] = _erfcx(root), root * (2 / math.sqrt(math.pi))
    for step in range(1, int(freedom.max(initial=0)) // 2 + 1):
        series += term * (2 * step <= freedom)
        term *= capped / (step + odd / 2)
    return np.asarray(np.abs(half - np.log(series)) / math.log(10))


def _erfcx(x: Floats) -> Floats:
    """exp(x²) erfc(x). Importing SciPy's takes longer than a million of these."""
    near = np.minimum(x, _FAR)
    scaled: Floats = np.fromiter(map(math.erfc, near.data), float, x.size) * np.exp(near * near)
    far = x[x > _FAR]
    series = np.polyval([105, -15, 3, -1, 1], 1 / (2 * far * far))
    scaled[x > _FAR] = series / (far * math.sqrt(math.pi))
    return scaled


def t_neg_log_10_p(t: Floats, freedom: float) -> Floats:
    """Of a two-sided t test. It does not underflow."""
    from scipy.special import betaln, stdtr

    with np.errstate(divide="ignore"):
        logs = np.log(2 * stdtr(freedom, -np.abs(t)))
    if (tiny := logs < -690).any():
        # The tail is the density times (f + t²)/(f·t), less a part in t² or so.
        squares = t[tiny] ** 2
        logs[tiny] = (
            -(freedom - 1) / 2 * np.log1p(squares / freedom)
            - betaln(freedom / 2, 0.5)
            - np.log(freedom * squares / 4) / 2
            + np.log1p(-freedom / (freedom + 2) / squares)
        )
    return np.asarray(np.abs(logs) / math.log(10))


def p_values(scores: pl.Series) -> pl.Series:
    """From -log10 p. Those too small for a float64 are spelt out, such as 1.9e-697."""
    values = pl.Series(np.exp(scores.to_numpy() * -math.log(10)), nan_to_null=True)
    tiny = (scores > 300).arg_true()
    if not len(tiny):
        return values
    exponents = scores.gather(tiny).ceil()
    mantissas = (10 ** (exponents - scores.gather(tiny))).round(9).cast(pl.String)
    spelt = [f"{m}e-{e:.0f}" for m, e in zip(mantissas, exponents, strict=True)]
    return values.cast(pl.String).scatter(tiny, spelt)


def inflation(z: Floats) -> float:
    """λ: the median χ² over what chance alone would give."""
    return float(np.median(np.square(z))) / MEDIAN_CHI2
