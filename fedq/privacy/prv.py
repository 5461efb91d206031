"""Composition of sampled Gaussian releases by prv-accountant (Gopi, Lee and Wutschitz, 2021).

The library discretises, composes and reads off ε. It is given the privacy loss in vectorised
form, since its own spends most of a call in scalar loops. The grid follows the paper's
Theorem 5.5, as the library's does.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prv_accountant import PoissonSubsampledGaussianMechanism
from prv_accountant.composers import Heterogeneous
from prv_accountant.discretisers import CellCentred
from prv_accountant.domain import Domain
from scipy.fft import next_fast_len
from scipy.special import gammaln, ndtr, xlog1py

from fedq.contract import Charge

_DELTA_ERROR = 1e-3  # As a share of δ.
_MAX_REACH = 600.0  # exp() overflows soon after.
_ORDERS = np.unique(np.geomspace(2, 4096, 48).round()).astype(np.int64)
# Every term of every order's binomial sum, end to end.
_ORDER = np.repeat(_ORDERS, _ORDERS + 1)
_TERM = np.concatenate([np.arange(order + 1) for order in _ORDERS])
_STARTS = np.flatnonzero(_TERM == 0)
_LOG_CHOOSE = gammaln(_ORDER + 1) - gammaln(_TERM + 1) - gammaln(_ORDER - _TERM + 1)
_LOW_ORDERS = (1.05, 1.1, 1.2, 1.35, 1.5, 1.75)
_ALL_ORDERS = np.concatenate([_LOW_ORDERS, _ORDERS])
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(16)


class Composition:
    def __init__(self, charges: Sequence[Charge], delta: float) -> None:
        self._charges, self._delta = charges, delta
        self._steps = [charge.steps for charge in charges]
        self._delta_error = delta * _DELTA_ERROR
        total = sum(self._steps)
        each = [_renyi(charge) for charge in charges]
        together = sum(n * divergence for n, divergence in zip(self._steps, each, strict=True))
        # Looser than `bound`, by a tenth or so, but it holds at any size.
        self.renyi_bound = _renyi_epsilon(together, delta)
        self._reach = 3 + max(
            _renyi_epsilon(together, self._delta_error / 4),
            *(_renyi_epsilon(one, self._delta_error / 8 / total) for one in each),
        )
        self._error_per_mesh = math.sqrt(total / 2 * math.log(12 / self._delta_error))
        # Each composition adds a rounding error, and their sum must stay well below δ.
        self._floats = [
            kind
            for kind in (np.float64, np.longdouble)
            if np.finfo(kind).eps * max(4 * total, 1000) < self._delta_error
        ]

    def bound(self, error: float, max_points: int) -> tuple[float, float]:
        """An estimate of ε, and an upper bound about `error` above it if the points allow."""
        points = min(2 * self._reach * self._error_per_mesh / error, max_points)
        half = next_fast_len(int(points / 2) + 64, real=True)
        mesh = self._reach / (half - 1)
        error = mesh * self._error_per_mesh
        if not self._floats or self._reach > _MAX_REACH or error > self._reach - 3:
            return self.renyi_bound, self.renyi_bound
        domain = Domain(-self._reach, self._reach + mesh, 2 * half)
        losses = [_Loss(charge, domain, self._floats[0]) for charge in self._charges]
        try:
            grids = [CellCentred().discretise(loss, domain) for loss in losses]
            # Each step moves the grid to keep its mean. Moved far, it would lose the upper tail.
            if np.dot([abs(grid.domain.shifts()) for grid in grids], self._steps) > 1:
                return self.renyi_bound, self.renyi_bound
            composed = Heterogeneous(grids).compute_composition(self._steps)
            with np.errstate(invalid="ignore", divide="ignore"):
                _, estimate, upper = composed.compute_epsilon(self._delta, self._delta_error, error)
        except (RuntimeError, ValueError):  # The library's refusals, at the edge of its precision.
            return self.renyi_bound, self.renyi_bound
        # `fmin` passes over a NaN.
        estimate, upper = np.fmin([estimate, upper], self.renyi_bound).clip(0)
        return float(estimate), float(upper)


class _Loss:
    """One step's privacy loss, log(1 − q + q·exp((x − ½)/σ²)), given that it is on the grid.

    The output x is normal with deviation σ, around 1 with chance q and otherwise around 0.
    """

    pm_inf = 0.0

    def __init__(self, charge: Charge, domain: Domain, kind: type) -> None:
        self._rate, self._noise, self._kind = charge.rate, charge.noise, kind
        self._ends = np.array([domain.t_min(), domain.t_max()])
        self._mass = float(-np.diff(self._survival(self._ends))[0])

    def probability(self, lower: NDArray[Any], upper: NDArray[Any]) -> NDArray[Any]:
        edges = np.append(lower, upper[-1]).astype(np.float64).clip(*self._ends)
        cells: NDArray[Any] = -np.diff(self._survival(edges).astype(self._kind))
        cells /= cells.sum()
        return cells

    def mean(self) -> float:
        rate, noise, total = self._rate, self._noise, 0.0
        for centre, share in ((0, 1 - rate), (1, rate)):
            ends = ((self._output(self._ends) - centre) / noise).clip(-12, 12)
            edges, width = np.linspace(ends[0], ends[1], 65, retstep=True)
            z = edges[:-1, None] + (_NODES + 1) * width / 2
            exponent = ((centre + noise * z - 0.5) / noise**2).clip(-36, 700)
            weighted = np.log1p(rate * np.expm1(exponent)) * np.exp(-z * z / 2) * _NODE_WEIGHTS
            total += share * weighted.sum() * width / 2 / math.sqrt(2 * math.pi)
        return total / self._mass

    def _output(self, loss: NDArray[np.float64]) -> NDArray[np.float64]:
        with np.errstate(divide="ignore", over="ignore"):
            exponent = np.log1p(np.maximum(np.expm1(loss) / self._rate, -1))
        output: NDArray[np.float64] = self._noise**2 * exponent + 0.5
        return output

    def _survival(self, loss: NDArray[np.float64]) -> NDArray[np.float64]:
        output = self._output(loss)
        above: NDArray[np.float64] = (1 - self._rate) * ndtr(-output / self._noise)
        above += self._rate * ndtr((1 - output) / self._noise)
        return above


def _renyi(charge: Charge) -> NDArray[np.float64]:
    """One step's Rényi divergence at each order (Mironov, Talwar and Zhang, 2019)."""
    # The binomial weights sum to 1. Leaving that 1 out keeps tiny divergences exact.
    exponent = _TERM * (_TERM - 1) / (2 * charge.noise**2)
    with np.errstate(divide="ignore"):
        terms = exponent + np.log(-np.expm1(-exponent))
    terms += _LOG_CHOOSE + _TERM * math.log(charge.rate) + xlog1py(_ORDER - _TERM, -charge.rate)
    peaks = np.maximum.reduceat(terms, _STARTS)
    scaled = np.exp((terms - np.repeat(peaks, _ORDERS + 1)).clip(-700))
    excess = peaks + np.log(np.add.reduceat(scaled, _STARTS))
    whole = np.logaddexp(0, excess) / (_ORDERS - 1)
    low = [whole[0]] * len(_LOW_ORDERS)  # It rises with the order, so this is a bound.
    if charge.noise < 0.7 and whole[0] > 1e-6:  # Only here are the slow fractional orders worth it.
        mechanism = PoissonSubsampledGaussianMechanism(charge.rate, charge.noise)
        low = [float(mechanism.rdp(order)) + 1e-10 for order in _LOW_ORDERS]
    return np.concatenate([low, whole])


def _renyi_epsilon(divergence: Any, delta: float) -> float:
    each = divergence - np.log(delta * _ALL_ORDERS) / (_ALL_ORDERS - 1) + np.log1p(-1 / _ALL_ORDERS)
    return max(0.0, float(each.min()))
