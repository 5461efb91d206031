"""Local training: DP-SGD, plain SGD, and training to convergence. Each changes its network."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedq.contract import Charge
from fedq.privacy.noise import Noise
from fedq.tasks.network import CURVATURE, Examples, Floats, Network

MAX_CONVERGENCE_STEPS = 2000
_MAX_NETWORK_GRADIENT = 2.0
_TOLERANCE = 2e-7  # About float32's precision.


@dataclass(frozen=True)
class Penalty:
    """Σ l1·|θ| + Σ l2·θ²/2 + proximal·‖θ − start‖²/2, with an l1 and an l2 for each of θ."""

    l1: Floats | None = None
    l2: Floats | None = None
    proximal: float = 0.0

    def apply(self, network: Network, start: Floats, learning_rate: float) -> None:
        """A proximal step, which is stable at any strength and leaves exact zeros under L1."""
        vector = network.vector
        if self.proximal:
            vector += learning_rate * self.proximal * start
        if self.l1 is not None:
            reach = learning_rate * self.l1
            vector -= np.clip(vector, -reach, reach)
        if self.l2 is not None or self.proximal:
            vector /= 1 + learning_rate * (self.proximal + (0 if self.l2 is None else self.l2))


NO_PENALTY = Penalty()


def private_gradient(
    network: Network, examples: Examples, charge: Charge, clip: float, noise: Noise
) -> Floats:
    """One step's release: the clipped gradients of a Poisson sample of patients, plus noise."""
    total = network.clipped_gradient(examples, _sample(examples, charge.rate, noise), clip)
    return noise.perturb(total, charge.noise * clip)


def dp_sgd(
    network: Network,
    examples: Examples,
    charge: Charge,
    noise: Noise,
    *,
    clip: float,
    learning_rate: float,
    samples: int,
    penalty: Penalty = NO_PENALTY,
) -> None:
    """Take `charge.steps` steps. `samples` is the public count of patients."""
    start = network.vector.copy()
    step_size = learning_rate / (charge.rate * samples)
    for _ in range(charge.steps):
        network.vector -= step_size * private_gradient(network, examples, charge, clip, noise)
        penalty.apply(network, start, learning_rate)


def _sample(examples: Examples, rate: float, noise: Noise) -> NDArray[np.intp]:
    if examples.patients is None:
        return noise.poisson_sample(len(examples), rate)
    chosen = np.zeros(examples.patients.max(initial=0) + 1, bool)
    chosen[noise.poisson_sample(len(chosen), rate)] = True
    return np.flatnonzero(chosen[examples.patients])


def sgd(
    network: Network,
    examples: Examples,
    random: np.random.Generator,
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    penalty: Penalty = NO_PENALTY,
) -> None:
    start = network.vector.copy()
    for _ in range(steps):
        whole = batch_size >= len(examples)
        batch = examples if whole else examples[random.integers(len(examples), size=batch_size)]
        gradient = network.gradient(batch)
        if len(network.layers) > 1:  # No step size is safe for every network.
            gradient /= max(1.0, float(np.linalg.norm(gradient)) / _MAX_NETWORK_GRADIENT)
        network.vector -= learning_rate * gradient
        penalty.apply(network, start, learning_rate)


def converge(
    network: Network,
    examples: Examples,
    learning_rate: float,
    penalty: Penalty = NO_PENALTY,
    max_steps: int = MAX_CONVERGENCE_STEPS,
) -> None:
    """Minimise a linear model's loss: FISTA, restarted whenever its momentum points uphill."""
    vector = network.vector
    start = last = vector.copy()
    run = 0
    for _ in range(max_steps):
        ahead = vector.copy()
        vector -= learning_rate * network.gradient(examples)
        penalty.apply(network, start, learning_rate)
        step, moved, last = vector - ahead, vector - last, vector.copy()
        if np.abs(step).max() <= _TOLERANCE * np.abs(vector).max():
            break
        run = 0 if step @ moved < 0 else run + 1
        vector += run / (run + 3) * moved
    vector[:] = last


def safe_learning_rate(network: Network, examples: Examples) -> float:
    """One over the most that a linear model's loss bends, found by power iteration."""
    inputs = examples.inputs
    direction = np.cos(np.arange(inputs.shape[1] + 1, dtype=np.float32))
    size = 1.0
    for _ in range(12):
        scores = inputs @ direction[1:] + direction[0]
        direction = np.append(scores.sum(), scores @ inputs) / len(inputs)
        size = math.sqrt(np.square(direction, dtype=np.float64).sum()) or 1.0
        direction /= size
    return 1 / (1.1 * CURVATURE[network.link] * max(size, 1.0))
