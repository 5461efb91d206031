"""Training without differential privacy, with its defaults."""

import math
from functools import cached_property

import numpy as np

from fedq.contract import Weights
from fedq.errors import FedqError
from fedq.tasks import sgd
from fedq.tasks.network import CURVATURE, Examples, Link, Network
from fedq.tasks.settings import Training

# A linear model's update follows its gradient for this long, in units of 1/curvature. It is
# the same at every site, since a site that went further would count for more than its rows.
_HORIZON = 2.0
_MAX_LINEAR_STEPS = 100
_NETWORK_STEPS = 50
_NETWORK_BATCH = 64
_NETWORK_LEARNING_RATE = 0.1


class Fitter:
    def __init__(self, examples: Examples, link: Link, training: Training, seed: int = 0) -> None:
        self._examples = examples
        self._link = link
        self._training = training
        self._seed = seed
        self._safe_rate: float | None = None

    def update(self, weights: Weights) -> Weights:
        training = self._training
        penalty = sgd.Penalty(training.l1, training.l2, training.proximal)
        if training.converge:
            return self._settle(weights, penalty, sgd.MAX_CONVERGENCE_STEPS)
        return self._descend(Network(weights, self._link), penalty, training.steps)

    def alone(self, weights: Weights) -> Weights:
        """The model of these rows alone. Classes can be separable, so it gets a slight ridge."""
        ridge = 0.0 if self._link == "identity" else 1 / len(self._examples)
        penalty = sgd.Penalty(self._training.l1, max(self._training.l2, ridge))
        return self._settle(weights, penalty, sgd.MAX_CONVERGENCE_STEPS)

    def personalise(self, weights: Weights) -> Weights:
        """Fit these rows, held to `weights` by a pull that more rows can overcome."""
        rows, inputs = self._examples.inputs.shape
        penalty = sgd.Penalty(self._training.l1, self._training.l2, (inputs + 10) / rows)
        return self._settle(weights, penalty, max_steps=100)

    def _settle(self, weights: Weights, penalty: sgd.Penalty, max_steps: int) -> Weights:
        network = Network(weights, self._link)
        if len(network.layers) > 1:
            return self._descend(network, penalty, max_steps)
        sgd.converge(network, self._examples, self._rate(network), penalty, max_steps)
        return network.weights

    def _descend(self, network: Network, penalty: sgd.Penalty, steps: int | None) -> Weights:
        rate, batch = self._training.learning_rate, self._training.batch_size
        if len(network.layers) > 1:
            steps, batch = steps or _NETWORK_STEPS, batch or _NETWORK_BATCH
            rate = rate or _NETWORK_LEARNING_RATE
        else:
            horizon = _HORIZON / CURVATURE[self._link]
            most = rate or self._rate(network) * self._damping(batch)
            steps = steps or min(math.ceil(horizon / most), _MAX_LINEAR_STEPS)
            rate = rate or min(most, horizon / steps if not self._training.steps else most)
        with np.errstate(all="ignore"):
            sgd.sgd(
                network,
                self._examples,
                self._random,
                steps=steps,
                batch_size=batch or len(self._examples),
                learning_rate=rate,
                penalty=penalty,
            )
        if not np.isfinite(network.vector).all():
            raise FedqError("Training diverged.", "Lower training.learning_rate, or leave it out.")
        return network.weights

    def _damping(self, batch: int | None) -> float:
        """A small batch bends more sharply than the whole table."""
        return batch / (batch + float(self._examples.squared_norms.mean()) + 1) if batch else 1.0

    def _rate(self, network: Network) -> float:
        self._safe_rate = self._safe_rate or sgd.safe_learning_rate(network, self._examples)
        return self._safe_rate

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self._seed)
