"""From charges to ε, and from ε to noise. Neighbouring data sets differ by one whole record."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial

from fedq.contract import Charge
from fedq.errors import FedqError

MIN_NOISE = 0.1
MAX_NOISE = 1e7
_ERROR = 0.01  # How far above the true ε a bound aims to be.
_MAX_POINTS = 1 << 21  # Over all kinds of charge; it keeps a call to about a second.
_COARSE = 16  # How much coarser the grid of a first estimate is.
# A bound's rounding can favour a plan over its own prefix. Calibration leaves room for that.
_HEADROOM = 0.998
_TOLERANCE = 0.002

_Charges = tuple[Charge, ...]


def epsilon(charges: Iterable[Charge], delta: float) -> float:
    """An upper bound on the ε of all `charges` together, usually 1% above the true value."""
    return _bound(_merge(charges), delta)


def calibrate(plan: Callable[[float], Sequence[Charge]], epsilon: float, delta: float) -> float:
    """The least noise σ, from `MIN_NOISE` up, at which `plan(σ)` and its prefixes fit `epsilon`."""

    def cost(measure: Callable[[_Charges, float], float], noise: float) -> float:
        return measure(_merge(plan(noise)), delta) / (epsilon * _HEADROOM)

    noise = _solve(partial(cost, _bound), _solve(partial(cost, _estimate), 2.0))
    if cost(_bound, noise) > 1:
        raise FedqError(
            f"No amount of noise brings these steps within ε = {epsilon:g} at δ = {delta:g}.",
            "Take fewer steps, or raise ε.",
        )
    return noise


def affordable(charge: Charge, most: int, budget: float, delta: float) -> int:
    """How many times, up to `most`, `charge` fits within ε = `budget`."""

    def fits(times: int) -> bool:
        together = Charge(charge.rate, charge.noise, charge.steps * times)
        # Half the headroom, so that a charge calibrated for `most` is granted all of them.
        return epsilon([together], delta) <= budget * (1 + _HEADROOM) / 2

    if fits(most):
        return most
    low, high = 0, most
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _merge(charges: Iterable[Charge]) -> _Charges:
    """One charge for each rate and noise. Unsampled ones add up to a single release."""
    steps: Counter[tuple[float, float]] = Counter()
    for charge in charges:
        steps[charge.rate, charge.noise] += charge.steps
    merged = [Charge(rate, noise, count) for (rate, noise), count in sorted(steps.items())]
    if not all(0 < c.rate <= 1 and 1e-100 < c.noise < 1e100 and c.steps >= 1 for c in merged):
        raise FedqError("A charge needs a rate in (0, 1], noise above 0, and at least one step.")
    whole = [charge for charge in merged if charge.rate == 1]
    sampled = tuple(charge for charge in merged if charge.rate < 1)
    return (*sampled, Charge(1.0, 1 / _shift(whole))) if whole else sampled


def _shift(charges: Iterable[Charge]) -> float:
    """How many deviations one record moves all the releases by, if it is in every sample."""
    return math.sqrt(sum(charge.steps / charge.noise**2 for charge in charges))


def _unsampled(charges: _Charges, delta: float) -> float:
    """The exact ε of Gaussian releases without sampling (Balle and Wang, 2018), rounded up."""
    shift = _shift(charges)
    low, high = 0.0, shift * (shift / 2 + math.sqrt(-2 * math.log(delta)))
    if high > 500:  # Past what exp() and erfc() can hold, so the tail bound stands.
        return high
    for _ in range(50):
        middle = (low + high) / 2
        near, far = (math.erfc((middle / shift + side * shift / 2) / 2**0.5) for side in (-1, 1))
        too_small = (near - math.exp(middle) * far) / 2 > delta
        low, high = (middle, high) if too_small else (low, middle)
    return high * (1 + 1e-9)


@lru_cache(maxsize=4096)
def _estimate(charges: _Charges, delta: float) -> float:
    """A quick guess at `_bound`."""
    if all(charge.rate == 1 for charge in charges):
        return _bound(charges, delta)
    from fedq.privacy.prv import Composition  # SciPy is slow to import.

    composition = Composition(charges, delta)
    error = max(composition.renyi_bound, 1e-6) * _ERROR * _COARSE
    return composition.bound(error, _MAX_POINTS // _COARSE // len(charges))[0] * (1 + _ERROR)


@lru_cache(maxsize=4096)
def _bound(charges: _Charges, delta: float) -> float:
    if not charges:
        return 0.0
    if all(charge.rate == 1 for charge in charges):
        return _unsampled(charges, delta)
    from fedq.privacy.prv import Composition

    error = max(_estimate(charges, delta), 1e-6) * _ERROR
    upper = Composition(charges, delta).bound(error, _MAX_POINTS // len(charges))[1]
    return min(upper, _unsampled(charges, delta))


def _solve(cost: Callable[[float], float], noise: float) -> float:
    """The noise at which a falling `cost` is just under 1: secants in log-log, kept bracketed."""
    low, high = math.log(MIN_NOISE), math.log(MAX_NOISE)
    fitting, slope = MAX_NOISE, -1.3
    before: tuple[float, float] | None = None
    for attempt in range(60):
        x, y = math.log(noise), math.log(max(cost(noise), 1e-9))
        if y > 0:
            low = x
        else:
            high, fitting = x, noise
        if -_TOLERANCE < y <= 0 or high - low < _TOLERANCE / 4:
            break
        if before and x != before[0]:
            slope = min((y - before[1]) / (x - before[0]), -1e-3)
        before = x, y
        guess = x - (y + _TOLERANCE / 2) / slope
        noise = math.exp(guess if low < guess < high and attempt < 12 else (low + high) / 2)
    return fitting
