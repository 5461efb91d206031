"""Longer steps where columns nearly repeat one another, since the loss is almost flat there.

Without them, a signal in the difference of two such columns takes thousands of updates to learn.
Without DP each site finds these directions in its own rows, and stretches its gradient. Under DP
they come from a noised sum, and the rows are stretched instead: a stretched gradient would have
its noise stretched too.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from fedq.contract import Weights
from fedq.tasks.network import Examples, Floats, Link, Network
from fedq.tasks.schema import Schema

MAX_STRETCHED_COLUMNS = 100

# Lower eigenvalues of the correlation matrix are raised to this. Any more, and a site would
# press its own noise on sites that can tell the columns apart.
_LEAST_CURVATURE = 0.15
# The same for a noised sum, which is the whole federation's.
_LEAST_SHARED_CURVATURE = 0.5
_LEAST_ERROR = 0.002  # No column is stretched more than 16 times.
# A column that hardly varies at this site is for the other sites to judge.
_LEAST_SPREAD = 0.3
_ROWS_PER_INPUT = 10  # With fewer, columns look alike by chance.

_Row = tuple[Annotated[float, Meta(ge=-1e3, le=1e3)], ...]


def flat_directions(inputs: Floats) -> Floats:
    """Columns U, over the inputs and then the bias, such that I + UUᵀ evens out the curvature."""
    rows, width = inputs.shape
    if rows < _ROWS_PER_INPUT * width:
        return np.zeros((width + 1, 0), np.float32)
    mean = inputs.mean(axis=0, dtype=np.float64)
    # The error keeps a site from pressing what its rows are too few to tell.
    error = max(1 / rows, 1e-4)
    return _directions(mean, inputs.T @ inputs / rows, _LEAST_CURVATURE, error, power=1)


def _directions(mean: Floats, products: Floats, least: float, error: float, power: float) -> Floats:
    """U, such that I + UUᵀ multiplies a direction of variance v by (least / (v + error))^power."""
    covariance = products - np.outer(mean, mean)
    spread = np.sqrt(covariance.diagonal().clip(0))
    scale = (spread > _LEAST_SPREAD) / spread.clip(_LEAST_SPREAD)
    values, vectors = np.linalg.eigh(covariance * np.outer(scale, scale))
    boost = (least / (values.clip(0) + error)) ** power - 1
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


def noise_is_low_enough(columns: int, noise: float) -> bool:
    """Whether mean products with this much noise in each could show a flat direction."""
    return _eigenvalue_error(columns, noise) < _LEAST_SHARED_CURVATURE / 2


def _eigenvalue_error(columns: int, noise: float) -> float:
    """Half the most by which such noise, once made symmetric, moves an eigenvalue."""
    return max(noise * math.sqrt(columns / 2), _LEAST_ERROR)


class Stretch(msgspec.Struct, frozen=True):
    """A linear change of some amounts. It comes before clipping, so any one is equally private."""

    names: Annotated[tuple[str, ...], Meta(max_length=MAX_STRETCHED_COLUMNS)]
    # Each is over those columns and then the bias.
    directions: Annotated[tuple[_Row, ...], Meta(min_length=1, max_length=MAX_STRETCHED_COLUMNS)]

    def __post_init__(self) -> None:
        if any(len(row) != len(self.names) + 1 for row in self.directions):
            raise ValueError("the lists differ in length")

    @classmethod
    def find(cls, names: Sequence[str], sums: Floats, noise: float) -> "Stretch | None":
        """From the noised sums of products of these columns and a last one of ones."""
        rows = float(sums[-1, -1])
        if rows <= 0 or not noise_is_low_enough(len(names), noise / rows):
            return None
        products = (sums + sums.T) / (2 * rows)
        error = _eigenvalue_error(len(names), noise / rows)
        flat = _directions(
            products[-1, :-1], products[:-1, :-1], _LEAST_SHARED_CURVATURE, error, 0.5
        )
        directions = tuple(tuple(row) for row in flat.T.clip(-1e3, 1e3).tolist() if any(row))
        return cls(tuple(names), directions) if directions else None


class Stretched:
    """A site's examples under a stretch, and the weights that give them the same scores."""

    def __init__(self, stretch: Stretch, schema: Schema, examples: Examples) -> None:
        self._places = [schema.place(name) for name in stretch.names]
        flat = np.transpose(stretch.directions)
        # It takes a row's amounts and a 1 to the stretched amounts and a 1.
        self._matrix = np.eye(len(flat))
        self._matrix[:-1] += flat[:-1] @ flat.T
        inputs, matrix = examples.inputs.copy(), self._matrix.astype(np.float32)
        inputs[:, self._places] = inputs[:, self._places] @ matrix[:-1, :-1].T + matrix[:-1, -1]
        self.examples = replace(examples, inputs=inputs)

    def enter(self, weights: Weights) -> Weights:
        return self._times(weights, np.linalg.pinv(self._matrix))

    def leave(self, weights: Weights) -> Weights:
        return self._times(weights, self._matrix)

    def _times(self, weights: Weights, matrix: Floats) -> Weights:
        weight = weights["weight"].copy()
        both = np.column_stack([weight[:, self._places], weights["bias"]]) @ matrix
        weight[:, self._places] = both[:, :-1]
        return {"weight": weight, "bias": both[:, -1].astype(weight.dtype)}
