"""Longer steps where columns nearly repeat one another, since the loss is almost flat there.

Without them, a signal in the difference of two such columns takes thousands of updates to learn.
Each site finds these directions in its own rows, so no covariance is ever summed.
"""

import numpy as np

from fedq.contract import Weights
from fedq.tasks.network import Examples, Floats, Link, Network

# Lower eigenvalues of the correlation matrix are raised to this. Any more, and a site would
# press its own noise on sites that can tell the columns apart.
_LEAST_CURVATURE = 0.15
# A column that hardly varies at this site is for the other sites to judge.
_LEAST_SPREAD = 0.3
_ROWS_PER_INPUT = 10  # With fewer, columns look alike by chance.


def flat_directions(inputs: Floats) -> Floats:
    """Columns U, over the inputs and then the bias, such that I + UUᵀ evens out the curvature."""
    rows, width = inputs.shape
    if rows < _ROWS_PER_INPUT * width:
        return np.zeros((width + 1, 0), np.float32)
    mean = inputs.mean(axis=0, dtype=np.float64)
    covariance = inputs.T @ inputs / rows - np.outer(mean, mean)
    spread = np.sqrt(covariance.diagonal().clip(0))
    scale = (spread > _LEAST_SPREAD) / spread.clip(_LEAST_SPREAD)
    values, vectors = np.linalg.eigh(covariance * np.outer(scale, scale))
    # The floor keeps a site from pressing what its rows are too few to tell.
    boost = _LEAST_CURVATURE / (values.clip(0) + max(1 / rows, 1e-4)) - 1
    flat = scale[:, None] * vectors[:, boost > 0] * np.sqrt(boost[boost > 0])
    return np.vstack([flat, -mean @ flat]).astype(np.float32)


class Preconditioned(Network):
    """A linear model whose gradient is stretched along `flat`."""

    def __init__(self, weights: Weights, link: Link, flat: Floats) -> None:
        super().__init__(weights, link)
        self._flat = flat

    def gradient(self, examples: Examples) -> Floats:
        outputs = len(self.weights["bias"])
        weight, bias = np.split(super().gradient(examples), [-outputs])
        both = np.column_stack([weight.reshape(outputs, -1), bias])
        both += both @ self._flat @ self._flat.T
        return np.append(both[:, :-1], both[:, -1])
