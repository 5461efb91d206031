"""Training without differential privacy, with its defaults."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedq.contract import Weights
from fedq.errors import FedqError
from fedq.tasks import sgd
from fedq.tasks.collinear import Preconditioned, flat_directions
from fedq.tasks.network import Examples, Floats, Link, Network, initial_weights
from fedq.tasks.schema import Schema
from fedq.tasks.settings import Training

# A linear model's update follows its gradient for this long: steps × learning rate. It is
# the same at every site, since a site that went further would count for more than its rows.
_HORIZON: dict[Link, float] = {"identity": 1.5, "logistic": 3.0, "softmax": 3.0}
_USUAL_UPDATES = 40  # A job of fewer goes further in each.
_MAX_LINEAR_STEPS = 100
_NETWORK_STEPS = 50
_NETWORK_BATCH = 64
_NETWORK_LEARNING_RATE = 0.1


def penalty_for(schema: Schema, training: Training, ridge: float | None = None) -> sgd.Penalty:
    """Biases are not penalised. With a `ridge`, that is the least L2, and variants get theirs."""
    l1, panel = training.l1, schema.variants
    l2 = max(schema.l2 if training.l2 is None else training.l2, ridge or 0)
    if not (l1 or l2) and ridge is None:
        return sgd.Penalty(proximal=training.proximal)
    strengths = []
    for strength, power in ((l1, 1), (l2, 2)):
        network = Network(initial_weights(schema.sizes), schema.link)
        for weight, _ in network.layers:
            weight[:] = strength
        if panel:
            own = panel.ridge if power == 2 and not (l1 or training.l2) else strength
            network.layers[0][0][:, -len(panel.keys) :] = own / panel.divisor**power
        strengths.append(network.vector if network.vector.any() else None)
    return sgd.Penalty(strengths[0], strengths[1], training.proximal)


class Fitter:
    def __init__(
        self, examples: Examples, schema: Schema, training: Training, seed: int = 0
    ) -> None:
        self._examples = examples
        self._schema, self._link = schema, schema.link
        self._penalty = penalty_for(schema, training)
        self._training = training
        self._random = np.random.default_rng(seed)
        self._safe_rate: float | None = None

    def update(self, weights: Weights) -> Weights:
        training, penalty = self._training, self._penalty
        if training.converge:
            return self._settle(weights, penalty, sgd.MAX_CONVERGENCE_STEPS)
        if self._is_plain:
            return self._descend(Preconditioned(weights, self._link, self._flat), penalty, None)
        return self._descend(Network(weights, self._link), penalty, training.steps)

    def alone(self) -> Weights:
        """The model of these rows alone. Classes can be separable, so it gets a slight ridge."""
        ridge = 0.0 if self._link == "identity" else 1 / len(self._examples)
        penalty = replace(penalty_for(self._schema, self._training, ridge), proximal=0.0)
        return self._settle(initial_weights(self._schema.sizes), penalty, sgd.MAX_CONVERGENCE_STEPS)

    def personalise(self, weights: Weights) -> Weights:
        """Fit these rows, held to `weights` by a pull that more rows can overcome."""
        pull = (self._schema.squared_length + 10) / len(self._examples)
        return self._settle(weights, replace(self._penalty, proximal=pull), max_steps=100)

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
            horizon = self._horizon
            most = rate or self._rate(network) * self._damping(batch)
            steps = steps or min(math.ceil(horizon / most), _MAX_LINEAR_STEPS)
            rate = most if rate or self._training.steps else min(most, horizon / steps)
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

    @property
    def _is_plain(self) -> bool:
        """A linear model, with no penalty to weigh against its gradient and no steps prescribed."""
        schema, asked = self._schema, self._training
        prescribed = asked.steps or asked.batch_size or asked.learning_rate
        return not (schema.hidden or schema.variants or asked.l1 or asked.l2 or prescribed)

    @cached_property
    def _flat(self) -> Floats:
        return flat_directions(self._examples.inputs)

    @property
    def _horizon(self) -> float:
        training, panel = self._training, self._schema.variants
        horizon = _HORIZON[self._link] * max(1, _USUAL_UPDATES / training.updates)
        if panel:
            # Stopping early does what the ridge would. A penalty would do more, since each site
            # applies all of it, but has too few people to pull back.
            return min(horizon, panel.divisor**2 / max(panel.ridge, 1e-9) / training.updates)
        return horizon

    def _damping(self, batch: int | None) -> float:
        """A small batch bends more sharply than the whole table."""
        return batch / (batch + float(self._examples.squared_norms.mean()) + 1) if batch else 1.0

    def _rate(self, network: Network) -> float:
        self._safe_rate = self._safe_rate or sgd.safe_learning_rate(network, self._examples)
        return self._safe_rate
