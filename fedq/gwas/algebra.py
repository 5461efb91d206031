"""Linear algebra for the regressions. Leading axes stack separate problems, one for a variant."""

from collections.abc import Iterable

import numpy as np

from fedq.gwas.variants import Floats

# Directions with less of the variance than this are taken for collinear, and left out.
COLLINEAR = 1e-11
MAX_NEWTON_STEPS = 100


def stack(columns: Iterable[Floats], people: int) -> Floats:
    """Side by side, even if there are none."""
    return np.column_stack([np.empty((people, 0)), *columns])


def whitening(gram: Floats) -> Floats:
    """W with WᵀGW = I, and a column for each independent direction. WWᵀ inverts G."""
    spread = np.sqrt(np.diag(gram))
    unit = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    values, vectors = np.linalg.eigh(gram * unit * unit[:, None])
    kept = values > COLLINEAR * values.max(initial=0)
    return np.asarray(unit[:, None] * vectors[:, kept] / np.sqrt(values[kept]))


def basis(columns: Floats) -> Floats:
    """Orthonormal columns that span these and an intercept."""
    centred = (columns - columns.mean(axis=0))[:, np.ptp(columns, axis=0) > 0]
    span: Floats = np.column_stack([np.ones(len(columns)), centred])
    for _ in range(2):  # The second pass restores the digits that squaring costs.
        span = span @ whitening(span.T @ span)
    return span


def grams(weights: Floats, columns: Floats) -> Floats:
    """XᵀWX for each row of `weights`."""
    width = columns.shape[1]
    out = np.empty((len(weights), width, width))
    for at, column in enumerate(np.ascontiguousarray(columns.T)):
        out[:, at, at:] = out[:, at:, at] = (weights * column) @ columns[:, at:]
    return out


def solve(matrices: Floats, right: Floats) -> Floats:
    """A slight ridge keeps a direction without information, such as a label with no cases, tame."""
    ridge = 1e-13 * np.trace(matrices, axis1=-2, axis2=-1)[..., None, None] + 1e-100
    return np.linalg.solve(matrices + ridge * np.eye(matrices.shape[-1]), right)


def chances(logits: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-logits.clip(-500, 500))))


def log_likelihood(logits: Floats, cases: Floats) -> Floats:
    softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
    return np.asarray(logits @ cases - softplus.sum(axis=-1))


def fit_logits(offsets: Floats, columns: Floats, cases: Floats) -> tuple[Floats, Floats]:
    """The logits and chances that fit best, when `columns` are added to each row of `offsets`."""
    logits = offsets.copy()
    for _ in range(MAX_NEWTON_STEPS):
        fitted = chances(logits)
        gradient = (cases - fitted) @ columns
        step = solve(grams(fitted * (1 - fitted), columns), gradient[..., None])[..., 0]
        if np.vecdot(step, gradient).max() < 1e-10:
            break
        change = step @ columns.T
        # Shortened thus, a long step cannot lower the likelihood.
        longest = np.abs(change).max(axis=1, keepdims=True).clip(1e-300)
        logits += change * np.where(longest > 1, np.log1p(longest) / longest, 1)
    return logits, fitted
